"""A fused CPU kernel for ensembles with one hidden layer and a one-hot input.

Their matrix products are too narrow for BLAS, and their hidden activations need not be stored.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from bathyal.accel.capture.tape import call_kernel

MAX_OUTPUTS = 8  # above this, matrix products are faster

_reduction_kernel = njit(cache=True, nogil=True, _nrt=False, fastmath={"reassoc", "contract"})


class FusedLookup(torch.autograd.Function):
    """[B, K, A]: for each head, relu(table[state] + bias) @ weight + last_bias."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,  # [B], all within the table
        table: Tensor,  # [states, K * H]
        bias: Tensor,  # [K * H]
        weight: Tensor,  # [K, H, A]
        last_bias: Tensor,  # [K, 1, A]
    ) -> Tensor:
        inputs = states.contiguous(), table, bias, weight.transpose(1, 2).contiguous()
        out = table.new_empty(len(states), len(weight), weight.shape[2])
        call_kernel(
            _run_forward, *_convert_to_arrays(*inputs, last_bias, torch.empty_like(bias), out)
        )
        context.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors
        d_table, d_bias, d_weight = (tensor.new_zeros(tensor.shape) for tensor in inputs[1:])
        scratch = d_bias.new_empty(2, len(d_bias))
        arrays = _convert_to_arrays(
            *inputs, gradient.contiguous(), scratch, d_table, d_bias, d_weight
        )
        call_kernel(_run_backward, *arrays)
        return None, d_table, d_bias, d_weight.transpose(1, 2), gradient.sum(0)[:, None]


def _convert_to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]


@_reduction_kernel
def _compute_hidden(row: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        preactivation = row[j] + bias[j]
        out[j] = np.float32(0) if preactivation < 0 else preactivation


@_reduction_kernel
def _run_forward(
    states: np.ndarray,
    table: np.ndarray,
    bias: np.ndarray,
    weight: np.ndarray,  # [K, A, H]
    last_bias: np.ndarray,
    hidden: np.ndarray,
    out: np.ndarray,
) -> None:
    head_count, output_count, width = weight.shape
    for b in range(len(states)):
        _compute_hidden(table[states[b]], bias, hidden)
        for k in range(head_count):
            units = hidden[k * width :]
            for a in range(output_count):
                total = last_bias[k, 0, a]
                for h in range(width):
                    total += units[h] * weight[k, a, h]
                out[b, k, a] = total


@_reduction_kernel
def _run_backward(
    states: np.ndarray,
    table: np.ndarray,
    bias: np.ndarray,
    weight: np.ndarray,
    gradient: np.ndarray,
    scratch: np.ndarray,
    d_table: np.ndarray,
    d_bias: np.ndarray,
    d_weight: np.ndarray,
) -> None:
    head_count, output_count, width = weight.shape
    hidden, d_hidden = scratch[0], scratch[1]
    for b in range(len(states)):
        _compute_hidden(table[states[b]], bias, hidden)
        for j in range(len(bias)):
            d_hidden[j] = 0
        for k in range(head_count):
            units, d_units = hidden[k * width :], d_hidden[k * width :]
            for a in range(output_count):
                d_out = gradient[b, k, a]
                if d_out != 0:  # nonzero only for the action taken
                    for h in range(width):
                        d_units[h] += d_out * weight[k, a, h]
                        d_weight[k, a, h] += d_out * units[h]
        d_row = d_table[states[b]]
        for j in range(len(bias)):
            gated = d_hidden[j] * np.float32(hidden[j] > 0)
            d_row[j] += gated
            d_bias[j] += gated
