"""Turns object graphs, and the data that they hold, into sections of a fingerprint."""

import functools
import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tpukit.compat import models
from tpukit.fingerprint import rows
from tpukit.fingerprint.comparison import Fields, FingerprintSection
from tpukit.fingerprint.data_files import FILES_PREFIX, DataFiles
from tpukit.fingerprint.object_graph import Child, ObjectGraph
from tpukit.hashing import hash_value

_FRAMEWORKS = {"jax", "keras", "numpy", "tensorflow", "tf_keras"}


def hash_conditions(packages: Iterable[str], *other_conditions: object) -> str:
    """Returns a digest of the versions of the frameworks and `packages`, and of the processor."""
    versions = [
        (name, version)
        for name in sorted(_FRAMEWORKS.union(packages))
        if (version := getattr(sys.modules.get(name), "__version__", ""))
    ]
    return hash_value([versions, _read_processor_features(), other_conditions])


@functools.cache
def _read_processor_features() -> str:
    """Returns the CPU's features, which decide how some functions round."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def add_graph(
    section: FingerprintSection,
    graph: ObjectGraph,
    key_prefix: str = "",
    name: str = "self",
    is_fallback: bool = False,
) -> None:
    """Adds `graph`, whose columns count in their order, to `section`. `name` replaces "self"."""
    columns = FingerprintSection(labels=dict(graph.labels))
    rows.add_columns(columns, graph.columns, lambda strings: None)
    fields = section.fallback_fields if is_fallback else section.fields
    fields |= {key_prefix + k: v for k, v in (graph.fields | columns.random_fields).items()}
    section.labels |= {
        key_prefix + k: v.replace("self", name, 1) for k, v in columns.labels.items()
    }
    if not is_fallback:
        section.random_fields |= {key_prefix + k: v for k, v in graph.random_fields.items()}
        section.uncompared += (label.replace("self", name, 1) for label in graph.opaque_labels)


def drop_callback_state(fields: Fields) -> Fields:
    """Returns the `fields` of callbacks without what Keras changes once it has seen an epoch."""
    return {
        key: value.lstrip("-") if key.endswith("min_delta") else value
        for key, value in fields.items()
        if not re.search(r"/monitor_op$|callback/state/(?!on_)", key)
    }


class InputFingerprint:
    """Fingerprints the training or validation data in `roots`, which messages call `label`.

    Attributes:
        graphs: The graphs of the code that runs as Python while batches are loaded.
        keras_objects: The layers and variables that the data uses, and the model doesn't have.
    """

    def __init__(
        self,
        roots: list[Child],
        label: str,
        aliases: Mapping[int, str],
        has_step_count: bool,
        is_seeded: bool,
        max_copy_bytes: int,
    ) -> None:
        self._label, self._section = label, FingerprintSection()
        self._has_step_count = has_step_count
        self.graphs = [ObjectGraph(roots, aliases, is_data=True, max_copy_bytes=max_copy_bytes)]
        self.keras_objects: list[Any] = []
        self._columns: dict[str, Any] = {}
        self._strings: set[str] = set()
        if pipelines := self.graphs[0].datasets:
            self._add_pipelines(pipelines, aliases, is_seeded)
        self.keras_objects += (part for graph in self.graphs for part in graph.keras_objects)
        self._add_model_layers(aliases)

    def _add_model_layers(self, aliases: Mapping[int, str]) -> None:
        """Adds the layers of the model that the loader reaches, such as a task's preprocessor.

        The trace of the train step doesn't cover what they do to the data.
        """
        reached = (part for graph in self.graphs for part in graph.aliased_objects)
        indices = itertools.count()
        roots = [
            (f"model/{aliases.get(id(part)) or next(indices)}", type(part).__name__, part)
            for part in models.find_components(*reached)
            if models.is_framework_instance(part, "Layer")
            and not models.is_framework_instance(part, "Metric", "InputLayer")
        ]
        add_graph(self._section, ObjectGraph(roots, aliases))

    def _add_pipelines(
        self, pipelines: dict[str, Any], aliases: Mapping[int, str], is_seeded: bool
    ) -> None:
        from tpukit.fingerprint.tf_data import PipelineFingerprinter

        fingerprinter = PipelineFingerprinter(
            self._section, self._label, self._has_step_count, is_seeded
        )
        for path, dataset in pipelines.items():
            fingerprinter.add_pipeline(path, dataset)
        self._columns, self._strings = fingerprinter.columns, fingerprinter.strings
        traced_graph = ObjectGraph(
            [("traced", self._label, fingerprinter.traced_functions)], aliases
        )
        add_graph(self._section, traced_graph, is_fallback=True)
        self.keras_objects += [*traced_graph.keras_objects, *fingerprinter.variables]
        if functions := fingerprinter.python_functions:
            self.graphs.append(
                ObjectGraph([("python", self._label, functions)], aliases, is_data=True)
            )

    @functools.cached_property
    def files(self) -> DataFiles:
        """Returns the files that the data names."""
        self._strings.update(*(graph.strings for graph in self.graphs))
        code_objects = {function.code for graph in self.graphs for function in graph.functions}
        return DataFiles(self._strings, code_objects)

    @functools.cached_property
    def section(self) -> FingerprintSection:
        """Returns the section, which reads the contents of the data on first use."""
        section = self._section
        for graph in self.graphs:
            section.fields |= graph.fields
            section.random_fields |= graph.random_fields
            section.labels |= graph.labels
            section.uncompared += graph.opaque_labels
            self._columns |= graph.columns
            # Keras may have loaded random batches already, so a cache's keys vary without a seed.
            # The values of the keys that both runs have are still compared.
            for path in graph.find_cache_paths():
                section.random_fields[path] = section.fields.pop(path)
        if self._has_step_count:  # Grain's repeat count then only limits how long `fit` can run.
            for path in [p for p, value in section.fields.items() if value == "RepeatMapDataset"]:
                section.fields.pop(f"{path}/_num_epochs", None)
                section.fields.pop(f"{path}/_length", None)
        rows.add_columns(section, self._columns, self.files.observe_strings)
        self.files.add_digests(section, self._label)
        section.conditions = hash_conditions(p for graph in self.graphs for p in graph.packages)
        return section

    def update_file_fields(self) -> None:
        """Applies to `section` what training has shown about the files.

        Files that training writes are outputs. Files that only the loader's code names can't be
        found by another process before it trains.
        """
        section, label = self.section, f"the files that the code of the {self._label} opens"
        if self.files.has_opened_other_files and label not in section.uncompared:
            section.uncompared.append(label)
        section.fields = self.files.drop_output_fields(section.fields)

    def drop_new_file_fields(self, saved: FingerprintSection) -> None:
        """Removes the files that the run began without, according to `saved`. They are outputs."""
        self.section.fields = {
            key: value
            for key, value in self.section.fields.items()
            if key in saved.fields or not key.startswith(FILES_PREFIX)
        }
