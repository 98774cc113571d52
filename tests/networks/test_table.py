import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bathyal
from bathyal.agents.losses import compute_td_errors
from bathyal.api import prepare_setup
from bathyal.envs.task import Task
from bathyal.networks.table import Table


@given(st.integers(0, 1000))
def test_each_entry_moves_along_the_mean_error_of_its_rows(seed):
    rng, table = (
        np.random.default_rng(seed),
        Table(Task(**_FOUR_STATE_TASK), heads=3, step_size=0.25),
    )
    expected = np.zeros((4, 3, 2))
    for _ in range(2):
        states, actions = rng.integers(4, size=9), rng.integers(2, size=9)
        error, mask = rng.normal(size=(9, 3)), rng.random((9, 3)) < 0.6
        for state, head, action in np.ndindex(expected.shape):
            if (rows := (states == state) & (actions == action) & mask[:, head]).any():
                expected[state, head, action] += 0.25 * error[rows, head].mean()
        table.update_entries(
            *map(torch.tensor, (states, actions, error.astype("f"), mask.astype("f")))
        )
    assert table(torch.arange(4)).numpy() == pytest.approx(expected, abs=1e-6)


_FOUR_STATE_TASK = {"kind": "index", "shape": (), "dtype": "int64", "actions": 2, "states": 4}


def train_until_solved(settings):
    settings = {"env.kwargs.size": 30} | settings
    run = bathyal.train("deep-sea", settings=settings, episodes=190, quiet=True)
    return run.summary.solved_at_episode


def test_table_solves_deep_sea_only_with_optimism():
    assert train_until_solved({}) < 120
    assert train_until_solved({"agent.optimism": 0}) is None


def test_preset_table_falls_back_to_mlp_but_explicit_table_is_rejected():
    config = prepare_setup("deep-sea", {}, env="CartPole-v1").config
    assert (config.agent.torso, config.agent.heads) == ("mlp", 20)
    assert prepare_setup("deep-sea", {"agent.torso": "mlp"}).config.learner.batch_size == 128
    assert prepare_setup("deep-sea", {"agent.hidden": [9]}).config.agent.torso == "mlp"
    with pytest.raises(bathyal.InputError, match="table needs Discrete observations"):
        prepare_setup(None, {"agent.torso": "table"}, env="CartPole-v1")


def test_bonus_is_head_disagreement_capped_at_max_bonus():
    q_t = torch.tensor([[[1.0], [1.2]], [[0.0], [6.0]], [[0.0], [6.0]]])
    rows = torch.zeros_like(q_t), torch.zeros(3).long(), torch.zeros(3), torch.tensor([0.5, 0.5, 0])
    bonus = compute_td_errors(*rows, q_t, q_t, None, 2.0) - compute_td_errors(*rows, q_t, q_t, None)
    assert bonus.numpy() == pytest.approx(np.array([[0.05] * 2, [1] * 2, [0] * 2]), abs=1e-6)
