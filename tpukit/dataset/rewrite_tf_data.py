"""Rewrites an existing `tf.data.Dataset` to read the prepared copies of its files.

Paths are rewritten only at the inputs of the ops that read files. Labels derived from a path, and
paths that the pipeline builds at run time, therefore keep their original values.
"""

import copy
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tpukit.compat.tf import datasets, remote, shuffle_state
from tpukit.compat.tf.graph_fingerprint import PYTHON_OPS
from tpukit.dataset import local_files
from tpukit.dataset.glob_patterns import is_glob_pattern
from tpukit.dataset.stager import DatasetStager
from tpukit.errors import DatasetError
from tpukit.storage.paths import resolve_local_path

_RECORD_READER_OPS = (
    "TFRecordDataset",
    "TextLineDataset",
    "FixedLengthRecordDataset",
    "CSVDataset",
)
_FILE_READER_OPS = (*_RECORD_READER_OPS, "ReadFile", "MatchingFiles")
_REWRITTEN_MARKER = "\x01"  # Prefixes a rewritten path, so that no later rule rewrites it again.

type RewriteRule = tuple[str, str]  # An RE2 pattern and its replacement.


def relocate_dataset(dataset: Any, stager: DatasetStager) -> Any:
    """Returns a dataset equivalent to `dataset` that reads the files prepared by `stager`."""
    original_graph = datasets.get_graph_def(dataset)
    graph = copy.deepcopy(original_graph)
    op_types = {node.op for node in _iterate_nodes(graph)}
    has_reader = any(op_type.startswith(_FILE_READER_OPS) for op_type in op_types)
    if not has_reader and op_types.intersection(PYTHON_OPS):
        return dataset  # Python ops run on this machine, and read the files in place.
    file_lists = _find_file_lists(
        graph,
        expand_directories=any(op_type.startswith(_RECORD_READER_OPS) for op_type in op_types),
    )
    prefix_map = _relocate_files(
        [path for paths in file_lists.values() for path in paths], stager, not has_reader
    )
    if has_reader:
        prefix_map |= _relocate_directories(graph, stager)
        graph = _insert_rewrite_rules(graph, _make_rewrite_rules(prefix_map))
        if stager.should_stage:
            _verify_no_local_reads(graph, dataset)
    else:  # The paths are the dataset's elements, as with `Dataset.list_files`.
        rules = _make_rewrite_rules(prefix_map)
        for node in graph.node:
            if paths := file_lists.get(node.name):
                _set_const_strings(node, [_apply_rules(path, rules) for path in paths])
    if graph == original_graph:
        return dataset
    relocated_dataset = _build_dataset(graph, dataset)
    for original_counter, relocated_counter in zip(
        *map(shuffle_state.make_counters_from_graph, (dataset, relocated_dataset)), strict=True
    ):
        relocated_counter.set_count(original_counter.get_count())
    # Copy public attributes, such as `class_names` from `image_dataset_from_directory`.
    vars(relocated_dataset).update(
        {name: value for name, value in vars(dataset).items() if not name.startswith("_")}
    )
    return relocated_dataset


def _get_node_lists(graph: Any) -> list[Any]:
    """Returns the top-level node list of `graph`, followed by that of each library function."""
    return [graph.node, *(function.node_def for function in graph.library.function)]


def _iterate_nodes(graph: Any) -> Iterator[Any]:
    return (node for nodes in _get_node_lists(graph) for node in nodes)


def _get_const_strings(node: Any) -> list[str]:
    """Returns the values of `node`, or `[]` unless `node` is a string constant without NULs."""
    if node.op != "Const" or node.attr["dtype"].type != tf.string.as_datatype_enum:
        return []
    values = datasets.tensor_proto_to_array(node.attr["value"].tensor).ravel()
    return [] if any(b"\0" in value for value in values) else list(map(os.fsdecode, values))


def _set_const_strings(node: Any, strings: list[str]) -> None:
    """Replaces the values of the constant `node` with `strings`, resizing only a 1-D tensor."""
    tensor = node.attr["value"].tensor
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    values = np.array([os.fsencode(string) for string in strings], object)
    tensor.CopyFrom(tf.make_tensor_proto(values.reshape(shape if len(shape) != 1 else -1)))


