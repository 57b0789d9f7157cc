"""Generates sample inputs for a model, and compares two sets of its outputs."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tpukit.compat import models
from tpukit.errors import ExportError

# Sizes to try for a dimension that the model declares as dynamic, but may still constrain.
DYNAMIC_DIMENSION_SIZES = (64, 4, 224, 512)
MAX_SPARSE_ROW_COUNT = 32
MAX_STANDARD_ERRORS = 7  # Sampling alone exceeds this for about one output in 10**9.
SAMPLE_TEXT = "a b the film was good, and 12 others weren't"
# Candidate inputs for a preprocessor: a text batch and an image batch.
RAW_SAMPLE_INPUTS = [
    np.array([SAMPLE_TEXT], object),
    np.random.default_rng(0).uniform(0, 255, (1, 64, 64, 3)),
]


def _map_structure(function: Callable[[Any], Any], node: Any) -> Any:
    """Applies `function` to each leaf of `node`. A shape or a list of strings is one leaf."""
    if isinstance(node, Mapping):
        return {key: _map_structure(function, node[key]) for key in sorted(node)}
    if isinstance(node, list | tuple) and not all(
        isinstance(item, int | str | None) for item in node
    ):
        return [_map_structure(function, item) for item in node]
    return function(node)


def flatten_structure(tree: Any) -> list[Any]:
    """Returns the arrays or shapes in `tree`, with dict entries in sorted key order."""
    leaves: list[Any] = []
    _map_structure(leaves.append, tree)
    return leaves


def convert_to_arrays(sample: Any) -> Any:
    """Returns `sample` with each leaf as a dense NumPy array, or None if `sample` is None."""
    if sample is None:
        return None
    # The dense form of a whole sparse matrix may not fit in memory.
    row_count = MAX_SPARSE_ROW_COUNT if any(map(_is_sparse, flatten_structure(sample))) else None
    return _map_structure(functools.partial(_convert_to_array, row_count), sample)


def _is_sparse(value: Any) -> bool:
    """Returns whether `value` is a sparse matrix of SciPy, JAX or TensorFlow."""
    return hasattr(value, "todense") or models.is_framework_instance(value, "SparseTensor")


def generate_sample_batches(
    model: Any, sample: Any
) -> Iterator[tuple[Any, list[list[int | None]]]]:
    """Yields `sample`, or else candidate batches for `model`, each with the input shapes."""
    input_spec = models.get_input_spec(model)
    if input_spec is None and sample is None:
        raise ExportError(
            "The model has no input specification, so its export can't be verified.\n"
            "Pass one input batch: tpukit.export(model, path, sample=batch)."
        )
    specs = flatten_structure(sample if input_spec is None else input_spec)
    shapes = [[None, *getattr(spec, "shape", spec)[1:]] for spec in specs]
    if sample is not None:
        yield convert_to_arrays(sample), shapes
        return
    for dynamic_size in DYNAMIC_DIMENSION_SIZES:
        yield (
            _map_structure(
                functools.partial(_make_random_input, np.random.default_rng(0), dynamic_size),
                input_spec,
            ),
            shapes,
        )


def _make_random_input(rng: np.random.Generator, dynamic_size: int, spec: Any) -> Any:
    """Returns a batch for `spec`, with `dynamic_size` for each dynamic non-batch dimension."""
    shape = [
        size or (dynamic_size if axis else 2)
        for axis, size in enumerate(getattr(spec, "shape", spec))
    ]
    dtype = getattr(spec, "dtype", "float32")
    dtype = getattr(dtype, "name", dtype)
    if dtype == "string":
        return np.full(shape, SAMPLE_TEXT, object)
    values = rng.uniform(0, 2, shape)
    return values.astype("float32" if dtype == "bfloat16" else dtype)


def _convert_to_array(row_count: int | None, value: Any) -> Any:
    """Returns up to `row_count` rows of `value`, with strings as objects and float64 as float32."""
    if hasattr(value, "tocsr"):
        value = value.tocsr()
    if hasattr(value, "todense"):
        value = value[:row_count].todense()
    elif _is_sparse(value):
        sparse = sys.modules["tensorflow"].sparse
        rows = sparse.slice(value, [0] * len(value.shape), [row_count, *value.dense_shape[1:]])
        value = sparse.to_dense(sparse.reorder(rows))
    array = np.asarray(value)[:row_count] if row_count else np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(object)
    return array.astype("float32") if array.dtype == "float64" else array


def compute_max_relative_error(expected: Any, actual: Any) -> float:
    """Returns the largest relative error between the leaves of `expected` and `actual`."""
    if len(flatten_structure(expected)) != len(flatten_structure(actual)):
        return math.inf
    return max(
        map(_compute_relative_error, flatten_structure(expected), flatten_structure(actual)),
        default=0,
    )


def has_same_distribution(
    expected_predictions: list[Any], actual_predictions: list[Any], tolerance: float
) -> bool:
    """Returns whether each output has the same mean and spread in two lists of random outputs.

    `tolerance` is the rounding error, as a fraction of the output's largest magnitude.
    """
    expected_leaves, actual_leaves = (
        [
            np.array(leaf, "float64")
            for leaf in zip(*map(flatten_structure, predictions), strict=True)
        ]
        for predictions in (expected_predictions, actual_predictions)
    )
    if [leaf.shape for leaf in expected_leaves] != [leaf.shape for leaf in actual_leaves]:
        return False
    for leaves in zip(expected_leaves, actual_leaves, strict=True):
        # The axes are the two models, the predictions, and those of the output.
        predictions = np.nan_to_num(np.stack(leaves), posinf=0, neginf=0)
        for statistic in predictions, np.abs(predictions - predictions.mean(axis=1, keepdims=True)):
            standard_error = np.sqrt(
                statistic.var(axis=1, ddof=1).sum(axis=0) / predictions.shape[1]
            )
            limit = MAX_STANDARD_ERRORS * standard_error + tolerance * np.abs(predictions).max(
                initial=0
            )
            if np.any(np.abs(statistic[0].mean(axis=0) - statistic[1].mean(axis=0)) > limit):
                return False
    return True


def _compute_relative_error(expected: Any, actual: Any) -> float:
    """Returns the largest error in `actual` as a fraction of the largest magnitude in `expected`.

    The result is infinite if the shapes, the strings or the non-finite values differ.
    """
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or expected.dtype.kind in "OSU":
        return 0 if np.array_equal(expected, actual) else math.inf
    expected, actual = expected.astype("float64"), actual.astype("float64")
    finite_mask = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite_mask], actual[~finite_mask], equal_nan=True):
        return math.inf
    max_difference, scale = (
        np.abs(values).max(initial=0)
        for values in (expected[finite_mask] - actual[finite_mask], expected[finite_mask])
    )
    return float(max_difference / max(scale, np.finfo("float32").tiny))
