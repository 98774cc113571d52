"""Bypasses Gymnasium's normalising wrappers.

Each copy of an env would have its own running statistics, and a stored policy would have none.
Networks scale raw observations and rewards instead, by factors that are stored with the weights.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from bathyal.errors import InputError

_NORMALIZED_RANGE, _RAW_FACTOR = 3.0, 1000.0


def bypass_normalization(env: gymnasium.Env) -> bool:
    """Make wrappers with running statistics pass raw values on. Returns whether there were any."""
    outer: list[gymnasium.Wrapper] = []
    is_found = False
    while isinstance(env, gymnasium.Wrapper):
        wrapper: Any = env
        if isinstance(env, NormalizeObservation) and env.update_running_mean:
            _bypass_clipping(outer, "observation", gymnasium.ObservationWrapper)
            wrapper.observation, is_found = _return_unchanged, True
        elif isinstance(env, NormalizeReward) and env.update_running_mean:
            _bypass_clipping(outer, "reward", gymnasium.RewardWrapper)
            wrapper.step, is_found = env.env.step, True
        else:
            outer.append(env)
        env = env.env
    return is_found


def _bypass_clipping(outer: list[gymnasium.Wrapper], method: str, kind: type) -> None:
    """A clip for outliers of normalised values would saturate on raw ones."""
    for wrapper in (candidate for candidate in outer if isinstance(candidate, kind)):
        shape = wrapper.env.observation_space.shape if method == "observation" else ()
        values = np.full(shape or (), _NORMALIZED_RANGE, np.float32)[()]
        transform = getattr(wrapper, method)
        if _is_identity(transform, values):
            setattr(wrapper, method, _return_unchanged)
        elif not _is_affine(transform, values):
            raise InputError(
                f"{type(wrapper).__name__} transforms a normalised {method}, whose running "
                "statistics would differ in each copy of the env. Remove both wrappers, since "
                "Bathyal scales its inputs, or set update_running_mean=False with fixed statistics"
            )


def _is_identity(transform: Callable[[Any], Any], values: Any) -> bool:
    return all(np.array_equal(transform(x), x) for x in (values, -values))


def _is_affine(transform: Callable[[Any], Any], values: Any) -> bool:
    try:
        zero, small, large = (np.float64(transform(values * k)) for k in (0, 1, _RAW_FACTOR))
    except (TypeError, ValueError):
        return False
    return np.allclose(large - zero, _RAW_FACTOR * (small - zero), rtol=1e-3)


def _return_unchanged(value: Any) -> Any:
    return value
