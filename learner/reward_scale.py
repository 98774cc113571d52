"""Scales rewards for the learner. The prior's scale is fixed, so the reward scale adapts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bathyal.agents.base import Arrays

# Stores [1 until the first positive reward and then 0, the max |reward| until then].
PENDING_SCALE_KEY = "reward/waiting"

_SPARSE_FRACTION = 0.25  # min fraction of random steps with zero reward
_SPARSE_HORIZON, _MAX_DENSE_HORIZON = 1000, 30  # steps whose summed |reward| scales to 1


class ScaleEstimate(NamedTuple):
    unit: float  # the raw reward magnitude that scales to 1
    step_cost: float  # in scaled reward; 0 unless most steps have a cost
    state: Arrays  # the initial state of `RewardScale`


def estimate_reward_scale(rewards: np.ndarray, done: np.ndarray, discount: float) -> ScaleEstimate:
    """Estimate the scale from a random rollout.

    Dense rewards sum to values far larger than the prior. If the rollout has only avoidable costs,
    the task presumably has a positive reward that outweighs many of them, and scaling those costs
    up to 1 would stop exploration.
    """
    max_reward, step_rewards = float(np.abs(rewards).max(initial=0)), rewards[~done]
    step_count = max(len(step_rewards), 1)
    is_sparse = (step_rewards == 0).sum() >= _SPARSE_FRACTION * len(step_rewards)
    is_pending = is_sparse and rewards.max(initial=0) <= 0
    mean_magnitude = np.abs(step_rewards).sum() / step_count
    horizon = _SPARSE_HORIZON if is_pending else 1 / max(1 - discount, 1 / _MAX_DENSE_HORIZON)
    unit = max(max_reward, mean_magnitude * horizon) or 1.0
    step_cost = 0.0 if is_sparse else max(-step_rewards.sum() / step_count / unit, 0.0)
    return ScaleEstimate(unit, step_cost, {PENDING_SCALE_KEY: np.array([is_pending, max_reward])})


class RewardScale:
    """1 / max |reward|. Increases only when the first positive reward replaces the estimate."""

    def __init__(self, scale: Tensor, min_unit: float) -> None:
        self.pending_state = torch.zeros(2, dtype=torch.float64)
        self._scale = scale
        self._min_unit = min_unit

    def update_scale(self, max_reward: float, has_positive_reward: bool) -> None:
        state = self.pending_state.numpy()
        if state[0]:
            max_reward = state[1] = max(max_reward, state[1])
            if has_positive_reward:
                state[0] = 0
                self._scale.fill_(invert_unit(max_reward))
        self._scale.clamp_(max=invert_unit(max(max_reward, self._min_unit)))


def invert_unit(unit: float) -> float:
    return 1 / max(unit, 1e-30)
