"""Defines the `SafeCheckpoint` Keras callback."""

import contextlib
from datetime import timedelta
from typing import Any, override

from tpukit import environment
from tpukit.checkpoint import policy
from tpukit.checkpoint.format.manifest import RUN_NAME_PATTERN
from tpukit.checkpoint.runs.default_directory import get_resume_hint
from tpukit.compat import models, runtime
from tpukit.compat.keras import fit_interception
from tpukit.compat.keras.fit import FitAdapter
from tpukit.compile_cache import activation
from tpukit.console import log_warning
from tpukit.diagnostics.error_matching import explain
from tpukit.errors import TpukitError, UsageError
from tpukit.fingerprint.process_state import process_state
from tpukit.remote import data_access
from tpukit.storage.paths import PathOrUrl, is_bucket_url, resolve_local_path
from tpukit.training import accelerator, compatibility, partial_training, time_limit
from tpukit.training.options import SafeCheckpointOptions
from tpukit.training.session import TrainingSession


class SafeCheckpoint(fit_interception.CompatibleCallback):
    """Callback that saves training periodically and resumes it exactly after a crash.

    Run the same code again after a crash to resume. If a remote worker is lost, the running `fit`
    call waits for the worker to restart and then resumes.

    Example:

    ```python
    model.fit(data, epochs=20, callbacks=[tpukit.SafeCheckpoint()])
    ```

    Args:
        directory: A local directory, a directory on Drive, `gs://bucket/prefix` or
            `s3://bucket/prefix`. Defaults to the most durable storage available.
        name: A name for the run, such as `"fold0"`. Only runs with that name, or that id, are then
            resumed.
        save_freq: `"auto"` saves as often as 1% of training time and the destination allow. Also
            accepts `"epoch"`, a number of steps, or a `datetime.timedelta`. The end of training is
            always saved.
        keep: The number of recent checkpoints to keep. By default it is 3, and a run in the
            default directory keeps only its last and best ones once it is over.
        monitor: A metric name, such as `"val_loss"`. The epoch with the best value of this metric
            is also saved and kept.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction of a loss or a Keras metric.
        resume: `True` resumes the matching run. `False` starts a new run and leaves earlier runs
            unchanged. `"latest"` and `"best"` need a `name`: they resume the matching run, and
            otherwise continue the newest run with that name despite edits, from its last or best
            checkpoint. A run's id, such as `"run-0003-3f9c2a71d0be"`, continues that run.
        max_restarts: The maximum number of consecutive worker failures without progress.
        max_time: A `datetime.timedelta`, measured from the start of the process, after which `fit`
            saves and returns with `paused` set. The next process resumes from that checkpoint.

    Attributes:
        run_directory: The directory of the run, or `None` until `fit` has begun.
        paused: Whether the last `fit` call paused before the end of training.

    Raises:
        UsageError: If an argument is invalid. `fit` also raises this error if `callbacks` has a
            second `SafeCheckpoint` or a `BackupAndRestore`, or if `mode` cannot be inferred.
    """

    def __init__(
        self,
        directory: PathOrUrl | None = None,
        *,
        name: str | None = None,
        save_freq: policy.SaveFreq = "auto",
        keep: int | None = None,
        monitor: str | None = None,
        mode: str = "auto",
        resume: bool | str = True,
        max_restarts: int = 10,
        max_time: timedelta | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("auto", "min", "max"):
            raise UsageError(f'mode must be "auto", "min" or "max". Got {mode!r}.')
        if not isinstance(monitor, str | None):
            raise UsageError(f'monitor must be a name, such as "val_loss". Got {monitor!r}.')
        if not (name is None or (isinstance(name, str) and name.isprintable() and name.strip())):
            raise UsageError(f'name must be a line of text, such as "fold0". Got {name!r}.')
        _validate_resume(resume, name)
        if not isinstance(max_time, timedelta | None):
            raise UsageError(
                f"max_time must be a timedelta, such as timedelta(hours=8.5). Got {max_time!r}."
            )
        self._checkpoint_options = SafeCheckpointOptions(
            directory
            if directory is None or is_bucket_url(directory)
            else resolve_local_path(directory),
            name or "",
            policy.validate_save_freq(save_freq),
            None if keep is None else policy.validate_integer("keep", keep, 1),
            monitor,
            mode,
            resume,
            policy.validate_integer("max_restarts", max_restarts, 0),
            max_time,
        )
        self.run_directory: str | None = None
        self.paused = False
        activation.enable_cache()
        if runtime.get_worker_addresses() or environment.get_remote_tpu_address():
            fit_interception.wrap_first_batch_read(
                SafeCheckpoint, data_access.translate_unstaged_file_errors
            )

    @override
    def __getattribute__(self, name: str) -> Any:
        """Returns `_run_training` for `on_train_begin`, and any other attribute unchanged.

        A subclass's `on_train_begin` therefore completes before training starts, and does not need
        to call `super()`.
        """
        return super().__getattribute__("_run_training" if name == "on_train_begin" else name)

    def _run_training(self, logs: Any = None) -> None:
        """Runs the whole training inside `on_train_begin`, so that any failure can be caught."""
        fit = fit_interception.find_current_fit(self)
        compatibility.verify_fit(fit)
        callbacks = fit.callbacks.callbacks
        if sum(isinstance(callback, SafeCheckpoint) for callback in callbacks) > 1:
            raise UsageError("callbacks has more than one SafeCheckpoint. Remove the others.")
        if any(
            models.is_framework_instance(callback, "BackupAndRestore") for callback in callbacks
        ):
            raise UsageError("SafeCheckpoint replaces BackupAndRestore. Remove that callback.")
        # Keras has called this hook only on the callbacks that precede this one.
        type(self).on_train_begin(self, logs)
        for callback in callbacks[callbacks.index(self) + 1 :]:
            callback.on_train_begin(logs)
        self.paused = self._should_stay_paused(fit.model)
        if self.paused:
            partial_training.record_reason(
                fit.model, "its fit trained nothing, because an earlier fit had paused"
            )
            log_warning(
                f"An earlier fit has paused, so this one trained nothing. {get_resume_hint()}"
            )
            for callback in callbacks:
                callback.on_train_end({})
        else:
            self._run_session(fit, callbacks)
        fit_interception.skip_keras_loop(fit)

    def _run_session(self, fit: FitAdapter, callbacks: list[Any]) -> None:
        """Trains with `callbacks`, and adds an explanation to a known framework error."""
        accelerator.warn_if_tpu_unused(fit.model)
        try:
            with (
                contextlib.ExitStack() as outcome_stack,
                data_access.translate_unstaged_file_errors(),
                activation.upload_in_background(),
            ):
                session = TrainingSession(fit, list(callbacks), self._checkpoint_options)
                outcome_stack.enter_context(session.record_outcome())
                self.run_directory = session.run.storage.url
                session.run_training()
                self.paused = session.is_paused
        except Exception as error:
            if not isinstance(error, TpukitError) and (explanation := explain(error)):
                error.add_note(f"tpukit: {explanation}")
            raise
        finally:
            fit.select_callbacks(callbacks)

    def _should_stay_paused(self, model: Any) -> bool:
        """Returns whether to skip training `model` because an earlier `fit` call paused.

        After a pause, a later `fit` would start from partially trained weights.
        """
        if not (paused_model_ref := process_state.paused_model):
            return False
        max_time = self._checkpoint_options.max_time
        return (
            paused_model_ref() is not model
            if max_time is None
            else time_limit.is_time_limit_reached(max_time)
        )


def _validate_resume(resume: object, name: str | None) -> None:
    """Raises `UsageError` unless `resume` is valid for a run called `name`."""
    if resume in ("latest", "best"):
        if name is None:
            raise UsageError(
                f'resume="{resume}" needs a name, or one fold could continue from another.\n'
                f'Pass one, as in SafeCheckpoint(name="fold0", resume="{resume}").'
            )
    elif not (isinstance(resume, bool) or RUN_NAME_PATTERN.fullmatch(str(resume))):
        raise UsageError(
            'resume must be True, False, "latest", "best" or a run\'s id, such as '
            f'"run-0003-3f9c2a71d0be". Got {resume!r}.\n`tpukit ls DIRECTORY` lists the runs.'
        )
