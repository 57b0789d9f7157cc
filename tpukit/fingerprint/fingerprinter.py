"""Computes the fingerprint of one `fit` call, without modifying or running user code."""

import contextlib
import copy
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from tpukit.checkpoint.format import tree
from tpukit.compat import compile_state, layer_members, models, runtime
from tpukit.compat.keras import first_batch
from tpukit.compat.keras.fit import FitAdapter
from tpukit.console import logger
from tpukit.fingerprint import (
    callback_graphs,
    comparison,
    file_events,
    model_graph,
    mutable_state,
    rngs,
    sections,
    values,
)
from tpukit.fingerprint.comparison import Fields, FingerprintSection, RunFingerprint
from tpukit.fingerprint.initial_values import InitialValues, count_steps
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.fingerprint.output_settings import OutputSettings
from tpukit.fingerprint.sections import InputFingerprint
from tpukit.hashing import hash_value

# After a worker failure, a loader is reset from copies of its arrays.
MAX_RECOVERY_COPY_BYTES = 64 << 20
_RNG_NAME_PATTERN = re.compile(r"rand|sample|shuffle|permut|choice", re.IGNORECASE)

type VariableLister = Callable[[list[Any]], dict[str, Any]]


class RunFingerprinter:
    """Traverses the model, the data and the `callbacks` of `fit`.

    `list_variables(external_objects)` returns the variables by checkpoint name. `trained_layers`
    are those that an earlier `fit` call in this process has trained.

    Attributes:
        external_objects: The layers and variables that training uses, and the model doesn't have.
        outputs: The settings of the callbacks that have outputs.
        signature: The shapes of the batch that the train step was traced on, as it is stored.
    """

    def __init__(
        self,
        fit: FitAdapter,
        callbacks: list[Any],
        list_variables: VariableLister,
        trained_layers: Any,
    ) -> None:
        self.fit, self._list_variables = fit, list_variables
        self.seed = rngs.find_global_seed()
        self.signature: Any = None
        self.model = model_graph.ModelGraph(fit.model)
        self.inputs = {comparison.TRAINING_DATA: self._traverse_input(comparison.TRAINING_DATA, "")}
        data = self.inputs[comparison.TRAINING_DATA]
        aliases = self.model.aliases | _create_data_aliases(data.graphs)
        training_keys = aliases.keys() | self.model.graph.nodes.keys()
        training_keys.update(*(graph.nodes for graph in data.graphs))
        training_keys.update(map(id, data.graphs[0].datasets.values()))
        self.callbacks = callback_graphs.traverse_callbacks(callbacks, aliases, training_keys)
        self.modifying_callbacks = [entry for entry in self.callbacks if entry.modifies_training]
        self.stopping_callbacks = [entry for entry in self.callbacks if entry.can_stop]
        if "val_x" in fit.arguments:
            self.inputs[comparison.VALIDATION] = self._traverse_input(comparison.VALIDATION, "val_")
        metrics = [("metrics", "metrics", compile_state.get_compile_metrics(fit.model))]
        self.metrics_graph = ObjectGraph(metrics, aliases, follows_libraries=False)
        graphs = [self.model.graph, *(entry.graph for entry in self.modifying_callbacks)]
        self.external_objects = [part for graph in graphs for part in graph.keras_objects]
        self.external_objects += data.keras_objects
        self._initial_values = InitialValues(self.seed is not None, trained_layers)
        self._model_versions = mutable_state.read_versions(self.model.graph.nodes.values())
        self._are_initial_values_final = False
        self._computed_fingerprint: RunFingerprint = {}  # what `adopt_initial_values` replaced
        # One that restores the best weights selects them by its settings, whatever its patience.
        self._identifying_callbacks = self.modifying_callbacks + [
            e for e in self.callbacks if e.restores_best_weights and not e.modifies_training
        ]
        self.fingerprint = self._compute_fingerprint()
        self.outputs = OutputSettings(self.callbacks, self._fingerprint_logs)
        self._update_initial_values()

    def _traverse_input(self, section_name: str, prefix: str) -> InputFingerprint:
        label, arguments = comparison.INPUT_LABELS[section_name], self.fit.arguments
        label_prefix = "validation " * bool(prefix)
        is_arrays = values.is_row(arguments[f"{prefix}x"])
        roots = [
            ("inputs", f"{label_prefix}inputs" if is_arrays else label, arguments[f"{prefix}x"]),
            ("labels", f"{label_prefix}labels", arguments[f"{prefix}y"]),
            ("weights", f"{label_prefix}sample weights", arguments[f"{prefix}sample_weight"]),
        ]
        has_step_count = bool(arguments["validation_steps" if prefix else "steps_per_epoch"])
        has_workers = bool(runtime.get_worker_addresses())
        max_copy_bytes = MAX_RECOVERY_COPY_BYTES if has_workers else mutable_state.QUICK_CHECK_BYTES
        return InputFingerprint(
            roots, label, self.model.aliases, has_step_count, self.seed is not None, max_copy_bytes
        )

    def _compute_fingerprint(self) -> RunFingerprint:
        callbacks = callback_graphs.fingerprint_callbacks(
            self._identifying_callbacks,
            "callbacks that modify training or restore the best weights",
            ignores_stop_patience=True,
        )
        stop_only = [entry for entry in self.stopping_callbacks if not entry.modifies_training]
        deciding = self.modifying_callbacks + stop_only
        callback_graphs.add_monitored_metrics(callbacks, deciding, self.fit.model)
        fingerprint = {
            comparison.SETTINGS: self._fingerprint_settings(),
            comparison.TRAIN_STEP: self.model.describe(),
            comparison.TRAINING_DATA: self.inputs[comparison.TRAINING_DATA].section,
            comparison.CALLBACKS: callbacks,
            comparison.STOPPING: callback_graphs.fingerprint_callbacks(
                stop_only, "callbacks that stop training"
            ),
        }
        self._add_global_rngs(fingerprint[comparison.TRAINING_DATA])
        self._add_first_batch(fingerprint[comparison.TRAINING_DATA])
        is_monitored = any(entry.reads_validation_logs for entry in deciding)
        validation = self.inputs.get(comparison.VALIDATION)
        # Validation that samples random values advances an RNG that training may share.
        graphs = [self.model.graph, *(validation.graphs if validation else [])]
        if is_monitored or _has_rng_names(graphs):
            fingerprint[comparison.VALIDATION] = self._fingerprint_validation(
                fingerprint[comparison.TRAIN_STEP]
            )
        return fingerprint

    def _fingerprint_logs(self, entry: callback_graphs.CallbackGraph) -> Fields:
        """Returns digests of what the logs that the callback `entry` reads are computed from."""
        section = FingerprintSection()
        callback_graphs.add_monitored_metrics(section, [entry], self.fit.model)
        fields = {"its_metric": hash_value(section.fields)}
        if entry.reads_validation_logs and (validation := self.inputs.get(comparison.VALIDATION)):
            data_fields = validation.section.fields.items()
            fields |= {f"validation_data/{key}": value for key, value in data_fields}
        return fields

    def ignore_output_paths(self, callback_key: str, graph_paths: list[str]) -> None:
        """Leaves out the strings at `graph_paths`, which only name the outputs of a callback."""
        self.outputs.ignore_paths(callback_key, graph_paths)
        if prefix := callback_graphs.get_key_prefixes(self._identifying_callbacks).get(
            callback_key
        ):
            for path in graph_paths:
                self.fingerprint[comparison.CALLBACKS].fields.pop(prefix + path, None)

    def _fingerprint_settings(self) -> FingerprintSection:
        fit, arguments = self.fit, self.fit.arguments
        adapter_type = fit.epoch_iterator.adapter_type
        class_weights = values.normalize_row(arguments["class_weight"], set())
        fields = {
            "learning_rate": model_graph.format_learning_rates(self.model.optimizers),
            "batch_size": (arguments["batch_size"] or 32)
            if adapter_type == "arrays"
            else "the data's",
            "shuffle": arguments["shuffle"] if adapter_type in ("arrays", "sequence") else "unused",
            "steps_per_epoch": arguments["steps_per_epoch"] or "all",
            "steps_per_execution": fit.steps_per_execution,
            "initial_epoch": fit.initial_epoch,
            "steps_trained_beforehand": count_steps(self.model.optimizers),
            "class_weights": hash_value(class_weights),
            "seed": self.seed,
        }
        return FingerprintSection(
            {key: str(value) for key, value in fields.items()},
            summaries={"class_weights": textwrap.shorten(str(class_weights), 60)},
        )

    def _add_global_rngs(self, section: FingerprintSection) -> None:
        """Adds the state of the global RNGs to `section`, unless no code can sample from them."""
        iterator = self.fit.epoch_iterator
        data_graphs = self.inputs[comparison.TRAINING_DATA].graphs
        graphs = [*data_graphs, *(entry.graph for entry in self.modifying_callbacks)]
        is_shuffled_in_python = self.fit.arguments["shuffle"] and (
            iterator.adapter_type == "sequence"
            or (iterator.adapter_type == "arrays" and self.fit.is_jax)
        )
        has_library_code = any(graph.packages - {"keras", "tf_keras"} for graph in data_graphs)
        may_sample = _has_rng_names(graphs) or has_library_code
        # Keras seeds both, whereas a seed that was found in Python's RNG says nothing of NumPy's.
        names = ["Python"] if runtime.get_global_seed() is None else ["Python", "NumPy"]
        for name, rng in zip(names, rngs.list_global_rngs(), strict=False):
            if may_sample or (is_shuffled_in_python and name == "NumPy"):
                section.random_fields[name] = mutable_state.Rng(name, rng).read_version()
                section.labels[name] = f"the state of {name}'s global RNG"
        if is_shuffled_in_python and iterator.adapter_type == "sequence":
            # With workers, Keras shuffles the batches in another way.
            has_workers = getattr(self.fit.arguments["x"], "workers", 1) > 1
            section.random_fields["workers"] = str(has_workers)
            section.labels["workers"] = "whether workers shuffle the batches"

    def _add_first_batch(self, section: FingerprintSection) -> None:
        """Adds the batch that Keras has read anyway, which shows sources that no graph reaches.

        A loader that may sample is left out, since its RNG need not have the program's seed.
        """
        graphs = self.inputs[comparison.TRAINING_DATA].graphs
        names = (name for g in graphs for name in (*g.names, *g.fields.values()))
        nodes = (node for graph in graphs for node in graph.nodes.values())
        may_sample = any(map(_RNG_NAME_PATTERN.search, names)) or any(
            isinstance(node, mutable_state.Rng) for node in nodes
        )
        if not may_sample and (batch := first_batch.find_first_batch(self.fit)) is not None:
            key = f"first_batch{section.conditions}"  # Another library may decode it differently.
            section.random_fields[key] = hash_value(values.normalize_row(batch, set()))
            section.labels[key] = "the first batch"

    def _fingerprint_validation(self, train_step: FingerprintSection) -> FingerprintSection:
        """Returns a section for the validation data, its schedule and the inference path."""
        validation, arguments = self.inputs.get(comparison.VALIDATION), self.fit.arguments
        section = validation.section if validation else FingerprintSection()
        schedule = [arguments[f"validation_{name}"] for name in ("freq", "steps", "batch_size")]
        section.fields["validation"] = (
            f"some {hash_value(values.normalize_row(schedule, set()))}" if validation else "none"
        )
        if validation:
            section.fields |= {f"step/{k}": v for k, v in train_step.fallback_fields.items()}
            section.labels |= {
                f"step/{k}": train_step.labels.get(k, k.replace("_", " "))
                for k in train_step.fallback_fields
            }
        return section

    def _update_initial_values(self) -> None:
        """Adds the variables that have been built, until a step or a restore has changed any."""
        if self._are_initial_values_final:
            return
        fit = self.fit
        variables_by_name = self._list_variables(self.external_objects)
        # Tracing may create the global seed variable, from an RNG that is compared anyway.
        variables = [v for name, v in variables_by_name.items() if not name.startswith("global")]
        components = models.find_components(fit.model, *self.external_objects)
        section = self._initial_values.compute_section(variables, components)
        section.conditions = sections.hash_conditions([], models.describe_devices(fit.model))
        if (
            all(map(models.is_layer_built, layer_members.flatten_layers(fit.model)))
            or self.signature
        ):
            section.fields["weights"] = model_graph.hash_weight_shapes(fit.model)
        self.fingerprint[comparison.INITIAL_VALUES] = section
        # On JAX, a variable that the model doesn't have is a constant of the trace.
        baked_variables = models.find_components(*self.external_objects) if fit.is_jax else []
        self.fingerprint[comparison.TRAIN_STEP].conditions = sections.hash_conditions(
            self.model.graph.packages,
            section.conditions,
            self._initial_values.hash_baked_values(baked_variables),
        )

    def freeze_initial_values(self) -> None:
        """Declares that the variables are about to change."""
        self._are_initial_values_final = True

    def adopt_initial_values(self, initial: RunFingerprint, has_same_generator: bool) -> None:
        """Takes what can't be rewound from `initial`, the fingerprint of an interrupted `fit` call.

        `has_same_generator` is true if that call has already consumed part of the training data.
        """
        self.freeze_initial_values()
        self._computed_fingerprint = copy.deepcopy(current := self.fingerprint)
        for name in current.keys() & initial.keys():
            current[name].random_fields = initial[name].random_fields
        current[comparison.INITIAL_VALUES] = copy.copy(initial[comparison.INITIAL_VALUES])
        current[comparison.TRAIN_STEP].conditions = initial[comparison.TRAIN_STEP].conditions
        for key in "learning_rate", "steps_trained_beforehand":
            current[comparison.SETTINGS].fields[key] = initial[comparison.SETTINGS].fields[key]
        if has_same_generator:
            current[comparison.TRAINING_DATA] = copy.copy(initial[comparison.TRAINING_DATA])

    def revert_initial_values(self) -> None:
        """Undoes `adopt_initial_values` in place, since each input shares its section."""
        for name, section in self.fingerprint.items():
            vars(section).update(vars(self._computed_fingerprint[name]))

    def trace_signature(self, signature: Any) -> None:
        """Traces the train step on a stored `signature`. The first step then reuses that trace."""
        if signature and signature != self.signature and self.fit.can_trace():
            try:
                self._record_trace(signature)
            except Exception as error:
                logger.debug("The model doesn't take the stored run's inputs", exc_info=error)
            self._model_versions = mutable_state.read_versions(self.model.graph.nodes.values())

    @contextlib.contextmanager
    def record_first_trace(self) -> Iterator[None]:
        """Adds the trace of the step that runs within the context to the fingerprint."""
        # If a callback has changed what the trace reads, no other process can repeat it unaided.
        is_repeatable = not mutable_state.find_changed_nodes(self._model_versions)
        if self.signature and not is_repeatable and not self._are_initial_values_final:
            self.fit.clear_trace_cache()

        def record_trace(batch: Any) -> None:
            if (signature := _encode_signature(batch, self.fit.model)) and not (
                self._are_initial_values_final and self.signature
            ):
                self._record_trace(signature)
                if not is_repeatable:
                    self.fingerprint[comparison.TRAIN_STEP].trace = ""

        with (
            self.fit.observe_trace(record_trace)
            if self.fit.can_trace()
            else contextlib.nullcontext()
        ):
            yield

    def _record_trace(self, signature: Any) -> None:
        def list_trained_variables(captured_variables: list[Any]) -> dict[str, Any]:
            self.external_objects += captured_variables
            variables_by_name = self._list_variables(self.external_objects)
            return {k: v for k, v in variables_by_name.items() if not k.startswith("metrics")}

        batch = _map_arrays(_decode_array_spec, tree.unflatten(signature, {}), self.fit.model)
        self.fingerprint[comparison.TRAIN_STEP].trace = self.fit.hash_train_step(
            batch, list_trained_variables
        )
        self.signature = signature
        if not self.fit.is_jax:  # On JAX, the first step has already changed the variables.
            self._update_initial_values()

    def count_entries(self) -> tuple[int, int]:
        """Returns counts that change when training removes a field or finds one uncompared."""
        all_sections = [*self.fingerprint.values(), *self.outputs.sections.values()]
        field_count = sum(len(s.fields) + len(s.random_fields) for s in all_sections)
        return field_count, sum(len(section.uncompared) for section in all_sections)

    def stop_monitoring_files(self) -> None:
        """Stops recording the files that the data opens."""
        for data in self.inputs.values():
            if "files" in vars(data):  # The property is lazy, and listing the files is slow.
                file_events.remove_listener(data.files)

    def list_file_inputs(self) -> dict[str, InputFingerprint]:
        """Returns, by section name, the inputs whose files are part of the fingerprint."""
        return {name: data for name, data in self.inputs.items() if name in self.fingerprint}


