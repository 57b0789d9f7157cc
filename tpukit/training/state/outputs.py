"""Stores the files that callbacks write, and writes them back when a run is resumed."""

import contextlib
import dataclasses
import functools
import glob
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tpukit.checkpoint.format.manifest import (
    ArrayFileInfo,
    Checkpoint,
    CorruptCheckpointError,
    OutputInfo,
)
from tpukit.checkpoint.store import output_files
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.checkpoint.writer.async_writer import AsyncWriter, PendingOutputs
from tpukit.console import format_size, log_warning, logger
from tpukit.errors import CheckpointError
from tpukit.fingerprint import file_events, output_formats
from tpukit.fingerprint.callback_graphs import CallbackGraph, find_running_callback
from tpukit.fingerprint.comparison import format_list
from tpukit.fingerprint.file_events import FileAccess
from tpukit.storage.local import LocalStorage
from tpukit.training.state.known_strings import KnownStrings

MAX_STORED_BYTES = 4 << 30  # for all the outputs of a run
MAX_OUTPUT_COUNT = 2000
FREE_SPACE_FACTOR = 3  # An output must not take the space that the checkpoints need.


@dataclasses.dataclass
class _Output:
    """A file that a callback has written, and its manifest entry `info` as of `version`."""

    path: str
    info: OutputInfo
    version: tuple[int, int] | None = None  # the size and the modification time
    write_count: int = 0  # how often the file has been opened for writing
    is_saving: bool = False
    is_unrestored: bool = False  # whether the file lacks the contents that `info` describes


