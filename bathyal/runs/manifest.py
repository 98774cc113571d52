"""The manifest. Writing this file commits a checkpoint."""

import json
import zlib
from typing import Any, NamedTuple

from pydantic import BaseModel

from bathyal.errors import DamagedFileError, InputError
from bathyal.runs.formats import FORMAT_VERSION, validate_version
from bathyal.runs.progress import Progress
from bathyal.storage.store import Store


class StoredFile(NamedTuple):
    name: str  # relative to the run directory
    crc32: int

    @classmethod
    def write(cls, store: Store, name: str, data: bytes) -> "StoredFile":
        store.write(name, data)
        return cls(name, zlib.crc32(data))

    def read(self, store: Store) -> bytes:
        """Raises DamagedFileError if the file is missing or its CRC differs.

        Other errors may be transient, so they propagate instead of causing the file to be skipped.
        """
        try:
            data = store.read(self.name)
        except FileNotFoundError:
            raise DamagedFileError(f"{store.location}/{self.name} is missing") from None
        if zlib.crc32(data) != self.crc32:
            raise DamagedFileError(f"{store.location}/{self.name} is damaged")
        return data


class Snapshot(BaseModel):
    """Replay contents at `env_steps`. Segment files are immutable and shared by snapshots."""

    env_steps: int = 0
    priorities: StoredFile | None = None
    segments: list[StoredFile] = []

    def list_file_names(self) -> set[str]:
        return {file.name for file in (self.priorities, *self.segments) if file}


class Manifest(BaseModel):
    format: int = FORMAT_VERSION
    progress: Progress
    crc32: dict[str, int]  # by name, for the other files in the checkpoint's directory
    replay: Snapshot

    def pack(self) -> bytes:
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {"checksum": _compute_checksum(fields)}, indent=1).encode()

    @classmethod
    def read(cls, store: Store, name: str) -> "Manifest":
        location = f"{store.location}/{name}"
        try:
            fields = dict(json.loads(store.read(name)))
            if (version := validate_version(int(fields["format"]), location)) == 1:
                fields["replay"] = _convert_format_1_replay(fields, name)
            elif fields.pop("checksum") != _compute_checksum(fields):
                raise ValueError("the checksum differs")
            if version < 3:
                fields["progress"]["is_surveyed"] = False
            return cls.model_validate(fields)
        except InputError:
            raise
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise DamagedFileError(f"{location} is damaged") from error


def _compute_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _convert_format_1_replay(fields: dict[str, Any], name: str) -> dict[str, Any]:
    priorities = "priorities.safetensors"
    return {
        "env_steps": fields["progress"]["env_steps"],
        "priorities": (f"{name.rpartition('/')[0]}/{priorities}", fields["crc32"][priorities]),
        "segments": [
            (f"checkpoints/replay/{segment['name']}", segment["crc32"])
            for segment in fields["segments"]
        ],
    }
