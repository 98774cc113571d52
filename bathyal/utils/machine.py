"""This machine's CPU and memory limits, the import path, and malloc tuning."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_run_count = 1


@contextmanager
def share_machine(run_count: int) -> Iterator[None]:
    """Divide the usable cores and memory by `run_count`, the number of concurrent runs."""
    global _run_count
    _run_count = run_count
    try:
        yield
    finally:
        _run_count = 1


def count_usable_cores() -> int:
    """Count this process's cores, which Slurm, taskset or Docker may restrict."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    return max(1, min([cores, *map(math.ceil, _read_cpu_quotas())]) // _run_count)


def get_usable_memory() -> int:
    limits = _read_cgroup_numbers("memory", "memory.max")
    limits += _read_cgroup_numbers("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)]) // _run_count


def _read_cpu_quotas() -> list[float]:
    """Return cgroup CPU limits in cores. Each is stored as a quota and a period in microseconds."""
    limits = _read_cgroup_numbers("cpu", "cpu.max")
    limits += _read_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [quota / period for quota, period in limits if quota > 0]


def _read_cgroup_numbers(controller: str, *file_names: str) -> list[list[int]]:
    """Return the integers in `file_names`, for each cgroup that has these files."""
    limits = []
    for directory in _list_cgroups(controller):
        with suppress(OSError, ValueError):  # no such file in this cgroup version, or "max"
            tokens = " ".join((directory / name).read_text() for name in file_names).split()
            limits.append([int(token) for token in tokens])
    return [numbers for numbers in limits if numbers]


def _list_cgroups(controller: str) -> set[Path]:
    """This process's cgroups (v1 and v2) and their ancestors, where Slurm sets its limits."""
    directories = {_CGROUP}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)  # v2 lists no controllers
            if not controllers or controller in controllers.split(","):
                path = Path(name.lstrip("/"))
                directories |= {_CGROUP / controllers / cgroup for cgroup in (path, *path.parents)}
    return directories


def get_import_path() -> list[str]:
    """Return `sys.path` as absolute paths, for a process with a different working directory."""
    return list(map(os.path.abspath, sys.path))


def extend_import_path(entries: Iterable[str]) -> None:
    sys.path += [entry for entry in entries if entry not in sys.path]


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping each freed activation, which costs a page fault per 4 KiB."""
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def return_freed_memory() -> None:
    """Call periodically, or resident memory grows to the heap's peak extent."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
