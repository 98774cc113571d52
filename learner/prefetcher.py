"""Samples rows from shards and delivers packed batches on the learner's device."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from bathyal.config import Config
from bathyal.envs.task import Task
from bathyal.learner.device_transfer import DeviceTransfer
from bathyal.learner.packing import Packing
from bathyal.replay.rewards import RewardStats
from bathyal.replay.sampler import ReplaySample, Sampler, compute_importance_weights


class PackedBatch(NamedTuple):
    keys: np.ndarray  # [B]
    data: torch.Tensor  # [packing.nbytes]
    packing: Packing
    age: float  # mean number of rows inserted after the sampled ones
    rewards: RewardStats  # covers at least this batch's rows


class _BatchGroup(NamedTuple):
    batches: list[PackedBatch]
    buffer: torch.Tensor  # the host buffer that the batches were packed into


class Prefetcher:
    """Prefetches batch groups. Threads only wait, decode and upload, so order is deterministic.

    A sample calls each shard once and yields one group per shard, so the number of calls per batch
    does not grow with replay.shards.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        sampler: Sampler,
        transfer: DeviceTransfer,
        prefetch_depth: int,
    ) -> None:
        self._config = config
        self._task = task
        self._sampler = sampler
        self._transfer = transfer
        self._prefetch_depth = prefetch_depth
        # Small observations decode in less time than threads lose to the GIL.
        self._uses_threads = task.kind == "pixels"
        self._executor = ThreadPoolExecutor(1 + prefetch_depth, "decode")
        self._packing: Packing | None = None
        self._pending_groups: deque[Callable[[], _BatchGroup]] = deque()
        self._ready_batches: deque[PackedBatch] = deque()
        # Reuse buffers: malloc retains each thread's peak allocation.
        self._free_buffers: deque[torch.Tensor] = deque()
        self._current_buffer: torch.Tensor | None = None

    def take_batch(self, remaining_batches: int) -> PackedBatch:
        """Return one batch, valid until the next call. `remaining_batches` includes this one."""
        if not self._ready_batches:
            if self._current_buffer is not None:
                self._free_buffers.append(self._current_buffer)
                self._current_buffer = None  # _take_group may raise
            batches, self._current_buffer = self._take_group(remaining_batches)
            self._ready_batches.extend(batches)
        return self._ready_batches.popleft()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _take_group(self, remaining_batches: int) -> _BatchGroup:
        batch_size, batches_per_draw = (
            self._config.learner.batch_size,
            self._config.learner.batches_per_draw,
        )
        if not self._prefetch_depth:
            return self._prepare_group(
                self._sampler.request_sample(batch_size * min(batches_per_draw, remaining_batches)),
                slice(None),
            )
        shard_count = self._config.replay.shards
        while len(self._pending_groups) <= self._prefetch_depth:
            wait_for_sample = self._defer_call(
                self._sampler.request_sample(batch_size * batches_per_draw * shard_count)
            )
            group_tasks = (
                partial(self._prepare_group, wait_for_sample, slice(i, None, shard_count))
                for i in range(shard_count)
            )
            self._pending_groups.extend(map(self._defer_call, group_tasks))
        return self._pending_groups.popleft()()

    def _defer_call[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        return self._executor.submit(function).result if self._uses_threads else cache(function)

    def _prepare_group(
        self, wait_for_sample: Callable[[], ReplaySample], row_slice: slice
    ) -> _BatchGroup:
        sample, batch_size = wait_for_sample(), self._config.learner.batch_size
        rows, keys = (
            sample.rows.select_rows(row_slice),
            sample.keys[row_slice].reshape(batch_size, -1).T,
        )
        packing = self._packing = self._packing or Packing(
            self._task, batch_size, rows.fields.dtype
        )
        exponent = self._config.replay.importance_exponent
        weight = compute_importance_weights(
            sample.probability[row_slice], sample.row_count, exponent
        )
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = self._transfer.allocate_buffer(
                self._config.learner.batches_per_draw, packing.nbytes
            )
        data = buffer[: len(keys)]
        packing.pack(rows, weight, data.numpy())
        batches = zip(keys, self._transfer.upload_buffer(data).unbind(), strict=True)
        return _BatchGroup(
            [PackedBatch(*batch, packing, sample.age, sample.rewards) for batch in batches], buffer
        )
