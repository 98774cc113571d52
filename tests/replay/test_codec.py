import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bathyal.replay.codec import encode_frames


def apply_reference_patch(patch, frame):
    frame, offset, patch = list(frame), 0, list(patch)
    while patch:
        skip, length, *patch = patch
        offset += int(skip)
        frame[offset : offset + int(length)], patch = patch[:length], patch[length:]
        offset += int(length)
    return frame


def decode_reference_frame(data, span, frame_bytes, line_bytes):
    key_start, key_size, patch_start, patch_size = span.tolist()
    key = apply_reference_patch(data[key_start : key_start + key_size], [0] * frame_bytes)
    for i in range(line_bytes, frame_bytes):
        key[i] ^= key[i - line_bytes]
    return apply_reference_patch(data[patch_start : patch_start + patch_size], key)


@given(
    line_count=st.integers(1, 12),
    line_bytes=st.sampled_from([1, 3, 84, 255, 256]),
    change_probability=st.sampled_from([0, 0.002, 0.1, 0.3, 1]),
    seed=st.integers(0, 999),
)
def test_frames_round_trip_exactly(line_count, line_bytes, change_probability, seed):
    rng, frame_bytes = np.random.default_rng(seed), line_count * line_bytes
    noise = rng.integers(1, 256, (6, frame_bytes), np.uint8) * (
        rng.random((6, frame_bytes)) < change_probability
    )
    frames = np.bitwise_xor.accumulate(noise)
    data, spans = encode_frames(frames, line_bytes)
    assert [
        decode_reference_frame(data, span, frame_bytes, line_bytes) for span in spans
    ] == frames.tolist()


@pytest.mark.parametrize("pattern", [[1], [1, 0], [1, 0, 0], [1, 0, 0, 0], [1] * 255 + [0]])
def test_worst_case_patterns_expand_by_under_one_percent(pattern):
    frame = np.resize(np.array(pattern, np.uint8), (1, 7056))
    assert len(encode_frames(frame, 7056)[0]) < 7056 * 1.01
