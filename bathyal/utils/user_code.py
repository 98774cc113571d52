"""A user's torso, prior function or agent: an import path, or an object passed in Python.

Settings and checkpoints store only its name, so opening a run never unpickles anything.
"""

import pkgutil
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from bathyal.errors import InputError
from bathyal.utils.trust import NamedCode

# Maps each setting that may name code to the matching argument of `train` and `load`.
CODE_ARGUMENTS = {"name": "agent", "torso": "torso", "prior_function": "prior"}

RegisteredCode = dict[tuple[str, str], Any]  # by (setting, name)

_registered_code: RegisteredCode = {}
_replaced_settings: ContextVar[tuple[str, ...]] = ContextVar("replaced", default=())


def register_user_code(setting: str, code: Any, stored_name: str | None = None) -> str:
    """Register `code` in this process and return its name. `stored_name` is from a stored run."""
    definition = code if hasattr(code, "__qualname__") else type(code)
    name = f"{definition.__module__}:{definition.__qualname__}"
    if stored_name and "#" in stored_name:
        name = stored_name
    elif setting != "name" and not _is_importable(name, code):
        name += f"#{secrets.token_hex(4)}"  # otherwise the names of two lambdas would collide
    _registered_code[setting, name] = code
    return name


def _is_importable(name: str, code: Any) -> bool:
    with suppress(AttributeError, ImportError, ValueError):
        return not name.startswith("__main__:") and pkgutil.resolve_name(name) is code
    return False


def bind_user_code(function: Callable[..., Any], settings: Any) -> Callable[..., Any]:
    """Wrap `function` so that, in another process, it first registers the code in `settings`."""
    required_code = {
        key: code
        for key, code in _registered_code.items()
        if getattr(settings, key[0], 0) == key[1]
    }
    return partial(_call_with_code, required_code, function)


def add_registered_code(registered_code: Mapping[tuple[str, str], Any]) -> None:
    _registered_code.update(registered_code)


def _call_with_code(
    registered_code: RegisteredCode, function: Callable[..., Any], *arguments: Any
) -> Any:
    add_registered_code(registered_code)
    return function(*arguments)


def resolve_user_code(setting: str, name: str) -> Any:
    if (setting, name) in _registered_code:
        return _registered_code[setting, name]
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        if "#" in name or name.startswith("__main__:") or "<" in name:
            raise InputError(
                f"agent.{setting}={name} was an object in the program that trained this run; "
                f"pass it again as {CODE_ARGUMENTS[setting]}= to bathyal.load or bathyal.train"
            ) from None
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"cannot import agent.{setting}={name}: {cause}") from error


def list_agent_imports(agent: Mapping[str, Any]) -> list[NamedCode]:
    """List the code that constructing an agent with these settings would import."""
    candidates = ((key, agent.get(key)) for key in CODE_ARGUMENTS)
    return [
        NamedCode(f"agent.{key}", name)
        for key, name in candidates
        if isinstance(name, str) and is_import_path(name) and not set(name) & set("#<")
    ]


@contextmanager
def replace_stored_code(settings: Iterable[str]) -> Iterator[None]:
    """In this context, skip trust checks for `settings`, for which the caller passes objects."""
    token = _replaced_settings.set(tuple(settings))
    try:
        yield
    finally:
        _replaced_settings.reset(token)


def list_missing_imports(agent: Mapping[str, Any]) -> list[NamedCode]:
    """Like `list_agent_imports`, without the code that is registered or replaced."""
    imports = list_agent_imports(
        {k: v for k, v in agent.items() if k not in _replaced_settings.get()}
    )
    return [
        code for code in imports if (code.setting.split(".")[1], code.name) not in _registered_code
    ]


def list_env_imports(env: Mapping[str, Any], skip_imported: bool = False) -> list[NamedCode]:
    env_id = str(env.get("id", ""))
    module = env_id.rpartition(":")[0]
    is_needed = module and not (skip_imported and module in sys.modules)
    return [NamedCode("env.id", env_id)] if is_needed else []


def is_import_path(name: str) -> bool:
    return bool(set(name) & {":", "."})
