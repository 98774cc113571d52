"""Input calibration, and the memory use of calibration and training."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from learning_envs import SensorEnv
from support import train
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Sampled

import bathyal
from bathyal.agents import make_agent
from bathyal.api import prepare_setup
from bathyal.driver.preview import format_plan
from bathyal.envs.task import Task
from bathyal.networks import inputs
from bathyal.settings import capacity


@pytest.mark.parametrize(("unit", "is_late"), [(1e-8, False), (1e6, True), (1e-8, True)])
def test_agent_learns_from_features_of_any_magnitude(unit, is_late):
    settings = {"replay.warmup": 100, "agent.epsilon_steps": 200}
    run = train("run", partial(SensorEnv, unit, is_late), settings, steps=1500)
    for correct_action in (0, 1):
        values = bathyal.load(run).q_values(
            SensorEnv(unit, is_late).make_observation(correct_action, is_late)
        )
        np.testing.assert_allclose(values.mean(0)[correct_action], 1, atol=0.15)
        assert values.mean(0).argmax() == correct_action


def test_calibration_outlier_does_not_scale_other_inputs_to_zero():
    module = inputs.Inputs(Task(kind="vector", shape=(1,), dtype="float32", actions=2), True)
    module.calibrate(torch.tensor([[0.0], [1.0]] * 100 + [[1e9]]))
    low, high, outlier, extreme = module(torch.tensor([[0.0], [1.0], [1e9], [3e38]]))
    assert high - low > 0.04
    assert high < outlier < extreme < 100


class MaxFloatTensorTracker(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.element_count = max(self.element_count, result.numel())
        return result


def test_calibration_converts_one_block_at_a_time_and_gets_the_same_result(monkeypatch):
    env = partial(Sampled, Box(0, 255, (48, 64, 3), np.uint8), Discrete(2))
    config, _, task, _ = prepare_setup(None, {}, env=env)
    frames = torch.randint(256, (64, *task.shape), dtype=torch.uint8)
    weights = []
    for block_elements in (frames.numel(), frames.numel() // 16):
        monkeypatch.setattr(inputs, "_BLOCK_ELEMENTS", block_elements)
        agent = make_agent(config.agent, task)
        torch.manual_seed(0)
        with torch.no_grad(), MaxFloatTensorTracker() as tracker:
            agent.calibrate(frames)
        assert tracker.element_count <= block_elements
        weights.append(agent.copy_weights())
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(agent.inputs.centre[0], frames.float().mean(0).permute(2, 0, 1))


def test_memory_check_counts_the_covariance(monkeypatch):
    env = partial(Sampled, Box(0, 1, (2,)), Discrete(500))
    assert "covariance 0.19" in format_plan(prepare_setup(None, {}, env=env, agent="ube", actors=0))
    monkeypatch.setattr(capacity, "get_usable_memory", lambda: 150 * 2**20)
    with pytest.raises(bathyal.InputError, match=r"covariance 0\.19.*lower agent\.hidden"):
        prepare_setup(None, {}, env=env, agent="ube", actors=0)
    prepare_setup(None, {"agent.hidden": [8]}, env=env, agent="ube", actors=0, steps=100)


@pytest.mark.parametrize("agent", ["bsp", "dqn", "su"])
def test_error_for_huge_discrete_space_suggests_multidiscrete(agent):
    with pytest.raises(bathyal.InputError, match="into a MultiDiscrete of small factors"):
        prepare_setup(None, {}, env=partial(Sampled, Discrete(10**9), Discrete(2)), agent=agent)
