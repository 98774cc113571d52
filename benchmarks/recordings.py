"""Chunks recorded from real envs, for filling a replay shard."""

from itertools import count, cycle
from typing import Any, NamedTuple

import numpy as np

from bathyal.actors.actor import Actor, StepBudget
from bathyal.api import prepare_setup
from bathyal.driver.initial_state import create_initial_state
from bathyal.learner.learner import LearnerState
from bathyal.replay.chunk import Chunk, ChunkId
from bathyal.replay.shard import Shard
from bathyal.runtime.protocol import get_shard_arguments
from bathyal.settings.resolve import Setup


class Recording(NamedTuple):
    setup: Setup
    state: LearnerState
    chunks: list[tuple[Chunk, np.ndarray]]  # with their initial priorities


def record_chunks(env: str, steps: int, settings: dict[str, Any] | None = None) -> Recording:
    """Record the chunks that an untrained actor inserts. On Atari its actions are random."""
    setup = prepare_setup(None, settings or {}, env=env, actors=0)
    actor_config, state = setup.config.actors, create_initial_state(*setup[:3]).learner
    chunks: list[tuple[Chunk, np.ndarray]] = []
    envs = setup.source.make_batch(actor_config.envs, thread_count=actor_config.envs)
    actor = Actor(setup.config, envs, 0, 0, [lambda *arguments: chunks.append(arguments)])
    budget = StepBudget(actor_config.envs * actor_config.chunk_steps, env_steps=0)
    for _ in range(-(-steps // budget.steps)):
        actor.collect_chunk(budget, state.weights)
    actor.close()
    return Recording(setup, state, chunks)


def make_filled_shard(recording: Recording, rows: int) -> Shard:
    """Fill a shard of capacity `rows` by cycling through copies of the recorded chunks."""
    config, _, task, _ = recording.setup
    shard = Shard(rows, *get_shard_arguments(config, task, 0, 0)[1:])
    for sequence, (chunk, priorities) in zip(count(), cycle(recording.chunks)):
        if len(shard) == rows:
            break
        shard.insert(chunk.copy()._replace(id=ChunkId(0, sequence)), priorities)
    return shard
