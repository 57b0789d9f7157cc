"""Executes code like a notebook cell: with retrievable source, under a unique filename."""

import itertools
import linecache

_cell_counter = itertools.count()


def run_cell(source_code, has_source=True, **namespace):
    """Executes `source_code` with the globals `namespace` and returns the resulting variables.

    With `has_source=False`, `inspect` cannot retrieve the source.
    """
    filename = f"<cell {next(_cell_counter)}>"
    if has_source:
        linecache.cache[filename] = (
            len(source_code),
            None,
            source_code.splitlines(keepends=True),
            filename,
        )
    namespace["__name__"] = "__main__"
    exec(compile(source_code, filename, "exec"), namespace)
    return namespace
