"""The cleanup process, which ends Ray's processes even if the training process is killed.

It reads session ids from stdin. At an empty line or end of file it kills every process in those
sessions, including orphans, and removes the temporary directory that is its argument.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import psutil

_EXIT_SECONDS = 5.0
_MAX_TEMP_ROOT_LENGTH = 20  # Ray puts sockets below it, and their paths must fit in 107 bytes


class CleanupProcess(NamedTuple):
    temp_directory: str
    stdin: IO[bytes]

    def add_session(self, session_id: int) -> None:
        self.stdin.write(b"%d\n" % session_id)


@contextmanager
def start_cleanup_process() -> Iterator[CleanupProcess]:
    root = tempfile.gettempdir()
    directory = tempfile.mkdtemp(
        prefix="ray-", dir=root if len(root) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"
    )
    command = [sys.executable, "-P", __file__, directory]
    process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    try:
        yield CleanupProcess(directory, process.stdin)
    finally:
        process.communicate(b"\n")


def is_running(process: psutil.Process | None) -> bool:
    with suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _find_processes(session_ids: set[int]) -> set[psutil.Process]:
    """Return the sessions' processes, and descendants that have started new sessions."""
    processes = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process not in processes and os.getsid(process.pid) in session_ids:
                processes |= {process, *process.children(recursive=True)}
    return processes


def main(temp_directory: str) -> None:
    session_ids = set()
    while line := sys.stdin.readline().strip():
        session_ids.add(int(line))
    processes: set[psutil.Process] = set()
    deadline = time.monotonic() + _EXIT_SECONDS
    # Repeated, since a process may fork between the scan and the kill.
    while processes := set(filter(is_running, processes | _find_processes(session_ids))):
        for process in sorted(processes, key=lambda process: process.pid not in session_ids):
            with suppress(psutil.Error):
                process.kill()  # psutil checks that the id has not been reused
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    shutil.rmtree(temp_directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
