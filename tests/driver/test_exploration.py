from collections import Counter
from functools import partial
from itertools import permutations
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from support import (
    NO_LEARNING,
    both_runtimes,
    read_episodes,
    read_json_lines,
    read_stored_rows,
    train,
)

import bathyal
from bathyal.actors.exploration_monitor import compute_head_metrics

ONE_ENV = {"actors.envs": 1, "agent.n_step": 1}


def read_visits(run):
    lines = np.loadtxt(Path(run) / "visits.csv", int, delimiter=",", skiprows=1, ndmin=2)
    return {(row, column): count for row, column, count in lines.tolist()}


def test_head_metrics_match_their_definitions():
    rng = np.random.default_rng(0)
    prior, action_mask = rng.normal(size=(20, 5, 4)), rng.random((20, 4)) < [2, 0.5, 0.5, 0.5]
    values = 0.3 * prior + rng.normal(size=(20, 1, 4))  # a term common to all heads is ignored
    greedy_actions = np.where(action_mask[:, None], values, -np.inf).argmax(2)
    assert compute_head_metrics(values, prior, action_mask) == pytest.approx(
        {
            "disagreement": np.mean(
                [a != b for row in greedy_actions for a, b in permutations(row, 2)]
            ),
            "value_spread": values.std(1).mean(),
            "prior_share": 0.3,
        }
    )
    assert compute_head_metrics(prior * 100, prior, None)["prior_share"] == pytest.approx(0.01)


@both_runtimes
@pytest.mark.slow
def test_visit_counts_match_replay_across_a_resume(actors):
    settings = {"env.kwargs.size": 8, "stop.when_solved": False}
    for episodes in (4, 150):
        run = bathyal.train(
            "deep-sea", settings=settings, episodes=episodes, actors=actors, out="run", quiet=True
        )
    rows, summary, episode_rows = read_stored_rows(run), run.summary, read_episodes(run)
    assert summary.states_visited == len({*rows.obs, *rows.next_obs})
    assert summary.first_reward_step == next(
        int(episode["env_steps"]) for episode in episode_rows if float(episode["return"]) > 0
    )
    visits, stored_visits = read_visits(run), Counter(divmod(int(cell), 8) for cell in rows.obs)
    assert visits[0, 0] - stored_visits[0, 0] in (1, 2)  # each process ended just after a reset
    assert {**visits, (0, 0): 0} == {**stored_visits, (0, 0): 0}
    last_metrics = read_json_lines(run, "metrics.jsonl")[-1]
    recent_returns = [
        float(episode["return"]) for episode in episode_rows[4:] if episode["head"] == "1"
    ][-10:]
    assert last_metrics["head_return/1"] == pytest.approx(np.mean(recent_returns))


@pytest.mark.parametrize(("agent", "torso"), [("bs", "mlp"), ("bsp", "mlp"), ("bsp", "table")])
def test_only_an_ensemble_without_priors_is_reported_as_collapsed(agent, torso, capsys):
    settings = {"env.kwargs.size": 20, "agent.torso": torso}
    run = bathyal.train("deep-sea", agent=agent, settings=settings, episodes=450, actors=0)
    warning_count = capsys.readouterr().err.count("collapsed before any reward")
    assert warning_count == bool(run.summary.collapsed_at_step) == (agent == "bs")
    assert (run.summary.first_reward_step is None) == (agent == "bs")
    if agent == "bsp":
        prior_fractions = [line["prior_share"] for line in read_json_lines(run, "metrics.jsonl")]
        assert prior_fractions[0] == pytest.approx(1, abs=0.1)
        assert prior_fractions[-1] < 0.7


@pytest.mark.parametrize(
    ("rewards", "length", "ending", "expected_step"),
    [
        ((0, -1, 0, 0.5), 0, "truncated", 4),
        ((-1,), 1100, "terminated", 1100),
        ((-1,), 1100, "truncated", None),
        ((-1, 0), 1100, "terminated", None),
        ((-0.01,), 1100, "terminated", 1100),
        ((-0.01,), 5, "terminated", None),  # a terminal state near the start
        ((-1, -1, -50), 3, "terminated", None),  # the same, with an extra cost
    ],
)
def test_first_reward_is_a_positive_reward_or_a_late_termination_of_costs(
    rewards, length, ending, expected_step
):
    run = train(
        "run", lambda: toys.Counter(length, rewards, ending), NO_LEARNING | ONE_ENV, steps=1200
    )
    assert run.summary.first_reward_step == expected_step


def test_termination_with_is_success_false_is_not_a_first_reward():
    class FailingEnv(toys.Counter):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": False}

    env = partial(FailingEnv, 1100, (-1,), "terminated")
    assert train("run", env, NO_LEARNING | ONE_ENV, steps=1200).summary.first_reward_step is None


class SequenceEnv(toys.Sampled):
    """Returns five fixed observations in order, and reports a `room` with each."""

    def __init__(self, space, observations):
        super().__init__(space, Discrete(2))
        self.observations = observations

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observations[0], {"room": "hall"}

    def step(self, action):
        self.count += 1
        return self.observations[self.count], 0.0, self.count == 4, False, {"room": self.count % 3}


@pytest.mark.parametrize(
    ("space", "observations"),
    [
        (
            Box(0, 255, (40, 40, 3), np.uint8),
            [np.full((40, 40, 3), 60 * i, np.uint8) for i in range(5)],
        ),
        (Box(-1, 1, (3,)), np.linspace(-1e-3, 1e-3, 5, dtype=np.float32)[:, None].repeat(3, 1)),
        (MultiDiscrete([5, 2]), np.c_[0:5, [1] * 5]),
    ],
)
def test_states_and_rooms_are_counted_in_any_space(space, observations):
    run = train("run", lambda: SequenceEnv(space, observations), NO_LEARNING | ONE_ENV, steps=40)
    assert (run.summary.states_visited, run.summary.rooms_visited) == (5, 4)
    assert Path("run/visits.csv").exists() == (space.shape == (2,))


@pytest.mark.parametrize(
    ("env", "get_cell"),
    [
        ("FrozenLake8x8-v1", lambda state: divmod(state, 8)),
        ("CliffWalking-v1", lambda state: divmod(state, 12)),
        ("Taxi", lambda state: divmod(state // 20, 5)),
    ],
)
def test_visits_are_mapped_to_cells_in_gymnasium_grid_envs(env, get_cell):
    run = train("run", env, NO_LEARNING | ONE_ENV | {"agent.epsilon": 1}, steps=300)
    rows = read_stored_rows(run)
    expected_cells = {get_cell(int(state)) for state in (*rows.obs, *rows.next_obs)}
    assert (
        len({position for position, count in read_visits(run).items() if count} ^ expected_cells)
        <= 1
    )


def test_cell_and_room_info_of_unsupported_types_is_ignored():
    class UnrelatedInfoWrapper(gymnasium.Wrapper):
        def reset(self, **arguments):
            return self.env.reset(**arguments)[0], {"cell": "B12", "room": np.zeros((3, 3))}

    run = train("run", lambda: UnrelatedInfoWrapper(toys.Tagged()), NO_LEARNING, steps=64)
    assert run.summary.rooms_visited is None
    assert not Path("run/visits.csv").exists()
