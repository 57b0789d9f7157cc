"""Kills a saving process at random times, and checks the checkpoint that is restored afterward.

python -m benchmarks.soak_saves [--kills 1000]
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time

import numpy as np

import tpukit
from tests.checkpoint.helpers import FineTuningRun, restore_run_step
from tpukit.cli import clean

WEIGHTS = np.arange(1 << 19, dtype="float32")


def make_tree(step):
    """Returns the state at `step`.

    The last array changes only every fifth step, so the saves in between reference its file.
    """
    return [*(WEIGHTS[: 1 << 18] + step + index for index in range(4)), WEIGHTS + step // 5]


def save_forever(directory, acknowledgment_fd):
    with tpukit.Checkpointer(directory, keep=1) as checkpointer:
        step, _ = checkpointer.restore() or (0, None)
        os.write(acknowledgment_fd, b"%d\n" % step)
        while True:
            step += 1
            checkpointer.save(step, make_tree(step))
            checkpointer.wait()
            os.write(acknowledgment_fd, b"%d\n" % step)


def fine_tune_forever(directory, run_index, acknowledgment_fd):
    run = FineTuningRun(directory, run_index, WEIGHTS)
    os.write(acknowledgment_fd, b"0\n")
    for step in itertools.count(1):
        run.save(step)
        os.write(acknowledgment_fd, b"%d\n" % step)


def fork_saver(save_loop, *args):
    """Forks a process that calls `save_loop` with `args` and a descriptor for acknowledging steps.

    Returns a function that kills the process and returns the last acknowledged step.
    """
    read_fd, write_fd = os.pipe()
    if not (pid := os.fork()):
        try:
            save_loop(*args, write_fd)
        finally:
            os._exit(1)
    os.close(write_fd)
    pipe = open(read_fd)  # noqa: SIM115
    first_line = pipe.readline()

    def kill_saver():
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, f"Process {pid} exited before the kill"
        with pipe:
            return int((first_line + pipe.read()).split()[-1])

    return kill_saver


def run_shared_weights_soak(work_directory, kill_count, rng):
    """Kills pairs of concurrent runs that share frozen weights, and returns the lost save count.

    The deletions of `tpukit clean` execute while the runs are saving.
    """
    lost_count = saved_count = 0
    for round_index in range(kill_count // 2):
        directory = f"{work_directory}/{round_index}"
        kill_functions = [
            fork_saver(fine_tune_forever, directory, run_index) for run_index in (0, 1)
        ]
        for run_index, kill_saver in enumerate(kill_functions):
            time.sleep(rng.uniform(0, 0.03))
            for candidate in clean.find_deletion_candidates(directory, unfinished=False):
                candidate.delete_fn()
            if acknowledged_step := kill_saver():
                saved_count += 1
                lost_count += restore_run_step(directory, run_index, WEIGHTS) < acknowledged_step
        shutil.rmtree(directory)
    print(
        f"{kill_count} kills of runs that share frozen weights, {saved_count} after a save: "
        f"{lost_count} lost."
    )
    return lost_count


def run_checkpointer_soak(directory, kill_count, rng):
    """Kills a saver `kill_count` times, and returns the number of lost or corrupt checkpoints."""
    lost_count = corrupt_count = partial_save_count = step = 0
    for _ in range(kill_count):
        kill_saver = fork_saver(save_forever, directory)
        time.sleep(rng.uniform(0, 0.06))
        acknowledged_step = kill_saver()
        referenced_files = {
            file.name
            for checkpoint in tpukit.list_checkpoints(directory)
            for file in checkpoint.files
        }
        partial_save_count += (
            len(os.listdir(directory)) != len(referenced_files) + 1
            if os.path.isdir(directory)
            else 0
        )
        step, tree = tpukit.Checkpointer(directory).restore() or (0, make_tree(0))
        lost_count += step < acknowledged_step
        corrupt_count += not all(map(np.array_equal, tree, make_tree(step)))
    print(f"{kill_count} kills, {partial_save_count} during a save; {step} checkpoints written.")
    print(f"{lost_count} acknowledged checkpoints lost, {corrupt_count} corrupt ones loaded.")
    return lost_count + corrupt_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["TPUKIT_CACHE_DIR"] = work_directory
        kill_count, rng = parser.parse_args().kills, random.Random(0)
        sys.exit(
            bool(
                run_checkpointer_soak(f"{work_directory}/run", kill_count, rng)
                + run_shared_weights_soak(work_directory, kill_count, rng)
            )
        )
