"""Schedules the learner and shards ahead of the actors, with a timeout on every wait."""

import math

from bathyal.config import ClusterConfig
from bathyal.distributed.actor_manager import ActorManager
from bathyal.distributed.host import ResourceRequest
from bathyal.distributed.nodes import describe_shortage, list_alive_nodes, list_free_resources
from bathyal.distributed.supervisor import Process, Role, Supervisor
from bathyal.errors import TrainingError
from bathyal.utils.timing import read_active_seconds

_EVICTION_SECONDS = 8.0  # Ray takes 5 s to kill a hung process and free its resources


class Scheduler:
    def __init__(
        self,
        supervisor: Supervisor,
        actors: ActorManager,
        cluster_config: ClusterConfig,
        is_private: bool,
    ) -> None:
        self._supervisor = supervisor
        self._actors = actors
        self._is_private = is_private
        self._cluster_config = cluster_config
        self._timeout_key = "startup_seconds" if is_private else "timeout_seconds"
        self._had_actor_at = self._evicted_at = read_active_seconds()

    def finish_startup(self) -> None:
        """Switch to the longer timeout: Ray takes up to a minute to detect a lost node."""
        self._timeout_key = "startup_seconds"

    def schedule_processes(self) -> None:
        now = read_active_seconds()
        unplaced = [
            p for p in self._supervisor.processes if p.role != Role.ACTOR and not p.location
        ]
        if unplaced or any(process.location for process in self._actors.processes):
            self._had_actor_at = now
        self._enforce_scheduling_timeout(
            self._had_actor_at, "one actor", self._actors.resource_request
        )
        for process in unplaced:
            self._enforce_scheduling_timeout(
                process.last_reply_at, process.name, process.resource_request
            )
        if self._is_private or not unplaced:  # a private Ray fits every process
            self._actors.spawn_missing_actors()
            return
        for actor in self._actors.processes:
            if not actor.location:
                self._actors.evict_actor(actor, "it would take the room")
        oldest = min(unplaced, key=lambda process: process.last_reply_at)
        if now - max(oldest.last_reply_at, self._evicted_at) > _EVICTION_SECONDS:
            self._evicted_at = now
            self._evict_actors_for(
                oldest, sum(process.resource_request.cpus for process in unplaced)
            )

    def _evict_actors_for(self, process: Process, cpus: float) -> None:
        resource_request = process.resource_request
        if any(
            node.can_host(resource_request)
            for node in self._supervisor.client.run(list_free_resources)
        ):
            return
        actors_by_node: list[list[Process]] = [
            [p for p in self._actors.processes if p.location and p.location.node_id == node.id]
            for node in self._supervisor.client.run(list_alive_nodes)
            if node.can_host(resource_request)
        ]
        eviction_count = math.ceil(cpus / self._actors.resource_request.cpus)
        for actor in max(actors_by_node, key=len, default=[])[:eviction_count]:
            self._actors.evict_actor(actor, f"it made room for {process.name}")

    def _enforce_scheduling_timeout(
        self, waiting_since: float, process_name: str, resource_request: ResourceRequest
    ) -> None:
        timeout = self._cluster_config.room_seconds or getattr(
            self._cluster_config, self._timeout_key
        )
        if read_active_seconds() - waiting_since > timeout:
            raise TrainingError(
                f"cannot schedule {process_name} within {timeout:g} s (cluster.room_seconds): "
                + self._supervisor.client.run(describe_shortage, resource_request)
            )
