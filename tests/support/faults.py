"""Injects faults by wrapping the methods of the storage backends."""

import errno

from tpukit.storage.gcs import GCSStorage
from tpukit.storage.local import LocalStorage
from tpukit.storage.s3 import S3Storage

OPERATIONS = "list", "create", "open", "delete"


class SimulatedProcessKill(BaseException):
    """Simulates process death, after which no further storage operation takes effect."""


class FaultInjector:
    """Calls `hook(phase, operation, url)` around each storage operation.

    `phase` is "before" for every operation, and also "after" for `create` and `delete`.
    """

    def __init__(self, monkeypatch):
        self.hook = None
        for storage_class in (LocalStorage, GCSStorage, S3Storage):
            for operation in OPERATIONS:
                monkeypatch.setattr(
                    storage_class,
                    operation,
                    self._wrap_operation(operation, getattr(storage_class, operation)),
                )
        for storage_class in (GCSStorage, S3Storage):  # On disk, `read_header` calls `open`.
            read_header = self._wrap_operation("open", storage_class.read_header)
            monkeypatch.setattr(storage_class, "read_header", read_header)

    def _wrap_operation(self, operation, original_method):
        def call_with_hooks(storage, *args):
            url = "/".join([storage.url, *args[:1]])
            hook = self.hook or (lambda *_: None)
            hook("before", operation, url)
            result = original_method(storage, *args)
            if operation in ("create", "delete"):
                hook("after", operation, url)
            return result

        return call_with_hooks

    def inject_error(
        self,
        url_fragment="",
        operations=OPERATIONS,
        error_code=errno.EIO,
        max_failures=float("inf"),
    ):
        """Fails up to `max_failures` of `operations` on URLs that contain `url_fragment`."""

        def raise_error(phase, operation, url):
            nonlocal max_failures
            if (
                phase == "before"
                and operation in operations
                and url_fragment in url
                and max_failures > 0
            ):
                max_failures -= 1
                raise OSError(error_code, errno.errorcode[error_code])

        self.hook = raise_error

    def clear(self):
        self.hook = None
