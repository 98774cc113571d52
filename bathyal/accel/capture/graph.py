"""Capture on a GPU: a CUDA graph."""

from collections.abc import Callable

import torch

_EAGER_CALLS = 3  # before capture, so that cuDNN has chosen its kernels and workspaces


class Graph[Result]:
    def __init__(self, function: Callable[[], Result], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._call_count = 0

    def __call__(self) -> Result:
        self._call_count += 1
        if self._call_count <= _EAGER_CALLS + 1:
            self._result = self._run_on_side_stream(is_capturing=self._call_count > _EAGER_CALLS)
        if self._call_count > _EAGER_CALLS:
            self._graph.replay()
        return self._result

    def _run_on_side_stream(self, is_capturing: bool) -> Result:
        """Use a side stream, because the default stream cannot be captured."""
        current_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream), torch.backends.cudnn.flags(True, benchmark=True):
            if is_capturing:  # "thread_local" lets other threads upload batches
                with torch.cuda.graph(self._graph, None, self._stream, "thread_local"):
                    result = self._function()
            else:
                result = self._function()
        current_stream.wait_stream(self._stream)
        return result
