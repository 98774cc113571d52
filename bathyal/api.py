"""`bathyal.train`."""

import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium

from bathyal.agents.base import Agent
from bathyal.config import Config, WeightsChoice
from bathyal.driver.loop import Callback
from bathyal.driver.training import run_training
from bathyal.envs.source import Factory
from bathyal.errors import InputError
from bathyal.runs.directory import RunDirectory
from bathyal.runs.progress import Summary
from bathyal.settings.resolve import Setup, resolve_settings
from bathyal.storage.paths import make_absolute, pin_working_directory
from bathyal.storage.store import Location
from bathyal.utils.streams import ignore_output_errors
from bathyal.utils.trust import trust_stored_code

_OPTION_KEYS = {
    "env": "env.id",
    "agent": "agent.name",
    "torso": "agent.torso",
    "prior": "agent.prior_function",
    "seed": "seed",
    "steps": "stop.steps",
    "episodes": "stop.episodes",
    "seconds": "stop.seconds",
    "actors": "actors.count",
    "start_from": "checkpoint.start_from",
    "weights": "checkpoint.start_weights",
}


@dataclass(frozen=True)
class Run:
    """A completed or stopped run. `bathyal.load` accepts it as a path."""

    path: Path | str  # a string if it is a URL
    config: Config
    summary: Summary

    def __fspath__(self) -> str:
        return str(self.path)


@pin_working_directory()
@ignore_output_errors()
def train(
    preset: str | Path | None = None,
    *,
    env: str | Factory | None = None,
    agent: str | type[Agent] | None = None,
    torso: str | Callable[..., Any] | None = None,
    prior: str | Callable[[Any], Any] | None = None,
    callback: Callback | None = None,
    seed: int | None = None,
    out: Location | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    seconds: float | None = None,
    actors: int | None = None,
    address: str | None = None,
    start_from: Location | None = None,
    weights: WeightsChoice | None = None,
    trust: bool = False,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Run:
    """Train an agent, or resume the run in `out`.

    `preset` is a preset's name or a TOML file, `env` a Gymnasium id or a function that returns a
    new environment, and `settings` maps dotted keys such as "agent.heads" to values. `agent`,
    `torso` and `prior` are names, import paths or the objects themselves. `callback` is called with
    the run's metrics about once a second, and stops the run by returning True. The other arguments
    match the options of `bathyal train`.

    Raises InputError before training starts if the settings are invalid, and TrainingError if the
    run fails. SIGINT, SIGTERM and SIGHUP save the run, then raise KeyboardInterrupt.
    """
    options: dict[str, Any] = {"agent": agent, "seed": seed, "steps": steps, "episodes": episodes}
    options |= {"torso": torso, "prior": prior, "weights": weights}
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function, got {callback!r}")
    options["start_from"] = start_from and os.fspath(start_from)
    setup = prepare_setup(
        preset, settings or {}, address, env, out, trust, seconds=seconds, actors=actors, **options
    )
    return launch_run(setup, out, quiet, callback=callback)


def prepare_setup(
    preset: str | Path | None,
    settings: Mapping[str, Any],
    address: str | None = None,
    env: str | Factory | None = None,
    out: Location | None = None,
    trust: bool = False,
    **options: Any,
) -> Setup:
    if not (env is None or isinstance(env, str) or callable(env)):
        suffix = "" if isinstance(env, gymnasium.Env) else ", which is not a gymnasium.Env"
        raise InputError(
            "env must be an id or a function that creates an env, since each actor needs "
            f"its own instances; got a {type(env).__name__}" + suffix
        )
    factory = env if callable(env) else None
    options["env"] = None if factory else env
    overrides = {**settings, **convert_options_to_settings(options)}
    find_checkpoint = None if out is None else RunDirectory(out).find_checkpoint
    with trust_stored_code(trust):
        return resolve_settings(preset, overrides, factory, address, find_checkpoint)


def convert_options_to_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Map the named options that are not None to their dotted setting keys."""
    return {_OPTION_KEYS[name]: value for name, value in options.items() if value is not None}


def launch_run(
    setup: Setup,
    out: Location | None,
    quiet: bool = False,
    owns_process: bool = False,
    callback: Callback | None = None,
) -> Run:
    run = RunDirectory(_create_run_directory(setup.config) if out is None else out)
    summary = run_training(setup, run, quiet, owns_process, callback)
    return Run(run.location, setup.config, summary)


def _create_run_directory(config: Config) -> Path:
    env = re.sub(r"[^\w-]", "", re.split("[/:]", config.env.id)[-1])
    name = f"{env}-{re.split('[:.]', config.agent.name)[-1]}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        path = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            make_absolute(path).mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path
