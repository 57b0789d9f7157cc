"""Decides when a running `fit` saves, consistently across all hosts."""

import time

from tpukit.checkpoint import policy
from tpukit.checkpoint.store.multihost import ProcessGroup


class SaveScheduler:
    """Schedules saves by `save_freq`, and one more where a worker has failed."""

    def __init__(self, save_freq: policy.SaveFreq, process_group: ProcessGroup) -> None:
        self._save_freq, self._process_group = save_freq, process_group
        self._forced_save_step: int | None = None
        self.record_save(0)
        self._last_vote = 0, self._last_save_time, 1  # step, time, and steps until the next vote

    def record_save(self, step: int, forced_save_step: int | None = None) -> None:
        """Starts the next save interval at `step`, and adds a save at `forced_save_step`."""
        self._forced_save_step = forced_save_step or self._forced_save_step
        self._last_save_step, self._last_save_time = step, time.monotonic()

    def decide_save_and_stop(
        self, step: int, has_epoch_ended: bool, is_stopping: bool, save_timing: policy.SaveTiming
    ) -> tuple[bool, bool]:
        """Returns whether a save is due at `step`, and whether any host is stopping."""
        current_time, save_freq = time.monotonic(), self._save_freq
        is_due = policy.should_save(
            save_freq,
            self._last_save_step,
            step,
            has_epoch_ended,
            current_time - self._last_save_time,
            save_timing,
        )
        is_due = is_due or (step == self._forced_save_step and step > self._last_save_step)
        if self._process_group.process_count == 1:
            return is_due, is_stopping
        is_due_on_all_hosts, is_stopping = self._vote_across_hosts(
            step, current_time, is_due, is_stopping
        )
        is_counted = save_freq == "epoch" or isinstance(save_freq, int)
        return is_due if is_counted else is_due_on_all_hosts, is_stopping

    def _vote_across_hosts(
        self, step: int, current_time: float, is_due: bool, is_stopping: bool
    ) -> tuple[bool, bool]:
        """Returns whether `is_due` is true on all hosts, and whether `is_stopping` is true on any.

        Clocks and signals differ between hosts, so the hosts vote about once per second. Both
        results are False between votes.
        """
        last_step, last_time, interval_steps = self._last_vote
        if step < last_step + interval_steps:
            return False, False
        interval_steps = min(
            2 * interval_steps, int((step - last_step) / max(current_time - last_time, 1e-3))
        )
        votes = self._process_group.all_gather(
            "vote", [is_due, is_stopping, max(1, interval_steps)]
        )
        due_votes, stop_votes, intervals = zip(*votes, strict=True)
        self._last_vote = step, current_time, min(intervals)
        return all(due_votes), any(stop_votes)
