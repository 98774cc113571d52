"""Times out env calls in the training process. On Ray, a hung actor is replaced instead."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from bathyal.config import ClusterConfig
from bathyal.errors import EnvError

_TICK_SECONDS = 0.25
_SIGNAL = signal.SIGURG  # otherwise unused, and harmless if it arrives late

_pending_call: list[str] | None = None  # [timeout setting], a new list for each call


def call_with_timeout[Result](
    timeout_setting: str, call: Callable[..., Result], *arguments: Any
) -> Result:
    global _pending_call
    _pending_call = [timeout_setting]
    try:
        return call(*arguments)
    finally:
        _pending_call = None


@contextmanager
def enforce_env_timeouts(limits: ClusterConfig) -> Iterator[None]:
    """Make `call_with_timeout` raise EnvError on a timeout, unless a debugger is attached."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_stopped, main_thread_id = threading.Event(), threading.get_ident()
    overdue_call: list[str] | None = None

    def monitor_calls() -> None:
        nonlocal overdue_call
        call, ticks = None, 0  # ticks, unlike a clock, stop during a suspension
        while not is_stopped.wait(_TICK_SECONDS):
            call, ticks = _pending_call, ticks + 1 if call is _pending_call else 0
            if call and ticks * _TICK_SECONDS >= getattr(limits, call[0]):
                overdue_call, ticks = call, 0
                signal.pthread_kill(main_thread_id, _SIGNAL)

    def raise_timeout(_: int, frame: FrameType | None) -> None:
        if overdue_call and overdue_call is _pending_call and not sys.gettrace():
            location, (timeout_setting,) = traceback.extract_stack(frame, 1)[0], overdue_call
            raise EnvError(
                f"the env call timed out after cluster.{timeout_setting}="
                f"{getattr(limits, timeout_setting):g}, at {location.filename}, "
                f"line {location.lineno}"
            )

    previous = signal.signal(_SIGNAL, raise_timeout)
    thread = threading.Thread(target=monitor_calls, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()
        signal.signal(_SIGNAL, previous)
