"""Compares prepare_dataset with other tools that upload or copy files.

python -m benchmarks.staging [--repeats 5] [SECTION ...]
"""

import http.client
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import bucket
from benchmarks.common import (
    PeakMemoryMonitor,
    measure_seconds,
    print_report,
    print_table,
    run_in_subprocess,
    run_interleaved,
    run_sections,
)
from tests.support import drive
from tests.support.worker import restrict_to_loopback

# Each workload is `(file_count, size_bytes)`.
WORKLOADS = {
    "2,000 x 20 KB": (2000, 20_000),
    "16 x 32 MB": (16, 32 << 20),
    "1 x 512 MB": (1, 512 << 20),
}
THREAD_COUNT = 32


def make_tpukit_uploader(directory):
    import tpukit.dataset.upload

    return partial(tpukit.prepare_dataset, directory, "bench", force=True)


def make_gcsfs_uploader(directory):
    from gcsfs.core import GCSFileSystem

    filesystem = GCSFileSystem(token="anon", use_listings_cache=False)

    def put_if_absent():
        if len(filesystem.find("bench/data")) < len(os.listdir(directory)):
            filesystem.put(f"{directory}/", "bench/data", recursive=True)

    return put_if_absent


def make_transfer_manager_uploader(directory):
    from google.cloud.storage import transfer_manager as manager

    from tpukit.storage import gcs

    gcs_bucket, names = gcs.create_client().bucket("bench"), os.listdir(directory)
    options = {"worker_type": manager.THREAD, "max_workers": THREAD_COUNT}

    def upload_files():
        if len(names) > 1:
            options.update(skip_if_exists=True, raise_exception=True)
            manager.upload_many_from_filenames(gcs_bucket, names, directory, **options)
        elif not (blob := gcs_bucket.blob(names[0])).exists():
            manager.upload_chunks_concurrently(f"{directory}/{names[0]}", blob, **options)

    return upload_files


def make_gfile_uploader(directory):
    from tensorflow.io import gfile

    def copy_file(name):
        gfile.copy(f"{directory}/{name}", f"gs://bench/data/{name}", overwrite=True)

    def copy_missing_files():
        missing_names = set(os.listdir(directory)) - set(
            map(os.path.basename, gfile.glob("gs://bench/data/*"))
        )
        list(ThreadPoolExecutor(THREAD_COUNT).map(copy_file, missing_names))

    return copy_missing_files


def make_rclone_uploader(directory):
    options = (
        "--gcs-anonymous --gcs-no-check-bucket "
        f"--transfers {THREAD_COUNT} --checkers {THREAD_COUNT}"
    )
    endpoint = f"--gcs-endpoint={os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/"
    command = ["rclone", "copy", directory, ":gcs:bench/data", endpoint, *options.split()]
    return partial(subprocess.run, [*command, "--config", os.devnull], check=True)


def make_gcloud_uploader(directory):
    os.environ.update(
        CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE=f"{os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/",
        CLOUDSDK_AUTH_DISABLE_CREDENTIALS="true",
        CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK="true",
        CLOUDSDK_CONFIG=os.environ["TPUKIT_CACHE_DIR"],
        CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
        CLOUDSDK_CORE_DISABLE_USAGE_REPORTING="true",
        CLOUDSDK_STORAGE_CHECK_HASHES="never",  # The server does not compute MD5.
        CLOUDSDK_STORAGE_PARALLEL_COMPOSITE_UPLOAD_ENABLED="true",
        CLOUDSDK_STORAGE_PARALLEL_COMPOSITE_UPLOAD_COMPATIBILITY_CHECK="false",
    )
    command = ["gcloud", "storage", "rsync", "--recursive", directory, "gs://bench/data"]
    return partial(subprocess.run, command, check=True)


# Each value is `(make_uploader, is_installed)`.
UPLOADERS = {
    "tpukit": (make_tpukit_uploader, True),
    "gcsfs": (make_gcsfs_uploader, True),
    "transfer_manager": (make_transfer_manager_uploader, True),
    "tf.io.gfile.copy": (make_gfile_uploader, find_spec("tensorflow")),
    "rclone": (make_rclone_uploader, shutil.which("rclone")),
    "gcloud": (make_gcloud_uploader, shutil.which("gcloud")),
}


def upload_twice(name, directory):
    """Uploads `directory` twice with the uploader `name`, and prints the metrics as JSON."""
    upload_files = UPLOADERS[name][0](directory)
    with PeakMemoryMonitor() as monitor:
        start_cpu_time, first_upload_seconds = time.process_time(), measure_seconds(upload_files)
    metrics = {
        "first upload, s": first_upload_seconds,
        "its CPU time, s": time.process_time() - start_cpu_time,
    }
    print(
        json.dumps(
            metrics
            | {"peak, MB": monitor.peak_bytes / 1e6, "unchanged, s": measure_seconds(upload_files)}
        )
    )


def measure_upload(name, directory, env):
    """Returns the metrics of `upload_twice` in a subprocess, with an empty bucket and cache."""
    urllib.request.urlopen(env["STORAGE_EMULATOR_HOST"] + "/reset").close()
    with tempfile.TemporaryDirectory() as cache_directory:
        return run_in_subprocess(
            "staging", "--child", name, directory, TPUKIT_CACHE_DIR=cache_directory, **env
        )


