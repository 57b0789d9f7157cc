"""Records on local disk which process last held the write lock of each run."""

import contextlib

import psutil

from tpukit.checkpoint.store.pending_uploads import get_fallback_path


def record_writer(url: str) -> None:
    """Records that this process is the writer of the run at `url`."""
    get_fallback_path(url).with_suffix(".writer").write_text(_identify_process(psutil.Process()))


def is_called_by_writer(url: str) -> bool:
    """Returns whether this process, or an ancestor, was the last writer of the run at `url`."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        writer_id = get_fallback_path(url).with_suffix(".writer").read_text()
        return writer_id in map(_identify_process, [psutil.Process(), *psutil.Process().parents()])
    return False


def _identify_process(process: psutil.Process) -> str:
    """Returns an id for `process` that, unlike its PID, is not reused."""
    return f"{process.pid} {process.create_time()}"
