"""Uploads batches to the learner's device and downloads results."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


class DeviceTransfer:
    """The CPU implementation, in which every call is synchronous."""

    max_pending_updates = 0  # updates that may be unfinished when the next one starts

    def allocate_buffer(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8)

    def upload_buffer(self, data: Tensor) -> Tensor:
        return data

    def download_tensors(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Copy the current values of `tensors`. The returned function waits for the copies."""
        arrays = [tensor.numpy().copy() for tensor in tensors]
        return lambda: arrays


class CudaTransfer(DeviceTransfer):
    """`allocate_buffer` and `upload_buffer` run in prefetch threads, on a separate stream."""

    max_pending_updates = 2

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._update_stream = torch.cuda.default_stream(device)
        self._upload_stream = torch.cuda.Stream(device)

    def allocate_buffer(self, *shape: int) -> Tensor:
        with torch.cuda.stream(self._upload_stream):
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True)

    def upload_buffer(self, data: Tensor) -> Tensor:
        with torch.cuda.stream(self._upload_stream):
            data = data.to(self._device, non_blocking=True)
        data.record_stream(self._update_stream)  # prevents reuse of the memory before it is read
        _record_event(self._upload_stream).synchronize()
        return data

    def download_tensors(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [tensor.contiguous().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        copy_event = _record_event(self._update_stream)

        def wait_for_copies() -> list[np.ndarray]:
            copy_event.synchronize()
            return [copy.numpy() for copy in copies]

        return wait_for_copies


def _record_event(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # a waiting thread sleeps instead of spinning
    event.record(stream)
    return event
