"""Stored formats: safetensors and JSON, never pickle. docs/runs.md describes them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import load, save

from bathyal.agents import parse_stored_settings
from bathyal.agents.base import Arrays
from bathyal.agents.weights import Weights
from bathyal.config import AgentConfig, WeightsChoice
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.replay.chunk import STEP, Chunk, ChunkId
from bathyal.utils.trust import require_trust
from bathyal.utils.user_code import list_missing_imports

FORMAT_VERSION = 4

# Each chunk's shard index, and the priorities of its rows that have not been evicted.
LiveChunks = dict[ChunkId, tuple[int, np.ndarray]]


class SavedPolicy(NamedTuple):
    settings: AgentConfig
    task: Task
    weights: Weights
    choice: WeightsChoice | None = None  # None if read from a standalone weights file


def validate_version(version: int, location: str) -> int:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{location} has format {version}, and this Bathyal reads formats up to "
            f"{FORMAT_VERSION}: upgrade Bathyal"
        )
    return version


def pack_arrays(arrays: Mapping[str, np.ndarray], **metadata: str) -> bytes:
    return save(dict(arrays), {"format": str(FORMAT_VERSION), **metadata})


def unpack_arrays(data: bytes, location: str) -> tuple[Arrays, dict[str, str]]:
    try:
        arrays = load(data)
    except (KeyError, SafetensorError) as error:
        raise InputError(f"cannot read {location} as a safetensors file: {error}") from error
    header = data[8 : 8 + int.from_bytes(data[:8], "little")]  # `load` omits the metadata
    metadata = json.loads(header).get("__metadata__", {})
    if not metadata.get("format", "").isdecimal():
        raise InputError(f"{location} was not written by Bathyal")
    validate_version(int(metadata["format"]), location)
    return arrays, metadata


def pack_policy(policy: SavedPolicy) -> bytes:
    return pack_arrays(
        policy.weights.arrays,
        agent=policy.settings.model_dump_json(),
        task=TypeAdapter(Task).dump_json(policy.task).decode(),
        learner_steps=str(policy.weights.version),
    )


def unpack_policy(data: bytes, location: str) -> SavedPolicy:
    arrays, metadata = unpack_arrays(data, location)
    if "agent" not in metadata:
        raise InputError(f"{location} contains no policy; use best.safetensors or last.safetensors")
    require_trust(list_missing_imports(fields := json.loads(metadata["agent"])), location)
    return SavedPolicy(
        parse_stored_settings(fields),
        TypeAdapter(Task).validate_json(metadata["task"]),
        Weights(int(metadata["learner_steps"]), arrays),
    )


def pack_chunks(chunks: Sequence[Chunk]) -> bytes:
    arrays = {
        name: np.frombuffer(b"".join(getattr(chunk, name).data for chunk in chunks), np.uint8)
        for name in ("steps", "fields", "frames")
    }
    arrays["index"] = np.array(
        [(*chunk.id, len(chunk.steps), len(chunk.frames)) for chunk in chunks], np.int64
    )
    return pack_arrays(arrays, fields=json.dumps(chunks[0].fields.dtype.descr))


def unpack_chunks(data: bytes, location: str) -> Iterator[Chunk]:
    arrays, metadata = unpack_arrays(data, location)
    layout = np.dtype([tuple(field) for field in json.loads(metadata["fields"])])
    step_offset = frame_offset = 0
    for incarnation, sequence, step_count, frame_bytes in arrays["index"].tolist():
        steps, fields = (
            np.ndarray(step_count, dtype, arrays[name], step_offset * dtype.itemsize)
            for name, dtype in (("steps", STEP), ("fields", layout))
        )
        frames = arrays["frames"][frame_offset : frame_offset + frame_bytes]
        yield Chunk(ChunkId(incarnation, sequence), steps, fields, frames).copy()
        step_offset, frame_offset = step_offset + step_count, frame_offset + frame_bytes


def pack_priorities(live_chunks: LiveChunks) -> bytes:
    index = [(shard, *chunk_id, len(values)) for chunk_id, (shard, values) in live_chunks.items()]
    chunk_priorities = [np.empty(0, np.float32), *(values for _, values in live_chunks.values())]
    return pack_arrays(
        {
            "index": np.array(index, np.int64).reshape(-1, 4),
            "priorities": np.concatenate(chunk_priorities),
        }
    )


def unpack_priorities(data: bytes, location: str) -> LiveChunks:
    arrays, _ = unpack_arrays(data, location)
    chunk_priorities = np.split(arrays["priorities"], arrays["index"][:, 3].cumsum())
    return {
        ChunkId(incarnation, sequence): (shard, chunk_priorities[i])
        for i, (shard, incarnation, sequence, _) in enumerate(arrays["index"].tolist())
    }
