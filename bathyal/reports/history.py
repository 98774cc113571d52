"""Find run directories and read their logs."""

import json
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bathyal.config import flatten_settings
from bathyal.errors import InputError
from bathyal.runs.log_text import find_delimiter
from bathyal.runs.names import CONFIG, EPISODES, METRICS, SUMMARY, VISITS_CSV
from bathyal.runs.progress import EXPLORATION_KEYS, Summary
from bathyal.storage.store import Location, Store, convert_store_errors, open_store

Columns = dict[str, np.ndarray]  # equal lengths, with NaN for missing values

X_AXES = ("env_steps", "episodes", "seconds")
_COUNTERS = {*X_AXES, *EXPLORATION_KEYS}
_EPISODE_COLUMNS = ("episode", "env_steps", "seconds", "head", "return")


class History(NamedTuple):
    location: str
    settings: dict[str, Any]  # by dotted key
    summary: Summary
    metrics: Columns
    episodes: Columns
    cells: np.ndarray | None  # [cells, 3]: row, column, visits


def find_runs(locations: Iterable[Location]) -> list[History]:
    """Read every run in `locations`, which are searched recursively."""
    run_locations: dict[str, str] = {}
    for store in map(open_store, locations):
        with convert_store_errors(store):
            names = set(store.list_files(""))
        directories = [
            name.removesuffix(SUMMARY) for name in sorted(names) if name.endswith(SUMMARY)
        ]
        runs = [
            directory
            for directory in directories
            if {directory + CONFIG, directory + METRICS} <= names
        ]
        if not runs:
            raise InputError(
                f"no run in {store.location}: expected {SUMMARY}, {CONFIG} and {METRICS}"
            )
        for run in (open_store(f"{store.location}/{directory}").location for directory in runs):
            run_locations.setdefault(run if isinstance(run, str) else str(run.resolve()), str(run))
    return [read_run(open_store(location)) for location in run_locations.values()]


def read_run(store: Store) -> History:
    summary = _read_file(store, SUMMARY, Summary.model_validate_json)
    is_running = summary.status == "running"
    metrics = _read_file(store, METRICS, partial(_parse_log, _parse_metrics, is_running))
    episodes = _read_file(store, EPISODES, partial(_parse_log, _parse_episodes, is_running))
    if is_running:  # the summary is only updated at checkpoints
        latest = {
            name: values[-1]
            for name, values in metrics.items()
            if name in _COUNTERS and np.isfinite(values[-1:]).any()
        }
        summary = summary.model_copy(update=latest)
    cells = None
    if store.has_file(VISITS_CSV):
        cells = _read_file(
            store, VISITS_CSV, lambda text: _parse_csv(text, ("row", "column", "visits"))
        ).T
    columns = dict(zip(("episodes", *_EPISODE_COLUMNS[1:]), episodes, strict=True))
    settings = _read_file(store, CONFIG, _parse_settings)
    return History(str(store.location), settings, summary, metrics, columns, cells)


def _read_file[Parsed](store: Store, name: str, parse: Callable[[str], Parsed]) -> Parsed:
    try:
        return parse(store.read(name).decode("utf-8-sig"))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {store.location}/{name}: {error}") from error


def _parse_log[Parsed](parse: Callable[[str], Parsed], is_running: bool, text: str) -> Parsed:
    """A missing final newline means a partial write, or that an editor stripped the newline."""
    if not is_running and not text.endswith("\n"):
        with suppress(ValueError):
            return parse(text)
    return parse(text[: text.rfind("\n") + 1] or text * (not is_running))


def _parse_episodes(text: str) -> np.ndarray:
    """Return [columns, episodes] in episode order, even if a spreadsheet re-sorted the file."""
    table = _parse_csv(text, _EPISODE_COLUMNS)
    return table[:, table[0].argsort(kind="stable")]


def _parse_settings(text: str) -> dict[str, Any]:
    settings = dict(flatten_settings(tomllib.loads(text)))
    if missing := {"env.id", "agent.name", "seed"} - settings.keys():
        raise ValueError(f"the setting {min(missing)} is missing")
    return settings


def _parse_metrics(text: str) -> Columns:
    lines = [dict(json.loads(line)) for line in text.splitlines() if line.strip()]
    if not all(line.keys() >= {*X_AXES} for line in lines):
        raise ValueError(f"each line must have the keys {', '.join(X_AXES)}")
    names = {name for line in lines for name in line} | {*X_AXES}
    return {name: np.array([line.get(name) for line in lines], float) for name in names}


def _parse_csv(text: str, columns: tuple[str, ...]) -> np.ndarray:
    """Return an array of shape [columns, lines]."""
    if (delimiter := find_delimiter(text.partition("\n")[0])) != ",":
        text = text.replace(",", ".").replace(delimiter, ",")  # these locales use a decimal comma
    header, *lines = text.replace('""', "").replace(",,", ",nan,").splitlines() or [""]
    names = [name.strip('" ') for name in header.split(",")]
    if not (lines := [line for line in lines if line.replace("nan", "").strip(", ")]):
        return np.empty((len(columns), 0))
    if missing := [name for name in columns if name not in names]:
        raise ValueError(f"the header has no column {missing[0]}")
    indices = list(map(names.index, columns))
    table = np.loadtxt(lines, delimiter=",", quotechar='"', usecols=indices, ndmin=2).T
    for name, values in zip(columns, table, strict=True):
        if name != "head" and not (is_finite := np.isfinite(values)).all():
            raise ValueError(f"line {is_finite.argmin() + 2} has no finite {name}")
    return table
