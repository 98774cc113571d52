"""`make soak`: an hour of Pong on Ray with replay full. Run nothing else meanwhile."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from drills.checks import TRAIN, format_settings, read_json_lines, require, wait_until

_TOTAL_MINUTES, _WINDOW_MINUTES, _BASELINE_MINUTE = 60, 5, 10
_CAPACITY, _TOLERANCE = 100_000, 0.05


def measure_memory(driver: psutil.Process) -> int:
    """Return the PSS of `driver` and its descendants, including Ray's servers."""
    total_bytes = 0
    for process in (driver, *driver.children(recursive=True)):
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    return total_bytes


def interpolate_steps(run: Path, *seconds: float) -> np.ndarray:
    metrics = read_json_lines(run, "metrics.jsonl")
    return np.interp(
        seconds, *([line[key] for line in metrics] for key in ("seconds", "env_steps"))
    )


def has_spilled(driver: psutil.Process) -> bool:
    """The raylet's log records every spill, even of objects that were since freed."""
    (raylet,) = (child for child in driver.children(recursive=True) if child.name() == "raylet")
    (log_directory,) = (
        argument.removeprefix("--log_dir=")
        for argument in raylet.cmdline()
        if "--log_dir=" in argument[:10]
    )
    return "Spilled " in Path(log_directory, "raylet.out").read_text()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        settings = format_settings(replay__capacity=_CAPACITY, replay__shards=2)
        # Many evaluations of equal length, so that all windows contain the same work.
        settings += format_settings(eval__every_seconds=30, eval__max_steps=50)
        driver = psutil.Popen([*TRAIN, "atari", "--actors", "2", "--out", run, *settings])
        try:
            wait_until("training", lambda: read_json_lines(run, "metrics.jsonl"))
            started_at, memory_bytes = time.monotonic(), {}
            for minute in range(_WINDOW_MINUTES, _TOTAL_MINUTES + 1, _WINDOW_MINUTES):
                readings = []
                while time.monotonic() < started_at + 60 * minute:
                    time.sleep(15)
                    readings.append(measure_memory(driver))
                memory_bytes[minute] = median(readings)
                print(f"Minute {minute}: {memory_bytes[minute] / 2**20:,.0f} MiB", flush=True)
            require(not has_spilled(driver), "nothing is spilled")
        finally:
            driver.terminate()
            driver.wait()
        require(
            interpolate_steps(run, 60 * (_BASELINE_MINUTE - _WINDOW_MINUTES))[0] > _CAPACITY,
            "replay is full in time",
        )
        require(not read_json_lines(run, "failures.jsonl"), "no process is lost")
        speeds = {
            minute: np.diff(interpolate_steps(run, 60 * (minute - _WINDOW_MINUTES), 60 * minute))[0]
            / 60
            / _WINDOW_MINUTES
            for minute in memory_bytes
        }
    print("| Five minutes up to | Memory, MiB | Steps/s |\n|---|---|---|")
    for minute, size in memory_bytes.items():
        print(f"| {minute} | {size / 2**20:,.0f} | {speeds[minute]:,.0f} |")
    for name, values in (("memory", memory_bytes), ("steps/s", speeds)):
        drift = values[_TOTAL_MINUTES] / values[_BASELINE_MINUTE] - 1
        print(f"{name}: {drift:+.1%} from minute {_BASELINE_MINUTE} to minute {_TOTAL_MINUTES}")
        require(abs(drift) <= _TOLERANCE, f"{name} stays within {_TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
