"""Runs test scenarios in client processes that stay connected to workers, like a notebook kernel.

Connecting to a cluster permanently changes a process, so scenarios can't run in the pytest process.
"""

import contextlib
import io
import json
import os
import sys
import traceback
import warnings
from importlib import import_module

from tests.support import process
from tests.support.worker import WorkerProcess, find_free_address


class WorkerCluster:
    """Starts workers and connects this process to them.

    `cluster_type` is "mirrored" (uses `tpukit.connect`), or "default" or "pair" (connect manually).
    """

    def __init__(self, cluster_type, exit_stack):
        addresses = [find_free_address() for _ in range(2 if cluster_type == "pair" else 1)]
        self.workers = [
            WorkerProcess(addresses, task_index) for task_index in range(len(addresses))
        ]
        import tensorflow as tf

        import tests.support.training  # noqa: F401 (its gc.freeze() hides older objects from gc)
        import tpukit

        for worker in self.workers:
            exit_stack.enter_context(worker)
        self.worker = self.workers[-1]

        class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
            def cluster_spec(self):
                return tf.train.ClusterSpec({"worker": addresses})

        self.resolver = Resolver(tf.train.ClusterSpec({}), addresses[0], rpc_layer="grpc")
        if cluster_type == "mirrored":
            self.strategy = tpukit.connect(self.resolver)
            return
        tf.config.experimental_connect_to_cluster(self.resolver)
        self.strategy = tf.distribute.get_strategy()
        if cluster_type == "pair":  # The data is on worker 0, and the model is on worker 1.
            self.strategy = tf.distribute.OneDeviceStrategy("/job:worker/task:1/device:CPU:0")


def serve_scenarios(cluster_type):
    warnings.simplefilter("ignore")
    response_stream, sys.stdout = sys.stdout, sys.stderr
    with contextlib.ExitStack() as exit_stack:
        cluster = WorkerCluster(cluster_type, exit_stack)
        for line in sys.stdin:
            module_name, function_name, directory, args = json.loads(line)
            os.chdir(directory)
            error_traceback, stderr_output = None, io.StringIO()
            try:
                with contextlib.redirect_stderr(stderr_output):
                    getattr(import_module(module_name), function_name)(cluster, *args)
            except BaseException:
                error_traceback = traceback.format_exc()
            print(
                json.dumps([error_traceback, stderr_output.getvalue()]),
                file=response_stream,
                flush=True,
            )


class ClientPool:
    def __init__(self):
        self._processes = {}

    def run_scenario(self, cluster_type, scenario, *args):
        """Calls `scenario(cluster, *args)` in the `cluster_type` client, and returns its stderr."""
        if cluster_type not in self._processes:
            code = f"from {__name__} import serve_scenarios; serve_scenarios({cluster_type!r})"
            self._processes[cluster_type] = process.start_python(code, stdin=-1, stderr=None)
        client = self._processes[cluster_type]
        request = [scenario.__module__, scenario.__name__, os.getcwd(), args]
        try:
            print(json.dumps(request), file=client.stdin, flush=True)
            error_traceback, stderr_output = json.loads(client.stdout.readline())
            assert not error_traceback, f"{stderr_output}\n{error_traceback}"
        except BaseException:
            self.close(cluster_type)
            raise
        return stderr_output

    def close(self, *cluster_types):
        for cluster_type in cluster_types or list(self._processes):
            with self._processes.pop(cluster_type) as client:
                client.kill()
