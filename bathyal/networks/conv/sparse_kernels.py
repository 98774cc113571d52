"""Forward and backward kernels of one sparse convolution, over flat arrays."""

import numpy as np
from numba import njit, prange

from bathyal.accel.kernels import (
    FLOAT_LANES,
    kernel,
    load_vector,
    multiply_add,
    parallel,
    store_vector,
)


@parallel
def forward(
    x: np.ndarray,
    weight: np.ndarray,  # [taps, in, out]
    base: np.ndarray,  # broadcast over the images
    inputs: np.ndarray,
    outputs: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    offset_counts: np.ndarray,
    activate: bool,
    out: np.ndarray,
) -> None:
    """At `offsets`, y = base + conv(x); or, with `activate`, relu(y) - relu(base)."""
    tap_count, depth, width = weight.shape
    input_columns, weight_rows = _make_multiples(depth, 1), _make_multiples(depth, width)
    for group in prange(len(counts)):
        group_offsets = offsets[group, : offset_counts[group]]
        _copy_base(base, group_offsets, width, out)
        for tap in range(tap_count):
            count = counts[group, tap]
            sources, targets = inputs[group, tap, :count], outputs[group, tap, :count]
            _add_product(out, targets, x, sources, input_columns, weight[tap], weight_rows, width)
        if activate:
            _apply_relu_difference(base, group_offsets, width, out)


@parallel
def backward(
    gradient: np.ndarray,  # of `forward`'s result; becomes that of y
    out: np.ndarray,  # that result, or empty if it was not activated
    base: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,  # [taps, out, in]
    inputs: np.ndarray,
    outputs: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    offset_counts: np.ndarray,
    x_offsets: np.ndarray,
    x_counts: np.ndarray,
    d_base: np.ndarray,  # [threads, positions * out], added to
    d_weight: np.ndarray,  # [threads, taps, in * out], added to
    d_x: np.ndarray,  # set at `x_offsets`, unless it is empty
) -> None:
    tap_count, width, depth = weight.shape
    in_columns, out_columns = _make_multiples(depth, 1), _make_multiples(width, 1)
    in_rows, out_rows = _make_multiples(depth, width), _make_multiples(width, depth)
    zeros = _make_zeros(depth)
    for thread in prange(len(d_base)):
        for group in range(thread, len(counts), len(d_base)):
            if out.size:
                group_offsets = offsets[group, : offset_counts[group]]
                _backpropagate_relu_difference(
                    gradient, out, base, group_offsets, width, d_base[thread]
                )
            if d_x.size:
                _copy_base(zeros, x_offsets[group, : x_counts[group]], depth, d_x)
            for tap in range(tap_count):
                count, total = counts[group, tap], d_weight[thread, tap]
                sources, targets = inputs[group, tap, :count], outputs[group, tap, :count]
                _add_product(total, in_rows, x, in_columns, sources, gradient, targets, width)
                if d_x.size:
                    matrix = weight[tap]
                    _add_product(
                        d_x, sources, gradient, targets, out_columns, matrix, out_rows, depth
                    )


@njit(cache=True)
def _make_zeros(count: int) -> np.ndarray:
    return np.zeros(count, np.float32)  # in a parallel function, this would start the threads


@njit(cache=True)
def _make_multiples(count: int, step: int) -> np.ndarray:
    return np.arange(0, count * step, step)


@kernel
def _copy_base(base: np.ndarray, offsets: np.ndarray, width: int, out: np.ndarray) -> None:
    for offset in offsets:
        base_offset = offset % base.size
        for i in range(0, width, FLOAT_LANES):
            store_vector(out, offset + i, load_vector(base, base_offset + i))


@kernel
def _apply_relu_difference(
    base: np.ndarray, offsets: np.ndarray, width: int, out: np.ndarray
) -> None:
    for offset in offsets:
        values, background = out[offset:], base[offset % base.size :]
        for i in range(width):
            values[i] = _apply_relu(values[i]) - _apply_relu(background[i])


@kernel
def _backpropagate_relu_difference(
    gradient: np.ndarray,
    out: np.ndarray,
    base: np.ndarray,
    offsets: np.ndarray,
    width: int,
    d_base: np.ndarray,
) -> None:
    """The gradient of `_apply_relu_difference`."""
    for offset in offsets:
        base_offset = offset % base.size
        d_values, values, background, d_background = (
            gradient[offset:],
            out[offset:],
            base[base_offset:],
            d_base[base_offset:],
        )
        for i in range(width):
            gated = d_values[i] * np.float32(values[i] > -_apply_relu(background[i]))
            d_background[i] += gated - d_values[i] * np.float32(background[i] > 0)
            d_values[i] = gated


@kernel
def _apply_relu(value: np.float32) -> np.float32:
    return np.float32(0) if value < 0 else value


@kernel
def _add_product(
    c: np.ndarray,
    c_rows: np.ndarray,
    a: np.ndarray,
    a_rows: np.ndarray,
    a_columns: np.ndarray,
    b: np.ndarray,
    b_rows: np.ndarray,
    width: int,
) -> None:
    """c[c_rows[m] + n] += sum over k of a[a_rows[m] + a_columns[k]] * b[b_rows[k] + n].

    Four rows share each load of `b`. A short last block repeats a row, with the same result.
    """
    last = len(c_rows) - 1
    for m in range(0, len(c_rows), 4):
        m1, m2, m3 = min(m + 1, last), min(m + 2, last), min(m + 3, last)
        a0, a1, a2, a3 = a[a_rows[m] :], a[a_rows[m1] :], a[a_rows[m2] :], a[a_rows[m3] :]
        for n in range(0, width, FLOAT_LANES):
            c0, c1, c2, c3 = c_rows[m] + n, c_rows[m1] + n, c_rows[m2] + n, c_rows[m3] + n
            t0, t1, t2, t3 = (
                load_vector(c, c0),
                load_vector(c, c1),
                load_vector(c, c2),
                load_vector(c, c3),
            )
            for k in range(len(b_rows)):
                row, column = load_vector(b, b_rows[k] + n), np.uint64(a_columns[k])
                t0, t1 = multiply_add(a0[column], row, t0), multiply_add(a1[column], row, t1)
                t2, t3 = multiply_add(a2[column], row, t2), multiply_add(a3[column], row, t3)
            store_vector(c, c0, t0)
            store_vector(c, c1, t1)
            store_vector(c, c2, t2)
            store_vector(c, c3, t3)
