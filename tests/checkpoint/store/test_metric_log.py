"""A save writes a bounded part of the log, and readers get all of it."""

import errno
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.checkpoint.helpers import list_file_names, open_run_store
from tests.checkpoint.store.test_deduplication import CORRUPTIONS, run_cli
from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.manifest import Checkpoint

pytestmark = pytest.mark.version_independent

LAZY_ARRAYS = {"w": array_conversion.to_lazy_array(np.ones(3), "")}
EPOCHS = [[step, {"loss": 1 / step, "val_loss": 2 / step}] for step in range(1, 2049)]


def save_logs(directory, *logs):
    """Saves one checkpoint for each list of epochs in `logs`, and returns the store."""
    with (store := open_run_store(directory, 1)).acquire_write_lock():
        for epochs in logs:
            store.save(Checkpoint(len(epochs), log={"epochs": epochs}), LAZY_ARRAYS, 2, False)
    return store


def load_log(directory):
    with open_run_store(directory, 1).load() as (checkpoint, _):
        return checkpoint.log


def get_segment_path(store):
    return Path(store.url, store.list_checkpoints()[-1].log_segments[0][0])


def test_readers_get_the_complete_log_as_it_grows_and_shrinks(directory):
    for epochs in EPOCHS[:31], EPOCHS[:32], EPOCHS[:101], EPOCHS[:70], EPOCHS[:140:2], EPOCHS[:5]:
        store = save_logs(directory, epochs)
        assert (
            load_log(directory) == tpukit.list_checkpoints(store.url)[-1].log == {"epochs": epochs}
        )
    save_logs(directory, EPOCHS[:6])
    assert len(list_file_names(store.url)) == 4


def test_bytes_per_save_do_not_grow_with_the_log(faults):
    def measure_written_bytes(directory, first_count):
        save_logs(directory, EPOCHS[:first_count])
        sizes = []
        faults.hook = lambda phase, operation, url: (
            (phase, operation) == ("after", "create") and sizes.append(Path(url).stat().st_size)
        )
        save_logs(directory, *(EPOCHS[: first_count + index] for index in range(1, 41)))
        return sum(sizes)

    assert measure_written_bytes("late", 1024) < 1.5 * measure_written_bytes("early", 64)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_lost_segment_costs_only_its_epochs(corruption):
    path = get_segment_path(store := save_logs("all", EPOCHS[:99], EPOCHS[:100]))
    data = CORRUPTIONS[corruption](path.read_bytes())
    path.write_bytes(data) if data else path.unlink()
    expected_log = {"epochs": EPOCHS[64:100], "thinned": [100]}
    assert (load_log("all"), run_cli("verify", store.url)) == (expected_log, 1)
    source = open_run_store("all", 1)
    open_run_store("copy", 1).directory.copy_checkpoint_from(
        source.list_checkpoints()[-1], source.directory
    )
    assert load_log("copy") == expected_log


def test_segment_deleted_during_run_is_rewritten():
    with (store := open_run_store("all", 1)).acquire_write_lock():
        store.save(Checkpoint(40, log={"epochs": EPOCHS[:40]}), LAZY_ARRAYS, 2, False)
        get_segment_path(store).unlink()
        store.save(Checkpoint(41, log={"epochs": EPOCHS[:41]}), LAZY_ARRAYS, 2, False)
    assert load_log("all") == {"epochs": EPOCHS[:41]}


def test_segments_follow_an_outage_and_a_copy(faults):
    with (store := open_run_store("all", 1)).acquire_write_lock():
        faults.inject_error(store.url, ["create"], errno.EACCES)
        store.save(Checkpoint(100, log={"epochs": EPOCHS[:100]}), LAZY_ARRAYS, 2, False)
        assert load_log("all") == {"epochs": EPOCHS[:100]}
        faults.clear()
        store.prune_and_upload(2)
    [checkpoint] = store.list_checkpoints()
    open_run_store("copy", 1).directory.copy_checkpoint_from(checkpoint, store.directory)
    assert (load_log("copy"), len(list_file_names(store.url))) == ({"epochs": EPOCHS[:100]}, 4)
