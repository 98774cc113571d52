"""A sum tree for sampling slots in proportion to their mass.

Kernels process all slots at one level before the next level, so that cache misses overlap.
"""

import numpy as np

from bathyal.accel.kernels import CACHE_LINE, get_address, kernel, prefetch_address

_FAN_OUT = 8  # a node's children fill one cache line


class SumTree:
    def __init__(self, capacity: int) -> None:
        self._first_leaf = max(1, -(-(capacity - 1) // (_FAN_OUT - 1)))
        storage = np.zeros((self._first_leaf + 2) * _FAN_OUT)
        self._nodes = storage[-storage[1:].ctypes.data % CACHE_LINE // storage.itemsize :]

    @property
    def total(self) -> float:
        return float(self._nodes[0])

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes

    def get_masses(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes[slots + self._first_leaf]

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        _update_nodes(self._nodes, slots + self._first_leaf, masses)

    def find_indices(self, fractions: np.ndarray) -> np.ndarray:
        """Return the slot at each fraction in [0, 1] of the total mass, skipping zero masses."""
        indices = np.zeros(len(fractions), np.int64)
        _descend_to_leaves(self._nodes, self._first_leaf, fractions * self.total, indices)
        return indices - self._first_leaf


@kernel
def _update_nodes(nodes: np.ndarray, indices: np.ndarray, masses: np.ndarray) -> None:
    count = len(indices)
    for i in range(count):
        nodes[indices[i]] = masses[i]
    while count:
        child_count, count = count, 0
        for i in range(child_count):
            parent = (indices[i] - 1) // _FAN_OUT
            if parent >= 0 and (not count or parent != indices[count - 1]):
                indices[count] = parent
                count += 1
        for node in indices[:count]:
            # Recompute the sum: adding the difference would accumulate rounding errors.
            total = 0.0
            for child in range(1, _FAN_OUT + 1):
                total += nodes[np.uint64(node * _FAN_OUT + child)]
            nodes[node] = total


@kernel
def _descend_to_leaves(
    nodes: np.ndarray, first_leaf: int, remaining: np.ndarray, indices: np.ndarray
) -> None:
    is_descending = True
    while is_descending:
        is_descending = False
        for i in range(len(indices)):
            if indices[i] >= first_leaf:
                continue
            is_descending, first_child = True, indices[i] * _FAN_OUT + 1
            node, skipped_mass, prefix_sum = first_child, 0.0, 0.0
            for child in range(_FAN_OUT):
                mass = nodes[np.uint64(first_child + child)]
                # Rounding can overshoot the last child that has mass.
                is_reached = (mass > 0) & (prefix_sum <= remaining[i])
                node, skipped_mass = (
                    first_child + child if is_reached else node,
                    prefix_sum if is_reached else skipped_mass,
                )
                prefix_sum += mass
            indices[i], remaining[i] = node, remaining[i] - skipped_mass
            prefetch_address(get_address(nodes, node * _FAN_OUT + 1 if node < first_leaf else node))
