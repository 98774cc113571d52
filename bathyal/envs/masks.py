"""Finds, validates and combines action masks."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np

from bathyal.envs.parts import Path, iterate_leaf_spaces

MASK_KEYS = ("action_mask", "action_masks")  # in `info`, in a Dict observation, or on the env
_MASK_METHOD = "action_masks"  # sb3-contrib's; Taxi's `action_mask` method takes an argument


class MaskReader:
    """Reads the masks that one env gives outside of the observation that an agent receives."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self._hidden_mask = _record_hidden_mask(env)

    def read_masks(self, info: Mapping[str, Any], is_final: bool) -> list[Any]:
        masks = [info[key] for key in MASK_KEYS if info.get(key) is not None]
        if self._hidden_mask:
            masks.append(self._hidden_mask.mask)
        for name in () if is_final else self._attribute_names:  # which may assume a live episode
            value = self._env.get_wrapper_attr(name)
            if value is not None and (name == _MASK_METHOD or not callable(value)):
                masks.append(value() if callable(value) else value)
        return masks

    @cached_property
    def _attribute_names(self) -> list[str]:
        """Evaluated after the first reset, which may be what defines them."""
        return [name for name in MASK_KEYS if self._env.has_wrapper_attr(name)]


class _MaskRecorder(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env, path: Path) -> None:
        super().__init__(env)
        self._path = path

    def observation(self, observation: Any) -> Any:
        self.mask = get_newest_mask(reduce(getitem, self._path, observation))
        return observation


def _record_hidden_mask(env: gymnasium.Env) -> _MaskRecorder | None:
    """For an observation's mask that a wrapper, such as FlattenObservation, then hides."""
    if _find_mask_path(env.observation_space):
        return None
    action_space = env.action_space
    while isinstance(env, gymnasium.Wrapper) and env.env.action_space == action_space:
        if path := _find_mask_path(env.env.observation_space):
            env.env = recorder = _MaskRecorder(env.env, path)
            return recorder
        env = env.env
    return None


def _find_mask_path(space: Any) -> Path | None:
    return next((path for path, _ in iterate_leaf_spaces(space) if is_mask_path(path)), None)


def is_mask_path(path: Path) -> bool:
    return bool(path) and path[-1] in MASK_KEYS


def get_newest_mask(value: Any) -> np.ndarray:
    """[..., A] -> [A], since a wrapper may have stacked an observation's masks."""
    array = np.atleast_1d(value)
    return array.reshape(-1, array.shape[-1])[-1]


def parse_mask(value: Any, action_count: int, batch: tuple[int, ...] = ()) -> np.ndarray:
    """Return a new bool array [*batch, A]. A single mask is broadcast over the batch."""
    array = np.asarray(value)
    mask = array.astype(bool)
    has_shape = mask.shape in ((action_count,), (*batch, action_count), (1, action_count))
    if not (has_shape and (array.dtype == bool or (mask == array).all())):
        raise ValueError(
            f"action_mask needs a 0 or 1 for each of {action_count} actions, "
            f"got {array.tolist()!r:.80}"
        )
    return np.broadcast_to(mask, (*batch, action_count)).copy() if batch else mask.ravel()


def combine_masks(
    values: Sequence[Any],
    action_count: int,
    batch: tuple[int, ...] = (),
    may_be_empty: bool = False,
) -> np.ndarray:
    """Intersect the masks. With `may_be_empty`, an empty result allows every action."""
    mask = parse_mask(values[0], action_count, batch)
    for value in values[1:]:
        mask &= parse_mask(value, action_count, batch)
    if mask.any(-1).all():
        return mask
    if not may_be_empty:
        raise ValueError("action_mask allows no action, although the episode has not ended")
    return ~mask
