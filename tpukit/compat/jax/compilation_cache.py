"""Replaces the file cache behind JAX's persistent compilation cache.

JAX's own file cache has no atomic writes and no checksums, and never replaces a corrupt entry.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
from jax._src import compilation_cache

_get_jax_file_cache = getattr(compilation_cache, "get_file_cache", None)
_installed_caches: dict[str | None, Any] = {}  # by directory


def is_configured_by_user() -> bool:
    """Returns whether the user has disabled JAX's cache, or has chosen its directory."""
    directory = jax.config.jax_compilation_cache_dir
    is_foreign_directory = directory is not None and directory not in _installed_caches
    return is_foreign_directory or not jax.config.jax_enable_compilation_cache


def install_cache(
    directory: str, get_fn: Callable[[str], bytes | None], put_fn: Callable[[str, bytes], None]
) -> None:
    """Makes JAX call `get_fn` and `put_fn` for as long as its cache directory is `directory`."""
    if jax.config.jax_compilation_cache_dir == directory or not _get_jax_file_cache:
        return
    _installed_caches[directory] = SimpleNamespace(get=get_fn, put=put_fn, _path=directory)
    compilation_cache.get_file_cache = _get_file_cache
    jax.config.update("jax_compilation_cache_dir", directory)
    # Building a model compiles hundreds of programs that each take less than JAX's default of 1 s.
    if jax.config.jax_persistent_cache_min_compile_time_secs == 1:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # XLA's own caches put the directory's path into the cache key on JAX 0.7.2.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.reset_cache()


def uninstall_cache() -> None:
    """Stops JAX from using the cache of an earlier `install_cache` call."""
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()


def _get_file_cache(path: str) -> Any:
    """Returns the cache for `path` and that path, or None. JAX calls this at its first compile."""
    if path not in _installed_caches:
        return _get_jax_file_cache and _get_jax_file_cache(path)
    # GPU hosts autotune together, so a hit on only some hosts would block the others.
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        return None
    return _installed_caches[path], path
