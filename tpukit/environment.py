"""Detects the platform and reads its settings, with no network call and no framework import."""

import contextlib
import functools
import os
import re
import stat
import tempfile
from pathlib import Path

from tpukit.errors import UsageError

DRIVE_MOUNTS = (Path("/content/drive"), Path("/content/gdrive"), Path("/gdrive"))
DRIVE_ROOT_NAMES = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")
KAGGLE_INPUT = Path("/kaggle/input")
# Mount points under KAGGLE_INPUT. A model's path is owner/name/framework/variation/version.
KAGGLE_INPUT_PATTERNS = (
    "datasets/organizations/*/*",
    "datasets/*/*",
    "competitions/*",
    "notebooks/*/*",
    "models/*/*/*/*/*",
    "*",
)
KAGGLE_WORKING = Path("/kaggle/working")
MOUNT_DRIVE_SNIPPET = 'from google.colab import drive; drive.mount("/content/drive")'


def detect_platform() -> str:
    """Returns "kaggle", "colab" or "other"."""
    # Check Kaggle first: its image is built on Colab's and inherits Colab's environment variables.
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):
        return "kaggle"
    if os.environ.get("COLAB_RELEASE_TAG") or os.path.exists("/var/colab/hostname"):
        return "colab"
    return "other"


def get_remote_tpu_address() -> str | None:
    """Returns the address or name of the remote TPU assigned to this notebook, or None."""
    if _has_tpu_vm_env_flag():
        return None
    if address := os.environ.get("COLAB_TPU_ADDR"):
        return f"grpc://{address}"
    tpu_name = os.environ.get("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS") or os.environ.get("TPU_NAME")
    return tpu_name if tpu_name and tpu_name != "local" and not has_tpu_chips() else None


def is_tpu_vm() -> bool:
    """Returns whether this machine has a locally attached TPU."""
    return _has_tpu_vm_env_flag() or has_tpu_chips()


def _has_tpu_vm_env_flag() -> bool:
    return "1" in map(os.environ.get, ("COLAB_TPU_1VM", "ISTPUVM"))


def get_cpu_only_environ() -> dict[str, str]:
    """Returns a copy of `os.environ` that restricts a process to the CPU.

    Only one process at a time can hold the TPU chips.
    """
    accelerator_pattern = re.compile(
        r"(^|_|LIB|IS)TPU(?!KIT)|PJRT|PLUGGABLE|XLA|TF_CONFIG|JAX_(PLATF|BACKEND)"
    )
    inherited = {
        name: value for name, value in os.environ.items() if not accelerator_pattern.search(name)
    }
    overrides = {"CUDA_VISIBLE_DEVICES": "-1", "TPU_LOAD_LIBRARY": "0", "TPU_SKIP_MDS_QUERY": "1"}
    return inherited | overrides | {"JAX_PLATFORMS": "cpu"}


def is_multihost() -> bool:
    """Returns whether the environment variables describe a TPU that spans several hosts."""
    variable_names = "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"
    return any("," in os.environ.get(name, "") for name in variable_names)


def has_tpu_chips(pci_directory: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Returns whether `pci_directory` lists a TPU chip."""
    # Google's vendor ID alone also matches its network cards and disks.
    tpu_device_ids = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83}
    return any(
        vendor_path.read_text().strip() == "0x1ae0"
        and int(vendor_path.with_name("device").read_text(), 16) in tpu_device_ids
        for vendor_path in pci_directory.glob("*/vendor")
    )


def find_drive_root(path: Path) -> Path | None:
    """Returns the Google Drive root directory that contains `path`, or None if there is none."""
    return _find_drive_ancestor(path) or _find_drive_ancestor(Path(os.path.realpath(path)))


def _find_drive_ancestor(path: Path) -> Path | None:
    """Returns the outermost Drive mount point or root among `path` and its parents, or None."""
    ancestors = [*reversed(path.parents), path]
    return next(
        (
            ancestor
            for ancestor in ancestors
            if ancestor in DRIVE_MOUNTS or ancestor.name in DRIVE_ROOT_NAMES
        ),
        None,
    )


def is_on_unmounted_drive(path: Path) -> bool:
    """Returns whether `path` is on a Google Drive that is not mounted."""
    drive_root = find_drive_root(path)
    if drive_root is None:
        return False
    # A stray makedirs can create a local directory at Colab's mount point, so use ismount there.
    return not (
        os.path.ismount(drive_root) if drive_root in DRIVE_MOUNTS else os.path.isdir(drive_root)
    )


def find_mounted_drive() -> Path | None:
    """Returns the user's My Drive directory, or None if Google Drive is not mounted."""
    roots = (mount / name for mount in DRIVE_MOUNTS for name in DRIVE_ROOT_NAMES[:2])
    return next(
        (root for root in roots if not is_on_unmounted_drive(root) and os.path.isdir(root)), None
    )


def is_legacy_keras_enabled() -> bool:
    """Returns whether `tf.keras` resolves to tf_keras."""
    return os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")


def get_retry_seconds() -> float:
    """Returns the number of seconds for which a failed read or write is retried."""
    value = os.environ.get("TPUKIT_RETRY_SECONDS") or "30"
    if not re.fullmatch(r"\d+(\.\d*)?", value):
        raise UsageError(f"TPUKIT_RETRY_SECONDS must be a number, such as 30. Got {value!r}.")
    return float(value)


def get_cache_directory() -> Path:
    """Returns the local directory for cached datasets and for checkpoints pending upload.

    If the default is read-only, as a container's home may be, it is a temporary directory.
    """
    if directory := os.environ.get("TPUKIT_CACHE_DIR"):
        return Path(directory).expanduser().absolute()
    cache_home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    path = Path(cache_home).absolute() / "tpukit"
    existing_ancestor = next(filter(os.path.exists, (path, *path.parents)))
    if os.path.isdir(existing_ancestor) and os.access(existing_ancestor, os.W_OK | os.X_OK):
        return path
    return _make_private_cache_directory(tempfile.gettempdir())


@functools.cache
def _make_private_cache_directory(parent: str) -> Path:
    """Returns a directory in `parent` that no other user can write to, creating it if necessary."""
    path = Path(parent, f"tpukit-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
    # The name is predictable, so that later processes find it, and the cache holds machine code.
    status = path.lstat()
    if (status.st_uid, status.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700):
        return path
    return Path(tempfile.mkdtemp(prefix="tpukit-", dir=parent))
