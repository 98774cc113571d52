"""Incremental replay snapshots: writing new chunks, and restoring shards from them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bathyal.errors import DamagedFileError, log_notice
from bathyal.replay.chunk import Chunk, ChunkId
from bathyal.replay.shard import ShardSnapshot
from bathyal.runs import formats
from bathyal.runs.checkpoints import ROOT
from bathyal.runs.formats import LiveChunks
from bathyal.runs.manifest import Snapshot, StoredFile
from bathyal.storage.store import Store

_SEGMENT_BYTES = 32 << 20  # approximate limit on bytes buffered, or fetched in a shard call
_MIN_CHUNK_BYTES = 8 << 10  # fixed overhead dominates the cost of smaller chunks

StoredChunks = Iterator[tuple[int, Chunk, np.ndarray]]  # shard, chunk, priorities


class ShardSource(NamedTuple):
    """Called from the snapshot thread. For a lost shard they return None and no chunks."""

    take_snapshot: Callable[[], ShardSnapshot | None]
    get_chunks: Callable[[Sequence[ChunkId]], list[Chunk]]


class ReplaySnapshotStore:
    def __init__(self, store: Store, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.insert_counts: dict[int, int] = defaultdict(int)  # by shard, as of the snapshot
        self._store = store
        self._live_chunks: LiveChunks = {}  # oldest first within each shard
        self._segment_by_chunk: dict[ChunkId, StoredFile] = {}
        self._lock = threading.Lock()  # a save may prune files that `reload_shard` is reading

    def load_chunks(self, shard_count: int) -> StoredChunks:
        """Yield every chunk, oldest first, redistributed if `shard_count` has changed."""
        saved_chunks = self._read_priorities()
        is_resharding = {shard for shard, _ in (saved_chunks or {}).values()} != set(
            range(shard_count)
        )
        for segment in self.snapshot.segments:
            for chunk in self._read_segment(segment):
                if saved_chunks is None:
                    shard, priorities = 0, np.ones(len(chunk.rows), np.float32)
                elif chunk.id in saved_chunks:
                    shard, priorities = saved_chunks[chunk.id]
                else:
                    continue
                if is_resharding:
                    shard = min(range(shard_count), key=self.insert_counts.__getitem__)
                self.insert_counts[shard] += len(priorities)
                self._live_chunks[chunk.id], self._segment_by_chunk[chunk.id] = (
                    (shard, priorities),
                    segment,
                )
                yield shard, chunk, priorities

    def reload_shard(self, shard: int) -> StoredChunks:
        """Yield the chunks that `shard` contained at the last snapshot."""
        with self._lock:
            live_chunks, self.insert_counts[shard] = self._select_live_chunks(shard), 0
            required_segments = {self._segment_by_chunk[chunk_id] for chunk_id in live_chunks}
            for segment in filter(required_segments.__contains__, self.snapshot.segments):
                for chunk in self._read_segment(segment):
                    if chunk.id in live_chunks:
                        self.insert_counts[shard] += len(live_chunks[chunk.id][1])
                        yield shard, chunk, live_chunks[chunk.id][1]

    def save_snapshot(
        self,
        number: int,
        env_steps: int,
        sources: Sequence[ShardSource],
        commit: Callable[[Snapshot], None],
        is_cancelled: Callable[[], bool] = bool,
    ) -> None:
        """Write the chunks that are in no segment yet. A lost shard keeps its previous data."""
        with self._lock:
            shard_snapshots = {
                i: shard_snapshot
                for i, source in enumerate(sources)
                if (shard_snapshot := source.take_snapshot())
            }
            live_chunks: LiveChunks = {}
            for i in range(len(sources)):
                live_chunks |= (
                    _extract_live_chunks(i, shard_snapshots[i])
                    if i in shard_snapshots
                    else self._select_live_chunks(i)
                )
            segment_by_chunk = {
                chunk_id: self._segment_by_chunk[chunk_id]
                for chunk_id in live_chunks
                if chunk_id in self._segment_by_chunk
            }
            used_segments = set(segment_by_chunk.values())
            segments = [segment for segment in self.snapshot.segments if segment in used_segments]
            for segment_index, ids in enumerate(
                _group_unsaved_chunks(shard_snapshots, segment_by_chunk)
            ):
                if is_cancelled():
                    return
                if chunks := _fetch_chunks(ids, live_chunks, sources):
                    segments.append(
                        self._write_file(number, f"{segment_index:04}", formats.pack_chunks(chunks))
                    )
                    segment_by_chunk |= {chunk.id: segments[-1] for chunk in chunks}
            insert_counts = {
                i: shard_snapshot.insert_count for i, shard_snapshot in shard_snapshots.items()
            }
            # Drop the chunks that were evicted or lost after they were listed.
            for missing_id in live_chunks.keys() - segment_by_chunk.keys():
                shard, row_priorities = live_chunks.pop(missing_id)
                insert_counts[shard] -= len(row_priorities)
            priorities = self._write_file(
                number, "priorities", formats.pack_priorities(live_chunks)
            )
            snapshot = Snapshot(env_steps=env_steps, priorities=priorities, segments=segments)
            commit(snapshot)
            self.snapshot, self._live_chunks, self._segment_by_chunk = (
                snapshot,
                live_chunks,
                segment_by_chunk,
            )
            self.insert_counts |= insert_counts

    def _select_live_chunks(self, shard: int) -> LiveChunks:
        return {
            chunk_id: entry for chunk_id, entry in self._live_chunks.items() if entry[0] == shard
        }

    def _read_priorities(self) -> LiveChunks | None:
        if not (file := self.snapshot.priorities):
            return {}
        try:
            return formats.unpack_priorities(file.read(self._store), file.name)
        except DamagedFileError as error:
            log_notice(f"{error}; replay rows are restored with equal priorities")
            return None

    def _read_segment(self, segment: StoredFile) -> Iterator[Chunk]:
        try:
            yield from formats.unpack_chunks(segment.read(self._store), segment.name)
        except DamagedFileError as error:
            log_notice(f"{error}; replay is restored without this segment's rows")

    def _write_file(self, number: int, suffix: str, data: bytes) -> StoredFile:
        return StoredFile.write(
            self._store, f"{ROOT}/replay/{number:06}-{suffix}.safetensors", data
        )


def _extract_live_chunks(shard: int, snapshot: ShardSnapshot) -> LiveChunks:
    return {
        chunk_id: (shard, values)
        for chunk_id, values in snapshot.group_priorities_by_chunk().items()
    }


def _group_unsaved_chunks(
    shard_snapshots: Mapping[int, ShardSnapshot], saved_chunks: Mapping[ChunkId, object]
) -> Iterator[list[ChunkId]]:
    """Yield each new segment's chunk ids, oldest first across shards to allow resharding."""
    ranked_chunks = []
    for snapshot in shard_snapshots.values():
        sizes = zip(snapshot.list_chunk_ids(), snapshot.nbytes.tolist(), strict=True)
        new_chunks = [(chunk_id, size) for chunk_id, size in sizes if chunk_id not in saved_chunks]
        ranked_chunks += [
            (index / len(new_chunks), *chunk) for index, chunk in enumerate(new_chunks)
        ]
    ids, total_bytes = [], 0
    for _, chunk_id, size in sorted(ranked_chunks):
        ids.append(chunk_id)
        total_bytes += max(size, _MIN_CHUNK_BYTES)
        if total_bytes >= _SEGMENT_BYTES:
            yield ids
            ids, total_bytes = [], 0
    if ids:
        yield ids


def _fetch_chunks(
    ids: Sequence[ChunkId], live_chunks: LiveChunks, sources: Sequence[ShardSource]
) -> list[Chunk]:
    """Return the chunks in the order of `ids`, omitting those that have since been evicted."""
    ids_by_shard = defaultdict(list)
    for chunk_id in ids:
        ids_by_shard[live_chunks[chunk_id][0]].append(chunk_id)
    chunks_by_id = {
        chunk.id: chunk
        for i, shard_ids in ids_by_shard.items()
        for chunk in sources[i].get_chunks(shard_ids)
    }
    return [chunks_by_id[chunk_id] for chunk_id in ids if chunk_id in chunks_by_id]
