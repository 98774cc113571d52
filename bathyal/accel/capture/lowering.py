"""Lowers small torch operations to NumPy calls, which have a fifth of the call overhead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bathyal.accel.kernels import kernel

Steps = list[Callable[[], object]]

_MAX_ELEMENTS = 16_384
_MAX_MULTIPLICATIONS = 262_144  # in a matrix product; above this, NumPy's BLAS starts threads
_ZERO = np.zeros((), np.float32)


def lower_operation(name: str, arguments: tuple[Any, ...], outputs: list[Tensor]) -> Steps | None:
    """Return steps equivalent to the aten operation `name`, or None to run it in torch."""
    if name not in _RULES or outputs[0].dtype != torch.float32:
        return None
    tensors = [leaf for leaf in tree_leaves((arguments, outputs)) if isinstance(leaf, Tensor)]
    is_large = max(tensor.numel() for tensor in tensors) > _MAX_ELEMENTS
    if (is_large and name != "zeros") or any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        return None
    return _RULES[name](*tree_map_only(Tensor, Tensor.numpy, (*outputs, *arguments)))


def _make_ufunc_rule(ufunc: Any, *constants: Any) -> Callable[..., Steps]:
    def lower_call(out: np.ndarray, *operands: Any) -> Steps:
        arrays = [
            operand if isinstance(operand, np.ndarray) else np.array(operand, out.dtype)
            for operand in operands
        ]
        return [partial(ufunc, *arrays, *constants, out=out)]

    return lower_call


def _lower_clamp(out: np.ndarray, x: np.ndarray, low: Any = None, high: Any = None) -> Steps:
    floor_steps = _make_ufunc_rule(np.maximum)(out, x, -np.inf if low is None else low)
    return floor_steps + ([] if high is None else _make_ufunc_rule(np.minimum)(out, out, high))


def _lower_sum(out: np.ndarray, x: np.ndarray, axes: Any = None, keep_dims: bool = False) -> Steps:
    return [partial(np.add.reduce, x, tuple(axes) if axes else None, None, out, keep_dims)]


def _lower_mean(out: np.ndarray, x: np.ndarray, *sum_arguments: Any) -> Steps:
    return _lower_sum(out, x, *sum_arguments) + _make_ufunc_rule(np.divide)(
        out, out, x.size // out.size
    )


def _lower_matmul(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> Steps | None:
    is_small = out.size * a.shape[-1] <= _MAX_MULTIPLICATIONS
    return [partial(np.matmul, a, b, out)] if is_small else None


def _lower_affine(out: np.ndarray, bias: np.ndarray, a: np.ndarray, b: np.ndarray) -> Steps | None:
    matmul_steps = _lower_matmul(out, a, b)
    return matmul_steps and matmul_steps + _make_ufunc_rule(np.add)(out, out, bias)


def _lower_relu_gradient(
    out: np.ndarray, gradient: np.ndarray, x: np.ndarray, threshold: Any
) -> Steps:
    return _make_ufunc_rule(np.greater)(out, x, threshold) + _make_ufunc_rule(np.multiply)(
        out, out, gradient
    )


def _lower_copy(out: np.ndarray, x: np.ndarray) -> Steps:
    return [partial(out.__setitem__, ..., x)]


def _lower_ones(out: np.ndarray, _: np.ndarray) -> Steps:
    return [partial(out.fill, 1)]


def _lower_concatenation(out: np.ndarray, parts: list[np.ndarray], axis: int = 0) -> Steps:
    return [partial(np.concatenate, parts, axis, out)]


def _make_last_axis_rule(loop_kernel: Any) -> Callable[..., Steps | None]:
    """Make a rule for (x [B, K, A], axis, ...). NumPy and torch are slow on a short last axis."""

    def lower_call(*arguments: Any) -> Steps | None:
        arrays = [value for value in arguments if isinstance(value, np.ndarray)]
        axis = next((value for value in arguments if isinstance(value, int)), None)
        is_supported = axis in (2, -1) and all(
            value.ndim == 3 and value.shape[:2] == arrays[0].shape[:2] for value in arrays
        )
        return [partial(loop_kernel, *arrays)] if is_supported else None

    return lower_call


@kernel
def _find_max(values: np.ndarray, indices: np.ndarray, x: np.ndarray) -> None:
    for b in range(x.shape[0]):
        for k in range(x.shape[1]):
            max_index, max_value = 0, x[b, k, 0]
            for a in range(x.shape[2]):
                max_index = a if x[b, k, a] > max_value else max_index
                max_value = np.maximum(max_value, x[b, k, a])  # propagates NaN
            values[b, k, 0], indices[b, k, 0] = max_value, max_index


@kernel
def _gather_values(out: np.ndarray, x: np.ndarray, indices: np.ndarray) -> None:
    for i in range(indices.shape[2]):
        for b in range(x.shape[0]):
            for k in range(x.shape[1]):
                out[b, k, i] = x[b, k, np.uint64(indices[b, k, i])]


@kernel
def _scatter_add(out: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> None:
    for i in range(indices.shape[2]):
        for b in range(out.shape[0]):
            for k in range(out.shape[1]):
                out[b, k, np.uint64(indices[b, k, i])] += updates[b, k, i]


def _lower_scatter_add(out: np.ndarray, x: np.ndarray, *arguments: Any) -> Steps | None:
    scatter_steps = _make_last_axis_rule(_scatter_add)(out, *arguments)
    return scatter_steps and _lower_copy(out, x) + scatter_steps


def _lower_addcmul(out: np.ndarray, x: np.ndarray, a: np.ndarray, b: np.ndarray) -> Steps:
    return _make_ufunc_rule(np.multiply)(out, a, b) + _make_ufunc_rule(np.add)(out, out, x)


def _lower_zeros(out: np.ndarray, *_: Any) -> Steps:
    return [partial(out.ravel("K").view(np.uint8).fill, 0)]


_RULES: dict[str, Callable[..., Steps | None]] = {
    **dict.fromkeys(("add", "add_"), _make_ufunc_rule(np.add)),
    **dict.fromkeys(("mul", "mul_"), _make_ufunc_rule(np.multiply)),
    **dict.fromkeys(("mm", "bmm"), _lower_matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _lower_affine),
    **dict.fromkeys(("_to_copy", "clone"), _lower_copy),
    **dict.fromkeys(("zeros", "new_zeros"), _lower_zeros),
    **dict.fromkeys(("scatter_add", "scatter_add_"), _lower_scatter_add),
    "max": _make_last_axis_rule(_find_max),
    "gather": _make_last_axis_rule(_gather_values),
    "ones_like": _lower_ones,
    "addcmul": _lower_addcmul,
    "cat": _lower_concatenation,
    "sub": _make_ufunc_rule(np.subtract),
    "div": _make_ufunc_rule(np.divide),
    "neg": _make_ufunc_rule(np.negative),
    "abs": _make_ufunc_rule(np.abs),
    "relu": _make_ufunc_rule(np.maximum, _ZERO),
    "threshold_backward": _lower_relu_gradient,
    "clamp": _lower_clamp,
    "sum": _lower_sum,
    "mean": _lower_mean,
}
