"""Sampling across shards as if they were one buffer."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from bathyal.replay.chunk import validate_layout
from bathyal.replay.rewards import RewardStats
from bathyal.replay.rows import Rows, join_rows
from bathyal.replay.shard import Reply, Request, Shard

# Sends a request to a shard immediately, and returns a function that waits for the reply.
Exchange = Callable[[Request], Callable[[], Reply]]

_NO_UPDATE = (np.empty(0, np.int64), np.empty(0, np.float32))


class RowsMissingError(Exception):
    """A shard was lost, so the sample is incomplete. The next request excludes that shard."""


class ReplaySample(NamedTuple):
    rows: Rows
    keys: np.ndarray  # [B] key within the shard * shard count + shard index
    probability: np.ndarray  # [B] over all shards
    age: float  # mean number of rows inserted after the sampled ones, if shards fill evenly
    row_count: int  # in all shards
    rewards: RewardStats


def make_local_exchange(shard: Shard) -> Exchange:
    def exchange(request: Request) -> Callable[[], Reply]:
        reply = shard.exchange(request)
        return lambda: reply

    return exchange


def compute_importance_weights(
    probability: np.ndarray, row_count: int, exponent: float
) -> np.ndarray:
    """With an exponent of 1, a weighted batch mean is an unbiased estimate of the replay mean.

    Schaul et al. (2016) divide by the batch maximum, which underweights low-priority rows.
    """
    return ((row_count * probability) ** -exponent).astype(np.float32)


class Sampler:
    """`uniform_fraction` of the rows ignore priority, which bounds the importance weights."""

    def __init__(
        self, shards: Sequence[Exchange], rng: np.random.Generator, uniform_fraction: float = 0.0
    ) -> None:
        self._shards = shards
        self._rng = rng
        self._uniform_fraction = uniform_fraction
        self._totals = np.zeros((2, len(shards)))  # mass and row count, from the last replies
        self._pending_updates = [_NO_UPDATE]

    def queue_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Queue new priorities, to be sent with the next request."""
        self._pending_updates.append((keys, priorities))

    def flush_priorities(self) -> None:
        """Deliver queued priorities now."""
        self._receive_replies(self._send_requests(np.zeros(len(self._shards), int)))

    def request_sample(self, count: int) -> Callable[[], ReplaySample]:
        """Request `count` rows. The returned function waits for them, and may run in any thread."""
        if not self._totals.any():
            self.flush_priorities()
        if not (totals := self._totals).any():  # another thread may replace `_totals`
            raise RowsMissingError
        by_mass, by_count = totals / totals.sum(axis=1, keepdims=True)
        shard_fractions = (1 - self._uniform_fraction) * by_mass + self._uniform_fraction * by_count
        pending_replies = self._send_requests(self._rng.multinomial(count, shard_fractions))

        def wait_for_sample() -> ReplaySample:
            replies = list(enumerate(self._receive_replies(pending_replies)))
            if sum(len(reply.keys) for _, reply in replies) < count:
                raise RowsMissingError
            parts = [reply.rows for _, reply in replies if reply.rows is not None]
            for part in parts[1:]:
                validate_layout(part.fields.dtype, parts[0].fields.dtype)
            return ReplaySample(
                join_rows(parts),
                np.concatenate([reply.keys * len(shard_fractions) + i for i, reply in replies]),
                # Use the fractions that were sampled with, even if stale, so the weights are exact.
                np.concatenate([reply.probability * shard_fractions[i] for i, reply in replies]),
                sum(reply.total_age for _, reply in replies) * len(shard_fractions) / count,
                sum(reply.row_count for _, reply in replies),
                reduce(RewardStats.merge, (reply.rewards for _, reply in replies)),
            )

        return wait_for_sample

    def _send_requests(self, counts: np.ndarray) -> list[Callable[[], Reply]]:
        global_keys, priorities = map(np.concatenate, zip(*self._pending_updates, strict=True))
        self._pending_updates = [_NO_UPDATE]
        keys, owners = np.divmod(global_keys, len(self._shards))
        fraction = self._uniform_fraction
        return [
            exchange(Request(keys[owners == i], priorities[owners == i], int(counts[i]), fraction))
            for i, exchange in enumerate(self._shards)
        ]

    def _receive_replies(self, pending_replies: list[Callable[[], Reply]]) -> list[Reply]:
        replies = [wait_for_reply() for wait_for_reply in pending_replies]
        self._totals = np.array([(reply.total_mass, reply.row_count) for reply in replies]).T
        return replies
