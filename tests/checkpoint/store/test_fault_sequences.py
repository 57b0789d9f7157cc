"""No acknowledged checkpoint is lost to an error or a process kill at any storage operation."""

import contextlib
import errno
import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import tpukit
from tests.checkpoint.helpers import (
    FineTuningRun,
    list_file_names,
    make_tree,
    restore_latest_step,
    restore_run_step,
)
from tests.support.faults import SimulatedProcessKill
from tpukit import TpukitError
from tpukit.checkpoint.store.pending_uploads import get_fallback_path
from tpukit.cli import clean
from tpukit.storage import open_storage

pytestmark = pytest.mark.version_independent

FROZEN_WEIGHTS = np.arange(64.0)
FAULT_TYPES = "transient", "outage", "all disks full", "kill"
parametrize_with_slow_s3 = pytest.mark.parametrize(
    "directory", ["local", "gcs", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)


class CheckpointerHarness:
    def __init__(self, directory, faults):
        self.directory, self.faults = directory, faults
        self.step = self.acknowledged_step = 0
        self.checkpointer = tpukit.Checkpointer(directory, keep=2)
        open_storage(directory).create("notes.txt", [b"the user's"])

    def save(self, fault_type=None, fault_index=0):
        """Saves with `fault_type` injected at event `fault_index`, and returns whether it fired."""
        event_counter = itertools.count()
        is_triggered = False

        def inject_fault(phase, operation, url):
            nonlocal is_triggered
            event_index = next(event_counter)
            if (
                fault_type is None
                or event_index < fault_index
                or (fault_type == "transient" and event_index > fault_index)
            ):
                return
            is_triggered = True
            if fault_type == "kill":
                raise SimulatedProcessKill
            if fault_type != "outage" or url.startswith(self.directory):
                raise OSError(errno.EIO if fault_type == "transient" else errno.ENOSPC, fault_type)

        self.faults.hook, self.step = inject_fault, self.step + 1
        try:
            self.checkpointer.save(self.step, make_tree(self.step))
            self.checkpointer.wait()
            self.acknowledged_step = self.step
        except (SimulatedProcessKill, TpukitError):
            assert fault_type not in (None, "transient")
            self.restart()
        self.faults.clear()
        return is_triggered

    def restart(self):
        with contextlib.suppress(SimulatedProcessKill, TpukitError):
            self.checkpointer.close()
        self.checkpointer = tpukit.Checkpointer(self.directory, keep=2)

    def assert_no_checkpoint_lost(self):
        assert self.acknowledged_step <= (restore_latest_step(self.directory) or 0) <= self.step
        assert "notes.txt" in list_file_names(self.directory)

    def assert_recovers(self):
        self.save()
        self.save()
        self.restart()
        assert restore_latest_step(self.directory) == self.step
        assert len(list_file_names(self.directory)) == 5
        assert list_file_names(get_fallback_path(self.directory)) == []


@pytest.mark.parametrize("fault_type", FAULT_TYPES)
@pytest.mark.parametrize(
    ("directory", "is_after_outage"),
    [
        *itertools.product(["local", "gcs"], [False, True]),
        ("s3", False),
        pytest.param("s3", True, marks=pytest.mark.slow),
    ],
    indirect=["directory"],
)
def test_fault_at_each_save_operation_loses_no_checkpoint(
    directory, faults, fault_type, is_after_outage
):
    harness = CheckpointerHarness(directory, faults)
    for fault_index in itertools.count():
        harness.assert_recovers()
        harness.save()
        if is_after_outage:
            harness.save("outage")
        is_triggered = harness.save(fault_type, fault_index)
        harness.assert_no_checkpoint_lost()
        if not is_triggered:
            break
    assert fault_index > 8
    harness.restart()


class SharedRunsHarness:
    """Two concurrent runs that share frozen weights, with process kills and `clean` at any time."""

    def __init__(self, directory, faults):
        self.directory, self.faults = directory, faults
        self.open_runs, self.acknowledged_steps, self.step = {}, {}, 0

    def save(self, run_index, kill_index=None):
        event_counter, triggered_kills = itertools.count(), []

        def inject_fault(*_):
            if kill_index is not None and next(event_counter) >= kill_index:
                triggered_kills.append(True)
                raise SimulatedProcessKill

        run = self.open_runs[run_index] = self.open_runs.get(run_index) or FineTuningRun(
            self.directory, run_index, FROZEN_WEIGHTS
        )
        self.faults.hook, self.step = inject_fault, self.step + 1
        try:
            run.save(self.step)
            self.acknowledged_steps[run_index] = self.step
        except SimulatedProcessKill:
            with contextlib.suppress(SimulatedProcessKill):
                self.open_runs.pop(run_index).close()
        self.faults.clear()
        return bool(triggered_kills)

    def run_clean(self):
        for candidate in clean.find_deletion_candidates(self.directory, unfinished=False):
            candidate.delete_fn()

    def assert_no_checkpoint_lost(self):
        for run_index, step in self.acknowledged_steps.items():
            assert restore_run_step(self.directory, run_index, FROZEN_WEIGHTS) >= step

    def close(self):
        for run in self.open_runs.values():
            run.close()


@parametrize_with_slow_s3
@pytest.mark.parametrize(
    "previous_runs", [[], [0], [1, 1]], ids=["single run", "second run", "pruning"]
)
def test_kill_at_each_save_operation_with_shared_weights_loses_no_checkpoint(
    directory, faults, small_dedup_threshold, previous_runs
):
    for fault_index in itertools.count():
        harness = SharedRunsHarness(f"{directory}/{fault_index}", faults)
        for run_index in previous_runs:
            harness.save(run_index)
        is_triggered = harness.save(1, fault_index)
        harness.run_clean()
        harness.assert_no_checkpoint_lost()
        harness.save(1)
        harness.assert_no_checkpoint_lost()
        harness.close()
        assert len(list_file_names(f"{directory}/{fault_index}/shared-arrays")) == 2
        if not is_triggered:
            break
    assert fault_index > 8


def test_random_kills_and_cleans_with_shared_weights_lose_no_checkpoint(
    working_directory, faults, small_dedup_threshold
):
    directory_counter = itertools.count()

    class FaultStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.harness = SharedRunsHarness(
                f"{working_directory}/{next(directory_counter)}", faults
            )

        @rule(run_index=st.integers(0, 1), fault_index=st.none() | st.integers(0, 20))
        def save(self, run_index, fault_index):
            self.harness.save(run_index, fault_index)

        @rule()
        def run_clean(self):
            self.harness.run_clean()

        @invariant()
        def assert_no_checkpoint_lost(self):
            self.harness.assert_no_checkpoint_lost()

        def teardown(self):
            self.harness.close()

    run_state_machine_as_test(
        FaultStateMachine, settings=settings(max_examples=30, stateful_step_count=12)
    )


@parametrize_with_slow_s3
def test_random_fault_sequences_lose_no_checkpoint(directory, faults):
    directory_counter = itertools.count()

    class FaultStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.harness = CheckpointerHarness(f"{directory}/{next(directory_counter)}", faults)

        @rule(fault_type=st.sampled_from([None, *FAULT_TYPES]), fault_index=st.integers(0, 25))
        def save(self, fault_type, fault_index):
            self.harness.save(fault_type, fault_index)

        @rule()
        def restart(self):
            self.harness.restart()

        @invariant()
        def assert_no_checkpoint_lost(self):
            self.harness.assert_no_checkpoint_lost()

        def teardown(self):
            self.harness.assert_recovers()

    example_count = 8 if "://" in directory else 40
    run_state_machine_as_test(
        FaultStateMachine, settings=settings(max_examples=example_count, stateful_step_count=12)
    )