def measure_server_seconds(file_count, size_bytes):
    """Returns the seconds that the unthrottled server needs for a workload from a minimal client.

    If `size_bytes` is 4 MiB or more, the files are sent as requests of 4 MiB.
    """
    file_count, size_bytes = (
        (file_count, size_bytes)
        if size_bytes < 4 << 20
        else (file_count * size_bytes >> 22, 4 << 20)
    )
    body = (
        b'--b\r\na: b\r\n\r\n{"name": "a"}\r\n--b\r\na: b\r\n\r\n'
        + bytes(size_bytes)
        + b"\r\n--b--"
    )
    with bucket.run_server(shaped=False) as env:
        connection = http.client.HTTPConnection(
            env["STORAGE_EMULATOR_HOST"].removeprefix("http://")
        )

        def send_requests():
            for _ in range(file_count):
                headers = {"Content-Type": "multipart/related; boundary=b"}
                connection.request("POST", "/upload?uploadType=multipart", body, headers)
                connection.getresponse().read()

        return measure_seconds(send_requests)


def write_random_files(directory, file_count, size_bytes):
    directory.mkdir(parents=True)
    for index in range(file_count):
        (directory / f"{index:05d}.bin").write_bytes(os.urandom(size_bytes))
    return directory


def benchmark_many_files(work_directory, repeats):
    """Uploads each file count once, unthrottled, because only the growth in cost matters."""
    for file_count in 20_000, 200_000:
        directory = write_random_files(work_directory / "many", file_count, 100)
        with bucket.run_server(shaped=False) as env:
            print(f"\n{file_count:,} files:", measure_upload("tpukit", directory, env))
        shutil.rmtree(directory)


def measure_drive_copy(work_directory, copy_fn, name):
    """Returns the seconds that `copy_fn` takes to copy `name` from a new fake Drive mount."""
    with (
        tempfile.TemporaryDirectory() as destination,
        drive.mount_fake_drive(work_directory / "cloud", work_directory / "drive", 0.02),
    ):
        os.environ["TPUKIT_CACHE_DIR"] = destination
        return measure_seconds(
            lambda: copy_fn(work_directory / "drive/MyDrive" / name, f"{destination}/copy")
        )


def benchmark_drive_copy(work_directory, repeats):
    """Times a copy from Drive with the files in one directory, and in ten.

    The layout matters, because Linux serializes the lookups within one directory on this mount.
    """
    import tpukit

    copy_functions = {
        "tpukit": lambda source, _: tpukit.prepare_dataset(source),
        "copytree": shutil.copytree,
    }
    for directory_count in 1, 10:
        for index in range(directory_count):
            write_random_files(
                work_directory / f"cloud/MyDrive/{directory_count}/{index}",
                150 // directory_count,
                20_000,
            )
        candidates = {
            name: partial(measure_drive_copy, work_directory, copy_fn, str(directory_count))
            for name, copy_fn in copy_functions.items()
        }
        print_table(
            f"From Drive, 150 x 20 KB in {directory_count} directories, s",
            run_interleaved(candidates, repeats),
        )


def benchmark_archive_extraction(work_directory, repeats):
    """Times the extraction of a zip on Drive with 20,000 images of 10 KB in 10 classes.

    Copying the unarchived files takes minutes, so that case runs once.
    """
    import tpukit

    for index in range(10):
        write_random_files(work_directory / f"cloud/MyDrive/images/{index}", 2000, 10_000)
    shutil.make_archive(
        work_directory / "cloud/MyDrive/images", "zip", work_directory / "cloud/MyDrive/images"
    )

    def copy_and_unzip(source, destination):
        os.mkdir(destination)
        subprocess.run(["cp", source, destination], check=True)
        subprocess.run(["unzip", "-q", source.name], cwd=destination, check=True)

    copy_functions = {
        "tpukit": lambda source, _: tpukit.prepare_dataset(source, extract=True),
        "cp, then unzip": copy_and_unzip,
    }
    candidates = {
        name: partial(measure_drive_copy, work_directory, copy_fn, "images.zip")
        for name, copy_fn in copy_functions.items()
    }
    unarchived_seconds = measure_drive_copy(
        work_directory, lambda source, _: tpukit.prepare_dataset(source), "images"
    )
    print_table(
        "20,000 images from Drive, s",
        run_interleaved(candidates, repeats) | {"loose": [unarchived_seconds]},
    )


def benchmark_uploads(work_directory, repeats):
    names = [name for name, (_, is_installed) in UPLOADERS.items() if is_installed]
    with bucket.run_server() as env:
        for title, workload in WORKLOADS.items():
            directory = write_random_files(work_directory / "data", *workload)
            results = run_interleaved(
                {name: partial(measure_upload, name, directory, env) for name in names}, repeats
            )
            print_report(title, results)
            print(f"  the server alone takes {measure_server_seconds(*workload):.2f} s")
            shutil.rmtree(directory)


if __name__ == "__main__":
    # The child must keep its proxy variables, which point to the benchmark server.
    if sys.argv[1:2] == ["--child"]:
        upload_twice(*sys.argv[2:])
    else:
        restrict_to_loopback()
        with tempfile.TemporaryDirectory() as work_directory:
            sections = {"uploads": benchmark_uploads, "many_files": benchmark_many_files} | (
                {"from_drive": benchmark_drive_copy, "archive": benchmark_archive_extraction}
                if drive.can_mount_fuse()
                else {}
            )
            run_sections(__doc__, sections, Path(work_directory))
