"""The mapping between an env and a network. It is stored with the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from gymnasium.vector.utils import batch_space

from bathyal.envs.masks import is_mask_path
from bathyal.envs.parts import (
    Part,
    Path,
    assemble_observation,
    count_features,
    describe_part,
    fit_shape,
    is_lossless,
    is_text,
    iterate_leaf_spaces,
)
from bathyal.errors import InputError

_LAYOUT_FIELDS = ("kind", "shape", "dtype", "channels_last", "parts", "env_dtype")


@dataclass(frozen=True)
class ActionBox:
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Task:
    kind: Literal["index", "vector", "pixels"]
    shape: tuple[int, ...]  # of one observation
    dtype: str  # as stored
    actions: int  # the action count, or the dimension of a continuous action
    action_start: int = 0
    action_box: ActionBox | None = None
    states: int = 0  # of a Discrete observation
    state_start: int = 0
    stack: int = 1  # above 1, axis 0 holds the latest frames, padded with zeros after a reset
    channels_last: bool = False
    masks_actions: bool = False  # replay then stores each observation's mask
    solved_share: float | None = None  # the success fraction above which it is solved
    parts: tuple[Part, ...] = ()  # empty if the observation is one plain array
    env_dtype: str | None = field(default=None, compare=False)  # of an observation with no parts
    bypasses_normalization: bool = False  # inputs are raw, under a normalising wrapper
    frame_stack: int = field(default=1, compare=False)  # above 1, axis 0 of each part's shape
    screen_repeat: int = field(default=1, compare=False)  # Atari: bare env steps per frame
    is_probed: bool = field(default=False, compare=False)  # False if it began in format 1 to 3
    # These two are None in weights of formats 1 to 3.
    action_repeat: int | None = field(default=None, compare=False)
    mask_calls: tuple[str, ...] | None = field(
        default=None, compare=False
    )  # that always give a mask

    @cached_property
    def layout(self) -> tuple[Part, ...]:
        """`parts`, or else the one part that is the whole observation."""
        choices = ((self.states,), (self.state_start,)) if self.states else ((), ())
        return self.parts or (Part((), self.shape, self.env_dtype or self.dtype, *choices),)

    @cached_property
    def mask_part(self) -> Part | None:
        """The entry of a Dict observation that is the action mask."""
        parts = (part for part in self.parts if is_mask_path(part.path))
        return None if self.continuous else next(parts, None)

    @property
    def takes_mask(self) -> bool:
        """Whether the env gives masks outside of its observations."""
        is_only_in_observation = self.mask_part and self.mask_calls == ()
        return bool(self.mask_calls) or (self.masks_actions and not is_only_in_observation)

    def has_spaces_of(self, other: "Task") -> bool:
        return self._space_signature == other._space_signature

    def adopt_layout(self, stored: "Task | None") -> "Task":
        """Return this task with the key order, dtypes and origins of `stored`."""
        if not (stored and self.has_spaces_of(stored)):
            return self
        return replace(self, **{name: getattr(stored, name) for name in _LAYOUT_FIELDS})

    @property
    def _space_signature(self) -> tuple[object, ...]:
        parts = {
            (p.path, p.shape, (p.space_dtype or p.dtype) in ("uint8", "bool"))
            for p in self.layout
            if not p.choices
        }
        choices = {(p.path, p.shape, p.choices, p.starts) for p in self.layout if p.choices}
        return parts, choices, self.stack, self.actions, self.action_start, self.action_box

    @property
    def is_joined(self) -> bool:
        """Whether the array is the concatenation of its parts' features."""
        return len(self.parts) > 1 or (self.kind == "vector" and any(p.choices for p in self.parts))

    @property
    def image_spans(self) -> list[tuple[slice, tuple[int, int, int]]]:
        """The slice and (channels, height, width) of each image in a joined array."""
        ends = accumulate(part.size for part in self.parts)
        pairs = zip(self.parts, ends, strict=True) if self.is_joined else ()
        return [
            (slice(end - part.size, end), part.image_shape)
            for part, end in pairs
            if part.channel_axis
        ]

    @property
    def has_images(self) -> bool:
        return self.kind == "pixels" or bool(self.image_spans)

    def extract_first_images(self, batch: np.ndarray) -> np.ndarray:
        """Return [B, channels, height, width], from observations or frames with images."""
        if self.image_spans:
            span, shape = self.image_spans[0]
            return batch[:, span].reshape(-1, *shape)
        images = np.moveaxis(batch, -1, 1) if self.channels_last else batch
        return images if images.ndim == 4 else images[:, None]

    def encode_observation(self, observation: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Convert one of the env's observations, or a batch, to an array of `shape`."""
        if self.parts:
            array = self.join_parts(
                [part.extract_value(observation, batch) for part in self.parts], np
            )
        else:
            array = fit_shape(np.asarray(observation), batch + self.shape)
        is_safe = self.dtype == "float32" or array.dtype == self.dtype
        if not (is_safe or is_lossless(array, self.dtype)):
            raise ValueError(
                f"the observation must hold {self.dtype} values, as its space declares, but has "
                f"{array.dtype} ones from {array.min()} to {array.max()}"
            )
        return array

    def join_parts(self, values: Sequence[Any], xp: Any) -> Any:
        """Combine the parts' values, with `xp`: NumPy or torch."""
        if self.is_joined:
            pairs = zip(self.parts, values, strict=True)
            return xp.concatenate([part.encode_features(value, xp) for part, value in pairs], -1)
        flat = self.parts[0].flatten_value(values[0], xp)
        return flat.reshape((*flat.shape[:-1], *self.shape))

    def decode_observation(self, array: np.ndarray) -> Any:
        """The inverse of `encode_observation`, without text parts."""
        if not self.is_joined:
            return assemble_observation(
                {p.path: p.unflatten_value(array) for p in self.parts} or {(): array.copy()}
            )
        pieces = np.split(array, list(accumulate(part.size for part in self.parts)))
        return assemble_observation(
            {p.path: p.decode_features(x) for p, x in zip(self.parts, pieces, strict=False)}
        )

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The part of an observation that is new at each step."""
        return self.shape[1:] if self.stack > 1 else self.shape

    @property
    def continuous(self) -> bool:
        return self.action_box is not None

    def convert_to_env_actions(self, actions: Any, xp: Any = np) -> Any:
        """Map an agent's actions [E, ...], from 0 or in [-1, 1], to the env's space."""
        if (box := self.action_box) is None:
            return actions + self.action_start
        low, high = (xp.asarray(bound, dtype=xp.float64) for bound in (box.low, box.high))
        fraction = (xp.asarray(actions, dtype=xp.float64) + 1) / 2
        scaled = ((1 - fraction) * low + fraction * high).clip(low, high)
        return xp.asarray(scaled, dtype=getattr(xp, box.dtype)).reshape(-1, *box.shape)

    def make_blank_observations(self, count: int) -> np.ndarray:
        """Return `count` valid placeholder observations."""
        return np.full((count, *self.shape), self.state_start, self.dtype)

    def get_newest_frames(self, observations: np.ndarray) -> np.ndarray:
        return observations[:, -1] if self.stack > 1 else observations

    def find_observation_error(self, observations: np.ndarray) -> str | None:
        """Return why the observations are invalid for a network, or None."""
        if self.dtype == "float32" and not np.isfinite(observations).all():
            return "not finite (NaN or infinity)"
        if self.kind == "index":
            low, high = self.state_start, self.state_start + self.states - 1
            if observations.min() < low or observations.max() > high:
                return f"outside its Discrete space, {low} to {high}"
        return None


def describe_task(
    observations: Space,
    actions: Space,
    frame_stack: int = 1,
    samples: Mapping[Path, np.ndarray] | None = None,  # of each part, before stacking
    **fields: Any,
) -> Task:
    """A lone 4-D Box is a stack of images only if `frame_stack` is above 1."""
    is_stacked = frame_stack > 1
    fields |= _describe_actions(actions) | {"frame_stack": frame_stack}
    leaf_spaces = {
        path: batch_space(space, frame_stack) if is_stacked else space
        for path, space in iterate_leaf_spaces(observations)
        if not is_text(space)
    }
    parts = tuple(describe_part(*leaf) for leaf in leaf_spaces.items())
    if samples:
        parts = tuple(part.fit_to_samples(samples[part.path]) for part in parts)
    if not any(part.size for part in parts):
        raise InputError(
            f"the observation space has nothing that a network can take: {observations}"
        )
    part, space = parts[0], leaf_spaces[parts[0].path]
    if len(parts) > 1 or isinstance(space, MultiDiscrete):
        return Task(
            kind="vector", shape=(count_features(parts),), dtype="float32", parts=parts, **fields
        )
    if len(part.shape) > 3 and not (is_stacked or part.path):
        part = replace(part, channel_axis=None)
    needs_parts = bool(part.path or part.space_dtype or (part.channel_axis and len(part.shape) > 3))
    fields["parts"] = parts if needs_parts else ()
    fields["env_dtype"] = part.dtype
    if part.choices:
        fields |= {"states": part.size, "state_start": part.starts[0]}
        return Task(kind="index", shape=(), dtype="int64", **fields)
    fields["dtype"] = "uint8" if part.dtype in ("uint8", "bool") else "float32"
    if not part.channel_axis:
        return Task(kind="vector", shape=part.shape, **fields)
    if needs_parts:
        return Task(kind="pixels", shape=part.image_shape, **fields)
    return Task(kind="pixels", shape=part.shape, channels_last=part.channel_axis == -1, **fields)


def _describe_actions(space: Space) -> dict[str, Any]:
    if isinstance(space, Discrete):
        return {"actions": int(space.n), "action_start": int(space.start)}
    if not (isinstance(space, Box) and space.is_bounded() and space.low.dtype.kind == "f"):
        raise InputError(
            f"the action space must be Discrete or a bounded Box of floats, but it is {space}"
        )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    box = ActionBox(low, high, space.shape, space.low.dtype.name)
    return {"actions": len(low), "action_box": box}
