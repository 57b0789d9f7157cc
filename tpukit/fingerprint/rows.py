"""Hashes columns in place, to distinguish reordered rows from different data."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import google_crc32c
import numpy as np
import xxhash

from tpukit.dataset import copy_registry
from tpukit.fingerprint import values
from tpukit.fingerprint.comparison import FingerprintSection
from tpukit.hashing import hash_value

BLOCK_BYTES, BLOCK_ROW_COUNT = 8 << 20, 1 << 15
WIDE_ROW_BYTES = 1024  # From this width, a checksum per row is faster than vectorized arithmetic.
ROW_ORDER_PREFIX = "rows:"  # begins the key of a field that changes when rows of data are reordered
type Hashes = np.ndarray[Any, np.dtype[np.uint64]]
type StringObserver = Callable[[set[str]], None]


@dataclasses.dataclass
class _Summary:
    """Holds a checksum that doesn't depend on the order of the rows, and one that does."""

    shape: str = ""
    unordered: int = 0
    ordered: int = 0

    def add_rows(self, hashes: Hashes) -> None:
        self.unordered = (self.unordered + int(hashes.sum())) % (1 << 64)
        self.ordered = google_crc32c.extend(self.ordered, hashes.view(np.uint8))

    def format_digest(self, is_ordered: bool) -> str:
        return f"{self.shape} {hash_value([self.unordered, is_ordered and self.ordered])}".strip()


def add_columns(
    section: FingerprintSection, columns: dict[str, Any], observe_strings: StringObserver
) -> None:
    """Adds the digests of `columns`, by path, to `section`.

    Columns of one length are a table. Its row order is a random field if it is the data or an
    index into the data, and otherwise, as in a lookup table, it always counts.
    """
    tables: dict[tuple[int, bool], dict[str, Any]] = collections.defaultdict(dict)
    for path, column in columns.items():
        tables[len(column), _is_permutation(column)][path] = column
    max_length = max((length for length, _ in tables), default=0)
    for (length, is_permutation), table in tables.items():
        first_path, first_column = next(iter(table.items()))
        is_only_labels = len(table) == 1 and isinstance(
            _read_block(first_column, 0, 1)[0], int | float | np.number | np.bool
        )
        can_be_reordered = any(map(_is_index, table.values())) or (
            length == max_length and not is_only_labels
        )
        summaries, row_summary = _summarize_table(list(table.values()), observe_strings)
        for path, summary in zip(table, summaries, strict=True):
            section.fields[path] = summary.format_digest(not can_be_reordered)
            key = path if is_permutation else ROW_ORDER_PREFIX + path
            section.random_fields[key] = summary.format_digest(True)
            section.labels[key] = section.labels[path]
            section.summaries[path] = summary.shape + _format_mean(table[path])
        if len(table) > 1 and not is_permutation:
            # The key makes the pairing count only if the values themselves are equal.
            key = f"{first_path}{hash_value([summary.unordered for summary in summaries])}"
            section.fields[key] = row_summary.format_digest(False)
            section.labels[key] = f"which values share a row with {section.labels[first_path]}"


def _summarize_table(
    columns: list[Any], observe_strings: StringObserver
) -> tuple[list[_Summary], _Summary]:
    """Returns a summary of each of `columns`, and one of their rows."""
    summaries, row_summary = [_Summary(_format_shape(column)) for column in columns], _Summary()
    length = len(columns[0])
    row_bytes = max(getattr(column, "nbytes", 0) // length for column in columns)
    row_count = max(1, min(BLOCK_ROW_COUNT, BLOCK_BYTES // max(1, row_bytes)))
    for start in range(0, length, row_count):
        row_hashes = np.zeros(min(row_count, length - start), np.uint64)
        for column, summary in zip(columns, summaries, strict=True):
            block = _read_block(column, start, start + row_count)
            summary.add_rows(hashes := _mix_bits(_hash_rows(block, observe_strings)))
            row_hashes += hashes
        row_summary.add_rows(_mix_bits(row_hashes))
    return summaries, row_summary


def _is_index(column: Any) -> bool:
    """Returns whether `column` begins with distinct integers, as a list of row indices does."""
    head = _read_block(column, 0, 4096)
    if isinstance(head, list):
        return all(isinstance(item, int | np.integer) for item in head) and len(set(head)) == len(
            head
        )
    return head.ndim == 1 and head.dtype.kind in "iu" and len(np.unique(head)) == len(head)


def _is_permutation(column: Any) -> bool:
    return _is_index(column) and (np.min(column), np.max(column)) == (0, len(column) - 1)


def _format_shape(column: Any) -> str:
    if isinstance(column, list):
        return f"[{len(column)}]"
    is_string = getattr(column.dtype, "kind", "O") in "OSTU"
    return f"{'text' if is_string else column.dtype}{list(column.shape)}"


def _format_mean(column: Any) -> str:
    """Returns the mean of a sample of `column` for display, if it is a numeric array."""
    if not (isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.size):
        return ""
    with np.errstate(all="ignore"):
        return (
            f", mean {np.asarray(column).flat[:: column.size // 65_521 + 1].mean(dtype=float):.4g}"
        )


def _read_block(column: Any, start: int, stop: int) -> Any:
    block = getattr(column, "iloc", column)[start:stop]
    return block if isinstance(block, list) else np.asarray(block)


def _hash_rows(block: Any, observe_strings: StringObserver) -> Hashes:
    if isinstance(block, list) or block.dtype.kind in "OSTU":
        return _hash_objects(block if isinstance(block, list) else block.tolist(), observe_strings)
    rows = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
    if rows.shape[1] >= WIDE_ROW_BYTES:
        return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))
    words = rows.view(np.uint32) if rows.shape[1] % 4 == 0 else rows
    multipliers = _mix_bits(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return np.einsum("ij,j->i", words, multipliers, dtype=np.uint64)


def _hash_objects(rows: list[Any], observe_strings: StringObserver) -> Hashes:
    strings: set[str] = set()
    if set(map(type, rows)) == {str}:  # the common case, many times faster than the general one
        strings.update(rows)
        texts = list(map(copy_registry.restore_source_paths, rows))
    else:
        normalized = (values.normalize_row(row, strings) for row in rows)
        texts = [row if type(row) is str else repr(row) for row in normalized]
    observe_strings(strings)
    encoded_texts = [text.encode(errors="replace") for text in texts]
    return np.fromiter(map(google_crc32c.value, encoded_texts), np.uint64)


def _mix_bits(hashes: Hashes) -> Hashes:
    """Applies SplitMix64's finalizer, after which a sum of `hashes` loses no difference."""
    hashes = hashes + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))
