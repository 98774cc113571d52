"""Decides which code named by a stored run may be imported.

Importing executes code, and a run may come from anyone. A name is therefore trusted only if this
user has trained with it and it still resolves to the same file, or if the caller passes `trust`.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bathyal.errors import InputError

_is_trusting = ContextVar("is_trusting", default=False)
_trusted_digests: set[str] = set()
_search_directory: str | None = None


class NamedCode(NamedTuple):
    setting: str
    name: str  # module:attribute, or a dotted path

    def __str__(self) -> str:
        return f"{self.setting}={self.name}"


def set_search_directory(directory: Path) -> None:
    """Set a fallback directory for user modules.

    It is added to `sys.path` only when it contains trusted code, since libraries try to import
    optional modules.
    """
    global _search_directory
    _search_directory = str(directory)


@contextmanager
def trust_stored_code(is_trusting: bool) -> Iterator[None]:
    token = _is_trusting.set(is_trusting)
    try:
        yield
    finally:
        _is_trusting.reset(token)


def record_trust(code: Iterable[NamedCode]) -> None:
    """Trust `code`, which the user specified. Without a writable home, only for this process."""
    for digest in map(_grant_trust, code):
        with suppress(OSError, RuntimeError):
            _get_record_directory().mkdir(parents=True, exist_ok=True)
            (_get_record_directory() / digest).touch()


def require_trust(
    code: Iterable[NamedCode], location: object, related_code: Iterable[NamedCode] = ()
) -> None:
    """Raise InputError unless all of `code` is trusted.

    `related_code` is not required, but the error lists it, since `trust` would also cover it.
    """
    code = list(code)
    if not (_is_trusting.get() or all(map(_is_trusted, code))):
        names = ", ".join(
            str(named_code) for named_code in (*code, *related_code) if not _is_trusted(named_code)
        )
        raise InputError(
            f"{location} names code that you have not trained with here: {names}. Opening it would "
            "import and run that code; if you trust it, add --trust, or trust=True in Python"
        )
    for named_code in code:
        _grant_trust(named_code)


def _grant_trust(code: NamedCode) -> str:
    module = _get_top_module(code)
    if _search_directory and not _locate_on_path(module) and _locate_in_search_directory(module):
        sys.path.append(_search_directory)
    _trusted_digests.add(digest := _compute_digest(code))
    return digest


def _is_trusted(code: NamedCode) -> bool:
    digest = _compute_digest(code)
    with suppress(OSError, RuntimeError):
        return digest in _trusted_digests or (_get_record_directory() / digest).exists()
    return False


def _compute_digest(code: NamedCode) -> str:
    module = _get_top_module(code)
    paths = _locate_on_path(module) or _locate_in_search_directory(module)
    return hashlib.sha256(repr((*code, [*map(os.path.realpath, paths)])).encode()).hexdigest()


def _get_top_module(code: NamedCode) -> str:
    return code.name.partition(":")[0].partition(".")[0]


def _locate_on_path(module: str) -> list[str]:
    """Return the paths of a top-level module, without importing it."""
    if module == "__main__":
        return [getattr(sys.modules[module], "__file__", None) or ""]
    with suppress(ValueError):
        return _list_paths(find_spec(module))
    return []


def _locate_in_search_directory(module: str) -> list[str]:
    if not (_search_directory and module):
        return []
    return _list_paths(PathFinder.find_spec(module, [_search_directory]))


def _list_paths(spec: ModuleSpec | None) -> list[str]:
    if spec is None:
        return []
    return list(spec.submodule_search_locations or [str(spec.origin)])


def _get_record_directory() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or "~/.local/state", "bathyal/trusted"
    ).expanduser()
