"""Sends a resumable upload to Cloud Storage, and continues it after a failed request.

Google's client fails when the service persists only part of a request.
"""

import base64
import errno
import functools
import itertools
from collections.abc import Iterable

import requests

from tpukit.storage.base import Chunk, ChunkIterable
from tpukit.storage.gcs_errors import translate_gcs_errors
from tpukit.storage.retry import call_with_retries

UPLOAD_CHUNK_BYTES = 3 << 20  # Each upload buffers two chunks; the client default is 100 MiB.


class UploadBuffer:
    """Buffers the bytes of `chunks` from `offset`, which the service has not yet persisted.

    `is_last_chunk` is true if the most recent `peek` returned all remaining bytes.
    """

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self.measured_chunks = ChunkIterable(lambda: chunks)
        self._chunks = iter(self.measured_chunks)
        self._buffered_chunks: list[memoryview] = []
        self.offset = 0
        self.is_last_chunk = False

    def peek(self) -> bytes:
        """Returns up to `UPLOAD_CHUNK_BYTES` from `offset`, without consuming them."""
        buffered_bytes = sum(map(len, self._buffered_chunks))
        while (
            buffered_bytes <= UPLOAD_CHUNK_BYTES and (chunk := next(self._chunks, None)) is not None
        ):
            self._buffered_chunks.append(memoryview(chunk))
            buffered_bytes += len(chunk)
        self.is_last_chunk = buffered_bytes <= UPLOAD_CHUNK_BYTES
        return b"".join(self._split_buffer(UPLOAD_CHUNK_BYTES)[0])

    def advance_to(self, offset: int) -> None:
        """Discards the bytes before `offset`."""
        self._buffered_chunks = self._split_buffer(offset - self.offset)[1]
        self.offset = offset

    def _split_buffer(self, size_bytes: int) -> tuple[list[memoryview], list[memoryview]]:
        """Returns views of the buffered bytes before and after the first `size_bytes`."""
        start_offsets = itertools.accumulate(map(len, self._buffered_chunks), initial=0)
        split_points = [
            (view, max(0, size_bytes - start_offset))
            for view, start_offset in zip(self._buffered_chunks, start_offsets, strict=False)
        ]
        return [view[:index] for view, index in split_points], [
            view[index:] for view, index in split_points if index < len(view)
        ]


class ResumableUpload:
    """The upload at `upload_url`, a secret, which creates the object `url`."""

    def __init__(self, http_session: requests.Session, upload_url: str, url: str) -> None:
        self._http_session, self._upload_url, self._url = http_session, upload_url, url
        self._is_offset_known = True  # False after a failed request

    def send_buffer(self, buffer: UploadBuffer) -> None:
        """Sends all of `buffer`. The retry period starts again whenever the offset advances."""
        while True:
            send_chunk = functools.partial(self._send_chunk, buffer.peek(), buffer)
            try:
                response = call_with_retries(send_chunk)
            except OSError as error:
                # ETIME stops the caller from repeating the retry period with a new upload.
                raise OSError(errno.ETIME, error.strerror, self._url) from None
            if response.status_code in (404, 410):
                raise OSError(errno.EIO, "The service discarded the upload", self._url)
            response.raise_for_status()
            if response.status_code != 308:
                return
            buffer.advance_to(_get_persisted_bytes(response))
            del send_chunk, response  # Both hold the chunk.

    def _send_chunk(self, data: bytes, buffer: UploadBuffer) -> requests.Response:
        """Sends `data` from `buffer`, and raises unless the upload has ended or advanced."""
        if not self._is_offset_known:
            response = self._send_request(b"", {"Content-Range": "bytes */*"})
            if _has_advanced(response, buffer.offset):
                return response
        stop = buffer.offset + len(data)
        byte_range = f"{buffer.offset}-{stop - 1}" if data else "*"
        headers = {"Content-Range": f"bytes {byte_range}/{stop if buffer.is_last_chunk else '*'}"}
        if buffer.is_last_chunk:  # The service creates the object only if this checksum matches.
            checksum = buffer.measured_chunks.size_and_checksum.crc32c.to_bytes(4)
            headers["X-Goog-Hash"] = f"crc32c={base64.b64encode(checksum).decode()}"
        if not _has_advanced(response := self._send_request(data, headers), buffer.offset):
            raise OSError(errno.EIO, "The upload made no progress", self._url)
        return response

    def _send_request(self, data: bytes, headers: dict[str, str]) -> requests.Response:
        """Sends one request, and raises only if the upload can continue after the failure."""
        self._is_offset_known = False
        with translate_gcs_errors(self._url):
            response = self._http_session.put(self._upload_url, data, headers=headers, timeout=60)
            if response.status_code in (408, 429) or response.status_code >= 500:
                response.raise_for_status()
        self._is_offset_known = True
        return response


def _get_persisted_bytes(response: requests.Response) -> int:
    return int(response.headers.get("Range", "").partition("-")[2] or -1) + 1


def _has_advanced(response: requests.Response, offset: int) -> bool:
    """Returns whether `response` ends the upload, or reports more than `offset` persisted bytes."""
    return response.status_code != 308 or _get_persisted_bytes(response) > offset
