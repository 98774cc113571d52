"""Workload definitions, shared by Bathyal and its peers."""

from typing import NamedTuple

DEEP_SEA_SIZE = 30
REPLAY_BATCH, REPLAY_ROWS = 512, 200_000
PRIORITY_EXPONENT, IMPORTANCE_EXPONENT = 0.6, 0.4


class DqnWorkload(NamedTuple):
    """One-step returns, uniform replay, a target network, Huber loss and Adam; nothing else."""

    game: str | None  # uses the Nature CNN; None means CartPole-v1 with two layers of 64 units
    batch_size: int
    seconds: float
    envs: int = 16
    samples_per_insert: int = 8
    warmup: int = 1024
    capacity: int = 100_000
    epsilon: float = 0.1
    learning_rate: float = 1e-4
    target_period: int = 400


SCALE_GAME, SCALE_SAMPLES_PER_INSERT, CHUNK_ROWS = "ALE/MsPacman-v5", 4, 512
SCALE_SETTINGS = {
    "agent.torso": "nature",
    "actors.envs": 16,
    "actors.chunk_steps": CHUNK_ROWS // 16,
    "replay.samples_per_insert": SCALE_SAMPLES_PER_INSERT,
    "learner.batch_size": 512,
    "learner.device": "cpu",
}
