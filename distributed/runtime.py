"""The Ray runtime: the actors, the shards and the learner run in separate processes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bathyal.actors.actor import StepBudget
from bathyal.distributed.actor_manager import ActorManager
from bathyal.distributed.client import DriverClient, connect, will_start_private_ray
from bathyal.distributed.learner_manager import LearnerManager
from bathyal.distributed.nodes import list_alive_nodes
from bathyal.distributed.resource_plan import compute_actor_cpus, plan_resources
from bathyal.distributed.scheduler import Scheduler
from bathyal.distributed.shard_manager import ShardManager
from bathyal.distributed.supervisor import Supervisor
from bathyal.errors import InputError, TrainingError
from bathyal.learner.learner import ActorStats, LearnerState
from bathyal.replay.shard import HighWaterMarks
from bathyal.runs.replay_snapshots import ReplaySnapshotStore, ShardSource
from bathyal.runtime.protocol import Event, InterruptCheck, LogMessage, RunFailed
from bathyal.settings.resolve import Setup
from bathyal.utils.timing import read_active_seconds

_POLL_SECONDS = 0.2
_NODE_REFRESH_SECONDS = 5.0


class RayRuntime:
    def __init__(
        self,
        client: DriverClient,
        setup: Setup,
        state: LearnerState,
        incarnations: int,
        snapshot_store: ReplaySnapshotStore,
        is_private: bool,
    ) -> None:
        plan = plan_resources(setup, client.run(list_alive_nodes), is_private)
        config, _, task, _ = self._setup = plan.setup
        self._is_private = is_private
        self._events: list[Event] = []
        self._supervised_at = self._nodes_refreshed_at = read_active_seconds()
        self.supervisor = supervisor = Supervisor(client)
        emit = self._events.append
        shards = ShardManager(
            supervisor, emit, config, task, plan.shard, incarnations, snapshot_store
        )
        device = None if is_private else setup.config.learner.device
        learner = LearnerManager(
            supervisor, emit, plan.setup, plan.learner, plan.learner_threads, shards, state, device
        )
        actors = ActorManager(
            supervisor, emit, plan.setup, plan.actor, shards, learner, incarnations
        )
        self._shards, self._learner, self._actors = shards, learner, actors
        self._scheduler = Scheduler(supervisor, actors, config.cluster, is_private)

    def start(self) -> None:
        """Wait for every worker that can be scheduled. More actors may join a cluster later."""
        config, actors = self._setup.config, self._actors
        while True:
            self._poll_processes(_POLL_SECONDS)
            placed_count = sum(bool(process.location) for process in actors.processes)
            expected_count = config.actors.count if self._is_private else max(placed_count, 1)
            are_shards_serving = self._shards.serving_count == config.replay.shards
            if are_shards_serving and self.has_learner and len(actors.idle_slots) >= expected_count:
                break
        if expected_count < config.actors.count:
            message = f"Starting with {expected_count} of {config.actors.count} actors"
            self._events.append(LogMessage(f"{message}; the rest start as nodes join."))
        actors.logs_starts = True
        self._scheduler.finish_startup()

    def close(self, is_interrupted: bool = False) -> None:
        self.supervisor.close(is_interrupted)
        self._shards.close()

    @property
    def incarnations(self) -> int:
        return self._actors.incarnations

    @property
    def has_learner(self) -> bool:
        return self._learner.weights is not None

    def restore_replay(self) -> int:
        return self._shards.restore_replay()

    def find_idle_actor(self) -> int | None:
        idle_slots = self._actors.idle_slots
        return (
            idle_slots[0]
            if idle_slots and self.has_learner and self._shards.serving_count
            else None
        )

    def start_collection(self, slot: int, budget: StepBudget) -> None:
        self._actors.start_collection(slot, budget)

    def start_updates(self, batch_count: int, stats: ActorStats) -> None:
        self._learner.start_updates(batch_count, stats)

    def fetch_state(self, stats: ActorStats) -> None:
        self._learner.fetch_state(stats)

    def start_evaluation(self, evaluation_number: int) -> None:
        self._actors.request_evaluation(evaluation_number)

    def wait_for_events(self, is_interrupted: InterruptCheck) -> list[Event]:
        try:
            self._poll_processes(0 if self._events else _POLL_SECONDS)
        except (InputError, TrainingError) as error:
            self._events.append(RunFailed(error))
        events = self._events.copy()
        self._events.clear()
        return events

    def get_shard_sources(self, high_water_marks: HighWaterMarks) -> list[ShardSource]:
        return self._shards.get_shard_sources(high_water_marks)

    def _poll_processes(self, timeout: float) -> None:
        self.supervisor.client.raise_if_failed()
        self.supervisor.poll_calls(timeout)
        if (now := read_active_seconds()) - self._supervised_at < _POLL_SECONDS:
            return
        self._supervised_at = now
        self.supervisor.kill_closed_actors()
        self.supervisor.detect_hangs()
        self._shards.send_heartbeats()
        self._learner.send_heartbeat()
        self._actors.poll_evaluation()
        if not self._is_private and now - self._nodes_refreshed_at > _NODE_REFRESH_SECONDS:
            self._nodes_refreshed_at, actors = now, self._actors
            # Actors with fractional CPUs are restarted with whole ones once more nodes join.
            cpus = max(
                actors.resource_request.cpus,
                compute_actor_cpus(self._setup, self.supervisor.client.run(list_alive_nodes)),
            )
            actors.resource_request = actors.resource_request._replace(cpus=cpus)
        self._scheduler.schedule_processes()


@contextmanager
def start_ray_runtime(
    setup: Setup, state: LearnerState, incarnations: int, snapshot_store: ReplaySnapshotStore
) -> Iterator[RayRuntime]:
    is_private = will_start_private_ray(setup.address)
    with connect(setup.address, setup.config.cluster) as client:
        runtime = RayRuntime(client, setup, state, incarnations, snapshot_store, is_private)
        try:
            runtime.start()
            yield runtime
        finally:
            runtime.close(is_interrupted=isinstance(sys.exception(), KeyboardInterrupt))
