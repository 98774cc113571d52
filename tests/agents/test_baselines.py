"""The behaviour specific to each baseline, and resuming for every agent."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support import get_env_id, read_full_state, read_stored_rows, train

import bathyal
from bathyal.agents import AGENTS, make_agent
from bathyal.agents.d4pg import project_distribution
from bathyal.api import prepare_setup

FAST_SETTINGS = {"replay.warmup": 100, "agent.n_step": 1}
TREE_ENV_ID = "bathyal/BinaryTree-v0"


def make_untrained_agent(env, agent, settings=None):
    config, _, task, _ = prepare_setup(None, settings or {}, env=env, agent=agent)
    return make_agent(config.agent, task).requires_grad_(False)


def test_binary_tree_rewards_exactly_one_action_sequence():
    env, rewarded_sequences = gymnasium.make(TREE_ENV_ID, size=3, mapping_seed=5).unwrapped, []
    check_env(env, skip_render_check=True)
    for actions in np.ndindex(2, 2, 2):
        env.reset()
        for junction, action in enumerate(actions):
            state, reward, terminated, *_ = env.step(action)
            assert terminated == (state != 2 * junction + 2 or state == 6)
            if terminated:
                break
        rewarded_sequences += [actions] * int(reward)
    assert rewarded_sequences == [tuple(np.random.RandomState(5).binomial(1, 0.5, 3))]


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_resumes_with_its_full_state(agent):
    before = read_full_state(train("run", get_env_id(agent), FAST_SETTINGS, agent=agent, steps=200))
    assert (
        read_full_state(train("run", get_env_id(agent), FAST_SETTINGS, agent=agent, steps=200))
        == before
    )
    resumed = train("run", get_env_id(agent), FAST_SETTINGS, agent=agent, steps=300)
    assert resumed.summary.learner_steps > before[0] > 0


@pytest.mark.parametrize(("env", "observation"), [("CartPole-v1", [0.1, -1, 0, 2]), ("Taxi", 7)])
def test_noisy_forward_pass_matches_explicitly_sampled_weights(env, observation):
    agent, inputs = (
        make_untrained_agent(env, "noisy", {"agent.hidden": [5]}),
        torch.tensor([observation]),
    )
    index = torch.from_numpy(agent.draw_index(1, np.random.default_rng(0)))
    factors = (index[0].sign() * index[0].abs().sqrt()).split(agent.network.noise_sizes)
    y = inputs if inputs.ndim == 2 else torch.eye(500)[inputs]
    for layer, input_noise, output_noise in zip(
        agent.network.layers, factors[::2], factors[1::2], strict=True
    ):
        weight = layer.weight + layer.weight_spread * torch.outer(input_noise, output_noise)
        values = y @ weight + layer.bias + layer.bias_spread * output_noise
        y = values.relu()
    torch.testing.assert_close(agent.assess(inputs, index)["q"][:, 0], values)


def test_dropout_samples_vary_and_average_to_the_deterministic_output():
    agent = make_untrained_agent(
        "CartPole-v1", "dropout", {"agent.hidden": [8], "agent.keep_prob": 0.5}
    )
    index = torch.from_numpy(agent.draw_index(50_000, np.random.default_rng(0)))
    samples = agent.assess(torch.ones(50_000, 4), index)["q"]
    assert samples.std(0).min() > 0.1
    torch.testing.assert_close(
        samples.mean(0), agent.q_values(torch.ones(1, 4))[0], atol=0.03, rtol=0
    )


def test_ucb_learns_the_bonus_of_the_true_counts():
    settings = FAST_SETTINGS | {"env.kwargs.size": 30, "agent.discount": 0, "agent.bonus_scale": 10}
    run = train("run", TREE_ENV_ID, settings | {"agent.epsilon": 1}, agent="ucb", steps=4000)
    policy, visits = bathyal.load(run), np.bincount(read_stored_rows(run).obs, minlength=61)
    assert policy.agent.visits.tolist() == visits.tolist()
    for state in (0, 2, 4):
        np.testing.assert_allclose(policy.q_values(state), 10 / visits[state] ** 0.5, rtol=0.15)


def test_bdqn_accumulates_evidence_per_action():
    settings = {"replay.warmup": 1000, "agent.hidden": [6]}  # no update changes the features
    run = train("run", "CartPole-v1", settings, agent="bdqn", steps=400)
    agent, rows = bathyal.load(run).agent, read_stored_rows(run)
    features = agent.network.compute_features(agent.inputs(torch.from_numpy(rows.obs))).double()
    for action, evidence in enumerate(agent.covariance.evidence):
        action_features = features[rows.action == action]
        torch.testing.assert_close(
            evidence, action_features.T @ action_features, rtol=1e-4, atol=1e-4
        )


def test_bsr_rejects_the_table_torso():
    with pytest.raises(bathyal.InputError, match="torso=table has none"):
        make_untrained_agent("FrozenLake-v1", "bsr", {"agent.torso": "table"})


@pytest.mark.parametrize("n_step", [1, 3])
def test_ube_sums_local_variances_with_the_discount_squared(n_step):
    settings = FAST_SETTINGS | {"agent.discount": 0.8, "agent.freeze_covariance": True}
    settings |= {"agent.n_step": n_step}
    settings |= {"agent.hidden": [8], "agent.prior_variance": 1, "learner.target_period": 0}
    settings |= {"learner.learning_rate": 0.01, "env.kwargs.rewards": [0]}
    agent = bathyal.load(train("run", "toys:OneState-v0", settings, agent="ube", steps=6000)).agent
    notes = agent.assess(torch.ones(1, 1), torch.zeros(1))
    local_variance = notes["features"].square().sum().item()
    np.testing.assert_allclose(notes["variance"], local_variance / (1 - 0.8**2), rtol=0.05)


def test_projection_preserves_mass_and_mean_and_clips_to_the_support():
    values, mass = torch.tensor([[-5, 0.25, 1.0]]), torch.tensor([[0.2, 0.4, 0.4]])
    torch.testing.assert_close(
        project_distribution(values, mass, 1), torch.tensor([[0.2, 0.3, 0.5]])
    )
