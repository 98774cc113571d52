import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import both_runtimes, make_child_environment, read_stored_rows, read_summary, train
from toys import Sampled

import bathyal
from bathyal.agents.bsp import BootstrapWithPriors, PriorSettings
from bathyal.envs.deep_sea import make_action_map
from bathyal.utils import user_code

SHORT_RUN = {"replay.warmup": 40, "learner.batch_size": 16, "replay.samples_per_insert": 8}


@pytest.fixture(autouse=True)
def empty_code_registry(monkeypatch):
    monkeypatch.setattr(user_code, "_registered_code", {})


@both_runtimes
def test_non_importable_objects_reach_every_worker(actors):
    class FixedActionAgent(BootstrapWithPriors):
        class Settings(PriorSettings):
            fixed_action: int = 0

        def choose(self, notes, index, situation, rng):
            return np.full(len(index), self.settings.fixed_action)

    code = {"agent": FixedActionAgent, "prior": lambda observation: [0, 0, 50]}
    code["torso"] = lambda shape: torch.nn.Linear(*shape, 7)
    env = lambda: Sampled(Box(0, 1, (2,)), Discrete(3))  # noqa: E731
    run = train("run", env, SHORT_RUN | {"agent.fixed_action": 1}, steps=200, actors=actors, **code)
    assert run.summary.learner_steps
    assert ",0.0,5\n" in Path("run/episodes.csv").read_text()
    assert ",1.0,5\n" not in Path("run/episodes.csv").read_text()
    user_code._registered_code.clear()  # as in a new process
    with pytest.raises(bathyal.InputError, match="pass it again as agent="):
        bathyal.load(run)
    assert bathyal.load(run, **code).act([0, 0]) == 2
    with pytest.raises(bathyal.InputError, match="one fixed function"):
        bathyal.load(run, prior=lambda observation: [50, 0, 0])


def test_objects_with_the_same_name_do_not_collide_and_a_run_resumes_with_a_new_copy():
    def make_prior(value):
        return lambda observation: [value, 0]

    def train_and_load(out, prior, steps=4):
        return bathyal.load(train(out, "CartPole-v1", steps=steps, prior=prior))

    high, low = train_and_load("high", make_prior(900)), train_and_load("low", make_prior(-900))
    chained = train_and_load("third", train_and_load("second", low.q_values).q_values)
    policies = (
        high,
        low,
        chained,
        bathyal.load("high"),
        train_and_load("high", make_prior(900), steps=8),
    )
    assert [policy.act([0] * 4) for policy in policies] == [0, 1, 1, 0, 0]


def test_torso_may_call_view_on_its_feature_maps():
    class ViewTorso(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = torch.nn.Conv2d(3, 2, 9, 9)

        def forward(self, x):
            return self.convolution(x).view(len(x), -1)

    torso, space = ViewTorso(), Box(0, 255, (36, 36, 3), np.uint8)
    initial_weight = torso.convolution.weight.clone()
    run = train("run", lambda: Sampled(space, Discrete(2)), SHORT_RUN, steps=80, torso=torso)
    assert not torch.equal(
        bathyal.load(run).agent.network.torso[0].convolution.weight, initial_weight
    )
    assert torch.equal(torso.convolution.weight, initial_weight)


def test_a_good_prior_speeds_learning_and_a_wrong_one_is_overcome():
    right_actions = np.r_[make_action_map(10, 42, axes=2).ravel(), 0]

    def count_episodes_to_solve(prior_value):
        prior = (
            (lambda cell: prior_value * (np.arange(2) == right_actions[cell]))
            if prior_value
            else None
        )
        run = bathyal.train("deep-sea", torso="mlp", prior=prior, episodes=400, quiet=True)
        return run.summary.solved_at_episode

    assert 3 * count_episodes_to_solve(2) < count_episodes_to_solve(0) < 400
    assert count_episodes_to_solve(-0.5)


@pytest.mark.parametrize("prior", [lambda x: [1], lambda x: [np.nan, 0], lambda x: x["speed"]])
def test_invalid_prior_is_reported_before_any_file_is_written(prior):
    with pytest.raises(bathyal.InputError, match="a finite value for each of 2 actions"):
        train("run", "CartPole-v1", prior=prior)
    assert not Path("run/config.toml").exists()


@both_runtimes
def test_callback_receives_metrics_and_stops_the_run(actors):
    received_metrics = []

    def callback(metrics):
        received_metrics.append(metrics)
        return "eval_return" in metrics

    settings = {"eval.every_seconds": 1.5, "eval.episodes": 1}
    run = train("run", "CartPole-v1", settings, steps=10**9, actors=actors, callback=callback)
    assert (run.summary.status, run.summary.best_eval_return) == (
        "stopped",
        received_metrics[-1]["eval_return"],
    )
    assert 0 < received_metrics[-1]["env_steps"] <= run.summary.env_steps


def test_callback_error_is_raised_after_the_run_is_saved():
    with pytest.raises(ZeroDivisionError):
        train("run", "CartPole-v1", steps=10**9, callback=lambda metrics: 1 / 0)
    steps = read_summary("run")["env_steps"]
    assert train("run", "CartPole-v1", steps=1).summary.env_steps == steps > 0


def test_evaluation_ends_for_a_printing_env_registered_in_a_script():
    script = """
import gymnasium, bathyal, toys
class PrintingEnv(toys.OneState):
    def step(self, action):
        self.count == 3 and print("step three")
        return super().step(action)
gymnasium.register("PrintingEnv-v0", PrintingEnv)
settings = {"eval.every_seconds": 99, "eval.max_seconds": 1e-6, "eval.episodes": 1}
run = bathyal.train(env="PrintingEnv-v0", steps=1100, settings=settings)
assert (run.summary.best_eval_return, run.config.agent.redraw_steps) == (1000, 1000)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], env=make_child_environment(), capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    assert b"step three" in result.stdout
    assert b"cut off after 1,000 steps" in result.stderr


def test_prior_function_may_use_arbitrary_torch_operations():
    @torch.inference_mode()
    def compute_prior(observation):
        return [torch.tensor(observation).sum().item(), 0, 0]  # cannot be captured

    env = lambda: Sampled(Box(0, 1, (2,)), Discrete(3))  # noqa: E731
    rows = read_stored_rows(train("run", env, SHORT_RUN, steps=100, prior=compute_prior))
    np.testing.assert_allclose(rows.fields["guide"][:, 0, 0], rows.obs.sum(1), rtol=1e-5)
