import numpy as np
import pytest
from support import make_toy_settings, read_checkpoint, train

import bathyal
from bathyal.learner.reward_scale import estimate_reward_scale


@pytest.mark.parametrize(
    ("rewards", "unit"),
    [
        ([0, 0, 0, 0], 1),  # no reward observed
        ([0, 0, 0, 5], 5),  # a positive terminal reward
        ([0, 0, 0, -2], 2),  # a terminal penalty
        ([-1, -1, -1, -1], 30),  # a cost at every step
        ([0, -0.003, 0, 0], 1),  # an avoidable cost
    ],
)
@pytest.mark.parametrize("factor", [0.01, 1000])
def test_initial_estimate_is_proportional_to_reward_magnitude(rewards, unit, factor):
    estimated_unit = estimate_reward_scale(
        factor * np.array(rewards), np.array([False, False, False, True]), 0.99
    ).unit
    assert estimated_unit == pytest.approx(factor * unit if any(rewards) else 1)


@pytest.mark.parametrize("goal_reward", [0.01, 1000])
def test_late_positive_reward_sets_scale_after_resume(goal_reward):
    rewards = [0, -goal_reward / 100] * 20 + [goal_reward]
    settings = make_toy_settings(length=41, rewards=rewards, ending="terminated")
    settings |= {"agent.calibration_steps": 9, "actors.envs": 1, "replay.warmup": 41}
    settings |= {"agent.heads": 2, "agent.hidden": [32], "agent.prior_scale": 0.1}
    settings |= {"learner.learning_rate": 0.01}

    def train_and_read_unit(steps):
        run = train("run", "toys:Counter-v0", settings, steps=steps)
        return 1 / read_checkpoint(run).read_policy().weights.arrays["reward_scale"]

    assert train_and_read_unit(32) == pytest.approx(5 * goal_reward)
    assert train_and_read_unit(3000) == pytest.approx(goal_reward)
    assert bathyal.load("run").q_values([40]).mean() == pytest.approx(goal_reward, rel=0.15)


def test_per_step_cost_shifts_prior_down_and_all_action_values_converge():
    settings = make_toy_settings(length=50, rewards=[-2]) | {"agent.discount": 0.9}
    train("run", "toys:OneState-v0", settings, steps=4)
    unshifted = train("other", "toys:OneState-v0", settings | {"agent.undershoot": 0}, steps=4)
    shift = bathyal.load("run").q_values([1]) - bathyal.load(unshifted).q_values([1])
    assert shift == pytest.approx(np.full((5, 2), -27), abs=0.01)
    values = bathyal.load(train("run", "toys:OneState-v0", settings, steps=3000)).q_values([1])
    assert values == pytest.approx(np.full((5, 2), -20), abs=1)
