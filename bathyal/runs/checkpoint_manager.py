"""Writes and commits a run's checkpoints."""

import threading
from contextlib import suppress

import tomli_w

from bathyal.config import Config
from bathyal.envs.task import Task
from bathyal.runs import formats
from bathyal.runs.checkpoints import (
    BEST,
    LAST,
    MANIFEST,
    ROOT,
    TRAINING,
    VISITS,
    Checkpoint,
    RunState,
    get_file_name,
    list_committed_checkpoints,
)
from bathyal.runs.manifest import Manifest, Snapshot, StoredFile
from bathyal.runs.names import CONFIG
from bathyal.runs.pruning import CONFIG_MARKER, Pruner
from bathyal.storage.store import Store


class CheckpointManager:
    """One thread may add checkpoints while another attaches replay snapshots."""

    def __init__(
        self, store: Store, config: Config, task: Task, resumed: Checkpoint | None
    ) -> None:
        self._store = store
        self._config = config
        self._task = task
        numbers = list_committed_checkpoints(store.list_files(ROOT))
        damaged_numbers = {number for number in numbers if resumed and number > resumed.number}
        self._pruner = Pruner(store, config.checkpoint.keep, damaged_numbers)
        self._number = resumed.number if resumed else max(numbers, default=-1)
        self._replay = resumed.manifest.replay if resumed else Snapshot()
        self._lock = threading.Lock()

    def add_checkpoint(self, state: RunState) -> int:
        """Commit a checkpoint that references the last complete snapshot. Returns its number."""
        number, files = self._find_free_number(), self._pack_files(state)
        try:
            crc32 = {
                name: StoredFile.write(self._store, get_file_name(number, name), data).crc32
                for name, data in files.items()
            }
            with self._lock:
                manifest = Manifest(progress=state.progress, crc32=crc32, replay=self._replay)
                self._commit(number, manifest)
        except OSError:
            with suppress(OSError):  # remove partial files, since the disk may be full
                for name in (MANIFEST, *reversed(files)):
                    self._store.remove(get_file_name(number, name))
            raise
        self.prune_files()
        return number

    def attach_snapshot(self, snapshot: Snapshot) -> None:
        """Make the newest checkpoint, and later ones, reference `snapshot`."""
        with self._lock:
            self._commit(self._number, self._manifest.model_copy(update={"replay": snapshot}))

    def prune_files(self, includes_replay: bool = False) -> None:
        """Only the snapshot thread may set `includes_replay`: its new files are unreferenced."""
        with self._lock:
            self._pruner.prune(self._replay.list_file_names(), includes_replay=includes_replay)

    def _find_free_number(self) -> int:
        """Return a checkpoint number that no existing directory or replay file uses."""
        replay_names, number = self._store.list_files(f"{ROOT}/replay"), self._number + 1
        while self._store.is_name_taken(f"{ROOT}/{number:06}") or any(
            name.startswith(f"{ROOT}/replay/{number:06}-") for name in replay_names
        ):
            number += 1
        return number

    def _commit(self, number: int, manifest: Manifest) -> None:
        self._store.write(get_file_name(number, MANIFEST), manifest.pack())
        self._number, self._manifest, self._replay = number, manifest, manifest.replay
        self._pruner.record_replay_files(self._replay.list_file_names())

    def _pack_files(self, state: RunState) -> dict[str, bytes]:
        files = {CONFIG: CONFIG_MARKER + tomli_w.dumps(self._config.to_dict()).encode()}
        for name, weights in ((LAST, state.learner.weights), (BEST, state.best)):
            if weights:
                policy = formats.SavedPolicy(self._config.agent, self._task, weights)
                files[name] = formats.pack_policy(policy)
        if state.visits:
            files[VISITS] = formats.pack_arrays(state.visits)
        return files | {TRAINING: formats.pack_arrays(state.learner.training)}
