"""Records the grid cells and rooms that envs visit. Agents never observe these."""

from collections import Counter
from collections.abc import Callable, Mapping
from operator import index
from typing import Any, NamedTuple

import gymnasium
import numpy as np

Cell = tuple[int, int]  # row, column
Info = Mapping[str, Any]

# For grids without info["cell"], by package and class: getters of the cell and the grid size.
_GRIDS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Cell]]] = {
    "bathyal.DeepSea": (lambda env: env.cell, lambda env: (env.size, env.size)),
    "gymnasium.FrozenLakeEnv": (lambda env: divmod(env.s, env.ncol), lambda env: env.desc.shape),
    "gymnasium.CliffWalkingEnv": (lambda env: divmod(env.s, env.shape[1]), lambda env: env.shape),
    "gymnasium.TaxiEnv": (lambda env: list(env.decode(env.s))[:2], lambda env: (5, 5)),
    "minigrid.MiniGridEnv": (lambda env: env.agent_pos[::-1], lambda env: (env.height, env.width)),
}
_PAIR_SPACES = (gymnasium.spaces.Box, gymnasium.spaces.MultiDiscrete)
_MAX_SIDE = 255


class VisitStats(NamedTuple):
    cells: Counter[Cell]  # visits; a count of zero marks a corner of the grid
    rooms: set[str]


class VisitTracker:
    """The first reset's reply decides how an env's cell is found."""

    def __init__(self, env: gymnasium.Env, info: Info) -> None:
        space, classes = env.observation_space, type(env.unwrapped).__mro__
        names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in classes)
        grid = next(filter(None, map(_GRIDS.get, names)), None)
        self._locate: Callable[[gymnasium.Env, Any, Info], Any] | None = None
        self._corners: list[Cell] = []
        if _parse_cell(info.get("cell")):
            self._locate = lambda env, observation, info: info.get("cell")
        elif grid:
            self._locate = lambda env, observation, info: grid[0](env.unwrapped)
        elif isinstance(space, _PAIR_SPACES) and space.shape == (2,) and _is_integer(space):
            self._locate = lambda env, observation, info: observation
            self._corners = _find_corners(space)
        if grid:
            rows, columns = grid[1](env.unwrapped)
            self._corners = [(0, 0), (int(rows) - 1, int(columns) - 1)]
        self._has_rooms = isinstance(info.get("room"), int | np.integer | str)
        self._stats = VisitStats(Counter(), set())

    def find_cell(self, env: gymnasium.Env, observation: Any, info: Info) -> Cell | None:
        return _parse_cell(self._locate(env, observation, info)) if self._locate else None

    def record_visit(self, env: gymnasium.Env, observation: Any, info: Info) -> None:
        if cell := self.find_cell(env, observation, info):
            self._stats.cells[cell] += 1
        if self._has_rooms and "room" in info:
            self._stats.rooms.add(str(info["room"]))

    def take_stats(self) -> VisitStats:
        """Return the visits since the last call."""
        stats, self._stats = self._stats, VisitStats(Counter(), set())
        stats.cells.update(dict.fromkeys(self._corners, 0))
        return stats


def _is_integer(space: gymnasium.Space) -> bool:
    return np.dtype(space.dtype).kind in "iu"


def _find_corners(space: Any) -> list[Cell]:
    """Return the corners of a space of pairs, or none if it is too large for a grid."""
    is_box = isinstance(space, gymnasium.spaces.Box)
    low, high = (space.low, space.high) if is_box else (space.start, space.start + space.nvec - 1)
    (top, left), (bottom, right) = low.tolist(), high.tolist()
    return [(top, left), (bottom, right)] if max(bottom - top, right - left) < _MAX_SIDE else []


def _parse_cell(value: Any) -> Cell | None:
    try:
        row, column = value
        return index(row), index(column)
    except (TypeError, ValueError):
        return None
