"""Bathyal's replay benchmarks, on one shard and one thread."""

from itertools import count, cycle
from unittest.mock import patch

import numpy as np

from bathyal.actors import actor
from bathyal.learner.device_transfer import DeviceTransfer
from bathyal.learner.prefetcher import Prefetcher
from bathyal.replay.chunk import ChunkId, make_chunk
from bathyal.replay.sampler import Sampler, make_local_exchange
from bathyal.replay.shard import Shard
from bathyal.utils.machine import reuse_freed_memory
from benchmarks.clock import measure_call_rate
from benchmarks.recordings import Recording, make_filled_shard, record_chunks
from benchmarks.work import REPLAY_BATCH, REPLAY_ROWS

_SETTINGS = {"learner.device": "cpu", "learner.batch_size": REPLAY_BATCH}
_RECORDED_STEPS = 16_384


def measure_replay(game: str, seconds: float, repeats: int) -> dict[str, list[float]]:
    """Rows are those of `bsp`, with masks and prior values. Inserts include compression."""
    reuse_freed_memory()
    with patch.object(actor, "make_chunk", wraps=make_chunk) as make_chunk_spy:
        recording = record_chunks(f"ALE/{game}-v5", _RECORDED_STEPS, _SETTINGS)
    shard = make_filled_shard(recording, REPLAY_ROWS)
    chunk_arguments = [call.args[1:] for call in make_chunk_spy.call_args_list]
    inputs, sequence = cycle(zip(chunk_arguments, recording.chunks, strict=True)), count()
    rows_per_chunk = np.mean([len(priorities) for _, priorities in recording.chunks])

    def insert_chunk() -> None:
        arguments, (_, priorities) = next(inputs)
        shard.insert(make_chunk(ChunkId(1, next(sequence)), *arguments), priorities)

    return {
        "bytes": [shard.nbytes / len(shard)],
        "insert": [
            measure_call_rate(insert_chunk, seconds) * rows_per_chunk for _ in range(repeats)
        ],
        "sample": [_measure_sample_rate(recording, shard, seconds) for _ in range(repeats)],
    }


def measure_capacity_scaling(env: str, seconds: float, repeats: int) -> list[list[float]]:
    """Samples per second from one million and from ten million rows, measured alternately."""
    reuse_freed_memory()
    recording = record_chunks(env, _RECORDED_STEPS, _SETTINGS | {"learner.batches_per_draw": 1})
    shards = [make_filled_shard(recording, rows) for rows in (1_000_000, 10_000_000)]
    rates = [
        [_measure_sample_rate(recording, shard, seconds / 2) for shard in shards]
        for _ in range(repeats)
    ]
    return np.transpose(rates).tolist()


def _measure_sample_rate(recording: Recording, shard: Shard, seconds: float) -> float:
    config, _, task, _ = recording.setup
    rng = np.random.default_rng(0)
    sampler, priorities = Sampler([make_local_exchange(shard)], rng), rng.random(REPLAY_BATCH, "f4")
    prefetcher = Prefetcher(config, task, sampler, DeviceTransfer(), prefetch_depth=0)
    call_rate = measure_call_rate(
        lambda: sampler.queue_priorities(prefetcher.take_batch(1).keys, priorities), seconds
    )
    return call_rate * REPLAY_BATCH
