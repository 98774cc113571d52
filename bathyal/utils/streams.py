"""Standard streams whose write errors cannot end a run or change its exit status."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_discard_lock = threading.RLock()


class _LossyStream:
    """Discards output that cannot be written: to a closed pipe, a full disk or a lost terminal."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._stream, name)
        return _LossyStream(attribute) if name == "buffer" else attribute

    def write(self, data: Any) -> int:
        self._call_or_discard(self._stream.write, data)
        return len(data)

    def writelines(self, lines: Iterable[Any]) -> None:
        self._call_or_discard(self._stream.writelines, lines)

    def flush(self) -> None:
        self._call_or_discard(self._stream.flush)

    def _call_or_discard(self, method: Callable[..., object], *arguments: object) -> None:
        try:
            method(*arguments)
        except (OSError, ValueError):
            with _discard_lock, suppress(OSError, ValueError):
                _discard_buffer(self._stream)


def _discard_buffer(stream: Any) -> None:
    """Flush into the null device, or Python's flush at exit would fail and exit with 120."""
    descriptor = stream.fileno()
    with os.fdopen(os.dup(descriptor), "wb") as original, Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), descriptor)
        try:
            stream.flush()
        finally:
            os.dup2(original.fileno(), descriptor)


def make_lossy(stream: Any) -> Any:
    return stream if stream is None or isinstance(stream, _LossyStream) else _LossyStream(stream)


@contextmanager
def ignore_output_errors() -> Iterator[None]:
    """Ignore write errors on sys.stdout and sys.stderr, including those of an env's `print`."""
    originals = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrappers = {name: make_lossy(stream) for name, stream in originals.items() if stream}
    vars(sys).update(wrappers)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            wrapper.flush()
            if getattr(sys, name) is wrapper:
                setattr(sys, name, originals[name])
