"""Tracks the position of a run: its step, and the state of the RNGs that order its data."""

import copy
import dataclasses
from typing import Any

import numpy as np

from tpukit.checkpoint.format.array_conversion import to_host_array
from tpukit.compat import runtime
from tpukit.fingerprint import rngs
from tpukit.training.data.inputs import FitInput

# The keys are part of the checkpoint format, so renaming a field must not change them.
_FIELD_BY_STORED_KEY = {
    "epoch": "epoch",
    "step": "step",
    "executions": "execution_count",
    "past": "finished_epochs",
    "pass_epoch": "pass_epoch",
    "pass_state": "pass_state",
    "first_read_state": "first_read_state",
    "origin": "initial_data_state",
    "stopped": "stopped",
    "begun": "has_begin_hooks_run",
    "logs": "logs",
}


@dataclasses.dataclass
class TrainingPosition:
    """Holds the progress of training and of the current pass (one iterator's lifetime).

    `step` counts batches across epochs, and `epoch` counts finished epochs.
    """

    epoch: int
    step: int = 0
    execution_count: int = 0  # calls of the train function in this epoch
    # One `(execution_count, ending)` per epoch. The ending is "full" (completed), "dry" (the data
    # was exhausted) or "cut" (stopped early).
    finished_epochs: list[Any] = dataclasses.field(default_factory=list)
    # The epoch in which the current iterator was created, and the random state at that time.
    pass_epoch: int | None = None
    pass_state: Any = None
    # The random state at the first read. Callbacks may sample between the pass start and that read.
    first_read_state: Any = None
    initial_data_state: Any = None  # the shuffle counts and the random state when `fit` began
    stopped: bool = False
    has_begin_hooks_run: bool = False  # for the next batch or epoch, before an exception
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def get_state(self) -> dict[str, Any]:
        """Returns the fields under their stored keys."""
        return {key: getattr(self, field) for key, field in _FIELD_BY_STORED_KEY.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Sets the fields from `state`. `FastForwarder` advances the input separately."""
        fields = {_FIELD_BY_STORED_KEY[key]: value for key, value in state.items()}
        vars(self).update(vars(TrainingPosition(**copy.deepcopy(fields))))

    @property
    def pass_execution_count(self) -> int | None:
        """Returns the execution count of the current iterator, or None between passes."""
        return None if self.pass_epoch is None else sum(self.list_pass_execution_counts())

    def list_pass_execution_counts(self) -> list[int]:
        """Returns the execution count of each epoch in the current pass, ending with `epoch`."""
        finished_count = 0 if self.pass_epoch is None else self.epoch - self.pass_epoch
        pass_epochs = self.finished_epochs[len(self.finished_epochs) - finished_count :]
        return [*(count for count, _ in pass_epochs), self.execution_count]

    def reset_data_order(self, keep_batch_index: bool) -> None:
        """Discards the recorded data order, so that changed data skips replaying finished epochs.

        The current epoch restarts unless `keep_batch_index` is true.
        """
        self.finished_epochs = [(0, "cut")] * len(self.finished_epochs)
        self.pass_epoch = self.pass_state = self.first_read_state = None
        self.execution_count *= keep_batch_index
        self.has_begin_hooks_run &= keep_batch_index


def _get_global_rngs() -> dict[str, Any]:
    """Returns the available global RNGs by library name."""
    python_rng, numpy_rng, *_ = rngs.list_global_rngs()
    rngs_by_name = {
        "numpy": numpy_rng,
        "python": python_rng,
        "tensorflow": runtime.get_op_seed_rng(),
    }
    return {name: rng for name, rng in rngs_by_name.items() if rng}


def get_random_state(fit_input: FitInput) -> dict[str, Any]:
    """Returns the state of the global RNGs and the variable values of `fit_input`.

    Keras and user-defined loaders shuffle with the global RNGs.
    """
    state = {name: rngs.get_rng_state(rng) for name, rng in _get_global_rngs().items()}
    return state | {"data": [to_host_array(variable).tolist() for variable in fit_input.variables]}


def set_random_state(
    state: dict[str, Any], fit_input: FitInput, include_variables: bool = True
) -> None:
    """Restores the global RNGs, and the variables of `fit_input` if `include_variables` is true."""
    for name, rng in _get_global_rngs().items():
        if name in state:
            rngs.set_rng_state(rng, state[name])
    for variable, value in zip(
        fit_input.variables, state["data"] if include_variables else [], strict=False
    ):
        if np.shape(value) == tuple(variable.shape):  # an edit may have changed the variables
            variable.assign(value)