class CallbackOutputs:
    """The files that `callbacks` write, which are stored with the saves of `writer`.

    `ignore_paths(callback_key, graph_paths)` receives the strings that only name an output.
    """

    def __init__(
        self,
        callbacks: list[CallbackGraph],
        writer: AsyncWriter,
        ignore_paths: Callable[[str, list[str]], None],
    ) -> None:
        self._callbacks = {
            entry.key: entry for entry in callbacks if entry.is_user_code or entry.writes_files
        }
        self._writer, self._ignore_paths = writer, ignore_paths
        self._strings = {key: KnownStrings([e.graph]) for key, e in self._callbacks.items()}
        self._written_paths: dict[str, tuple[str, str]] = {}  # the callback key and the given path
        self._log_paths: set[str] = set()
        self._outputs: dict[str, _Output] = {}
        self._stored_files: dict[str, ArrayFileInfo] = {}  # by checksum
        self._reported_topics: set[Any] = set()

    @contextlib.contextmanager
    def monitor_writes(self) -> Iterator[None]:
        """Records the files that the callbacks write within the context."""
        if self._callbacks:
            file_events.add_listener(self)
        try:
            yield
        finally:
            file_events.remove_listener(self)

    def record_access(self, path: str, access: FileAccess) -> None:
        """Records a callback's write to `path`, once a save has finished reading that file."""
        if access == "read" or threading.current_thread().name.startswith("tpukit"):
            return
        absolute_path = os.path.abspath(path)
        for output in list(self._outputs.values()):
            # tf_keras is given one path, and appends the suffix of each file that it writes.
            if absolute_path in (output.path, output.path.removesuffix(output.info.suffix)):
                if output.is_saving:
                    self._writer.join_thread()
                output.write_count += 1
                output.version, output.is_unrestored = None, False
        if access == "append":
            self._log_paths.add(absolute_path)
        elif access == "write":
            frames = (frame for frame, _ in traceback.walk_stack(None))
            if entry := find_running_callback(frames, self._callbacks.values()):
                self._written_paths[absolute_path] = entry.key, path

    def has_new_writes(self) -> bool:
        """Returns whether a callback has written a file since the last save."""
        return bool(self._written_paths)

    def collect_outputs(self) -> PendingOutputs:
        """Returns the outputs as they are now. The writer's thread reads them."""
        while self._written_paths:
            path = next(iter(self._written_paths))  # A callback's thread may add another.
            callback_key, path_argument = self._written_paths.pop(path)
            for extension in _list_written_extensions(path):
                self._add_output(callback_key, path + extension, path_argument + extension)
        self._outputs = {p: o for p, o in self._outputs.items() if p not in self._log_paths}
        size_bytes = 0
        for output in self._outputs.values():
            output.is_saving = not (output.version or output.is_unrestored)
            with contextlib.suppress(OSError):
                size_bytes += os.path.getsize(output.path) if output.is_saving else 0
        write_counts = [(output, output.write_count) for output in self._outputs.values()]
        return PendingOutputs(functools.partial(self._store_outputs, write_counts), size_bytes)

    def _add_output(self, callback_key: str, path: str, path_argument: str) -> None:
        """Tracks the file `path`, if `path_argument` consists of strings that the callback has."""
        entry, strings = self._callbacks[callback_key], self._strings[callback_key]
        suffix = output_formats.get_stored_suffix(path)
        if path in self._log_paths or not (suffix or entry.is_user_code):
            return
        spellings = (p.removesuffix(suffix) for p in (path_argument, os.path.relpath(path)))
        parts = next(filter(None, map(strings.encode, spellings)), None)
        if parts and (path in self._outputs or len(self._outputs) < MAX_OUTPUT_COUNT):
            self._outputs[path] = _Output(path, OutputInfo(callback_key, parts, suffix))
            self._ignore_paths(callback_key, strings.list_sources(parts))
        elif parts or _is_loaded_later(path):  # Any other file is a library's, such as a cache.
            reason = (
                f"a run has at most {MAX_OUTPUT_COUNT:,} outputs"
                if parts
                else "its name has text that the callback didn't have when fit began"
            )
            self._report_unstored(callback_key, path, reason)

    def _report_unstored(self, callback_key: str, path: str, reason: str) -> None:
        if (callback_key, reason) not in self._reported_topics:
            self._reported_topics.add((callback_key, reason))
            log_warning(
                f"{self._callbacks[callback_key].class_name} wrote {path}, which a resume won't "
                f"restore, since {reason}."
            )

    def _store_outputs(
        self, write_counts: list[tuple[_Output, int]], checkpoint: Checkpoint
    ) -> Checkpoint:
        """Stores the outputs that have changed, and returns `checkpoint` with all their entries."""
        if not write_counts:  # This avoids listing the run's directory.
            return checkpoint
        file_sizes = self._writer.store.storage.list().file_sizes
        self._stored_files = {
            checksum: file
            for checksum, file in self._stored_files.items()
            if file_sizes.get(file.name) == file.size
        }
        entries = []
        files: dict[str, ArrayFileInfo] = {}
        for output, write_count in write_counts:
            try:
                if output.write_count != write_count:
                    raise OSError(f"{output.path} has been written since the checkpoint")
                if not output.is_unrestored:
                    free_bytes = MAX_STORED_BYTES - sum(file.size for file in files.values())
                    self._store_output(output, free_bytes)
            except FileNotFoundError:  # The callback has deleted it.
                continue
            except OSError as error:
                logger.debug("Can't store %s", output.path, exc_info=error)
                output.info, output.version = output.info._replace(checksum=""), None
            finally:
                output.is_saving = False
            if file := self._stored_files.get(output.info.checksum):
                files[file.name] = file
            entries.append(output.info._replace(file=file.name if file else ""))
        return dataclasses.replace(checkpoint, outputs=tuple(entries), files=tuple(files.values()))

    def _store_output(self, output: _Output, free_bytes: float) -> None:
        """Updates the checksum of `output`, and stores new contents of up to `free_bytes`."""
        store, info, version = self._writer.store, output.info, _read_version(output.path)
        is_lost = info.file and info.checksum not in self._stored_files
        if version == output.version and not is_lost:
            return
        output.is_saving = True
        with _open_file(output.path) as file:
            checksum, reason = output_files.compute_file_checksum(file), ""
            stored_file = self._stored_files.get(checksum)
            if not (info.suffix and output_formats.is_storable(file, info.suffix)):
                reason = "it holds pickled objects" if _is_loaded_later(output.path) else ""
            elif not stored_file and version[0] > free_bytes:
                reason = f"the outputs of a run are stored up to {format_size(MAX_STORED_BYTES)}"
            elif not stored_file and (
                FREE_SPACE_FACTOR * version[0] > store.storage.primary_storage.get_free_bytes()
            ):
                reason = f"{store.url} has too little free space"
            else:
                stored_file = stored_file or output_files.write_output(store, file, version[0])
        if _read_version(output.path) != version:
            raise OSError(f"{output.path} changed while it was read")
        if reason:
            self._report_unstored(info.callback_key, output.path, reason)
        elif stored_file:
            self._stored_files[checksum] = stored_file
        output.info = info._replace(checksum=checksum, file=stored_file.name if stored_file else "")
        output.version = version

    def restore_outputs(
        self, checkpoint: Checkpoint, store: CheckpointStore, saved_keys: dict[str, str]
    ) -> None:
        """Writes back the outputs of `checkpoint` in `store`, for the callbacks in `saved_keys`."""
        keys = {saved_key: key for key, saved_key in saved_keys.items() if key in self._callbacks}
        files = {file.name: file for file in checkpoint.files}
        for info in checkpoint.outputs:
            if path := self._decode_path(callback_key := keys.get(info.callback_key, ""), info):
                self._add_output(callback_key, os.path.abspath(path), path)
            if path and (output := self._outputs.get(os.path.abspath(path))):
                output.info = output.info._replace(checksum=info.checksum, file=info.file)
                output.is_unrestored = not _restore_output(output, store)
                if info.file and info.file not in store.directory.file_errors:
                    self._stored_files[info.checksum] = files[info.file]
        missing = [o for o in self._outputs.values() if not os.path.exists(o.path)]
        self._report_unrestored(missing, "These files are missing, and were not stored:")

    def restore_file(self, callback_key: str, path: str, contents: Any) -> None:
        """Writes the array of bytes `contents` to `path`, as an output of `callback_key`."""
        if _write_atomically(path, lambda file: file.write(contents)):
            self._add_output(callback_key, os.path.abspath(path), path)

    def _decode_path(self, callback_key: str, info: OutputInfo) -> str | None:
        """Returns the path of `info`, unless the callback could not have written to it."""
        try:
            texts = self._strings[callback_key].decode(info.path_parts)
        except KeyError as error:
            logger.debug("No callback has the path of a stored output", exc_info=error)
            return None
        path = "".join(texts) + info.suffix
        # A manifest is untrusted, so only one of the callback's strings may leave a directory.
        parent_count = sum(text.split("/").count("..") for text in texts[:1])
        is_allowed = (
            path.split("/").count("..") == parent_count
            and (not os.path.isabs(path) or len(texts[0].strip("/")) > 0)
            and output_formats.get_stored_suffix(path) == info.suffix
            and "\0" not in path
        )
        return path if is_allowed else None

    def check_unrestored(self) -> None:
        """Raises `CheckpointError` if the notebook would load a file with other contents.

        A resumed run usually writes such a file again, so this is checked when training ends.
        """
        stale = [o for o in self._outputs.values() if o.is_unrestored and os.path.exists(o.path)]
        for output in stale:
            if _is_loaded_later(output.path) and output.info.checksum:
                raise CheckpointError(
                    f"{output.path} is no longer the file that "
                    f"{self._callbacks[output.info.callback_key].class_name} wrote in this run, "
                    "and that file was not stored. It may be another fold's.\nThe model has this "
                    "run's weights. To continue without the file, delete or move it. To write it "
                    "again, give the run another name. To avoid this, give each fit its own path."
                )
        self._report_unrestored(stale, "These files may be another run's, and were not stored:")

    def _report_unrestored(self, outputs: list[_Output], heading: str) -> None:
        lines = [
            f"{o.path}, from {self._callbacks[o.info.callback_key].class_name}" for o in outputs
        ]
        if lines:
            log_warning(format_list(heading, lines))


