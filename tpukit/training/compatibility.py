"""Decides whether tpukit's loop may replace the loop of a Keras version that is not tested."""

import functools
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tpukit import environment
from tpukit.compat.keras.fit import FitAdapter
from tpukit.compat.keras.fit_interception import SUPPORTED_VERSIONS_HINT
from tpukit.console import log_info, log_warning
from tpukit.errors import UsageError
from tpukit.hashing import hash_value

TESTED_VERSION_PATTERNS = {"keras": r"3\.1[3-6]\.\d+", "tf_keras": r"2\.2[0-2]\.\d+"}
PROBE_TIMEOUT_SECONDS = 300
PROBE_RESULT_VARIABLE = "TPUKIT_PROBE_RESULT"  # the output path, set only in the probe's process


def verify_fit(fit: FitAdapter) -> None:
    """Raises `UsageError` if the Keras of `fit` is untested, and the probe finds a difference."""
    keras, version = fit.keras, fit.keras.__version__
    is_tested = re.fullmatch(TESTED_VERSION_PATTERNS[keras.__name__], version)
    if is_tested or PROBE_RESULT_VARIABLE in os.environ:
        return
    if differences := _find_differences(keras, version):
        raise UsageError(
            f"{keras.__name__} {version} trains differently from tpukit's loop: "
            f"{'; '.join(differences)}.\nNothing was trained. {SUPPORTED_VERSIONS_HINT}"
        )


@functools.cache
def _find_differences(keras: ModuleType, version: str) -> list[str]:
    """Returns the probe's result for `version` of `keras`, from the cache on disk if possible."""
    description = f"tpukit is not tested with {keras.__name__} {version}"
    result_path = _get_result_path(keras, version)
    try:
        differences = json.loads(result_path.read_text())
    except (OSError, ValueError):
        log_info(f"{description}. Comparing its training loop with tpukit's on a tiny model.")
        try:
            differences = _run_probe(keras)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            last_lines = (getattr(error, "stderr", None) or b"").decode(errors="replace")
            log_warning(
                f"{description}, and the comparison could not run: "
                f"{last_lines.strip().rpartition('\n')[2] or error}\n"
                f"Training continues unchecked. {SUPPORTED_VERSIONS_HINT}"
            )
            return []
        with suppress(OSError):
            result_path.parent.mkdir(parents=True, exist_ok=True)
            result_path.write_text(json.dumps(differences))
    if not differences:
        log_info(f"{description}, but the two loops agree in their weights and callback calls.")
    return differences


def _get_result_path(keras: ModuleType, version: str) -> Path:
    """Returns the path of the cached result for `version` of `keras`, its backend and tpukit."""
    source = ""
    with suppress(OSError):  # Two builds from source can have the same version.
        source = Path(inspect.getfile(inspect.unwrap(keras.Model.fit))).read_text()
    tpukit_version = sys.modules["tpukit"].__version__
    key = hash_value([keras.__name__, version, keras.backend.backend(), source, tpukit_version])
    return environment.get_cache_directory() / "probes" / f"{key[1:]}.json"


def _run_probe(keras: ModuleType) -> list[str]:
    """Runs `compatibility_probe` for `keras` in a CPU process, and returns the differences."""
    with tempfile.TemporaryDirectory(prefix="tpukit-probe-") as directory:
        result_path = Path(directory, "result.json")
        # The probe must not read or write the user's checkpoints or caches.
        env = {
            name: value
            for name, value in environment.get_cpu_only_environ().items()
            if not name.startswith(("TPUKIT_", "KAGGLE_", "COLAB_"))
        }
        env |= {
            PROBE_RESULT_VARIABLE: str(result_path),
            "TPUKIT_CACHE_DIR": f"{directory}/cache",
            "TPUKIT_COMPILE_CACHE": "off",
            "KERAS_BACKEND": keras.backend.backend(),
            "TF_USE_LEGACY_KERAS": str(int(keras.__name__ == "tf_keras")),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        subprocess.run(
            [sys.executable, "-m", "tpukit.training.compatibility_probe"],
            cwd=directory,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_SECONDS,
            check=True,
        )
        return json.loads(result_path.read_text())
