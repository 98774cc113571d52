import math

import gymnasium
import numpy as np
import pytest
from bsuite.environments.cartpole import CartpoleState
from bsuite.experiments.cartpole_swingup.cartpole_swingup import CartpoleSwingup
from support import NO_LEARNING, make_toy_settings, read_episodes, read_stored_rows, train

import bathyal
from bathyal.api import prepare_setup
from bathyal.policies.evaluation import evaluate

ID = "bathyal/CartpoleSwingup-v0"


def test_swingup_dynamics_and_rewards_match_bsuite():
    rng, rewards, endings = np.random.default_rng(0), set(), set()
    actual = gymnasium.make(ID, min_height=0.5, max_offset=0.5, max_speed=math.inf)
    expected = CartpoleSwingup(height_threshold=0.5, x_reward_threshold=0.5)
    for _ in range(30):
        actual.reset(), expected.reset()
        actual.unwrapped.state = tuple(rng.uniform(-1, 1, 4))
        expected._state = CartpoleState(*actual.unwrapped.state, 0)
        for action in rng.integers(3, size=20).repeat(15):
            (seen, reward, ended, _, _), step = actual.step(action), expected.step(action)
            x, speed, sin, cos, spin = step.observation[0, :5]
            assert seen == pytest.approx([cos, sin, spin, 3 * x, 3 * speed], abs=1e-4)
            assert (reward, ended) == (pytest.approx(step.reward), step.last())
            rewards.add(round(reward, 1)), endings.add(ended)
            if ended:
                break
    assert (rewards, endings) == ({-0.1, 0, 0.9, 1}, {True, False})


@pytest.mark.parametrize(
    ("state", "reward"),
    [
        ((0.08, 0.9, 0.3, -0.9), 1),
        ((0.11, 0, 0, 0), 0),
        ((0, 1.1, 0, 0), 0),
        ((0, 0, 0.33, 0), 0),
        ((0, 0, 0, 1.1), 0),
    ],
)
def test_the_papers_reward_needs_all_four_conditions(state, reward):
    for continuous, rest, push in ((False, 1, 0), (True, [0.0], [-0.5])):
        env = gymnasium.make(ID, continuous=continuous).unwrapped
        env.state = state
        assert env.step(rest)[1] == reward
        env.reset(seed=0)
        assert env.step(push)[1] == (-0.05 if continuous else -0.1)


def test_unreachable_goal_is_refused():
    with pytest.raises(bathyal.InputError, match="the goal is unreachable"):
        prepare_setup("cartpole-swingup", {"env.kwargs.min_height": 1})


def test_a_repeated_action_sums_its_rewards_and_stops_with_the_episode():
    settings = make_toy_settings(NO_LEARNING, length=7, rewards=[1, 2, 3, 4, 5, 6, 7])
    settings |= {"env.action_repeat": 3, "agent.n_step": 1}
    run = train("run", "toys:Counter-v0", settings, steps=120)
    rows = read_stored_rows(run)
    seen = set(zip(rows.obs[:, 0], rows.returns, rows.next_obs[:, 0], strict=True))
    assert seen == {(0, 6, 3), (3, 15, 6), (6, 7, 7)}
    assert {(e["return"], e["length"]) for e in read_episodes(run)} == {("28.0", "3")}
    assert evaluate(run.path, 1).returns == [28]
