"""Errors and notices that are shown to users as one line, without a traceback."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An invalid setting, file or environment. Exit status 2."""


class DamagedFileError(InputError):
    """A stored file is missing or corrupt."""


class TrainingError(RuntimeError):
    """A run failed after it started. Exit status 1."""


class EnvError(TrainingError):
    """The environment raised an exception or returned invalid data."""


class RayLostError(Exception):
    """The run's private Ray instance has died, along with every process except the driver."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run. Exit status 128 + the signal."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def log_notice(message: str) -> None:
    """Log a warning that is shown even in a quiet run. By default it goes to stderr."""
    logging.getLogger("bathyal").warning(message)


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a hint for an error message: the choice closest to `value`, or all choices."""
    choices = sorted(choices)
    matches = get_close_matches(value, choices, n=1)
    return f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(choices)}"
