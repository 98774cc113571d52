"""Writes a run directory's top-level files, and decides whether the run can be resumed."""

import io
import json
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import tomli_w

from bathyal.config import Config, EvalConfig, flatten_settings
from bathyal.envs.task import Task
from bathyal.errors import InputError, TrainingError, log_notice
from bathyal.runs.checkpoints import MANIFEST, ROOT, Checkpoint, find_latest_checkpoint
from bathyal.runs.names import CONFIG, EPISODES, FAILURES, METRICS, SUMMARY, VISITS_CSV
from bathyal.runs.progress import Summary
from bathyal.storage.store import Location, convert_store_errors, open_store

# Stored weights and replay rows depend on these settings.
_IMMUTABLE_PREFIXES = ("seed", "env.", "agent.", "checkpoint.start_from")
_TOP_LEVEL_FILES = (CONFIG, SUMMARY, EPISODES, METRICS, FAILURES, VISITS_CSV)
_MUTABLE_PREFIXES = ("env.single_instance", "env.tuple_kwargs")


class RunDirectory:
    def __init__(self, location: Location) -> None:
        self.store = open_store(location)
        self._is_resumed = False
        self._deferred_config: bytes | None = None

    @property
    def location(self) -> Path | str:
        return self.store.location

    def find_checkpoint(self) -> Checkpoint | None:
        """Like `find_resumable_checkpoint`, without validating settings or logging damage."""
        checkpoint = self._find_latest_checkpoint(Checkpoint.read_state, log=str)
        return checkpoint if checkpoint and not _is_at_step_zero(checkpoint) else None

    def find_resumable_checkpoint(self, config: Config, task: Task) -> Checkpoint | None:
        """Return the checkpoint to resume, or None if starting a new run would lose no data."""
        checkpoint = self._find_latest_checkpoint(Checkpoint.read_state)
        if checkpoint is None:
            with convert_store_errors(self.store):
                existing_files = list(filter(self.store.is_name_taken, _TOP_LEVEL_FILES))
            if existing_files:
                raise InputError(
                    f"{self.location} contains {existing_files[0]} but no checkpoint; "
                    "choose another --out"
                )
            return None
        if _is_at_step_zero(checkpoint):
            return None
        for key, (old, new) in find_changed_settings(checkpoint, config).items():
            if key.startswith(_IMMUTABLE_PREFIXES) and not key.startswith(_MUTABLE_PREFIXES):
                raise InputError(
                    f"{self.location} contains a run with {key}={old}, which cannot change to "
                    f"{new}; choose another --out, or resume it unchanged from "
                    f"{self.location}/{CONFIG}"
                )
        if checkpoint.read_policy().task != task:
            raise InputError(
                f"{self.location} contains a run with different observation or action spaces; "
                "choose another --out"
            )
        _fill_evaluation_fields(checkpoint)
        self._is_resumed = True
        return checkpoint

    def was_interrupted(self) -> bool:
        """Whether the last writing process exited without recording a final status."""
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            return json.loads(self.store.read(SUMMARY))["status"] == "running"
        return False

    def write_config(self, config: Config) -> None:
        """On resume the write is deferred, so a run with no budget left keeps its config.toml."""
        self._deferred_config = tomli_w.dumps(config.to_dict()).encode()
        if not (self._is_resumed and self.store.has_file(CONFIG)):
            self.write_deferred_config()

    def write_deferred_config(self) -> None:
        if self._deferred_config:
            self.store.write(CONFIG, self._deferred_config)
        self._deferred_config = None

    def write_summary(self, summary: Summary) -> None:
        self.store.write(SUMMARY, summary.model_dump_json(indent=2).encode() + b"\n")

    def write_visits(self, cells: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.savetxt(buffer, cells, "%d", ",", header="row,column,visits", comments="")
        self.store.write(VISITS_CSV, buffer.getvalue())

    def make_store_error(self, error: OSError) -> TrainingError:
        return TrainingError(
            f"cannot read or write {self.location}: {error}. After fixing this, the same "
            "command resumes from the last checkpoint"
        )

    def _find_latest_checkpoint(
        self, *readers: Callable[[Checkpoint], object], log: Callable[[str], object] = log_notice
    ) -> Checkpoint | None:
        try:
            return find_latest_checkpoint(self.store, *readers, log=log)
        except InputError as error:
            with suppress(OSError):
                if self.store.list_files(ROOT) and not self.store.has_file(SUMMARY):
                    raise InputError(
                        f"{self.location}/{ROOT} contains a {MANIFEST} that may belong to another "
                        f"program; choose another --out ({error})"
                    ) from error
            raise


def describe_scoring(settings: EvalConfig) -> str:
    """Serialize the settings that must match for two evaluation returns to be comparable."""
    names = {"episodes", "max_steps", "max_seconds", "policy"}
    return settings.model_dump_json(include=names) if settings.is_enabled else "off"


def _fill_evaluation_fields(checkpoint: Checkpoint) -> None:
    """Fill in fields that older manifests lack, if evaluation is enabled and has a score."""
    progress, settings = checkpoint.manifest.progress, checkpoint.read_config().eval
    if (
        not progress.best_eval_settings
        and settings.is_enabled
        and progress.best_eval_return is not None
    ):
        progress.best_eval_settings = describe_scoring(settings)
        progress.evaluated_learner_steps = progress.learner_steps
        progress.eval_episode_multiple = progress.episodes


def _is_at_step_zero(checkpoint: Checkpoint) -> bool:
    return checkpoint.is_newest and not checkpoint.manifest.progress.env_steps


def find_changed_settings(
    checkpoint: Checkpoint, config: Config
) -> dict[str, tuple[object, object]]:
    """Map changed keys to (old, new). `env.id` and `agent.name`, which affect others, are first."""
    old, new = (
        dict(flatten_settings(tomllib.loads(tomli_w.dumps(run_config.to_dict()))))
        for run_config in (checkpoint.read_config(), config)
    )
    keys = sorted(old | new, key=lambda key: (key not in ("env.id", "agent.name"), key))
    return {k: (old.get(k, "unset"), new.get(k, "unset")) for k in keys if old.get(k) != new.get(k)}
