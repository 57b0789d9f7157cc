"""Tests that compiled programs survive a lost VM, and are read only from trusted locations."""

import json
import threading
from pathlib import Path

import pytest

from tpukit import TpukitError, environment
from tpukit.compile_cache import cleanup, durable_cache, local_cache
from tpukit.compile_cache.activation import CompilationCache
from tpukit.compile_cache.durable_cache import Location
from tpukit.storage import open_storage
from tpukit.storage.retry import RetryingStorage

pytestmark = pytest.mark.version_independent

PROGRAMS = {f"jit_step-{index}": bytes([index]) * 1000 for index in range(3)}


def start_vm(name, url="durable"):
    cache = CompilationCache(Path(name).absolute())
    cache.set_durable_location(Location(url, is_explicit=True))
    return cache


def run_job(cache, programs=PROGRAMS):
    """Requests `programs` from `cache` as JAX does, and returns the number of compiles."""
    compile_count = 0
    for key, program in programs.items():
        if (cached_program := cache.get_program(key)) is None:
            compile_count += 1
            cache.put_program(key, program)
        assert cached_program in (None, program)
    with cache.upload_in_background():
        return compile_count


def test_new_vm_downloads_programs_and_uploads_nothing(directory):
    assert run_job(start_vm("first", directory)) == 3
    file_sizes = open_storage(directory).list().file_sizes
    assert run_job(start_vm("second", directory)) == 0
    assert open_storage(directory).list().file_sizes == file_sizes
    assert len(file_sizes) == 2


def test_new_vm_downloads_only_bundles_that_it_uses():
    run_job(start_vm("first"))
    run_job(start_vm("second"), {"other_model": b"code"})
    assert run_job(start_vm("third"), {"other_model": b"code"}) == 0
    assert len(list(Path("third").iterdir())) == 1


def test_uploads_of_one_process_merge_into_one_bundle():
    cache = start_vm("first")
    for key, program in PROGRAMS.items():
        run_job(cache, {key: program})
    assert len(list(Path("durable").iterdir())) == 2
    assert run_job(start_vm("second")) == 0


def swap_index_names(data):
    index = json.loads(data)
    return json.dumps(dict(reversed(index.items()))).encode()


@pytest.mark.parametrize(
    ("pattern", "corrupt", "expected_compile_count"),
    [
        ("*.bin", lambda data: b"\xff" + data[1:], 1),
        ("*.bin", lambda data: data[:1500], 2),
        ("*.bin", None, 3),
        ("*.json", lambda data: data[:-1], 3),
        ("*.json", lambda data: b"[1]", 3),
        ("*.json", lambda data: data.replace(b'{"', b'{"../'), 3),
        ("*.json", swap_index_names, 2),
        ("*.json", None, 3),
    ],
)
def test_corrupt_or_missing_file_costs_one_compile(pattern, corrupt, expected_compile_count):
    run_job(start_vm("first"))
    [path] = Path("durable").glob(pattern)
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes()))
    else:
        path.unlink()
    assert run_job(start_vm("second")) == expected_compile_count
    assert run_job(start_vm("third")) == 0


def test_truncated_local_entry_is_replaced():
    run_job(cache := CompilationCache(Path("local")))
    next(Path("local").iterdir()).write_bytes(b"short")
    assert [run_job(cache), run_job(cache)] == [1, 0]


def test_size_limit_deletes_oldest_files_and_no_foreign_file(monkeypatch):
    monkeypatch.setattr(local_cache, "MAX_CACHE_BYTES", 5000)
    for name in "durable", "local":
        Path(name).mkdir(0o700)
        Path(name, "notes.bin").write_bytes(bytes(9000))
    for index in range(8):
        run_job(start_vm("local"), {str(index): bytes(1000)})
    for name in "durable", "local":
        assert 9000 + 4000 < sum(path.stat().st_size for path in Path(name).iterdir()) <= 14000
    assert run_job(start_vm("new"), {"7": bytes(1000)}) == 0
    assert run_job(start_vm("new"), {"0": bytes(1000)}) == 1


