"""Fingerprints the initial value of each variable and lookup table that training reads."""

import ast
import copy
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import compile_state, layer_members, models
from tpukit.console import ignore_thread_warnings
from tpukit.fingerprint import rngs, source, user_code, values
from tpukit.fingerprint.comparison import FingerprintSection
from tpukit.hashing import hash_array, hash_value

SAMPLE_SIZE = 256  # how many of a weight's values are sampled again before the rest are
_CONSTANT_WEIGHT_PATTERN = re.compile(r"bias|beta|gamma|scale|offset|moving")


class InitialValues:
    """Hashes each variable when it is first seen, which is before any step or restore changes it.

    `trained_layers` are those that an earlier `fit` in this process has trained.
    """

    def __init__(self, is_seeded: bool, trained_layers: Any) -> None:
        self._is_seeded, self._trained_layers = is_seeded, trained_layers
        # By id: the variable, its fixed value, and a digest of its exact value. An unseeded run
        # compares the fixed value: that digest, "sampled ...", or approximate numbers after a "~".
        self._entries: dict[int, tuple[Any, str, str]] = {}

    def compute_section(self, variables: list[Any], components: list[Any]) -> FingerprintSection:
        """Returns the section for `variables`, which the Keras objects `components` own."""
        layers = [part for part in components if models.is_framework_instance(part, "Layer")]
        owners = {id(v): layer for layer in layers for v in layer_members.get_direct_weights(layer)}
        # Each epoch resets the metrics, and an optimizer that has not run has no history.
        ignored = [
            variable
            for part in components
            if models.is_framework_instance(part, "Metric")
            or (models.is_optimizer(part) and not count_steps([part]))
            for variable in compile_state.get_optimizer_variables(part)
        ]
        ignored_ids = {*map(id, ignored), *(id(models.unwrap_variable(v)) for v in ignored)}
        # A TensorFlow trace lists the backend variables inside Keras's.
        wrappers = {
            id(models.unwrap_variable(v)): v
            for v in components
            if models.is_variable(v) and models.unwrap_variable(v) is not v
        }
        entries = [
            self._entries.get(id(variable))
            or self._hash_variable(variable, owners.get(id(variable)))
            for variable in (wrappers.get(id(listed), listed) for listed in variables)
            if id(variable) not in ignored_ids and not models.is_call_counter(variable)
        ]
        approximate = [entry for entry in entries if entry[1].startswith("~")]
        sampled_digests = {digest for _, fixed, digest in entries if fixed.startswith("sampled")}
        fixed_values = [
            "a copy" if digest in sampled_digests and fixed == digest else fixed
            for _, fixed, digest in entries
            if not fixed.startswith("~")
        ]
        # The count is in the keys, since a model that `fit` builds has fewer variables at first.
        key = f"variables:{len(entries)}"
        section = FingerprintSection(
            {key: hash_value(fixed_values), "tables": hash_value(list(_hash_tables(components)))},
            {key: hash_value([digest for _, _, digest in entries])},
            labels={key: "starting weights", "tables": "vocabularies and lookup tables"},
        )
        for index, (variable, numbers, _) in enumerate(approximate):
            section.fields[f"statistics:{index}"] = numbers
            section.labels[f"statistics:{index}"] = f"the adapted {variable.name}"
        return section

    def hash_baked_values(self, variables: list[Any]) -> str:
        """Returns a digest of the values that a trace has as constants, and that may vary.

        These are adapted statistics, and the randomly initialized ones among `variables`.
        """
        ids = set(map(id, variables))
        return hash_value(
            [
                digest
                for variable, fixed, digest in self._entries.values()
                if fixed.startswith("~") or (id(variable) in ids and fixed != digest)
            ]
        )

    def _hash_variable(self, variable: Any, layer: Any) -> tuple[Any, str, str]:
        array = array_conversion.to_host_array(variable)
        digest = hash_array(array)
        if rngs.is_seed_variable(variable):
            fixed_value = "seed"
        elif hasattr(layer, "adapt") and array.dtype.kind == "f" and not self._is_seeded:
            # The order of the batches changes the last bits of adapted statistics.
            flat = array.reshape(-1).astype(float)
            fixed_value = "~" + json.dumps(
                [flat.sum(), abs(flat).sum(), flat @ np.cos(range(flat.size))]
            )
        else:
            fixed_value = self._describe_initializer(variable, array, layer) or digest
        return self._entries.setdefault(id(variable), (variable, fixed_value, digest))

    def _describe_initializer(self, variable: Any, array: Any, layer: Any) -> str:
        """Returns how `array` was sampled, or "" if it was loaded, trained or set to a constant."""
        head = array.reshape(-1)[:SAMPLE_SIZE]
        if (
            layer is None
            or layer in self._trained_layers
            or (array.size > 1 and (head == head[0]).all())
        ):
            return ""
        if getattr(layer, "quantization_mode", None) and "bias" not in variable.name:
            return "sampled"
        initializer = layer_members.find_initializer(layer, variable)
        if initializer is None or user_code.is_user_defined(initializer):
            # Keras doesn't keep the initializer that `add_weight` was given.
            is_constant_at_first = array.ndim <= 1 and _CONSTANT_WEIGHT_PATTERN.search(
                variable.name
            )
            is_frozen = user_code.is_user_defined(layer) and not layer.trainable
            return (
                "" if is_constant_at_first or is_frozen else f"sampled {_list_initializers(layer)}"
            )
        # A seeded run compares the exact values anyway, so it needs no full second sample.
        is_large = array.size > 1 << 16 and not models.is_framework_instance(
            initializer, "Orthogonal"
        )
        # Each shape is compiled, so the rank is kept only for an initializer that names its axes.
        rank = array.ndim if getattr(initializer, "input_axes", None) else 2
        shapes = [(*[1] * (rank - 1), SAMPLE_SIZE)] * is_large
        shapes += [array.shape] * (not (is_large and self._is_seeded))
        for index in range(_count_samples(initializer)):
            scales = (
                _find_scale(array, _sample_again(initializer, index, s, variable.dtype))
                for s in shapes
            )
            if all(last_scale := scale for scale in scales):
                settings = {k: v for k, v in initializer.get_config().items() if k != "seed"}
                scale = f"{last_scale:.2g}" if shapes[-1] == array.shape else ""
                settings = values.normalize_row(settings, set())
                return f"sampled {type(initializer).__name__} {settings} {scale}"
        return ""


