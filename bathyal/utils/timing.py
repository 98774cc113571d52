"""A clock that excludes process suspension, and the timers built on it."""

import os
import resource
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache

Seconds = dict[str, float]  # by stage

_HEARTBEAT_SECONDS, _MAX_GAP_SECONDS = 0.1, 0.25


class _ActiveClock:
    """Monotonic time, minus the gaps in a heartbeat during which the process did not run.

    A native call that holds the GIL also delays the heartbeat. Its thread then wakes once per
    switch interval to request the GIL, which a suspended thread cannot do.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may read the clock too
        # Heartbeat time, activity estimate and total suspension; one tuple, so reads need no lock.
        self._state = time.monotonic(), _estimate_activity_seconds(), 0.0
        threading.Thread(target=self._run_heartbeat, name="clock", daemon=True).start()

    def read_seconds(self) -> float:
        heartbeat_at, _, suspended_seconds = self._state
        now = time.monotonic()
        if now - heartbeat_at > _MAX_GAP_SECONDS:
            return self._record_heartbeat()
        return now - suspended_seconds

    def _record_heartbeat(self) -> float:
        with self._lock:
            heartbeat_at, previous_activity, suspended_seconds = self._state
            now, activity = time.monotonic(), _estimate_activity_seconds()
            active_seconds = _MAX_GAP_SECONDS + activity - previous_activity
            suspended_seconds += max(0.0, now - heartbeat_at - active_seconds)
            self._state = now, activity, suspended_seconds
            return now - suspended_seconds

    def _run_heartbeat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            self._record_heartbeat()


def _estimate_activity_seconds() -> float:
    """CPU time plus time spent waiting for the GIL, doubled because wake-ups can be late."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return 2 * (usage.ru_utime + usage.ru_stime + usage.ru_nvcsw * sys.getswitchinterval())


_get_clock = cache(_ActiveClock)
os.register_at_fork(after_in_child=_get_clock.cache_clear)  # threads do not survive a fork


def read_active_seconds() -> float:
    """A monotonic clock that does not advance while this process is suspended.

    Only differences within one process are meaningful. Each suspension adds a fraction of a second.
    """
    return _get_clock().read_seconds()


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: Seconds = defaultdict(float)
        self._last_lap_at = read_active_seconds()

    def record_lap(self, stage: str) -> None:
        """Add the time since the last lap to `stage`."""
        previous_lap_at, self._last_lap_at = self._last_lap_at, read_active_seconds()
        self.seconds[stage] += self._last_lap_at - previous_lap_at


def start_timer(seconds: float) -> Callable[[], bool]:
    """Return a predicate that is true once `seconds` of active time have passed."""
    deadline = read_active_seconds() + seconds
    return lambda: read_active_seconds() > deadline
