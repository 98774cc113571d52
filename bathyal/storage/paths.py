"""Resolves relative paths consistently, even if an env calls `os.chdir`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_base_directory = ContextVar[Path | None]("base_directory", default=None)


@contextmanager
def pin_working_directory() -> Iterator[None]:
    """Make `make_absolute` use the current working directory, and restore it on exit."""
    try:
        directory = Path.cwd()
    except FileNotFoundError:  # the working directory was deleted; absolute paths still work
        directory = None
    token = _base_directory.set(_base_directory.get() or directory)
    try:
        yield
    finally:
        _base_directory.reset(token)
        with suppress(OSError):
            os.chdir(directory or ".")


def make_absolute(path: Path) -> Path:
    return ((_base_directory.get() or Path()) / path).absolute()
