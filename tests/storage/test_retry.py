"""Tests the retrying of storage operations."""

import errno
import io
import time

import pytest

from tpukit import TpukitError
from tpukit.storage import open_storage
from tpukit.storage.base import ChunkIterable
from tpukit.storage.local import LocalStorage
from tpukit.storage.retry import RetryingStorage, call_with_retries


@pytest.mark.parametrize(
    ("error_code", "retry_seconds", "expected_attempts"),
    [(errno.EIO, 1, 3), (errno.ENOTCONN, 1, 3), (errno.ENOSPC, 1, 1), (errno.EIO, 0, 1)],
)
def test_only_transient_errors_are_retried(error_code, retry_seconds, expected_attempts):
    errors = [OSError(errno.EACCES, "last"), OSError(error_code, "b"), OSError(error_code, "a")]

    def raise_next_error():
        raise errors.pop()

    with pytest.raises(OSError, match="last" if expected_attempts == 3 else "a"):
        call_with_retries(raise_next_error, retry_seconds)
    assert len(errors) == 3 - expected_attempts


def test_first_failure_after_retry_period_is_still_retried():
    outcomes = ["done", OSError(errno.EIO, "reset")]

    def run_transfer():
        if isinstance(outcome := outcomes.pop(), OSError):
            time.sleep(0.1)
            raise outcome
        return outcome

    assert call_with_retries(run_transfer, 0.05) == "done"


def test_interrupted_write_restarts_from_first_byte(working_directory):
    def generate_chunks():
        yield b"first "
        if failures:
            raise failures.pop()
        yield b"second"

    failures, storage = (
        [OSError(errno.EIO, "reset")],
        RetryingStorage(LocalStorage(working_directory), 1),
    )
    assert storage.create("a", ChunkIterable(generate_chunks)) == 12
    assert (working_directory / "a").read_bytes() == b"first second"
    with pytest.raises(TypeError):
        storage.create("b", generate_chunks())


def test_interrupted_read_resumes_in_reopened_file(working_directory):
    class SingleReadFile(io.BytesIO):
        def readinto(self, buffer):
            byte_count, self.readinto = super().readinto(buffer), self.raise_disconnected
            return byte_count

        def raise_disconnected(self, buffer):
            raise OSError(errno.ENOTCONN, "disconnected")

    class DisconnectingStorage(LocalStorage):
        def open(self, name):
            return SingleReadFile(b"abcdef")

    with RetryingStorage(DisconnectingStorage(working_directory), 1).open("a") as file:
        assert [file.read(2) for _ in range(4)] == [b"ab", b"cd", b"ef", b""]


def test_retry_seconds_is_read_from_environment_and_validated(monkeypatch):
    assert open_storage("run").get_child("inner").retry_seconds == 0.3
    monkeypatch.setenv("TPUKIT_RETRY_SECONDS", "a minute")
    with pytest.raises(TpukitError, match="TPUKIT_RETRY_SECONDS must be a number"):
        open_storage("run")
