"""Manages the actor processes: as many as the cluster can schedule, each with unused seeds."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bathyal.actors.actor import ActorReport, StepBudget
from bathyal.distributed.host import ResourceRequest
from bathyal.distributed.learner_manager import LearnerManager
from bathyal.distributed.shard_manager import ShardManager
from bathyal.distributed.supervisor import Process, Role, Supervisor
from bathyal.distributed.workers import ActorWorker, PublishedWeights
from bathyal.runtime.protocol import (
    ChunkCollected,
    EvaluationCompleted,
    Event,
    LogMessage,
    WorkerLost,
)
from bathyal.settings.resolve import Setup
from bathyal.utils.user_code import bind_user_code


@dataclass(eq=False)
class _Actor:
    slot: int
    process: Process
    weights_version: int = -1
    shard_list_version: int = -1
    reserved_steps: int = 0
    has_started: bool = False


class ActorManager:
    def __init__(
        self,
        supervisor: Supervisor,
        emit: Callable[[Event], object],
        setup: Setup,
        resource_request: ResourceRequest,
        shards: ShardManager,
        learner: LearnerManager,
        incarnations: int,
    ) -> None:
        self.incarnations = incarnations
        self.resource_request = resource_request
        self.idle_slots: deque[int] = deque()  # FIFO, so that every actor is used
        self.logs_starts = False
        self._supervisor = supervisor
        self._emit = emit
        self._setup = setup
        self._cluster_config = setup.config.cluster
        self._shards = shards
        self._learner = learner
        self._actors: dict[int, _Actor] = {}
        self._requested_evaluation: int | None = None
        self._evaluation_weights: PublishedWeights | None = None  # at the time of the request
        self._evaluator: _Actor | None = None  # reused, so there is one evaluation process
        self._has_evaluation_started = self._is_poll_pending = False

    @property
    def processes(self) -> list[Process]:
        return [actor.process for actor in self._actors.values()]

    def spawn_missing_actors(self) -> None:
        """Spawn an actor for each empty slot. Ray queues a request until resources are free."""
        for slot in range(self._setup.config.actors.count):
            if slot not in self._actors:
                on_placed, on_lost = (
                    partial(self._start_worker, slot),
                    partial(self._handle_loss, slot),
                )
                process = self._supervisor.spawn_process(
                    Role.ACTOR, f"actor {slot}", self.resource_request, on_placed, on_lost
                )
                self._actors[slot] = _Actor(slot, process)

    def evict_actor(self, process: Process, cause: str) -> None:
        slot = next(slot for slot, actor in self._actors.items() if actor.process is process)
        self._supervisor.kill_process(process)
        self._handle_loss(slot, process, cause)

    def start_collection(self, slot: int, budget: StepBudget) -> None:
        def finish_collection(report: ActorReport | None) -> None:
            pending_updates = (
                self._learner.pending_batches[0] if self._learner.pending_batches else 0
            )
            self._emit(ChunkCollected(slot, budget.steps, report, pending_updates))
            self._mark_idle(actor)

        def on_done(reply: tuple[ActorReport, dict[int, int]]) -> None:
            report, insert_counts = reply
            actor.weights_version, actor.shard_list_version = (
                report.weights_version,
                shard_list.version,
            )
            self._supervisor.reset_failure_count(actor.process)
            self._shards.record_insert_counts(shard_list, insert_counts)
            finish_collection(report)

        self.idle_slots.remove(slot)
        actor, weights, shard_list = (
            self._actors[slot],
            self._learner.weights,
            self._shards.shard_list,
        )
        assert weights
        actor.reserved_steps = budget.steps
        call = actor.process.host.call(
            "collect_chunk",
            shard_list.get_if_newer(actor.shard_list_version),
            budget,
            weights.reference if weights.version > actor.weights_version else None,
        )
        # An actor's first job may include compilation.
        timeout = (
            self._cluster_config.startup_seconds
            if actor.weights_version < 0
            else self._cluster_config.timeout_seconds
        )
        self._supervisor.monitor_call(
            actor.process, call, on_done, timeout, lambda: finish_collection(None)
        )

    def request_evaluation(self, evaluation_number: int) -> None:
        self._requested_evaluation, self._evaluation_weights = (
            evaluation_number,
            self._learner.weights,
        )
        self.poll_evaluation()

    def poll_evaluation(self) -> None:
        """Start or poll the requested evaluation. The evaluating actor keeps collecting."""

        def on_done(event: EvaluationCompleted | None) -> None:
            self._is_poll_pending, self._has_evaluation_started = False, event is None
            if event:
                self._requested_evaluation = self._evaluation_weights = None
                self._emit(event)

        def on_dropped() -> None:
            self._is_poll_pending = self._has_evaluation_started = False
            if self._evaluator and self._evaluator.process.is_alive:  # so the weights were lost
                self._evaluation_weights = None

        if self._requested_evaluation is None or self._is_poll_pending or not self._learner.weights:
            return
        if not (self._evaluator and self._evaluator.process.is_alive):
            started_actors = (actor for actor in self._actors.values() if actor.has_started)
            self._evaluator, self._has_evaluation_started = next(started_actors, None), False
        if actor := self._evaluator:
            has_started, cluster_config, self._is_poll_pending = (
                self._has_evaluation_started,
                self._cluster_config,
                True,
            )
            weights = (
                None
                if has_started
                else (self._evaluation_weights or self._learner.weights).reference
            )
            call = actor.process.host.call("poll_evaluation", self._requested_evaluation, weights)
            timeout = (
                cluster_config.timeout_seconds if has_started else cluster_config.startup_seconds
            )
            self._supervisor.monitor_call(actor.process, call, on_done, timeout, on_dropped)

    def _start_worker(self, slot: int, process: Process) -> None:
        def on_started(_: None) -> None:
            if self.logs_starts:
                self._emit(LogMessage(f"Actor {slot} has started on {process.address}."))
            self._actors[slot].has_started = True
            self._mark_idle(self._actors[slot])

        worker_factory = bind_user_code(ActorWorker, self._setup.config.agent)
        call = process.host.submit(
            "start_worker", worker_factory, self._setup, slot, self.incarnations
        )
        self.incarnations += 1
        self._supervisor.monitor_call(
            process, call, on_started, self._cluster_config.startup_seconds
        )

    def _mark_idle(self, actor: _Actor) -> None:
        if not actor.process.is_alive:
            return
        actor.reserved_steps = 0
        if actor.process.resource_request.cpus < self.resource_request.cpus:
            self.evict_actor(actor.process, "it moves to a CPU of its own")
        else:
            self.idle_slots.append(actor.slot)

    def _handle_loss(self, slot: int, process: Process, cause: str) -> None:
        actor = self._actors.pop(slot)
        if slot in self.idle_slots:
            self.idle_slots.remove(slot)
        if process.location:
            self._emit(
                WorkerLost(process.name, process.address, cause, actor.reserved_steps, "env_steps")
            )
