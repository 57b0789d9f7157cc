"""Measures how much more memory this process can allocate without being OOM-killed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

HEADROOM_BYTES = 256 << 20

# For each cgroup version: the mount subdirectory, the limit file, the usage file, and the
# memory.stat key of the reclaimable page cache.
_CGROUP_V1_LAYOUT = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)
_CGROUP_V2_LAYOUT = "", "memory.max", "memory.current", "inactive_file"


def can_allocate(size_bytes: int) -> bool:
    """Returns whether allocating `size_bytes` leaves at least `HEADROOM_BYTES` available."""
    return size_bytes + HEADROOM_BYTES <= min(
        [psutil.virtual_memory().available, *iter_cgroup_free_bytes()]
    )


def iter_cgroup_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """Yields the free bytes under each memory limit of this process's cgroup and its ancestors.

    `root` is the directory that contains `proc` and `sys`.
    """
    membership_file = root / "proc/self/cgroup"
    for line in membership_file.read_text().splitlines() if membership_file.exists() else []:
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount_name, limit_file, usage_file, cache_key = (
            _CGROUP_V1_LAYOUT if controllers else _CGROUP_V2_LAYOUT
        )
        for level in (Path(cgroup_path), *Path(cgroup_path).parents):
            directory = root / "sys/fs/cgroup" / mount_name / str(level).lstrip("/")
            # A container exposes only some levels, and a limit of "max" means unlimited.
            with contextlib.suppress(OSError, ValueError):
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                used_bytes = int((directory / usage_file).read_text()) - int(
                    stats.get(cache_key, 0)
                )
                yield int((directory / limit_file).read_text()) - used_bytes
