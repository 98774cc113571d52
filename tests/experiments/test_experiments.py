import csv
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from bsuite.environments.deep_sea import DeepSea
from bsuite.utils.wrappers import _logarithmic_logging
from matplotlib.image import imread
from support import read_episodes, run_cli

import bathyal
from bathyal.envs.atari import OPTIONS, AtariEnvBatch
from bathyal.envs.atari_console import AtariConsole
from bathyal.experiments import bsuite
from bathyal.experiments.figures import fit_exponent
from bathyal.experiments.reproduce import reproduce
from bathyal.presets import list_descriptions
from bathyal.settings.layers import merge_overrides, parse_config
from bathyal.sweeps import runner


class InProcessPool:
    """Avoids the cost of starting worker processes, which test_sweep.py covers."""

    def __init__(self, jobs):
        self.jobs = jobs

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments, self.jobs))
        return future

    def close(self):
        pass


@pytest.fixture(autouse=True)
def in_process_pool(monkeypatch):
    monkeypatch.setattr(runner, "WorkerPool", InProcessPool)


def reproduce_and_read_csv(name, **options):
    rows = reproduce(name, out="out", quiet=True, **options)
    assert [row["error"] for row in rows if row["error"]] == []
    assert imread(f"out/{name}.png").std() > 0.02
    return list(csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines()))


def extract_column(rows, name, **filters):
    return np.array([float(row[name]) for row in rows if filters.items() <= row.items()])


def test_regression_matches_the_exact_posterior():
    rows = reproduce_and_read_csv("regression")
    actual, expected = (
        extract_column(rows, "std", series=series)
        for series in ("Linear in 13 features", "Exact posterior")
    )
    assert len(actual) == 121
    assert actual == pytest.approx(expected, rel=0.03)


def test_counterexample_methods_differ_from_posterior_and_ensemble_matches_it():
    rows = reproduce_and_read_csv("counterexamples")
    for method, expected_std in {
        "dropout": 0.2875,
        "variational": 0,
        "distributional": 0.5,
    }.items():
        fitted = extract_column(rows, "uncertainty", method=method)
        assert fitted == pytest.approx(np.full(len(fitted), expected_std), abs=0.03)
    posterior_stds = extract_column(rows, "uncertainty", method="true posterior")
    actual = extract_column(rows, "uncertainty", method="ensemble with priors")
    assert actual == pytest.approx(posterior_stds, rel=0.12, abs=0.01)
    assert extract_column(rows, "uncertainty", example="pseudo_counts")[-1] > 5 * posterior_stds[-1]


def test_variant_size_increases_until_no_seed_solves_it():
    rows = reproduce_and_read_csv(
        "deep-sea", agents=["bsp"], seeds=1, settings={"stop.episodes": 25}
    )
    preset_rows = [row for row in rows if row["method"] == "deep-sea preset"]
    assert [bool(row["solved_at_episode"]) for row in preset_rows[:-1]] == [True] * (
        len(preset_rows) - 1
    )
    assert (preset_rows[-1]["solved_at_episode"], preset_rows[-1]["episodes"]) == ("", "25")
    assert fit_exponent({5: 99, 10: 24, 20: 192, 40: 1536, 80: np.inf}) == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "settings", "row_count"),
    [
        ("binary-tree", {"stop.episodes": 1, "stop.mean_return": 2}, 6),
        ("sensitivity", {"stop.steps": 1}, 10),
        ("cartpole", {"stop.episodes": 3}, 4 * 3),
        ("montezuma", {"stop.steps": 16, "eval.max_steps": 5, "eval.episodes": 1}, 2),
    ],
)
def test_each_experiment_has_data_for_every_variant(name, settings, row_count):
    settings = settings | {"agent.calibration_steps": 0}
    assert len(reproduce_and_read_csv(name, seeds=1, settings=settings)) == row_count


def test_montezuma_counts_rooms_even_if_its_training_did_not():
    settings = {"stop.steps": 16, "eval.max_steps": 5, "eval.episodes": 1}
    settings |= {"agent.calibration_steps": 0, "actors.count_rooms": False}  # as on a GPU
    assert [
        row["rooms"] for row in reproduce_and_read_csv("montezuma", seeds=1, settings=settings)
    ] == ["1", "1"]


@pytest.mark.parametrize("name", list_descriptions())
def test_every_preset_is_valid(name):
    from bathyal.agents import get_agent_class

    overrides = merge_overrides(name, {})
    agent_fields = get_agent_class(
        overrides.get("agent", {}).get("name", "bsp")
    ).Settings.model_fields
    agent = {key: value for key, value in overrides.get("agent", {}).items() if key in agent_fields}
    assert parse_config(overrides | {"agent": agent}).env.id == overrides["env"]["id"]


def test_bad_episodes_match_bsuite_definition():
    settings = {"env.kwargs.size": 6, "stop.when_solved": False}
    run = bathyal.train("deep-sea", settings=settings, episodes=40, quiet=True)
    missed = [float(episode["return"]) < 0.5 for episode in read_episodes(run)]
    assert 0 < sum(missed) < 40
    assert bsuite.find_bad_episodes(run.path).tolist() == missed
    assert DeepSea(6, mapping_seed=42)._action_mapping.tolist() == (
        bsuite.make_action_map(6, 42, axes=2).tolist()
    )


@pytest.mark.parametrize("first_good_episode", [0, 5, 47, 130, 700, 9500])
def test_solved_episode_is_checked_only_at_bsuite_log_points(first_good_episode):
    is_bad = np.arange(10_000) < first_good_episode
    for threshold, first_episode in ((0.9, 1), (0.8, 100)):
        logged = filter(_logarithmic_logging, range(first_episode, 10_001))
        expected = next((t for t in logged if is_bad[:t].mean() < threshold), None)
        assert bsuite.find_solved_episode(is_bad, threshold, first_episode) == expected


def test_atari_console_matches_env_batch_and_reports_room():
    options = OPTIONS | {"repeat_action_probability": 0.0, "noop_max": 0}
    console = AtariConsole("montezuma_revenge", **options)
    envs, rng = AtariEnvBatch("montezuma_revenge", options, 1, 1), np.random.default_rng(0)
    pairs = [(console.reset(seed=0)[0].copy(), envs.reset(rng).observation[0])]
    for action in rng.integers(18, size=(60, 1)):
        pairs.append((console.step(action[0])[0].copy(), envs.step(action).current.observation[0]))
    assert max(abs(actual.astype(int) - expected).max() for actual, expected in pairs) <= 1
    assert console.step(0)[4] == {"room": 1}


def test_unknown_experiment_error_suggests_closest_name():
    result = run_cli("reproduce", "deepsea")
    assert (result.returncode, "did you mean deep-sea?" in result.stderr) == (2, True)
