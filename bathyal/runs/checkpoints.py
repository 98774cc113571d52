"""Finds and reads the newest intact checkpoint."""

import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from bathyal.agents import parse_stored_settings
from bathyal.agents.base import Arrays
from bathyal.agents.weights import Weights
from bathyal.config import Config, WeightsChoice
from bathyal.errors import DamagedFileError, InputError, log_notice
from bathyal.learner.learner import LearnerState
from bathyal.runs import formats
from bathyal.runs.manifest import Manifest, StoredFile
from bathyal.runs.names import CONFIG, SWEEP
from bathyal.runs.progress import Progress
from bathyal.storage.store import Location, Store, convert_store_errors, open_parent, open_store
from bathyal.utils.trust import require_trust
from bathyal.utils.user_code import list_env_imports, list_missing_imports

ROOT, MANIFEST = "checkpoints", "manifest.json"
LAST, BEST, TRAINING = "last.safetensors", "best.safetensors", "training.safetensors"
VISITS = "visits.safetensors"


class RunState(NamedTuple):
    progress: Progress
    learner: LearnerState
    best: Weights | None = None
    visits: Arrays | None = None  # from `VisitCounts.pack`


def get_file_name(number: int, name: str) -> str:
    return f"{ROOT}/{number:06}/{name}"


def list_committed_checkpoints(names: list[str]) -> list[int]:
    matches = (re.fullmatch(rf"{ROOT}/(\d{{6,}})/{MANIFEST}", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


class Checkpoint:
    """A committed checkpoint. Each file is read and checksummed once, then cached."""

    def __init__(self, store: Store, number: int, is_newest: bool = True) -> None:
        self.number = number
        self.is_newest = is_newest
        self.manifest = Manifest.read(store, get_file_name(number, MANIFEST))
        self._store = store
        self._files: dict[str, bytes] = {}

    def read_config(self) -> Config:
        settings = tomllib.loads(self._read_file(CONFIG).decode())
        env_code = list_env_imports(settings["env"], skip_imported=True)
        require_trust(list_missing_imports(settings["agent"]), self._store.location, env_code)
        return Config.model_validate(settings | {"agent": parse_stored_settings(settings["agent"])})

    def read_policy(self, choice: WeightsChoice | None = None) -> formats.SavedPolicy:
        """`choice` defaults to the best weights, unless training continued without evaluation."""
        config, has_best = self.read_config(), BEST in self.manifest.crc32
        if choice not in (None, "best", "last"):
            raise InputError(f"weights must be best or last, got {choice!r}")
        if choice == "best" and not has_best:
            raise InputError(
                f"{self._store.location} has no best weights: it was never evaluated, or resumed "
                "with other eval.* settings. Use the last weights, or train with eval.every_steps"
            )
        is_best_current = (
            has_best and config.eval.is_enabled and not self.manifest.progress.is_best_stale
        )
        choice = choice or ("best" if is_best_current else "last")
        name = BEST if choice == "best" else LAST
        policy = formats.unpack_policy(self._read_file(name), self._format_path(name))
        # Formats 1 to 3 store frame_stack and action_repeat only in config.toml.
        env = config.env
        task = replace(policy.task, frame_stack=env.frame_stack, action_repeat=env.action_repeat)
        return policy._replace(task=task, choice=choice)

    def read_state(self) -> RunState:
        return RunState(
            self.manifest.progress.model_copy(deep=True),
            LearnerState(self.read_policy("last").weights, self._read_arrays(TRAINING)),
            self.read_policy("best").weights if BEST in self.manifest.crc32 else None,
            self._read_arrays(VISITS) if VISITS in self.manifest.crc32 else None,
        )

    def _read_arrays(self, name: str) -> Arrays:
        return formats.unpack_arrays(self._read_file(name), self._format_path(name))[0]

    def _read_file(self, name: str) -> bytes:
        if name not in self._files:
            file = StoredFile(get_file_name(self.number, name), self.manifest.crc32.get(name, -1))
            self._files[name] = file.read(self._store)
        return self._files[name]

    def _format_path(self, name: str) -> str:
        return f"{self._store.location}/{get_file_name(self.number, name)}"


def find_latest_checkpoint(
    store: Store,
    *readers: Callable[[Checkpoint], object],
    log: Callable[[str], object] = log_notice,
) -> Checkpoint | None:
    """Return the newest checkpoint whose config and `readers` raise no DamagedFileError."""
    errors: list[DamagedFileError] = []
    with convert_store_errors(store):
        for number in reversed(list_committed_checkpoints(store.list_files(ROOT))):
            try:
                checkpoint = Checkpoint(store, number, is_newest=not errors)
                for reader in (Checkpoint.read_config, *readers):
                    reader(checkpoint)
            except DamagedFileError as error:
                errors.append(error)
                continue
            for skipped_error in errors:
                log(f"{skipped_error}; using checkpoint {number:06} instead")
            return checkpoint
    if errors:
        raise InputError(f"no checkpoint is intact: {'; '.join(map(str, errors))}")
    return None


def require_checkpoint(run: Location, choice: WeightsChoice | None = None) -> Checkpoint:
    store = open_store(run)
    if checkpoint := find_latest_checkpoint(
        store, lambda checkpoint: checkpoint.read_policy(choice)
    ):
        return checkpoint
    if store.has_file(SWEEP):
        raise InputError(f"{store.location} is a sweep; specify one of the runs under its runs/")
    raise InputError(f"{store.location} is not a run directory: there is no {ROOT}/*/{MANIFEST}")


def read_saved_policy(
    location: Location, choice: WeightsChoice | None = None
) -> formats.SavedPolicy:
    """Read a weights file, or the policy that `Checkpoint.read_policy` selects in a run."""
    parent_store, name = open_parent(location)
    with convert_store_errors(parent_store):
        if not parent_store.has_file(name):
            return require_checkpoint(location, choice).read_policy(choice)
        if choice:
            raise InputError(
                f"{os.fspath(location)} is a single weights file: weights={choice} requires a run"
            )
        return formats.unpack_policy(parent_store.read(name), os.fspath(location))