def _is_loaded_later(path: str) -> bool:
    """Returns whether `path` is a model, an array or a table, as opposed to a plot or a report."""
    is_pickle = path.endswith(output_formats.PICKLE_SUFFIXES)
    return is_pickle or bool(output_formats.get_stored_suffix(path))


def _list_written_extensions(path: str) -> list[str]:
    """Returns what to append to `path` for each file that writing to `path` has left."""
    if os.path.isfile(path):
        return [""]
    patterns = (glob.escape(path) + pattern for pattern in (".*", "/*", "/variables/*"))
    extensions = (match[len(path) :] for pattern in patterns for match in glob.glob(pattern))
    return list(filter(output_formats.SUFFIX_PATTERN.fullmatch, extensions))


def _read_version(path: str) -> tuple[int, int]:
    return (stat := os.stat(path)).st_size, stat.st_mtime_ns


def _open_file(path: str) -> Any:
    """Opens `path` for reading, with a timeout if it is on Drive."""
    return LocalStorage(Path(path).parent).open(Path(path).name)


def _restore_output(output: _Output, store: CheckpointStore) -> bool:
    """Gives the file of `output` its contents from `store`, and returns whether it has them."""
    info = output.info
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), _open_file(output.path) as file:
        if output_files.compute_file_checksum(file) == info.checksum:
            output.version = _read_version(output.path)
            return True
    read_contents = functools.partial(output_files.read_output, store, info.file, info.checksum)
    try:
        if info.file and _write_atomically(output.path, read_contents):
            output.version = _read_version(output.path)
            return True
    except (CorruptCheckpointError, FileNotFoundError) as error:
        log_warning(f"The stored copy of {output.path} can't be used: {error}.")
        store.directory.record_file_error(info.file, error)
    return False


def _write_atomically(path: str, write_contents: Callable[[Any], object]) -> bool:
    """Replaces `path` with what `write_contents` writes to a file, if that has the right format."""
    suffix, target = output_formats.get_stored_suffix(path), Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed, so that the next resume replaces what a killed one has left.
    partial_path = target.with_name(f".{target.name}.tpukit.partial")
    try:
        with open(partial_path, "w+b") as file:
            write_contents(file)
            if not (suffix and output_formats.is_storable(file, suffix)):
                return False
            os.fsync(file.fileno())
        partial_path.replace(target)
    finally:
        partial_path.unlink(missing_ok=True)
    return True
