"""Atari through ale-py's vector environment: raw scores, and one episode per game."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from bathyal.envs.batch import ObservationBatch, StepResult, draw_seeds
from bathyal.envs.task import describe_task
from bathyal.envs.traits import Traits
from bathyal.envs.visit_stats import VisitStats
from bathyal.errors import InputError, suggest_choice

# The emulator's own defaults match no published protocol, so every option is passed.
OPTIONS: dict[str, Any] = {
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "frameskip": 4,
    "maxpool": True,
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 30,
    "use_fire_reset": False,
    "max_num_frames_per_episode": 108_000,
}
# Defaults: the game's own mode and grey frames. Only `AtariConsole` supports these.
VARIANT_OPTIONS: dict[str, Any] = {"mode": 0, "difficulty": 0, "obs_type": "grayscale"}
_ALL_OPTIONS = OPTIONS | VARIANT_OPTIONS
_IGNORED_KWARGS = ("game", "render_mode", "continuous_action_threshold")
_OBSERVATION_TYPES = ("grayscale", "rgb", "ram")
_MAX_RGB_STACK = 5  # a convolutional torso takes up to 16 channels
# Sources of randomness. Scores under different protocols are not comparable.
PROTOCOLS: dict[str, dict[str, Any]] = {
    "sticky-noop": {"repeat_action_probability": 0.25, "noop_max": 30},
    "sticky": {"repeat_action_probability": 0.25, "noop_max": 0},
    "noop": {"repeat_action_probability": 0.0, "noop_max": 30},  # Mnih et al., 2015
}
# Outside these ranges the emulator hangs or crashes instead of raising.
_RANGES = {
    "repeat_action_probability": (0, 1),
    "frameskip": (1, 60),
    "stack_num": (1, 16),
    "img_height": (36, 210),
    "img_width": (36, 160),
    "noop_max": (0, 1000),
    "mode": (0, 255),
    "difficulty": (0, 255),
    "max_num_frames_per_episode": (1, 2**31 - 1),
}


class AtariEnvBatch:
    traits = Traits("images", has_time_limit=True, text=[])
    is_open = True

    def __init__(
        self, game: str, options: dict[str, Any], env_count: int, thread_count: int
    ) -> None:
        self._env = AtariVectorEnv(
            game,
            env_count,
            num_threads=min(thread_count, env_count),
            autoreset_mode=AutoresetMode.SAME_STEP,
            grayscale=True,
            episodic_life=False,  # true restarts the whole game at the first lost life
            life_loss_info=False,
            reward_clipping=False,  # replay clips at sampling, so that logs keep the raw score
            **options,
        )
        self.task = describe_task(
            self._env.single_observation_space,
            self._env.single_action_space,
            stack=options["stack_num"],
        )

    def reset(self, rng: np.random.Generator) -> ObservationBatch:
        observation, _ = self._env.reset(seed=draw_seeds(rng, self._env.num_envs))
        return ObservationBatch(observation, None)

    def step(self, actions: np.ndarray) -> StepResult:
        if actions.min() < 0 or actions.max() >= self.task.actions:  # the emulator would hang
            raise ValueError(f"actions must be from 0 to {self.task.actions - 1}, got {actions}")
        observation, reward, terminated, truncated, info = self._env.step(actions)
        done = terminated | truncated
        final = ObservationBatch(info["final_obs"][done], None) if done.any() else None
        current = ObservationBatch(observation, None)
        return StepResult(
            reward.astype(float), terminated, done, np.zeros_like(done), current, final
        )

    def take_visit_stats(self) -> VisitStats:
        return VisitStats(Counter(), set())

    def close(self) -> None:
        self._env.close()


def identify_protocol(options: Mapping[str, Any]) -> str:
    return next((k for k, v in PROTOCOLS.items() if v.items() <= options.items()), "custom")


def resolve_atari_options(
    spec: EnvSpec, protocol: str | None, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Return every option. A run's stored options are complete, so `spec` adds nothing to them."""
    if protocol not in (None, *PROTOCOLS):
        raise InputError(
            f"there is no protocol {protocol}; {suggest_choice(str(protocol), PROTOCOLS)}"
        )
    implied = PROTOCOLS[protocol] if protocol else {}
    for name, value in overrides.items():
        _validate_option(name, value)
        if implied.get(name, value) != value:
            raise InputError(
                f"env.protocol={protocol} means {name}={implied[name]}, but env.kwargs.{name} is "
                f"{value}; give one of the two"
            )
    is_complete = (implied | overrides).keys() >= OPTIONS.keys()
    options = OPTIONS | ({} if is_complete else _read_spec_options(spec)) | implied | overrides
    if options.get("obs_type") == "grayscale":
        del options["obs_type"]
    if options.get("obs_type") == "rgb" and options["stack_num"] > _MAX_RGB_STACK:
        raise InputError(f"with obs_type=rgb, env.kwargs.stack_num is at most {_MAX_RGB_STACK}")
    return options


def _read_spec_options(spec: EnvSpec) -> dict[str, Any]:
    """An id with a frame skip of 1, or a random one, gets the default skip."""
    options = {k: v for k, v in spec.kwargs.items() if v is not None and k not in _IGNORED_KWARGS}
    if not (isinstance(options.get("frameskip"), int) and options["frameskip"] > 1):
        options.pop("frameskip", None)
    if spec.max_episode_steps:
        frames_per_step = np.mean(spec.kwargs.get("frameskip", OPTIONS["frameskip"]))
        options["max_num_frames_per_episode"] = int(spec.max_episode_steps * frames_per_step)
    unknown = [key for key in list(options) if key not in _ALL_OPTIONS and options.pop(key)]
    if unsupported := [*unknown, *(wrapper.name for wrapper in spec.additional_wrappers)]:
        raise InputError(
            f"{spec.id} has {', '.join(unsupported)}, which Bathyal's Atari envs lack; register a "
            "function that makes the env, or give one as env= to bathyal.train"
        )
    for name, value in options.items():
        _validate_option(name, value)
    return options


def _validate_option(name: str, value: Any) -> None:
    if name not in _ALL_OPTIONS:
        raise InputError(
            f"env.kwargs.{name} is not an Atari option; {suggest_choice(name, _ALL_OPTIONS)}"
        )
    if name == "obs_type":
        if value not in _OBSERVATION_TYPES:
            raise InputError(f"env.kwargs.obs_type must be grayscale, rgb or ram, got {value!r}")
        return
    kind = type(_ALL_OPTIONS[name])
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InputError(f"env.kwargs.{name} must be of type {kind.__name__}, got {value!r}")
    low, high = _RANGES.get(name, (False, True))
    if not low <= value <= high:
        raise InputError(f"env.kwargs.{name} must be from {low} to {high}, got {value}")
