"""Runs a real TensorFlow worker in a subprocess."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil

# Importing TensorFlow takes seconds, so a fork server imports it once and forks each worker.
# A worker blocks on the pipe, and exits when the fork server's write end closes.
FORK_SERVER_CODE = """
import json, os, signal, sys, tensorflow as tf
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
read_fd, write_fd = os.pipe()
for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        continue
    os.close(write_fd)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    cluster, task_index = json.loads(line)
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
    server = tf.distribute.Server({"worker": cluster}, "worker", task_index, config=config)
    os.read(read_fd, 1)
    os._exit(0)
"""

# Cloud clients probe a metadata server unless these variables disable the probe.
LOOPBACK_ONLY_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GCE_METADATA_ROOT": "127.0.0.1:9",
}


def restrict_to_loopback():
    os.environ.update(LOOPBACK_ONLY_ENV)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        os.environ.pop(name, None)
        os.environ.pop(name.upper(), None)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return f"127.0.0.1:{sock.getsockname()[1]}"


class WorkerProcess:
    """A worker with two CPU devices that listens on the address `cluster[task_index]`.

    With `hidden_directory`, the worker runs in a mount namespace where that directory is empty.
    """

    def __init__(self, cluster=None, task_index=0, hidden_directory=None):
        self.cluster, self.task_index = cluster or [find_free_address()], task_index
        command = [sys.executable, "-c", FORK_SERVER_CODE]
        if hidden_directory:
            mount_script = 'mount -t tmpfs none "$0" && exec "$@"'
            command = [
                "unshare",
                "--map-root-user",
                "--mount",
                "sh",
                "-c",
                mount_script,
                hidden_directory,
                *command,
            ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._fork_server = subprocess.Popen(command, cwd="/", text=True, **pipes)
        self.process = None

    @property
    def address(self):
        return self.cluster[self.task_index]

    def is_listening(self):
        host, port = self.address.split(":")
        with socket.socket() as sock:
            return sock.connect_ex((host, int(port))) == 0

    def fork_process(self):
        print(json.dumps([self.cluster, self.task_index]), file=self._fork_server.stdin, flush=True)
        self.process = psutil.Process(int(self._fork_server.stdout.readline()))

    def start(self):
        self.fork_process()
        for _ in range(3000):
            if self.is_listening():
                return
            time.sleep(0.02)
        raise TimeoutError(f"Timed out waiting for the worker to listen on {self.address}")

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()

    def kill_and_restart(self):
        """Kills the worker and forks a replacement, without waiting for it to listen."""
        self.kill()
        self.fork_process()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._fork_server.kill()
        self._fork_server.communicate()
