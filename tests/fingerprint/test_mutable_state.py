"""Tests which changes to the user's objects count as state."""

import time

import numpy as np
import pytest

from tpukit.fingerprint import mutable_state, object_graph

ITEM_COUNT = mutable_state.QUICK_CHECK_ITEMS * 2


@pytest.mark.parametrize(
    ("node_class", "container_type"),
    [
        (mutable_state.Container, list),
        (mutable_state.Entries, lambda items: dict(enumerate(items))),
    ],
    ids=["list", "dict"],
)
def test_full_check_finds_one_replaced_item(node_class, container_type):
    container = container_type(map(str, range(ITEM_COUNT)))
    node = node_class("tokens", container)
    assert not node.has_changed(is_full_check=True)
    container[1] = "replaced"
    assert node.has_changed(is_full_check=True)
    node.reset()
    assert not node.has_changed(is_full_check=True)


@pytest.mark.parametrize("number", [523.7, float(np.float32(523.7)), 8000 / 7, 9000 + 1 / 512])
def test_number_in_range_of_monotonic_clock_is_not_a_timestamp(monkeypatch, number):
    def read_clock():
        return time.perf_counter()

    monkeypatch.setattr(time, "monotonic", lambda: 10_000.0)
    monkeypatch.setattr(object_graph, "get_process_age", lambda: 9_900)
    graph = object_graph.ObjectGraph([("callback", "callback", read_clock)], {})
    assert not graph.is_timestamp(number)
    assert graph.is_timestamp(523_700_012_207 / 1e9)
