"""The interface between the training loop and a runtime: jobs and their events."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from bathyal.actors.actor import ActorReport, StepBudget
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.envs.task import Task
from bathyal.learner.learner import ActorStats, LearnerReport, LearnerState
from bathyal.replay.rows import RowFormat
from bathyal.replay.shard import HighWaterMarks
from bathyal.runs.replay_snapshots import ShardSource
from bathyal.utils.seeding import Stream, make_generator


class ChunkCollected(NamedTuple):
    slot: int
    reserved_steps: int
    report: ActorReport | None  # None if the job was lost
    pending_updates: int = 0  # in the learner's running job


class UpdatesCompleted(NamedTuple):
    reserved_batches: int
    report: LearnerReport


class StateFetched(NamedTuple):
    state: LearnerState | None  # None if the job was lost


class EvaluationCompleted(NamedTuple):
    weights: Weights
    returns: list[float]
    blocked_seconds: float = 0.0  # for which it blocked training


class WorkerLost(NamedTuple):
    """A process was lost, and the runtime is already replacing it."""

    part: str
    node: str | None
    cause: str
    cost: int | None  # None if unknown
    unit: str  # env_steps, rows or updates


class ReplayResized(NamedTuple):
    """A shard was lost or restored."""

    rows: int  # in the serving shards


class LogMessage(NamedTuple):
    text: str


class RunFailed(NamedTuple):
    """An error that a retry would not fix."""

    error: BaseException


InterruptCheck = Callable[[], bool]
Event = (
    ChunkCollected
    | UpdatesCompleted
    | StateFetched
    | EvaluationCompleted
    | WorkerLost
    | ReplayResized
    | LogMessage
    | RunFailed
)


class Runtime(Protocol):
    @property
    def incarnations(self) -> int:
        """The number of actors started in the whole run, across resumes."""

    @property
    def has_learner(self) -> bool: ...

    def restore_replay(self) -> int:
        """Restore the shards from the replay snapshot, and return their total row count."""

    def find_idle_actor(self) -> int | None: ...

    def start_collection(self, slot: int, budget: StepBudget) -> None: ...

    def start_updates(self, batch_count: int, stats: ActorStats) -> None: ...

    def fetch_state(self, stats: ActorStats) -> None:
        """Call only while the learner has no other job."""

    def start_evaluation(self, evaluation_number: int) -> None:
        """Evaluate the current weights. At most one evaluation may be pending."""

    def wait_for_events(self, is_interrupted: InterruptCheck) -> list[Event]:
        """Return the pending events, possibly none. Returns soon once `is_interrupted()`."""

    def get_shard_sources(self, high_water_marks: HighWaterMarks) -> list[ShardSource]: ...


def extract_actor_stats(report: ActorReport) -> ActorStats:
    return ActorStats(report.max_reward, report.statistic, report.has_positive_reward)


def get_shard_arguments(
    config: Config, task: Task, epoch: int, shard_index: int, generation: int = 0
) -> tuple[int, float, RowFormat, np.random.Generator, int]:
    """Return the arguments of `Shard`. `epoch` differs between resumes."""
    replay = config.replay
    return (
        (replay.capacity + shard_index) // replay.shards,
        replay.priority_exponent,
        RowFormat(task.stack, config.agent.discount, config.agent.reward_clip),
        make_generator(config.seed, Stream.SHARD, epoch, shard_index + generation * replay.shards),
        generation,
    )
