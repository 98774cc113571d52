"""When a run evaluates and saves, and which weights it returns."""

import math
from itertools import count

import pytest
import toys
from support import BANDIT, both_runtimes, read_checkpoint, read_full_state, read_json_lines, train

from bathyal.api import prepare_setup
from bathyal.driver.tracker import Tracker
from bathyal.runs.checkpoints import Checkpoint, list_committed_checkpoints
from bathyal.storage.store import open_store

SETTINGS = BANDIT | {"eval.episodes": 2, "eval.background": False, "actors.envs": 4}
EVALUATING = SETTINGS | {"eval.every_steps": 100}


def make_env():
    return toys.Counter(5)


def list_evaluation_steps(run):
    lines = read_json_lines(run, "metrics.jsonl")
    return [line["eval_env_steps"] for line in lines if "eval_return" in line]


def script_returns(monkeypatch, *mean_returns):
    """Replace the evaluations' returns. The last value repeats."""
    indices, record_evaluation = count(), Tracker.record_evaluation

    def replace_returns(tracker, weights, _, request):
        index = min(next(indices), len(mean_returns) - 1)
        record_evaluation(tracker, weights, [mean_returns[index]], request)

    monkeypatch.setattr(Tracker, "record_evaluation", replace_returns)


@both_runtimes
def test_evaluations_and_checkpoints_fall_on_multiples_across_a_resume(actors):
    settings = EVALUATING | {"checkpoint.every_steps": 180, "checkpoint.keep": 99}
    settings |= {"checkpoint.every_seconds": 0}
    train("run", make_env, settings, steps=260)
    run = train("run", make_env, settings, steps=600, actors=actors)
    assert list_evaluation_steps(run) == [100, 200, 260, 300, 400, 500, 600]
    assert run.summary.evaluations == 7
    store = open_store(run)
    manifests = (
        Checkpoint(store, number).manifest
        for number in list_committed_checkpoints(store.list_files("checkpoints"))
    )
    assert {manifest.progress.env_steps for manifest in manifests} == {0, 180, 260, 360, 540, 600}


def test_every_multiple_of_every_episodes_is_evaluated_when_episodes_end_together():
    run = train("run", make_env, SETTINGS | {"eval.every_episodes": 3}, episodes=24)
    assert list_evaluation_steps(run) == [20, 40, 60, 60, 80, 100, 120, 120]


def test_enabling_evaluation_on_resume_does_not_replay_earlier_multiples():
    train("run", make_env, SETTINGS, steps=440)
    assert list_evaluation_steps(train("run", make_env, EVALUATING, steps=500)) == [440, 500]


@pytest.mark.parametrize("overrides", [{}, {"agent.name": "su", "replay.slack": 200}])
def test_serial_result_is_independent_of_timed_checkpoints(overrides):
    settings = {"eval.every_steps": 200, "eval.episodes": 2, "eval.background": False}
    settings |= {"replay.warmup": 300, "replay.samples_per_insert": 4} | overrides
    runs = [
        train(
            f"run{period}",
            "CartPole-v1",
            settings | {"checkpoint.every_seconds": period},
            steps=800,
        )
        for period in (0, 1e-4)
    ]
    assert read_checkpoint(runs[1]).number > read_checkpoint(runs[0]).number
    assert read_full_state(runs[0]) == read_full_state(runs[1])
    assert len({read_checkpoint(run).read_state().best.version for run in runs}) == 1


def test_serial_run_stops_at_the_step_of_the_evaluation_that_solves_it(monkeypatch):
    script_returns(monkeypatch, 0, 9)
    run = train("run", make_env, EVALUATING | {"stop.mean_return": 9}, steps=10_000)
    assert (run.summary.status, run.summary.env_steps) == ("solved", 200)
    assert read_checkpoint(run).read_state().best.version == run.summary.learner_steps


@pytest.mark.parametrize(
    ("overrides", "expected_return"),
    [({"eval.every_steps": 0}, None), ({"eval.max_steps": 3}, 1), ({"eval.every_steps": 60}, 9)],
)
def test_resume_keeps_best_weights_only_if_returns_are_comparable(
    monkeypatch, overrides, expected_return
):
    script_returns(monkeypatch, 9, 1)
    first_version = (
        read_checkpoint(train("run", make_env, EVALUATING, steps=200)).read_state().best.version
    )
    idle_run = train("run", make_env, EVALUATING | overrides, steps=200)
    assert read_checkpoint(idle_run).read_state().best.version == first_version
    run = train("run", make_env, EVALUATING | overrides, steps=400)
    assert run.summary.best_eval_return == expected_return
    expected_version = first_version if expected_return == 9 else run.summary.learner_steps
    assert read_checkpoint(run).read_policy().weights.version == expected_version


@pytest.mark.parametrize("bad_return", [math.nan, math.inf])
def test_non_finite_return_never_becomes_the_best(monkeypatch, bad_return):
    script_returns(monkeypatch, bad_return, 2, bad_return)
    run = train("run", make_env, EVALUATING, steps=300)
    assert run.summary.best_eval_return == 2
    assert list_evaluation_steps(run) == [200]


def test_setting_another_period_replaces_an_inherited_every_steps(tmp_path):
    (tmp_path / "base.toml").write_text("[eval]\nevery_steps = 100")
    config = prepare_setup(
        tmp_path / "base.toml", {"eval.every_seconds": 0}, env="CartPole-v1"
    ).config
    assert not config.eval.is_enabled
