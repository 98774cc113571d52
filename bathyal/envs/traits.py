"""Properties of an env that select default settings. A wrong inference costs only speed."""

from typing import Literal, NamedTuple

import gymnasium
import numpy as np

from bathyal.envs.parts import format_path, is_text, iterate_leaf_spaces
from bathyal.envs.task import Task

Family = Literal["images", "index", "one_hot", "symbols", "physics"]

_MIN_FEATURES = 16  # with fewer, an integral first observation is weak evidence


class Traits(NamedTuple):
    family: Family
    has_time_limit: bool  # registered with Gymnasium
    text: list[str]  # observation parts that are omitted


def infer_traits(env: gymnasium.Env, task: Task, first_observation: np.ndarray) -> Traits:
    """`first_observation` is encoded, and comes from a reset."""
    spaces = dict(iterate_leaf_spaces(env.observation_space))
    text = [format_path(path) for path, space in spaces.items() if is_text(space)]
    has_floats = any(np.dtype(space.dtype).kind == "f" for space in spaces.values())
    has_time_limit = bool(env.spec and env.spec.max_episode_steps)
    return Traits(_infer_family(task, first_observation, has_floats), has_time_limit, text)


def _infer_family(task: Task, first_observation: np.ndarray, has_floats: bool) -> Family:
    if task.has_images or task.kind == "index":
        return "images" if task.has_images else "index"
    is_integral = (
        first_observation.size >= _MIN_FEATURES
        and first_observation.any()
        and not (first_observation % 1).any()
    )
    if is_integral and np.abs(first_observation).sum() == 1:
        return "one_hot"
    return "symbols" if is_integral or not has_floats else "physics"
