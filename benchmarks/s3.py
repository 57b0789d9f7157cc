"""Times saving to S3 and restoring over a rate-limited link, beside boto3's own transfers.

    python -m benchmarks.s3 [--repeats 5] [400MB] [4GB] [400MB_slow_link]

The server is SeaweedFS, which `make seaweedfs` installs. Each trial runs in a new process.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
import threading
import time
import uuid
from functools import partial
from urllib.parse import urlsplit

import numpy as np

import tpukit
from benchmarks import bucket
from benchmarks.common import (
    PeakMemoryMonitor,
    measure_seconds,
    print_report,
    run_in_subprocess,
    run_interleaved,
    run_sections,
)
from tests.support.worker import restrict_to_loopback

ONE_WAY_SECONDS = 0.015
ARRAY_BYTES, PACKET_BYTES = 16 << 20, 256 << 10


class Link:
    """One direction of a link, whose rate all connections share."""

    def __init__(self, bytes_per_second):
        self._bytes_per_second = bytes_per_second
        self._idle_time = 0.0

    async def forward(self, reader, writer):
        """Copies `reader` to `writer`, and delays each packet until it would have arrived."""
        packets = asyncio.Queue(4)

        async def deliver_packets():
            while packet := await packets.get():
                await asyncio.sleep(packet[0] - time.monotonic())
                writer.write(packet[1])
                await writer.drain()

        with contextlib.closing(writer), contextlib.suppress(OSError):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(deliver_packets())
                while data := await reader.read(PACKET_BYTES):
                    start_time = max(self._idle_time, time.monotonic())
                    self._idle_time = start_time + len(data) / self._bytes_per_second
                    await packets.put((self._idle_time + ONE_WAY_SECONDS, data))
                await packets.put(None)


def start_relay(upstream_port, bytes_per_second):
    """Starts a rate-limited relay to `upstream_port` in a daemon thread, and returns its URL."""
    uplink, downlink = Link(bytes_per_second), Link(bytes_per_second)
    loop = asyncio.new_event_loop()

    async def relay_connection(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", upstream_port)
        await asyncio.gather(
            uplink.forward(client_reader, server_writer),
            downlink.forward(server_reader, client_writer),
        )

    server = loop.run_until_complete(asyncio.start_server(relay_connection, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def measure_transfers(save_fn, restore_fn):
    results = {}
    for name, operation in {"save": save_fn, "restore": restore_fn}.items():
        with PeakMemoryMonitor() as monitor:
            results[f"{name}, s"] = measure_seconds(operation)
        results[f"{name} peak, MB"] = monitor.peak_bytes / 1e6
    return results


def measure_tpukit(url, arrays):
    def save_arrays():
        with checkpointer:
            blocked["training blocked, s"] = measure_seconds(lambda: checkpointer.save(1, arrays))

    checkpointer, blocked = tpukit.Checkpointer(url), {}
    checkpointer.restore()  # A program does this first, and it opens the connection.
    return measure_transfers(save_arrays, tpukit.Checkpointer(url).restore) | blocked


def measure_boto3(url, arrays):
    """Times `upload_file` and `download_file`, with their defaults, on a file of `arrays`."""
    import boto3

    client, key = boto3.client("s3"), url.rpartition("/")[2]
    client.list_objects_v2(Bucket="tests", Prefix=key)
    with tempfile.TemporaryDirectory() as directory:
        with open(path := f"{directory}/arrays", "wb") as file:
            file.writelines(arrays)
        return measure_transfers(
            lambda: client.upload_file(path, "tests", key),
            lambda: client.download_file("tests", key, f"{path}.copy"),
        )


def run_trial(client_name, url, array_count):
    rng = np.random.default_rng(0)
    arrays = [rng.random(ARRAY_BYTES // 4, "float32") for _ in range(int(array_count))]
    measure_client = {"tpukit": measure_tpukit, "boto3": measure_boto3}[client_name]
    print(json.dumps(measure_client(url, arrays)))


def benchmark_size(array_count, bytes_per_second, repeats):
    from tests.support import s3

    def measure_on_s3(client_name):
        url = f"s3://tests/{uuid.uuid4().hex}"
        return run_in_subprocess("s3", "trial", client_name, url, array_count, **s3_env)

    def measure_memory_on_gcs():
        with bucket.run_server() as env:
            results = run_in_subprocess("s3", "trial", "tpukit", "gs://bench/a", array_count, **env)
        return {name: value for name, value in results.items() if "peak" in name}

    with s3.run_seaweedfs() as client:
        # This write returns once the server has warmed up.
        client.put_object(Bucket="tests", Key="warm", Body=bytes(ARRAY_BYTES))
        relay_url = start_relay(urlsplit(client.meta.endpoint_url).port, bytes_per_second)
        s3_env = s3.KEYS | {"AWS_ENDPOINT_URL": relay_url, "AWS_DEFAULT_REGION": "us-east-1"}
        candidates = {name: partial(measure_on_s3, name) for name in ("tpukit", "boto3")}
        results = run_interleaved(candidates | {"tpukit on gs://": measure_memory_on_gcs}, repeats)
    size_bytes = array_count * ARRAY_BYTES
    print(f"\nThe link alone takes {size_bytes / bytes_per_second:.1f} s.")
    print_report(f"{size_bytes / 1e6:.0f} MB", results)


if __name__ == "__main__":
    restrict_to_loopback()
    if sys.argv[1:2] == ["trial"]:
        run_trial(*sys.argv[2:])
    else:
        run_sections(
            __doc__,
            {
                "400MB": partial(benchmark_size, 24, 40e6),
                "4GB": partial(benchmark_size, 240, 40e6),
                "400MB_slow_link": partial(benchmark_size, 24, 12.5e6),
            },
        )
