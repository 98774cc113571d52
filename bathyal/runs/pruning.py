"""Deletes old checkpoints. A file is deleted only if it is identified as written by Bathyal."""

import re
from collections import defaultdict
from contextlib import suppress

from bathyal.errors import InputError
from bathyal.runs import formats
from bathyal.runs.checkpoints import BEST, LAST, MANIFEST, ROOT, TRAINING, VISITS, get_file_name
from bathyal.runs.manifest import Manifest
from bathyal.runs.names import CONFIG
from bathyal.storage.directory_store import TEMPORARY_NAME
from bathyal.storage.store import Store

# Starts a checkpoint's config.toml, which is written first and deleted last. It identifies a
# checkpoint whose manifest is missing or damaged.
CONFIG_MARKER = b"# Written by Bathyal, as part of a checkpoint.\n"

_CHECKPOINT_FILE = re.compile(rf"{ROOT}/(\d{{6,}})/([^/]+)")
_REPLAY_FILE = re.compile(rf"{ROOT}/replay/\d{{6,}}(-\w+)?\.safetensors")


class Pruner:
    def __init__(self, store: Store, keep_count: int, damaged_numbers: set[int]) -> None:
        self._store = store
        self._keep_count = keep_count
        self._damaged_numbers = damaged_numbers
        self._is_own_replay_file: dict[str, bool] = {}

    def record_replay_files(self, names: set[str]) -> None:
        """Mark files that a manifest references as Bathyal's, without reading them."""
        self._is_own_replay_file |= dict.fromkeys(names, True)

    def prune(self, current_replay_files: set[str], includes_replay: bool) -> None:
        names = self._store.list_files(ROOT)
        files_by_number = defaultdict[int, set[str]](set)
        for match in filter(None, map(_CHECKPOINT_FILE.fullmatch, names)):
            files_by_number[int(match[1])].add(match[2])
        manifests = {number: self._read_manifest(number) for number in sorted(files_by_number)}
        intact_manifests = {
            n: candidate
            for n, candidate in manifests.items()
            if candidate and n not in self._damaged_numbers
        }
        kept_numbers, referenced_files = (
            list(intact_manifests)[-self._keep_count :],
            set(current_replay_files),
        )
        for number in kept_numbers:
            referenced_files |= intact_manifests[number].replay.list_file_names()
        for number, manifest in manifests.items():
            if kept_numbers and number < kept_numbers[0]:
                self._remove_checkpoint(number, manifest, files_by_number[number])
        for name in set(names) - referenced_files if includes_replay else ():
            if self._identify_replay_file(name):
                self._store.remove(name)
                self._is_own_replay_file.pop(name, None)

    def _read_manifest(self, number: int) -> Manifest | None:
        with suppress(InputError):
            manifest = Manifest.read(self._store, get_file_name(number, MANIFEST))
            self.record_replay_files(manifest.replay.list_file_names())
            return manifest
        return None

    def _remove_checkpoint(self, number: int, manifest: Manifest | None, files: set[str]) -> None:
        if manifest:
            own_files = set(manifest.crc32)
        elif CONFIG in files and self._store.read(get_file_name(number, CONFIG)).startswith(
            CONFIG_MARKER
        ):
            own_files = {LAST, BEST, TRAINING, VISITS}
        else:
            return
        own_files |= set(filter(TEMPORARY_NAME.fullmatch, files))
        # Delete the manifest first, so that a partly deleted checkpoint is never opened.
        for name in (MANIFEST, *(own_files - {CONFIG}), CONFIG):
            if name in files:
                self._store.remove(get_file_name(number, name))

    def _identify_replay_file(self, name: str) -> bool:
        """Whether Bathyal wrote `name`. An interrupted snapshot leaves unreferenced files."""
        if name not in self._is_own_replay_file and _REPLAY_FILE.fullmatch(name):
            self._is_own_replay_file[name] = False
            with suppress(InputError, FileNotFoundError):
                arrays, _ = formats.unpack_arrays(self._store.read(name), name)
                self._is_own_replay_file[name] = "index" in arrays
        is_temporary = TEMPORARY_NAME.fullmatch(name.removeprefix(f"{ROOT}/replay/"))
        return bool(is_temporary) or self._is_own_replay_file.get(name, False)
