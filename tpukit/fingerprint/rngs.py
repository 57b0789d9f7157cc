"""Reads and writes the state of Python's, NumPy's and Keras's random number generators."""

import functools
import random
import sys
from typing import Any

import numpy as np

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import models, runtime

MAX_TYPED_SEED = 10_000  # People type seeds below this, and programs sample seeds above it.


def is_rng(value: Any) -> bool:
    """Returns whether `value` is a NumPy or Python RNG that has a state."""
    rng_types = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, rng_types) and not isinstance(value, random.SystemRandom)


def is_seed_variable(value: Any) -> bool:
    """Returns whether `value` is the variable of a `SeedGenerator` or `tf.random.Generator`."""
    return models.is_variable(value) and "int" in str(value.dtype) and len(value.shape) == 1


def list_global_rngs() -> list[Any]:
    """Returns Python's and NumPy's global RNGs, and PyTorch's if it is imported."""
    torch = sys.modules.get("torch")
    global_rngs = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
    return [*global_rngs, torch.default_generator] if torch else global_rngs


def get_rng_state(rng: Any) -> Any:
    """Returns the state of `rng`, or of a seed variable, as numbers and arrays."""
    match rng:
        case random.Random():
            _, words, gauss_next = rng.getstate()
            return np.array(words, np.uint32), gauss_next
        case np.random.RandomState():
            return rng.get_state(legacy=False)
        case np.random.Generator():
            return rng.bit_generator.state
        case _ if models.is_variable(rng):
            return array_conversion.to_host_array(rng).copy()
    return rng.get_state()  # PyTorch's generator


def set_rng_state(rng: Any, state: Any) -> None:
    """Sets `rng` to a `state` that `get_rng_state` returned."""
    match rng:
        case random.Random():
            rng.setstate((3, tuple(state[0].tolist()), state[1]))
        case np.random.Generator():
            rng.bit_generator.state = state
        case _ if models.is_variable(rng):
            rng.assign(state)
        case _:
            rng.set_state(state)


def create_rng(type_name: str, state: Any) -> Any:
    """Returns a new RNG of the class `type_name` that can take `state`."""
    if type_name != "Generator":
        return {"Random": random.Random, "RandomState": np.random.RandomState}[type_name]()
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return np.random.Generator(classes[state["bit_generator"]]())


def is_seeded_from_entropy(rng: Any) -> bool:
    """Returns whether `rng` is a NumPy `Generator` that was created without a seed."""
    seed_sequence = getattr(getattr(rng, "bit_generator", None), "seed_seq", None)
    return max(np.ravel(getattr(seed_sequence, "entropy", 0)).tolist()) >= 1 << 64


def find_global_seed() -> int | None:
    """Returns the seed given to Keras or TensorFlow, or a typed seed given to `random.seed`."""
    seed = runtime.get_global_seed()
    # Keras's initializers sample their seeds from Python's global RNG.
    return _index_typed_seeds().get(random.getstate()[1][1:3]) if seed is None else seed


@functools.cache
def _index_typed_seeds() -> dict[tuple[int, ...], int]:
    """Returns each typed seed by two state words, which last for its first 624 samples."""
    rng, seeds_by_words = random.Random(), {}
    for seed in range(MAX_TYPED_SEED):
        rng.seed(seed)
        seeds_by_words[rng.getstate()[1][1:3]] = seed
        rng.random()  # The first sample regenerates the words.
        seeds_by_words[rng.getstate()[1][1:3]] = seed
    return seeds_by_words
