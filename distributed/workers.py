"""Ray transport around the actor and the learner. Contains no learning logic."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import ray
import torch

from bathyal.actors.actor import Actor, ActorReport, StepBudget
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.distributed.remote_shards import RemoteShards, ShardList
from bathyal.learner.learner import ActorStats, Learner, LearnerReport, LearnerState
from bathyal.networks.cuda import find_unusable_gpu
from bathyal.runtime.evaluator import Evaluator
from bathyal.runtime.protocol import EvaluationCompleted
from bathyal.settings.resolve import Setup
from bathyal.utils.timing import Stopwatch, start_timer

_ACTOR_JOB_SECONDS = 2.0
_LEARNER_JOB_SECONDS = 0.5  # after a signal, the checkpoint may have to wait for two of these


class PublishedWeights(NamedTuple):
    """Weights are put in the object store once; the driver forwards only the reference."""

    version: int
    reference: Any


def _start_job_timer(config: Config, max_seconds: float = _ACTOR_JOB_SECONDS) -> Callable[[], bool]:
    """Jobs return partial results early, so that a timeout means a hang and not a slow env."""
    return start_timer(min(max_seconds, config.cluster.timeout_seconds / 8))


def _put_weights(weights: Weights) -> PublishedWeights:
    return PublishedWeights(weights.version, ray.put(weights))


def make_remote_shards(config: Config) -> RemoteShards:
    # The supervisor's timeout is shorter, and killing a hung shard unblocks these calls.
    return RemoteShards(config.replay.shards, config.cluster.startup_seconds)


class ActorWorker:
    def __init__(self, setup: Setup, slot: int, incarnation: int) -> None:
        torch.set_num_threads(1)
        config = setup.config
        self._shards = make_remote_shards(config)
        self._setup = setup
        envs = setup.source.make_batch(config.actors.envs, config.actors.threads)
        self._actor = Actor(config, envs, slot, incarnation, [self._shards.insert])
        self._evaluator = Evaluator(setup, config.actors.threads)
        if slot == 0:  # evaluations go to this slot first
            self._evaluator.start_process()

    def collect_chunk(
        self, shard_list: ShardList | None, budget: StepBudget, new_weights: Weights | None
    ) -> tuple[ActorReport, dict[int, int]]:
        self._shards.update_shard_list(shard_list)
        self._shards.insert_counts.clear()
        report = self._actor.collect_chunk(
            budget, new_weights, _start_job_timer(self._setup.config)
        )
        return report, self._shards.insert_counts

    def poll_evaluation(
        self, evaluation_number: int, weights: Weights | None
    ) -> EvaluationCompleted | None:
        """Start evaluating `weights`, or continue if they are None. Returns None until done."""
        if weights:
            self._evaluator.start_evaluation(weights, evaluation_number)
        result = self._evaluator.poll_result(_start_job_timer(self._setup.config))
        return result and result._replace(blocked_seconds=0.0)  # training was not blocked

    def close(self) -> None:
        with closing(self._evaluator):
            self._actor.close()


class LearnerWorker:
    def __init__(
        self, setup: Setup, state: LearnerState, unsaved_stats: ActorStats, thread_count: int
    ) -> None:
        torch.set_num_threads(thread_count)
        config = self._config = setup.config
        self._shards = make_remote_shards(config)
        exchanges = self._shards.get_exchanges()
        self._learner = Learner(config, setup.task, exchanges, state, remote_shards=True)
        self._learner.absorb_stats(unsaved_stats)
        self._update_lock = threading.Lock()

    def describe_device(self, is_auto: bool) -> tuple[str, str | None]:
        """Return the learner's device and, if `is_auto`, why this node's GPU is unusable."""
        return str(self._learner.device), find_unusable_gpu() if is_auto else None

    def publish_weights(self) -> PublishedWeights:
        return _put_weights(self._learner.copy_weights()())

    def run_updates(
        self, shard_list: ShardList | None, stats: ActorStats, batch_count: int
    ) -> tuple[LearnerReport, PublishedWeights]:
        """With a GPU, Ray runs two calls concurrently: one updates while the other publishes."""
        with self._update_lock:
            self._shards.update_shard_list(shard_list)
            is_time_up = _start_job_timer(self._config, _LEARNER_JOB_SECONDS)
            report = self._learner.run_updates(batch_count, stats, is_time_up)
            stopwatch, get_weights = Stopwatch(), self._learner.copy_weights()
        published = _put_weights(get_weights())
        stopwatch.record_lap("publish")
        return report._replace(seconds=report.seconds | stopwatch.seconds), published

    def get_state(self, shard_list: ShardList | None, stats: ActorStats) -> LearnerState:
        self._shards.update_shard_list(shard_list)
        return self._learner.get_state(stats)
