import ctypes
import os
import signal
import subprocess
import sys
import time

from bathyal.utils import timing

# Loaded by path, so that the child process imports nothing else.
_MEASURE_UNTIL_INPUT = f"""
import runpy
read_seconds = runpy.run_path({timing.__file__!r})["read_active_seconds"]
start = read_seconds()
input("ready\\n")
print(read_seconds() - start)
"""


def test_active_clock_excludes_suspension():
    start = time.monotonic()
    command = [sys.executable, "-c", _MEASURE_UNTIL_INPUT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        time.sleep(1.5)
        child.send_signal(signal.SIGCONT)
        active_seconds = float(child.communicate(b"\n")[0])
    assert 0 < active_seconds < time.monotonic() - start - 1


def test_active_clock_counts_sleep_and_native_calls_that_hold_the_gil():
    for library in (ctypes.CDLL(None), ctypes.PyDLL(None)):
        start = timing.read_active_seconds()
        library.usleep(800_000)
        assert timing.read_active_seconds() - start > 0.7
