"""Starting a private Ray on this machine, or joining a running cluster."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services, utils
from ray._private.node import Node

from bathyal.distributed.cleanup import start_cleanup_process
from bathyal.errors import InputError
from bathyal.utils.machine import count_usable_cores, get_usable_memory

ReportServer = Callable[[str, int], object]  # takes the name and pid of a process that Ray needs

_PRIVATE_ENVIRONMENT = {
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # the only switch that binds to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves the run
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # keep learner.device's GPU index valid
    "MALLOC_ARENA_MAX": "4",  # each evaluation's new thread leaves freed memory in another arena
}
_PRIVATE_LABEL = "bathyal-private"
_OBJECT_STORE_BYTES = 2 << 30  # holds only messages; the default would starve replay
_RAYLET, _GCS_SERVER = ray_constants.PROCESS_TYPE_RAYLET, ray_constants.PROCESS_TYPE_GCS_SERVER
_AGENTS = {"ray::DashboardAgent": "dashboard agent", "ray::RuntimeEnvAgent": "runtime env agent"}


def start_private_ray(temp_directory: str, report_server: ReportServer) -> None:
    """Start a Ray that listens on loopback only and contacts nothing outside this machine."""
    start_ray_process = services.start_ray_process

    def start_process(command: list[str], name: str, fate_share: bool, **options: Any) -> Any:
        # If the raylet died with the driver, nothing would show which of the two failed first.
        process_info = start_ray_process(command, name, fate_share and name != _RAYLET, **options)
        if name in (_GCS_SERVER, _RAYLET):
            report_server(name, process_info.process.pid)
        return process_info

    os.environ.update(_PRIVATE_ENVIRONMENT)
    with (
        patch.object(services, "start_ray_process", start_process),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard this server only gathers usage statistics, and it queries the cloud
        # metadata addresses before it checks whether they are disabled.
        patch.object(Node, "start_api_server", lambda *_, **__: None),
        patch.object(Node, "start_monitor", lambda _: None),  # the autoscaler's process
    ):
        _init_ray(
            "local",
            num_cpus=count_usable_cores(),
            resources={"TPU": 0},  # TPU detection also queries a metadata address
            labels={_PRIVATE_LABEL: "true"},
            include_dashboard=False,
            object_store_memory=min(_OBJECT_STORE_BYTES, get_usable_memory() // 10),
            _temp_dir=temp_directory,
        )
    for raylet in _find_raylets(temp_directory):
        _report_agents(raylet, report_server)


@contextmanager
def open_private_ray() -> Iterator[None]:
    """Start a private Ray driven by this process, for tests and benchmarks that inspect Ray."""
    with (
        start_cleanup_process() as cleanup,
        patch.dict(os.environ),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(
            services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)
        ),
    ):
        try:
            start_private_ray(cleanup.temp_directory, lambda _, pid: cleanup.add_session(pid))
            yield
        finally:
            ray.shutdown()


def join_cluster(address: str, timeout: float, report_server: ReportServer) -> None:
    try:
        head_address = _find_local_cluster() if address == "auto" else address
        _probe_head(head_address, timeout)
        _init_ray(head_address)
    except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from error
    for raylet in _find_raylets(f"--node_id={ray.get_runtime_context().get_node_id()}"):
        report_server(_RAYLET, raylet.pid)


def _find_local_cluster() -> str:
    """Return the address that Ray would choose for `auto`, ignoring private Ray instances."""
    flag = "--gcs-address="
    addresses = {
        argument.removeprefix(flag)
        for raylet in _find_raylets(flag)
        for argument in raylet.info["cmdline"]
        if argument.startswith(flag) and _PRIVATE_LABEL not in " ".join(raylet.info["cmdline"])
    }
    with patch.object(services, "find_gcs_addresses", lambda: addresses):
        address = services.canonicalize_bootstrap_address("auto")
    if address is None:
        raise ConnectionError("no cluster is running on this machine")
    return address


def _find_raylets(argument_part: str) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == _RAYLET
        and any(argument_part in argument for argument in process.info["cmdline"] or ())
    ]


def _report_agents(raylet: psutil.Process, report_server: ReportServer) -> None:
    """Report the raylet's agents: if one dies, the raylet kills every worker before exiting."""
    for child in raylet.children():
        command = " ".join(child.as_dict(["cmdline"])["cmdline"] or ())
        for title, name in _AGENTS.items():
            if title in command:
                report_server(name, child.pid)


def _init_ray(address: str, **options: Any) -> None:
    # Ray's SIGTERM handler exits without saving, and its C++ handler prints a stack trace.
    with patch.object(utils, "set_sigterm_handler", lambda _: None):
        ray.init(address, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _probe_head(address: str, timeout: float) -> None:
    """Check for a Ray head at `address`. `ray.init` retries for minutes, even on other servers."""
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), timeout).close()
    future: Future[object] = Future()

    def connect_to_gcs() -> None:
        try:
            future.set_result(services.GcsClient(address))  # type: ignore[attr-defined]
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=connect_to_gcs, daemon=True).start()
    if not wait([future], timeout).done:
        raise TimeoutError(f"Ray head timed out after cluster.timeout_seconds={timeout:g}")
    future.result()
