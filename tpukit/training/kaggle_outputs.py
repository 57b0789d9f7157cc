"""Finds checkpoints in the output of a Kaggle notebook, which may be a zip."""

import re
from pathlib import Path

from tpukit import environment
from tpukit.checkpoint.format.manifest import RUN_NAME_PATTERN, SHARED_DIRECTORY_NAME
from tpukit.checkpoint.runs.default_directory import DEFAULT_DIRECTORY_NAME

KAGGLE_OUTPUT_ARCHIVE = "_output_.zip"  # Kaggle archives an output that has very many files.


def find_previous_outputs(relative_path: Path = Path(DEFAULT_DIRECTORY_NAME)) -> list[Path]:
    """Returns the directories at `relative_path` in the inputs of a Kaggle notebook.

    A later version of a notebook reads the output of an earlier version as an input.
    """
    if environment.detect_platform() != "kaggle":
        return []
    matches_by_pattern = map(environment.KAGGLE_INPUT.glob, environment.KAGGLE_INPUT_PATTERNS)
    input_paths = sorted(path for matches in matches_by_pattern for path in matches)
    directories = [path / relative_path for path in input_paths] + [
        extract_checkpoints(path / KAGGLE_OUTPUT_ARCHIVE, relative_path)
        for path in input_paths
        if (path / KAGGLE_OUTPUT_ARCHIVE).is_file()
    ]
    return list(filter(Path.is_dir, directories))


def extract_checkpoints(archive_path: Path, relative_path: Path = Path()) -> Path:
    """Extracts the runs under `relative_path` in `archive_path` to the cache.

    Returns the extracted `relative_path`, which may not exist if it contains no run.
    """
    from tpukit.dataset.extract import extract_members  # Most processes never need this import.

    prefix = "".join(f"{re.escape(segment)}/" for segment in relative_path.parts)
    pattern = rf"^(?={prefix})(.*/)?({RUN_NAME_PATTERN.pattern}|{SHARED_DIRECTORY_NAME})/"
    return extract_members(archive_path, pattern) / relative_path
