"""Checks the liveness of workers over gRPC, independently of TensorFlow's own connections."""

import contextlib
import itertools
import json
import select
import socket
import subprocess
import sys
from typing import Any

import psutil

WORKER_TIMEOUT_SECONDS = 60.0


def get_task_addresses(cluster_spec: Any) -> list[str]:
    """Returns the addresses of all tasks in `cluster_spec`."""
    return [
        cluster_spec.task_address(job_name, task_index)
        for job_name in cluster_spec.jobs
        for task_index in cluster_spec.task_indices(job_name)
    ]


def query_incarnation(
    address: str, timeout_seconds: float, wait_for_ready: bool = False
) -> bytes | None:
    """Returns the device list of the worker at `address`, or None if the RPC fails or times out.

    The serialized list contains an incarnation number, which is random for each worker start.
    With `wait_for_ready`, the RPC retries for `timeout_seconds` while nothing listens at `address`.
    """
    import grpc

    with _open_channel(address, timeout_seconds) as channel:
        get_status = channel.unary_unary("/tensorflow.WorkerService/GetStatus")
        try:
            return get_status(b"", timeout=timeout_seconds, wait_for_ready=wait_for_ready)
        except grpc.RpcError:
            return None


def _can_connect(address: str, timeout_seconds: float) -> bool:
    """Returns whether the worker at `address` completes a handshake within `timeout_seconds`.

    A busy worker still completes a handshake, whereas an RPC would queue behind its current work,
    such as a long compilation.
    """
    import grpc

    with _open_channel(address, timeout_seconds) as channel:
        try:
            grpc.channel_ready_future(channel).result(timeout_seconds)
        except grpc.FutureTimeoutError:
            return False
    return True


def _open_channel(address: str, timeout_seconds: float) -> Any:
    """Returns a gRPC channel to `address` that uses no proxy and shares no connection."""
    import grpc

    options = {
        "grpc.enable_http_proxy": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 200,
        "grpc.min_reconnect_backoff_ms": int(timeout_seconds * 1000),  # The handshake timeout.
    }
    return grpc.insecure_channel(address, list(options.items()))


class WorkerWatchdog:
    """Shuts down the connections to a hung worker, because calls to that worker never return.

    The watchdog runs in a subprocess that inherits the sockets, because TensorFlow holds the GIL
    while it waits for some calls.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def watch_workers(self, addresses: list[str]) -> None:
        """Starts monitoring the connections to `addresses`. Call again after each reconnection."""
        self.stop()
        descriptors_by_address = {
            address: _find_socket_descriptors(address) for address in addresses
        }
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                __file__,
                json.dumps(descriptors_by_address),
                str(WORKER_TIMEOUT_SECONDS),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[
                descriptor
                for descriptors in descriptors_by_address.values()
                for descriptor in descriptors
            ],
            start_new_session=True,  # Ctrl-C must not reach the watchdog.
        )

    def has_exited(self) -> bool:
        """Returns whether the watchdog process is not running.

        The process exits when a monitored connection closes, which TensorFlow may then replace.
        """
        return self._process is None or self._process.poll() is not None

    def stop(self) -> bool:
        """Stops the watchdog process, and returns whether a worker had timed out."""
        process, self._process = self._process, None
        if process:
            process.kill()
        return bool(process and process.communicate()[0])


def _find_socket_descriptors(address: str) -> list[int]:
    """Returns the file descriptors of this process's TCP connections to `address`."""
    host, _, port = address.rpartition(":")
    host_ips = {str(info[4][0]) for info in socket.getaddrinfo(host.strip("[]"), port)}
    process = psutil.Process()
    # Colab's psutil version predates `net_connections`.
    list_connections = getattr(process, "net_connections", None) or process.connections
    return [
        connection.fd
        for connection in list_connections("tcp")
        if connection.raddr
        and connection.raddr.port == int(port)
        and connection.raddr.ip.removeprefix("::ffff:") in host_ips
    ]


def _run_watchdog(descriptors_by_address: dict[str, list[int]], timeout_seconds: float) -> None:
    """Shuts down the sockets of the first worker that is unreachable for `timeout_seconds`."""
    poller = select.poll()  # Standard input closes when the parent process exits.
    for descriptor in itertools.chain([sys.stdin.fileno()], *descriptors_by_address.values()):
        poller.register(descriptor, select.POLLHUP)
    while not poller.poll(timeout_seconds / 12 * 1000):
        for address, descriptors in descriptors_by_address.items():
            if not _can_connect(address, timeout_seconds):
                print("timed out", flush=True)  # `stop` treats any output as a timeout.
                for descriptor in descriptors:
                    with contextlib.suppress(OSError):
                        socket.socket(fileno=descriptor).shutdown(socket.SHUT_RDWR)
                return


if __name__ == "__main__":
    _run_watchdog(json.loads(sys.argv[1]), float(sys.argv[2]))
