"""Toy environments for the tests of Ray's processes."""

import os
import time
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class ThrottledEnv(CartPoleEnv):
    """Steps slowly until `release_file` exists, so that a short run cannot end early."""

    def __init__(self, release_file):
        super().__init__()
        self._release_file = Path(release_file)

    def step(self, action):
        if not self._release_file.exists():
            time.sleep(0.1)
        return super().step(action)


class TrackedEnv(CartPoleEnv):
    """Has a file in `directory` while it is open. With `hangs`, an actor's `close` blocks."""

    def __init__(self, directory, main_pid, hangs=False):
        super().__init__()
        self._file = Path(directory, f"{os.getpid()}-{id(self)}.open")
        self._file.touch()
        self._hangs = hangs and os.getpid() != main_pid

    def close(self):
        if self._file.exists():
            self._file.rename(self._file.with_suffix(".closed"))
        if self._hangs:
            time.sleep(3600)


gymnasium.register("Throttled-v0", ThrottledEnv, max_episode_steps=50)
gymnasium.register("Tracked-v0", TrackedEnv, max_episode_steps=50)
