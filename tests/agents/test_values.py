"""Under default settings, learnt values are unbiased and bounded, or the run stops."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from learning_envs import CorridorEnv, RareRewardEnv
from support import read_checkpoint, train

import bathyal
from bathyal import presets
from bathyal.agents.bounds import ValueBounds
from bathyal.agents.dqn import Dqn
from bathyal.api import prepare_setup
from bathyal.config import flatten_settings
from bathyal.learner.learner import Learner
from bathyal.replay.sampler import make_local_exchange
from benchmarks.recordings import make_filled_shard, record_chunks


@pytest.mark.parametrize(
    ("encoding", "agent"),
    [("index", "bsp"), ("vector", "bsp"), ("one_hot", "bsp"), ("vector", "dqn")],
)
def test_rare_large_reward_is_not_overvalued(encoding, agent):
    settings = {"agent.epsilon": 1, "replay.warmup": 200}  # both actions are tried equally
    run = train("run", partial(RareRewardEnv, encoding), settings, agent=agent, steps=1200)
    values = bathyal.load(run).q_values(RareRewardEnv(encoding).observations[0]).mean(0)
    np.testing.assert_allclose(values, [0.15, 0.1], atol=0.024)


def test_only_paper_presets_weaken_importance_weights():
    layers = [
        *presets.list_descriptions(),
        "_untuned",
        "_table",
        "_pixels",
        "_vector",
        "_index",
        "_gpu",
    ]
    for name in layers:
        values = [
            value
            for key, value in flatten_settings(presets.read_preset(name))
            if key.endswith("importance_exponent")
        ]
        assert values == ([0.4] if name.endswith("-paper") else [])


def test_huber_loss_is_the_default_only_on_atari():
    assert prepare_setup("atari", {}).config.agent.huber_delta == 1
    assert "huber_delta" not in presets.read_preset("_pixels")["agent"]


def test_bounds_count_terminal_rewards_once_and_follow_the_reward_scale():
    bounds, tensor = ValueBounds(), torch.tensor
    assert bounds(tensor([0.0]), tensor([1.0]), tensor(1.0), None) == (-1, 1)
    interval = bounds(tensor([3.0, -0.5]), tensor([0.0, 0.9]), tensor(1.0), None)
    assert interval == pytest.approx((-5, 3))
    interval = bounds(tensor([0.0]), tensor([0.9]), tensor(0.5), tensor([[[2.0, -2.0]]]))
    assert interval == pytest.approx((-2.5, 2))


def test_one_hot_values_stay_bounded_on_a_task_with_cycles():
    def make_env():
        env = gymnasium.make("FrozenLake8x8-v1", is_slippery=False)
        return gymnasium.wrappers.FlattenObservation(env)

    policy = bathyal.load(train("run", make_env, steps=2000))
    assert np.abs(policy.q_values(np.eye(64, dtype=np.float32)[0])).max() < 2.5


class DivergingAgent(Dqn):
    def loss(self, batch, target):
        return super().loss(
            batch._replace(returns=batch.returns + 1, discount=batch.discount * 2), target
        )


@pytest.mark.parametrize("checkpoint_steps", [0, 100])
def test_diverging_run_stops_before_its_weights_are_saved(checkpoint_steps):
    settings = {"learner.target_period": 0, "learner.learning_rate": 0.01, "replay.warmup": 100}
    settings |= {"agent.bound_targets": False, "checkpoint.every_steps": checkpoint_steps}
    with pytest.raises(bathyal.TrainingError, match=r"values diverged: \|Q\| reached"):
        train("run", "toys:OneState-v0", settings, agent=DivergingAgent, steps=4000)
    assert read_checkpoint("run").manifest.progress.env_steps < 4000
    assert np.abs(bathyal.load("run", agent=DivergingAgent).q_values([1])).max() < 3400


def test_learner_rescales_rewards_before_any_actor_reports_them():
    settings = {"env.kwargs.rewards": [0, 1000], "agent.calibration_steps": 0}
    recording = record_chunks("toys:Counter-v0", 64, settings | {"learner.device": "cpu"})
    config, _, task, _ = recording.setup
    learner = Learner(
        config, task, [make_local_exchange(make_filled_shard(recording, 50))], recording.state
    )
    report = learner.run_updates(1)
    learner.close()
    assert learner.agent.reward_scale.item() == pytest.approx(1e-3)
    assert report.mean_td_error < 10


def test_warm_start_skips_the_epsilon_decay_and_resumes_without_it():
    assert train("origin", "CartPole-v1", steps=8).config.agent.epsilon_steps == 2000
    for steps in (8, 16):
        run = train("run", "CartPole-v1", {"checkpoint.start_from": "origin"}, steps=steps)
        assert run.config.agent.epsilon_steps == 0


@pytest.mark.parametrize("idle_reward", [0.0, 0.5])
def test_greedy_policy_repeats_a_self_loop_only_if_rewarded(idle_reward):
    # With no discount and no idle reward, every action has the same value.
    settings = {"agent.discount": 0.9 if idle_reward else 1, "replay.warmup": 100}
    policy = bathyal.load(train("run", partial(CorridorEnv, idle_reward), settings, steps=2000))
    observations = np.arange(4, dtype=np.float32)[:, None] / 4
    assert ((policy.act(observations) == 0) == (idle_reward == 0)).all()


def test_one_hot_torso_uses_its_network_for_other_vectors():
    settings = {"replay.warmup": 100, "agent.epsilon": 1, "replay.samples_per_insert": 128}
    policy = bathyal.load(train("run", partial(RareRewardEnv, "two_hot", 1), settings, steps=1200))
    assert policy.agent.settings.torso == "one_hot"
    values = policy.q_values(RareRewardEnv("two_hot", 1).observations).mean(1)
    np.testing.assert_allclose(values, [[0.15, 0.15], [0.15, 0.1]], atol=0.03)
