"""`make kills`: SIGKILL one run at 50 random moments, then time saves after SIGTERM."""

import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from bathyal.runs.checkpoints import (
    ROOT,
    Checkpoint,
    find_latest_checkpoint,
    list_committed_checkpoints,
)
from bathyal.storage.store import open_store
from drills.checks import (
    TRAIN,
    format_settings,
    read_json_lines,
    read_saved_steps,
    read_summary,
    require,
    require_logs_without_repeats,
    wait_until,
)

_SIGKILL_COUNT, _SIGTERM_COUNT = 50, 3
_MAX_SAVE_SECONDS = 3


def start_training(run: Path, *arguments: str) -> subprocess.Popen[str]:
    """Start a run, and check that it reports resuming from its last checkpoint."""
    steps = read_saved_steps(run)
    command = [*TRAIN, "--out", str(run), *arguments]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    stderr = [process.stderr.readline() for _ in range(2)]
    expected = f"Resuming {run} at step {steps:,}" if steps else f"Writing to {run}"
    require(stderr[1].strip() == expected, f"the run logs {expected!r}, not {stderr}")
    return process


def is_save_incomplete(run: Path, checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint is partly written, or the last one lacks its snapshot."""
    manifest, has_next_directory = (
        checkpoint.manifest,
        (run / ROOT / f"{checkpoint.number + 1:06}").exists(),
    )
    return has_next_directory or manifest.replay.env_steps < manifest.progress.env_steps


def kill_at_random_times(run: Path) -> None:
    rng, store, interrupted_saves, steps = random.Random(0), open_store(run), 0, 0
    task_options = [
        "--env",
        "CartPole-v1",
        *format_settings(checkpoint__every_seconds=0.02, replay__capacity=20_000),
    ]
    for kill_index in range(_SIGKILL_COUNT):
        actors = int(kill_index % 5 == 4)
        layout_options = [
            "--actors",
            str(actors),
            *format_settings(replay__shards=rng.randint(1, 3)),
        ]
        with start_training(run, *task_options, *layout_options, "--steps", "1e9") as process:
            if not kill_index or rng.random() < 0.8:  # else kill during startup and loading
                wait_until("a new checkpoint", lambda: read_saved_steps(run) > steps)  # noqa: B023
            time.sleep(rng.uniform(0, 1))
            require(process.poll() is None, "the run is alive until it is killed")
            process.kill()
            stderr = process.stderr.read()
        require(
            not re.search("damaged|missing|Traceback|Could not", stderr), f"no error in: {stderr}"
        )
        checkpoint = find_latest_checkpoint(store, Checkpoint.read_state)
        require(
            checkpoint.number == list_committed_checkpoints(store.list_files(ROOT))[-1],
            "the latest checkpoint is intact",
        )
        replay = checkpoint.manifest.replay
        for file in filter(None, (replay.priorities, *replay.segments)):
            file.read(store)
        require(checkpoint.manifest.progress.env_steps >= steps, "no saved step is lost")
        interrupted_saves += checkpoint.manifest.progress.env_steps > steps and is_save_incomplete(
            run, checkpoint
        )
        steps = checkpoint.manifest.progress.env_steps
    with start_training(run, *task_options, "--steps", str(steps + 1000)) as process:
        process.communicate()
    require(read_summary(run)["env_steps"] == steps + 1000, "the run then reaches its budget")
    require_logs_without_repeats(run)
    print(
        f"{_SIGKILL_COUNT} SIGKILLs, {interrupted_saves} of them in a save: "
        f"{_SIGKILL_COUNT} clean resumes",
        flush=True,
    )


def measure_sigterm_latency(run: Path, actors: int) -> None:
    """Measure on Pong with the larger network."""
    task_options = [
        "atari",
        "--actors",
        str(actors),
        *format_settings(agent__torso="nature", replay__warmup=2000),
    ]
    seconds = []
    for _ in range(_SIGTERM_COUNT):
        steps = read_saved_steps(run) + 4000
        with start_training(
            run, *task_options, *format_settings(checkpoint__every_seconds=0)
        ) as process:
            wait_until("training", lambda: _read_logged_steps(run) > steps)  # noqa: B023
            sent_at = time.monotonic()
            process.send_signal(signal.SIGTERM)
            wait_until("a checkpoint", lambda: read_saved_steps(run) > steps, 30)  # noqa: B023
            saved_at = time.monotonic()
            process.communicate()
            seconds.append((saved_at - sent_at, time.monotonic() - sent_at))
        require(process.returncode == 128 + signal.SIGTERM, "the run exits with 143")
    save_seconds, exit_seconds = map(max, zip(*seconds, strict=True))
    print(
        f"SIGTERM, --actors {actors}: saved within {save_seconds:.1f} s, "
        f"exited within {exit_seconds:.1f} s"
    )
    require(
        save_seconds < _MAX_SAVE_SECONDS, f"the checkpoint is saved within {_MAX_SAVE_SECONDS} s"
    )


def _read_logged_steps(run: Path) -> int:
    return max((line["env_steps"] for line in read_json_lines(run, "metrics.jsonl")), default=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        kill_at_random_times(Path(directory, "pole"))
        for actors in (0, 2):
            measure_sigterm_latency(Path(directory, "pong"), actors)


if __name__ == "__main__":
    main()