def _has_rng_names(graphs: list[ObjectGraph]) -> bool:
    """Returns whether a function in `graphs` uses a name such as `random` or `shuffle`."""
    return any(_RNG_NAME_PATTERN.search(name) for graph in graphs for name in graph.names)


def _create_data_aliases(graphs: list[ObjectGraph]) -> dict[int, str]:
    """Returns a name, by id, for each object in `graphs` that has state."""
    return {
        id(value): f"data{index}"
        for graph in graphs
        for index, (_, value) in enumerate(graph.objects)
        if id(value) in graph.nodes
        or (
            not callable(value) and hasattr(value, "__dict__") and not isinstance(value, ModuleType)
        )
    }


def _map_arrays(function: Callable[[Any], Any], batch: Any, model: Any) -> Any:
    """Returns `batch`, which is an input of `model`, with `function` applied to each array."""
    map_structure = models.get_keras_module(model).tree.map_structure
    return map_structure(lambda array: None if array is None else function(array), batch)


def _encode_array_spec(array: Any) -> str:
    if not models.is_framework_instance(array, "KerasTensor", "Tensor"):
        raise TypeError(array)
    return json.dumps([getattr(array.dtype, "name", array.dtype), list(array.shape)])


def _decode_array_spec(encoded: str) -> Any:
    dtype, shape = json.loads(encoded)
    return SimpleNamespace(dtype=dtype, shape=tuple(shape))


def _encode_signature(batch: Any, model: Any) -> Any:
    """Returns the shapes of `batch` as JSON values, or None if it has ragged or sparse arrays."""
    try:
        return tree.flatten(_map_arrays(_encode_array_spec, batch, model))[0]
    except (TypeError, ValueError) as error:
        logger.debug("The batch has no signature", exc_info=error)
        return None
