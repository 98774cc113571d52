"""Encodes the parts of an observation, numeric or categorical, as one array."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from bathyal.errors import InputError

MIN_IMAGE_SIDE = 36  # a smaller side leaves the convolutional torsos no output
_MAX_CHANNELS = 16
_MAX_FEATURES = 1_000_000
_MAX_OFFSET_RATIO = 2**13  # of value to variation; float32 then keeps 10 bits of the variation

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Part:
    path: Path  # its keys within the observation
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()  # each element's category count, if it is categorical
    starts: tuple[int, ...] = ()
    channel_axis: int | None = None  # of an image; any axis before its last three is a stack
    origin: tuple[int | float, ...] = ()  # subtracted from each element, before it becomes float32
    space_dtype: str | None = None  # set if the space declares another dtype than the env gives

    @cached_property
    def size(self) -> int:
        return sum(self.choices) or math.prod(self.shape)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(channels, height, width)"""
        height, width = self.shape[-3:-1] if self.channel_axis == -1 else self.shape[-2:]
        return self.size // (height * width), height, width

    def extract_value(self, observation: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Return this part of one observation, or of a batch of shape `batch`."""
        value = fit_shape(self.find_value(observation), batch + self.shape, self.path)
        if self.choices:
            indices = value.reshape(*batch, -1) - self.starts
            if ((indices < 0) | (indices >= self.choices) | (indices % 1 != 0)).any():
                raise ValueError(f"{format_path(self.path)} is outside its space: {value}")
        return value

    def extract_frame(self, observation: Any) -> np.ndarray:
        """Copy this part of an unstacked observation. Axis 0 of `shape` is the stack."""
        return fit_shape(self.find_value(observation), self.shape[1:], self.path).copy()

    def find_value(self, observation: Any) -> np.ndarray:
        try:
            return np.asarray(reduce(getitem, self.path, observation))
        except (LookupError, TypeError):
            raise ValueError(f"the observation has no {format_path(self.path)}") from None

    def fit_to_samples(self, samples: np.ndarray) -> "Part":
        """Return a part whose dtype and origin preserve `samples` [N, *frame shape]."""
        if self.choices:
            return self
        part = self
        if np.dtype(self.dtype).kind != "f" and not is_lossless(samples, self.dtype):
            part = replace(self, dtype="float32", space_dtype=self.dtype)
        if np.can_cast(samples.dtype, np.float32) or part.dtype in ("uint8", "bool"):
            return part
        with np.errstate(invalid="ignore"):
            variation = np.ptp(samples, axis=0).astype(float)
            limit = _MAX_OFFSET_RATIO * np.where(variation > 0, variation, 1)
            is_offset = np.abs(samples[0].astype(float)) > limit
        if not is_offset.any():
            return part
        dtype = "float64" if samples.dtype.kind == "f" else "int64"
        origin = np.broadcast_to(np.where(is_offset, samples[0], 0).astype(dtype), self.shape)
        return replace(
            self, dtype=dtype, space_dtype=self.dtype, origin=tuple(origin.ravel().tolist())
        )

    def flatten_value(self, value: Any, xp: Any) -> Any:
        """[..., *shape] -> [..., elements], minus the origin, with image channels first."""
        if self.origin:
            value = xp.asarray(value, dtype=getattr(xp, self.dtype)) - xp.asarray(self._origin)
        batch = value.shape[: value.ndim - len(self.shape)]
        if self.channel_axis == -1:
            value = value.swapaxes(-1, -2).swapaxes(-2, -3)
        return value.reshape(*batch, -1)

    def encode_features(self, value: Any, xp: Any) -> Any:
        """[..., *shape] -> [..., size], in `xp`: NumPy or torch."""
        value = self.flatten_value(value, xp)
        if self.choices:
            element, choice = map(xp.asarray, self._one_hot_indices)
            value = value[..., element] == choice
        return xp.asarray(value, dtype=xp.float32) / self._divisor

    def decode_features(self, features: np.ndarray) -> np.ndarray:
        if self.choices:
            return self.unflatten_value(np.flatnonzero(features) - self._offsets + self.starts)
        values = features * self._divisor
        return self.unflatten_value(values if np.dtype(self.dtype).kind == "f" else values.round())

    def unflatten_value(self, flat: np.ndarray) -> np.ndarray:
        """The inverse of `flatten_value`."""
        if self.channel_axis == -1:
            *stack, height, width, channels = self.shape
            flat = np.moveaxis(flat.reshape(*stack, channels, height, width), -3, -1)
        value = flat.reshape(self.shape).astype(self.dtype)
        return (value + self._origin if self.origin else value)[()]

    @cached_property
    def _origin(self) -> np.ndarray:
        return np.array(self.origin, self.dtype).reshape(self.shape)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum((0, *self.choices[:-1]))

    @cached_property
    def _one_hot_indices(self) -> np.ndarray:
        """[2, size]: each one-hot feature's element index, and the value that it encodes."""
        element = np.repeat(np.arange(len(self.choices)), self.choices)
        return np.stack([element, np.arange(self.size) + (self.starts - self._offsets)[element]])

    @cached_property
    def _divisor(self) -> int:
        return 255 if self.channel_axis and self.dtype == "uint8" else 1


def format_path(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def fit_shape(value: np.ndarray, shape: tuple[int, ...], path: Path = ()) -> np.ndarray:
    """Reshape `value`, if it differs only in axes of length 1, as a scalar does from (1,)."""
    if value.dtype.kind not in "biuf":
        raise ValueError(f"{format_path(path)} must be numbers, got {value.tolist()!r:.80}")
    if value.shape == shape:
        return value
    if value.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(f"{format_path(path)} has shape {value.shape}, not {shape}")
    return value.reshape(shape)


def is_lossless(values: np.ndarray, dtype: str) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())


def iterate_leaf_spaces(
    space: spaces.Space, path: Path = ()
) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict):  # a Dict built from a set has no fixed order
        for key in sorted(space.spaces, key=str):
            yield from iterate_leaf_spaces(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space):
            yield from iterate_leaf_spaces(inner, (*path, index))
    else:
        yield path, space


