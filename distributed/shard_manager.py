"""Manages the replay shard processes. A lost shard is restored from its snapshot."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from bathyal.config import Config
from bathyal.distributed.client import RemoteHost
from bathyal.distributed.host import ProcessLost, ResourceRequest, get_result
from bathyal.distributed.remote_shards import ShardList, ShardWorker
from bathyal.distributed.supervisor import Process, Role, Supervisor
from bathyal.envs.task import Task
from bathyal.replay.chunk import Chunk, ChunkId
from bathyal.replay.shard import HighWaterMarks
from bathyal.runs.replay_snapshots import ReplaySnapshotStore, ShardSource, StoredChunks
from bathyal.runtime.protocol import (
    Event,
    LogMessage,
    ReplayResized,
    WorkerLost,
    get_shard_arguments,
)

_CHUNKS_PER_CALL = 256


class ShardManager:
    def __init__(
        self,
        supervisor: Supervisor,
        emit: Callable[[Event], object],
        config: Config,
        task: Task,
        resource_request: ResourceRequest,
        epoch: int,
        snapshot_store: ReplaySnapshotStore,
    ) -> None:
        shard_count = config.replay.shards
        self.shard_list = ShardList(0, [None] * shard_count)
        self._supervisor = supervisor
        self._emit = emit
        self._cluster_config = config.cluster
        self._get_arguments = partial(get_shard_arguments, config, task, epoch)
        self._resource_request = resource_request
        self._snapshot_store = snapshot_store
        self._capacities = [
            self._get_arguments(shard_index)[0] for shard_index in range(shard_count)
        ]
        self._generations = [0] * shard_count
        self._insert_counts = [0] * shard_count  # as last reported to an actor
        self._serving: dict[int, Process] = {}
        self._restore_executor = ThreadPoolExecutor(1, "shard-restore")
        for shard_index in range(shard_count):
            self._spawn_shard(shard_index)

    @property
    def serving_count(self) -> int:
        return len(self._serving)

    def restore_replay(self) -> int:
        """Return the row count. A shard lost during the restore is reloaded when it is replaced."""
        hosts = {shard_index: process.host for shard_index, process in self._serving.items()}
        self._upload_chunks(self._snapshot_store.load_chunks(len(self._generations)), hosts)
        self._insert_counts = [
            self._snapshot_store.insert_counts[shard_index]
            for shard_index in range(len(self._generations))
        ]
        return self._count_rows()

    def send_heartbeats(self) -> None:
        for process in self._serving.values():
            if process.is_idle:
                call = process.host.call("get_insert_count")
                self._supervisor.monitor_call(
                    process, call, bool, self._cluster_config.timeout_seconds
                )

    def record_insert_counts(
        self, used_shard_list: ShardList, insert_counts: Mapping[int, int]
    ) -> None:
        for shard_index, insert_count in insert_counts.items():
            if used_shard_list.hosts[shard_index] is self.shard_list.hosts[shard_index]:
                self._insert_counts[shard_index] = max(
                    self._insert_counts[shard_index], insert_count
                )

    def get_shard_sources(self, high_water_marks: HighWaterMarks) -> list[ShardSource]:
        for process in self._serving.values():
            self._supervisor.reset_failure_count(process)
        return [
            ShardSource(
                partial(self._call_shard, host, "take_snapshot", high_water_marks),
                partial(self._fetch_chunks, host),
            )
            for host in self._list_hosts()
        ]

    def close(self) -> None:
        self._restore_executor.shutdown(cancel_futures=True)

    def _spawn_shard(self, shard_index: int) -> None:
        def on_placed(process: Process) -> None:
            call = process.host.submit(
                "start_worker", ShardWorker, *self._get_arguments(shard_index, generation)
            )
            on_started = partial(
                self._reload_shard if generation else self._start_serving, shard_index, process
            )
            self._supervisor.monitor_call(
                process, call, lambda _: on_started(), self._cluster_config.startup_seconds
            )

        generation, on_lost = (
            self._generations[shard_index],
            partial(self._handle_loss, shard_index),
        )
        self._supervisor.spawn_process(
            Role.SHARD, f"replay shard {shard_index}", self._resource_request, on_placed, on_lost
        )

    def _reload_shard(self, shard_index: int, process: Process) -> None:
        def on_reloaded(_: None) -> None:
            self._insert_counts[shard_index] = self._snapshot_store.insert_counts[shard_index]
            self._start_serving(shard_index, process)
            row_count = min(self._insert_counts[shard_index], self._capacities[shard_index])
            self._emit(LogMessage(f"Replay shard {shard_index} restarted with {row_count:,} rows."))

        chunks = self._snapshot_store.reload_shard(shard_index)
        upload = self._restore_executor.submit(
            self._upload_chunks, chunks, {shard_index: process.host}
        )
        # Each call of the upload has its own timeout.
        self._supervisor.monitor_call(process, upload, on_reloaded, math.inf)

    def _start_serving(self, shard_index: int, process: Process) -> None:
        self._serving[shard_index] = process
        self._publish_shard_list()

    def _handle_loss(self, shard_index: int, process: Process, cause: str) -> None:
        unsaved_rows = 0
        if self._serving.pop(shard_index, None):
            unsaved_rows = max(
                0,
                self._insert_counts[shard_index] - self._snapshot_store.insert_counts[shard_index],
            )
        row_count = min(unsaved_rows, self._capacities[shard_index])
        if process.location:
            self._emit(WorkerLost(process.name, process.address, cause, row_count, "rows"))
        self._publish_shard_list()
        self._generations[shard_index] += 1
        self._spawn_shard(shard_index)

    def _publish_shard_list(self) -> None:
        handles = [host.handle if host else None for host in self._list_hosts()]
        self.shard_list = ShardList(self.shard_list.version + 1, handles)
        if any(self._generations):
            self._emit(ReplayResized(self._count_rows()))

    def _list_hosts(self) -> list[RemoteHost | None]:
        processes = map(self._serving.get, range(len(self._generations)))
        return [process.host if process else None for process in processes]

    def _count_rows(self) -> int:
        return sum(min(self._insert_counts[i], self._capacities[i]) for i in self._serving)

    def _upload_chunks(self, chunks: StoredChunks, hosts: Mapping[int, RemoteHost]) -> None:
        hosts = dict(hosts)
        while chunk_group := list(islice(chunks, _CHUNKS_PER_CALL)):
            calls = {
                shard_index: host.call(
                    "restore_chunks", [(c, p) for i, c, p in chunk_group if i == shard_index]
                )
                for shard_index, host in hosts.items()
            }
            for shard_index, call in calls.items():
                try:
                    get_result(
                        call, f"replay shard {shard_index}", self._cluster_config.startup_seconds
                    )
                except ProcessLost:
                    hosts.pop(shard_index).kill()  # a partly restored shard must never serve

    def _fetch_chunks(self, host: RemoteHost | None, ids: Sequence[ChunkId]) -> list[Chunk]:
        return self._call_shard(host, "get_chunks", ids) or []

    def _call_shard(self, host: RemoteHost | None, *call: Any) -> Any:
        with suppress(ProcessLost):
            if host is not None:
                timeout = self._cluster_config.timeout_seconds
                return get_result(host.call(*call), "a replay shard", timeout)
        return None
