"""Describes the training and validation data that was passed to `fit`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpukit.compat import models
from tpukit.compat.keras.fit import EpochIterator, FitAdapter
from tpukit.training.data import iterator_state
from tpukit.training.state import variables

if TYPE_CHECKING:
    from tpukit.training.data.tf_data import TFDataPipeline


class FitInput:
    """Wraps the training data or the validation data of a `fit` call."""

    def __init__(self, fit: FitAdapter, argument_name: str) -> None:
        """Wraps the argument `argument_name` of `fit`, which is "x" or "val_x"."""
        self.x, self._model = fit.arguments[argument_name], fit.model
        self.is_tf_data = models.is_framework_instance(
            self.x, "DatasetV2", "DistributedDatasetInterface"
        )
        self.is_py_dataset = hasattr(self.x, "on_epoch_end")
        self.recorder: Any = None

    def attach_recorder(
        self, epoch_iterator: EpochIterator, get_trained_batch_count: Callable[[], int | None]
    ) -> None:
        """Makes `epoch_iterator` read through a state recorder, for a PyDataset or Grain input."""
        if (dataset := epoch_iterator.get_underlying_dataset()) is None:
            return
        if epoch_iterator.adapter_type == "sequence":
            self.recorder = iterator_state.PyDatasetStateRecorder(dataset, get_trained_batch_count)
            epoch_iterator.install_dataset_proxy(self.recorder)
        elif epoch_iterator.adapter_type == "grain":
            self.recorder = iterator_state.GrainStateRecorder(get_trained_batch_count)
            epoch_iterator.install_dataset_proxy(self.recorder.wrap_dataset(dataset))

    @classmethod
    def from_fit(cls, fit: FitAdapter) -> tuple["FitInput", "FitInput | None"]:
        """Returns the training input of `fit`, and its validation input or None."""
        return cls(fit, "x"), cls(fit, "val_x") if "val_x" in fit.arguments else None

    @functools.cached_property
    def pipeline(self) -> "TFDataPipeline | None":
        """Returns the `tf.data` pipeline, or None if the input is not an inspectable pipeline."""
        if not self.is_tf_data:
            return None
        from tpukit.compat.tf import datasets
        from tpukit.training.data.tf_data import TFDataPipeline

        try:
            dataset = datasets.unwrap_distributed(self.x)
            return None if dataset is None else TFDataPipeline(dataset)
        except datasets.SERIALIZATION_ERRORS:
            return None

    @functools.cached_property
    def variables(self) -> list[Any]:
        """Returns the pipeline's small variables, such as an augmentation's seed or strength.

        These variables are rewound with the data, so model variables other than seeds are excluded.
        """
        if not self.pipeline:
            return []
        from tpukit.compat.tf import datasets, remote

        model_variable_ids = {
            id(replica)
            for variable in variables.get_variables(self._model).values()
            for replica in remote.get_replica_variables(variable)
        }
        return [
            variable
            for variable in datasets.get_variables(self.pipeline.dataset)
            if variable.shape.num_elements() <= 4
            and (
                id(variable) not in model_variable_ids
                or (variable.dtype.is_integer and variable.shape.rank)
            )
        ]

    @property
    def shuffle_counters(self) -> list[Any]:
        """Returns the counters of how many orders each seeded shuffle has generated."""
        return self.pipeline.shuffle_counters if self.pipeline else []
