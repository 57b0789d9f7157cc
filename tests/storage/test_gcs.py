"""Tests checkpoint storage against the behavior of the real Cloud Storage service."""

import itertools
import time

import google.auth
import google.auth.credentials
import google.auth.exceptions
import numpy as np
import pytest
from google.cloud import storage as google_storage
from google.oauth2.credentials import Credentials

from tests.checkpoint.helpers import list_steps, restore_latest_step, save_steps
from tpukit import TpukitError
from tpukit.checkpoint.format import ownership
from tpukit.storage import gcs as gcs_module
from tpukit.storage import gcs_upload, open_storage

CHUNK_BYTES = 256 << 10
DATA = np.random.default_rng(0).bytes(12 * CHUNK_BYTES)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(gcs_upload, "UPLOAD_CHUNK_BYTES", CHUNK_BYTES)


def count_upload_sessions(gcs):
    return sum(method == "POST" for method, _, _ in gcs.requests)


def test_upload_continues_beyond_retry_period_while_it_advances(gcs, bucket, small_chunks):
    def fail_every_third_request(method, path):
        if method == "PUT" and next(request_indexes) % 3 == 1:
            time.sleep(0.05)  # In total, the failures outlast the retry period.
            return 503

    request_indexes = itertools.count()
    gcs.fault_hook = fail_every_third_request
    open_storage(f"gs://{bucket}").create("a", [DATA])
    assert (gcs.read_object(bucket, "a") == DATA, count_upload_sessions(gcs)) == (True, 1)


def test_chunk_whose_response_was_lost_is_not_sent_again(gcs, bucket, small_chunks):
    request_indexes = itertools.count()
    gcs.should_drop_response = lambda method, path: method == "PUT" and next(request_indexes) == 3
    open_storage(f"gs://{bucket}").create("a", [DATA])
    sent_bytes = sum(size for method, _, size in gcs.requests if method == "PUT")
    assert (gcs.read_object(bucket, "a") == DATA, sent_bytes) == (True, len(DATA))


def test_upload_without_progress_fails_after_one_retry_period(gcs, bucket, small_chunks):
    gcs.fault_hook = lambda method, path: method == "PUT" and 503
    with pytest.raises(OSError, match="503"):
        open_storage(f"gs://{bucket}").create("a", [DATA])
    assert count_upload_sessions(gcs) == 1


@pytest.mark.parametrize("status", [404, 410])
def test_discarded_upload_starts_again(gcs, bucket, small_chunks, status):
    statuses = iter([None, status])
    gcs.fault_hook = lambda method, path: method == "PUT" and next(statuses, None)
    open_storage(f"gs://{bucket}").create("a", [DATA])
    assert (gcs.read_object(bucket, "a") == DATA, count_upload_sessions(gcs)) == (True, 2)


def test_public_checkpoint_opens_before_sign_in(gcs, bucket, monkeypatch):
    class ColabCredentials(google.auth.credentials.Credentials):
        def refresh(self, request):
            if not is_signed_in:
                raise google.auth.exceptions.RefreshError
            self.token = "token"

    save_steps(url := f"gs://{bucket}/run", 1)
    is_signed_in = False
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    monkeypatch.setattr(gcs_module, "get_credentials_and_project", lambda: (ColabCredentials(), ""))
    assert (list_steps(url), restore_latest_step(url)) == ([1], 1)
    with pytest.raises(TpukitError, match="authenticate_user"):
        save_steps(url, 2)
    gcs.fault_hook = lambda method, path: not gcs.last_authorization and 401
    with pytest.raises(PermissionError, match=r"not public.*authenticate_user"):
        (storage := open_storage(url)).list()
    is_signed_in = True
    assert "000001.json" in storage.list().file_sizes


def test_kaggle_add_on_provides_the_credentials(monkeypatch):
    def raise_no_credentials(**kwargs):
        raise google.auth.exceptions.DefaultCredentialsError

    def initialize_like_add_on(client, **kwargs):
        initialize(client, **kwargs | {"credentials": kwargs.get("credentials") or credentials})

    credentials, initialize = Credentials("token"), google_storage.Client.__init__
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setattr(google.auth, "default", raise_no_credentials)
    with pytest.raises(TpukitError, match="Add-ons"):
        gcs_module.get_credentials_and_project()
    monkeypatch.setattr(google_storage.Client, "__init__", initialize_like_add_on)
    assert gcs_module.get_read_credentials() is credentials


@pytest.mark.parametrize(("status", "is_public"), [(None, True), (401, False), (403, False)])
def test_bucket_is_public_if_it_answers_an_anonymous_listing(
    gcs, bucket, monkeypatch, status, is_public
):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")  # The emulator is still the HTTPS proxy.
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    gcs.fault_hook = lambda method, path: status
    assert open_storage(f"gs://{bucket}/cache").is_public() == is_public
    assert gcs.last_authorization is None


def test_zonal_bucket_is_explained(gcs, bucket):
    reason = "This bucket requires appendable objects."
    gcs.fault_hook = lambda method, path: method == "POST" and (400, reason)
    with pytest.raises(TpukitError, match=r"zonal bucket.*buckets create"):
        save_steps(f"gs://{bucket}/run", 1)


@pytest.mark.parametrize(
    ("storage_class", "days"), [("NEARLINE", 30), ("COLDLINE", 90), ("ARCHIVE", 365)]
)
@pytest.mark.parametrize("can_read_settings", [True, False])
def test_auto_save_interval_allows_for_minimum_storage_duration(
    gcs, bucket, read_stderr, storage_class, days, can_read_settings
):
    gcs.create_bucket(bucket, storageClass=storage_class)
    storage = open_storage(f"gs://{bucket}/run")
    if not can_read_settings:
        gcs.fault_hook = lambda method, path: method == "GET" and 403
        storage.create("a", [b"a"])
    assert storage.get_min_save_interval(10**9) == pytest.approx(250 * days / 7)
    assert f"billed for {days} days" in read_stderr()


def test_ownership_check_downloads_only_the_header(gcs, bucket):
    (storage := open_storage(f"gs://{bucket}")).create("a", [DATA])
    assert not ownership.is_managed_file(storage, "a")
    assert gcs.last_range == "bytes=0-44"
