"""Stores compiled programs on local disk, one checksummed file per entry."""

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path

import xxhash

from tpukit import environment

MAX_CACHE_BYTES = 1_000_000_000  # applies to local disk and to durable storage separately
ENTRY_FILE_PATTERN = re.compile(r"[0-9a-f]{32}-cache(\.[0-9a-f]{8}\.partial)?")
_CHECKSUM_BYTES = 16


def get_local_directory() -> Path:
    """Returns the directory of the local cache, which is never on Drive or a Kaggle input."""
    directory = environment.get_cache_directory() / "compiled"
    if environment.find_drive_root(directory) or directory.is_relative_to(environment.KAGGLE_INPUT):
        return Path(tempfile.gettempdir(), f"tpukit-compiled-{os.getuid()}")
    return directory


def get_entry_name(key: str) -> str:
    """Returns the file name for JAX's cache key `key`."""
    return f"{xxhash.xxh3_128_hexdigest(key.encode())}-cache"


def encode_entry(name: str, program: bytes) -> bytes:
    """Returns `program` followed by a checksum, which also covers `name`."""
    return program + xxhash.xxh3_128_digest(name.encode() + program)


def decode_entry(name: str, entry: bytes) -> bytes | None:
    """Returns the program in `entry`, or None if `entry` fails the checksum for `name`."""
    program = entry[:-_CHECKSUM_BYTES]
    return program if encode_entry(name, program) == entry else None


class LocalCache:
    """Reads and writes the entries in `directory`. An I/O error counts as a cache miss."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def create_directory(self) -> None:
        """Creates the directory, and raises `OSError` if another user can write to it."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        directory_stat = self.directory.stat()
        if directory_stat.st_uid != os.getuid() or directory_stat.st_mode & 0o022:
            raise PermissionError(f"Another user can write to {self.directory}")

    def read_program(self, name: str) -> bytes | None:
        """Returns the program of the entry `name`, or None if it is missing or corrupt."""
        try:
            os.utime(self.directory / name)  # Eviction orders entries by modification time.
            return decode_entry(name, (self.directory / name).read_bytes())
        except OSError:
            return None

    def write_program(self, name: str, program: bytes) -> None:
        """Atomically creates or replaces the entry `name`."""
        partial_path = self.directory / f"{name}.{secrets.token_hex(4)}.partial"
        with contextlib.suppress(OSError):
            self.create_directory()  # The user may have deleted the directory.
            try:
                partial_path.write_bytes(encode_entry(name, program))
                partial_path.replace(self.directory / name)
            finally:
                partial_path.unlink(missing_ok=True)

    def evict_entries(self) -> None:
        """Deletes the least recently used entries that exceed `MAX_CACHE_BYTES`."""
        with contextlib.suppress(OSError):
            paths = [p for p in self.directory.iterdir() if ENTRY_FILE_PATTERN.fullmatch(p.name)]
            total_bytes = 0
            for path in sorted(paths, key=os.path.getmtime, reverse=True):
                total_bytes += path.stat().st_size
                if total_bytes > MAX_CACHE_BYTES:
                    path.unlink()
