"""One shard of replay: chunks, and a priority for each of their rows."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bathyal.replay.chunk import Chunk, ChunkId, validate_layout
from bathyal.replay.rewards import RewardStats, measure_rewards
from bathyal.replay.rows import RowFormat, Rows, get_row_addresses, read_rows
from bathyal.replay.sum_tree import SumTree

MIN_PRIORITY = 1e-6  # gives every row a nonzero sampling probability
INDEX_BYTES_PER_ROW = 37  # a row's addresses, priority and amortised sum tree nodes
_KEYS_PER_GENERATION = 2**40

HighWaterMarks = Mapping[int, int]  # actor incarnation -> highest chunk sequence number


class Request(NamedTuple):
    """New priorities for previously sampled rows, and the number of rows to sample now."""

    keys: np.ndarray
    priorities: np.ndarray
    count: int  # type: ignore[assignment]
    uniform_fraction: float = 0.0  # of `count`, sampled regardless of priority


class Reply(NamedTuple):
    total_mass: float
    keys: np.ndarray  # [B] never reused, unlike slots
    probability: np.ndarray  # [B] within this shard
    rows: Rows | None
    total_age: int  # rows inserted into this shard after each sampled row, summed
    row_count: int = 0  # in the shard
    rewards: RewardStats = RewardStats()  # of all chunks that the shard has held


NO_ROWS = Reply(0.0, np.empty(0, np.int64), np.empty(0), None, 0)


class ShardSnapshot(NamedTuple):
    """N chunks, oldest first. Stored as columns, which serialise quickly."""

    index: np.ndarray  # type: ignore[assignment]  # [N, 2] chunk ids
    nbytes: np.ndarray  # [N]
    rows: np.ndarray  # [N] how many of a chunk's last rows are live
    priorities: np.ndarray  # of the live rows, concatenated
    insert_count: int

    def list_chunk_ids(self) -> list[ChunkId]:
        return list(map(ChunkId._make, self.index.tolist()))

    def group_priorities_by_chunk(self) -> dict[ChunkId, np.ndarray]:
        return dict(
            zip(self.list_chunk_ids(), np.split(self.priorities, self.rows.cumsum()), strict=False)
        )


class _ChunkEntry(NamedTuple):
    chunk: Chunk
    nbytes: int
    end_key: int


class Shard:
    """New rows evict the oldest ones. A chunk is freed when its last row is evicted."""

    def __init__(
        self,
        capacity: int,
        priority_exponent: float,
        row_format: RowFormat,
        rng: np.random.Generator,
        generation: int = 0,  # number of lost predecessors, whose keys this shard must not reuse
    ) -> None:
        self._capacity = capacity
        self._priority_exponent = priority_exponent
        self._row_format = row_format
        self._rng = rng
        self._tree = SumTree(capacity)
        self._priorities = np.zeros(capacity, np.float32)
        self._addresses = np.zeros((capacity, 3), np.int64)
        self._chunks: OrderedDict[ChunkId, _ChunkEntry] = OrderedDict()
        self._reward_stats = RewardStats()
        self._first_key = self._next_key = generation * _KEYS_PER_GENERATION // capacity * capacity

    def __len__(self) -> int:
        return min(self.get_insert_count(), self._capacity)

    def get_insert_count(self) -> int:
        """Return the number of rows ever inserted, including evicted ones."""
        return self._next_key - self._first_key

    @property
    def nbytes(self) -> int:
        index_bytes = self._tree.nbytes + self._priorities.nbytes + self._addresses.nbytes
        return index_bytes + sum(entry.nbytes for entry in self._chunks.values())

    def insert(self, chunk: Chunk, priorities: np.ndarray) -> None:
        """Add the chunk's last `len(priorities)` rows. A repeated insert is ignored."""
        if chunk.id in self._chunks:
            return
        if self._chunks:  # rows are read by address, with one layout for all
            validate_layout(chunk.fields.dtype, self._oldest_entry.chunk.fields.dtype)
        self._reward_stats = self._reward_stats.merge(
            measure_rewards(chunk.steps, self._row_format.reward_clip)
        )
        priorities = priorities[-self._capacity :]
        keys = np.arange(self._next_key, self._next_key + len(priorities))
        self._addresses[keys % self._capacity] = get_row_addresses(chunk)[-len(keys) :]
        self._next_key += len(keys)
        self._chunks[chunk.id] = _ChunkEntry(chunk, chunk.nbytes, self._next_key)
        self._set_priorities(keys, priorities)
        while self._oldest_entry.end_key <= self._oldest_key:
            self._chunks.popitem(last=False)

    def exchange(self, request: Request) -> Reply:
        if len(request.keys):
            is_live = request.keys >= self._oldest_key
            self._set_priorities(request.keys[is_live], request.priorities[is_live])
        total_mass, count = self._tree.total, request.count
        if not count or not total_mass:
            return NO_ROWS._replace(total_mass=total_mass, row_count=len(self))
        slots, probability = self._sample_slots(count, request.uniform_fraction)
        keys = self._oldest_key + (slots - self._oldest_key) % self._capacity
        addresses = self._addresses.take(slots, axis=0)
        rows = read_rows(addresses, self._oldest_entry.chunk.fields.dtype, self._row_format)
        ages = int((self._next_key - 1 - keys).sum())
        return Reply(total_mass, keys, probability, rows, ages, len(self), self._reward_stats)

    def take_snapshot(self, high_water_marks: HighWaterMarks) -> ShardSnapshot:
        """Describe the chunks whose sequence numbers are at most their `high_water_marks`."""
        table = np.array(
            [
                (*chunk_id, high_water_marks.get(chunk_id[0], -1), *entry[1:])
                for chunk_id, entry in self._chunks.items()
            ],
            np.int64,
        ).reshape(-1, 5)
        _, sequence, high_water_mark, nbytes, end_key = table.T
        row_counts, is_included = (
            np.diff(end_key, prepend=self._oldest_key),
            sequence <= high_water_mark,
        )
        oldest_first = np.roll(self._priorities[: len(self)], -(self._oldest_key % self._capacity))
        priorities = oldest_first[is_included.repeat(row_counts)]
        insert_count = self.get_insert_count() - int(row_counts[~is_included].sum())
        return ShardSnapshot(
            table[is_included, :2],
            nbytes[is_included],
            row_counts[is_included],
            priorities,
            insert_count,
        )

    def get_chunks(self, ids: Sequence[ChunkId]) -> list[Chunk]:
        """Return the chunks in `ids` that have not been freed. Another thread may call this."""
        return [entry.chunk for chunk_id in ids if (entry := self._chunks.get(chunk_id))]

    @property
    def _oldest_entry(self) -> _ChunkEntry:
        return next(iter(self._chunks.values()))

    @property
    def _oldest_key(self) -> int:
        return self._next_key - len(self)

    def _sample_slots(self, count: int, uniform_fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """A stratified sample of the uniform and prioritized mixture, and its probabilities."""
        quantiles = (np.arange(count) + self._rng.random(count)) / count
        uniform, prioritized = np.split(quantiles, [quantiles.searchsorted(uniform_fraction)])
        slots = np.concatenate(
            [
                (uniform / uniform_fraction * len(self)).astype(np.int64),
                self._tree.find_indices((prioritized - uniform_fraction) / (1 - uniform_fraction)),
            ]
        )
        priority_probability = self._tree.get_masses(slots) / self._tree.total
        return slots, (1 - uniform_fraction) * priority_probability + uniform_fraction / len(self)

    def _set_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        slots = keys % self._capacity
        self._priorities[slots] = priorities
        floored = np.maximum(priorities, MIN_PRIORITY, dtype=np.float64)
        self._tree.set_masses(slots, floored**self._priority_exponent)
