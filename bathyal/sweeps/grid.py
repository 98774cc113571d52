"""`bathyal.sweep`: train on every combination of settings, environments and seeds."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from bathyal.agents import get_agent_class
from bathyal.api import convert_options_to_settings
from bathyal.envs.atari_scores import ATARI_57
from bathyal.errors import InputError
from bathyal.settings.layers import (
    get_agent_name,
    merge_overrides,
    parse_value,
    split_preset_and_overrides,
)
from bathyal.storage.store import Location
from bathyal.sweeps.runner import RESULTS_FILE, open_sweep_runner
from bathyal.sweeps.trials import Row, Trial
from bathyal.utils.trust import trust_stored_code

_MAX_RUNS = 100_000
_IMPORT_PATH_HINT = "a sweep takes code by its import path, such as my_module:hint"
_SUITES = {"atari-57": [f"ALE/{game}-v5" for game in ATARI_57]}


def sweep(
    preset: str | Path | None = None,
    *,
    env: str | Iterable[str] | None = None,
    agent: str | Iterable[str] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    settings: Mapping[str, Any] | None = None,
    out: Location | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    seconds: float | None = None,
    actors: int | None = None,
    jobs: int | None = None,
    address: str | None = None,
    trust: bool = False,
    quiet: bool = False,
) -> list[Row]:
    """Train once for each combination in `grid` and each seed, or resume the sweep in `out`.

    `grid` maps dotted keys to their values, and `settings` to the one value that all runs share.
    `env` and `agent` are one name or several, and are added to the grid. `seeds` is a count
    (starting at seed 0) or a list of seeds. Returns the rows of results.csv. A failed run has the
    status "failed" and an "error", and does not stop the others.
    """
    options = {"steps": steps, "episodes": episodes, "seconds": seconds, "actors": actors}
    settings = {**(settings or {}), **convert_options_to_settings(options)}
    axes = _extend_grid(grid or {}, env=env, agent=agent)
    with trust_stored_code(trust):
        trials = plan_trials(preset, axes, seeds, settings)
    out = f"runs/sweep-{time.strftime('%Y%m%d-%H%M%S')}" if out is None else out
    with open_sweep_runner(out, jobs, address, quiet) as runner:
        runner.log_message(f"Writing to {out}")
        runner.run_trials(trials)
        runner.log_message(f"Results are in {out}/{RESULTS_FILE}")
        return runner.rows


def plan_trials(
    preset: str | Path | None,
    grid: Mapping[str, Iterable[Any]],
    seeds: int | Iterable[int],
    settings: Mapping[str, Any],
) -> list[Trial]:
    """Order trials by seed first, so that an interrupted sweep covers every combination."""
    if "seed" in {*grid, *settings}:
        raise InputError("seed cannot be in the grid or the settings of a sweep; use --seeds")
    if any(map(callable, settings.values())):
        raise InputError(_IMPORT_PATH_HINT)
    if duplicate_keys := grid.keys() & settings.keys():
        raise InputError(
            f"{min(duplicate_keys)} is both in the grid and in the fixed settings; remove one"
        )
    axes = {key: _normalise_axis(key, values) for key, values in grid.items()}
    seed_values = _normalise_axis("seed", seeds) if isinstance(seeds, Iterable) else range(seeds)
    seed_count = seed_values.stop if isinstance(seed_values, range) else len(seed_values)
    if not 0 < (run_count := seed_count * math.prod(map(len, axes.values()))) <= _MAX_RUNS:
        raise InputError(f"a sweep must have from 1 to {_MAX_RUNS:,} runs, got {run_count:,}")
    # Read a settings file here, since cluster nodes may not have it.
    preset, settings = split_preset_and_overrides(preset, settings)
    settings = {key: value for key, value in settings.items() if key not in {"seed", *grid}}
    default_agent = get_agent_name(merge_overrides(preset, settings))
    agents = axes.get("agent.name", [default_agent])
    trials = {}
    for seed, values in product(seed_values, product(*axes.values())):
        labels = dict(zip(axes, values, strict=True)) | {"seed": seed}
        agent = labels.get("agent.name", default_agent)
        labels = filter_agent_settings(labels, agent, agents)
        trials[repr(labels)] = Trial(
            preset, filter_agent_settings(settings, agent, agents) | labels, labels
        )
    return list(trials.values())


def filter_agent_settings(settings: Mapping[str, Any], agent: str, agents: Sequence[str]) -> Row:
    """Drop the keys that `agent` does not define but another of `agents` does."""
    foreign_keys = set().union(*map(_get_agent_keys, agents)) - _get_agent_keys(agent)
    return {key: value for key, value in settings.items() if key not in foreign_keys}


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """Parse axes of the form KEY=A,B,C, with TOML values or bare strings. Keys may repeat."""
    grid: dict[str, list[Any]] = {}
    for text in axes:
        key, equals, values_text = (part.strip() for part in text.partition("="))
        if not (key and equals and values_text):
            raise InputError(f"--grid takes KEY=VALUE,VALUE,..., got {text!r}")
        values = parse_value(f"[{values_text}]")
        if isinstance(values, str):
            values = [parse_value(value) for value in values_text.split(",") if value.strip()]
        grid.setdefault(key, []).extend(values)
    return grid


def parse_seeds(text: str) -> int | list[int]:
    try:
        return [int(seed) for seed in text.rstrip(",").split(",")] if "," in text else int(text)
    except ValueError:
        raise InputError(f"--seeds takes a count, or a list such as 3,4; got {text!r}") from None


def _extend_grid(grid: Mapping[str, Iterable[Any]], **options: Any) -> dict[str, Iterable[Any]]:
    if not isinstance(grid, Mapping):
        raise InputError(f"grid must map each key to its values, got {grid!r}")
    axes = {
        key: value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        for key, value in convert_options_to_settings(options).items()
    }
    for key in axes.keys() & grid.keys():
        raise InputError(f"{key} is both in the grid and an argument; remove one")
    return {**axes, **grid}


def _get_agent_keys(agent: object) -> set[str]:
    fields = get_agent_class(str(agent)).Settings.model_fields
    return {f"agent.{name}" for name in fields}


def _normalise_axis(key: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"the grid needs a list of values for {key}, got {values!r}")
    python_values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if key != "env.id" and any(map(callable, python_values)):
        raise InputError(_IMPORT_PATH_HINT)
    if key != "env.id":
        return python_values
    if not all(isinstance(value, str) for value in python_values):
        raise InputError(
            "a sweep takes environments by id: call gymnasium.register in a module, and pass "
            "env='my_module:MyEnv-v0'"
        )
    return [env for value in python_values for env in _SUITES.get(value.lower(), [value])]
