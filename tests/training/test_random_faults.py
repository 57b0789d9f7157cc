"""Runs one `fit` on the fake Drive mount through a seeded sequence of faults.

TPUKIT_SOAK_SEEDS=20 runs more sequences, as `make soak` does.
"""

import hashlib
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import tpukit
from tests.support import drive, process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    CrashAtBatch,
    compile_model,
    requires_jax_backend,
    run_training,
)

pytestmark = [pytest.mark.soak, pytest.mark.keras, pytest.mark.backend_independent]

EPOCH_COUNT, STEPS_PER_EPOCH = 12, 6
SIGNAL_NAMES = "SIGKILL", "SIGTERM", "SIGINT", "SIGHUP"
STORAGE_FAULTS = "stall", "full", "quota", "none"
POST_CRASH_EVENTS = "new VM", "lost upload", "foreign files", "foreign files"
FOREIGN_FILE_TEMPLATES = (
    "{n:06}.json",
    "{n:06}-0badf00d-0.safetensors",
    "{n:06}.json.0badf00d.partial",
)


def train_and_hash(*extra_callbacks):
    result = run_training(
        lambda: (compile_model(), ARRAY_FIT_KWARGS | {"epochs": EPOCH_COUNT}), *extra_callbacks
    )
    return hashlib.sha256(repr(result).encode()).hexdigest()


def get_stored_bytes():
    return sum(path.stat().st_size for path in Path("cloud").rglob("*") if path.is_file())


def run_session(server_pid, storage_fault, signal_name, signal_step):
    def inject_fault():
        if storage_fault == "stall":
            # Let calls in progress finish: one that the FUSE server has accepted would block
            # even a killed process.
            time.sleep(0.5)
            drive.suspend_server(int(server_pid))
        elif storage_fault != "none":
            Path(f"cloud/.{'capacity' if storage_fault == 'full' else storage_fault}").write_text(
                str(get_stored_bytes())
            )

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, it would be ignored.
    callbacks = [
        CrashAtBatch(divmod(int(signal_step) - 4, STEPS_PER_EPOCH), inject_fault),
        CrashAtBatch(
            divmod(int(signal_step), STEPS_PER_EPOCH),
            lambda: signal.raise_signal(getattr(signal, signal_name)),
        ),
    ]
    print(train_and_hash(tpukit.SafeCheckpoint(save_freq=2), *callbacks))


def simulate_lost_upload(run_directory, rng):
    """Truncates or deletes one file of the newest checkpoint in `run_directory`."""
    if len(checkpoints := tpukit.list_checkpoints(run_directory)) > 1:
        path = run_directory / rng.choice(
            [checkpoints[-1].manifest_name, *(file.name for file in checkpoints[-1].files)]
        )
        os.truncate(path, rng.randrange(path.stat().st_size)) if rng.randrange(2) else path.unlink()


@requires_jax_backend
@pytest.mark.skipif(
    not drive.can_mount_fuse(), reason="this machine can't mount FUSE (install fuse3)"
)
@pytest.mark.parametrize("seed", range(int(os.environ.get("TPUKIT_SOAK_SEEDS", 1))))
def test_random_faults_preserve_result_storage_bound_and_foreign_files(working_directory, seed):
    rng, foreign_files, sizes_bytes = random.Random(seed), {}, []
    env = {"TPUKIT_CHECKPOINT_DIR": str(working_directory / "mount/MyDrive/runs")}
    sessions = zip(
        *(rng.sample(choices, 4) for choices in (STORAGE_FAULTS, SIGNAL_NAMES, POST_CRASH_EVENTS)),
        strict=True,
    )
    with drive.mount_fake_drive(working_directory / "cloud", working_directory / "mount") as server:
        for session_number, (storage_fault, signal_name, post_crash_event) in enumerate(
            sessions, 1
        ):
            signal_step = 14 * session_number + rng.randrange(6)
            print(storage_fault, signal_name, signal_step, post_crash_event, file=sys.stderr)
            process.call_in_subprocess(
                run_session,
                server.pid,
                storage_fault,
                signal_name,
                signal_step,
                env=env,
                expected_exit_code=-signal.Signals[signal_name],
            )
            server.send_signal(signal.SIGCONT)
            for control_file in ("capacity", "quota"):
                (working_directory / f"cloud/.{control_file}").unlink(missing_ok=True)
            [run_directory] = (working_directory / "cloud/MyDrive/runs").iterdir()
            if post_crash_event == "foreign files":
                for template in FOREIGN_FILE_TEMPLATES:
                    if not (
                        path := run_directory / template.format(n=rng.randrange(1, 40))
                    ).exists():
                        path.write_bytes(foreign_files.setdefault(path, rng.randbytes(20)))
            else:
                shutil.rmtree(working_directory / ".cache")
                if post_crash_event == "lost upload":
                    simulate_lost_upload(run_directory, rng)
            sizes_bytes.append(get_stored_bytes())
            # The kernel caches the file metadata of a FUSE mount for 1 second.
            time.sleep(1)
        stdout, stderr = process.call_in_subprocess(
            run_session, server.pid, "none", "SIGKILL", 999, env=env
        )
    assert (stdout.strip(), "Resuming at step" in stderr) == (train_and_hash(), True)
    assert {path: path.read_bytes() for path in foreign_files} == foreign_files
    latest_checkpoint = tpukit.list_checkpoints(run_directory)[-1]
    checkpoint_bytes = (run_directory / latest_checkpoint.manifest_name).stat().st_size + sum(
        file.size for file in latest_checkpoint.files
    )
    assert max(*sizes_bytes, get_stored_bytes()) < 7 * checkpoint_bytes
    assert len(tpukit.list_checkpoints(run_directory)) == 2
