"""Successor Uncertainties and its information gains."""

import numpy as np
import pytest
import torch
from support import on_ray, read_checkpoint, read_full_state, read_stored_rows, train

import bathyal
from bathyal.agents import get_agent_class, information, make_agent
from bathyal.agents.covariance import Covariance, CovarianceSettings, compute_gram_matrix
from bathyal.envs.task import Task
from bathyal.networks.successors import SuccessorTables

TREE_ENV_ID = "bathyal/BinaryTree-v0"


def compute_mean_gain(agent_name, successors, mean, features, **settings):
    """The mean gain over 8 seeds. By default the covariance is I and the noise variance is 1."""
    settings = {"name": agent_name, "prior_variance": 1, "noise_variance": 1} | settings
    task = Task(kind="vector", shape=(1,), dtype="float32", actions=len(successors))
    agent_settings = get_agent_class(agent_name).Settings(features=len(mean), **settings)
    agents = [make_agent(agent_settings, task, seed).requires_grad_(False) for seed in range(8)]
    for agent in agents:
        agent.mean[:, 0] = torch.tensor(mean)
    inputs = [torch.tensor(np.array([x]), dtype=torch.float32) for x in (features, successors)]
    return np.mean([agent.compute_gain(*inputs, None).item() for agent in agents])


@pytest.mark.parametrize(("thesis", "expected"), [(False, 0.0477), (True, 5.0e-5)])
def test_initial_weight_gain_matches_reference_values(thesis, expected):
    settings = {"prior_variance": 1e-4, "noise_variance": 1e-3, "thesis_gain": thesis}
    gain = compute_mean_gain("su-ig1", np.eye(2), [0, 0], [0.6, 0.8], **settings)
    assert gain == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("gap", "correct", "thesis"), [(0, 0.08678, 0), (1, 0.07151, 0.04069), (3, 0.01369, 0.04344)]
)
def test_two_action_gain_matches_reference_values(gap, correct, thesis):
    for thesis_gain, expected in ((False, correct), (True, thesis)):
        gain = compute_mean_gain("su-ig2", np.eye(2), [gap, 0], [1, 0], thesis_gain=thesis_gain)
        assert gain == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("mean", "expected"), [([0, 0], 0.0868), ([0, 0, 0], 0.0992), ([1, 0, 0], 0.0998)]
)
def test_best_action_gain_bound_matches_reference_values(mean, expected):
    w = torch.randn(1, 2_000_000, len(mean), generator=torch.manual_seed(0), dtype=torch.float64)
    best = torch.nn.functional.one_hot((w + torch.tensor(mean)).argmax(2)).double()
    assert information.compute_best_action_gain(best, w[..., 0], 1) == pytest.approx(
        expected, abs=1e-3
    )
    identity = np.eye(len(mean))
    gain = compute_mean_gain("su-ig2", identity, mean, identity[0], posterior_samples=4096)
    assert gain == pytest.approx(expected, abs=5e-3)


def test_posterior_over_q_matches_the_closed_form(monkeypatch):
    def init_with_fixed_features(tables, *arguments):
        original_init(tables, *arguments)
        tables.features.requires_grad_(False)[[0, 2]] = torch.tensor(phi).float().view(2, 8)

    phi = np.eye(4) + np.arange(1, 5) / 10  # of (junction, action), for two junctions
    phi /= np.linalg.norm(phi, axis=1, keepdims=True)
    original_init = SuccessorTables.__init__
    monkeypatch.setattr(SuccessorTables, "__init__", init_with_fixed_features)
    settings = {"env.kwargs": {"size": 2, "mapping_seed": 3}, "replay.warmup": 100}
    settings |= {"agent.features": 4, "agent.discount": 0.9, "agent.n_step": 1, "agent.epsilon": 1}
    settings |= {"agent.prior_variance": 1e-3, "agent.noise_variance": 0.5}
    settings |= {"learner.learning_rate": 3e-3, "learner.target_period": 0}
    run = train("run", TREE_ENV_ID, settings, agent="su", steps=6000)

    first, second = np.random.RandomState(3).binomial(1, 0.5, 2) + np.array([0, 2])
    transitions = np.zeros((4, 4))
    transitions[first, second] = 1
    psi = np.linalg.solve(np.eye(4) - 0.9 * transitions, phi)
    rows = read_stored_rows(run)
    row_features = phi[rows.obs + rows.action]
    sigma = np.linalg.inv(np.eye(4) / 1e-3 + row_features.T @ row_features / 0.5)
    mean = psi @ np.linalg.solve(phi, np.eye(4)[second])

    agent = bathyal.load(run).agent
    index = torch.from_numpy(agent.draw_index(100_000, np.random.default_rng(0)))
    samples = np.hstack([agent.assess(torch.full([100_000], s), index)["sampled"] for s in (0, 2)])
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.02)
    expected = psi @ sigma @ psi.T
    np.testing.assert_allclose(np.cov(samples.T), expected, atol=0.03 * expected.max())


