"""Lossless frame compression that decodes any one frame at about the speed of a copy.

A frame is a patch against a key frame: runs of (bytes to skip, length, new bytes), with one
byte for each count. A key frame is XOR-ed with itself one line up, which leaves only its
horizontal edges, and stored as a patch against zeros.

Kernels move whole vectors, so every frame and patch must be followed by `PADDING_BYTES` bytes.
"""

import numpy as np

from bathyal.accel.kernels import (
    BYTE_LANES,
    copy_memory,
    find_differing_bytes,
    find_lowest_bit,
    get_address,
    kernel,
    load_vector,
    splice_vectors,
    store_vector,
    xor,
)

PADDING_BYTES = 2 * BYTE_LANES

_MAX_RUN_LENGTH = 255
_RUN_HEADER_BYTES = 2
_STRIDE = BYTE_LANES - _RUN_HEADER_BYTES  # a gap that ends a run must fit within one vector


def encode_frames(frames: np.ndarray, line_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Compress `frames` [P, bytes], whose lines are `line_bytes` long.

    Returns the data and, for each frame, (key start, key size, patch start, patch size).
    """
    frame_count, frame_bytes = frames.shape
    max_encoded_bytes = frame_bytes + _RUN_HEADER_BYTES * (frame_bytes // _MAX_RUN_LENGTH + 2)
    data, spans = (
        np.empty(frame_count * max_encoded_bytes + PADDING_BYTES, np.uint8),
        np.empty((frame_count, 4), np.uint32),
    )
    size = _encode_into(
        frames, line_bytes, np.zeros((4, frame_bytes + PADDING_BYTES), np.uint8), data, spans
    )
    return data[:size].copy(), spans


@kernel
def apply_patch(data: np.ndarray, start: int, size: int, frame: np.ndarray) -> None:
    patch, read_offset, write_offset = data[start:], 0, 0
    while read_offset < size:
        write_offset += patch[np.uint64(read_offset)]
        length = np.int64(patch[np.uint64(read_offset + 1)])
        read_offset += _RUN_HEADER_BYTES
        while length > BYTE_LANES:
            store_vector(frame, write_offset, load_vector(patch, read_offset))
            read_offset, write_offset, length = (
                read_offset + BYTE_LANES,
                write_offset + BYTE_LANES,
                length - BYTE_LANES,
            )
        store_vector(
            frame,
            write_offset,
            splice_vectors(
                length, load_vector(patch, read_offset), load_vector(frame, write_offset)
            ),
        )
        read_offset, write_offset = read_offset + length, write_offset + length


@kernel
def decode_key(
    data: np.ndarray, start: int, size: int, line_bytes: int, edges: np.ndarray, key: np.ndarray
) -> None:
    for i in range(edges.size):
        edges[i] = 0
    apply_patch(data, start, size, edges)
    # Right to left, so that a strip's overflow into the next line is overwritten.
    for column in range((line_bytes - 1) // BYTE_LANES * BYTE_LANES, -1, -BYTE_LANES):
        strip = load_vector(edges, column)
        store_vector(key, column, strip)
        for offset in range(column + line_bytes, key.size - PADDING_BYTES, line_bytes):
            strip = xor(strip, load_vector(edges, offset))
            store_vector(key, offset, strip)


@kernel
def _write_patch(frame: np.ndarray, reference: np.ndarray, out: np.ndarray) -> int:
    """Return the number of bytes written. `frame` and `reference` must have equal padding."""
    size = previous_end = start = 0
    while start < frame.size - PADDING_BYTES:
        changed_mask = find_differing_bytes(
            load_vector(frame, start), load_vector(reference, start)
        )
        if not changed_mask:
            start += BYTE_LANES
            continue
        end = start = start + find_lowest_bit(changed_mask)
        while start - previous_end > _MAX_RUN_LENGTH:
            out[size], out[size + 1] = _MAX_RUN_LENGTH, 0
            size, previous_end = size + _RUN_HEADER_BYTES, previous_end + _MAX_RUN_LENGTH
        step = _STRIDE
        while step == _STRIDE and end - start < _MAX_RUN_LENGTH:
            store_vector(out, size + _RUN_HEADER_BYTES + end - start, load_vector(frame, end))
            equal_mask = ~find_differing_bytes(load_vector(frame, end), load_vector(reference, end))
            # A gap of over two bytes is cheaper as a new run.
            step = min(find_lowest_bit(equal_mask & equal_mask >> 1 & equal_mask >> 2), _STRIDE)
            end += step
        end = min(end, start + _MAX_RUN_LENGTH, frame.size - PADDING_BYTES)
        out[size], out[size + 1] = start - previous_end, end - start
        size += _RUN_HEADER_BYTES + end - start
        previous_end = start = end
    return size


@kernel
def _encode_into(
    frames: np.ndarray, line_bytes: int, scratch: np.ndarray, data: np.ndarray, spans: np.ndarray
) -> int:
    frame_count, frame_bytes = frames.shape
    frame, key, edges, zeros = scratch[0], scratch[1], scratch[2], scratch[3]
    size = key_index = key_start = key_size = 0
    for i in range(frame_count):
        copy_memory(get_address(frames, i * frame_bytes), get_address(frame), frame_bytes)
        patch_size = _write_patch(frame, key, data[size:]) if i else 0
        # Start a new key frame once a patch exceeds 1.5 times the mean frame size since the last.
        if i == 0 or patch_size * (i - key_index) > 1.5 * (size - key_start):
            copy_memory(get_address(frame), get_address(key), frame_bytes)
            copy_memory(get_address(frame), get_address(edges), line_bytes)
            lower_lines = edges[line_bytes:frame_bytes]
            for offset in range(lower_lines.size):
                lower_lines[offset] = frame[offset] ^ key[np.uint64(offset + line_bytes)]
            key_index, key_start, patch_size = i, size, 0
            key_size = _write_patch(edges, zeros, data[size:])
            size += key_size
        spans[i, 0], spans[i, 1], spans[i, 2], spans[i, 3] = key_start, key_size, size, patch_size
        size += patch_size
    return size