def count_steps(optimizers: list[Any]) -> int:
    """Returns the total number of steps that `optimizers` have taken."""
    counters = (counter for o in optimizers for counter in compile_state.get_step_counters(o)[:1])
    return sum(int(array_conversion.to_host_array(counter)) for counter in counters)


def _count_samples(initializer: Any) -> int:
    """Returns how many different arrays `initializer` may have sampled."""
    seed: Any = getattr(initializer, "seed", False)
    if not models.is_framework_instance(seed, "SeedGenerator"):
        return int(seed is not False)
    return min(int(array_conversion.to_host_array(seed.state)[1]), 256)


def _sample_again(initializer: Any, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns sample number `index` of `initializer`, without advancing its `SeedGenerator`."""
    clone = copy.copy(initializer)
    if models.is_framework_instance(seed := initializer.seed, "SeedGenerator"):
        clone.seed = type(seed)(0, name="clone")
        clone.seed.state.assign([array_conversion.to_host_array(seed.state)[0], index])
    with ignore_thread_warnings():  # tf_keras warns that the sample repeats.
        return array_conversion.to_host_array(clone(shape, dtype=dtype))


def _find_scale(array: Any, sample: Any) -> float:
    """Returns the factor by which `array` begins with a multiple of `sample`, or else 0.

    Some layers compute the scale themselves, and a small sample is how a larger one begins.
    """
    expected = sample.reshape(-1).astype(np.float32)
    actual = array.reshape(-1)[: expected.size].astype(np.float32)
    scale = float(np.abs(actual).sum() / (np.abs(expected).sum() or 1))
    tolerance = 1e-3 if array.itemsize > 2 else 2e-2
    is_multiple = math.isfinite(scale) and np.allclose(
        actual, expected * scale, tolerance, 1e-6 * scale
    )
    return scale if is_multiple else 0


def _list_initializers(layer: Any) -> list[str]:
    """Returns the source of each `initializer=` argument in the user's classes of `layer`."""
    codes = (
        method.__code__ for method in user_code.list_methods(type(layer), user_code.is_user_defined)
    )
    nodes = (
        n for code in codes for n in ast.walk(source.parse_function(code, code.co_filename)[0])
    )
    return [
        ast.unparse(n.value) for n in nodes if isinstance(n, ast.keyword) and n.arg == "initializer"
    ]


def _hash_tables(components: list[Any]) -> Iterator[str]:
    """Yields a digest of each vocabulary and lookup table among `components`."""
    layers = [part for part in components if models.is_framework_instance(part, "IndexLookup")]
    for layer in layers:
        yield hash_value(list(map(str, layer.get_vocabulary())) if layer.vocabulary_size() else [])
    covered_ids = set(map(id, models.find_components(*layers)))
    for part in components:
        if models.is_framework_instance(part, "StaticHashTable") and id(part) not in covered_ids:
            yield hash_value(
                sorted(zip(*(column.numpy().tolist() for column in part.export()), strict=True))
            )
