"""Prepares user classes and functions for pickling to other processes."""

import io
from types import FunctionType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType):
            _stringify_undefined_annotations(obj)
        return super().reducer_override(obj)


def prepare_for_pickling(value: object) -> Exception | None:
    """Return the exception that cloudpickle raises for `value`, or None if it can be pickled."""
    try:
        _Pickler(io.BytesIO()).dump(value)
    except Exception as error:
        return error
    return None


def _stringify_undefined_annotations(function: FunctionType) -> None:
    """cloudpickle evaluates deferred annotations, which may name a TYPE_CHECKING import."""
    try:
        function.__annotations__  # noqa: B018
    except NameError:
        from annotationlib import Format, get_annotations

        function.__annotations__ = get_annotations(function, format=Format.STRING)
