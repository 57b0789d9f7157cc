"""Implements `Storage` for a prefix in an S3 bucket."""

import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

from tpukit.storage.base import (
    Chunk,
    DirectoryListing,
    SeekableReader,
    Storage,
    open_temporary_file,
)
from tpukit.storage.s3_client import MISSING_KEY_HINT, S3Client, transfer

PART_BYTES = 16 << 20
BUFFER_BYTES = 64 << 10  # Each connection holds one buffer.
# Hugging Face allows a free account 1,000 calls in 5 minutes, and saves use about half of them.
SECONDS_PER_REQUEST = 0.6


class S3Storage(Storage):
    """Accesses the objects under `prefix` in the bucket of `client`.

    Contents pass through temporary files, because boto3 would hold each part of a stream in memory.
    """

    max_concurrent_transfers = 8

    def __init__(self, client: S3Client, prefix: str) -> None:
        self._client, self._prefix = client, f"{prefix}/" if prefix else ""
        self.url = f"s3://{client.bucket_name}/{prefix}".rstrip("/")
        self._temporary_file_lock = threading.Lock()
        self._large_file_names: set[str] = set()  # as of the last listing

    @override
    def get_child(self, name: str) -> "S3Storage":
        return S3Storage(self._client, self._prefix + name)

    @override
    def get_parent(self) -> "S3Storage":
        return S3Storage(self._client, self._prefix[:-1].rpartition("/")[0])

    @override
    def list(self) -> DirectoryListing:
        listing, start = DirectoryListing({}, []), len(self._prefix)
        for page in self._client.list_pages(self._prefix, Delimiter="/"):
            for entry in page.get("Contents", []):
                listing.file_sizes[entry["Key"][start:]] = entry["Size"]
            for entry in page.get("CommonPrefixes", []):
                listing.directories.append(entry["Prefix"][start:-1])
        listing.file_sizes.pop("", None)  # Some tools create a placeholder object for a directory.
        self._large_file_names = {
            name for name, size_bytes in listing.file_sizes.items() if size_bytes >= PART_BYTES
        }
        return listing

    @override
    def create(self, name: str, chunks: Iterable[Chunk]) -> int:
        self._require_key()
        with open_temporary_file(BUFFER_BYTES) as file, contextlib.closing(file):
            with self._temporary_file_lock:  # The first upload starts while other files wait here.
                for chunk in chunks:
                    if len(chunk) > BUFFER_BYTES:  # `write` would first copy it into memory.
                        file.rollover()
                    file.write(chunk)
            size_bytes = file.tell()
            # Only a single request can be conditional on every service. A manifest needs that,
            # whereas no other writer picks the random name of a large array file.
            if size_bytes < PART_BYTES or name.endswith(".json"):
                file.seek(0)
                self._client.call_api("put_object", self._prefix + name, Body=file, IfNoneMatch="*")
                return size_bytes
            with contextlib.suppress(FileNotFoundError):
                self._client.call_api("head_object", self._prefix + name)
                raise FileExistsError(errno.EEXIST, "The object exists", f"{self.url}/{name}")
            self._upload_file(name, file)
        return size_bytes

    @override
    def replace(self, name: str, source: Path) -> None:
        self._require_key()
        with open(source, "rb") as file:
            self._upload_file(name, file)

    @override
    def open(self, name: str) -> Any:
        with open_temporary_file(BUFFER_BYTES) as file:
            if name in self._large_file_names:
                self._run_transfer(name, lambda manager, *address: manager.download(*address, file))
            else:  # Unlike boto3's download, this takes one request.
                response = self._client.call_api("get_object", self._prefix + name)
                with self._client.translate_errors(self._prefix + name):
                    shutil.copyfileobj(response["Body"], file)
            file.seek(0)
        return file

    @override
    def read_header(self, name: str, size_bytes: int) -> bytes:
        return self._client.read_range(self._prefix + name, 0, size_bytes)

    @override
    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._client.call_api("delete_object", self._prefix + name)

    @override
    def is_public(self) -> bool:
        anonymous_client = S3Client(self._client.bucket_name, is_anonymous=True)
        try:
            next(anonymous_client.list_pages(self._prefix, Delimiter="/"))
        except OSError as error:
            # Some services refuse an unsigned request with 400 or 404.
            if error.errno in (errno.EACCES, errno.EINVAL, errno.ENOENT):
                return False
            raise
        return True

    @override
    def get_min_save_interval(self, size_bytes: int) -> float:
        # A save lists and commits, and each of up to 16 files is checked, begun, ended and pruned.
        part_count = size_bytes / PART_BYTES
        return SECONDS_PER_REQUEST * (10 + part_count + 4 * min(part_count, 16))

    def _require_key(self) -> None:
        """Raises without a key, since a bucket that accepts anonymous writes is public."""
        if not self._client.has_key:
            raise PermissionError(errno.EACCES, MISSING_KEY_HINT, self.url)

    def _upload_file(self, name: str, file: Any) -> None:
        """Uploads the local `file` as `name`, in concurrent parts if it is large."""
        descriptor = str(file.fileno())
        file.flush()
        self._run_transfer(name, lambda manager, *address: manager.upload(descriptor, *address))

    def _run_transfer(self, name: str, start_transfer: Callable[..., Any]) -> None:
        """Calls `start_transfer(manager, bucket_name, key)` for `name`, and waits for it."""

        def transfer_file(use_threads: bool) -> None:
            config = transfer.TransferConfig(
                multipart_threshold=PART_BYTES,
                multipart_chunksize=PART_BYTES,
                io_chunksize=BUFFER_BYTES,
                max_io_queue=8,
                use_threads=use_threads,
                preferred_transfer_client="classic",
            )
            with transfer.create_transfer_manager(
                self._client.upload_api, config, _DescriptorUtils()
            ) as manager:
                start_transfer(manager, self._client.bucket_name, self._prefix + name).result()

        with self._client.translate_errors(self._prefix + name):
            try:
                transfer_file(use_threads=True)
            except RuntimeError:  # Thread pools fail during interpreter shutdown.
                transfer_file(use_threads=False)


class _DescriptorUtils(transfer.OSUtils):
    """Makes boto3 take a descriptor for a file name, so that a killed process leaves no file."""

    @override
    def get_file_size(self, filename: str) -> int:
        return os.fstat(int(filename)).st_size

    @override
    def open(self, filename: str, mode: str) -> Any:
        return _DescriptorReader(int(filename))


class _DescriptorReader(SeekableReader):
    """Reads `descriptor` at a position of its own, so that threads can share the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @override
    def read(self, size: int = BUFFER_BYTES) -> bytes:
        data = os.pread(self._descriptor, min(size, BUFFER_BYTES), self._position)
        self._position += len(data)
        return data
