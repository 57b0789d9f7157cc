"""Exchanges messages between the processes of a multi-host JAX job."""

import collections
import json
import sys
from typing import Any

import numpy as np

GATHER_TIMEOUT_SECONDS = 30 * 60

_gather_counts: collections.Counter[str] = collections.Counter()


class JaxProcessGroup:
    """The processes of a multi-host JAX job, or only this process if there is no such job."""

    def __init__(self) -> None:
        distributed = sys.modules.get("jax._src.distributed")
        self._client = distributed and distributed.global_state.client
        self.process_index, self.process_count = 0, 1
        if distributed and self._client:
            state = distributed.global_state
            self.process_index, self.process_count = state.process_id, state.num_processes
        elif distributed and sys.modules["jax._src.xla_bridge"].backends_are_initialized():
            # A TPU slice spans hosts even without a call to `jax.distributed.initialize`.
            jax = sys.modules["jax"]
            self.process_index, self.process_count = jax.process_index(), jax.process_count()
        # A device collective must keep its order relative to the training steps.
        self.can_gather_in_background = self.process_count == 1 or bool(self._client)

    def all_gather(
        self, topic: str, value: Any, timeout_seconds: float = GATHER_TIMEOUT_SECONDS
    ) -> list[Any]:
        """Returns the JSON-serializable `value` of every process, ordered by process index.

        All processes must make their calls for a `topic` in the same order. If
        `can_gather_in_background`, a call raises `RuntimeError` after `timeout_seconds`.
        """
        if self.process_count == 1:
            return [value]
        if not self._client:
            return _all_gather_on_devices(value)
        _gather_counts[topic] += 1
        key = f"tpukit/{topic}/{_gather_counts[topic]}"
        self._client.key_value_set(f"{key}/{self.process_index}", json.dumps(value))
        replies = [
            self._client.blocking_key_value_get(
                f"{key}/{process_index}", int(timeout_seconds * 1000)
            )
            for process_index in range(self.process_count)
        ]
        # Every process has written this round's key, so all have read the previous round's.
        if _gather_counts[topic] > 1:
            self._client.key_value_delete(
                f"tpukit/{topic}/{_gather_counts[topic] - 1}/{self.process_index}"
            )
        return [json.loads(reply) for reply in replies]


def _all_gather_on_devices(value: Any) -> list[Any]:
    """Returns the `value` of every process, exchanged through a device collective."""
    from jax.experimental.multihost_utils import process_allgather

    payload = json.dumps(value).encode()
    max_size_bytes = int(process_allgather(np.int32(len(payload))).max())
    # Pad to a power of two, because each distinct length triggers a compilation.
    padded = payload.ljust(1 << max_size_bytes.bit_length())
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, "u1"))]
