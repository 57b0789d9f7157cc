"""Times `import tpukit`, and the checkpoint store alone on local disk and a throttled bucket.

python -m benchmarks.store [--repeats 5] [SECTION ...]
"""

import os
import subprocess
import sys
import tempfile
import uuid
from functools import partial

import numpy as np

import tpukit
from benchmarks import bucket
from benchmarks.common import (
    ROOT,
    PeakMemoryMonitor,
    measure_seconds,
    print_report,
    print_table,
    run_interleaved,
    run_sections,
)
from tests.support.worker import restrict_to_loopback


class FakeVariable:
    def __init__(self, size_bytes):
        self.array = np.ones(size_bytes // 4, "float32")
        self.dtype, self.shape = self.array.dtype, self.array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array

    def assign(self, value):
        self.array[:] = value


def measure_round_trip(tree, directory):
    """Saves `tree` to `directory` and restores it, and returns the times and the peak memory."""
    with PeakMemoryMonitor() as monitor, tpukit.Checkpointer(directory) as checkpointer:
        save_seconds = measure_seconds(lambda: (checkpointer.save(1, tree), checkpointer.wait()))
    restore_seconds = measure_seconds(lambda: tpukit.Checkpointer(directory).restore(into=tree))
    return {
        "save, s": save_seconds,
        "restore, s": restore_seconds,
        "peak, MB": monitor.peak_bytes / 1e6,
    }


def benchmark_bucket(repeats):
    from tpukit.storage.gcs import GCSStorage

    tree, default_stream_count = (
        [FakeVariable(4 << 20) for _ in range(96)],
        GCSStorage.max_concurrent_transfers,
    )

    def run_trial(stream_count):
        GCSStorage.max_concurrent_transfers = stream_count
        with bucket.run_server() as env:
            os.environ.update(env)
            return measure_round_trip(tree, f"gs://bench/{uuid.uuid4().hex}")

    candidates = {
        "tpukit": partial(run_trial, default_stream_count),
        "one stream": partial(run_trial, 1),
    }
    print_report("403 MB on gs://", run_interleaved(candidates, repeats))


def benchmark_state_sizes(repeats):
    def run_trial(variable_count, size_bytes):
        with tempfile.TemporaryDirectory() as directory:
            return measure_round_trip(
                [FakeVariable(size_bytes) for _ in range(variable_count)], directory
            )

    workloads = {"403 MB": (24, 16 << 20), "4 GB": (240, 16 << 20)}
    workloads |= {"500 small": (500, 4096), "5,000 small": (5000, 4096)}
    candidates = {name: partial(run_trial, *workload) for name, workload in workloads.items()}
    print_report("Local disk", run_interleaved(candidates, repeats))


def benchmark_import_time(repeats):
    code = "import time; t = time.perf_counter(); import tpukit; print(time.perf_counter() - t)"
    import_seconds = [
        float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
        for _ in range(repeats)
    ]
    print_table("import tpukit, ms", {"tpukit": import_seconds}, 1e-3)


if __name__ == "__main__":
    restrict_to_loopback()
    run_sections(
        __doc__,
        {
            "importing": benchmark_import_time,
            "as_it_grows": benchmark_state_sizes,
            "on_a_bucket": benchmark_bucket,
        },
    )
