"""The serial runtime: jobs run sequentially in this process. Deterministic per seed on CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import repeat

import torch

from bathyal.accel.threads import use_torch_threads
from bathyal.actors.actor import Actor, StepBudget
from bathyal.errors import Stopped
from bathyal.learner.learner import ActorStats, Learner, LearnerState
from bathyal.replay.sampler import make_local_exchange
from bathyal.replay.shard import HighWaterMarks, Shard
from bathyal.runs.replay_snapshots import ReplaySnapshotStore, ShardSource
from bathyal.runtime.evaluator import Evaluator
from bathyal.runtime.protocol import (
    ChunkCollected,
    Event,
    InterruptCheck,
    RunFailed,
    StateFetched,
    UpdatesCompleted,
    extract_actor_stats,
    get_shard_arguments,
)
from bathyal.settings.resolve import Setup
from bathyal.settings.resources import choose_thread_count
from bathyal.utils.machine import count_usable_cores, reuse_freed_memory
from bathyal.utils.seeding import Stream, seed_torch

_POLL_SECONDS = 0.05


class SerialRuntime:
    has_learner = True

    def __init__(
        self,
        setup: Setup,
        state: LearnerState,
        incarnations: int,
        snapshot_store: ReplaySnapshotStore,
    ) -> None:
        config, source, task, _ = self._setup = setup
        self._snapshot_store = snapshot_store
        self.evaluator = Evaluator(setup, torch.get_num_threads())
        self.shards = [
            Shard(*get_shard_arguments(config, task, incarnations, shard_index))
            for shard_index in range(config.replay.shards)
        ]
        self.learner = Learner(
            config, task, [make_local_exchange(shard) for shard in self.shards], state
        )
        envs = source.make_batch(config.actors.envs, torch.get_num_threads())
        self.actor = Actor(config, envs, 0, incarnations, [shard.insert for shard in self.shards])
        self._shares_weights = self.actor.device == self.learner.device
        if self._shares_weights:  # jobs are sequential, so the actor sees no partial update
            self.actor.agent.load_state_dict(self.learner.agent.state_dict(), assign=True)
        self.incarnations = incarnations + 1
        self._is_collecting = self._is_saving = False
        self._jobs: list[Callable[[InterruptCheck], list[Event]]] = []

    def restore_replay(self) -> int:
        for shard_index, chunk, priorities in self._snapshot_store.load_chunks(len(self.shards)):
            self.shards[shard_index].insert(chunk, priorities)
        return sum(map(len, self.shards))

    def find_idle_actor(self) -> int | None:
        return None if self._is_collecting else 0

    def start_collection(self, slot: int, budget: StepBudget) -> None:
        self._is_collecting = True
        self._jobs.append(partial(self._collect_chunk, budget))

    def start_updates(self, batch_count: int, stats: ActorStats) -> None:
        self._jobs.append(partial(self._run_updates, batch_count, stats))

    def fetch_state(self, stats: ActorStats) -> None:
        self._is_saving = True
        self._jobs.insert(0, lambda _: [StateFetched(self.learner.get_state(stats))])

    def start_evaluation(self, evaluation_number: int) -> None:
        self.evaluator.start_evaluation(self.learner.copy_weights()(), evaluation_number)

    def wait_for_events(self, is_interrupted: InterruptCheck = bool) -> list[Event]:
        jobs, self._jobs = self._jobs, []
        is_saving, self._is_saving = self._is_saving, False
        events: list[Event] = []
        with _report_failure(events):
            timeout = 0 if jobs else _POLL_SECONDS
            if not is_saving and (
                evaluation := self.evaluator.poll_result(is_interrupted, timeout)
            ):
                events.append(evaluation)
        return events + [event for job in jobs for event in job(is_interrupted)]

    def get_shard_sources(self, high_water_marks: HighWaterMarks) -> list[ShardSource]:
        """Take the snapshots now, since training continues while a thread writes them."""
        return [
            ShardSource(repeat(shard.take_snapshot(high_water_marks)).__next__, shard.get_chunks)
            for shard in self.shards
        ]

    def _collect_chunk(self, budget: StepBudget, is_interrupted: InterruptCheck) -> list[Event]:
        new_weights, self._is_collecting = None, False
        if self._shares_weights:
            self.actor.weights_version = self.learner.updates
        elif self.actor.weights_version < self.learner.updates:
            new_weights = self.learner.copy_weights()()
        events: list[Event] = []
        report = None
        # Between operations, torch's idle threads would spin and compete with the emulator's.
        thread_limit = use_torch_threads(1) if self._setup.source.atari_game else nullcontext()
        with thread_limit, _report_failure(events):
            report = self.actor.collect_chunk(budget, new_weights, is_interrupted)
        if report:  # immediately, so that checkpoint timing cannot affect the result
            self.learner.absorb_stats(extract_actor_stats(report))
        return [ChunkCollected(0, budget.steps, report), *events]

    def _run_updates(
        self, batch_count: int, stats: ActorStats, is_interrupted: InterruptCheck
    ) -> list[Event]:
        return [
            UpdatesCompleted(
                batch_count, self.learner.run_updates(batch_count, stats, is_interrupted)
            )
        ]


@contextmanager
def _report_failure(events: list[Event]) -> Iterator[None]:
    """For code that leaves the learner intact: the loop saves before it raises the exception."""
    try:
        yield
    except Stopped:
        raise
    except BaseException as error:
        events.append(RunFailed(error))


@contextmanager
def start_serial_runtime(
    setup: Setup, state: LearnerState, incarnations: int, snapshot_store: ReplaySnapshotStore
) -> Iterator[SerialRuntime]:
    with ExitStack() as stack:
        stack.enter_context(
            use_torch_threads(choose_thread_count(setup.task, count_usable_cores()))
        )
        # For a user's torso that uses the global RNG, as dropout does.
        stack.enter_context(seed_torch(setup.config.seed, Stream.TORCH, incarnations))
        reuse_freed_memory()
        runtime = SerialRuntime(setup, state, incarnations, snapshot_store)
        stack.callback(runtime.actor.close)
        stack.callback(runtime.learner.close)
        stack.callback(runtime.evaluator.close)
        runtime.evaluator.start_process()
        yield runtime
