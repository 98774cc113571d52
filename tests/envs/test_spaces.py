import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import BANDIT, train
from toys import Aim, Sampled

import bathyal
from bathyal import InputError
from bathyal.agents import AGENTS, get_agent_class


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (Discrete(5, start=-2), "index"),
        (Box(-1, 1, ()), "vector"),
        (Box(-1e4, 1e4, (3,), np.float64), "vector"),
        (Box(-5, 5, (2, 3), np.int16), "vector"),
        (Box(0, 1, (4,), bool), "vector"),
        (Box(0, 255, (7, 7, 3), np.uint8), "vector"),
        (Box(0, 255, (40, 36), np.uint8), "pixels"),
        (Box(0, 255, (48, 40, 3), np.uint8), "pixels"),
        (Box(0, 1, (2, 36, 36), np.float32), "pixels"),
    ],
    ids=str,
)
def test_any_box_or_discrete_space_learns_the_rewarded_action(space, kind):
    space.seed(0)
    policy = bathyal.load(
        train("run", lambda: Sampled(space, Discrete(3, start=-1)), BANDIT, steps=400)
    )
    assert policy.task.kind == kind
    assert policy.q_values(space.sample()).shape == (policy.agent.settings.heads, 3)
    assert policy.act(space.sample()) == -1
    assert policy.act(space.sample(), action_mask=[0, 0, 1]) == 1


@pytest.mark.parametrize("agent", [name for name in AGENTS if not get_agent_class(name).continuous])
def test_every_agent_learns(agent):
    env = lambda: Sampled(Discrete(4, seed=0), Discrete(3))  # noqa: E731
    values = bathyal.load(train("run", env, BANDIT, agent=agent, steps=1600)).q_values(2)
    np.testing.assert_allclose(values.mean(0), [1, 0, 0], atol=0.1)


def test_continuous_actions_stay_in_bounds_and_reach_the_optimum():
    settings = {"replay.warmup": 100, "agent.value_limit": 2, "agent.discount": 0}
    run = train("run", Aim, settings, agent="d4pg", steps=2000)
    action = bathyal.load(run).act([0.0])
    assert Aim().action_space.contains(action)
    np.testing.assert_allclose(action, Aim.BEST, atol=0.3)


def own_torso(shape):
    return torch.nn.Sequential(torch.nn.Linear(*shape, 9), torch.nn.Tanh())


def test_a_torso_can_be_an_import_path():
    run = train(
        "run", "FrozenLake-v1", BANDIT | {"agent.torso": "test_spaces:own_torso"}, steps=100
    )
    assert bathyal.load(run).agent.network.torso[0][0].weight.shape == (9, 16)


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [
        ([[1, 2]], None, "shape"),
        (16, None, "outside"),
        (1.5, None, "int64"),
        (1, [0] * 4, "mask"),
        (1, [0, 1, 2, 3], "mask"),
    ],
)
def test_policy_refuses_invalid_observations_and_masks(observation, mask, message):
    policy = bathyal.load(train("run", "FrozenLake-v1", steps=10))
    with pytest.raises(InputError, match=message):
        policy.act(observation, mask)
