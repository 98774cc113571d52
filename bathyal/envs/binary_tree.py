"""The binary tree of Janz et al. (2019)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from bathyal.envs.deep_sea import make_action_map


class BinaryTree(gymnasium.Env[Any, Any]):
    """At each of `size` junctions one action ends the episode. Passing all gives a reward of 1.

    Junction j is state 2j, and its dead end is 2j + 1. `mapping_seed` fixes the safe actions.
    """

    def __init__(self, size: int = 20, mapping_seed: int = 42) -> None:
        self._safe_actions = make_action_map(size, mapping_seed, axes=1)
        self.observation_space = Discrete(2 * size + 1)
        self.action_space = Discrete(2)
        self._junction = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._junction = 0
        return 0, {}

    def step(self, action: int | np.integer) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if action != self._safe_actions[self._junction]:
            return 2 * self._junction + 1, 0.0, True, False, {"is_success": False}
        self._junction += 1
        if self._junction == len(self._safe_actions):
            return 2 * self._junction, 1.0, True, False, {"is_success": True}
        return 2 * self._junction, 0.0, False, False, {}
