"""`tpukit doctor` reports on this machine's setup. It is read-only, and prints no secrets."""

import os
import platform
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import tpukit
from tpukit import environment
from tpukit.checkpoint.runs import default_directory
from tpukit.cli.common import CheckResult, CommandResult, build_report
from tpukit.errors import TpukitError
from tpukit.storage import gcs, gcs_buckets, gcs_errors, open_storage
from tpukit.storage.paths import is_bucket_url, is_s3_url, resolve_local_path, split_gcs_url
from tpukit.training import accelerator

REPORTED_PACKAGES = (
    "keras",
    "tf_keras",
    "tensorflow",
    "tensorflow-cpu",
    "jax",
    "google-cloud-storage",
    "boto3",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Adds nothing to `parser`, because `tpukit doctor` takes no arguments."""


def run_command(options: Namespace) -> CommandResult:
    """Returns the report of the environment checks."""
    return build_report(check_environment())


def check_environment() -> Iterator[CheckResult]:
    """Yields one result for each topic of the report."""
    tpu_address = environment.get_remote_tpu_address()
    yield CheckResult("platform", environment.detect_platform())
    yield (
        CheckResult("accelerator", f"a remote TPU, {tpu_address}")
        if tpu_address
        else _check_local_accelerator()
    )
    yield _check_package_versions()
    yield _check_backend()
    drive_root = environment.find_mounted_drive()
    is_drive_missing = environment.detect_platform() == "colab" and not drive_root
    yield CheckResult(
        "drive",
        str(drive_root or "not mounted"),
        environment.MOUNT_DRIVE_SNIPPET if is_drive_missing else "",
    )
    bucket = os.environ.get("TPUKIT_BUCKET")
    gcs_bucket = None if not bucket or is_s3_url(bucket) else bucket
    yield from _check_cloud_access(gcs_bucket, is_required=bool(tpu_address or gcs_bucket))
    cache_message = (
        f"Drive's files are copied to {environment.get_cache_directory()}; "
        "other files are read in place"
    )
    yield CheckResult("data", "staged in the bucket" if tpu_address else cache_message)
    yield _check_checkpoint_directory()


def _check_local_accelerator() -> CheckResult:
    """Reports the local accelerator, with a fix if Keras would leave a TPU unused."""
    if not environment.is_tpu_vm():
        return CheckResult("accelerator", "a GPU" if os.path.exists("/dev/nvidia0") else "none")
    message = "a TPU on this VM" + (", one of several hosts" if environment.is_multihost() else "")
    fix = accelerator.get_tpu_setup_hint(backend := accelerator.get_configured_backend())
    cpu_warning = f", but Keras on {backend} would train on the CPU"
    return CheckResult("accelerator", message + cpu_warning if fix else message, fix)


def _check_package_versions() -> CheckResult:
    """Reports the installed versions of `REPORTED_PACKAGES`, with a fix if Keras is missing."""
    versions = {
        distribution.name: distribution.version
        for name in REPORTED_PACKAGES
        for distribution in metadata.distributions(name=name)
    }
    package_list = ", ".join(f"{name} {version}" for name, version in versions.items())
    has_keras = versions.keys() & {"keras", "tf_keras", "tf-keras"}
    message = f"tpukit {tpukit.__version__}, Python {platform.python_version()}, {package_list}"
    return CheckResult("versions", message, "" if has_keras else "pip install keras jax")


def _check_backend() -> CheckResult:
    """Reports the configured Keras backend, with a fix if it is unsupported."""
    backend = accelerator.get_configured_backend()
    if backend in ("jax", "tensorflow"):
        return CheckResult("backend", backend)
    return CheckResult(
        "backend", f"Keras's {backend} backend is not supported", accelerator.USE_JAX_HINT
    )


def _check_cloud_access(bucket: str | None, is_required: bool) -> Iterator[CheckResult]:
    """Reports Google's credentials and `bucket`, which may be absent unless `is_required`."""
    try:
        project = gcs.get_credentials_and_project()[1]
    except TpukitError:
        yield CheckResult(
            "credentials",
            "none" if is_required else "none (none needed)",
            gcs_errors.get_sign_in_hint() if is_required else "",
        )
        yield CheckResult("bucket", bucket or "none")
        return
    yield CheckResult("credentials", f"found, for the project {project or '(none set)'}")
    try:
        if bucket:
            storage = gcs.GCSStorage(*split_gcs_url(bucket))
            storage.list()
            yield CheckResult("bucket", storage.url)
        elif project and is_required:
            bucket_name = gcs_buckets.find_managed_bucket(
                gcs.create_client(), gcs_buckets.get_tpu_region()
            )
            yield CheckResult(
                "bucket", f"gs://{bucket_name}" if bucket_name else "none yet; one will be made"
            )
        else:
            yield CheckResult(
                "bucket",
                "none",
                "Set TPUKIT_BUCKET or GOOGLE_CLOUD_PROJECT." if is_required else "",
            )
    except (OSError, TpukitError) as error:
        cause = getattr(error, "strerror", error)
        yield CheckResult(
            "bucket", str(cause), "Set TPUKIT_BUCKET to a bucket that you can write to."
        )


def _check_checkpoint_directory() -> CheckResult:
    """Reports the default checkpoint directory, with a fix if it is unusable or not durable."""
    try:
        directory = default_directory.get_default_directory()
        open_storage(directory).wrapped_storage.list()
    except (OSError, TpukitError) as error:
        return CheckResult(
            "checkpoints", str(error), "Correct that, or set TPUKIT_CHECKPOINT_DIR elsewhere."
        )
    if is_bucket_url(directory):
        return CheckResult("checkpoints", f"{directory} (readable)")
    path = resolve_local_path(directory)
    existing_ancestor = next(filter(Path.exists, (path, *path.parents)))
    message = f"{path} ({shutil.disk_usage(existing_ancestor).free / 1e9:.0f} GB free)"
    if not os.access(existing_ancestor, os.W_OK):
        return CheckResult(
            "checkpoints", message, "The directory is read-only. Set TPUKIT_CHECKPOINT_DIR."
        )
    return CheckResult("checkpoints", message, default_directory.get_durability_warning(directory))
