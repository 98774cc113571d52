"""A policy's state during one episode on the user's own env."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bathyal.envs.adapter import Adapter
from bathyal.envs.screens import ScreenStack, convert_to_grey
from bathyal.envs.task import Task
from bathyal.errors import InputError

MASK_REQUIRED = (
    "this policy was trained with action masks, and has no sound value for a forbidden action: "
    "pass the env's mask as action_mask"
)
_MIN_SCREEN_HEIGHT, _SCREEN_WIDTH = 210, 160

SelectActions = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


class Episode:
    """Holds the frame stack, the repeated action and the action mask."""

    def __init__(self, task: Task, select_actions: SelectActions) -> None:
        if task.action_repeat is None:
            raise InputError(
                "a weights file of formats 1 to 3 does not record env.action_repeat or "
                "env.frame_stack; load its run directory"
            )
        self._task = task
        self._select_actions = select_actions
        self._adapter = Adapter(task)
        self._call = "reset"
        self._screens: ScreenStack | None = None

    def act(self, observation: Any, action_mask: ArrayLike | None = None) -> Any:
        """Return the env's next action. Call it once after `reset` and after each `step`."""
        task = self._task
        masked_calls = ("reset", "step") if task.mask_calls is None else task.mask_calls
        if action_mask is None and task.takes_mask and self._call in masked_calls:
            raise InputError(MASK_REQUIRED)
        try:
            if self._call == "reset" and task.stack > 1 and _is_screen(observation):
                self._screens, self._previous_screen = ScreenStack(task.shape), observation
                self._adapter = Adapter(replace(task, action_repeat=task.screen_repeat))
            self._adapter.record_observation(
                observation, [] if action_mask is None else [action_mask]
            )
            if (action := self._adapter.take_action()) is None:
                action = self._start_action(self._encode_observation(observation))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"expected one observation, as the env gives it: {error}") from error
        self._call, self._previous_screen = "step", observation
        return action

    def _encode_observation(self, observation: Any) -> np.ndarray:
        if not self._screens:
            return self._adapter.encode_observation()
        screen = convert_to_grey(observation)
        if self._task.screen_repeat > 1:
            screen = np.maximum(screen, convert_to_grey(self._previous_screen))
        return self._screens.push_screen(screen)

    def _start_action(self, encoded: np.ndarray) -> Any:
        mask = self._adapter.action_mask
        (action,) = self._select_actions(encoded[None], None if mask is None else mask[None])
        self._adapter.start_action(action if self._task.continuous else int(action))
        return self._adapter.take_action()


def _is_screen(observation: Any) -> bool:
    shape = (*np.shape(observation), 0, 0)
    return shape[0] >= _MIN_SCREEN_HEIGHT and shape[1] == _SCREEN_WIDTH
