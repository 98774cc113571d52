"""Reading n-step rows out of chunks, and decoding their frames.

Rows are identified by address, so that one compiled call can read a batch that spans thousands of
chunks. The holder of an address must keep its chunk alive.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from bathyal.accel.kernels import (
    CACHE_LINE,
    copy_memory,
    get_address,
    get_record_at,
    inlined,
    kernel,
    prefetch_address,
)
from bathyal.replay.chunk import STEP, Chunk, count_line_bytes
from bathyal.replay.codec import PADDING_BYTES, apply_patch, decode_key

_STEP_BYTES = STEP.itemsize
_ABSENT = -1  # as a key size: reuse the previous key; as a patch size: a frame of zeros
_PREFETCH_ROWS = 8  # prefetch distance


class RowFormat(NamedTuple):
    stack: int
    discount: float
    reward_clip: float


class Rows(NamedTuple):
    """A batch in its transfer format, with its frames still compressed."""

    action: np.ndarray  # [B]
    returns: np.ndarray  # [B] discounted sum of up to n clipped rewards
    discount: np.ndarray  # [B] multiplies the bootstrap value
    step_count: np.ndarray  # [B] steps in the return
    first_reward: np.ndarray  # [B] clipped
    fields: np.ndarray  # [B, 2] records, at the row's observation and at its bootstrap one
    sizes: np.ndarray  # [B, 2 * stack, 2] bytes of each frame's key and patch
    starts: np.ndarray  # [B] offset of each row's first key or patch in `frames`
    frames: np.ndarray  # keys and patches, concatenated

    def select_rows(self, rows: slice) -> "Rows":
        return Rows._make([*(column[rows] for column in self[:-1]), self.frames])


def get_row_addresses(chunk: Chunk) -> np.ndarray:
    """[rows, 3]: the addresses of each row's step record, its fields and its chunk's frames."""
    starts = [array.ctypes.data for array in (chunk.steps, chunk.fields, chunk.frames)]
    return chunk.rows[:, None] * np.array([_STEP_BYTES, chunk.fields.itemsize, 0]) + starts


def read_returns(
    addresses: np.ndarray, discount: float, reward_clip: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's action, n-step return and bootstrap discount."""
    row_count = len(addresses)
    out = (
        np.empty(row_count, np.int64),
        np.empty(row_count, np.float32),
        np.empty(row_count, np.float32),
    )
    _read_returns(addresses, discount, reward_clip, *out)
    return out


def read_rows(addresses: np.ndarray, field_dtype: np.dtype, row_format: RowFormat) -> Rows:
    row_count = len(addresses)
    action, returns, discount = read_returns(addresses, row_format.discount, row_format.reward_clip)
    records = np.empty((row_count, 2, field_dtype.itemsize), np.uint8)
    step_count, first_reward = np.empty((2, row_count), np.float32)
    _read_fields(addresses, records)
    _read_first_steps(addresses, row_format.reward_clip, step_count, first_reward)
    sizes = np.full((row_count, 2 * row_format.stack, 2), _ABSENT, np.int32)
    sources, starts = np.zeros(sizes.shape, np.int64), np.empty(row_count, np.int64)
    frames = np.empty(_locate_frames(addresses, sizes, sources, starts) + PADDING_BYTES, np.uint8)
    _copy_frames(sizes.ravel(), sources.ravel(), frames)
    typed_records: np.ndarray = np.ndarray((row_count, 2), field_dtype, records)
    return Rows(
        action, returns, discount, step_count, first_reward, typed_records, sizes, starts, frames
    )


