import gymnasium
import numpy as np
import pytest
from bsuite.environments.deep_sea import DeepSea as BsuiteDeepSea
from support import NO_LEARNING, on_ray, read_episodes, read_stored_rows, train

import bathyal
from bathyal.policies.evaluation import evaluate

ID = "bathyal/DeepSea-v0"


def right_actions(size, mapping_seed):
    return np.random.RandomState(mapping_seed).binomial(1, 0.5, (size, size))


def run_actions(actions, seed=0, **kwargs):
    env = gymnasium.make(ID, size=len(actions), **kwargs)
    env.reset(seed=seed)
    return [env.step(action) for action in actions]


def score(steps):
    return sum(step[1] for step in steps)


@pytest.mark.parametrize("mapping_seed", [0, 42])
def test_deep_sea_dynamics_and_rewards_match_bsuite(mapping_seed):
    best = right_actions(12, mapping_seed).diagonal()
    plans = [best, [0] * 12, [1] * 12, *np.random.default_rng(0).integers(2, size=(50, 12))]
    for seed, actions in enumerate(plans):
        expected = BsuiteDeepSea(12, mapping_seed=mapping_seed)
        expected.reset()
        actual = run_actions(actions, seed, mapping_seed=mapping_seed)
        for action, (cell, reward, terminated, truncated, _) in zip(actions, actual, strict=True):
            step = expected.step(action)
            assert (reward, terminated, truncated) == (step.reward, step.last(), False)
            assert np.flatnonzero(step.observation).tolist() == ([] if terminated else [cell])
        assert (score(actual) == pytest.approx(0.99)) == (list(actions) == list(best))


def test_stochastic_moves_fail_at_the_stated_rate():
    best = right_actions(10, 42).diagonal()
    ends = [run_actions(best, seed, stochastic=True)[-1] for seed in range(1000)]
    rewards = [reward for _, reward, _, _, info in ends if info["is_success"]]
    assert len(rewards) / 1000 == pytest.approx(0.9**9, abs=0.04)
    assert (np.mean(rewards), np.std(rewards)) == pytest.approx((1, 1), abs=0.15)


@pytest.mark.parametrize(("actors", "torso"), [(0, "mlp"), on_ray(2, "table")])
@pytest.mark.slow
def test_actors_and_evaluation_share_one_action_map_and_bsp_solves_it(actors, torso):
    settings = {"env.kwargs.size": 14, "env.kwargs.mapping_seed": 7, "stop.when_solved": False}
    settings["agent.torso"] = torso
    run = bathyal.train("deep-sea", settings=settings, episodes=400, actors=actors, quiet=True)
    rows, episodes = read_stored_rows(run), read_episodes(run)
    right_move_rewards = ~np.isin(rows.returns, [0])
    assert np.array_equal(right_move_rewards, rows.action == right_actions(14, 7).ravel()[rows.obs])
    found = np.array([float(episode["return"]) == pytest.approx(0.99) for episode in episodes])
    winners = {
        episode["actor"] for episode, is_success in zip(episodes, found, strict=True) if is_success
    }
    assert len(winners) == max(actors, 1)
    solved = found.cumsum() * 10 > np.arange(1, 401)
    assert (run.summary.status, run.summary.solved_at_episode) == ("solved", solved.argmax() + 1)
    assert evaluate(run.path, 3).returns == pytest.approx([0.99] * 3)


def test_epsilon_greedy_finds_nothing_in_the_same_budget():
    settings = {"env.kwargs.size": 14, "env.kwargs.mapping_seed": 7}
    run = bathyal.train("deep-sea", agent="dqn", settings=settings, episodes=400, quiet=True)
    assert (run.summary.status, run.summary.solved_at_episode) == ("finished", None)


def test_a_run_stops_once_solved():
    settings = NO_LEARNING | {"env.kwargs.size": 2, "stop.when_solved": True}
    assert train("run", ID, settings, steps=10_000).summary.env_steps < 1000
