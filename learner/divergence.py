"""Detects values that are far larger than the rewards and priors allow."""

import torch
from torch import Tensor

from bathyal.agents.base import Agent, Batch, use_evaluation_mode
from bathyal.errors import TrainingError

LIMITS_KEY = "divergence/limits"

_PROBE_ROWS = 32
_MAX_HORIZON = 10_000  # steps, where the discount is 1
# A converging run overshoots temporarily, so a value must exceed its bound by these factors.
_PRIOR_FACTOR, _RETURN_FACTOR = 30, 3


class DivergenceMonitor:
    """A check modifies no state, so the timing of checkpoints cannot affect a run."""

    def __init__(self, agent: Agent, discount: float) -> None:
        # In scaled reward: the largest value in the run's first batch, or 0 before that batch,
        # and the largest non-terminal reward. Both are checkpointed.
        self.limits = torch.zeros(2, dtype=torch.float64)
        self._agent = agent
        self._horizon = 1 / max(1 - discount, 1 / _MAX_HORIZON)

    def record_initial_values(self, batch: Batch) -> None:
        if not self.limits[0]:
            self.limits[0] = max(1.0, self.measure_values(batch)[0].item())

    def record_step_reward(self, raw_magnitude: float) -> None:
        self.limits[1:].clamp_(min=raw_magnitude * self._agent.reward_scale.item())

    def measure_values(self, batch: Batch) -> Tensor:
        """[2], on the agent's device: the largest |value| of an action taken, and |prior|."""
        rows = slice(None, None, max(1, len(batch.action) // _PROBE_ROWS))
        observation = batch.obs_tm1[rows]
        with use_evaluation_mode(self._agent.modules()):
            values = self._agent.q_values(observation).mean(1)  # [B, A]
            prior = self._agent.measure_prior(observation)
        taken_values = (
            values if self._agent.continuous else values.gather(1, batch.action[rows, None])
        )
        return torch.stack([taken_values.abs().max().float(), prior])

    def check_values(self, update: int, max_value: float, max_prior: float) -> None:
        initial_value, step_reward = self.limits.tolist()
        max_return = self._horizon * (step_reward + self._agent.max_step_bonus)
        limit = _PRIOR_FACTOR * max(initial_value, max_prior) + _RETURN_FACTOR * max_return
        if max_value > limit:
            raise make_divergence_error(
                update,
                f"|Q| reached {max_value:.3g} in scaled reward, above the limit of "
                f"{limit:.3g} derived from the rewards and priors",
            )


def make_divergence_error(update: int, cause: str) -> TrainingError:
    return TrainingError(
        f"learner, update {update}: the values diverged: {cause}; these weights were not saved. "
        "Resume with a lower learner.learning_rate, a higher learner.target_period or a finite "
        "learner.max_grad_norm"
    )
