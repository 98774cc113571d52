"""Indexes the positions where images differ from their background, and the outputs affected.

A position is identified by its offset in a dense array [B, positions, channels]. Offsets are listed
per group of a few images, whose activations fit in cache and belong to one thread.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import prange

from bathyal.accel.kernels import (
    BYTE_LANES,
    find_differing_bytes,
    find_lowest_bit,
    kernel,
    load_vector,
    parallel,
)

_GROUP_SIZE = 4
_BACKGROUND_SAMPLE_COUNT = 9  # images used to estimate the background


class ChangeIndices(NamedTuple):
    offsets: np.ndarray  # [groups, capacity]
    counts: np.ndarray  # [groups]


class Links(NamedTuple):
    """For each kernel tap, the changed inputs that it reads and the outputs that it updates."""

    inputs: np.ndarray  # [groups, taps, capacity]
    outputs: np.ndarray  # [groups, taps, capacity]
    counts: np.ndarray  # [groups, taps]


class Geometry(NamedTuple):
    size: tuple[int, int]  # of the input
    kernel: tuple[int, int]
    stride: tuple[int, int]
    channels: tuple[int, int]  # in and out

    @property
    def out_size(self) -> tuple[int, int]:
        height, width = ((self.size[i] - self.kernel[i]) // self.stride[i] + 1 for i in range(2))
        return height, width


def estimate_background(images: np.ndarray) -> np.ndarray:
    """Each byte's majority value, if any. The estimate affects only speed, not results."""
    samples = images.reshape(len(images), -1)[:: -(-len(images) // _BACKGROUND_SAMPLE_COUNT)].copy()
    candidates, counters = np.zeros((2, samples.shape[1]), np.uint8)
    _find_majority(samples, candidates, counters)
    return candidates.reshape(images.shape[1:])


def find_changes(
    images: np.ndarray, background: np.ndarray, scale: float, cell_width: int
) -> tuple[np.ndarray, ChangeIndices]:
    """Scaled differences [B, cells of `cell_width` pixels, values], set only in changed cells."""
    count, height, width, channels = images.shape
    changes = np.empty((count, height * (width // cell_width), cell_width * channels), np.float32)
    indices = _allocate_indices(count, changes.shape[1])
    flat = images.reshape(count, -1)
    _find_batch_changes(
        flat, background.ravel(), np.float32(scale), width * channels, changes, *indices
    )
    return changes, indices


def link_changes(
    changed: ChangeIndices, image_count: int, geometry: Geometry
) -> tuple[Links, ChangeIndices]:
    """Return the input-output links of one convolution, and the outputs that change."""
    tap_count, position_count = (
        geometry.kernel[0] * geometry.kernel[1],
        math.prod(geometry.out_size),
    )
    output_indices = _allocate_indices(image_count, position_count)
    group_count, capacity = output_indices.offsets.shape
    inputs, outputs = np.empty((2, group_count, tap_count, capacity), np.int64)
    links = Links(inputs, outputs, np.zeros((group_count, tap_count), np.int64))
    is_visited = np.zeros((image_count, position_count), bool)
    _fill_links(
        *changed,
        _compute_fan_out(geometry),
        *geometry.channels,
        is_visited,
        *links,
        *output_indices,
    )
    return links, output_indices


def index_all_positions(geometry: Geometry) -> ChangeIndices:
    """Index every input position of one image."""
    positions = geometry.size[0] * geometry.size[1]
    return ChangeIndices(np.arange(positions)[None] * geometry.channels[0], np.array([positions]))


def _allocate_indices(image_count: int, position_count: int) -> ChangeIndices:
    group_count = -(-image_count // _GROUP_SIZE)
    return ChangeIndices(
        np.empty((group_count, _GROUP_SIZE * position_count), np.int64),
        np.zeros(group_count, np.int64),
    )


@cache
def _compute_fan_out(geometry: Geometry) -> np.ndarray:
    """[input positions, max fan-out + 1, 2]: each (tap, output position), padded with -1."""
    (height, width), (stride_y, stride_x) = geometry.size, geometry.stride
    fan_outs: list[list[tuple[int, int]]] = [[] for _ in range(height * width)]
    for out, (y, x) in enumerate(np.ndindex(geometry.out_size)):
        for tap, (dy, dx) in enumerate(np.ndindex(geometry.kernel)):
            fan_outs[(y * stride_y + dy) * width + x * stride_x + dx].append((tap, out))
    max_fan_out = max(map(len, fan_outs))
    return np.array(
        [pairs + [(-1, -1)] * (max_fan_out + 1 - len(pairs)) for pairs in fan_outs], np.int32
    )


@kernel
def _find_majority(samples: np.ndarray, candidates: np.ndarray, counters: np.ndarray) -> None:
    for j in range(len(samples)):  # Boyer and Moore's majority vote
        sample = samples[j]
        for i in range(len(sample)):
            value, candidate, counter = sample[i], candidates[i], counters[i]
            candidate = candidate if counter else value
            candidates[i], counters[i] = candidate, counter + 2 * (candidate == value) - 1


@parallel
def _find_batch_changes(
    images: np.ndarray,
    background: np.ndarray,
    scale: np.float32,
    row_bytes: int,
    changes: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
) -> None:
    for group in prange(len(counts)):
        for i in range(group * _GROUP_SIZE, min((group + 1) * _GROUP_SIZE, len(images))):
            start, free_offsets = i * changes[i].size, offsets[group, counts[group] :]
            counts[group] += _find_image_changes(
                images[i], background, scale, row_bytes, changes[i], start, free_offsets
            )


@kernel
def _find_image_changes(
    image: np.ndarray,
    background: np.ndarray,
    scale: np.float32,
    row_bytes: int,
    changes: np.ndarray,
    start: int,
    offsets: np.ndarray,
) -> int:
    cell_size = changes.shape[1]
    column_count, count, byte_index = row_bytes // cell_size, 0, 0
    while byte_index < image.size:
        window = min(byte_index, image.size - BYTE_LANES)
        bits = find_differing_bytes(
            load_vector(image, window), load_vector(background, window)
        ) >> (byte_index - window)
        if not bits:
            byte_index += BYTE_LANES
            continue
        byte_index += find_lowest_bit(bits)
        row = np.int64(np.uint32(byte_index) // np.uint32(row_bytes))
        column = np.int64(np.uint32(byte_index - row * row_bytes) // np.uint32(cell_size))
        if column == column_count:  # remainder pixels at the end of a row
            byte_index = (row + 1) * row_bytes
            continue
        byte_index, cell = row * row_bytes + column * cell_size, row * column_count + column
        new, old, change = image[byte_index:], background[byte_index:], changes[cell]
        for i in range(cell_size):
            change[i] = np.float32(np.int32(new[i]) - np.int32(old[i])) * scale
        offsets[count] = start + cell * cell_size
        byte_index, count = byte_index + cell_size, count + 1
    return count


@parallel
def _fill_links(
    changed: np.ndarray,
    changed_counts: np.ndarray,
    fan_out: np.ndarray,
    channels_in: int,
    channels_out: int,
    is_visited: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    counts: np.ndarray,
    output_offsets: np.ndarray,
    output_counts: np.ndarray,
) -> None:
    for group in prange(len(changed)):
        output_count = 0
        for i in range(changed_counts[group]):
            offset = changed[group, i]
            image, position = divmod(offset // channels_in, len(fan_out))
            for j in range(fan_out.shape[1]):
                tap, out = fan_out[position, j, 0], fan_out[position, j, 1]
                if tap < 0:
                    break
                out_offset, slot = (
                    (image * is_visited.shape[1] + out) * channels_out,
                    counts[group, tap],
                )
                inputs[group, tap, slot], outputs[group, tap, slot] = offset, out_offset
                counts[group, tap] = slot + 1
                if not is_visited[image, out]:
                    is_visited[image, out], output_offsets[group, output_count] = True, out_offset
                    output_count += 1
        output_counts[group] = output_count
