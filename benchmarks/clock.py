"""Timing helpers. Standard library only, since the peers' environment imports this module."""

import time
from collections.abc import Callable

_WARMUP_SECONDS = 2.0


def measure_call_rate(
    function: Callable[[], object], seconds: float, warmup_calls: int = 3
) -> float:
    for _ in range(warmup_calls):
        function()
    start, call_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        function()
        call_count += 1
    return call_count / elapsed


class ThroughputMeter:
    """Measures a training loop's env steps per second, from shortly after its first update."""

    def __init__(self, seconds: float, samples_per_insert: float) -> None:
        self._seconds = seconds
        self._samples_per_insert = samples_per_insert
        self._readings: list[tuple[float, int, int]] = []

    def record_progress(self, steps: int, samples: int) -> bool:
        """Record the cumulative counts, and return whether training should continue."""
        now = time.perf_counter()
        if samples:
            self._readings.append((now, steps, samples))
        return not samples or now - self._readings[0][0] < _WARMUP_SECONDS + self._seconds

    def compute_steps_per_second(self) -> float:
        first = next(
            reading
            for reading in self._readings
            if reading[0] >= self._readings[0][0] + _WARMUP_SECONDS
        )
        seconds, steps, samples = (b - a for a, b in zip(first, self._readings[-1], strict=True))
        if abs(samples / steps / self._samples_per_insert - 1) > 0.05:
            raise RuntimeError(
                f"expected {self._samples_per_insert} samples per step, got {samples / steps:.2f}"
            )
        return steps / seconds
