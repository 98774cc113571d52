"""Converts Atari's screens to the stack of resized frames that an agent observes."""

from collections.abc import Callable
from functools import cache

import numpy as np

_LUMINANCE = np.array([0.2989, 0.5870, 0.1140], np.float32)  # as in the emulator


class ScreenStack:
    """Frames before an episode's first are zero."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.frames = np.zeros(shape, np.uint8)  # [planes, height, width]

    def push_screen(self, screen: np.ndarray) -> np.ndarray:
        """`screen` is [H, W], or [H, W, 3] to keep its colours as three planes."""
        planes = np.moveaxis(np.atleast_3d(screen), -1, 0)
        resize_rows, resize_columns = map(_make_resizer, self.frames.shape[1:], screen.shape)
        self.frames[: -len(planes)] = self.frames[len(planes) :]
        self.frames[-len(planes) :] = [
            np.rint(resize_columns(resize_rows(plane).T).T) for plane in planes
        ]
        return self.frames


def convert_to_grey(screen: np.ndarray) -> np.ndarray:
    return np.rint(np.einsum("hwc,c->hw", screen, _LUMINANCE)) if screen.ndim == 3 else screen


@cache
def _make_resizer(new_size: int, old_size: int) -> Callable[[np.ndarray], np.ndarray]:
    """Area averaging along axis 0. A matrix product would start BLAS's spinning threads."""
    edges = np.linspace(0, old_size, new_size + 1)[:, None]
    rows = edges[:-1].astype(int) + np.arange(
        old_size // new_size + 2
    )  # [new_size, overlapped rows]
    overlap = np.minimum(edges[1:], rows + 1) - np.maximum(edges[:-1], rows)
    weights, rows = (
        (overlap.clip(min=0) * new_size / old_size).astype(np.float32),
        rows.clip(max=old_size - 1),
    )
    return lambda image: np.einsum("nk,nkw->nw", weights, image.astype(np.float32)[rows])
