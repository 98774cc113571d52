"""The only Ray actor class. It hosts an actor, shard or learner worker.

It has few imports, so a process replies as soon as it is placed and a shard never loads torch.
"""

import math
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray

from bathyal.distributed.serialization import Payload, pack, unpack
from bathyal.errors import InputError, TrainingError
from bathyal.utils.machine import (
    extend_import_path,
    get_import_path,
    return_freed_memory,
    reuse_freed_memory,
)
from bathyal.utils.timing import start_timer

NODE_LOST = "its node was lost"
_TRIM_SECONDS = 20.0
_MAX_WAIT_SECONDS = 1.0  # longer waits are split, so that time suspended is not counted


class ResourceRequest(NamedTuple):
    cpus: float
    gpus: float = 0
    memory: int = 0
    labels: Mapping[str, str] = {}
    environment: Mapping[str, str] = {}
    max_concurrency: int = 1  # concurrent calls


class ProcessLocation(NamedTuple):
    node_id: str
    address: str
    pid: int


class Host:
    def __init__(self, import_path: Sequence[str], environment: Mapping[str, str]) -> None:
        extend_import_path(import_path)
        os.environ.update(environment)
        reuse_freed_memory()
        self._trimmed_at = time.monotonic()

    def relay_call(self, data: bytes, *handles: Any) -> Payload:
        """Call another method for the training process, whose payloads the driver forwards."""
        method, *arguments = unpack(Payload(data, list(handles)))
        return pack(getattr(self, method)(*arguments))

    def get_location(self) -> ProcessLocation:
        """The reply arrives once Ray has scheduled this process."""
        node_id = ray.get_runtime_context().get_node_id()
        return ProcessLocation(node_id, ray.util.get_node_ip_address(), os.getpid())

    def start_worker(self, worker_factory: Callable[..., Any], *arguments: Any) -> None:
        self._worker = worker_factory(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        if time.monotonic() - self._trimmed_at > _TRIM_SECONDS:
            self._trimmed_at = time.monotonic()
            return_freed_memory()
        return getattr(self._worker, method)(*arguments)


def spawn_host(name: str, resource_request: ResourceRequest) -> Any:
    return _RemoteHost.options(
        name=f"{name} #{secrets.token_hex(4)}",  # for Ray's dashboard, where it must be unique
        num_cpus=resource_request.cpus,
        num_gpus=resource_request.gpus,
        memory=resource_request.memory or None,
        label_selector=dict(resource_request.labels) or None,
        max_concurrency=resource_request.max_concurrency,
        enable_task_events=False,  # the head would retain records of 100,000 calls
    ).remote(get_import_path(), dict(resource_request.environment))


class ProcessLost(Exception):
    """The callee died or timed out. The message gives the cause."""


class ObjectLost(ProcessLost):
    """A call's argument or result was lost with its owner, which need not be the callee."""


def get_result(call: Any, process_name: str, timeout: float = math.inf) -> Any:
    """Return the result of `call`, an object reference or a future."""
    try:
        return _wait_for_result(call, timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | TrainingError):
            raise error.cause from None
        if isinstance(error.cause, ray.exceptions.ObjectLostError):
            raise ObjectLost from error
        _, _, traceback = str(error).partition("\n")  # the first line is Ray's own
        raise TrainingError(f"{process_name} failed:\n{traceback}") from None
    except ray.exceptions.ObjectLostError as error:
        raise ObjectLost from error
    except ray.exceptions.OutOfMemoryError as error:
        raise ProcessLost("Ray ended it, since its node was out of memory") from error
    except ray.exceptions.ActorUnavailableError as error:
        raise ProcessLost("it could not be reached") from error
    except ray.exceptions.RayError as error:
        if getattr(error, "actor_init_failed", False):  # as when a node lacks Bathyal
            raise TrainingError(f"{process_name} could not start: {error}") from None
        raise ProcessLost(
            NODE_LOST if "node has died" in str(error) else "its process died"
        ) from error


def _wait_for_result(call: Any, timeout: float) -> Any:
    is_overdue = start_timer(timeout)
    get_value = call.result if isinstance(call, Future) else partial(ray.get, call)
    while True:
        try:
            return get_value(timeout=min(timeout, _MAX_WAIT_SECONDS))
        except TimeoutError as error:
            if isinstance(error, ray.exceptions.RayTaskError):  # raised by the callee
                raise
            if is_overdue():
                raise ProcessLost(describe_timeout(timeout)) from None


def describe_timeout(timeout: float) -> str:
    return f"it gave no answer in {timeout:g} s"


_RemoteHost: Any = ray.remote(Host)
