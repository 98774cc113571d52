"""Small environments whose true values are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


def encode_states(encoding, state_count):
    """The observation space, and the observation of each state."""
    if encoding == "index":
        return Discrete(state_count), list(range(state_count))
    if encoding == "vector":
        return Box(0, 1, (1,)), np.linspace(0.25, 0.75, state_count, dtype=np.float32)[:, None]
    observations = np.eye(16, dtype=np.float32)[:state_count]
    if encoding == "two_hot":  # after the first state
        observations[1:, -1] = 1
    return Box(0, 1, (16,)), observations


class RareRewardEnv(gymnasium.Env):
    """After `delay` steps, action 0 has reward 0.15, and action 1 has reward 1 every tenth time."""

    action_space = Discrete(2)

    def __init__(self, encoding, delay=0):
        self.observation_space, self.observations = encode_states(encoding, delay + 1)
        self.attempt_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.observations[0], {}

    def step(self, action):
        if self.state < len(self.observations) - 1:
            self.state += 1
            return self.observations[self.state], 0.0, False, False, {}
        self.attempt_count += action
        reward = float(self.attempt_count % 10 == 5) if action else 0.15
        return self.observations[self.state], reward, True, False, {}


class SensorEnv(gymnasium.Env):
    """One-step episodes, rewarded if the action identifies the reading, which is 0 or `unit`.

    With `after_success`, feature 1 is 0 until 16 consecutive actions were correct, which a random
    policy rarely achieves. It then replaces feature 0, and is -`unit` or `unit`.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def __init__(self, unit, after_success=False):
        self.unit = unit
        self.after_success = after_success
        self.correct_count = 0

    def make_observation(self, correct_action, is_late):
        if is_late:
            return np.float32([0.5, self.unit * (2 * correct_action - 1)])
        return np.float32([correct_action * (1 if self.after_success else self.unit), 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.correct_action = int(self.np_random.integers(2))
        return self.make_observation(
            self.correct_action, self.after_success and self.correct_count >= 16
        ), {}

    def step(self, action):
        is_correct = action == self.correct_action
        self.correct_count = self.correct_count + 1 if is_correct or self.correct_count >= 16 else 0
        return self.make_observation(0, False), float(is_correct), True, False, {}


class CorridorEnv(gymnasium.Env):
    """Action 0 advances, and the last position has reward 1. The other actions are self-loops."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4)

    def __init__(self, idle_reward=0.0):
        self.idle_reward = idle_reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.position += action == 0
        self.step_count += 1
        is_goal = bool(self.position == 4)
        reward = float(is_goal) if action == 0 else self.idle_reward
        return np.float32([self.position / 4]), reward, is_goal, self.step_count == 30, {}
