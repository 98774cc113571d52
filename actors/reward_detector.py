"""Detects a run's first reward, including in tasks whose rewards are all negative."""

from bathyal.envs.batch import StepResult

_WARMUP_STEPS = 1000
_MAX_DISTINCT_COSTS = 100


class RewardDetector:
    def __init__(self) -> None:
        self._step_count = 0
        self._step_rewards: set[float] = set()  # of steps that did not end an episode
        self._terminates_early = False

    @property
    def is_shaped(self) -> bool:
        """More than `_MAX_DISTINCT_COSTS` distinct step rewards indicate a shaped reward."""
        return len(self._step_rewards) > _MAX_DISTINCT_COSTS

    def detect_reward(self, result: StepResult) -> bool:
        self._step_count += len(result.reward)
        if not self.is_shaped:
            self._step_rewards.update(result.reward[~result.done].tolist())
        if result.reward.max() > 0:
            return True
        if result.reports_success:
            return bool(result.success.any())
        return result.final is not None and self._has_reached_goal(result)

    def _has_reached_goal(self, result: StepResult) -> bool:
        """If every step has a cost, a termination may be either the goal or a failure.

        A failure costs more than a step, or occurs early in a task with step costs below 1.
        """
        max_step_reward = max(self._step_rewards, default=0)
        ends_without_penalty = bool((result.reward[result.terminated] >= max_step_reward).any())
        if self._step_count <= _WARMUP_STEPS:
            self._terminates_early |= bool(result.terminated.any())
            return False
        is_termination_goal = max_step_reward <= -1 or (
            max_step_reward < 0 and not self._terminates_early
        )
        return ends_without_penalty and is_termination_goal and not self.is_shaped
