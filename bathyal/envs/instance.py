"""One copy of a user's env, with timeouts, validated replies and contained side effects."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
import numpy as np

from bathyal.envs.masks import MaskReader
from bathyal.envs.watchdog import call_with_timeout
from bathyal.errors import InputError

_STARTUP_TIMEOUT, _CALL_TIMEOUT = "startup_seconds", "timeout_seconds"
_OLD_API_MESSAGE = (
    "the env has the old Gym API: Gymnasium's reset(seed=, options=) returns (observation, info), "
    "and its step returns (observation, reward, terminated, truncated, info)"
)
_OLD_API_ERRORS = ("argument 'seed'", "argument 'options'", "(expected 5, got 4)")
OLD_PACKAGE_MESSAGE = (
    "is written for the old gym package; import gymnasium in its place, or convert it with "
    "shimmy.GymV26CompatibilityV0"
)

_open_envs: WeakValueDictionary[int, gymnasium.Env] = WeakValueDictionary()


class InvalidReplyError(ValueError):
    """An env's reply violates Gymnasium's API or its spaces. Reported without a traceback."""


class EnvInstance:
    def __init__(self, make_env: Callable[[], Any]) -> None:
        self._directory: Path | None = None  # set if the env has called os.chdir
        with self._enter_directory():
            self.env = _require_gymnasium(call_with_timeout(_STARTUP_TIMEOUT, make_env))
        if id(self.env.unwrapped) in _open_envs:
            raise InputError("the env factory must make a new environment at each call")
        _open_envs[id(self.env.unwrapped)] = self.env.unwrapped
        self._mask_reader = MaskReader(self.env)
        self._reset_timeout = _STARTUP_TIMEOUT

    def reset(self, seed: int | None = None) -> tuple[Any, Mapping[str, Any]]:
        reset = self.env.reset if seed is None else partial(self.env.reset, seed=seed)
        with self._enter_directory():
            reply = _call_env(self._reset_timeout, reset)
        self._reset_timeout = _CALL_TIMEOUT
        if not (isinstance(reply, tuple) and len(reply) == 2 and isinstance(reply[1], Mapping)):
            raise InvalidReplyError("reset must return (observation, info), as in Gymnasium")
        return reply

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
        """Return (observation, reward, terminated, done, info)."""
        if self._directory:
            with self._enter_directory():
                reply = _call_env(_CALL_TIMEOUT, self.env.step, action)
        else:
            reply = _call_env(_CALL_TIMEOUT, self.env.step, action)
        if not (isinstance(reply, tuple | list) and len(reply) == 5):
            raise InvalidReplyError(_OLD_API_MESSAGE)
        observation, reward, terminated, truncated, info = reply
        if type(info) is not dict and not isinstance(info, Mapping):
            raise InvalidReplyError(f"step must return a dict as its info, got {info!r:.80}")
        reward = reward if type(reward) is float else _parse_reward(reward)
        return observation, reward, bool(terminated), bool(terminated or truncated), info

    def read_masks(self, info: Mapping[str, Any], is_final: bool = False) -> list[Any]:
        return call_with_timeout(_CALL_TIMEOUT, self._mask_reader.read_masks, info, is_final)

    def close(self) -> None:
        _open_envs.pop(id(self.env.unwrapped), None)
        with self._enter_directory():
            self.env.close()

    @contextmanager
    def _enter_directory(self) -> Iterator[None]:
        """Enter the env's working directory, and undo any `os.chdir` on exit."""
        outer = Path.cwd()
        with chdir(self._directory or outer):
            yield
            self._directory = None if (inner := Path.cwd()) == outer else inner


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed `random`, `np.random` and torch for an env, and restore the caller's state on exit."""
    import torch  # lazily: reports import this module without torch

    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def _call_env(timeout_setting: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call_with_timeout(timeout_setting, function, *arguments)
    except SystemExit as error:
        raise InvalidReplyError(f"the env called sys.exit({error.code!r})") from error
    except (TypeError, ValueError) as error:  # raised by Gymnasium's wrappers, on unpacking
        if str(error).endswith(_OLD_API_ERRORS):
            raise InvalidReplyError(f"{_OLD_API_MESSAGE} ({error})") from error
        raise


def _parse_reward(reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (RuntimeError, TypeError, ValueError):
        raise InvalidReplyError(
            f"the reward must be one number, got {reward!r:.80}; combine several objectives in "
            "the env, or with a wrapper such as mo-gymnasium's LinearReward"
        ) from None


def _require_gymnasium(env: Any) -> gymnasium.Env:
    if isinstance(env, gymnasium.Env):
        return env
    name = f"{type(env).__module__}.{type(env).__qualname__}"
    if any(base.__module__.startswith("gym.") for base in type(env).__mro__):
        raise InputError(f"{name} {OLD_PACKAGE_MESSAGE}")
    raise InputError(
        f"the env must be one gymnasium.Env, but it is a {name}; wrap it in a subclass with "
        "observation_space, action_space, reset and step"
    )
