"""Shared benchmark helpers for subprocesses, timing, peak memory and result tables."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def build_command(module_name, *args):
    return [sys.executable, "-W", "ignore", "-m", f"benchmarks.{module_name}", *map(str, args)]


def run_in_subprocess(module_name, *args, **env):
    """Runs the benchmark `module_name` in a subprocess, and parses its last output line as JSON."""
    result = subprocess.run(
        build_command(module_name, *args),
        env=os.environ | env,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    return json.loads(result.stdout.splitlines()[-1])


def measure_seconds(operation):
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def list_files(path):
    return [entry for entry in [Path(path), *Path(path).rglob("*")] if entry.is_file()]


def get_size_bytes(path):
    return sum(file_path.stat().st_size for file_path in list_files(path))


def fsync_files(path):
    with contextlib.suppress(FileNotFoundError):  # A background writer may be moving files.
        for file_path in list_files(path):
            with open(file_path, "rb") as file:
                os.fsync(file.fileno())


class PeakMemoryMonitor:
    """A context manager that records the largest increase in resident memory in `peak_bytes`."""

    def __enter__(self):
        self._process, self._stop_event, self.peak_bytes = psutil.Process(), threading.Event(), 0
        self._baseline_bytes = self._process.memory_info().rss
        self._thread = threading.Thread(target=self._sample_memory)
        self._thread.start()
        return self

    def _sample_memory(self):
        while not self._stop_event.wait(0.005):
            self.peak_bytes = max(
                self.peak_bytes, self._process.memory_info().rss - self._baseline_bytes
            )

    def __exit__(self, *exc_info):
        self._stop_event.set()
        self._thread.join()


def run_interleaved(candidates, repeats):
    """Calls each function in `candidates` `repeats` times, and returns the results by name.

    The functions run in round-robin order, and each round starts with a different function.
    """
    names = list(candidates)
    results = {name: [] for name in names}
    for round_index in range(repeats):
        for name in names[round_index % len(names) :] + names[: round_index % len(names)]:
            results[name].append(candidates[name]())
    return results


def format_median_and_range(values, unit=1):
    minimum, median, maximum = (
        statistic(values) / unit for statistic in (min, statistics.median, max)
    )
    return f"{median:.4g} ({minimum:.4g} to {maximum:.4g})"


def print_table(title, results, unit=1):
    print(f"\n{title}: median (range)")
    for name, values in results.items():
        print(f"  {name:28} {format_median_and_range(values, unit)}", flush=True)


def print_report(title, results):
    """Prints one table per metric. `results` maps each name to one dict of metrics per run."""
    for metric in dict.fromkeys(metric for runs in results.values() for metric in runs[0]):
        values = {
            name: [run[metric] for run in runs]
            for name, runs in results.items()
            if metric in runs[0]
        }
        print_table(f"{title}: {metric}", values)


def run_sections(description, sections, *args):
    """Runs the sections named on the command line, or all by default.

    `sections` maps each command-line name to a function, which takes `args` and the repeat count.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TPUKIT_CACHE_DIR"]:
        for name in options.sections:
            sections[name](*args, options.repeats)


class SimulatedKill(BaseException):
    """Ends a fit as a kill does. After an ordinary exception, tpukit would save."""
