import os
import signal
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.support.faults import FaultInjector
from tests.support.gcs import LocalGCS
from tests.support.notebooks import run_notebook, tpu_vm  # noqa: F401
from tests.support.process import INEXACT_RESUME_MESSAGE, ROOT
from tests.support.s3 import gateway, s3_server, s3_url  # noqa: F401
from tests.support.worker import restrict_to_loopback

restrict_to_loopback()
# A background job inherits SIGINT as ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Cache compilations, because the tests compile the same few small train steps repeatedly.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
PLATFORM_ENV_PREFIXES = ("COLAB_", "KAGGLE_", "TPUKIT_", "TPU_NAME", "KUBE_GOOGLE", "ISTPUVM")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Isolates each test: no platform variables, no credentials, an empty cache, short retries."""
    for name in list(os.environ):
        if name.startswith((*PLATFORM_ENV_PREFIXES, "GOOGLE_", "CLOUDSDK_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / ".aws/config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / ".aws/credentials"))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / ".gcloud"))
    monkeypatch.setenv("TPUKIT_CACHE_DIR", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPUKIT_RETRY_SECONDS", "0.3")
    if training := sys.modules.get("tests.support.training"):
        training.reset_process_state()
    yield tmp_path
    # Otherwise this test's runs would be closed at exit, when its servers and variables are gone.
    if module := sys.modules.get("tpukit.fingerprint.process_state"):
        module.process_state.runs_to_close.clear()


@pytest.fixture(autouse=True)
def fail_on_inexact_resume(caplog, request):
    """Fails a test in which a resume fails its own verification, unless that is expected."""
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    if not request.node.get_closest_marker("inexact_resume"):
        assert not [message for message in messages if INEXACT_RESUME_MESSAGE in message]


@pytest.fixture(scope="session")
def gcs_emulator():
    with LocalGCS() as server:
        yield server


@pytest.fixture
def gcs(working_directory, gcs_emulator, monkeypatch):
    for name, value in gcs_emulator.env.items():
        monkeypatch.setenv(name, value)
    gcs_emulator.reset()
    return gcs_emulator


@pytest.fixture
def bucket(gcs):
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    gcs.create_bucket(name)
    return name


@pytest.fixture(params=["local", "gcs", "s3"])
def directory(request, working_directory):
    """Parametrizes a test over the storage backends, and returns a directory path or URL."""
    if request.param == "gcs":
        return f"gs://{request.getfixturevalue('bucket')}/my run [1]"
    if request.param == "s3":
        return f"{request.getfixturevalue('s3_url')}/my run [1] é"
    return str(working_directory / "my run [1] é")


@pytest.fixture
def read_stderr(capsys):
    """Returns a function that reads the stderr output captured since the previous read."""
    return lambda: capsys.readouterr().err


@pytest.fixture
def faults(monkeypatch):
    return FaultInjector(monkeypatch)


@pytest.fixture
def small_dedup_threshold(monkeypatch):
    """Lowers `MIN_REUSE_BYTES` so that small arrays are shared and deduplicated too."""
    for module in ("store.array_writer", "store.deduplication", "writer.change_detection"):
        monkeypatch.setattr(f"tpukit.checkpoint.{module}.MIN_REUSE_BYTES", 100)
