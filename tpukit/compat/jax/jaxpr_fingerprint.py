"""Fingerprints each output of a traced JAX function by the computation that produces it."""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np

from tpukit.hashing import hash_array, hash_value

_CALL_PRIMITIVES = {
    "checkpoint",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "jit",
    "pjit",
    "remat",
}
_IGNORED_PARAMS = {"name", "debug_info", "metadata"}
# Marks the digest of a value that depends on a Python callback, which is opaque to tracing.
PYTHON_CALLBACK_MARKER = "python"


def hash_outputs(closed_jaxpr: Any, argument_digests: list[str]) -> list[str]:
    """Returns a digest for each output of `closed_jaxpr`, given its `argument_digests`.

    Variable names and the order of equations do not affect the digests.
    """
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    digests = dict(
        zip(jaxpr.constvars, map(_hash_constant, getattr(closed_jaxpr, "consts", [])), strict=False)
    )
    digests |= zip(jaxpr.invars, argument_digests, strict=True)

    def get_digest(atom: Any) -> str:
        return _hash_constant(atom.val) if hasattr(atom, "val") else digests.get(atom, "")

    for equation in jaxpr.eqns:
        name, input_digests = equation.primitive.name, list(map(get_digest, equation.invars))
        if name in _CALL_PRIMITIVES:
            output_digests = hash_outputs(
                equation.params.get("jaxpr") or equation.params["call_jaxpr"], input_digests
            )
        else:
            params = [
                (key, _serialize_param(value))
                for key, value in equation.params.items()
                if key not in _IGNORED_PARAMS
            ]
            serialized = repr((name, sorted(params), input_digests))
            digest = hash_value(serialized) + (
                PYTHON_CALLBACK_MARKER
                if PYTHON_CALLBACK_MARKER in serialized or "callback" in name
                else ""
            )
            output_digests = [f"{index}{digest}" for index in range(len(equation.outvars))]
        digests |= zip(equation.outvars, output_digests, strict=True)
    return list(map(get_digest, jaxpr.outvars))


def _hash_constant(value: Any) -> str:
    """Returns the digest of `value`, an array, a scalar or a PRNG key."""
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    return hash_array(jax.random.key_data(value) if is_key else value)


def _serialize_param(param: Any) -> str:
    """Returns a stable string for the equation parameter `param`, or "" for an unsupported type."""
    if hasattr(jaxpr := getattr(param, "jaxpr", param), "eqns"):  # a loop or branch body
        return repr(hash_outputs(param, [str(index) for index in range(len(jaxpr.invars))]))
    if isinstance(param, tuple | list):
        return repr(list(map(_serialize_param, param)))
    if isinstance(param, np.ndarray):
        return hash_array(param)
    if dataclasses.is_dataclass(param):
        return _serialize_param([getattr(param, field.name) for field in dataclasses.fields(param)])
    has_stable_repr = isinstance(
        param, int | float | str | enum.Enum | np.dtype | np.generic | type
    )
    return repr(param) if has_stable_repr else ""
