"""A failed save never stops training, and is always reported."""

import errno

import pytest

import tpukit
from tests.checkpoint.helpers import (
    list_file_names,
    list_steps,
    make_tree,
    restore_latest_step,
    save_steps,
)
from tpukit import TpukitError
from tpukit.checkpoint.store.pending_uploads import get_fallback_path

pytestmark = pytest.mark.version_independent


def save_and_wait(checkpointer, *steps):
    for step in steps:
        checkpointer.save(step, make_tree(step))
        checkpointer.wait()


@pytest.mark.parametrize("error_code", [errno.EIO, errno.ENOTCONN, errno.ENOSPC, errno.EDQUOT])
def test_failover_saves_locally_and_uploads_after_outage(
    directory, faults, read_stderr, error_code
):
    with tpukit.Checkpointer(directory) as checkpointer:
        save_and_wait(checkpointer, 1)
        faults.inject_error(directory, error_code=error_code)
        save_and_wait(checkpointer, 2, 3, 4, 5)
        stderr = read_stderr()
        assert stderr.count(str(get_fallback_path(directory))) == 1
        assert "lost" in stderr
        assert list_steps(get_fallback_path(directory)) == [3, 4, 5]
        faults.clear()
        save_and_wait(checkpointer, 6)
        assert "is writable again" in read_stderr()
    assert list_file_names(get_fallback_path(directory)) == []
    assert (list_steps(directory), len(list_file_names(directory))) == ([4, 5, 6], 6)


def test_resume_reads_primary_and_fallback_storage(directory, faults, read_stderr):
    with tpukit.Checkpointer(directory) as checkpointer:
        save_and_wait(checkpointer, 1)
        faults.inject_error(directory, ["create"])
        save_and_wait(checkpointer, 2)
    assert "still unavailable" in read_stderr()
    faults.clear()
    assert restore_latest_step(directory) == 2
    save_steps(directory, 3)
    assert (len(list_file_names(directory)), list_file_names(get_fallback_path(directory))) == (
        6,
        [],
    )


def test_transient_error_is_retried_silently(directory, faults, read_stderr):
    with tpukit.Checkpointer(directory) as checkpointer:
        save_and_wait(checkpointer, 1)
        faults.inject_error(directory, ["create"], max_failures=2)
        save_and_wait(checkpointer, 2)
    assert (read_stderr(), len(list_file_names(directory))) == ("", 4)


def test_close_raises_when_last_checkpoint_cannot_be_stored(directory, faults, read_stderr):
    checkpointer = tpukit.Checkpointer(directory)
    save_and_wait(checkpointer, 1)
    faults.inject_error(operations=["create"], error_code=errno.ENOSPC)
    for step in (2, 3):
        checkpointer.save(step, make_tree(step))
    with pytest.raises(TpukitError, match="ENOSPC"):
        checkpointer.close()
    assert read_stderr().count("Training continues") == 1
    assert restore_latest_step(directory) == 1


@pytest.mark.parametrize("status", [401, 408, 429, 500, 503])
def test_transient_gcs_errors_are_retried(gcs, bucket, read_stderr, monkeypatch, status):
    monkeypatch.setenv("TPUKIT_RETRY_SECONDS", "3")
    failed_requests = set()

    def fail_first_attempt(method, path):
        # The bucket's settings are optional, so the request for them is not retried.
        is_object_request = f"/b/{bucket}/o" in path
        if (
            is_object_request
            and (method, path) not in failed_requests
            and len(failed_requests) < 12
        ):
            failed_requests.add((method, path))
            return status

    gcs.fault_hook = fail_first_attempt
    save_steps(f"gs://{bucket}/run", 1, 2, keep=1)
    assert (
        restore_latest_step(f"gs://{bucket}/run"),
        len(gcs.list_object_names(bucket)),
        read_stderr(),
    ) == (2, 2, "")


def test_dropped_response_to_successful_write_is_not_an_error(gcs, bucket, read_stderr):
    with tpukit.Checkpointer(f"gs://{bucket}/run") as checkpointer:
        save_and_wait(checkpointer, 1)
        drop_decisions = iter([True, False, True, False])
        gcs.should_drop_response = lambda method, path: method == "POST" and next(drop_decisions)
        save_and_wait(checkpointer, 2)
    assert next(drop_decisions, "exhausted") == "exhausted"
    assert (
        restore_latest_step(f"gs://{bucket}/run"),
        len(gcs.list_object_names(bucket)),
        read_stderr(),
    ) == (2, 4, "")


def test_expired_credentials_cause_failover_without_logging_token(
    gcs, bucket, read_stderr, monkeypatch
):
    import google.auth.credentials
    import google.auth.exceptions

    class RevocableCredentials(google.auth.credentials.Credentials):
        is_revoked = False

        def refresh(self, request):
            if self.is_revoked:
                raise google.auth.exceptions.RefreshError("invalid_grant: s3cret")
            self.token = "s3cret"

    credentials = RevocableCredentials()
    monkeypatch.setattr(
        "tpukit.storage.gcs.get_credentials_and_project", lambda: (credentials, "project")
    )
    with tpukit.Checkpointer(f"gs://{bucket}/run") as checkpointer:
        save_and_wait(checkpointer, 1)
        credentials.token, credentials.is_revoked = None, True
        save_and_wait(checkpointer, 2)
        stderr = read_stderr()
        credentials.is_revoked = False
    assert "expired. Sign in with" in stderr
    assert "s3cret" not in stderr
    assert len(gcs.list_object_names(bucket)) == 4