def join_rows(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    offsets = accumulate((len(part.frames) for part in parts), initial=0)
    shifted_parts = (
        part._replace(starts=part.starts + offset)
        for part, offset in zip(parts, offsets, strict=False)
    )
    return Rows(*map(np.concatenate, zip(*shifted_parts, strict=True)))


def is_interleaved(stack: int, dtype: np.dtype) -> bool:
    """Convolutions need the stack axis last in memory; reordering is cheapest in decoding."""
    return stack == 4 and dtype.itemsize == 1


def decode_into(out: np.ndarray, rows: Rows, frame_shape: tuple[int, ...]) -> None:
    """Fill `out` [2, B, values] with each row's observation, then its bootstrap observation."""
    stack, out_bytes = rows.sizes.shape[1] // 2, out.view(np.uint8)
    scratch = np.empty((stack + 2, out_bytes.shape[2] // stack + PADDING_BYTES), np.uint8)
    frames = rows.frames.view()
    frames.flags.writeable = False  # as in arrays from Ray, so numba compiles one signature
    sizes, starts = rows.sizes.copy(), rows.starts.copy()
    line_bytes, interleave = (
        count_line_bytes(frame_shape, out.itemsize),
        is_interleaved(stack, out.dtype),
    )
    _decode_rows(sizes, starts, frames, line_bytes, interleave, scratch, out_bytes)


@inlined
def _get_step(address: int, offset: int = 0) -> Any:
    return get_record_at(address + offset * _STEP_BYTES, STEP)


@kernel
def _read_returns(
    addresses: np.ndarray,
    discount: float,
    reward_clip: float,
    actions: np.ndarray,
    returns: np.ndarray,
    discounts: np.ndarray,
) -> None:
    for row in range(len(addresses)):
        upcoming_address = addresses[min(row + _PREFETCH_ROWS, len(addresses) - 1), 0]
        for cache_line in range(-1, 3):
            prefetch_address(upcoming_address + cache_line * CACHE_LINE)
        address = addresses[row, 0]
        return_length = np.int64(_get_step(address).return_length)
        total, factor = 0.0, 1.0
        for offset in range(return_length):
            total += factor * min(max(_get_step(address, offset).reward, -reward_clip), reward_clip)
            factor *= discount
        actions[row], returns[row] = _get_step(address).action, total
        discounts[row] = 0.0 if _get_step(address, return_length).terminal else factor


@kernel
def _read_first_steps(
    addresses: np.ndarray, reward_clip: float, step_counts: np.ndarray, rewards: np.ndarray
) -> None:
    for row in range(len(addresses)):
        step = _get_step(addresses[row, 0])
        step_counts[row] = step.return_length
        rewards[row] = min(max(step.reward, -reward_clip), reward_clip)


@kernel
def _read_fields(addresses: np.ndarray, out: np.ndarray) -> None:
    row_count, _, size = out.shape
    for row in range(row_count):
        prefetch_address(addresses[min(row + _PREFETCH_ROWS, row_count - 1), 1])
        return_length = np.int64(_get_step(addresses[row, 0]).return_length)
        copy_memory(addresses[row, 1], get_address(out, 2 * row * size), size)
        copy_memory(
            addresses[row, 1] + return_length * size, get_address(out, (2 * row + 1) * size), size
        )


@kernel
def _locate_frames(
    addresses: np.ndarray, sizes: np.ndarray, sources: np.ndarray, starts: np.ndarray
) -> int:
    """Fill `sizes`, `sources` and `starts`, and return the frames' total size in bytes."""
    stack, total_bytes = sizes.shape[1] // 2, 0
    for row in range(len(addresses)):
        address, frames, starts[row] = addresses[row, 0], addresses[row, 2], total_bytes
        key = (np.int64(-1), np.int64(-1))
        for slot in range(2 * stack):
            newest_offset = np.int64(_get_step(address).return_length) if slot >= stack else 0
            age = (stack if slot < stack else 2 * stack) - 1 - slot
            if age > _get_step(address, newest_offset).history_length:
                continue
            step = _get_step(address, newest_offset - age)
            if key != (np.int64(step.key_start), np.int64(step.key_size)):
                key = (np.int64(step.key_start), np.int64(step.key_size))
                sources[row, slot, 0], sizes[row, slot, 0] = frames + key[0], key[1]
                total_bytes += key[1]
            sources[row, slot, 1], sizes[row, slot, 1] = frames + step.patch_start, step.patch_size
            total_bytes += np.int64(step.patch_size)
    return total_bytes


@kernel
def _copy_frames(sizes: np.ndarray, sources: np.ndarray, out: np.ndarray) -> None:
    offset = 0
    for i in range(len(sizes)):
        upcoming_index = min(i + 4 * _PREFETCH_ROWS, len(sizes) - 1)
        for line_offset in range(0, sizes[upcoming_index], CACHE_LINE):
            prefetch_address(sources[upcoming_index] + line_offset)
        if sizes[i] > 0:
            copy_memory(sources[i], get_address(out, offset), sizes[i])
            offset += sizes[i]


@kernel
def _decode_rows(
    sizes: np.ndarray,
    starts: np.ndarray,
    data: np.ndarray,
    line_bytes: int,
    interleave: bool,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    stack, frame_bytes = len(scratch) - 2, scratch.shape[1] - PADDING_BYTES
    edges, key = scratch[stack], scratch[stack + 1]
    for row in range(len(sizes)):
        offset = starts[row]
        for side in range(2):
            for slot in range(stack):
                frame = scratch[slot]
                key_size = np.int64(sizes[row, side * stack + slot, 0])
                patch_size = np.int64(sizes[row, side * stack + slot, 1])
                if key_size != _ABSENT:
                    decode_key(data, offset, key_size, line_bytes, edges, key)
                    offset += key_size
                if patch_size == _ABSENT:
                    for i in range(frame_bytes):
                        frame[i] = 0
                else:
                    copy_memory(get_address(key), get_address(frame), frame_bytes)
                    apply_patch(data, offset, patch_size, frame)
                    offset += patch_size
                if not interleave:
                    copy_memory(
                        get_address(frame),
                        get_address(out[side, row], slot * frame_bytes),
                        frame_bytes,
                    )
            if interleave:
                _interleave_four_frames(scratch, frame_bytes, out[side, row])


@kernel
def _interleave_four_frames(frames: np.ndarray, frame_bytes: int, out: np.ndarray) -> None:
    a, b, c, d = frames[0], frames[1], frames[2], frames[3]
    for i in range(frame_bytes):
        out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3] = a[i], b[i], c[i], d[i]
