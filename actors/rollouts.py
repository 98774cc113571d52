"""Rollouts that are not stored in replay: calibration and evaluation."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from bathyal.agents.base import Agent
from bathyal.agents.rules import select_actions
from bathyal.config import EvalConfig
from bathyal.envs.batch import (
    ObservationBatch,
    StepResult,
    draw_random_actions,
    reset_envs,
    step_envs,
)
from bathyal.envs.source import EnvSource
from bathyal.errors import log_notice
from bathyal.utils.seeding import Stream, make_generator
from bathyal.utils.timing import start_timer

_MAX_EVALUATION_ENVS = 16
_CALIBRATION_SECONDS, _MIN_CALIBRATION_STEPS = 20.0, 32
_MIN_STEPS_BEFORE_TIMEOUT = 1000  # so that a slow env gets the same score as a fast one


class Rollout(NamedTuple):
    observations: np.ndarray  # [T + 1, ...]
    rewards: np.ndarray  # [T]
    done: np.ndarray  # [T]


def collect_random_rollout(source: EnvSource, seed: int, steps: int) -> Rollout:
    """Step one env with uniformly random valid actions. A slow env stops before `steps`."""
    rng, results = make_generator(seed, Stream.CALIBRATION), list[StepResult]()
    with closing(source.make_batch(1)) as envs:
        batches = [reset_envs(envs, rng, "calibration actor, step 0")]
        is_expired = start_timer(_CALIBRATION_SECONDS)
        while len(batches) < steps and (len(batches) < _MIN_CALIBRATION_STEPS or not is_expired()):
            action = draw_random_actions(envs.task, batches[-1].action_mask, rng)
            results.append(step_envs(envs, action, f"calibration actor, step {len(batches)}"))
            batches.append(results[-1].current)
    return Rollout(
        np.concatenate([batch.observation for batch in batches]),
        np.array([result.reward[0] for result in results]),
        np.array([result.done[0] for result in results], bool),
    )


class Evaluation:
    """Each env runs a fixed number of episodes, so short episodes are not over-represented.

    Only Atari envs run in parallel. Any other env may carry state between episodes, such as its
    index in a list of cases, so one instance runs all episodes.
    """

    _batch: ObservationBatch

    def __init__(
        self,
        agent: Agent,
        source: EnvSource,
        settings: EvalConfig,
        rng: np.random.Generator,
        threads: int = 1,
    ) -> None:
        max_env_count = min(settings.episodes, _MAX_EVALUATION_ENVS)
        env_count = max_env_count if source.atari_game else 1
        self.cut_episodes = 0  # by eval.max_steps or eval.max_seconds
        self._agent = agent
        self._settings = settings
        self._round_seconds = settings.max_seconds * env_count / max_env_count
        self._rng = rng
        self._envs = source.make_batch(env_count, threads)
        self._returns: list[float] = []
        self._round_returns, self._is_running = np.zeros(env_count), np.zeros(env_count, bool)
        self._round_steps, self._needs_reset, self._has_timed_out = 0, True, False

    def run_episodes(self, interrupted: Callable[[], bool] = bool) -> list[float] | None:
        """Continue the evaluation. Return each episode's raw return, or None if interrupted."""
        while self._remaining_episodes:
            if interrupted():
                return None
            if not self._round_steps:
                self._start_round()
            observation, action_mask = self._batch
            actions = select_actions(self._agent, observation, action_mask, self._settings.policy)
            result = step_envs(self._envs, actions, f"evaluation, step {self._round_steps + 1}")
            self._batch = result.current
            self._round_returns += np.where(self._is_running, result.reward, 0)
            self._is_running &= ~result.done
            self._round_steps += 1
            if not self._is_running.any() or self._should_truncate_round():
                self._returns += self._round_returns[: self._remaining_episodes].tolist()
                self.cut_episodes += int(self._is_running.sum())
                self._round_steps, self._needs_reset = 0, not result.done.all()
        return self._returns

    def describe_progress(self) -> str:
        completed_count = len(self._returns) + bool(self._round_steps) * int(
            (~self._is_running[: self._remaining_episodes]).sum()
        )
        return (
            f"{completed_count} of {self._settings.episodes} episodes have ended "
            f"after {self._round_steps:,} steps"
        )

    def take_rooms(self) -> set[str]:
        return self._envs.take_visit_stats().rooms

    def close(self) -> None:
        self._envs.close()

    @property
    def _remaining_episodes(self) -> int:
        return self._settings.episodes - len(self._returns)

    def _should_truncate_round(self) -> bool:
        if self._round_steps >= _MIN_STEPS_BEFORE_TIMEOUT and self._is_round_expired():
            if not self._has_timed_out:
                log_notice(
                    f"An evaluation was cut off after {self._round_steps:,} steps "
                    f"(eval.max_seconds={self._settings.max_seconds:g})"
                )
            self._has_timed_out = True
            return True
        return self._round_steps == self._settings.max_steps

    def _start_round(self) -> None:
        if self._needs_reset:  # an env resets automatically when its episode ends
            self._batch = reset_envs(self._envs, self._rng, "evaluation, step 0")
        self._is_round_expired = start_timer(self._round_seconds)
        self._round_returns[:] = 0
        self._is_running = np.arange(len(self._round_returns)) < self._remaining_episodes
