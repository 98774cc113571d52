"""Converts SIGINT, SIGTERM and SIGHUP into a request to save and stop."""

import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from bathyal.errors import Stopped

_DEBOUNCE_SECONDS = 0.5  # wrappers such as `timeout` forward a signal already received
_CLEANUP_TIMEOUT_SECONDS = 3.0


class StopSignals:
    """A signal raises `Stopped`, except the first after `defer_signals`, which is recorded."""

    def __init__(self, owns_process: bool) -> None:
        self.received: int | None = None
        self._owns_process = owns_process
        self._is_deferring = False
        self._received_at = -math.inf
        self._previous_handlers: dict[int, Any] = {}

    def defer_signals(self) -> None:
        """Call once the run has state to save."""
        self._is_deferring = True

    def is_pending(self) -> bool:
        return self.received is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            signal_numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                signal_numbers.append(signal.SIGHUP)
            for signal_number in signal_numbers:
                self._previous_handlers[signal_number] = signal.signal(
                    signal_number, self._handle_signal
                )
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        is_repeat = self._received_at > -math.inf
        # Both the shell and the kernel send SIGHUP, and neither means "do not save".
        if (is_repeat and signal_number == signal.SIGHUP) or (
            time.monotonic() - self._received_at < _DEBOUNCE_SECONDS
        ):
            return
        self._received_at = time.monotonic()
        if self.received or not self._is_deferring:
            if self._owns_process:  # cleanup can also block, on an unresponsive store
                exit_timer = threading.Timer(
                    _CLEANUP_TIMEOUT_SECONDS, os._exit, [128 + signal_number]
                )
                exit_timer.daemon = True
                exit_timer.start()
            raise Stopped(signal_number, "Stopped immediately, without saving again")
        self.received = signal_number
