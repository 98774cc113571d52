import csv
import signal
import subprocess
from pathlib import Path

import gymnasium
import pytest
from support import (
    COMMAND,
    has_trained,
    make_child_environment,
    read_episodes,
    read_file_contents,
    read_summary,
    run_cli,
    wait_until,
)

import bathyal
from bathyal.reports.groups import group_runs
from bathyal.reports.history import find_runs
from bathyal.sweeps.grid import parse_grid, plan_trials
from bathyal.sweeps.table import format_csv

SHORT_RUN_SETTINGS = {"stop.episodes": 20, "stop.when_solved": False}


def read_results(out):
    return list(csv.DictReader(Path(out, "results.csv").read_text().splitlines()))


@pytest.mark.slow
def test_sweep_continues_after_failure_and_retries_only_failed_runs():
    arguments = ["sweep", "--env", "toys:Faulty-v0", "--steps", 100, "--out", "out", "--jobs", 1]
    arguments += ["--grid", "env.kwargs.fault=none,exit,raise", "--set", "env.kwargs.at=20"]
    arguments += ["--set", "agent.calibration_steps=0"]
    first_result = run_cli(*arguments)
    assert first_result.returncode == 1
    assert "2 of 3 runs failed" in first_result.stderr
    succeeded, crashed, raised = read_results("out")
    assert (succeeded["env.kwargs.fault"], succeeded["status"], succeeded["env_steps"]) == (
        "none",
        "finished",
        "100",
    )
    returns = [float(episode["return"]) for episode in read_episodes(f"out/{succeeded['run']}")]
    assert float(succeeded["mean_return"]) == pytest.approx(sum(returns) / len(returns))
    assert (crashed["status"], crashed["error"]) == (
        "failed",
        "its process ended with exit status 1",
    )
    assert "a bug in the env" in raised["error"]
    assert "2 to run, 1 at a time; 1 done" in run_cli(*arguments).stderr
    assert read_results("out")[0] == succeeded


@pytest.mark.parametrize("address", [None, pytest.param("auto", marks=pytest.mark.ray)])
def test_sweep_runs_match_train_and_resume_with_larger_budget(address):
    options = {"grid": {"env.kwargs.size": [6]}, "seeds": [3], "address": address, "out": "out"}
    (short_row,) = bathyal.sweep("deep-sea", settings=SHORT_RUN_SETTINGS, **options)
    standalone_run = bathyal.train(
        "deep-sea", seed=3, settings=SHORT_RUN_SETTINGS | {"env.kwargs.size": 6}, quiet=True
    )
    actual, expected = (
        [episode["return"] for episode in read_episodes(run)]
        for run in (f"out/{short_row['run']}", standalone_run)
    )
    assert actual == expected
    (long_row,) = bathyal.sweep(
        "deep-sea", settings=SHORT_RUN_SETTINGS | {"stop.episodes": 30}, **options
    )
    assert (long_row["run"], long_row["episodes"]) == (short_row["run"], 30)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_runs_save_and_exit_when_sweep_is_signalled(signal_number):
    command = [*COMMAND, "sweep", "--env", "CartPole-v1", "--steps", "1e8", "--out", "out"]
    with subprocess.Popen(command, env=make_child_environment(), stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(map(has_trained, Path("out/runs").glob("*"))))
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=60)  # the worker also holds stderr open
    assert (b"To resume" in stderr) == (signal_number == signal.SIGINT)
    (run,) = Path("out/runs").iterdir()
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert (read_summary(run)["status"], read_results("out")[0]["status"]) == ("stopped", "pending")


@pytest.mark.parametrize("name", ["results.csv", "sweep.json"])
def test_sweep_does_not_overwrite_foreign_file(name):
    Path(name).write_text('{"method": "grid"}')
    with pytest.raises(bathyal.InputError, match=f"{name} that no sweep wrote"):
        bathyal.sweep("deep-sea", out=".")
    assert Path(name).read_text() == '{"method": "grid"}'


def test_directory_name_depends_on_settings_but_not_budget():
    def get_directory_name(settings):
        return plan_trials("deep-sea", {}, 1, settings)[0].get_directory_name()

    assert (
        get_directory_name({})
        == get_directory_name({"stop.episodes": 5})
        != get_directory_name({"learner.learning_rate": 0.5})
    )


def test_each_agent_receives_only_keys_that_it_defines():
    grid = parse_grid(["agent.name=bsp, dqn", "agent.prior_scale=1,2", "agent.hidden=[8],[8,8]"])
    trials = plan_trials("deep-sea", grid, 2, {"agent.heads": 3})
    configs = [trial.prepare_setup(None, None).config for trial in trials]
    assert [config.agent.name for config in configs] == (["bsp"] * 4 + ["dqn"] * 2) * 2
    assert [config.agent.hidden for config in configs[:2]] == [(8,), (8, 8)]


def test_settings_file_is_read_once_and_grid_overrides_it():
    Path("s.toml").write_text("seed = 9\nenv.id = 'CartPole-v1'\nagent = {heads = 3, n_step = 2}")
    (trial,) = plan_trials("s.toml", {"agent.heads": [4]}, 1, {})
    Path("s.toml").unlink()
    config = trial.prepare_setup(None, None).config
    assert (config.seed, config.agent.heads, config.agent.n_step) == (0, 4, 2)


def test_atari_suite_expands_to_57_registered_envs():
    ids = {
        trial.labels["env.id"] for trial in plan_trials("atari", {"env.id": ["atari-57"]}, 1, {})
    }
    assert len(ids & gymnasium.registry.keys()) == 57


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"agent.head": [1, 2]}}, "did you mean heads"),
        ({"grid": {"agent.heads": 3}}, "needs a list"),
        ({"grid": {"agent.heads": [1]}, "settings": {"agent.heads": 2}}, "both in the grid"),
        ({"env": lambda: None}, "takes environments by id"),
        ({"seeds": 10**9}, "from 1 to 100,000 runs"),
    ],
)
def test_error_common_to_all_trials_raises_input_error(options, message):
    with pytest.raises(bathyal.InputError, match=message):
        bathyal.sweep("deep-sea", **options)


def test_csv_escapes_spreadsheet_formulas():
    rows = [{"a": "=1+1", "b": -1.5}, {"a": [1], "c": True}]
    assert format_csv(rows) == b"a,b,c\n'=1+1,-1.5,\n[1],,true\n"


def test_smaller_budget_leaves_longer_runs_unchanged_and_out_of_the_table():
    options = {"env": "CartPole-v1", "out": "out", "jobs": 1, "quiet": True}
    (long_row,) = bathyal.sweep(steps=200, **options)
    expected = read_file_contents(f"out/{long_row['run']}")
    rows = bathyal.sweep(steps=100, seeds=2, **options)
    assert [row["env_steps"] for row in rows] == [100, 100]
    assert read_file_contents(f"out/{long_row['run']}") == expected
    assert bathyal.sweep(steps=200, **options) == [long_row]
    (section,) = group_runs(find_runs(["out"]))
    assert [len(group.runs) for group in section.groups] == [2, 1]
