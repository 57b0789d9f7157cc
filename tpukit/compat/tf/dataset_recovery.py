"""Rebuilds `tf.data` pipelines on a restarted worker from their serialized graphs."""

import uuid
from typing import Any

import tensorflow as tf

from tpukit.compat.tf import dataset_inspection, datasets, remote, shuffle_state
from tpukit.errors import WorkerError


class RemoteDatasetBackup:
    """Keeps the graphs of remote datasets, and rebuilds the datasets on a new worker.

    A dataset built from its graph alone would get private copies of the variables and shuffle
    seed generators that it shared with other objects, so this class restores the sharing.
    """

    def __init__(self, inputs: list[tuple[Any, Any]]) -> None:
        """Backs up the undistributed `(dataset, graph_def)` `inputs`, and edits each graph."""
        self._remote_datasets = {
            id(dataset): (dataset, graph_def)
            for dataset, graph_def in inputs
            if _is_remote_dataset(dataset)
        }
        self._host_stages = {
            dataset_id: dataset_inspection.copy_stages_to_host(dataset)
            for dataset_id, (dataset, _) in self._remote_datasets.items()
        }
        self.variables: list[Any] = []
        self.shared_names: dict[int, str] = {}  # Keyed by `id(variable)`.
        for dataset, graph_def in self._remote_datasets.values():
            self.variables += datasets.get_variables(dataset)
            self._assign_shared_names(graph_def, datasets.get_variables_by_function(dataset))

    def _assign_shared_names(
        self, graph_def: Any, variables_by_function: dict[str, list[Any]]
    ) -> None:
        """Sets the `shared_name` of each variable handle in `graph_def` to its variable's name."""
        nodes_by_name = {node.name: node for node in graph_def.node}
        for node in graph_def.node:
            variables = [
                variable
                for _, attr in sorted(node.attr.items())
                for variable in variables_by_function.get(attr.func.name, [])
            ]
            input_nodes = (nodes_by_name[name] for name in node.input if name in nodes_by_name)
            source_nodes = (
                nodes_by_name[input_node.input[0]]
                for input_node in input_nodes
                if input_node.op == "Identity"
            )
            handle_nodes = (source for source in source_nodes if source.op == "VarHandleOp")
            for variable, handle_node in zip(variables, handle_nodes, strict=False):
                shared_name = self.shared_names.setdefault(id(variable), uuid.uuid4().hex)
                handle_node.attr["shared_name"].s = shared_name.encode()

    def rebuild(self) -> None:
        """Rebuilds the backed-up datasets in place, and invalidates all other remote datasets."""
        for dataset in remote.find_instances(tf.data.Dataset):
            if _is_remote_dataset(dataset) and id(dataset) not in self._remote_datasets:
                _invalidate_dataset(dataset)
        for device in {
            datasets.get_device(dataset) for dataset, _ in self._remote_datasets.values()
        }:
            pairs_on_device = [
                pair
                for pair in self._remote_datasets.values()
                if datasets.get_device(pair[0]) == device
            ]
            with tf.device(device):
                seed_generator_owners = shuffle_state.replace_seed_generators(
                    [graph_def for _, graph_def in pairs_on_device]
                )
                for dataset, graph_def in pairs_on_device:
                    rebuilt_dataset = datasets.build_from_graph_def(graph_def, dataset)
                    dataset._variant_tensor_attr = rebuilt_dataset._variant_tensor
                    dataset._tpukit_shuffles = seed_generator_owners
                    dataset._tpukit_stage = self._host_stages[id(dataset)]


def _is_remote_dataset(dataset: Any) -> bool:
    return remote.is_remote_tensor(vars(dataset).get("_variant_tensor_attr"))


def _invalidate_dataset(dataset: Any) -> None:
    """Makes any use of the lost `dataset` raise `WorkerError` instead of an obscure error."""

    def raise_worker_error(dataset: Any) -> None:
        raise WorkerError(
            "This dataset was created on a worker that has since restarted.\n"
            "Rebuild it by rerunning the code that created it."
        )

    if not hasattr(dataset, "_tpukit_retired"):
        members = {"_variant_tensor": property(raise_worker_error), "_tpukit_retired": True}
        dataset.__class__ = type(type(dataset).__name__, (type(dataset),), members)
