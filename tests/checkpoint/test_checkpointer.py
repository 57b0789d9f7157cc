"""Tests `Checkpointer`, the checkpoint API for custom training loops."""

import collections
import re
import threading
import time
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tpukit
from tests.checkpoint.helpers import list_file_names, restore_latest_step, rewrite_file, save_steps
from tests.support import process
from tpukit import TpukitError
from tpukit.checkpoint import memory_limits
from tpukit.checkpoint.format import array_files, arrays, manifest
from tpukit.checkpoint.store import checkpoint_directory

FIXTURES = Path(__file__).parents[1] / "fixtures"
DTYPES = [
    *("bool", "float16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(getattr(ml_dtypes, name) for name in dir(ml_dtypes) if re.match(r"b?float\d|u?int\d", name)),
]
Moments = collections.namedtuple("Moments", "count mean")


@pytest.fixture(params=["copied", "streamed"])
def save_and_restore(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(np, "copyto", lambda *_: (_ for _ in ()).throw(MemoryError))

    def run_round_trip(tree, into=None):
        with tpukit.Checkpointer("run") as checkpointer:
            checkpointer.save(3, tree)
        step, restored = tpukit.Checkpointer("run").restore(into)
        assert step == 3
        return restored

    return run_round_trip


def test_round_trip_preserves_every_dtype_and_memory_layout(save_and_restore):
    grids = [np.arange(12).reshape(3, 4).astype(dtype) for dtype in DTYPES]
    tree = [
        view
        for grid in grids
        for view in (grid, grid.T, grid[::-1, ::2], grid[:0], grid[1, 1, ...])
    ]
    for saved, restored in zip(tree, save_and_restore(tree), strict=True):
        assert (restored.dtype, restored.shape) == (saved.dtype, saved.shape)
        assert restored.tobytes() == saved.tobytes()


def test_round_trip_preserves_containers_and_python_values(save_and_restore):
    tree = {
        "a/b": np.ones(1),
        "a": {"b": np.zeros(1), "c[0:1]": np.ones(1, ">f4")},
        3: (None, True, "é", 2**70, -0.0, float("inf"), np.float32(0.1), []),
        "record": Moments(1, {}),
    }
    restored = save_and_restore(tree)
    np.testing.assert_equal(restored, tree)
    assert repr(restored[3]) == repr(tree[3])
    assert restored["record"].count == 1
    assert type(save_and_restore(tree, into=tree)["record"]) is Moments


def test_round_trip_preserves_large_arrays_of_any_shape(save_and_restore):
    values = np.arange(3 << 19, dtype="float32")
    tree = [values, values.reshape(1, -1), values.reshape(-1, 3).T]
    assert all(map(np.array_equal, save_and_restore(tree), tree))


def test_prefetch_preserves_order_and_never_prefetches_large_array():
    read_indices, lengths = [], [1, 1, 1, 1, arrays.MAX_PREFETCH_BYTES + 1, 1]
    lazy_arrays = [
        arrays.LazyArray(np.dtype("uint8"), (length,), lambda i=i: read_indices.append(i) or i)
        for i, length in enumerate(lengths)
    ]
    for i, value in enumerate(arrays.read_with_prefetch(lazy_arrays)):
        assert (value, 4 in read_indices) == (i, i >= 4)


def test_state_split_across_files_is_restored(directory, monkeypatch):
    monkeypatch.setattr(array_files, "MIN_FILE_BYTES", 100)
    tree = [np.arange(size) for size in range(50)]
    with tpukit.Checkpointer(directory) as checkpointer:
        checkpointer.save(1, tree)
        np.testing.assert_equal(checkpointer.restore(), (1, tree))
    assert len(tpukit.list_checkpoints(directory)[0].files) == array_files.MAX_FILES_PER_GROUP


@pytest.mark.parametrize("value", [object(), {1, 2}, np.array(["a"]), np.array([None])])
def test_value_requiring_pickle_is_rejected_with_its_tree_path(value):
    with pytest.raises(TpukitError, match="tree/a/0"):
        tpukit.Checkpointer("run").save(1, {"a": [value]})


def test_mismatched_tree_error_reports_found_and_expected_shapes(save_and_restore):
    with pytest.raises(TpukitError, match=r"tree/w: found float64\[2\], expected float64\[3\]"):
        save_and_restore({"w": np.ones(2)}, into={"w": np.ones(3)})


def test_save_is_asynchronous_and_next_save_waits_for_it(faults):
    write_allowed, array = threading.Event(), np.zeros(3)
    faults.hook = lambda phase, operation, url: "safetensors" in url and write_allowed.wait()
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, array)
        array += 1
        second_save_thread = threading.Thread(target=checkpointer.save, args=(2, array))
        second_save_thread.start()
        second_save_thread.join(0.2)
        assert second_save_thread.is_alive()
        write_allowed.set()
        second_save_thread.join()
    Path("run/000002.json").unlink()
    np.testing.assert_equal(tpukit.Checkpointer("run").restore(), (1, np.zeros(3)))


@pytest.mark.parametrize(
    ("can_allocate", "min_peak_mb", "max_peak_mb"), [(True, 64, 88), (False, 0, 24)]
)
def test_three_saves_of_64_mb_allocate_at_most_one_copy(
    monkeypatch, can_allocate, min_peak_mb, max_peak_mb
):
    import tracemalloc

    monkeypatch.setattr(memory_limits, "can_allocate", lambda size_bytes: can_allocate)
    tree = [np.ones((1024, 1024)).T for _ in range(8)]
    with tpukit.Checkpointer("run", keep=1) as checkpointer:
        tracemalloc.start()
        for step in range(3):
            checkpointer.save(step, tree)
    peak_mb = tracemalloc.get_traced_memory()[1] >> 20
    tracemalloc.stop()
    assert min_peak_mb <= peak_mb <= max_peak_mb


def test_unclosed_checkpointer_in_same_process_does_not_block_new_one():
    unclosed_checkpointer = tpukit.Checkpointer("run")
    unclosed_checkpointer.save(1, {})
    unclosed_checkpointer.wait()
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(2, {})
    assert [checkpoint.step for checkpoint in tpukit.list_checkpoints("run")] == [1, 2]


def test_cgroup_free_bytes_include_ancestor_limits(working_directory):
    files = {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.current": "700",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
    }
    for name, content in files.items():
        (working_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (working_directory / name).write_text(content)
    assert list(memory_limits.iter_cgroup_free_bytes(working_directory)) == [500]


def test_best_checkpoint_is_kept_and_restore_selects_by_which():
    with tpukit.Checkpointer("run", keep=2, mode="max") as checkpointer:
        for step, score in enumerate([0.1, np.float32(0.9), np.nan, None, 0.5]):
            checkpointer.save(np.array(step), {"step": step}, score=score)
        restored = [checkpointer.restore(which=which) for which in ("best", "latest", 3)]
        with pytest.raises(TpukitError, match=r"no step 2. Pick one of \[1, 3, 4\]"):
            checkpointer.restore(which=2)
        with pytest.raises(TpukitError, match="score must be one number"):
            checkpointer.save(5, {}, score=[1, 2])
    assert restored == [(step, {"step": step}) for step in (1, 4, 3)]


def test_save_is_due_once_overhead_is_under_one_percent(monkeypatch):
    mock_times = [0]
    monkeypatch.setattr("time.monotonic", lambda: mock_times[0])

    class SlowArray:
        dtype, shape = np.dtype("uint8"), ()

        def __array__(self, dtype=None, copy=None):
            time.sleep(0.2)
            return np.zeros((), "uint8")

    def check_due_at(*timestamps):
        return [mock_times.insert(0, timestamp) or checkpointer.due() for timestamp in timestamps]

    with tpukit.Checkpointer("run") as checkpointer:
        assert check_due_at(0.5, 2) == [False, True]
        checkpointer.save(1, SlowArray())
        checkpointer.wait()
        assert check_due_at(20, 2000) == [False, True]


def test_long_lists_are_stored_outside_manifest(save_and_restore):
    tree = {"log": [step / 7 for step in range(50_000)]}
    assert save_and_restore(tree) == save_and_restore(tree, into=tree) == tree
    assert Path("run/000001.json").stat().st_size < 2000


def test_oversized_manifest_is_never_committed(monkeypatch):
    monkeypatch.setattr(manifest, "MAX_MANIFEST_BYTES", 5000)
    checkpointer = tpukit.Checkpointer("run", keep=1)
    checkpointer.save(1, [np.ones(1)])
    checkpointer.save(2, [np.ones(1)] * 100)
    with pytest.raises(TpukitError, match="100 arrays"):
        checkpointer.close()
    assert checkpointer.restore()[0] == 1


@pytest.mark.parametrize("fixture_name", ["format-1", "format-2"])
def test_every_format_version_is_restored(fixture_name):
    step, tree = tpukit.Checkpointer(FIXTURES / fixture_name / "loop").restore()
    expected = {"w": np.arange(6, dtype="float32").reshape(2, 3), "more": [1.5, ("a", None)]}
    np.testing.assert_equal((step, tree), (7, expected))


@pytest.mark.parametrize(
    ("function_name", "required_module"),
    [
        ("train_with_gradient_tape", "tensorflow"),
        ("train_with_session", "tensorflow"),
        ("train_with_jax", "jax"),
    ],
)
def test_example_loops_resume_to_the_same_weights(function_name, required_module):
    pytest.importorskip(required_module)
    stdout, _ = process.run_python(f"""
import sys
from examples.custom_loops import {function_name}
uninterrupted = {function_name}("a", 20)
{function_name}("b", 13)
print({function_name}("b", 20) == uninterrupted != {function_name}("c", 10))
""")
    assert stdout.splitlines()[-3:] == ["Starting after step 10.", "Starting after step 0.", "True"]


def test_streamed_save_releases_each_tensor_before_reading_next(tmp_path, monkeypatch):
    copy_references, live_copy_counts = [], []

    class FakeDeviceArray:
        dtype, shape = np.dtype("float32"), (1 << 18,)

        def __array__(self, dtype=None, copy=None):
            live_copy_counts.append(sum(reference() is not None for reference in copy_references))
            copy_references.append(weakref.ref(array := np.ones(self.shape, self.dtype)))
            return array

    monkeypatch.setattr(memory_limits, "can_allocate", lambda size_bytes: False)
    with tpukit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, [FakeDeviceArray() for _ in range(3)])
    assert live_copy_counts == [0, 0, 0]


def test_masked_array_preserves_mask_and_fill_value():
    masked = np.ma.array([1.0, 2.0], mask=[0, 1], fill_value=7)
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, [masked])
        for into in None, [np.ma.zeros(2)]:
            [restored] = checkpointer.restore(into)[1]
            assert (restored.tolist(), restored.filled().tolist()) == ([1, None], [1, 7])


