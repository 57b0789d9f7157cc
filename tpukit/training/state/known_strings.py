"""Encodes a string as numbers, separators and references to strings that the user's code has.

A checkpoint therefore holds no text that may be a secret, and a manifest can't introduce any.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator

from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.fingerprint.output_formats import (
    FORMAT_FIELD_PATTERN,
    SUFFIX_PATTERN,
    describe_path_template,
)
from tpukit.hashing import hash_value

# What may stand between known strings. A longer integer may identify an account.
_FILLER_PATTERN = re.compile(r"(?<=\.)\d+|\d{1,10}(?!\d)|e(?=[+-]\d)|nan|inf|[ ,./:=_+-]")
_DIGEST_LENGTH = len(hash_value(""))


class KnownStrings:
    """The strings that `graphs` began with, and `extra_strings`.

    A reference has a digest of the string, and one of its name. So it follows a string that differs
    in each process, such as a directory with a timestamp.
    """

    def __init__(self, graphs: Iterable[ObjectGraph], extra_strings: Iterable[str] = ()) -> None:
        self._graphs, self._extra_strings = list(graphs), set(extra_strings)

    def _iterate_named_fragments(self) -> Iterator[tuple[str, str]]:
        """Yields each fragment of a string that is bound to a name, and a digest of that name."""
        for graph in self._graphs:
            for path, string in graph.strings_by_path.items():
                name = graph.labels[path], describe_path_template(string)
                for index, fragment in enumerate(_list_fragments(string)):
                    yield fragment, hash_value([name, index])

    @functools.cached_property
    def _references(self) -> dict[str, str]:
        """Returns the reference to each known string and fragment."""
        strings = self._extra_strings.union(*(graph.strings for graph in self._graphs))
        names = {fragment: "" for string in strings for fragment in _list_fragments(string)}
        names.update(self._iterate_named_fragments())
        return {
            fragment: hash_value(fragment) + name for fragment, name in names.items() if fragment
        }

    @functools.cached_property
    def _strings_by_digest(self) -> dict[str, str]:
        strings = {name: fragment for fragment, name in self._iterate_named_fragments()}
        return strings | {hash_value(string): string for string in self._references}

    def encode(self, string: str) -> list[str] | None:
        """Returns the parts of `string`, or None if it has text that the code didn't begin with."""
        if string in self._references:
            return [self._references[string]]
        candidates = sorted((s for s in self._references if s in string), key=len)
        stack: list[tuple[int, list[str]]] = [(0, [])]
        visited_ends = set()
        while stack:  # The longest known string is tried first.
            start, parts = stack.pop()
            if start == len(string):
                return parts
            if start not in visited_ends:
                visited_ends.add(start)
                if filler := _FILLER_PATTERN.match(string, start):
                    stack.append((filler.end(), [*parts, filler[0]]))
                stack.extend(
                    (start + len(known), [*parts, self._references[known]])
                    for known in candidates
                    if string.startswith(known, start)
                )
        return None

    def decode(self, parts: list[str]) -> list[str]:
        """Returns the text of each of `parts`, or raises `KeyError` if the code lacks one."""
        return list(map(self._decode_part, parts))

    def _decode_part(self, part: str) -> str:
        if part.isdigit() or part == "e" or _FILLER_PATTERN.fullmatch(part):
            return part
        value_digest, name_digest = part[:_DIGEST_LENGTH], part[_DIGEST_LENGTH:]
        return self._strings_by_digest.get(value_digest) or self._strings_by_digest[name_digest]

    def list_sources(self, parts: list[str]) -> list[str]:
        """Returns the graph paths of the strings that only name a file in the path `parts`.

        A plain word after the start, as in "best_val_loss.npy", may also be a setting.
        """
        texts = self.decode(parts)
        used = {t for part, t in zip(parts, texts, strict=True) if part.startswith("#")}
        return [
            path
            for graph in self._graphs
            for path, string in graph.strings_by_path.items()
            if not used.isdisjoint(_list_fragments(string))
            and (string == texts[0] or not re.fullmatch(r"[A-Za-z_]+", string))
        ]


def _list_fragments(string: str) -> list[str]:
    """Returns `string`, and the parts of it that formatting or joining it as a path leaves."""
    stem = SUFFIX_PATTERN.sub("", string)
    normalized = os.path.normpath(os.path.expanduser(stem.replace("\0", "")))
    return [string, normalized, os.path.dirname(string), *FORMAT_FIELD_PATTERN.split(stem)]
