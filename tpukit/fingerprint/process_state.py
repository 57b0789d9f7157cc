"""Records what this process has trained, and marks its finished runs when it exits cleanly."""

import atexit
import dataclasses
import sys
import time
import weakref
from typing import Any

import psutil

from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.compat import layer_members
from tpukit.console import logger
from tpukit.errors import TpukitError
from tpukit.fingerprint.comparison import RunFingerprint, compare_fingerprints


@dataclasses.dataclass
class ProcessState:
    """Holds what later `fit` calls need to know about earlier ones.

    Attributes:
        finished_runs: The fingerprint of each finished run, by URL.
        trained_layers: The layers that a finished `fit` call may have changed.
        training_run_ids: The id of the run that last trained each layer.
        opened_urls: The runs that have been opened for writing.
        runs_to_close: The finished runs that a clean exit marks as closed.
        paused_model: A weak reference to the model whose `fit` has paused, until it continues.
        reported_urls: The runs that a message has named as not continued.
    """

    finished_runs: dict[str, RunFingerprint] = dataclasses.field(default_factory=dict)
    trained_layers: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)
    training_run_ids: weakref.WeakKeyDictionary[Any, str] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    opened_urls: set[str] = dataclasses.field(default_factory=set)
    runs_to_close: list[RunDirectory] = dataclasses.field(default_factory=list)
    paused_model: Any = None
    reported_urls: set[str] = dataclasses.field(default_factory=set)

    def count_equal_runs(self, fingerprint: RunFingerprint, directory_url: str) -> int:
        """Returns how many runs with `fingerprint` this process has finished in `directory_url`."""
        return sum(
            not compare_fingerprints(finished, fingerprint).differences
            for url, finished in self.finished_runs.items()
            if url.startswith(f"{directory_url}/")
        )

    def record_training(self, run_id: str, model: Any) -> None:
        """Records that the run `run_id` has changed the trainable weights of `model`."""
        for layer in layer_members.flatten_layers(model):
            if layer.trainable and layer_members.get_direct_weights(layer):
                self.training_run_ids[layer] = run_id

    def find_training_run(self, model: Any) -> str:
        """Returns the id of the newest run that has trained part of `model`, or ""."""
        run_ids = (
            self.training_run_ids.get(layer, "") for layer in layer_members.flatten_layers(model)
        )
        return max(run_ids, default="")

    def record_pause(self, model: Any) -> None:
        """Records that the `fit` call of `model` has paused."""
        self.paused_model = weakref.ref(model)

    def record_finished_run(self, url: str, fingerprint: RunFingerprint, model: Any) -> None:
        """Records that the run at `url` has finished, so that a later `fit` is another run."""
        self.trained_layers.update(layer_members.flatten_layers(model))
        self.paused_model = None
        self.finished_runs[url] = fingerprint

    def close_runs(self) -> None:
        """Marks the finished runs as closed, since the user has had their results."""
        has_raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # A notebook survives.
        has_unfinished_fit = bool(self.opened_urls - self.finished_runs.keys())
        for run in [] if has_unfinished_fit or has_raised else self.runs_to_close:
            try:
                run.mark_closed()
            except (OSError, TpukitError) as error:
                logger.debug("Can't mark %s as closed", run.name, exc_info=error)


def get_process_age() -> float:
    """Returns the seconds since this process started, whatever the wall clock has done since."""
    return time.monotonic() - _PROCESS_START_TIME


_PROCESS_START_TIME = time.monotonic() - (time.time() - psutil.Process().create_time())
process_state = ProcessState()
atexit.register(process_state.close_runs)
