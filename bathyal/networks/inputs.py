"""Converts raw observations to network inputs."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bathyal.envs.task import Task

_BLOCK_ELEMENTS = 2**22
_MIN_RADIUS = 1e-37  # its reciprocal is a finite float32
_LINEAR_RANGE, _MAX_EXCESS, _LIFT = 10.0, 1e30, 0.5
_OUTLIER_FACTOR = 20  # times a feature's median nonzero deviation


def get_input_shape(task: Task) -> tuple[int, ...]:
    """(channels, height, width) for pixels, else (features,)."""
    if task.kind != "pixels":
        return (task.states or math.prod(task.shape),)
    if task.channels_last:
        return (task.shape[2], *task.shape[:2])
    return (1, *task.shape)[-3:]


class Pixels:
    """Unconverted uint8 images, so that each convolution can choose its own input format."""

    def __init__(self, raw: Tensor, centre: Tensor, scale: Tensor) -> None:
        self.raw = raw  # [B, H, W, C], contiguous
        self.centre = centre  # [1, H, W, C]
        self.scale = scale
        self._cached_forms: dict[Hashable, Any] = {}

    def get_cached_form[Form](self, convert: Callable[..., Form], *arguments: Hashable) -> Form:
        """Return `convert(self, *arguments)`, cached for all networks that take this batch."""
        if (convert, arguments) not in self._cached_forms:
            self._cached_forms[convert, arguments] = convert(self, *arguments)
        return self._cached_forms[convert, arguments]


Input = Tensor | Pixels


def convert_to_floats(x: Input) -> Tensor:
    return x if isinstance(x, Tensor) else x.get_cached_form(_normalize_pixels)


def _normalize_pixels(x: Pixels) -> Tensor:
    return x.raw.float().sub_(x.centre).mul_(x.scale).permute(0, 3, 1, 2)


class Inputs(nn.Module):
    """Centres and scales observations, with statistics that are fixed before training starts."""

    centre: Tensor
    scale: Tensor
    lift: Tensor  # see `compress_magnitudes`

    def __init__(self, task: Task, compress: bool = False) -> None:
        super().__init__()
        self._task = task
        self._shape = get_input_shape(task)
        shape = () if task.kind == "index" else (1, *self._shape)
        scale = torch.tensor(1 / 255 if task.dtype == "uint8" else 1.0)
        self.register_buffer("centre", torch.zeros(shape))
        self.register_buffer("scale", scale if task.kind == "pixels" else torch.ones(shape))
        self._is_compressed = compress and task.dtype == "float32"
        if self._is_compressed:
            self.register_buffer("lift", torch.zeros(shape))

    def forward(self, observation: Tensor) -> Input:
        if self._task.kind == "index":
            return observation - self._task.state_start if self._task.state_start else observation
        x = self._arrange_axes(observation)
        if self._task.kind == "pixels" and x.dtype == torch.uint8 and not is_exporting():
            return Pixels(x.permute(0, 2, 3, 1), self.centre.permute(0, 2, 3, 1), self.scale)
        x = (x - self.centre).mul_(self.scale)
        return compress_magnitudes(x, self.lift) if self._is_compressed else x

    def calibrate(self, observations: Tensor) -> None:
        if self._task.kind == "index":
            return
        mean, low, high = self._measure_features(observations)
        self.centre.copy_(mean)  # on pixels this removes the background
        if self._task.kind == "pixels":
            radius = (high.max() - low.min()) / 2
        else:  # the standard deviation would over-amplify a feature that is rarely nonzero
            radius = torch.maximum(high - self.centre, self.centre - low).float()
            for span, _ in self._task.image_spans:
                radius[:, span] = radius[:, span].max()
            if self._task.dtype == "uint8":  # constant bytes get the other features' median scale
                self.scale.fill_(1 / radius[radius > 0].median() if radius.any() else 1)
        self.scale.copy_(torch.where(radius > 0, 1 / radius.clamp(min=_MIN_RADIUS), self.scale))
        if self._is_compressed:
            self.lift.copy_((radius == 0) * _LIFT)

    def _measure_features(self, observations: Tensor) -> Tensor:
        """[3, 1, *input shape]: each feature's mean, minimum and maximum."""
        statistics = torch.empty(3, observations[0].numel(), dtype=torch.float64)
        blocks = split_rows(observations.reshape(len(observations), -1).T)
        for block, out in zip(blocks, statistics.split(len(blocks[0]), 1), strict=True):
            x = block.double()  # in float64, a constant feature centres to exactly 0
            if self._is_compressed and not self._task.has_images:
                x = _clip_outliers(x)
            out.copy_(torch.stack([x.mean(1), x.amin(1), x.amax(1)]))
        return self._arrange_axes(statistics.view(3, *self._task.shape))[:, None]

    def _arrange_axes(self, observation: Tensor) -> Tensor:
        """[B, features], or [B, C, H, W] with the channels last in memory."""
        if self._task.channels_last:
            observation = observation.permute(0, 3, 1, 2)
        observation = observation.reshape(-1, *self._shape)
        if self._task.kind == "pixels":
            observation = observation.contiguous(memory_format=torch.channels_last)
        return observation


def compress_magnitudes(x: Tensor, lift: Tensor | float = _LIFT) -> Tensor:
    """Monotonic: the identity from 1 to `_LINEAR_RANGE`, and logarithmic beyond it.

    `lift` is the minimum magnitude of a nonzero result. It is for a feature that was constant in
    calibration, whose unit is unknown and may be tiny.
    """
    magnitude = x.abs()
    excess = (magnitude - _LINEAR_RANGE).clamp(0.0, _MAX_EXCESS)
    lifted = lift * (1 - magnitude).relu()
    return x.sign() * (magnitude.clamp(max=_LINEAR_RANGE) + (1 + excess).log() + lifted)


def split_rows(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views along axis 0, each small enough to convert to floats."""
    return tensor.split(max(1, _BLOCK_ELEMENTS // tensor[0].numel()))


def _clip_outliers(x: Tensor) -> Tensor:
    """Clip `x` [features, steps]: one outlier would scale all other values to nearly zero."""
    median = x.median(1, keepdim=True).values
    deviation = (x - median).abs()
    median_deviation = (
        deviation.masked_fill(deviation == 0, math.nan).nanmedian(1, keepdim=True).values
    )
    limit = _OUTLIER_FACTOR * median_deviation.nan_to_num(0)
    return x.clamp(median - limit, median + limit)