@pytest.mark.parametrize(
    ("env", "agent", "actors"),
    [("Taxi", "su-ig2", 0), on_ray("CartPole-v1", "su", 2), on_ray("ALE/Pong-v5", "su-ig1", 1)],
)
@pytest.mark.slow
def test_covariance_counts_every_row_once_across_a_resume(env, agent, actors):
    settings = {"agent.covariance_decay": 1, "replay.warmup": 200, "actors.envs": 2}
    for steps, actor_count in ((300, 0), (600, actors)):
        run = train("run", env, settings, agent=agent, steps=steps, actors=actor_count)
    evidence = read_checkpoint(run).read_policy().weights.arrays["covariance.evidence"]
    assert evidence.trace() == pytest.approx(len(read_stored_rows(run).action), abs=0.01)
    assert run.summary.learner_steps


@pytest.mark.parametrize("decay", [1, 1 - 1e-5])
def test_the_covariance_stays_positive_definite_over_100_million_rows(decay):
    settings = CovarianceSettings(prior_variance=0.1, noise_variance=1e-4, covariance_decay=decay)
    covariance, rng = Covariance(settings, 16), np.random.default_rng(0)
    directions = rng.random((2, 16), np.float32)  # the features span only these
    for _ in range(2000):
        statistic = compute_gram_matrix(rng.random((5, 2), np.float32) @ directions)
        covariance.add_evidence({name: 10_000 * value for name, value in statistic.items()})
        singular_values = torch.linalg.svdvals(covariance.root.double())
        assert singular_values.min() > 1e-8
        assert singular_values.max() ** 2 == pytest.approx(0.1, rel=1e-3)


def test_covariance_decay_applies_per_row():
    covariance, expected_evidence = (
        Covariance(CovarianceSettings(covariance_decay=0.9), 2),
        np.zeros((2, 2)),
    )
    for feature, row_count in (([1, 0], 7), ([0.6, 0.8], 3)):
        covariance.add_evidence(compute_gram_matrix(np.tile(feature, (row_count, 1))))
        for _ in range(row_count):
            expected_evidence = 0.9 * expected_evidence + np.outer(feature, feature)
    root = covariance.root.numpy()
    np.testing.assert_allclose(
        root @ root.T, np.linalg.inv(np.eye(2) + expected_evidence), atol=1e-6
    )


@pytest.mark.parametrize("env", ["CartPole-v1", "Taxi"])
def test_zero_gain_weight_is_equivalent_to_su(env):
    def collect_rows(agent, **extra):
        settings = {"replay.warmup": 100, "learner.max_grad_norm": 0.1}
        settings |= {f"agent.{key}": value for key, value in extra.items()}
        return read_full_state(train(f"{agent}{extra}", env, settings, agent=agent, steps=600))[2]

    su_rows = collect_rows("su")
    assert collect_rows("su-ig1", gain_weight=0) == collect_rows("su-ig2", gain_weight=0) == su_rows
    assert su_rows not in (
        collect_rows("su-ig1", gain_weight=1e3),
        collect_rows("su-ig2", gain_weight=1e3),
    )


def test_su_explores_every_action_with_vector_observations():
    rows = read_stored_rows(train("run", "toys:OneState-v0", agent="su", steps=400))
    assert np.bincount(rows.action, minlength=2).min() > 150


@pytest.mark.parametrize("agent", ["su", "su-ig1", "su-ig2", "bsp"])
def test_agent_solves_binary_tree_faster_than_random_search(agent):
    run = bathyal.train("binary-tree", agent=agent, episodes=400, out="run", quiet=True)
    assert (run.summary.status, run.summary.best_eval_return) == ("solved", 1)
