"""The Ray driver: it makes every call to Ray on behalf of a `DriverClient`.

Ray's core worker terminates its process, without raising, when the raylet or the GCS fails. So the
driver is a child of the training process. It forwards payloads unopened and never imports torch.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray

from bathyal.distributed.cluster import join_cluster, start_private_ray
from bathyal.distributed.host import ProcessLost, get_result
from bathyal.distributed.serialization import Payload, pack, unpack
from bathyal.errors import InputError, RayLostError, TrainingError

STARTUP_REQUEST_ID = 0


class Startup(NamedTuple):
    """The first message to a driver process."""

    address: str | None  # None starts a private Ray
    timeout_seconds: float
    temp_directory: str


class Request(NamedTuple):
    id: int
    call: Payload  # (function, *arguments), with handle ids
    callee: str | None  # if set, the function returns a reference, and its value is the reply
    released_ids: list[int]


class Reply(NamedTuple):
    id: int
    payload: Payload
    is_error: bool = False  # then the payload is an exception


class ServerStarted(NamedTuple):
    """A Ray server process, which the client must monitor."""

    name: str
    pid: int


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._handles: dict[int, Any] = {}
        self._handle_ids = count()
        self._completed: SimpleQueue[tuple[int, Callable[[], Payload]] | None] = SimpleQueue()

    def serve(self) -> None:
        # Ray's callback thread must not block in a send while the client is suspended.
        sender = threading.Thread(target=self._send_replies, name="ray-replies", daemon=True)
        sender.start()
        with suppress(EOFError, OSError):
            while True:
                self._execute_request(self._connection.recv())
        self._completed.put(None)
        sender.join()
        self._handles.clear()

    def _execute_request(self, request: Request) -> None:
        request_id, call, callee, released_ids = request

        def enqueue_reply(future: Future[Any]) -> None:
            self._completed.put((request_id, partial(get_result, future, callee or "Ray")))

        future: Future[Any] = Future()
        try:
            function, *arguments = unpack(
                call._replace(handles=[self._handles[handle_id] for handle_id in call.handles])
            )
            value = function(*arguments)
            if callee:
                future = value.future()
            else:
                future.set_result(pack(value))
        except Exception as error:
            future.set_exception(_wrap_error(error))
        future.add_done_callback(enqueue_reply)
        for handle_id in released_ids:
            del self._handles[handle_id]

    def _send_replies(self) -> None:
        with suppress(OSError):
            while completed := self._completed.get():
                self._connection.send(self._build_reply(*completed))

    def _build_reply(self, request_id: int, get_payload: Callable[[], Payload]) -> Reply:
        try:
            payload = get_payload()
        except (ProcessLost, InputError, TrainingError) as error:
            return Reply(request_id, pack(error), is_error=True)
        except BaseException as error:  # the client would otherwise block on this reply
            return Reply(request_id, pack(_wrap_error(error)), is_error=True)
        handles = {next(self._handle_ids): handle for handle in payload.handles}
        self._handles.update(handles)
        return Reply(request_id, payload._replace(handles=list(handles)))


def _wrap_error(error: BaseException) -> TrainingError:
    return TrainingError(f"a call to Ray failed: {error!r}")


def call_host(host: Any, payload: Payload) -> Any:
    """Ray replaces a reference by its value only where it is a top-level argument."""
    return host.relay_call.remote(payload.data, *payload.handles)


def kill_host(host: Any) -> None:
    ray.kill(host)


def serve_requests(connection: Connection) -> None:
    """Execute requests until the client disconnects. Ray must be initialized."""
    with connection:
        connection.send(Reply(STARTUP_REQUEST_ID, pack(None)))
        _Server(connection).serve()


def main() -> None:
    """The client's cleanup process ends Ray's processes, so nothing here shuts Ray down."""
    # A scheduler may signal every process of a job, and the client still needs Ray to save.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    connection = Connection(int(sys.argv[1]))

    def report_server(name: str, pid: int) -> None:
        connection.send(ServerStarted(name, pid))

    with suppress(EOFError, OSError):
        address, timeout_seconds, temp_directory = connection.recv()
        try:
            if address:
                join_cluster(address, timeout_seconds, report_server)
            else:
                start_private_ray(temp_directory, report_server)
        except Exception as error:
            cause = f"it did not start: {' '.join(str(error).split())}"
            failure = error if isinstance(error, InputError) else RayLostError(cause)
            connection.send(Reply(STARTUP_REQUEST_ID, pack(failure), is_error=True))
            connection.recv()  # the client inspects Ray's servers before this process may exit
        else:
            serve_requests(connection)
    os._exit(0)
