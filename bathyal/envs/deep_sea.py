"""Deep Sea (Osband et al., 2018), with the dynamics and action maps of bsuite."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

MAX_SIZE = 1000


def make_action_map(size: int, mapping_seed: int, axes: int) -> np.ndarray:
    """Return, for each position, which of two actions advances."""
    if not isinstance(size, int | np.integer) or not 1 <= size <= MAX_SIZE:
        raise ValueError(f"size must be an integer from 1 to {MAX_SIZE}, got {size!r}")
    if not isinstance(mapping_seed, int | np.integer):
        # None would give each actor a different problem.
        raise ValueError(f"mapping_seed must be an integer, got {mapping_seed!r}")
    return np.random.RandomState(mapping_seed).binomial(1, 0.5, (size,) * axes)


class DeepSea(gymnasium.Env[Any, Any]):
    """The agent descends one row per step. Only moving right at every step, at a small cost, wins.

    The observation is the cell, `row * size + column`, or `size ** 2` after the last step.
    `mapping_seed` fixes which action means "right" in each cell.
    """

    metadata = {"render_modes": [], "solved_share": 0.1}  # noqa: RUF012

    def __init__(self, size: int = 10, mapping_seed: int = 42, stochastic: bool = False) -> None:
        self._right_actions = make_action_map(size, mapping_seed, axes=2)
        if stochastic not in (True, False):
            raise ValueError(f"stochastic must be true or false, got {stochastic!r}")
        self.observation_space = Discrete(size * size + 1)
        self.action_space = Discrete(2)
        self.size = size
        self._stochastic = stochastic
        self._row = self._column = 0

    @property
    def cell(self) -> tuple[int, int] | None:
        return (self._row, self._column) if self._row < self.size else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        size, last_index = self.size, self.size - 1
        goes_right = bool(action == self._right_actions[self._row, self._column])
        is_success = goes_right and self._column == last_index
        reward = float(is_success)
        if self._stochastic and self._row == last_index and self._column in (0, last_index):
            reward += self.np_random.normal()
        if goes_right:
            reward -= 0.01 / size
            if not self._stochastic or self.np_random.random() > 1 / size:
                self._column = min(self._column + 1, last_index)
        else:
            self._column = max(self._column - 1, 0)
        self._row += 1
        if self._row == size:
            return size * size, reward, True, False, {"is_success": is_success}
        return self._row * size + self._column, reward, False, False, {}