def _find_file_lists(graph: Any, expand_directories: bool) -> dict[str, list[str]]:
    """Returns the values of each constant in `graph` that lists local files.

    With `expand_directories`, a directory or a pattern in a list of record files is replaced in
    `graph` by the files that it selects.
    """
    sliced_node_names = {
        node.input[0]
        for node in graph.node
        if node.op == "TensorSliceDataset" and len(node.input) == 1
    }
    file_lists = {}
    for index, node in enumerate(_iterate_nodes(graph)):
        strings = _get_const_strings(node)
        local_paths = [string for string in strings if string and "://" not in string]
        can_expand = expand_directories and node.name in sliced_node_names
        # A sample distinguishes paths from labels and text. Staging later checks every path.
        sample = local_paths[:: max(1, len(local_paths) // 16)]
        if can_expand and any(os.path.isdir(path) or is_glob_pattern(path) for path in sample):
            _set_const_strings(
                node, strings := [path for string in strings for path in _expand_path(string)]
            )
        elif not any(os.path.isfile(path) for path in sample) and not can_expand:
            continue
        file_lists[node.name if index < len(graph.node) else str(index)] = strings
    return file_lists


def _expand_path(path: str) -> list[str]:
    """Returns the files that `path` selects, or `[path]` for a URL or a single file."""
    if "://" in path or os.path.isfile(path):
        return [path]
    selection = local_files.select_path(resolve_local_path(path))
    return list(map(selection.get_path, selection.names))


def _relocate_files(
    paths: list[str], stager: DatasetStager, keep_parent_directory: bool
) -> dict[str, str]:
    """Prepares `paths` with `stager`, and maps their prefixes, as written, to the new locations.

    `keep_parent_directory` preserves the name of the files' directory, which is often the label.
    """
    prefix_map = {}
    local_paths = {path for path in paths if "://" not in path}
    absolute_paths = set(filter(os.path.isabs, local_paths))
    for path_group in filter(None, [absolute_paths, local_paths - absolute_paths]):
        prefix = os.path.commonprefix(list(path_group))  # noqa: RUF071
        prefix = prefix[: prefix.rfind("/") + 1]
        if keep_parent_directory and (
            parent_match := re.fullmatch(r"(.*/|)(?!\.\.?/)[^/]+/", prefix)
        ):
            prefix = parent_match[1]
        relative_paths = [path[len(prefix) :].lstrip("/") for path in path_group]
        if unsupported_paths := [
            path for path in relative_paths if os.path.normpath(path) != path or path[:3] == "../"
        ]:
            raise _make_relocation_error(prefix + unsupported_paths[0])
        root = resolve_local_path(prefix or ".")
        prepared_root = stager.prepare_files([root / path for path in relative_paths], root)
        if Path(prepared_root) != root:
            prefix_map[prefix] = prepared_root
    return prefix_map


def _relocate_directories(graph: Any, stager: DatasetStager) -> dict[str, str]:
    """Prepares with `stager` the directories under which `graph` joins or globs paths at run time.

    The result maps each directory prefix to its new location.
    """
    prefix_map: dict[str, str] = {}
    for nodes in _get_node_lists(graph):
        consumer_ops = {name.partition(":")[0]: node.op for node in nodes for name in node.input}
        for node in nodes:
            is_joined = consumer_ops.get(node.name, "").startswith(
                ("StringJoin", "Add", "Map", "Parallel")
            )
            is_globbed = consumer_ops.get(node.name, "").startswith(
                ("MatchingFiles", "TensorSlice")
            )
            for string in (_get_const_strings(node) if is_joined or is_globbed else [])[:1]:
                prefix = re.split(r"/[^/]*[*?]", string)[0] if is_globbed else string
                is_prefix = prefix != string or (is_joined and len(_get_const_strings(node)) == 1)
                if is_prefix and prefix.strip("./") and os.path.isdir(prefix):
                    root = resolve_local_path(prefix)
                    if Path(new_root := stager.prepare_source(root)) != root:
                        prefix_map[prefix.rstrip("/") + "/"] = new_root
    return prefix_map


def _apply_rules(path: str, rules: list[RewriteRule]) -> str:
    """Returns `path` as the ops from `_insert_rewrite_rules` would rewrite it with `rules`."""
    for pattern, replacement in rules:
        path = re.sub(pattern, replacement, path, count=1)
    return path


def _make_rewrite_rules(prefix_map: dict[str, str]) -> list[RewriteRule]:
    """Returns the rules that replace the longest prefix of a local path that is in `prefix_map`."""
    rules = [("^(.*?://)", _REWRITTEN_MARKER + r"\1")]
    for prefix in sorted(prefix_map, key=len, reverse=True):
        escaped_prefix = re.sub(
            r"[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", prefix
        )
        escaped_target = prefix_map[prefix].replace("\\", "\\\\")
        rules.append(
            (
                f"^{escaped_prefix}{'/*' if prefix else ''}([^{_REWRITTEN_MARKER}/])",
                rf"{_REWRITTEN_MARKER}{escaped_target}/\1",
            )
        )
    return [*rules, (f"^{_REWRITTEN_MARKER}", "")] if prefix_map else []


def _insert_rewrite_rules(graph: Any, rules: list[RewriteRule]) -> Any:
    """Returns a copy of `graph` that applies `rules` in order to the paths of each reader op."""
    graph = copy.deepcopy(graph)
    for index, nodes in enumerate(_get_node_lists(graph)):
        for reader in [node for node in nodes if node.op.startswith(_FILE_READER_OPS)]:
            for pattern, rewrite in rules:
                name = f"tpukit_{len(nodes)}"
                node = nodes.add(name=name, op="StaticRegexReplace", input=reader.input[:1])
                node.attr["pattern"].s, node.attr["rewrite"].s = pattern.encode(), rewrite.encode()
                node.attr["replace_global"].b = False
                reader.input[0] = f"{name}:output:0" if index else name
    return graph


def _build_dataset(graph: Any, original_dataset: Any) -> Any:
    """Builds a dataset from `graph`, with the element spec and device of `original_dataset`.

    The result has separate shuffle and cache state, so iterating does not affect the original.
    """
    graph = copy.deepcopy(graph)
    dummy_ops = {"ShuffleDatasetV3": "DummySeedGenerator", "CacheDatasetV2": "DummyMemoryCache"}
    replacement_ops = {
        node.input[-1]: dummy_ops[node.op] for node in graph.node if node.op in dummy_ops
    }
    for node in graph.node:
        if node.name in replacement_ops:
            node.op = replacement_ops[node.name]
            node.ClearField("attr")
    with tf.device(datasets.get_device(original_dataset)):
        return datasets.build_from_graph_def(graph, original_dataset)


def _verify_no_local_reads(graph: Any, original_dataset: Any) -> None:
    """Reads one element of `graph` with local paths disabled, to detect a path not rewritten."""
    graph = _insert_rewrite_rules(graph, [("^", "unstaged://"), ("^unstaged://gs://", "gs://")])
    buffer_size_nodes = {node.input[1] for node in graph.node if node.op.startswith("Shuffle")}
    cache_path_nodes = {node.input[1] for node in graph.node if node.op.startswith("Cache")}
    for node in graph.node:
        if node.name in buffer_size_nodes:
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1, tf.int64))
        elif node.name in cache_path_nodes:  # A partial cache file would block the real pipeline.
            _set_const_strings(node, [""])
    try:
        next(iter(_build_dataset(graph, original_dataset)), None)
        remote.wait_for_remote_ops()
    except tf.errors.OpError as error:
        remote.clear_error()
        if unstaged_match := re.search(r"'unstaged://(.*?)'\)", error.message):
            raise _make_relocation_error(unstaged_match[1]) from None
        raise


def _make_relocation_error(path: str) -> DatasetError:
    """Returns the error for a `path` that cannot be rewritten."""
    return DatasetError(
        f"The dataset reads {path}, and tpukit can't rewrite that path: it is read from a file, "
        "built in Python, or not normalized.\nCall tpukit.prepare_dataset on its directory, and "
        "build the dataset from the returned path."
    )
