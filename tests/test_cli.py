import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import TESTS, read_episodes, run_cli
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_train_writes_a_run_that_eval_can_load():
    Path("mine.py").write_text((TESTS / "toys.py").read_text())  # found in the current directory
    train_result = run_cli("train", "--env", "mine:Tagged-v0", "--steps", "2e3", "--out", "run")
    assert (train_result.returncode, train_result.stdout) == (0, "")
    assert "serial runtime" in train_result.stderr
    assert "\x1b" not in train_result.stderr
    summary, episodes = json.loads(Path("run/summary.json").read_text()), read_episodes("run")
    assert (summary["status"], summary["env_steps"]) == ("finished", 2000)
    assert summary["episodes"] == len(episodes)
    assert summary["steps_per_second"] > 0
    assert ",".join(episodes[0]) == "episode,env_steps,seconds,actor,head,return,length"
    assert EventAccumulator("run").Reload().Scalars("mean_return")[-1].step == 2000
    assert run_cli("train", "run/config.toml", "--out", "again").returncode == 0
    assert [e["return"] for e in read_episodes("again")] == [e["return"] for e in episodes]
    scores = json.loads(run_cli("eval", "run", "--episodes", 21, "--json").stdout)
    assert len(set(scores["returns"])) == 21
    assert scores["mean_return"] == pytest.approx(sum(scores["returns"]) / 21)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "deepsea"], "did you mean deep-sea?"),
        (["train", "deep-sea", "--actors", 0, "--address", "auto"], "at least one actor"),
        (["train", "deep-sea", "--out", ""], "a run directory needs a name"),
        (["eval", "nowhere"], "nowhere is not a run directory"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_files(arguments, message):
    result = run_cli(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert message in line
    assert not list(Path().iterdir())


def test_failed_run_exits_with_status_1():
    kwargs = "env.kwargs={fault='reward', at=600}"
    result = run_cli(
        "train", "--env", "toys:Faulty-v0", "--set", kwargs, "--set", "replay.warmup=9999"
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: actor 0, step 2400: the reward")


def test_dry_run_prints_settings_and_writes_no_files():
    result = run_cli("train", "deep-sea", "--set", "env.kwargs.size=30", "--dry-run")
    assert tomllib.loads(result.stdout)["env"]["kwargs"]["size"] == 30
    assert not list(Path().iterdir())


def test_presets_are_listed():
    names = [line.split()[0] for line in run_cli("presets").stdout.splitlines()]
    tasks = ["binary-tree", "cartpole-swingup", "deep-sea"]
    assert names == sorted(["atari", "montezuma", *tasks, *(f"{task}-paper" for task in tasks)])


def test_serial_training_and_loading_import_no_ray_and_honour_a_time_budget():
    code = """
import sys, bathyal
run = bathyal.train(env="CartPole-v1", seconds=1.5)
assert 1.5 <= run.summary.seconds < 30 and bathyal.load(run).act([0, 0, 0, 0]) in (0, 1)
assert "ray" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
