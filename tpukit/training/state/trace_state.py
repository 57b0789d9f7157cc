"""Makes a resumed run trace its steps with the Python state that the original run traced with.

A compiled step reads Python values only while it is traced. If a callback later changes a loss
weight or a `trainable` flag, the step keeps the old value until the callback has it traced again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpukit.compat import models
from tpukit.compat.keras.fit import FitAdapter
from tpukit.console import log_warning
from tpukit.fingerprint import mutable_state
from tpukit.fingerprint.mutable_state import StateNode
from tpukit.training.state.objects import Changes, ObjectState


class TraceState:
    """Records the state of the model's `nodes` whenever `fit` has a new train function."""

    def __init__(self, fit: FitAdapter, object_state: ObjectState, nodes: list[StateNode]) -> None:
        self.has_recompiled = False
        self._fit, self._object_state = fit, object_state
        # TensorFlow reads variables as it runs. JAX traces again when the trainable weights change.
        self._nodes = [
            node
            for node in ([] if fit.model.run_eagerly else nodes)
            if not (
                isinstance(node, mutable_state.TrainableFlag)
                if fit.is_jax
                else models.is_variable(node.target)
            )
        ]
        self._train_function: Any = None
        self._state: Any = None
        self._restored_changes: Changes | None = None
        self._last_epoch = 0  # Later epochs have no batch shape that is yet to be traced.

    def get_state(self) -> dict[str, Any]:
        """Returns the state at the last trace."""
        return {"objects": self._state, "recompiled": self.has_recompiled}

    def set_state(self, state: dict[str, Any], epoch: int) -> bool:
        """Applies `state` to the steps of `epoch`, and returns whether it has any changes."""
        self._state, self.has_recompiled = state["objects"], state["recompiled"]
        self._last_epoch = epoch
        has_state = self._state and self._nodes
        self._restored_changes = self._object_state.decode(self._state)[0] if has_state else None
        return bool(self._restored_changes)

    def keep_train_function(self) -> None:
        """Declares that the current train function stands for the one that was restored."""
        self._train_function = self._fit.model.train_function

    @contextlib.contextmanager
    def apply_to_step(self, epoch: int) -> Iterator[None]:
        """Gives the model its state at the trace, while the context runs a step of `epoch`."""
        if self._fit.model.train_function is not self._train_function:
            self._record_trace()
        if self._restored_changes is None or epoch > self._last_epoch:
            yield
            return
        current = {
            n: np.copy(n.read()) if isinstance(n, mutable_state.Buffer) else n.read()
            for n in self._nodes
            if n.has_changed()
        }
        self._object_state.apply(self._nodes, self._restored_changes)
        try:
            yield
        finally:
            self._object_state.apply([*current, *self._restored_changes], current)

    def _record_trace(self) -> None:
        if self._fit.has_recompiled() and not self.has_recompiled:
            self.has_recompiled = True
            log_warning(
                "A callback has compiled the model again, which a checkpoint can't store. After an "
                "interruption, training is therefore repeated from the last checkpoint before this "
                "point. To avoid this, use one fit call for each phase."
            )
        self.keep_train_function()
        self._restored_changes = None
        self._state = self._object_state.capture(
            self._nodes, max_copy_bytes=mutable_state.QUICK_CHECK_BYTES
        )
