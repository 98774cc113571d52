"""Buffers the steps of several environments and emits self-contained rollout fragments."""

from typing import NamedTuple

import numpy as np

from bathyal.agents.base import Arrays
from bathyal.envs.batch import ObservationBatch
from bathyal.envs.task import Task
from bathyal.replay.chunk import STEP

_FRAME, _ACTION_MASK, _ACTION = "_frame", "legal", "action"


class RolloutFragment(NamedTuple):
    steps: np.ndarray  # [P] STEP
    frames: np.ndarray  # [P, ...]
    notes: Arrays  # each [P, ...]
    fields: Arrays  # "legal" if the task masks actions, "action" if they are continuous: [P, A]


class Recorder:
    """One buffer per env, with a position for each observation, including an episode's last."""

    def __init__(self, task: Task, env_count: int, max_steps: int, n_step: int) -> None:
        self._task = task
        self._n_step = n_step
        length = task.stack + n_step + 2 * max_steps + 1  # each step may end an episode
        self._steps = np.zeros((env_count, length), STEP)
        self._is_last = np.zeros((env_count, length), bool)
        self._buffers: Arrays = {}
        if task.continuous:
            self._buffers[_ACTION] = np.zeros((env_count, length, task.actions), np.float32)
        self._env_indices = np.arange(env_count)
        self._positions = np.zeros(env_count, int)  # the position of each env's current observation
        self._first_unsent = np.zeros(env_count, int)

    def record_observations(
        self, batch: ObservationBatch, notes: Arrays, env_indices: np.ndarray | None = None
    ) -> None:
        """Record or overwrite the current observation of each of `env_indices` (default: all)."""
        env_indices = self._env_indices if env_indices is None else env_indices
        columns = {_FRAME: self._task.get_newest_frames(batch.observation), **notes}
        if batch.action_mask is not None and self._task.masks_actions:
            columns[_ACTION_MASK] = batch.action_mask
        current_positions = self._positions[env_indices]
        for name, values in columns.items():
            if name not in self._buffers:
                self._buffers[name] = np.zeros(self._steps.shape + values.shape[1:], values.dtype)
            self._buffers[name][env_indices, current_positions] = values

    def record_actions(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        buffer = self._buffers[_ACTION] if self._task.continuous else self._steps["action"]
        buffer[self._env_indices, self._positions] = actions
        self._steps["reward"][self._env_indices, self._positions] = rewards
        self._positions += 1

    def record_episode_ends(self, env_indices: np.ndarray, terminated: np.ndarray) -> None:
        """Mark the current observations of `env_indices` as the last of their episodes."""
        self._is_last[env_indices, self._positions[env_indices]] = True
        self._steps["terminal"][env_indices, self._positions[env_indices]] = terminated
        self._positions[env_indices] += 1

    def take_fragment(self) -> RolloutFragment | None:
        """Return all unsent steps whose n-step returns are complete, with their context."""
        length, max_history = self._steps.shape[1], self._task.stack - 1
        position, current_positions = np.arange(length), self._positions[:, None]
        last_positions = np.where(self._is_last, position, 2 * length + self._n_step)
        episode_ends = np.minimum.accumulate(last_positions[:, ::-1], axis=1)[:, ::-1]
        return_length = np.minimum(episode_ends - position, self._n_step)
        is_complete = position + return_length <= current_positions  # a prefix of each buffer
        return_length[~is_complete | (position < self._first_unsent[:, None])] = 0
        if not return_length.any():
            return None
        # A buffer starts at an episode's start, or early enough to fill every unsent frame stack.
        start_positions = np.where(np.roll(self._is_last, 1, axis=1), position, 0)
        self._steps["history_length"] = np.minimum(
            position - np.maximum.accumulate(start_positions, 1), max_history
        )
        self._steps["return_length"] = return_length

        is_filled = position <= current_positions
        notes = {name: buffer[is_filled] for name, buffer in self._buffers.items()}
        frames = notes.pop(_FRAME)
        fields = {name: notes.pop(name) for name in (_ACTION_MASK, _ACTION) if name in notes}
        fragment = RolloutFragment(self._steps[is_filled], frames, notes, fields)
        self._compact_buffers(first_unsent=is_complete.sum(axis=1))
        return fragment

    def _compact_buffers(self, first_unsent: np.ndarray) -> None:
        """Move the steps that the next fragment needs to the start of each buffer."""
        shift = np.maximum(first_unsent - (self._task.stack - 1), 0)
        self._positions -= shift
        self._first_unsent = first_unsent - shift
        kept_count = self._positions.max() + 1
        source = np.minimum(shift[:, None] + np.arange(kept_count), self._steps.shape[1] - 1)
        for buffer in (self._steps, self._is_last, *self._buffers.values()):
            buffer[:, :kept_count] = buffer[self._env_indices[:, None], source]
        is_unwritten = np.arange(self._steps.shape[1]) >= self._positions[:, None]
        self._is_last[is_unwritten] = False
        self._steps[is_unwritten] = 0
