"""The exceptions that tpukit raises. Each message states the cause, then the next step."""


class TpukitError(Exception):
    """The base class of every error that tpukit raises.

    The message states the cause, then the next step.

    Example:

    ```python
    try:
        tpukit.restore(model, "run")
    except tpukit.TpukitError as error:
        print(error)
    ```
    """


class UsageError(TpukitError, ValueError):
    """An argument, or a combination of arguments, is invalid or unsupported."""


class DatasetError(TpukitError):
    """A dataset can't be found, read or staged where training can access it."""


class StorageError(TpukitError):
    """A directory or bucket can't be accessed, read or written."""


class CheckpointError(TpukitError):
    """Checkpoints are missing or can't be used."""


class RunMismatchError(CheckpointError):
    """The checkpoints belong to another run or another model."""


class ConcurrentWriterError(CheckpointError):
    """Another running process is saving checkpoints for the same run."""


class ExportError(TpukitError):
    """A model can't be exported in a form that loads on another machine."""


class WorkerError(TpukitError):
    """A remote worker is unreachable, or fails repeatedly."""
