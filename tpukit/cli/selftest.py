"""`tpukit selftest` tests staging, saving and resuming on the current hardware."""

import os
import sys
import tempfile
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tpukit
from tpukit.checkpoint import device_arrays
from tpukit.cli import clean
from tpukit.cli.common import BUCKET_HELP, CheckResult, CommandResult, build_report
from tpukit.cli.doctor import check_environment
from tpukit.console import format_size
from tpukit.storage.paths import normalize_bucket_url

BUG_REPORT_HINT = "Please paste this entire report into a bug report."
TRANSFER_ARRAY_COUNT, TRANSFER_ARRAY_BYTES = 16, 16 << 20


class _SimulatedCrashError(Exception):
    """Raised by a callback to simulate a crash during training."""


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `tpukit selftest` to `parser`."""
    parser.add_argument("--bucket", help=BUCKET_HELP)
    parser.add_argument("--tpu", help="a TPU's name or address (default: the platform's)")


def run_command(options: Namespace) -> CommandResult:
    """Returns a report of the environment and the checks, to paste into a bug report."""
    environment_checks = [check._replace(fix="") for check in check_environment()]
    return build_report([*environment_checks, *_run_checks(options.tpu, options.bucket)])


def _run_checks(tpu: str | None, bucket: str | None) -> Iterator[CheckResult]:
    """Yields the result of each check on `tpu` and `bucket`, up to the first failure.

    Afterward, deletes every file that the checks wrote, locally and in `bucket`.
    """
    bucket = bucket or os.environ.get("TPUKIT_BUCKET")
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Otherwise the test's compiled programs would stay in the user's Drive or bucket.
        os.environ["TPUKIT_COMPILE_CACHE"] = f"{temporary_directory}/compiled"
        checkpoint_directory = (
            f"{normalize_bucket_url(bucket)}/{Path(temporary_directory).name}"
            if bucket
            else f"{temporary_directory}/runs"
        )
        self_test = _SelfTest(tpu, Path(temporary_directory), checkpoint_directory)
        for check in (
            self_test.connect,
            self_test.stage,
            self_test.train,
            self_test.resume,
            self_test.transfer,
            self_test.export,
        ):
            start_time = time.monotonic()
            try:
                yield CheckResult(
                    check.__name__, f"{check()} ({time.monotonic() - start_time:.1f} s)"
                )
            except Exception:
                yield CheckResult(check.__name__, traceback.format_exc(limit=-3), BUG_REPORT_HINT)
                break
        clean.delete_candidates(
            clean.find_deletion_candidates(checkpoint_directory, unfinished=True)
        )


def _measure_transfer_rate(arrays: list[Any], use_pinned_memory: bool) -> str:
    """Returns the rate at which one route copies `arrays` to the host, after a warm-up."""
    try:
        device_arrays.copy_to_host(arrays, use_pinned_memory)
    except (RuntimeError, ValueError):
        return "unavailable"
    start_time = time.perf_counter()
    size_bytes = sum(copy.nbytes for copy in device_arrays.copy_to_host(arrays, use_pinned_memory))
    return f"{format_size(size_bytes / (time.perf_counter() - start_time))}/s"


class _SelfTest:
    """Defines one check per public method, which returns a summary or raises an error.

    The method names are the keys of the `--json` output.
    """

    def __init__(
        self, tpu: str | None, temporary_directory: Path, checkpoint_directory: str
    ) -> None:
        self.tpu = tpu
        self.temporary_directory = temporary_directory
        self.checkpoint_directory = checkpoint_directory
        self.features = np.random.default_rng(0).normal(size=(512, 16)).astype("float32")

    def connect(self) -> str:
        """Connects to the accelerator."""
        self.strategy = tpukit.connect(self.tpu)
        return type(self.strategy).__name__

    def stage(self) -> str:
        """Uploads a small dataset, if a bucket is configured."""
        if not self.checkpoint_directory.startswith("gs://"):
            return "skipped: pass a gs:// --bucket to check it"
        np.save(self.temporary_directory / "x.npy", self.features)
        tpukit.prepare_dataset(
            self.temporary_directory / "x.npy", self.checkpoint_directory, force=True
        )
        return "uploaded and verified"

    def train(self) -> str:
        """Checks that training is deterministic, and records the expected weights."""
        self.expected_weights = self._build_and_fit_model([]).get_weights()
        if not all(
            map(np.array_equal, self.expected_weights, self._build_and_fit_model([]).get_weights())
        ):
            raise AssertionError(
                "two uninterrupted runs differ on this machine, so resuming can't be exact"
            )
        return "two uninterrupted runs are identical"

    def resume(self) -> str:
        """Checks that a run that crashes and resumes ends with the expected weights."""
        import keras

        def crash_in_third_epoch(epoch: int, logs: Any) -> None:
            if epoch == 2:
                raise _SimulatedCrashError

        crash_callback = keras.callbacks.LambdaCallback(on_epoch_end=crash_in_third_epoch)
        try:
            self._build_and_fit_model(
                [tpukit.SafeCheckpoint(self.checkpoint_directory, save_freq=5), crash_callback]
            )
        except _SimulatedCrashError:
            step = tpukit.list_checkpoints(self.checkpoint_directory)[-1].step
        self.model = self._build_and_fit_model([tpukit.SafeCheckpoint(self.checkpoint_directory)])
        if not all(map(np.array_equal, self.expected_weights, self.model.get_weights())):
            raise AssertionError(f"the weights differ after resuming from step {step}")
        return f"bit-equal from step {step}, partway through an epoch"

    def transfer(self) -> str:
        """Times both routes from a JAX device to the host, and names the route that saves use."""
        if not hasattr(self.strategy, "device_mesh"):
            return "skipped: only JAX has two routes"
        values = np.ones(TRANSFER_ARRAY_BYTES, "uint8")
        arrays = [sys.modules["jax"].device_put(values) for _ in range(TRANSFER_ARRAY_COUNT)]
        route_names = {True: "pinned memory", False: "asynchronous copy"}
        rates = [
            f"{name} {_measure_transfer_rate(arrays, is_pinned)}"
            for is_pinned, name in route_names.items()
        ]
        chosen_name = route_names[device_arrays.should_use_pinned_memory(arrays[0])]
        return f"{', '.join(rates)}; saves use {chosen_name}"

    def export(self) -> str:
        """Exports the resumed model, which verifies that it loads on a CPU."""
        tpukit.export(self.model, self.temporary_directory / "model.keras")
        return "loads on a CPU"

    def _build_and_fit_model(self, callbacks: list[Any]) -> Any:
        """Returns a small seeded model after training it with `callbacks`."""
        import keras

        keras.utils.set_random_seed(0)
        with self.strategy.scope():
            hidden_layers = keras.layers.Dense(32, "relu"), keras.layers.Dropout(0.2)
            model = keras.Sequential([keras.Input((16,)), *hidden_layers, keras.layers.Dense(1)])
            model.compile("adam", "mse")
        model.fit(
            self.features,
            self.features[:, :1],
            batch_size=64,
            epochs=4,
            verbose=0,
            callbacks=callbacks,
        )
        return model
