"""Reward magnitudes, which shards report so that the learner has them before it trains."""

from typing import NamedTuple

import numpy as np


class RewardStats(NamedTuple):
    """Statistics of unscaled rewards, after clipping."""

    max_magnitude: float = 0.0
    max_nonterminal_magnitude: float = 0.0  # only these can accumulate over an episode
    has_positive: bool = False

    def merge(self, other: "RewardStats") -> "RewardStats":
        return RewardStats._make(map(max, self, other))


def measure_rewards(steps: np.ndarray, reward_clip: float) -> RewardStats:
    """`steps` holds a chunk's STEP records."""
    magnitudes = np.abs(steps["reward"])
    nonterminal = magnitudes[:-1][steps["terminal"][1:] == 0]
    return RewardStats(
        min(float(magnitudes.max()), reward_clip),
        min(float(nonterminal.max(initial=0)), reward_clip),
        bool(steps["reward"].max() > 0),
    )
