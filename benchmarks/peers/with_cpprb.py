"""cpprb's prioritized buffer, storing each frame once."""

from itertools import cycle

import numpy as np
import psutil
from cpprb import PrioritizedReplayBuffer

from benchmarks.clock import measure_call_rate
from benchmarks.work import IMPORTANCE_EXPONENT, PRIORITY_EXPONENT, REPLAY_BATCH, REPLAY_ROWS


def measure_replay(seconds: float, repeats: int) -> dict[str, list[float]]:
    """Frames are random: cpprb only copies them, so their content does not affect the result."""
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(8, REPLAY_BATCH + 4, 84, 84), dtype=np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=1).copy()
    priorities, zeros, fragments = rng.random(REPLAY_BATCH), np.zeros(REPLAY_BATCH), cycle(stacks)
    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    initial_rss = psutil.Process().memory_info().rss
    buffer = PrioritizedReplayBuffer(
        REPLAY_ROWS, fields, next_of="obs", stack_compress="obs", alpha=PRIORITY_EXPONENT
    )

    def insert_fragment() -> None:
        fragment = next(fragments)
        scalars = {"act": zeros, "rew": zeros, "done": zeros}
        buffer.add(obs=fragment[:-1], next_obs=fragment[1:], priorities=priorities, **scalars)

    def sample_batch() -> None:
        batch = buffer.sample(REPLAY_BATCH, beta=IMPORTANCE_EXPONENT)
        buffer.update_priorities(batch["indexes"], priorities)

    while buffer.get_stored_size() < REPLAY_ROWS:
        insert_fragment()
    return {
        "bytes": [(psutil.Process().memory_info().rss - initial_rss) / REPLAY_ROWS],
        "insert": [
            measure_call_rate(insert_fragment, seconds) * REPLAY_BATCH for _ in range(repeats)
        ],
        "sample": [measure_call_rate(sample_batch, seconds) * REPLAY_BATCH for _ in range(repeats)],
    }
