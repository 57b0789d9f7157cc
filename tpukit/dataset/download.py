"""Downloads data to the local cache when the source is too slow or impossible to read in place."""

from collections import deque
from collections.abc import Iterator

from tpukit import parallel
from tpukit.console import format_size, log_warning, make_progress_bar
from tpukit.dataset import local_cache, local_files, range_reader
from tpukit.dataset.local_cache import TemporaryCopy
from tpukit.dataset.selection import Selection

# Below this size, per-file latency dominates the transfer time.
SMALL_FILE_BYTES = 1 << 20
# Above this size, the ranges of a single file saturate the thread pool.
LARGE_FILE_BYTES = range_reader.RANGE_BYTES * range_reader.THREAD_COUNT // 2


def cache_selection(selection: Selection) -> str | None:
    """Returns the path of a local copy of `selection`, or `None` if disk space is insufficient."""
    fingerprints = selection.get_fingerprints()
    source_fingerprint = [fingerprints, list(selection.empty_directories)]
    with local_cache.open_temporary_copy(selection.label, source_fingerprint) as temporary_copy:
        copy = temporary_copy.find_committed_copy()
        if not copy and _download_files(selection, fingerprints, temporary_copy):
            copy = temporary_copy.commit_copy(selection.empty_directories)
    return copy.register_copy(selection.root) if copy else None


def _download_files(
    selection: Selection, fingerprints: dict[str, str], temporary_copy: TemporaryCopy
) -> bool:
    """Writes `selection` to `temporary_copy`, or returns `False` if the files do not fit."""

    def download_file(name: str, thread_count: int = 1) -> None:
        def read_chunks() -> Iterator[bytes]:
            for chunk in selection.read_chunks(name, thread_count):
                yield chunk
                progress_bar.update(len(chunk))

        temporary_copy.write_file(name, fingerprints[name], read_chunks())

    sizes_bytes = {name: selection.get_size_bytes(name) for name in selection.names}
    cached_roots = temporary_copy.find_cached_roots(fingerprints)
    # An interrupted download has left files in `temporary_copy`, which need no further space.
    required_bytes = sum(
        size for name, size in sizes_bytes.items() if cached_roots.get(name) != temporary_copy.root
    )
    if required_bytes > (available_bytes := local_cache.get_available_bytes()):
        log_warning(
            f"Leaving the data in {selection.root}: a copy requires {format_size(required_bytes)}, "
            f"and local disk has {format_size(available_bytes)} available. "
            "`tpukit clean` removes earlier copies."
        )
        return False
    names = local_files.interleave_by_directory(n for n in sizes_bytes if n not in cached_roots)
    small_files = [name for name in names if sizes_bytes[name] <= SMALL_FILE_BYTES]
    medium_files = [n for n in names if SMALL_FILE_BYTES < sizes_bytes[n] <= LARGE_FILE_BYTES]
    large_files = [name for name in names if sizes_bytes[name] > LARGE_FILE_BYTES]
    with make_progress_bar(f"Copying {selection.label}", sum(sizes_bytes.values())) as progress_bar:
        for name, root in cached_roots.items():
            temporary_copy.reuse_file(name, fingerprints[name], root)
            progress_bar.update(sizes_bytes[name])
        deque(local_files.map_small_files(selection.root, download_file, small_files), maxlen=0)
        parallel.run_in_threads(download_file, medium_files)
        for name in large_files:
            download_file(name, range_reader.THREAD_COUNT)
    return True
