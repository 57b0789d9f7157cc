"""Runs the notebooks through the fork server, and caches each result for the test session."""

import dataclasses
import json
import shutil
import signal

from tests.support.process import INEXACT_RESUME_MESSAGE


@dataclasses.dataclass(frozen=True)
class RunResult:
    """Holds the results of one process. Each of `steps` is `[fit index, epoch, batch]`."""

    exit_code: int
    stderr: str
    weight_digests: list = dataclasses.field(default_factory=list)
    rng_digests: dict = dataclasses.field(default_factory=dict)
    fit_outputs: list = dataclasses.field(default_factory=list)
    steps: list = dataclasses.field(default_factory=list)

    def has_resumed(self, notebook):
        """Returns whether the `fit` call that crashed in `notebook` skipped its first step."""
        return [notebook.crash_step[0], 0, 0] not in self.steps


class NotebookRunner:
    """Sends requests to the process `server`, and stores their files in `output_directory`."""

    def __init__(self, server, output_directory):
        self._server, self._output_directory = server, output_directory
        # All runs use one path, as the reruns of a notebook do.
        self._working_directory = output_directory / "working"
        self._results = {}

    def run_plain(self, notebook, edit=None, repetition=0):
        """Runs `notebook` with `edit`, and with a no-op callback in place of `SafeCheckpoint`."""
        key = f"{notebook.name}-plain-{edit and edit.name}-{repetition}"
        return self._run_once(key, notebook.read_source(edit), is_plain=True)

    def run_uninterrupted(self, notebook):
        """Runs `notebook` with `SafeCheckpoint` and no crash."""
        return self._run_once(f"{notebook.name}-uninterrupted", notebook.read_source())

    def rerun_after_crash(self, notebook, edit=None, is_seeded=True, is_new_vm=False):
        """Kills the unedited `notebook`, and runs it with `edit` on a copy of the crash's files.

        A new VM has only the checkpoints.
        """
        crash_key = f"{notebook.name}-crash-{is_seeded}"
        self._run_once(crash_key, notebook.read_source(None, is_seeded), notebook.crash_step)
        key = f"{notebook.name}-rerun-{edit and edit.name}-{is_seeded}-{is_new_vm}"
        previous_key = f"{crash_key}/tpukit-checkpoints" if is_new_vm else crash_key
        return self._run_once(key, notebook.read_source(edit, is_seeded), previous_key=previous_key)

    def _run_once(self, key, source_code, crash_step=None, is_plain=False, previous_key=None):
        if key not in self._results:
            self._results[key] = self._run_process(
                key, previous_key, source_code=source_code, crash_step=crash_step, is_plain=is_plain
            )
        result = self._results[key]
        assert result.exit_code == (-signal.SIGKILL if crash_step else 0), result.stderr[-4000:]
        assert INEXACT_RESUME_MESSAGE not in result.stderr, result.stderr
        return result

    def _run_process(self, key, previous_key, **request):
        if previous_key:
            destination = self._working_directory / previous_key.partition("/")[2]
            shutil.copytree(self._output_directory / previous_key, destination)
        else:
            self._working_directory.mkdir()
        stderr_path = self._output_directory / f"{key}.stderr"
        result_path = self._output_directory / f"{key}.json"
        request |= {
            "working_directory": str(self._working_directory),
            "stderr_path": str(stderr_path),
            "result_path": str(result_path),
            "env": {"TPUKIT_CACHE_DIR": str(self._working_directory / ".cache")},
        }
        print(json.dumps(request), file=self._server.stdin, flush=True)
        reply = self._server.stdout.readline()
        assert reply, f"The fork server exited with code {self._server.wait()}."
        self._working_directory.rename(self._output_directory / key)
        fields = json.loads(result_path.read_text()) if result_path.exists() else {}
        return RunResult(int(reply), stderr_path.read_text(), **fields)
