"""One run of a sweep: its directory name, its execution and its result."""

import csv
import hashlib
import json
import re
import traceback
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from bathyal.api import launch_run, prepare_setup
from bathyal.errors import InputError, TrainingError
from bathyal.runs.directory import RunDirectory
from bathyal.runs.log_text import EPISODE_COLUMNS, parse_episodes
from bathyal.runs.names import EPISODES
from bathyal.runs.progress import RECENT_EPISODES
from bathyal.settings.layers import Layer, merge_overrides
from bathyal.settings.resolve import Setup
from bathyal.storage.paths import pin_working_directory
from bathyal.storage.store import Location, open_store
from bathyal.utils.machine import share_machine

Row = dict[str, Any]

_RESULT_FILE, _FORMAT_VERSION = "result.json", 1
_MAX_NAME_LENGTH = 120
_RETURN_INDEX = EPISODE_COLUMNS.index("return")
_TAIL_BYTES = 256 * RECENT_EPISODES
_BUDGET_COUNTERS = {"steps": "env_steps", "episodes": "episodes", "seconds": "seconds"}
_UNHASHED_SECTIONS = ("stop", "cluster")  # a trial can resume with different values in these


class Trial(NamedTuple):
    preset: str | None
    settings: Mapping[str, Any]  # dotted keys
    labels: Row  # the values that identify the trial; the first columns of results.csv

    @property
    def title(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.labels.items())

    def get_overrides(self) -> Layer:
        return merge_overrides(self.preset, self.settings)

    def get_directory_name(self) -> str:
        """Includes a hash of the settings, so that different settings never reuse a result."""
        hashed_settings = {
            key: value
            for key, value in self.get_overrides().items()
            if key not in _UNHASHED_SECTIONS
        }
        digest = hashlib.sha256(_format_json([hashed_settings, self.labels]).encode()).hexdigest()[
            :8
        ]
        label_text = ",".join(
            f"{key.rpartition('.')[2]}={value}" for key, value in self.labels.items()
        )
        return f"{_sanitise_file_name(label_text)}-{digest}"

    def describe_budget(self) -> str:
        stop = self.get_overrides().get("stop", {})
        budgets = (
            f"{key}={stop[key]}".removesuffix(".0") for key in _BUDGET_COUNTERS if key in stop
        )
        return _sanitise_file_name(",".join(budgets))

    def prepare_setup(self, location: str | None, address: str | None) -> Setup:
        actor_count = self.get_overrides().get("actors", {}).get("count")
        return prepare_setup(
            self.preset, self.settings, address if actor_count else None, out=location
        )


def execute_trial(trial: Trial, location: str, address: str | None, concurrent_runs: int) -> Row:
    """Train or resume `trial`, with the machine divided among `concurrent_runs` runs."""
    try:
        # An existing result belongs to a previous budget.
        if (store := open_store(location)).has_file(_RESULT_FILE):
            store.remove(_RESULT_FILE)
        with share_machine(concurrent_runs), pin_working_directory():
            run = launch_run(trial.prepare_setup(location, address), location, quiet=True)
        recent_returns = _read_recent_returns(run.path)
        result = run.summary.model_dump() | {
            "mean_return": fmean(recent_returns) if recent_returns else None
        }
        record = {
            "format": _FORMAT_VERSION,
            "settings": _format_json(trial.get_overrides()),
            "result": result,
        }
        open_store(run.path).write(_RESULT_FILE, json.dumps(record).encode())
    except (InputError, TrainingError, OSError) as error:
        return make_failure_row(str(error))
    except Exception:
        return make_failure_row(traceback.format_exc())
    return result


def make_failure_row(cause: str) -> Row:
    return {"status": "failed", "error": cause.strip()}


def read_previous_result(trial: Trial, location: str) -> Row | None:
    """Return the stored result if `trial` finished with the same settings and budget."""
    with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
        record = json.loads(open_store(location).read(_RESULT_FILE))
        if (record["format"], record["settings"]) == (
            _FORMAT_VERSION,
            _format_json(trial.get_overrides()),
        ):
            return record["result"]
    return None


def is_over_budget(trial: Trial, location: str) -> bool:
    """Whether the run at `location` has a different budget and has exceeded that of `trial`."""
    with suppress(InputError):  # reported when the trial runs
        if checkpoint := RunDirectory(location).find_checkpoint():
            stored, requested = checkpoint.read_config().stop, trial.get_overrides().get("stop", {})
            return any(
                isinstance(budget := requested.get(key), int | float)
                and budget != getattr(stored, key)
                and budget < getattr(checkpoint.manifest.progress, counter)
                for key, counter in _BUDGET_COUNTERS.items()
            )
    return False


def read_returns(location: str) -> list[float]:
    """Read the returns of a run's training episodes, in episode order."""
    lines = _decode_lines(open_store(location).read(EPISODES))
    rows = list(filter(None, parse_episodes(lines)))[1:]
    return [float(row[_RETURN_INDEX]) for row in sorted(rows, key=lambda row: int(row[0]))]


def _read_recent_returns(location: Location) -> list[float]:
    """Assumes the standard column order, which holds for a run that has just ended."""
    lines = _decode_lines(open_store(location).read_tail(EPISODES, _TAIL_BYTES))
    rows = csv.reader(lines[1:][-RECENT_EPISODES:])  # line 0 is the header, or is partial
    return [float(row[_RETURN_INDEX]) for row in rows]


def _decode_lines(data: bytes) -> list[str]:
    return data.decode("utf-8-sig", errors="replace").splitlines()


def _sanitise_file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9=,.+-]+", "_", text)[:_MAX_NAME_LENGTH]


def _format_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
