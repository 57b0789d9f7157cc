"""Rebuilds the remote state of a `fit` call on a new worker from client-side backups."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpukit.compat import runtime
from tpukit.compat.tf import datasets, remote
from tpukit.compat.tf.dataset_recovery import RemoteDatasetBackup
from tpukit.compat.tf.tensor_recovery import RemoteTensorBackup
from tpukit.console import log_info, log_warning
from tpukit.errors import WorkerError
from tpukit.patching import patch_attributes
from tpukit.remote import health_check
from tpukit.training.loop import TrainingLoop
from tpukit.training.state import variables

RESTART_TIMEOUT_SECONDS = 30 * 60
POLL_TIMEOUT_SECONDS = 2.0
BACKOFF_TIMEOUT_SECONDS = 30


class WorkerStateRebuilder:
    """Backs up the remote state of `loop` on construction, and rebuilds it on a new worker.

    `unrecoverable_resources` describes the resources that can't be backed up. `watchdog` monitors
    the current connections.
    """

    def __init__(self, loop: TrainingLoop) -> None:
        self.loop, self.model = loop, loop.fit.model
        self.cluster_spec = tf.train.ClusterSpec(runtime.get_remote_jobs())
        self.resolver = remote.find_cluster_resolver(
            self.model.distribute_strategy, self.cluster_spec
        )
        self.incarnations = self.query_workers(health_check.WORKER_TIMEOUT_SECONDS)
        self.inputs = [
            fit_input for fit_input in (loop.train_input, loop.validation_input) if fit_input
        ]
        self.watchdog = health_check.WorkerWatchdog()
        self.unrecoverable_resources: list[str] = []
        self._tensor_backup = RemoteTensorBackup(self.model)
        self._dataset_backup = RemoteDatasetBackup(list(self._serialize_datasets()))

    def _serialize_datasets(self) -> Iterator[tuple[Any, Any]]:
        """Yields each dataset to rebuild with its graph, and reports unrecoverable inputs."""
        for fit_input in self.inputs:
            pipeline = fit_input.pipeline
            if pipeline and (graph_def := _try_serialize(pipeline.dataset)):
                yield pipeline.dataset, graph_def
                if fit_input is self.loop.train_input and (skipper := pipeline.default_skipper):
                    yield skipper.raw_dataset, datasets.get_graph_def(skipper.raw_dataset)
            elif fit_input.is_tf_data and not datasets.is_from_function(fit_input.x):
                self._report_unrecoverable("a dataset that TensorFlow can't serialize")
            elif hasattr(fit_input.x, "__next__"):
                self._report_unrecoverable("a generator, which can't be rewound")

    def _report_unrecoverable(self, *resources: str) -> None:
        """Adds `resources` to `unrecoverable_resources`, and logs a warning that names them."""
        self.unrecoverable_resources += resources
        log_warning(
            f"This fit uses {' and '.join(resources)}. That can't be rebuilt on a new worker, "
            "so losing the worker will end fit. Its checkpoints still resume in a new process."
        )

    def check_step_captures(self) -> None:
        """Reports the remote resources in the traced train step that have no backup."""
        if captures := set(
            self._tensor_backup.find_unrecoverable_captures(self._get_step_variables())
        ):
            self._report_unrecoverable(*sorted(captures))

    def build_model(self) -> None:
        """Builds the model, and backs up the tensors and tables of the built model."""
        self.loop.fit.build_variables()
        self._tensor_backup = RemoteTensorBackup(self.model)

    def restart_watchdog(self) -> None:
        """Makes `watchdog` monitor the connections that are open now."""
        self.watchdog.watch_workers(health_check.get_task_addresses(self.cluster_spec))

    def query_workers(
        self, timeout_seconds: float, wait_for_ready: bool = False
    ) -> list[bytes | None]:
        """Returns each worker's incarnation, or None if none arrives within `timeout_seconds`."""
        return [
            health_check.query_incarnation(address, timeout_seconds, wait_for_ready)
            for address in health_check.get_task_addresses(self.cluster_spec)
        ]

    def _get_step_variables(self) -> list[Any]:
        """Returns all variables that the train step reads."""
        return [
            *variables.get_variables(
                self.model, self.loop.fit.get_global_seed_variables(False)
            ).values(),
            *self.loop.fit.get_auxiliary_variables(),
        ]

    def _wait_for_workers(self) -> None:
        """Waits up to `RESTART_TIMEOUT_SECONDS` for all workers to respond, at any address."""
        start_time, has_logged = time.monotonic(), False
        while None in (incarnations := self.query_workers(POLL_TIMEOUT_SECONDS)):
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds > RESTART_TIMEOUT_SECONDS:
                addresses = health_check.get_task_addresses(self.cluster_spec)
                raise WorkerError(
                    f"Timed out after {RESTART_TIMEOUT_SECONDS / 60:g} minutes waiting for the "
                    f"worker at {addresses[incarnations.index(None)]}.\n"
                    "The checkpoints are intact. Restart the worker, then run this again to resume."
                )
            if elapsed_seconds > POLL_TIMEOUT_SECONDS and not has_logged:
                has_logged = True
                log_info(
                    f"Waiting up to {RESTART_TIMEOUT_SECONDS / 60:g} minutes for the worker to "
                    "become available."
                )
            time.sleep(min(1, 0.1 + elapsed_seconds / 10))
            # A worker may restart at a new address. A TPU resolver raises until the TPU is healthy.
            with contextlib.suppress(Exception):
                resolved_spec = self.resolver.cluster_spec()
                self.cluster_spec = (
                    resolved_spec
                    if health_check.get_task_addresses(resolved_spec)
                    else self.cluster_spec
                )
        remote.wait_until_healthy(self.resolver, RESTART_TIMEOUT_SECONDS)
        self.incarnations = incarnations

    def reconnect_and_rebuild(self) -> None:
        """Waits for the workers, reconnects, and rebuilds all remote state except variable values.

        The caller restores the variable values from a snapshot.
        """
        self._wait_for_workers()
        # Objects of the old connection raise its error again when they are garbage collected.
        with patch_attributes(sys, unraisablehook=lambda unraisable: None):
            self._wait_for_backoff()
            remote.reconnect(self.cluster_spec)
            self.restart_watchdog()
            self._rebuild_resources()

    def _wait_for_backoff(self) -> None:
        """Waits while TensorFlow rejects a recently failed address, which lasts about a second."""
        deadline = time.monotonic() + BACKOFF_TIMEOUT_SECONDS
        while (
            remote.has_unreachable_worker(self.cluster_spec)
            and self.query_workers(POLL_TIMEOUT_SECONDS) == self.incarnations
            and time.monotonic() < deadline
        ):
            time.sleep(0.2)

    def _rebuild_resources(self) -> None:
        """Recreates the strategy, variables, tensors, datasets and iterators on the new worker."""
        fit = self.loop.fit
        fit.close_iterators()
        remote.clear_function_caches(self.model)
        remote.rebuild_strategy(self.model.distribute_strategy)
        for variable in (*self._dataset_backup.variables, *self._get_step_variables()):
            remote.rebuild_variable(variable, self._dataset_backup.shared_names)
        self._tensor_backup.rebuild()
        self._dataset_backup.rebuild()
        for fit_input in self.inputs:
            if fit_input.is_tf_data and datasets.unwrap_distributed(fit_input.x) is not fit_input.x:
                datasets.redistribute_dataset(fit_input.x, self.model.distribute_strategy)
        self.loop.loader_state.reset()
        fit.recreate_iterators()
        self.loop.loader_state.reset()  # Creating the iterators advanced each PyDataset.


def _try_serialize(dataset: Any) -> Any:
    """Returns the graph of `dataset` with its data, or None if TensorFlow can't serialize it."""
    try:
        return datasets.get_graph_def(dataset)
    except datasets.SERIALIZATION_ERRORS:
        return None
