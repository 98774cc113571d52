"""The chunk: the immutable unit of data in actor messages, shards and snapshots."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bathyal.errors import TrainingError
from bathyal.replay.codec import encode_frames

Fields = Mapping[str, np.ndarray]

# One record per observation. An episode's last observation has a record but no action.
STEP = np.dtype(
    [
        ("key_start", "<u4"),
        ("key_size", "<u4"),
        ("patch_start", "<u4"),
        ("patch_size", "<u4"),
        ("action", "<i4"),
        ("reward", "<f4"),  # raw
        ("history_length", "u1"),  # preceding frames of this episode in this observation's stack
        ("return_length", "u1"),  # steps in this row's return; 0 where the record is only context
        ("terminal", "u1"),  # the episode terminated on reaching this observation
        ("unused", "u1"),
    ]
)
_SPAN_FIELDS = ("key_start", "key_size", "patch_start", "patch_size")


class ChunkId(NamedTuple):
    incarnation: int  # of the actor: never reused within a run
    sequence: int


class Chunk(NamedTuple):
    """Sequences of consecutive steps, with all the context that their rows need."""

    id: ChunkId
    steps: np.ndarray  # [P] STEP
    fields: np.ndarray  # [P] records: the action mask and the agent's extra fields
    frames: np.ndarray  # compressed bytes

    @property
    def rows(self) -> np.ndarray:
        """The positions that replay may sample."""
        return self.steps["return_length"].nonzero()[0]

    @property
    def nbytes(self) -> int:
        return self.steps.nbytes + self.fields.nbytes + self.frames.nbytes

    def copy(self) -> "Chunk":
        return Chunk(self.id, self.steps.copy(), self.fields.copy(), self.frames.copy())


def validate_layout(actual: np.dtype, expected: np.dtype) -> None:
    """Raise unless two chunks' field records have the same names, dtypes, shapes and order."""
    if actual != expected:
        raise TrainingError(
            f"the agent's stored_fields returns {actual.descr}, but replay holds rows with "
            f"{expected.descr}; restore that layout, or start a new run with --from"
        )


def count_line_bytes(frame_shape: tuple[int, ...], itemsize: int) -> int:
    """Return the size in bytes of one image line. A vector counts as one line."""
    return itemsize * math.prod(frame_shape[1:] or frame_shape)


def make_chunk(chunk_id: ChunkId, steps: np.ndarray, frames: np.ndarray, fields: Fields) -> Chunk:
    """Compress `frames` [P, ...] and write each frame's byte spans into `steps`."""
    step_count = len(steps)
    line_bytes = count_line_bytes(frames.shape[1:], frames.itemsize)
    data, spans = encode_frames(
        np.ascontiguousarray(frames).reshape(step_count, -1).view(np.uint8), line_bytes
    )
    for name, column in zip(_SPAN_FIELDS, spans.T, strict=True):
        steps[name] = column
    records = np.empty(
        step_count, [(name, array.dtype, array.shape[1:]) for name, array in fields.items()]
    )
    for name, array in fields.items():
        records[name] = array
    return Chunk(chunk_id, steps, records, data)
