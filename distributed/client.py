"""The training process's connection to the Ray driver, and the monitoring of Ray's servers."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil
import ray

from bathyal.config import ClusterConfig
from bathyal.distributed import driver
from bathyal.distributed.cleanup import is_running, start_cleanup_process
from bathyal.distributed.driver import STARTUP_REQUEST_ID, Reply, Request, ServerStarted, Startup
from bathyal.distributed.host import ProcessLost, ResourceRequest, get_result, spawn_host
from bathyal.distributed.serialization import Payload, pack, unpack
from bathyal.errors import RayLostError
from bathyal.utils.machine import get_import_path
from bathyal.utils.timing import start_timer

_MONITOR_SECONDS = 0.2
_EXIT_SECONDS = 1.0  # between a process closing its sockets and its exit becoming visible


class Handle:
    """Proxy for an actor handle or object reference that the driver holds."""

    def __init__(self, handle_id: int, released_ids: deque[int]) -> None:
        self.id = handle_id
        self._released_ids = released_ids

    def __del__(self) -> None:
        self._released_ids.append(self.id)


class DriverClient:
    """Thread-safe. Once Ray has failed, every pending and later call raises `RayLostError`."""

    def __init__(
        self, connection: Connection, process: "subprocess.Popen[bytes] | None", timeout: float
    ) -> None:
        self._startup: Future[None] = Future()
        self._timeout = timeout
        self._connection = connection
        self._process = process  # None if the driver is a thread
        self._servers: dict[str, psutil.Process | None] = {}
        self._pending: dict[int, Future[Any]] = {STARTUP_REQUEST_ID: self._startup}
        self._request_ids = count(STARTUP_REQUEST_ID + 1)
        self._released_ids: deque[int] = deque()
        self._failure_cause: str | None = None
        self._send_lock = threading.Lock()
        self._receiver = threading.Thread(
            target=self._receive_messages, name="ray-client", daemon=True
        )
        self._receiver.start()

    def wait_until_started(self) -> None:
        self._wait_for_driver(self._startup)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, called in the driver with handles for `Handle`s."""
        return self._wait_for_driver(self._send_request(None, function, *arguments))

    def submit(self, callee: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """As `run`, for a function that returns a reference to a `Payload`. Does not block."""
        return self._send_request(callee, function, *arguments)

    def raise_if_failed(self) -> None:
        if self._failure_cause:
            raise RayLostError(self._failure_cause)

    def close(self) -> None:
        self._disconnect("the connection to it was closed")
        self._receiver.join()
        self._connection.close()

    def _wait_for_driver(self, future: Future[Any]) -> Any:
        try:
            return get_result(future, "Ray", self._timeout)
        except ProcessLost:
            self._disconnect(f"it timed out after cluster.startup_seconds={self._timeout:g}")
            raise RayLostError(self._failure_cause) from None

    def _send_request(self, callee: str | None, *call: Any) -> Future[Any]:
        data, handles = pack(call, (Handle,))
        payload = Payload(data, [handle.id for handle in handles])
        future: Future[Any] = Future()
        with self._send_lock:
            if self._failure_cause:
                future.set_exception(RayLostError(self._failure_cause))
                return future
            request_id = next(self._request_ids)
            self._pending[request_id] = future
            released_ids = [self._released_ids.popleft() for _ in range(len(self._released_ids))]
            try:
                self._connection.send(Request(request_id, payload, callee, released_ids))
            except OSError:
                pass  # the receiver thread finds the cause, and fails `future`
            except BaseException:  # a partial message corrupts the stream
                self._disconnect("a call to it was interrupted")
                raise
        return future

    def _receive_messages(self) -> None:
        try:
            cause = self._receive_until_server_dies()
        except (EOFError, OSError):
            cause = self._failure_cause or self._describe_driver_exit()
        self._disconnect(cause)
        with self._send_lock:
            pending, self._pending = self._pending, {}
        for future in pending.values():
            future.set_exception(RayLostError(self._failure_cause))

    def _receive_until_server_dies(self) -> str:
        is_check_due = start_timer(_MONITOR_SECONDS)
        while True:
            message = self._connection.recv() if self._connection.poll(_MONITOR_SECONDS) else None
            # A worker that died with its raylet must not be reported as a separate loss.
            is_error = isinstance(message, Reply) and message.is_error
            if is_error or is_check_due():
                if cause := self._describe_dead_server():
                    return cause
                is_check_due = start_timer(_MONITOR_SECONDS)
            if isinstance(message, ServerStarted):
                self._servers[message.name] = _find_process(message.pid)
            elif message:
                self._complete_request(message)

    def _complete_request(self, reply: Reply) -> None:
        future, (data, handle_ids) = self._pending.pop(reply.id), reply.payload
        handles = [Handle(handle_id, self._released_ids) for handle_id in handle_ids]
        try:
            value = unpack(Payload(data, handles))
        except Exception as error:
            future.set_exception(error)
        else:
            (future.set_exception if reply.is_error else future.set_result)(value)

    def _describe_dead_server(self) -> str | None:
        """Name the first dead server in start order: its death also ends the later ones."""
        dead_servers = [name for name, server in self._servers.items() if not is_running(server)]
        # The kernel kills the GCS when the driver exits.
        if dead_servers and self._process and not is_running(_find_process(self._process.pid)):
            return self._describe_driver_exit()
        return f"its {dead_servers[0]} died" if dead_servers else None

    def _describe_driver_exit(self) -> str:
        if not self._process:
            return "its driver thread ended"
        status = self._process.wait()
        if status != -signal.SIGKILL and (raylet := self._servers.get("raylet")):
            is_overdue = start_timer(_EXIT_SECONDS)
            while is_running(raylet) and not is_overdue():
                time.sleep(_EXIT_SECONDS / 50)
        if "raylet" in self._servers and not is_running(self._servers["raylet"]):
            return "its raylet died"
        reason = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return f"its driver process ended with {reason}"

    def _disconnect(self, cause: str) -> None:
        """Record `cause`, and wake every thread blocked on either end of the connection."""
        self._failure_cause = self._failure_cause or cause
        if self._process:
            self._process.kill()
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as channel:
            channel.shutdown(socket.SHUT_RDWR)


def _find_process(pid: int) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


class RemoteHost:
    """The training process's proxy for a `Host` actor."""

    def __init__(self, client: DriverClient, name: str, resource_request: ResourceRequest) -> None:
        self.handle: Handle = client.run(spawn_host, name, resource_request)
        self._client = client
        self._name = name

    def submit(self, host_method: str, *arguments: Any) -> Future[Any]:
        payload = pack((host_method, *arguments), (Handle,))
        return self._client.submit(self._name, driver.call_host, self.handle, payload)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call `method` of the host's worker."""
        return self.submit("call", method, *arguments)

    def kill(self) -> None:
        with suppress(RayLostError):
            self._client.run(driver.kill_host, self.handle)


def will_start_private_ray(address: str | None) -> bool:
    """Return whether `connect` would start a private Ray, which ends with the connection."""
    return not (address or ray.is_initialized())


@contextmanager
def connect(address: str | None, cluster_config: ClusterConfig) -> Iterator[DriverClient]:
    """Use the Ray that this process has initialized, or join `address`, or start a private Ray."""
    with ExitStack() as stack:
        connection, driver_connection = Pipe()
        process = None
        if ray.is_initialized():
            threading.Thread(
                target=driver.serve_requests, args=[driver_connection], daemon=True
            ).start()
        else:
            cleanup = stack.enter_context(start_cleanup_process())
            process = _start_driver_process(driver_connection, has_own_token=not address)
            stack.callback(process.wait)
            stack.callback(process.kill)
            cleanup.add_session(process.pid)
            with suppress(OSError):  # the client reports why the driver has exited
                connection.send(
                    Startup(address, cluster_config.timeout_seconds, cleanup.temp_directory)
                )
        client = DriverClient(connection, process, cluster_config.startup_seconds)
        stack.enter_context(closing(client)).wait_until_started()
        yield client


def _start_driver_process(connection: Connection, has_own_token: bool) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(get_import_path())}
    if has_own_token:  # no other program can connect, and Ray writes nothing under HOME
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    code = f"from {driver.__name__} import main; main()"
    with connection:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", code, str(connection.fileno())],
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=[connection.fileno()],
            # A signal to the caller's process group must leave Ray running until the run is saved.
            start_new_session=True,
        )
