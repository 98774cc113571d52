"""Converts one env's observations and masks to an agent's inputs, in training and in use."""

from collections import deque
from typing import Any

import numpy as np

from bathyal.envs.masks import combine_masks, get_newest_mask
from bathyal.envs.parts import assemble_observation
from bathyal.envs.task import Task


class Adapter:
    """One episode's state: the frame stack, the action mask and the repeated action.

    Every env step passes through `record_observation`. Invalid input raises ValueError.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._frames: deque[list[np.ndarray]] = deque(maxlen=task.frame_stack)
        self.reset()

    def reset(self) -> None:
        self.action_mask: np.ndarray | None = None  # [A]
        self._frames.clear()
        self._action: Any = None
        self._repeats_left = 0

    def record_observation(
        self, observation: Any, masks: list[Any], is_final: bool = False
    ) -> None:
        """`masks` are those outside the observation. A mask holds until the next is given."""
        task = self._task
        if task.frame_stack > 1:
            frame = [part.extract_frame(observation) for part in task.layout]
            self._frames.extend([frame] * (1 if self._frames else task.frame_stack))
        if task.mask_part:
            masks = [*masks, get_newest_mask(task.mask_part.find_value(observation))]
        if masks and not task.continuous:
            self.action_mask = combine_masks(masks, task.actions, may_be_empty=is_final)
        self._observation = observation

    def encode_observation(self) -> np.ndarray:
        """Return the latest observation, of `task.shape`. It may share the env's memory."""
        task = self._task
        if task.frame_stack == 1:
            return task.encode_observation(self._observation)
        stacks = zip(task.layout, zip(*self._frames, strict=True), strict=True)
        return task.encode_observation(
            assemble_observation({part.path: np.stack(frames) for part, frames in stacks})
        )

    def start_action(self, action: Any) -> None:
        """`action` is in the env's own space."""
        self._action, self._repeats_left = action, self._task.action_repeat or 1

    def take_action(self) -> Any:
        """Return the action to repeat, or None once the repeats end or the mask forbids it."""
        if not self._repeats_left:
            return None
        self._repeats_left -= 1
        if self._task.continuous:
            return self._action.copy()  # an env may change it in place
        mask = self.action_mask
        is_allowed = mask is None or mask[self._action - self._task.action_start]
        return self._action if is_allowed else None
