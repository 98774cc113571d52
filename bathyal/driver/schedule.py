"""When a run evaluates and saves. Step and episode periods use the whole run's counters."""

import math
from typing import NamedTuple

from bathyal.config import Config
from bathyal.runs.progress import Progress

_FIRST_SAVE_SECONDS = 15.0


class EvaluationRequest(NamedTuple):
    env_steps: int
    episodes: int
    step_multiple: int  # the latest multiple of eval.every_steps that was evaluated
    episode_multiple: int


class _Multiples:
    """The multiples of `period` after `last`. A period of 0 has none."""

    def __init__(self, period: int, last: int, count: int) -> None:
        self._period = period
        # A resumed run catches up on at most one missed multiple: the period may have changed.
        self.last = max(last // period, count // period - 1) * period if period else count

    def count_until_next(self, count: int) -> float:
        return self.last + self._period - count if self._period else math.inf

    def advance_if_reached(self, count: int) -> None:
        if self.count_until_next(count) <= 0:
            self.last += self._period


class Schedule:
    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self._progress = progress
        steps, episodes = progress.env_steps, progress.episodes
        self._eval_steps = _Multiples(config.eval.every_steps, progress.eval_step_multiple, steps)
        self._eval_episodes = _Multiples(
            config.eval.every_episodes, progress.eval_episode_multiple, episodes
        )
        self._evaluated_seconds = progress.seconds
        self.record_checkpoint()

    @property
    def steps_until_due(self) -> float:
        counters = self._eval_steps, self._checkpoint_steps
        return min(counter.count_until_next(self._progress.env_steps) for counter in counters)

    @property
    def episodes_until_due(self) -> float:
        return self._eval_episodes.count_until_next(self._progress.episodes)

    @property
    def is_at_multiple(self) -> bool:
        return min(self.steps_until_due, self.episodes_until_due) <= 0

    @property
    def is_counted_evaluation_due(self) -> bool:
        steps = self._eval_steps.count_until_next(self._progress.env_steps)
        return min(steps, self.episodes_until_due) <= 0

    @property
    def is_timed_evaluation_due(self) -> bool:
        elapsed = self._progress.seconds - self._evaluated_seconds
        return 0 < self._config.eval.every_seconds <= elapsed

    @property
    def is_timed_checkpoint_due(self) -> bool:
        """The interval starts short, and doubles until it reaches checkpoint.every_seconds."""
        saved_at = self._saved_seconds
        interval = min(self._config.checkpoint.every_seconds, max(saved_at, _FIRST_SAVE_SECONDS))
        return 0 < interval <= self._progress.seconds - saved_at

    def start_evaluation(self) -> EvaluationRequest:
        """Advance each period by one multiple, so that no multiple is skipped."""
        steps, episodes = self._progress.env_steps, self._progress.episodes
        self._eval_steps.advance_if_reached(steps)
        self._eval_episodes.advance_if_reached(episodes)
        return EvaluationRequest(steps, episodes, self._eval_steps.last, self._eval_episodes.last)

    def finish_evaluation(self, request: EvaluationRequest) -> None:
        self._evaluated_seconds = self._progress.seconds
        self._progress.eval_step_multiple = request.step_multiple
        self._progress.eval_episode_multiple = request.episode_multiple

    def record_checkpoint(self) -> None:
        self._saved_seconds, steps = self._progress.seconds, self._progress.env_steps
        self._checkpoint_steps = _Multiples(self._config.checkpoint.every_steps, steps, steps)