def test_unwritable_location_warns_once(read_stderr):
    Path("durable").touch()
    cache = start_vm("first")
    assert [run_job(cache), run_job(cache)] == [3, 0]
    assert read_stderr().count("Can't store compiled code") == 1


@pytest.mark.parametrize("stalled_suffix", [".json", ".bin"])
def test_stalled_storage_does_not_block_training(monkeypatch, stalled_suffix):
    run_job(start_vm("first"))
    is_released, original_open = threading.Event(), Path.open

    def open_after_release(path, *args, **kwargs):
        if path.suffix == stalled_suffix:
            is_released.wait()
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(durable_cache, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(Path, "open", open_after_release)
    try:
        assert run_job(start_vm("second")) == 3
    finally:
        is_released.set()


def test_directory_that_other_users_can_write_is_rejected():
    Path("shared").mkdir()
    Path("shared").chmod(0o777)
    with pytest.raises(PermissionError, match="Another user"):
        CompilationCache(Path("shared"))


def test_default_location_is_only_own_drive_or_bucket(monkeypatch, working_directory):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("TPUKIT_CHECKPOINT_DIR", "gs://other-user/checkpoints")
    assert durable_cache.find_location() is None
    monkeypatch.setattr(environment, "find_mounted_drive", lambda: working_directory)
    assert durable_cache.find_location().url == f"{working_directory}/tpukit-compile-cache"
    Path("tpukit-compile-cache").symlink_to("shortcut-target")
    assert durable_cache.find_location() is None
    monkeypatch.setenv("TPUKIT_BUCKET", "my-bucket/prefix")
    assert durable_cache.find_location() == Location("gs://my-bucket/prefix/tpukit-compile-cache")
    monkeypatch.setenv("TPUKIT_COMPILE_CACHE", "my cache [1]")
    assert durable_cache.find_location() == Location(f"{working_directory}/my cache [1]", True)
    monkeypatch.setenv("TPUKIT_COMPILE_CACHE", "ftp://host/cache")
    with pytest.raises(TpukitError, match="ftp://"):
        durable_cache.find_location()


def test_public_bucket_is_used_only_if_named(monkeypatch, read_stderr):
    run_job(start_vm("first"))
    monkeypatch.setattr(RetryingStorage, "is_public", lambda self: True)
    file_names = set(Path("durable").iterdir())
    cache = CompilationCache(Path("second"))
    cache.set_durable_location(Location("durable"))
    assert run_job(cache) == 3
    assert set(Path("durable").iterdir()) == file_names
    assert "The bucket is public" in read_stderr()
    assert run_job(start_vm("third")) == 0


@pytest.mark.parametrize("cache_directory", ["/content/drive/MyDrive/cache", "/kaggle/input/cache"])
def test_local_cache_is_never_on_drive_or_kaggle_input(monkeypatch, cache_directory):
    monkeypatch.setenv("TPUKIT_CACHE_DIR", cache_directory)
    assert not local_cache.get_local_directory().is_relative_to(cache_directory)


def test_location_that_becomes_readable_is_listed_again():
    run_job(start_vm("first", "unmounted"))
    Path("durable").touch()
    cache = start_vm("second")
    assert cache.get_program("jit_step-0") is None
    Path("durable").unlink()
    Path("unmounted").rename("durable")
    cache.set_durable_location(Location("durable", is_explicit=True))
    assert run_job(cache) == 0


def test_cleanup_deletes_only_cache_files(monkeypatch):
    monkeypatch.setenv("TPUKIT_COMPILE_CACHE", url := "root/tpukit-compile-cache")
    run_job(start_vm(local_directory := local_cache.get_local_directory(), url))
    Path(url, "notes.json").touch()
    assert [len(list(cleanup.find_caches(name))) for name in ("root", url, "other")] == [1, 1, 0]
    for _, size_bytes, delete_fn in cleanup.find_caches(None):
        assert size_bytes > 3000
        delete_fn()
    assert [*local_directory.iterdir(), *Path(url).iterdir()] == [Path(url, "notes.json")]
