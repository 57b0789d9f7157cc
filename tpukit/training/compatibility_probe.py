"""Trains a tiny model through Keras's loop and through tpukit's, and compares the two.

`compatibility` runs this module as a child process.
"""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpukit.compat.keras.fit_interception import keras
from tpukit.errors import StorageError
from tpukit.training.callback import SafeCheckpoint
from tpukit.training.compatibility import PROBE_RESULT_VARIABLE

_X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
_Y = np.sin(_X.sum(axis=1, keepdims=True))
_STOP_EPOCH = 2
# The arguments of `compile` and of `fit` in each scenario. The
# 22 rows end in a partial batch, and the second scenario is stopped before its last epoch.
_SCENARIOS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({}, {"epochs": 2, "validation_data": (_X, -_Y, _Y[:, 0] ** 2), "validation_batch_size": 16}),
    (
        {"steps_per_execution": 2},
        {"epochs": 5, "initial_epoch": 1, "shuffle": False, "steps_per_epoch": 2}
        | {"validation_split": 0.25, "validation_freq": 2, "validation_steps": 1},
    ),
]


def _record_training(scenario_index: int, callbacks: list[Any]) -> tuple[list[str], list[bytes]]:
    """Trains scenario `scenario_index` with `callbacks`, and returns its hook calls and weights."""
    hook_calls = []

    def record_call(callback: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
        arguments = [repr(_to_comparable(value)) for value in (*args, *kwargs.values())]
        hook_calls.append(f"{hook_name}({', '.join(arguments)})")
        if hook_name == "on_epoch_end" and args[0] == _STOP_EPOCH:
            callback.model.stop_training = True

    hooks = {
        name: functools.partialmethod(record_call, name)
        for name in dir(keras.callbacks.Callback)
        if name.startswith("on_")
    }
    recorder = type("HookRecorder", (keras.callbacks.Callback,), hooks)()
    compile_kwargs, fit_kwargs = _SCENARIOS[scenario_index]
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), *layers])
    optimizer = keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, "mse", metrics=["mae"], **compile_kwargs)
    history = model.fit(
        _X, _Y, batch_size=4, verbose=0, callbacks=[*callbacks, recorder], **fit_kwargs
    )
    hook_calls.append(f"the returned history {_to_comparable(history.history)}")
    return hook_calls, [weight.tobytes() for weight in model.get_weights()]


def _to_comparable(value: Any) -> Any:
    """Returns `value` with its dicts sorted, and its tensors converted to Python numbers."""
    if isinstance(value, dict):
        return {key: _to_comparable(value[key]) for key in sorted(value)}
    return np.asarray(value).tolist()


def _find_differences(scenario_index: int) -> Iterator[str]:
    """Yields a message for each way in which the two loops differ in scenario `scenario_index`."""
    expected_calls, expected_weights = _record_training(scenario_index, [])
    try:
        callback = SafeCheckpoint(f"scenario-{scenario_index}")
        actual_calls, actual_weights = _record_training(scenario_index, [callback])
    except (OSError, MemoryError, StorageError):  # These say nothing about Keras.
        raise
    except Exception as error:
        yield f"tpukit's loop raises {type(error).__name__}: {str(error).partition('\n')[0]}"
        return
    for expected, actual in itertools.zip_longest(expected_calls, actual_calls):
        if expected != actual:
            yield f"Keras gives callbacks {expected}, and tpukit gives {actual}"
            break
    if actual_weights != expected_weights:
        yield "the trained weights differ"


if __name__ == "__main__":
    results = (list(_find_differences(index)) for index in range(len(_SCENARIOS)))
    Path(os.environ[PROBE_RESULT_VARIABLE]).write_text(json.dumps(next(filter(None, results), [])))
