"""Tasks for the untuned defaults, each with a target mean return."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import FlattenObservation, TransformObservation, TransformReward

from bathyal.envs.deep_sea import DeepSea


class BenchmarkTask(NamedTuple):
    make_env: Callable[[], gymnasium.Env]
    target: float
    episodes: int = 20  # per evaluation


def make_one_hot_deep_sea(reward_scale: float, size: int = 20) -> gymnasium.Env:
    cells = np.eye(size * size + 1, size * size, dtype=np.float32)
    env = TransformObservation(DeepSea(size), cells.__getitem__, Box(0, 1, cells.shape[1:]))
    return TransformReward(env, lambda reward: reward_scale * reward)


def make_one_hot_lake(is_slippery: bool) -> gymnasium.Env:
    return FlattenObservation(gymnasium.make("FrozenLake8x8-v1", is_slippery=is_slippery))


def _make_registered_task(env_id: str, target: float, episodes: int = 20) -> BenchmarkTask:
    return BenchmarkTask(partial(gymnasium.make, env_id), target, episodes)


BENCHMARK_TASKS = {
    "CartPole": _make_registered_task("CartPole-v1", 475),
    "Acrobot": _make_registered_task("Acrobot-v1", -100),
    "MountainCar": _make_registered_task("MountainCar-v0", -120),
    "FrozenLake8x8": _make_registered_task("FrozenLake8x8-v1", 0.7, 100),
    "OneHotLake": BenchmarkTask(partial(make_one_hot_lake, is_slippery=True), 0.7, 100),
    "OneHotLake-dry": BenchmarkTask(partial(make_one_hot_lake, is_slippery=False), 1, 1),
    "Taxi": _make_registered_task("Taxi-v4", 7, 100),
    # One episode, since the layout is fixed.
    "Empty-16x16": _make_registered_task("minigrid:MiniGrid-Empty-16x16-v0", 0.7, 1),
    "DoorKey-5x5": _make_registered_task("minigrid:MiniGrid-DoorKey-5x5-v0", 0.85),
    **{
        f"DeepSea-x{scale:g}": BenchmarkTask(partial(make_one_hot_deep_sea, scale), 0.9 * scale, 1)
        for scale in (0.01, 1, 1000)
    },
}
