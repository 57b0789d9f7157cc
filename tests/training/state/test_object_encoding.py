"""Tests that `ObjectState` carries changes between two graphs, in a stable encoding."""

from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.hashing import hash_value
from tpukit.training.state.objects import ObjectState


def create_state(value):
    return ObjectState({"loader": ObjectGraph([("root", "self", value)], {})}, ["loader"], set)


def test_deleted_entry_is_deleted_by_a_restore():
    trained, restored = ({1: 0.5, 2: 0.25} for _ in range(2))
    trained_state, restored_state = create_state(trained), create_state(restored)
    del trained[1]
    changes, _ = restored_state.decode(trained_state.capture(trained_state.nodes["loader"]))
    restored_state.apply(restored_state.nodes["loader"], changes)
    assert restored == {2: 0.25}


def test_stored_node_names_are_those_of_format_3():
    """After an edit, the state in an existing checkpoint is found only by these names."""
    state = create_state(value := [{}])
    value[0][1] = 2
    value.append(3)
    references = [reference for reference, _ in state.capture(state.nodes["loader"])["changes"]]
    assert references == [
        ("loader", 0, hash_value("self Container ")),
        ("loader", 1, hash_value("self[0] Entries None")),
    ]
