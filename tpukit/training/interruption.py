"""Lets a cell that is run again after Ctrl-C resume, although training has changed its objects."""

from typing import Any

from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.console import logger
from tpukit.errors import RunMismatchError
from tpukit.fingerprint import comparison, mutable_state
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.fingerprint.initial_values import count_steps
from tpukit.fingerprint.model_graph import format_learning_rates
from tpukit.hashing import hash_value
from tpukit.training.saver import TrainingStateSaver

_MODEL_ATTRIBUTE = "_tpukit_interruption"  # where a model has its `Interruption`


def record_interruption(saver: TrainingStateSaver) -> None:
    """Leaves on the model what a rerun of the `fit` call of `saver` in this process needs."""
    fit = saver.loop.fit
    try:
        fit.sync_state()
        fit.close_iterators()
        vars(fit.model)[_MODEL_ATTRIBUTE] = Interruption(saver)
    except Exception as error:
        logger.debug("Can't record the interruption", exc_info=error)


def discard_interruption(model: Any) -> None:
    """Makes the next `fit` call on `model` start from its current state."""
    vars(model).pop(_MODEL_ATTRIBUTE, None)


def rewind_interrupted_fit(model: Any) -> "Interruption | None":
    """Returns the interruption of `model`, if its Python objects could be rewound."""
    interruption = vars(model).get(_MODEL_ATTRIBUTE)
    return interruption if interruption and interruption.rewind_objects() else None


class Interruption:
    """Holds how the `fit` call of `saver` began, and the state in which it left the model."""

    def __init__(self, saver: TrainingStateSaver) -> None:
        self._saver, self._fit = saver, saver.loop.fit
        fingerprinter, position = saver.fingerprinter, saver.loop.position
        self._fingerprint, self._optimizers = (
            fingerprinter.fingerprint,
            fingerprinter.model.optimizers,
        )
        self._optimizer, self._has_recompiled = (
            self._fit.model.optimizer,
            self._fit.has_recompiled(),
        )
        self._model_digest = self._hash_model()
        self.run_url, self.initial_data_state = saver.writer.store.url, position.initial_data_state
        # An abort within the first step leaves `position` at 0, although the step may have run.
        initial_count = self._fingerprint[comparison.SETTINGS].fields["steps_trained_beforehand"]
        self.has_trained = position.step > 0 or str(count_steps(self._optimizers)) != initial_count
        graphs = [
            fingerprinter.model.graph,
            *(entry.graph for entry in fingerprinter.modifying_callbacks),
            *(graph for data in fingerprinter.inputs.values() for graph in data.graphs),
        ]
        self._versions = mutable_state.read_versions(n for g in graphs for n in g.nodes.values())

    def _hash_model(self) -> str:
        return hash_value(
            [self._saver.gather_weight_digests(), format_learning_rates(self._optimizers)]
        )

    def rewind_objects(self) -> bool:
        """Reverts what training changed, except what the user has edited since, and returns True.

        Returns False if the model has another optimizer than `fit` began with, was compiled by a
        callback, or has other weights than training left.
        """
        is_replaced = self._has_recompiled or self._fit.model.optimizer is not self._optimizer
        if is_replaced or self._hash_model() != self._model_digest:
            return False
        edited_nodes = set(mutable_state.find_changed_nodes(self._versions))
        self._saver.object_state.apply(
            (node for node in self._versions if node not in edited_nodes), {}
        )
        return True

    def rewind_fingerprint(self, fingerprinter: RunFingerprinter) -> None:
        """Gives the new fingerprint the initial values that can't be rewound."""
        data = self._fit.arguments["x"]
        has_same_generator = hasattr(data, "__next__") and fingerprinter.fit.arguments["x"] is data
        fingerprinter.adopt_initial_values(self._fingerprint, has_same_generator)

    def handle_missing_checkpoint(
        self, fingerprinter: RunFingerprinter, matching_run: RunDirectory | None
    ) -> None:
        """Undoes `rewind_fingerprint` for a trained model, which no checkpoint will overwrite.

        Raises `RunMismatchError` if the call was meant to resume `matching_run`.
        """
        if matching_run:
            discard_interruption(self._fit.model)
            raise RunMismatchError(
                f"This model was partly trained by a fit that ended before {matching_run.name} had "
                "a checkpoint, so that fit can't be resumed.\nCreate the model again and run fit. "
                "To train on from these weights in a new run, run only fit again."
            )
        fingerprinter.revert_initial_values()
