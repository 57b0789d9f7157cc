"""Chooses the checkpoint directory when the user does not specify one."""

import os
from pathlib import Path

from tpukit import environment
from tpukit.storage.paths import is_bucket_url, normalize_bucket_url, resolve_local_path

DEFAULT_DIRECTORY_NAME = "tpukit-checkpoints"


def get_default_directory() -> str:
    """Returns the path or URL of the most durable checkpoint directory available."""
    if directory := os.environ.get("TPUKIT_CHECKPOINT_DIR"):
        return directory
    if bucket := os.environ.get("TPUKIT_BUCKET"):
        return f"{normalize_bucket_url(bucket)}/{DEFAULT_DIRECTORY_NAME}"
    if drive_root := environment.find_mounted_drive():
        return str(drive_root / DEFAULT_DIRECTORY_NAME)
    if environment.detect_platform() == "kaggle":
        return str(environment.KAGGLE_WORKING / DEFAULT_DIRECTORY_NAME)
    return str(Path.cwd() / DEFAULT_DIRECTORY_NAME)


def get_resume_hint() -> str:
    """Returns how to continue a paused run on this platform."""
    if _is_kaggle_batch_session():
        return "To resume, add this version's output as an input, and save another version."
    return "To resume, run this again in a new process."


def _is_kaggle_batch_session() -> bool:
    return os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def get_durability_warning(directory: str) -> str:
    """Returns a warning if `directory` is deleted with the VM, or an empty string otherwise."""
    if is_bucket_url(directory) or environment.find_drive_root(
        path := resolve_local_path(directory)
    ):
        return ""
    match environment.detect_platform():
        case "colab":
            return (
                "That directory is deleted with this VM. To keep checkpoints, run first: "
                f"{environment.MOUNT_DRIVE_SNIPPET}"
            )
        case "kaggle" if not path.is_relative_to(environment.KAGGLE_WORKING):
            return (
                f"That directory is deleted with this VM. Use one in {environment.KAGGLE_WORKING}."
            )
        case "kaggle" if _is_kaggle_batch_session():
            return (
                "That directory is kept as this version's output, which the next version resumes "
                "from if you add it as an input. Use max_time to end before Kaggle's time limit."
            )
        case "kaggle":
            return (
                "That directory is deleted with this VM, and a saved version doesn't include an "
                "interactive session's files. Turn on Persistence, which is best effort, train "
                "with Save & Run All, or save to an s3:// bucket."
            )
    if environment.has_tpu_chips():
        return "That directory is deleted with this VM. To keep checkpoints, set TPUKIT_BUCKET."
    return ""
