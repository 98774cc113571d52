"""Small environments with known optimal values."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Counter(gymnasium.Env):
    """Observes its step count. Ends after `length` steps, or never if that is 0."""

    def __init__(self, length=0, rewards=(1.0,), ending="truncated", reuse=False):
        self.observation_space = Box(0, np.inf, (1,), np.float32)
        self.action_space = Discrete(2)
        self.length, self.rewards, self.ending, self.reuse = length, rewards, ending, reuse
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.count
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.rewards[self.count % len(self.rewards)]
        self.count += 1
        is_done = self.count == self.length
        terminated, truncated = self.ending != "truncated", self.ending != "terminated"
        return self.observe(), reward, is_done and terminated, is_done and truncated, {}


class OneState(Counter):
    def observe(self):
        return np.ones(1, np.float32)


class Tagged(gymnasium.Env):
    """Observes (a random tag for the episode, its step count). The reward is the tag."""

    def __init__(self, shortest=1, longest=9):
        self.observation_space = Box(0, np.inf, (2,), np.float32)
        self.action_space = Discrete(4)
        self.lengths = (shortest, longest + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.count = np.float32(self.np_random.random()), 0
        self.length = self.np_random.integers(*self.lengths)
        return np.array([self.tag, 0], np.float32), {}

    def step(self, action):
        self.count += 1
        observation = np.array([self.tag, self.count], np.float32)
        return observation, float(self.tag), bool(self.count == self.length), False, {}


class Faulty(Tagged):
    """Fails at step `at`. With `once`, only the env that creates that file fails."""

    def __init__(self, fault, at, once=""):
        super().__init__()
        self.fault, self.steps_left, self.once = fault, at, once

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps_left -= 1
        if self.steps_left or (self.once and Path(self.once).exists()):
            return observation, reward, *rest
        if self.once:
            Path(self.once).touch()
        match self.fault:
            case "reward":
                reward = np.nan
            case "observation":
                observation[0] = np.nan
            case "exit":
                os._exit(1)
            case "hang":
                time.sleep(600)
            case "raise":
                raise KeyError("a bug in the env")
        return observation, reward, *rest


class Sampled(gymnasium.Env):
    """Random observations from any space. Only the space's first action is rewarded."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        reward = float(action == self.action_space.start)
        return self.observation_space.sample(), reward, self.count == 5, False, {}


class Aim(gymnasium.Env):
    """One step, whose reward grows as a continuous action nears BEST."""

    BEST = np.array([[3.0], [-1.5]])
    observation_space = Box(-1, 1, (1,))
    action_space = Box(np.float32([[0], [-2]]), np.float32([[4], [0]]))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), -np.abs(action - self.BEST).sum(), True, False, {}


class Slow(Counter):
    def __init__(self, seconds):
        super().__init__(length=10)
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


for toy in (Counter, OneState, Tagged, Faulty, Slow):
    gymnasium.register(f"{toy.__name__}-v0", toy, disable_env_checker=True)


def dropout_torso(shape):
    from torch import nn

    return nn.Sequential(nn.Linear(*shape, 8), nn.Dropout())


def sleepy_torso(shape):
    """Makes each update take a second."""
    import torch

    layers = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    layers.register_forward_hook(lambda *_: time.sleep(torch.is_grad_enabled()))
    return layers


class CountingTorso:
    """A user's torso with a side effect."""

    training_calls = 0

    def __new__(cls, shape):
        import torch

        def count(*_):
            cls.training_calls += torch.is_grad_enabled()

        layer = torch.nn.Linear(*shape, 8)
        layer.register_forward_hook(count)
        return layer


def read_mask(env, info):
    has_method = env.has_wrapper_attr("action_masks")
    return env.get_wrapper_attr("action_masks")() if has_method else info.get("action_mask")


def run_episode(policy, env, seed=0):
    """The return of a loaded policy on a bare env."""
    episode, total, is_done = policy.start_episode(), 0.0, False
    observation, info = env.reset(seed=seed)
    while not is_done:
        action = episode.act(observation, read_mask(env, info))
        observation, reward, terminated, truncated, info = env.step(action)
        total, is_done = total + reward, terminated or truncated
    return total


class Panel(gymnasium.Env):
    """Has Dict keys that are not sorted, and masks its last action through a method."""

    observation_space = gymnasium.spaces.Dict([("time", Box(0, 9, (1,))), ("cue", Discrete(2))])
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = float(action == self.cue) + 2.0 * (action == 2), self.time + 1
        return self.observe(), reward, self.time == 6, False, {}

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return {"time": np.float32([self.time]), "cue": self.cue}

    def action_masks(self):
        return [1, 1, 0]


gymnasium.register("Panel-v0", Panel)
