"""Which of a run's weights are used, and what earlier formats' weights still do."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import BANDIT, TESTS, read_checkpoint, train
from toys import Panel, run_episode

import bathyal
from bathyal import InputError


def test_best_or_last_weights_can_be_chosen_everywhere():
    class DecliningRewards(Panel):
        """Each new copy has lower rewards, so the first evaluation is the best."""

        copy_count = 0

        def __init__(self):
            DecliningRewards.copy_count += 1
            self.cost = 100.0 * DecliningRewards.copy_count

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - self.cost, *rest

    settings = BANDIT | {"eval.every_steps": 128, "eval.background": False, "eval.episodes": 1}
    run = train("run", DecliningRewards, settings, steps=384)
    best, last = (bathyal.load(run, weights=choice) for choice in ("best", "last"))
    assert 0 < best.learner_steps < last.learner_steps == run.summary.learner_steps
    assert "the best evaluated weights" in repr(bathyal.load(run))
    for policy in (best, last):
        choice = policy.weights
        scores = bathyal.evaluate(run, 1, env=DecliningRewards, weights=choice)
        assert (scores.weights, scores.learner_steps) == (choice, policy.learner_steps)
        successor = train(choice, DecliningRewards, steps=4, start_from=run, weights=choice)
        assert successor.config.checkpoint.start_weights == choice
        expected = policy.agent.network.first.weight
        assert bathyal.load(successor).agent.network.first.weight.equal(expected)
    assert (
        train("default", DecliningRewards, steps=4, start_from=run).config.checkpoint.start_weights
        == "best"
    )
    with pytest.raises(InputError, match="has no best weights"):
        bathyal.load("default", weights="best")


def test_a_format_3_run_keeps_its_layout_and_values_and_resumes():
    shutil.copytree(TESTS / "data/format-3-stacked", "run")
    policy = bathyal.load("run")
    values = policy.q_values({"time": [[0], [1]], "cue": [1, 0]})
    released = [[80.092476, 48.819706, -81.047096], [14.503746, -4.465486, -67.011826]]
    np.testing.assert_allclose(values, released, rtol=1e-5)
    assert run_episode(policy, Panel()) <= 6  # which the masked action alone could exceed
    with pytest.raises(InputError, match="load its run directory"):
        bathyal.load("run/checkpoints/000002/last.safetensors").start_episode()

    policy.export("policy.onnx")
    model = onnx.load("policy.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata.items() >= {"action_repeat": "2", "frame_stack": "2", "weights": "best"}.items()
    assert model.ir_version == 8

    run = bathyal.train("run/config.toml", out="run", steps=160, quiet=True)
    assert run.summary.env_steps == 160
    assert read_checkpoint(run).read_policy().task == policy.task
    with pytest.raises(InputError, match="pass the env's mask"):
        bathyal.load(run).start_episode().act(Panel().reset()[0])
    assert max(bathyal.evaluate(run, 20).returns) <= 6


RELEASED_AGENTS = "bsp bs bsr dqn su su-ig1 su-ig2 noisy dropout ucb bdqn ube d4pg"


@pytest.mark.parametrize("agent", RELEASED_AGENTS.split())
def test_every_agents_format_3_run_keeps_its_values_and_resumes(agent):
    """The archive has a 64-step run of each agent, and the values that its release computed."""
    shutil.unpack_archive(TESTS / "data/format-3-agents.zip")
    expected = json.loads(Path("expected.json").read_text())[agent]
    policy = bathyal.load(agent)
    values = policy.q_values(expected["observation"])
    np.testing.assert_allclose(values, expected["q_values"], rtol=1e-4, atol=1e-5)
    summary = bathyal.train(f"{agent}/config.toml", out=agent, steps=96, quiet=True).summary
    assert summary.env_steps == 96
    assert summary.learner_steps > policy.learner_steps > 0