def is_text(space: spaces.Space) -> bool:
    return space.dtype is not None and space.dtype.kind in "US"


def describe_part(path: Path, space: spaces.Space) -> Part:
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise InputError(
            f"{format_path(path)} is a {type(space).__name__} space, which a network cannot take; "
            "use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple"
        )
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        choices, starts = (tuple(np.ravel(values).tolist()) for values in (counts, space.start))
        return Part(path, shape, dtype, choices, starts)
    may_be_grey = (
        isinstance(space, spaces.Box) and dtype == "uint8" and space.high.max(initial=0) > 1
    )
    return Part(path, shape, dtype, channel_axis=_find_channel_axis(shape, may_be_grey))


def count_features(parts: Sequence[Part]) -> int:
    if (size := sum(part.size for part in parts)) > _MAX_FEATURES:
        raise InputError(
            f"the observation makes {size:,} features, with one for each choice of a Discrete "
            f"part, and the most is {_MAX_FEATURES:,}; give large numbers as a Box"
        )
    return size


def assemble_observation(values: dict[Path, Any]) -> Any:
    """Nest `values` by their paths. A Tuple without its text part becomes a dict."""
    if () in values:
        return values[()]
    keys = list(dict.fromkeys(path[0] for path in values))
    inner = [
        assemble_observation({p[1:]: v for p, v in values.items() if p[0] == key}) for key in keys
    ]
    return tuple(inner) if keys == list(range(len(keys))) else dict(zip(keys, inner, strict=True))


def _find_channel_axis(shape: tuple[int, ...], may_be_grey: bool) -> int | None:
    if len(shape) == 2 and may_be_grey and min(shape) >= MIN_IMAGE_SIDE:
        return -3
    if len(shape) in (3, 4):
        for axis, sides in ((-3, shape[-2:]), (-1, shape[-3:-1])):
            has_few_channels = math.prod(shape) <= _MAX_CHANNELS * math.prod(sides)
            if min(sides) >= MIN_IMAGE_SIDE and has_few_channels:
                return axis
    return None
