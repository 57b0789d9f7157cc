"""Reads a large file as concurrent byte ranges, which is fastest on Drive and Cloud Storage."""

import io
from collections.abc import Callable, Generator
from typing import override

from tpukit import parallel
from tpukit.storage.base import SeekableReader

type ReadRangeFn = Callable[[int, int], bytes]  # Takes the start and stop offsets.

RANGE_BYTES, THREAD_COUNT = 2 << 20, 32


def read_chunks(
    read_range: ReadRangeFn, size_bytes: int, thread_count: int = 1, start_offset: int = 0
) -> Generator[bytes, None, None]:
    """Yields the chunks from `start_offset` to `size_bytes` in order.

    `read_range` is called from up to `thread_count` threads.
    """

    def read_chunk(offset: int) -> bytes:
        return read_range(offset, min(offset + RANGE_BYTES, size_bytes))

    offsets = range(start_offset, size_bytes, RANGE_BYTES)
    if thread_count > 1:
        yield from parallel.map_in_threads(read_chunk, offsets, thread_count, prefetch_factor=1)
    else:
        yield from map(read_chunk, offsets)


def open_ranges(read_range: ReadRangeFn, size_bytes: int) -> io.BufferedReader:
    """Returns a buffered file of `size_bytes` that reads through `read_range`."""
    return io.BufferedReader(RangeReader(read_range, size_bytes), 1 << 16)


class RangeReader(SeekableReader):
    """Wraps `read_range` as a seekable file of `size_bytes` that prefetches sequential reads."""

    def __init__(self, read_range: ReadRangeFn, size_bytes: int) -> None:
        self._read_range, self._size_bytes = read_range, size_bytes
        self._start_prefetching(0)

    def _start_prefetching(self, offset: int) -> None:
        self._chunk_offset, self._chunk = offset, b""
        self._next_chunks = read_chunks(self._read_range, self._size_bytes, THREAD_COUNT, offset)

    @override
    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size_bytes:
            return 0
        window_bytes = RANGE_BYTES * (THREAD_COUNT if self._chunk else 1)
        if not 0 <= self._position - self._chunk_offset < window_bytes:
            self._next_chunks.close()
            self._start_prefetching(self._position - self._position % RANGE_BYTES)
        while self._position >= self._chunk_offset + len(self._chunk):
            self._chunk_offset += len(self._chunk)
            self._chunk = next(self._next_chunks)
        data = memoryview(self._chunk)[self._position - self._chunk_offset :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    @override
    def close(self) -> None:
        self._next_chunks.close()
        super().close()
