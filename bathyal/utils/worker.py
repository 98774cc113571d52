"""A local worker process that runs calls sequentially and exits with its parent.

`multiprocessing.Process` is not used, because it would import the parent's script again.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from types import FrameType
from typing import Any

import cloudpickle

from bathyal.errors import TrainingError
from bathyal.utils.machine import get_import_path
from bathyal.utils.streams import ignore_output_errors

_running_workers: set["WorkerProcess"] = set()


class WorkerProcess:
    def __init__(self, threads: int) -> None:
        self._channel, child_channel = Pipe()
        python_path = os.pathsep.join(get_import_path())
        with child_channel:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_channel.fileno())],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": str(threads)},
                pass_fds=[child_channel.fileno()],
                process_group=0,  # so that Ctrl-C reaches it only via the parent
            )
        _running_workers.add(self)
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            with suppress(ValueError):  # only the main thread can set a handler
                signal.signal(signal.SIGTSTP, _suspend_with_workers)

    def call(self, *call: Any) -> Any:
        """`call` is a function, then its arguments. Raises TrainingError if the worker exits."""
        try:
            self._channel.send_bytes(cloudpickle.dumps(call))
            return self._channel.recv()
        except (EOFError, OSError):
            exit_status = self._process.wait()
        cause = (
            signal.Signals(-exit_status).name if exit_status < 0 else f"exit status {exit_status}"
        )
        raise TrainingError(f"its process ended with {cause}")

    def request_stop(self) -> None:
        """Close the worker's stdin, which makes it send itself SIGTERM."""
        assert self._process.stdin
        self._process.stdin.close()

    def kill(self) -> None:
        """Kill the whole process group, since a descendant could keep the channel open."""
        self.signal_group(signal.SIGKILL)
        self.request_stop()

    def signal_group(self, signal_number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal_number)

    def join(self) -> None:
        self._process.wait()
        self._channel.close()
        _running_workers.discard(self)
        if not _running_workers and signal.getsignal(signal.SIGTSTP) is _suspend_with_workers:
            with suppress(ValueError):
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)


def _suspend_with_workers(signal_number: int, _frame: FrameType | None) -> None:
    """Ctrl-Z reaches only the terminal's process group, and each worker has its own."""
    workers = list(_running_workers)
    for worker in workers:
        worker.signal_group(signal_number)
    signal.signal(signal_number, signal.SIG_DFL)
    try:
        signal.raise_signal(signal_number)  # returns after SIGCONT
    finally:
        signal.signal(signal_number, _suspend_with_workers)
        for worker in workers:
            worker.signal_group(signal.SIGCONT)


def _terminate_on_stdin_eof() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns at EOF, so also if the parent is killed
    os.kill(os.getpid(), signal.SIGTERM)


def _serve_calls(channel: Connection) -> None:
    threading.Thread(target=_terminate_on_stdin_eof, daemon=True).start()
    with ignore_output_errors(), suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            function, *arguments = channel.recv()
            result = function(*arguments)
            sys.stdout.flush()  # otherwise buffered output is lost if the process is killed
            channel.send(result)


if __name__ == "__main__":
    _serve_calls(Connection(int(sys.argv[1])))
