"""Tracks a run's processes and their pending calls, and detects crashes and hangs."""

import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from bathyal.distributed.client import DriverClient, RemoteHost
from bathyal.distributed.host import (
    NODE_LOST,
    ObjectLost,
    ProcessLocation,
    ProcessLost,
    ResourceRequest,
    describe_timeout,
)
from bathyal.distributed.nodes import is_node_alive
from bathyal.errors import TrainingError
from bathyal.utils.timing import read_active_seconds

_MAX_CONSECUTIVE_FAILURES = 3
_STALL_SECONDS = 1.0
_HEARTBEAT_SECONDS = 1.0
_CLOSE_SECONDS, _INTERRUPTED_CLOSE_SECONDS, _CLOSE_POLL_SECONDS = 10.0, 1.0, 0.1


class Role(IntEnum):
    """In dependency order: a process may block on those with a lower role."""

    SHARD = 0
    LEARNER = 1
    ACTOR = 2


class _Job(NamedTuple):
    on_done: Callable[[Any], object]
    on_dropped: Callable[[], object]
    timeout: float


@dataclass(eq=False)
class Process:
    role: Role
    name: str
    resource_request: ResourceRequest
    host: RemoteHost
    on_lost: Callable[["Process", str], object]  # takes the process and the cause
    location: ProcessLocation | None = None  # once placed
    is_alive: bool = True
    jobs: dict[Future[Any], _Job] = field(default_factory=dict)  # oldest first
    last_reply_at: float = field(default_factory=read_active_seconds)

    @property
    def address(self) -> str | None:
        return self.location.address if self.location else None

    @property
    def is_idle(self) -> bool:
        """Whether a heartbeat is due: with no pending call, a crash would go undetected."""
        return not self.jobs and read_active_seconds() - self.last_reply_at > _HEARTBEAT_SECONDS


class Supervisor:
    def __init__(self, client: DriverClient) -> None:
        self.client = client
        self.processes: set[Process] = set()
        self._completed_calls: SimpleQueue[tuple[Process, Future[Any]]] = SimpleQueue()
        self._failure_counts: Counter[str] = Counter()
        self._closing: dict[RemoteHost, tuple[Future[Any], float]] = {}  # call and deadline

    def spawn_process(
        self,
        role: Role,
        name: str,
        resource_request: ResourceRequest,
        on_placed: Callable[[Process], object],
        on_lost: Callable[[Process, str], object],
    ) -> Process:
        def record_location(location: ProcessLocation) -> None:
            process.location = location
            on_placed(process)

        process = Process(
            role, name, resource_request, RemoteHost(self.client, name, resource_request), on_lost
        )
        self.processes.add(process)
        self.monitor_call(process, process.host.submit("get_location"), record_location, math.inf)
        return process

    def monitor_call(
        self,
        process: Process,
        future: Future[Any],
        on_done: Callable[[Any], object],
        timeout: float,
        on_dropped: Callable[[], object] = bool,
    ) -> None:
        """Exactly one of `on_done` and `on_dropped` is called, once."""
        if not process.jobs:
            process.last_reply_at = read_active_seconds()
        process.jobs[future] = _Job(on_done, on_dropped, timeout)
        # Capturing `future` would create a cycle, which would pin weights in the object store.
        future.add_done_callback(lambda completed: self._completed_calls.put((process, completed)))

    def reset_failure_count(self, process: Process) -> None:
        """Reset the consecutive-failure count of `process`, whose work has been persisted."""
        del self._failure_counts[process.name]

    def kill_process(self, process: Process, close_seconds: float = _CLOSE_SECONDS) -> None:
        """Kill `process`. An actor first has `close_seconds` to close its envs."""
        if process.role == Role.ACTOR and process.location and close_seconds:
            deadline = read_active_seconds() + close_seconds
            self._closing[process.host] = process.host.call("close"), deadline
        else:
            process.host.kill()
        self.processes.discard(process)
        process.is_alive, jobs, process.jobs = False, process.jobs, {}
        for job in jobs.values():
            job.on_dropped()

    def kill_closed_actors(self) -> None:
        for host, (future, deadline) in list(self._closing.items()):
            if future.done() or read_active_seconds() > deadline:
                del self._closing[host]
                host.kill()

    def close(self, is_interrupted: bool) -> None:
        """End every process, after a bounded wait for the actors to close their envs."""
        close_seconds = _INTERRUPTED_CLOSE_SECONDS if is_interrupted else _CLOSE_SECONDS
        non_actors = [process for process in self.processes if process.role != Role.ACTOR]
        for process in self.processes.difference(non_actors):
            self.kill_process(process, close_seconds)
        while self._closing:
            wait([future for future, _ in self._closing.values()], _CLOSE_POLL_SECONDS)
            self.kill_closed_actors()
        for process in non_actors:
            self.kill_process(process)

    def poll_calls(self, timeout: float) -> None:
        """Handle completed calls. They arrive on a queue, so the cost is independent of actors."""
        with suppress(Empty):
            self._finish_call(*self._completed_calls.get(timeout=timeout))
            while True:
                self._finish_call(*self._completed_calls.get_nowait())

    def detect_hangs(self) -> None:
        """Time out unresponsive processes, unless one that they may be blocked on is stalled."""
        now, stalled_role = read_active_seconds(), Role.ACTOR
        for process in sorted(self.processes, key=lambda process: process.role):
            if process.role > stalled_role:
                return
            future, job = next(iter(process.jobs.items()), (None, None))
            if future and job and not future.done() and math.isfinite(job.timeout):
                if now - process.last_reply_at > job.timeout:
                    self._handle_loss(process, describe_timeout(job.timeout))
                elif now - process.last_reply_at > _STALL_SECONDS:
                    stalled_role = process.role

    def _finish_call(self, process: Process, future: Future[Any]) -> None:
        if future not in process.jobs:
            return
        process.last_reply_at = read_active_seconds()
        try:
            value = future.result()
        except ObjectLost:
            process.jobs.pop(future).on_dropped()
        except ProcessLost as error:
            self._handle_loss(process, str(error))
        except Exception:
            self.kill_process(process)  # its state may be inconsistent
            raise
        else:
            process.jobs.pop(future).on_done(value)

    def _handle_loss(self, process: Process, cause: str) -> None:
        self.kill_process(process, close_seconds=0)
        for other in self.processes:
            # It may have been blocked on `process`.
            if other.role > process.role and other.location:
                other.last_reply_at = read_active_seconds()
        location = process.location
        if cause == NODE_LOST or (
            location and not self.client.run(is_node_alive, location.node_id)
        ):
            cause = NODE_LOST
        else:
            self._failure_counts[process.name] += 1
        process.on_lost(process, cause)
        if self._failure_counts[process.name] >= _MAX_CONSECUTIVE_FAILURES:
            raise TrainingError(
                f"{process.name} was lost {_MAX_CONSECUTIVE_FAILURES} consecutive times: {cause}"
            )
