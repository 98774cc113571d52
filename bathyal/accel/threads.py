"""One thread pool for torch and for numba's parallel loops."""

from collections.abc import Iterator
from contextlib import contextmanager

import numba
import torch


def share_torch_threads() -> None:
    """Set numba's thread count to torch's, so that idle OpenMP threads do not contend."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != thread_count:  # numba resets OpenMP's count when it first starts
        torch.set_num_threads(thread_count)


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
