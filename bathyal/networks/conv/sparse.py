"""Convolutions that compute only where an image differs from the batch's background.

A convolution is linear, so an image's pre-activation is the background's plus that of its
changes. The background is convolved once. In most games a few percent of the pixels differ from
it. Values and gradients are those of the dense layers, to rounding.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bathyal.accel.kernels import FLOAT_LANES
from bathyal.accel.threads import share_torch_threads
from bathyal.networks.conv import sparse_kernels
from bathyal.networks.conv.sparse_indices import (
    ChangeIndices,
    Geometry,
    Links,
    estimate_background,
    find_changes,
    index_all_positions,
    link_changes,
)
from bathyal.networks.inputs import Pixels

_MIN_IMAGE_COUNT = 8  # with fewer, the background costs more than it saves
_MAX_CHANGED_FRACTION = {False: 0.3, True: 0.08}  # of the input; keyed by `bf16`
_EMPTY = np.empty(0, np.float32)


class _LayerIndices(NamedTuple):
    """The indices that one layer reads and writes."""

    input_indices: ChangeIndices
    links: Links
    output_indices: ChangeIndices


class _Plan(NamedTuple):
    image_count: int
    background: np.ndarray  # centred and scaled
    changes: np.ndarray
    layers: list[tuple[Geometry, _LayerIndices, _LayerIndices]]  # background, then changes


def convolve_changes(x: Pixels, layers: Sequence[nn.Conv2d], bf16: bool) -> Tensor | None:
    """Apply `layers`, each with a ReLU: [B, H * W * C], or None if dense layers are faster."""
    if len(x.raw) < _MIN_IMAGE_COUNT or any(layer.out_channels % FLOAT_LANES for layer in layers):
        return None
    share_torch_threads()
    shapes = tuple((layer.kernel_size[0], layer.stride[0], layer.out_channels) for layer in layers)
    plan = x.get_cached_form(_make_plan, shapes, _MAX_CHANGED_FRACTION[bf16])
    return plan and _SparseConvolution.apply(
        plan, *(parameter for layer in layers for parameter in (layer.weight, layer.bias))
    )


def _make_plan(
    x: Pixels, shapes: tuple[tuple[int, int, int], ...], max_changed_fraction: float
) -> _Plan | None:
    images, scale, cell_width = x.raw.numpy(), float(x.scale), shapes[0][1]
    background = estimate_background(images)
    changes, indices = find_changes(images, background, scale, cell_width)
    if indices.counts.sum() > max_changed_fraction * len(images) * changes.shape[1]:
        return None
    layers = []
    for geometry, full in _plan_full_image(images.shape[1:], shapes):
        layers.append(
            (geometry, full, _LayerIndices(indices, *link_changes(indices, len(images), geometry)))
        )
        indices = layers[-1][2].output_indices
    centred = (background - x.centre.numpy()[0])[:, : images.shape[2] // cell_width * cell_width]
    return _Plan(len(images), (centred * scale).ravel(), changes.ravel(), layers)


@cache
def _plan_full_image(
    image_shape: tuple[int, int, int], shapes: tuple[tuple[int, int, int], ...]
) -> list[tuple[Geometry, _LayerIndices]]:
    """Each layer's geometry, and its indices for one full image."""
    # The first layer's input positions are cells: horizontal runs of `stride` pixels.
    (height, width, channels), (kernel_size, cell_width, out_channels) = image_shape, shapes[0]
    cells, depths = (height, width // cell_width), (cell_width * channels, out_channels)
    layers = [Geometry(cells, (kernel_size, kernel_size // cell_width), (cell_width, 1), depths)]
    for kernel_size, stride, out_channels in shapes[1:]:
        depths = (depths[1], out_channels)
        layers.append(
            Geometry(layers[-1].out_size, (kernel_size, kernel_size), (stride, stride), depths)
        )
    return [
        (
            geometry,
            _LayerIndices(
                index_all_positions(geometry),
                *link_changes(index_all_positions(geometry), 1, geometry),
            ),
        )
        for geometry in layers
    ]


class _SparseConvolution(torch.autograd.Function):
    """Arrays of changes are sized for full images, but initialised only at changed positions."""

    @staticmethod
    def forward(context: Any, plan: _Plan, *parameters: Tensor) -> Tensor:
        arrays = [parameter.numpy(force=True) for parameter in parameters]
        background, changes, context.layers = plan.background, plan.changes, []
        for i, (geometry, full, sparse) in enumerate(plan.layers):
            depth, width = geometry.channels
            weight = arrays[2 * i].transpose(0, 2, 3, 1).reshape(width, -1, depth)
            tap_weights = weight.transpose(1, 2, 0).copy()
            base = np.empty(math.prod(geometry.out_size) * width, np.float32)
            allocate = np.zeros if i == len(plan.layers) - 1 else np.empty
            out = allocate(plan.image_count * base.size, np.float32)
            bias = arrays[2 * i + 1]
            sparse_kernels.forward(
                background, tap_weights, bias, *full.links, *full.output_indices, False, base
            )
            sparse_kernels.forward(
                changes, tap_weights, base, *sparse.links, *sparse.output_indices, True, out
            )
            context.layers.append((full, sparse, weight, background, changes, base, out))
            background, changes = np.maximum(base, 0), out
        context.shapes = [array.shape for array in arrays[::2]]
        return torch.from_numpy(changes.reshape(plan.image_count, -1) + background)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_out = gradient.numpy().flatten()
        d_activated_base, thread_count = gradient.sum(0).numpy(), torch.get_num_threads()
        gradients: list[np.ndarray] = []
        for i in reversed(range(len(context.layers))):
            full, sparse, weight, background, changes, base, out = context.layers[i]
            width, taps, depth = weight.shape
            tap_weights = weight.transpose(1, 0, 2).copy()
            d_bases = np.zeros((thread_count, base.size), np.float32)
            d_weights = np.zeros((thread_count, taps, depth * width), np.float32)
            d_background, d_changes = (
                np.empty_like(x) if i else _EMPTY for x in (background, changes)
            )
            arguments = (
                tap_weights,
                *sparse.links,
                *sparse.output_indices,
                *sparse.input_indices,
                d_bases,
                d_weights,
            )
            sparse_kernels.backward(d_out, out, base, changes, *arguments, d_changes)
            d_base = d_bases.sum(0) + d_activated_base * (base > 0)
            arguments = (
                tap_weights,
                *full.links,
                *full.output_indices,
                *full.input_indices,
                d_bases,
                d_weights,
            )
            sparse_kernels.backward(d_base, _EMPTY, base, background, *arguments, d_background)
            _, channels, *kernel = context.shapes[i]
            by_output = d_weights.sum(0).reshape(-1, width).T.copy()
            d_weight = by_output.reshape(width, *kernel, channels)
            gradients[:0] = d_weight.transpose(0, 3, 1, 2), d_base.reshape(-1, width).sum(0)
            d_out, d_activated_base = d_changes, d_background
        return None, *map(torch.from_numpy, gradients)
