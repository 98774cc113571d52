"""The state hashes, cells and rooms that a run has visited."""

import json
import zlib
from collections import Counter
from itertools import chain

import numpy as np

from bathyal.agents.base import Arrays
from bathyal.envs.visit_stats import Cell, VisitStats

_MAX_ENTRIES = 1 << 20  # bounds memory in an env with unboundedly many cells or rooms


class VisitCounts:
    def __init__(self, slot_count: int, packed: Arrays | None) -> None:
        self._is_visited = np.zeros(slot_count, bool)
        self._cells = Counter[Cell]()
        self.rooms = set[str]()
        if packed:
            bits = np.frombuffer(zlib.decompress(packed["states"].tobytes()), np.uint8)
            self._is_visited[:] = np.unpackbits(bits, count=slot_count)
            self._cells.update({(row, column): n for row, column, n in packed["cells"].tolist()})
            self.rooms.update(json.loads(packed["rooms"].tobytes()))
        self._visited_state_count = int(np.count_nonzero(self._is_visited))
        self._visited_cell_count = sum(map(bool, self._cells.values()))

    @property
    def state_count(self) -> int:
        """Similar observations share a hash, but distinct cells are always distinct states."""
        return max(self._visited_state_count, self._visited_cell_count)

    def add_visits(self, states: np.ndarray, visit_stats: VisitStats) -> None:
        if len(new_states := states[~self._is_visited[states]]):
            self._visited_state_count += len(np.unique(new_states))
            self._is_visited[new_states] = True
        if len(self._cells) < _MAX_ENTRIES:
            visited_cells = (cell for cell, visit_count in visit_stats.cells.items() if visit_count)
            self._visited_cell_count += sum(not self._cells[cell] for cell in visited_cells)
            self._cells.update(visit_stats.cells)
        else:
            self._cells.update({k: n for k, n in visit_stats.cells.items() if k in self._cells})
        if len(self.rooms) < _MAX_ENTRIES:
            self.rooms |= visit_stats.rooms

    def pack(self) -> Arrays:
        cells = np.fromiter(chain.from_iterable(self._cells), np.int64).reshape(-1, 2)
        return {
            "states": np.frombuffer(
                zlib.compress(np.packbits(self._is_visited).tobytes(), 1), np.uint8
            ),
            "cells": np.c_[cells, np.fromiter(self._cells.values(), np.int64)],
            "rooms": np.frombuffer(json.dumps(sorted(self.rooms)).encode(), np.uint8),
        }
