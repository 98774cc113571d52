"""Pickling values that contain Ray handles (actor handles and object references)."""

import io
import pickle
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

RAY_HANDLE_TYPES = (ray.actor.ActorHandle, ray.ObjectRef)


class Payload(NamedTuple):
    """A process can forward this, and substitute its handles, without importing its classes."""

    data: bytes
    handles: list[Any]


def pack(value: Any, handle_types: tuple[type, ...] = RAY_HANDLE_TYPES) -> Payload:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.handle_types, pickler.handles = handle_types, []
    pickler.dump(value)
    return Payload(buffer.getvalue(), pickler.handles)


def unpack(payload: Payload) -> Any:
    unpickler = _Unpickler(io.BytesIO(payload.data))
    unpickler.handles = payload.handles
    return unpickler.load()


class _Pickler(cloudpickle.CloudPickler):
    handle_types: tuple[type, ...]
    handles: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, self.handle_types):
            return None
        self.handles.append(value)
        return len(self.handles) - 1


class _Unpickler(pickle.Unpickler):
    handles: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.handles[index]
