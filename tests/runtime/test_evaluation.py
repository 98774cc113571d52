import os
import signal
import threading
import time
from pathlib import Path

import pytest
import toys
from support import NO_LEARNING, both_runtimes, read_json_lines, train, wait_until

import bathyal
from bathyal import InputError
from bathyal.agents.weights import Weights
from bathyal.api import prepare_setup
from bathyal.driver.initial_state import create_initial_state
from bathyal.envs.atari_scores import compute_human_normalized_score
from bathyal.runtime.evaluator import Evaluator
from bathyal.utils.machine import count_usable_cores

needs_two_cores = pytest.mark.skipif(count_usable_cores() < 2, reason="one core takes turns")


@needs_two_cores
@both_runtimes
def test_training_continues_while_an_evaluation_is_blocked(actors):
    started_file, release_file = Path("began").absolute(), Path("freed").absolute()

    class BlocksEvaluation(toys.Counter):
        """Blocks in a process of a lower priority."""

        def __init__(self):
            super().__init__(length=5)

        def step(self, action):
            while os.nice(0) > niceness and not release_file.exists():
                started_file.touch()
                time.sleep(0.02)
            return super().step(action)

    def callback(metrics):
        if started_file.exists() and not release_file.exists():
            steps.append(metrics["env_steps"])
            if steps[-1] > steps[0] + 500:
                release_file.touch()
        return "eval_return" in metrics

    niceness, steps = os.nice(0), []
    settings = {"eval.every_seconds": 0.1, "cluster.timeout_seconds": 60}
    run = train("run", BlocksEvaluation, settings, seconds=100, actors=actors, callback=callback)
    (line,) = (line for line in read_json_lines(run, "metrics.jsonl") if "eval_return" in line)
    assert line["eval_return"] == run.summary.best_eval_return == 5
    assert line["env_steps"] > line["eval_env_steps"] + 500


@needs_two_cores
@pytest.mark.ray
@pytest.mark.slow
def test_evaluation_restarts_after_its_actor_dies():
    killed, niceness = Path("killed").absolute(), os.nice(0)

    class KillsParent(toys.Counter):
        def step(self, action):
            if os.nice(0) > niceness and not killed.exists():
                killed.touch()
                os.kill(os.getppid(), signal.SIGKILL)
            return super().step(action)

    options = {"seconds": 100, "actors": 1, "callback": lambda metrics: "eval_return" in metrics}
    run = train("run", lambda: KillsParent(5), {"eval.every_seconds": 0.1}, **options)
    assert run.summary.best_eval_return == 5
    assert [loss["part"] for loss in read_json_lines(run, "failures.jsonl")] == ["actor 0"]


@needs_two_cores
def test_background_and_in_process_evaluations_give_the_same_returns():
    results = []
    for background in (True, False):
        settings = {"eval.policy": "vote", "eval.every_seconds": 1, "eval.background": background}
        setup = prepare_setup(None, settings, env="CartPole-v1")
        evaluator = Evaluator(setup, 1)
        evaluator.start_evaluation(
            Weights(3, create_initial_state(*setup[:3]).learner.weights.arrays), 7
        )
        results.append(evaluator.poll_result(bool, timeout=200).returns)
        assert bool(evaluator._worker) == background
        evaluator.close()
    assert results[0] == results[1]


@needs_two_cores
def test_closing_the_evaluator_closes_the_env_of_a_pending_evaluation(monkeypatch):
    started_file, closed, parent_id = (
        Path("began").absolute(),
        Path("closed").absolute(),
        os.getpid(),
    )

    class Blocking(toys.Counter):
        def step(self, action):
            if os.getpid() != parent_id:
                started_file.touch()
                time.sleep(60)
            return super().step(action)

        def close(self):
            if started_file.exists():
                closed.touch()

    monkeypatch.setattr("bathyal.runtime.evaluator._ENV_CLOSE_SECONDS", 30)
    setup = prepare_setup(None, {"eval.every_steps": 100}, env=Blocking)
    evaluator = Evaluator(setup, 1)
    evaluator.start_evaluation(create_initial_state(*setup[:3]).learner.weights, 0)
    wait_until(started_file.exists)
    evaluator.close()
    assert closed.exists()


@needs_two_cores
def test_an_env_that_cannot_be_sent_is_evaluated_in_the_training_process(caplog):
    lock = threading.Lock()
    run = train("run", lambda: lock and toys.Counter(5), {"eval.every_seconds": 99}, steps=1200)
    assert run.summary.best_eval_return == 5
    assert "cannot pickle" in caplog.text


def test_eval_policy_selects_the_head():
    class RewardsAction(toys.Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action), *rest

    env, scores = (lambda: RewardsAction(length=20)), set()
    for head in range(3):
        settings = {"eval.policy": head, "eval.every_episodes": 1, "agent.epsilon_steps": 0}
        run = train(f"run{head}", env, NO_LEARNING | settings, steps=200)
        scores.add(score := run.summary.best_eval_return)
        assert bathyal.evaluate(run, 1, policy=head, env=env).mean_return == score
    assert len(scores) > 1


def test_a_protocol_sets_the_emulator_and_a_cut_game_has_no_normalised_score():
    settings = NO_LEARNING | {"env.protocol": "sticky", "eval.max_steps": 40, "actors.envs": 1}
    run = train("run", "ALE/MontezumaRevenge-v5", settings, steps=32)
    options = run.config.env.kwargs
    assert (options["repeat_action_probability"], options["noop_max"]) == (0.25, 0)
    assert run.summary.rooms_visited == 1
    scores = bathyal.evaluate(run, 1)
    assert (scores.protocol, scores.rooms, scores.cut_episodes) == ("sticky", 1, 1)
    assert scores.human_normalized is None
    assert bathyal.evaluate(run, 1, protocol="noop").protocol == "noop"
    assert [compute_human_normalized_score("pong", score) for score in (-20.7, 14.6)] == [0, 1]


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("atari", {"env.protocol": "stiky"}, "did you mean sticky"),
        ("atari", {"env.protocol": "sticky", "env.kwargs.noop_max": 30}, "one of the two"),
        ("deep-sea", {"env.protocol": "noop"}, "is for Atari"),
        ("deep-sea", {"eval.policy": "best"}, "eval.policy must be mean, vote"),
    ],
)
def test_a_bad_choice_is_named(preset, settings, message):
    with pytest.raises(InputError, match=message):
        prepare_setup(preset, settings)
