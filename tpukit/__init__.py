"""Keras training on TPUs that survives worker failures, VM loss and failed saves.

path = tpukit.prepare_dataset("/content/drive/MyDrive/flowers")
model.fit(data, epochs=20, callbacks=[tpukit.SafeCheckpoint()])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpukit.errors import TpukitError

if TYPE_CHECKING:
    from tpukit.checkpoint.checkpointer import Checkpointer
    from tpukit.dataset.prepare import list_files, prepare_dataset
    from tpukit.diagnostics.error_matching import explain
    from tpukit.distribution import connect
    from tpukit.model_export.exporter import export
    from tpukit.training.callback import SafeCheckpoint
    from tpukit.training.restore import restore
    from tpukit.training.run_listing import list_checkpoints, list_runs

__version__ = "0.1.0"
__all__ = [
    "Checkpointer",
    "SafeCheckpoint",
    "TpukitError",
    "connect",
    "explain",
    "export",
    "list_checkpoints",
    "list_files",
    "list_runs",
    "prepare_dataset",
    "restore",
]

# Imported on first use, so that `import tpukit` loads no framework and no Google client.
_MODULE_BY_PUBLIC_NAME = {
    "Checkpointer": "checkpoint.checkpointer",
    "SafeCheckpoint": "training.callback",
    "connect": "distribution",
    "explain": "diagnostics.error_matching",
    "export": "model_export.exporter",
    "list_checkpoints": "training.run_listing",
    "list_files": "dataset.prepare",
    "list_runs": "training.run_listing",
    "prepare_dataset": "dataset.prepare",
    "restore": "training.restore",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_PUBLIC_NAME:
        raise AttributeError(f"module 'tpukit' has no attribute {name!r}")
    return getattr(import_module(f"tpukit.{_MODULE_BY_PUBLIC_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
