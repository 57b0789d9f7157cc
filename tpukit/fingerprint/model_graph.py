"""Traverses the model, its loss and its optimizer, and describes them without a trace."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import compile_state, layer_members, models
from tpukit.fingerprint import mutable_state, sections, user_code, values
from tpukit.fingerprint.comparison import FingerprintSection
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.hashing import hash_value


class ModelGraph:
    """The parts of `model`, with a name for each by id in `aliases`, and their object `graph`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._layers = list_layer_roots(model)
        components = models.find_components(model)
        self.optimizers = list(filter(models.is_optimizer, components))
        roots = self._layers + [
            (f"optimizer{index}", "optimizer" + f" {index + 1}" * bool(index), optimizer)
            for index, optimizer in enumerate(self.optimizers)
        ]
        self.aliases = {id(part): "variable" for part in components if models.is_variable(part)}
        weights = models.get_weight_variables(model)
        self.aliases |= {id(weight): f"weight{index}" for index, weight in enumerate(weights)}
        self.aliases |= {id(part): path for path, _, part in roots}
        loss, loss_weights = compile_state.get_loss_and_weights(model)
        roots += [("loss", "loss", loss), ("loss_weights", "loss weights", loss_weights)]
        self.graph = ObjectGraph(roots, self.aliases)
        labeled_parts = [(label, layer) for _, label, layer in self._layers]
        labeled_parts += [(f"weight {index}", weight) for index, weight in enumerate(weights)]
        for label, part in labeled_parts:
            self.graph.add_node(mutable_state.TrainableFlag(f"{label}.trainable", part))

    def describe(self) -> FingerprintSection:
        """Returns a section whose fallback fields stand for the trace of a step."""
        section = FingerprintSection(labels={"trace": "what the training step computes"})
        sections.add_graph(section, self.graph, is_fallback=True)
        trainable = models.get_weight_variables(self.model, "trainable_weights")
        trainable_names = sorted(self.aliases.get(id(weight), "") for weight in trainable)
        exclusions = [
            compile_state.get_weight_decay_exclusions(o, trainable) for o in self.optimizers
        ]
        frozen_paths = [
            path
            for path, _, layer in self._layers
            if not layer.trainable and models.get_weight_variables(layer)
        ]
        version = models.get_keras_module(self.model).__version__
        loss = compile_state.get_loss_and_weights(self.model)[0]
        section.summaries = {
            "frozen_layers": str(len(frozen_paths)),
            "layers_and_their_wiring": f"{len(self._layers) - 1} layers",
        }
        section.fallback_fields |= {
            "loss": loss if isinstance(loss, str) else _get_class_label(loss),
            "trainable_weights": f"{len(trainable)} {hash_value(trainable_names)}",
            "weight_decay_exclusions": hash_value(exclusions),
            "frozen_layers": hash_value(frozen_paths),
            "layers_and_their_wiring": self.hash_wiring(),
            f"layer_arguments_on_Keras_{version}": hash_value(
                self._describe_wiring(self.model, True)
            ),
        }
        return section

    def hash_wiring(self) -> str:
        """Returns a digest of the layers and their connections, for any Keras version."""
        return hash_value(self._describe_wiring(self.model, False))

    def _describe_wiring(self, layer: Any, includes_defaults: bool) -> Any:
        """Returns the calls within `layer`, or the class of a library's, which may change."""
        if not (models.is_framework_instance(layer, "Model") or user_code.is_user_defined(layer)):
            return _get_class_label(layer)
        tensor_indices: dict[int, int] = {}

        def describe_value(value: Any) -> Any:
            match value:
                case Mapping():
                    return [(k, describe_value(v)) for k, v in value.items() if v is not None]
                case list() | tuple():
                    return list(map(describe_value, value))
                case _ if values.is_symbolic(value):
                    return tensor_indices.setdefault(id(value), len(tensor_indices))
            return values.normalize_row(value, set())

        def describe_operation(operation: Any) -> Any:
            if models.is_framework_instance(operation, "Layer"):
                return self.aliases.get(id(operation))
            names = user_code.find_library_parameters(operation.__class__) - {"name"}
            settings = {name: value for name, value in vars(operation).items() if name in names}
            return _get_class_label(operation), describe_value(settings)

        calls = [
            (
                describe_operation(operation),
                describe_value(
                    [args, kwargs if includes_defaults else _drop_defaults(operation, kwargs)]
                ),
                describe_value(outputs),
            )
            for operation, (args, kwargs), outputs in layer_members.iterate_graph_nodes(layer)
        ]
        sublayers = layer_members.get_direct_sublayers(layer)
        return [self._describe_wiring(sublayer, includes_defaults) for sublayer in sublayers], calls


def format_learning_rates(optimizers: list[Any]) -> str:
    """Returns the learning rate of each of `optimizers`. A schedule's values are in the trace."""
    return ", ".join(
        str(array_conversion.to_host_array(rate)[()]) if models.is_variable(rate) else "a schedule"
        for rate in map(compile_state.get_learning_rate, optimizers)
        if rate is not None
    )


def hash_weight_shapes(model: Any) -> str:
    """Returns the number of weights of `model`, and a digest of their shapes."""
    weights = models.get_weight_variables(model)
    return f"{len(weights)} {hash_value([tuple(weight.shape) for weight in weights])}"


def _drop_defaults(operation: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `kwargs` without the defaults, which some Keras versions record as arguments."""
    parameters = inspect.signature(operation.call).parameters if kwargs else {}
    return {
        k: v for k, v in kwargs.items() if k not in parameters or v is not parameters[k].default
    }


def list_layer_roots(model: Any) -> list[tuple[str, str, Any]]:
    """Returns a path, a label and the layer itself for `model` and each distinct layer in it."""
    roots = {id(model): ("model", "the model", model)}
    for root in _iterate_sublayer_roots(model, ""):
        roots.setdefault(id(root[2]), root)
    return list(roots.values())


def _iterate_sublayer_roots(layer: Any, prefix: str) -> Iterator[tuple[str, str, Any]]:
    """Yields a path, a label and the layer itself for each layer within `layer`."""
    for index, sublayer in enumerate(layer_members.get_direct_sublayers(layer), 1):
        yield (
            f"layer{prefix}{index}",
            f"layer {prefix}{index} ({type(sublayer).__name__})",
            sublayer,
        )
        yield from _iterate_sublayer_roots(sublayer, f"{prefix}{index}.")


def _get_class_label(value: Any) -> str:
    """Returns the name of a library's `value`. The user's own names don't count."""
    is_user_defined = user_code.is_user_defined(value)
    return "your own" if is_user_defined else getattr(value, "__name__", type(value).__name__)
