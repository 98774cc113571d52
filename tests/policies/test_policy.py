"""A saved policy, in Python and as ONNX."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from support import TESTS, get_env_id, run_cli, train
from toys import Sampled

import bathyal
from bathyal import InputError
from bathyal.agents import AGENTS
from bathyal.agents.rules import select_actions
from bathyal.envs.parts import is_text, iterate_leaf_spaces

SHORT = {"replay.warmup": 32, "learner.batch_size": 16, "replay.samples_per_insert": 4}
SHORT |= {"agent.calibration_steps": 32, "actors.envs": 2}
SCREEN = Box(0, 255, (40, 36, 3), np.uint8)
SPACES = {
    "doubles": Box(-5, 5, (2, 3), np.float64),
    "index": Discrete(7, start=-2),
    "pixels": SCREEN,
    "dict": Dict(
        screen=SCREEN,
        mission=Text(5),
        body=Tuple([MultiDiscrete([2, 3], start=[4, -1]), Box(0, 9, ()), MultiBinary(2)]),
    ),
    "one part": Dict(screen=Box(0, 255, (2, 40, 36, 3), np.uint8)),
}


def train_on_space(space, settings=None, **options):
    space.seed(0)
    env = lambda: Sampled(space, Discrete(3, start=-1))  # noqa: E731
    return train("run", env, SHORT | (settings or {}), steps=128, **options)


def sample_observations(space, count):
    observations = [space.sample() for _ in range(count)]
    return observations, concatenate(space, observations, create_empty_array(space, count))


def export_session(policy):
    policy.export("policy.onnx")
    assert str(TESTS.parent).encode() not in Path("policy.onnx").read_bytes()
    return onnxruntime.InferenceSession("policy.onnx")


def assert_agrees(session, feed, policy, observations, **mask):
    action, values = session.run(["action", "q_values"], feed | mask)
    np.testing.assert_allclose(values, policy.q_values(observations), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(action, policy.act(observations, **mask), atol=1e-5)


@pytest.mark.parametrize("name", SPACES)
def test_batches_and_the_export_agree_with_single_observations(name):
    space = SPACES[name]
    policy = bathyal.load(train_on_space(space), policy="vote")
    session = export_session(policy)
    for count in (1, 9):
        observations, batch = sample_observations(space, count)
        for inputs in (observations, batch):
            assert policy.act(inputs).tolist() == list(map(policy.act, observations))
            single_values = list(map(policy.q_values, observations))
            np.testing.assert_allclose(policy.q_values(inputs), single_values, rtol=1e-4, atol=1e-4)
        feed = {}
        for path in (path for path, leaf in iterate_leaf_spaces(space) if not is_text(leaf)):
            value = batch
            for key in path:
                value = value[key]
            feed[".".join(map(str, ("observation", *path)))] = value
        assert_agrees(session, feed, policy, batch)


@pytest.mark.parametrize("agent", sorted(AGENTS.keys() - {"bs", "bsr", "su-ig1", "bdqn"}))
def test_every_kind_of_agent_exports(agent):
    policy = bathyal.load(train("run", get_env_id(agent), SHORT, agent=agent, steps=128))
    observations, _ = gymnasium.make_vec(get_env_id(agent), 4, "sync").reset(seed=0)
    assert_agrees(export_session(policy), {"observation": observations}, policy, observations)


def test_the_export_takes_masks_and_a_prior_functions_values():
    prior_function = lambda state: np.arange(6) * (state % 3)  # noqa: E731
    policy = bathyal.load(train("run", "Taxi", SHORT, steps=128, prior=prior_function), policy=1)
    states, legal = np.arange(6), np.eye(6, dtype=bool) | np.eye(6, k=1, dtype=bool)
    feed = {"observation": states, "prior": np.float32([prior_function(state) for state in states])}
    assert_agrees(export_session(policy), feed, policy, states, action_mask=legal)
    assert legal[states, policy.act(states, legal)].all()


def test_a_torso_that_fixes_the_batch_size_writes_no_file():
    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    policy = bathyal.load(train_on_space(Box(0, 1, (2,)), torso=Counting(2, 4)))
    with pytest.raises(InputError, match="torso"):
        policy.export("policy.onnx")
    assert not Path("policy.onnx").exists()


def test_the_command_exports_a_run_of_the_first_format():
    shutil.copytree(TESTS / "data/format-1", "run")
    assert "input observation: int64 [batch]" in run_cli("export", "run").stdout
    session, states = onnxruntime.InferenceSession("run/policy.onnx"), np.arange(16)
    assert_agrees(session, {"observation": states}, bathyal.load("run"), states)
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        bathyal.load("run").export("run/config.toml")


def test_mean_vote_and_head_rules_select_different_actions():
    agent = bathyal.load(train_on_space(Box(0, 1, (1,)))).agent
    values = [[9, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 2], [0, 0, 2], [0, 1, 0]]
    agent.q_values = lambda x: torch.tensor([values], dtype=torch.float32)

    def choose_action(rule, mask=None):
        observation = np.zeros((1, 1), np.float32)
        return select_actions(agent, observation, mask and np.array([mask], bool), rule).item()

    assert [choose_action(rule) for rule in ("mean", "vote", 3)] == [0, 1, 2]
    assert [choose_action(rule, [0, 1, 1]) for rule in ("mean", "vote", 3)] == [2, 1, 2]
    values.pop()
    assert choose_action("vote") == 2  # of the two with two votes, it has the higher mean


def test_a_batch_larger_than_one_pass_keeps_its_order_and_masks():
    policy, rng = bathyal.load(train_on_space(Box(0, 1, (2,)))), np.random.default_rng(0)
    batch, expected = rng.random((9000, 2)), rng.integers(3, size=9000)
    np.testing.assert_array_equal(policy.act(batch, np.eye(3)[expected]), expected - 1)
    np.testing.assert_allclose(policy.q_values(batch)[-1], policy.q_values(batch[-1]), atol=1e-5)


def test_bad_input_is_named():
    run = train_on_space(Box(0, 1, (2,)))
    for observation in ([0, 0, 0], np.zeros((2, 2, 2)), np.zeros((0, 2)), ["a", "b"], [0, np.nan]):
        with pytest.raises(InputError, match="observation"):
            bathyal.load(run).act(observation)
    for rule, message in (
        (5, r"in \[0, 4\]"),
        ("best", "mean, vote"),
        (-1, "from 0"),
        (True, "from 0"),
    ):
        with pytest.raises(InputError, match=message):
            bathyal.load(run, policy=rule)
    with pytest.raises(InputError, match="policy=5 is out of range"):
        train_on_space(Box(0, 1, (2,)), {"eval.policy": 5})
