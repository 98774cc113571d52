"""The learner: optimiser, target network and weight snapshots around an agent's loss."""

import copy
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bathyal.agents import make_agent
from bathyal.agents.base import Arrays, Batch
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.envs.task import Task
from bathyal.learner.adam import Adam
from bathyal.learner.device_transfer import CudaTransfer, DeviceTransfer
from bathyal.learner.divergence import LIMITS_KEY, DivergenceMonitor, make_divergence_error
from bathyal.learner.prefetcher import PackedBatch, Prefetcher
from bathyal.learner.reward_scale import PENDING_SCALE_KEY, RewardScale
from bathyal.networks.device import select_device, set_precision
from bathyal.replay.rewards import RewardStats
from bathyal.replay.sampler import Exchange, RowsMissingError, Sampler
from bathyal.utils.machine import count_usable_cores
from bathyal.utils.seeding import Stream, make_generator
from bathyal.utils.timing import Seconds, Stopwatch

# Batch groups that are sampled before the newest priorities are known.
_DEFAULT_PREFETCH_DEPTH, _MAX_PREFETCH_DEPTH = 2, 8
_UNIFORM_FRACTION = 0.25  # of prioritized samples; its reciprocal bounds an importance weight
_CHECK_PERIOD = 500  # updates between divergence checks; each copy_weights call also checks


class ActorStats(NamedTuple):
    """Statistics of the chunks that actors have reported since the previous `absorb_stats`."""

    max_reward: float = 0.0
    statistic: Arrays | None = None
    has_positive_reward: bool = False

    def merge_with(self, other: "ActorStats") -> "ActorStats":
        max_reward = max(self.max_reward, other.max_reward)
        total = self.statistic or other.statistic
        if self.statistic and other.statistic:
            total = {name: value + other.statistic[name] for name, value in self.statistic.items()}
        return ActorStats(max_reward, total, self.has_positive_reward or other.has_positive_reward)


class LearnerReport(NamedTuple):
    updates: int
    mean_loss: float
    mean_td_error: float
    sample_age: float
    seconds: Seconds


EMPTY_STATS = ActorStats()
NO_UPDATES = LearnerReport(0, math.nan, math.nan, math.nan, {})


class LearnerState(NamedTuple):
    weights: Weights
    training: Arrays  # target network and optimiser; empty in a new run


