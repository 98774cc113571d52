"""The run's single rate limiter, which enforces replay.samples_per_insert."""

import math

from bathyal.config import ReplayConfig


class RateLimiter:
    """Grants reservations: env steps to actors and batches to the learner.

    Deadlock is impossible. With no reservation outstanding, either a whole batch is due and the
    learner may proceed, or less than a batch is due and an actor may proceed.
    """

    def __init__(self, config: ReplayConfig, batch_size: int, stored_rows: int = 0) -> None:
        self._samples_per_insert = config.samples_per_insert
        self._slack = config.slack
        self._batch_size = batch_size
        self._warmup_rows = config.warmup
        self._insert_count = self._batch_count = 0  # since warm-up ended, or the run resumed
        self._reserved_steps = self._reserved_batches = 0
        self.set_stored_rows(stored_rows)

    def set_stored_rows(self, stored_rows: int) -> None:
        """If `stored_rows` is below replay.warmup, restart the warm-up with no batches due."""
        self._warmup_rows_left = max(0, self._warmup_rows - stored_rows)
        if self._warmup_rows_left:
            self._insert_count = self._batch_count = 0

    @property
    def is_warm(self) -> bool:
        return not self._warmup_rows_left

    @property
    def is_batch_due(self) -> bool:
        return math.isfinite(self._samples_per_insert) and self._batches_due > 0

    def reserve_steps(self, steps: int) -> bool:
        if math.isfinite(self._samples_per_insert):
            allowed_inserts = (self._batch_count + 1) * self._batch_size / self._samples_per_insert
            lead = (
                self._insert_count + self._reserved_steps - self._warmup_rows_left - allowed_inserts
            )
            if lead >= self._slack and (self._reserved_steps or self.is_batch_due):
                return False
        self._reserved_steps += steps
        return True

    def commit_steps(self, reserved_steps: int, rows: int) -> int:
        """Release steps that yielded `rows` rows. Return the number of rows after warm-up."""
        self._reserved_steps -= reserved_steps
        warm_rows = max(0, rows - self._warmup_rows_left)
        self._warmup_rows_left -= rows - warm_rows
        self._insert_count += warm_rows
        return warm_rows

    def reserve_batches(self, batch_count: int) -> int:
        if not self.is_warm:
            return 0
        if math.isfinite(self._samples_per_insert):
            batch_count = max(0, min(batch_count, self._batches_due - self._reserved_batches))
        self._reserved_batches += batch_count
        return batch_count

    def commit_batches(self, reserved_batches: int, used_batches: int) -> None:
        self._reserved_batches -= reserved_batches
        self._batch_count += used_batches

    @property
    def _batches_due(self) -> int:
        return (
            int(self._insert_count * self._samples_per_insert / self._batch_size)
            - self._batch_count
        )