def test_copy_that_fails_in_worker_thread_is_never_saved(monkeypatch):
    def copy_in_main_thread_only(target, source, original_copyto=np.copyto):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        original_copyto(target, source)

    monkeypatch.setattr("tpukit.checkpoint.writer.snapshot.COPY_THREAD_COUNT", 2)
    monkeypatch.setattr(np, "copyto", copy_in_main_thread_only)
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, large_array := np.random.default_rng(0).random(1 << 20))
    np.testing.assert_array_equal(tpukit.Checkpointer("run").restore()[1], large_array)


def test_restore_too_large_for_memory_still_verifies_checksums(monkeypatch):
    save_steps("run", 1, 2)
    last_array_file = max(name for name in list_file_names("run") if name.endswith(".safetensors"))
    rewrite_file("run", last_array_file, lambda data: data[:-1] + b"\1")
    monkeypatch.setattr(memory_limits, "can_allocate", lambda size_bytes: False)
    assert restore_latest_step("run") == 1


@pytest.mark.parametrize(("max_preload_mb", "is_streamed"), [(64, False), (16, True)])
def test_restore_of_large_checkpoint_holds_few_arrays_at_once(
    monkeypatch, max_preload_mb, is_streamed
):
    import tracemalloc

    class Variable:
        dtype, shape = np.dtype("float32"), (1 << 18,)

        def __array__(self, dtype=None, copy=None):
            return np.zeros(self.shape, self.dtype)

        def assign(self, value):
            assigned_values.append(value[-1])
            allocated_mb.append(tracemalloc.get_traced_memory()[0] >> 20)

    assigned_values, allocated_mb = [], []
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, [np.full(Variable.shape, index, "float32") for index in range(48)])
    monkeypatch.setattr(checkpoint_directory, "MAX_PRELOAD_BYTES", max_preload_mb << 20)
    tracemalloc.start()
    tpukit.Checkpointer("run").restore(into=[Variable() for _ in range(48)])
    tracemalloc.stop()
    assert (assigned_values, max(allocated_mb) < 8) == (list(range(48)), is_streamed)
