"""The server and client of remote calls to replay shards. Does not import torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bathyal.distributed.host import ProcessLost, get_result
from bathyal.replay.chunk import STEP, Chunk, ChunkId
from bathyal.replay.sampler import Exchange
from bathyal.replay.shard import NO_ROWS, Reply, Request, Shard


class ShardWorker(Shard):
    def __init__(self, capacity: int, *arguments: Any) -> None:
        _compile_kernels(Shard(1, *arguments))  # now, so that later timeouts mean hangs
        super().__init__(capacity, *arguments)

    def receive_chunk(self, chunk: Chunk, priorities: np.ndarray) -> int:
        self.insert(chunk.copy(), priorities)  # a view would pin the message in Ray's store
        return self.get_insert_count()

    def restore_chunks(self, chunks: Sequence[tuple[Chunk, np.ndarray]]) -> None:
        for chunk, priorities in chunks:
            self.receive_chunk(chunk, priorities)


def _compile_kernels(shard: Shard) -> None:
    steps = np.zeros(2, STEP)
    steps["return_length"][0] = 1
    chunk = Chunk(ChunkId(0, 0), steps, np.zeros(2, [("mask", bool)]), np.zeros(1, np.uint8))
    shard.insert(chunk, np.ones(1, np.float32))
    shard.exchange(Request(NO_ROWS.keys, np.empty(0, np.float32), 1))


class ShardList(NamedTuple):
    version: int
    hosts: list[Any]  # None for a shard that is being replaced

    def get_if_newer(self, known_version: int) -> "ShardList | None":
        return self if self.version > known_version else None


class RemoteShards:
    """Ignores failed calls to a lost shard: the supervisor detects the loss and replaces it."""

    def __init__(self, shard_count: int, timeout: float) -> None:
        self.insert_counts: dict[int, int] = {}  # by shard index, after the last insert
        self._shard_list = ShardList(-1, [None] * shard_count)
        self._timeout = timeout

    def update_shard_list(self, shard_list: ShardList | None) -> None:
        if shard_list and shard_list.version > self._shard_list.version:
            self._shard_list = shard_list

    def insert(self, chunk: Chunk, priorities: np.ndarray) -> None:
        """Insert into the shards round-robin, skipping those that are lost."""
        hosts = [pair for pair in enumerate(self._shard_list.hosts) if pair[1] is not None]
        for attempt in range(len(hosts)):
            shard_index, host = hosts[(sum(chunk.id) + attempt) % len(hosts)]
            with suppress(ProcessLost):
                self.insert_counts[shard_index] = self._get_result(
                    host.call.remote("receive_chunk", chunk, priorities)
                )
                return

    def get_exchanges(self) -> list[Exchange]:
        return [
            partial(self._start_exchange, shard_index)
            for shard_index in range(len(self._shard_list.hosts))
        ]

    def _start_exchange(self, shard_index: int, request: Request) -> Callable[[], Reply]:
        host = self._shard_list.hosts[shard_index]
        reference = None if host is None else host.call.remote("exchange", request)

        def wait_for_reply() -> Reply:
            with suppress(ProcessLost):
                return NO_ROWS if reference is None else self._get_result(reference)
            return NO_ROWS

        return wait_for_reply

    def _get_result(self, reference: Any) -> Any:
        return get_result(reference, "a replay shard", self._timeout)
