"""Independent random streams, all derived from the run's one seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    NETWORKS = 0
    CALIBRATION = 1
    ACTOR = 2
    SHARD = 3
    SAMPLER = 4
    EVALUATION = 5
    TORCH = 6


def make_generator(seed: int, stream: Stream, *index: int) -> np.random.Generator:
    key = (int(stream), *index)  # unpickling the enum would import torch in a shard
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


@contextmanager
def seed_torch(seed: int, stream: Stream, *index: int) -> Iterator[None]:
    """Seed torch's global CPU generator, and restore its previous state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            int(make_generator(seed, stream, *index).integers(2**63))
        )
        yield