class Learner:
    def __init__(
        self,
        config: Config,
        task: Task,
        shards: Sequence[Exchange],
        state: LearnerState,
        remote_shards: bool = False,
    ) -> None:
        settings = self._settings = config.learner
        self.device = select_device(settings.device)
        self.updates = state.weights.version
        self.agent = make_agent(config.agent, task, fast_paths=settings.fast_paths)
        self.agent.to(self.device).train()
        self.agent.load_weights(state.weights.arrays)
        set_precision(self.agent, settings.precision, self.device)
        self.target = self.agent
        if settings.target_period:
            self.target = copy.deepcopy(self.agent)
            for module in self.target.get_deterministic_modules():
                module.training = False
        self._trainable_parameters = {
            name: parameter
            for name, parameter in self.agent.named_parameters()
            if parameter.requires_grad
        }
        self._optimiser = Adam(
            self._trainable_parameters,
            settings.learning_rate,
            settings.adam_epsilon,
            settings.fast_paths,
        )
        self._divergence_monitor = DivergenceMonitor(self.agent, config.agent.discount)
        # A repeated action may receive a reward of 1 at each of its steps.
        min_unit = config.env.action_repeat * (config.agent.reward_scaling == "shrink")
        self._reward_scale = RewardScale(self.agent.reward_scale, min_unit)
        for name, tensor in self._get_training_tensors().items():
            if name in state.training:  # a new run has none, and a resumed one may gain a target
                tensor.copy_(torch.tensor(state.training[name]))
        self._transfer, prefetch_depth = DeviceTransfer(), _DEFAULT_PREFETCH_DEPTH * remote_shards
        if self.device.type == "cuda":
            self._transfer = CudaTransfer(self.device)
            pixel_prefetch_depth = min(count_usable_cores(), _MAX_PREFETCH_DEPTH)
            prefetch_depth = (
                pixel_prefetch_depth if task.kind == "pixels" else _DEFAULT_PREFETCH_DEPTH
            )
        correction = config.replay.importance_exponent if config.replay.priority_exponent else 0
        rng = make_generator(config.seed, Stream.SAMPLER, self.updates)
        self._sampler = Sampler(shards, rng, _UNIFORM_FRACTION * correction)
        self._sampled_rewards = RewardStats()
        self._prefetcher = Prefetcher(config, task, self._sampler, self._transfer, prefetch_depth)
        self._captured_update: tuple[torch.Tensor, Callable[[], torch.Tensor]] | None = None
        self._batch: Batch | None = None  # views of the captured update's input

    def absorb_stats(self, stats: ActorStats) -> None:
        self._reward_scale.update_scale(stats.max_reward, stats.has_positive_reward)
        if stats.statistic:
            self.agent.absorb(stats.statistic)

    def run_updates(
        self,
        batch_count: int,
        stats: ActorStats = EMPTY_STATS,
        interrupted: Callable[[], bool] = bool,
    ) -> LearnerReport:
        self.absorb_stats(stats)
        stopwatch, results = Stopwatch(), []
        pending_updates: deque[Callable[[], np.ndarray]] = deque()
        with suppress(RowsMissingError):  # the remaining batches will be reserved again
            for remaining_batches in range(batch_count, 0, -1):
                packed = self._prefetcher.take_batch(remaining_batches)
                stopwatch.record_lap("sample")
                pending_updates.append(self._start_update(packed))
                if len(pending_updates) > self._transfer.max_pending_updates:
                    results.append(pending_updates.popleft()())
                stopwatch.record_lap("update")
                if interrupted():
                    break
        results += [wait_for_update() for wait_for_update in pending_updates]
        stopwatch.record_lap("update")
        if not results:
            return NO_UPDATES
        means = np.mean(results, axis=0, dtype=float)
        loss, td_error = float(means[0]), float(means[1:].mean())
        return LearnerReport(len(results), loss, td_error, packed.age, stopwatch.seconds)

    def copy_weights(self) -> Callable[[], Weights]:
        """Copy the current weights. The returned function waits, while updates may continue."""
        tensors, version = self.agent.state_dict(), self.updates
        wait_for_download, check_values = (
            self._transfer.download_tensors(list(tensors.values())),
            self._start_divergence_check(),
        )

        def wait_for_weights() -> Weights:
            arrays = wait_for_download()
            if not all(np.isfinite(array).all() for array in arrays):
                raise make_divergence_error(version, "a weight is not finite")
            check_values()
            return Weights(version, dict(zip(tensors, arrays, strict=True)))

        return wait_for_weights

    def get_state(self, stats: ActorStats = EMPTY_STATS) -> LearnerState:
        self.absorb_stats(stats)
        self._sampler.flush_priorities()  # so that the shards' snapshots hold the newest priorities
        tensors = self._get_training_tensors()
        training = dict(
            zip(tensors, self._transfer.download_tensors(list(tensors.values()))(), strict=True)
        )
        return LearnerState(self.copy_weights()(), training)

    def close(self) -> None:
        self._prefetcher.close()
        self._captured_update = None  # references self, so it would keep replay alive

    def _start_update(self, packed: PackedBatch) -> Callable[[], np.ndarray]:
        """The returned function waits, queues the priorities and returns `_run_update`'s output."""
        if self._captured_update is None:
            data = packed.data.clone()
            self._batch = packed.packing.unpack(data)
            self._divergence_monitor.record_initial_values(self._batch)
            self._captured_update = (
                data,
                self.agent.capture_function(partial(self._run_update, self._batch)),
            )
        # On Ray, rows arrive before their actor's report.
        if packed.rewards != self._sampled_rewards:
            self._sampled_rewards = packed.rewards
            self._reward_scale.update_scale(
                packed.rewards.max_magnitude, packed.rewards.has_positive
            )
            self._divergence_monitor.record_step_reward(packed.rewards.max_nonterminal_magnitude)
        data, update = self._captured_update
        data.copy_(packed.data)
        wait_for_download = self._transfer.download_tensors([update()])
        update_index, self.updates = self.updates, self.updates + 1
        if self.target is not self.agent and self.updates % self._settings.target_period == 0:
            self.target.load_state_dict(self.agent.state_dict())
        check_values = None if self.updates % _CHECK_PERIOD else self._start_divergence_check()

        def wait_for_update() -> np.ndarray:
            (result,) = wait_for_download()
            if not math.isfinite(result[0]):
                raise make_divergence_error(update_index, "the loss is not finite")
            if check_values:
                check_values()
            self._sampler.queue_priorities(packed.keys, result[1:])
            return result

        return wait_for_update

    def _start_divergence_check(self) -> Callable[[], None]:
        """The returned function raises if the values on the latest batch have diverged."""
        if self._batch is None:
            return lambda: None
        update_index = self.updates
        wait_for_download = self._transfer.download_tensors(
            [self._divergence_monitor.measure_values(self._batch)]
        )
        return lambda: self._divergence_monitor.check_values(
            update_index, *wait_for_download()[0].tolist()
        )

    @torch.enable_grad()
    def _run_update(self, batch: Batch) -> torch.Tensor:
        """Return [1 + B]: the loss, then the new priorities."""
        assert batch.first_reward is not None
        batch.returns.mul_(self.agent.reward_scale)
        batch.first_reward.mul_(self.agent.reward_scale)
        loss, priorities = self.agent.loss(batch, self.target)
        if self._trainable_parameters and loss.requires_grad:
            loss.backward()
            if math.isfinite(limit := self._settings.max_grad_norm):
                torch.nn.utils.clip_grad_norm_(self._trainable_parameters.values(), limit)
            self._optimiser.step()
        return torch.cat([loss.detach()[None], priorities.detach()])

    def _get_training_tensors(self) -> dict[str, torch.Tensor]:
        target_names = () if self.target is self.agent else self._trainable_parameters
        target = {
            f"target/{name}": self.target.get_parameter(name).detach() for name in target_names
        }
        scalars = {
            PENDING_SCALE_KEY: self._reward_scale.pending_state,
            LIMITS_KEY: self._divergence_monitor.limits,
        }
        return target | self._optimiser.get_state_tensors() | scalars
