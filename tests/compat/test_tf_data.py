"""Contract tests for the internals of a `tf.data` pipeline."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

from tpukit.compat.tf import dataset_inspection, datasets, shuffle_state  # noqa: E402

pytestmark = [pytest.mark.keras, pytest.mark.core]


def read_values(dataset):
    return np.array(list(dataset)).tolist()


@pytest.mark.parametrize("use_graph", [True, False])
def test_shuffle_counter_can_be_read_without_advancing_and_set(use_graph):
    def make_dataset():
        return tf.data.Dataset.range(30).shuffle(30, seed=1).batch(2).shuffle(9, seed=2)

    reference, dataset = make_dataset(), make_dataset()
    counters = shuffle_state.make_counters_from_graph(dataset)
    if not use_graph:
        counters = shuffle_state.make_counters_from_shuffles(
            [dataset._input_dataset._input_dataset, dataset]
        )
    orders = [read_values(reference) for _ in range(3)]
    for count in range(3):
        assert [counter.get_count() for counter in counters] == [count, count]
        assert read_values(dataset) == orders[count]
    for counter in counters:
        counter.set_count(1)
    assert read_values(dataset) == orders[1]
    assert iter(dataset)._iterator_resource.dtype == tf.resource


def test_stage_exposes_inputs_parameters_and_function():
    from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper

    def scale_number(number):
        return number * scale

    scale, source = tf.Variable(2, dtype="int64"), tf.data.Dataset.range(9).shuffle(5, seed=1)
    dataset = source.map(scale_number)
    [wrapper] = dataset._functions()
    assert isinstance(wrapper, StructuredFunctionWrapper)
    assert (dataset._inputs(), wrapper._func) == ([source], scale_number)
    assert wrapper.function.captured_inputs[0] is scale._handle
    _, shuffle, map_stage = dataset_inspection.inspect_dataset(dataset).traverse_stages()
    assert (shuffle.op_type, shuffle.parameters["buffer_size"], map_stage.op_type) == (
        "Shuffle",
        [5],
        "Map",
    )
    assert map_stage.functions[0].captured_inputs[0] is datasets.get_variables(dataset)[0] is scale


def test_shuffles_with_shared_seeds_advance_one_order_sequence():
    source = tf.data.Dataset.range(9)
    reference, shuffle = source.shuffle(5, seed=1), source.shuffle(5, seed=1)
    assert (int(shuffle._buffer_size), int(shuffle._seed2)) == (5, 1)
    assert shuffle._reshuffle_each_iteration
    clone = shuffle_state.shuffle_with_shared_seeds(shuffle, source)
    assert [read_values(dataset) for dataset in (shuffle, clone, shuffle)] == [
        read_values(reference) for _ in range(3)
    ]


def test_tfrecord_dataset_is_unwrapped_to_its_implementation():
    records = tf.data.TFRecordDataset(["a", "b"])
    assert dataset_inspection.inspect_dataset(records).dataset is records._impl


def test_dataset_is_rebuilt_from_graph_and_variant_tensor_is_replaceable():
    from tensorflow.python.data.ops import dataset_ops

    dataset, target = tf.data.Dataset.range(3), tf.data.Dataset.range(5)
    assert dataset._as_serialized_graph().dtype == tf.string
    assert dataset._flat_structure == {"output_shapes": [[]], "output_types": [tf.int64]}
    rebuilt = datasets.build_from_graph_def(datasets.get_graph_def(dataset), dataset)
    assert isinstance(rebuilt, dataset_ops._VariantDataset)
    target._variant_tensor_attr = rebuilt._variant_tensor
    assert read_values(target) == [0, 1, 2]


def test_distributed_dataset_references_its_source():
    from tensorflow.python.distribute import input_lib

    def make_dataset(context):
        return dataset

    dataset, strategy = tf.data.Dataset.range(4).batch(2), tf.distribute.MirroredStrategy(["CPU"])
    distributed = strategy.experimental_distribute_dataset(
        dataset, options := tf.distribute.InputOptions()
    )
    assert isinstance(distributed, input_lib.DistributedDataset)
    assert (distributed._original_dataset, distributed._options) == (dataset, options)
    assert read_values(distributed._cloned_datasets[0]) == [[0, 1], [2, 3]]
    assert strategy.distribute_datasets_from_function(make_dataset)._dataset_fn is make_dataset


def test_a_python_function_is_found_by_its_token():
    from tensorflow.python.ops import script_ops

    def double_number(number):
        return number * 2

    dataset = tf.data.Dataset.range(2).map(lambda x: tf.py_function(double_number, [x], tf.int64))
    [node] = [
        node
        for node in dataset_inspection.inspect_dataset(dataset).functions[0].graph_def.node
        if node.op == "EagerPyFunc"
    ]
    token = node.attr["token"].s
    assert token.decode() in script_ops._py_funcs._funcs
    assert datasets.get_python_function(token).__name__ == "double_number"


def test_map_inline_runs_in_calling_thread():
    from tensorflow.python.data.ops import map_op

    dataset = datasets.map_inline(tf.data.Dataset.range(3), lambda number: 2 * number)
    [node] = (node for node in datasets.get_graph_def(dataset).node if node.op == "MapDataset")
    assert isinstance(dataset, map_op._MapDataset)
    assert (read_values(dataset), node.attr["use_inter_op_parallelism"].b) == ([0, 2, 4], False)
