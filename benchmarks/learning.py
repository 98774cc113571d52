"""Sample efficiency of the agents: `python -m benchmarks.learning easy gain prior`.

Runs are serial, so they are deterministic on one machine. The seed is also the mapping seed.
"""

import sys
import tempfile
from statistics import fmean, median, stdev
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

import bathyal
from bathyal.envs.deep_sea import make_action_map
from bathyal.runs.progress import Summary
from benchmarks.table import print_cells, print_header

_SEEDS = range(5)
_ARM_MEANS, _PULL_COUNT = np.linspace(0, 1, 10), 2000


class NoisyBandit(gymnasium.Env):
    """Ten arms with means from 0 to 1, permuted by `seed`, and Gaussian noise of std 1."""

    observation_space, action_space = Discrete(1), Discrete(len(_ARM_MEANS))

    def __init__(self, seed: int, regrets: list[float]) -> None:
        self._means = np.random.default_rng(seed).permutation(_ARM_MEANS)
        self._regrets = regrets

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self._regrets.append(1 - self._means[action])
        return 0, self.np_random.normal(self._means[action]), True, False, {}


def make_binned_cartpole() -> gymnasium.Env:
    """CartPole-v1 with discretised observations."""
    bounds, bins = np.array([2.4, 2, 0.21, 2]), np.array([3, 3, 8, 8])

    def compute_cell_index(observation: np.ndarray) -> int:
        bin_indices = ((observation / bounds + 1) / 2 * bins).astype(int)
        return int(np.ravel_multi_index(bin_indices, bins, mode="clip"))

    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, compute_cell_index, Discrete(bins.prod()))


def train_agent(
    preset: str | None, agent: str, seed: int, settings: dict, **options: Any
) -> Summary:
    settings = settings | {"learner.device": "cpu"}
    settings |= {"env.kwargs.mapping_seed": seed} if preset else {}
    with tempfile.TemporaryDirectory() as out:
        options |= {"agent": agent, "seed": seed, "out": out, "actors": 0, "quiet": True}
        return bathyal.train(preset, settings=settings, **options).summary


def format_solved_episodes(results: list[Summary]) -> str:
    """Episodes to solve: the median, then the value for each seed."""
    counts = [result.solved_at_episode or np.inf for result in results]
    median_text, *seed_texts = (f"{n:,}".replace("inf", "never") for n in (median(counts), *counts))
    return f"{median_text} ({'; '.join(seed_texts)})"


def print_easy_tasks() -> None:
    print_header("Agent", "Task", "Target", "Env steps to reach it, or the best evaluation")
    cartpole_task = "CartPole-v1", "CartPole-v1", 475
    tasks = dict.fromkeys(("su", "noisy", "dropout", "bdqn", "ube"), cartpole_task)
    tasks["ucb"] = make_binned_cartpole, "CartPole-v1, in 576 bins", 195
    tasks["d4pg"] = "Pendulum-v1", "Pendulum-v1", -200
    for agent, (env, name, target) in tasks.items():
        settings = {"stop.mean_return": target, "eval.every_seconds": 0, "eval.every_episodes": 10}
        summaries = [train_agent(None, agent, seed, settings, env=env) for seed in _SEEDS[:3]]
        cells = (
            f"{summary.env_steps:,}"
            if summary.solved_at_episode
            else f"best {summary.best_eval_return:.0f}"
            for summary in summaries
        )
        print_cells(f"`{agent}`", name, str(target), "; ".join(cells))


def measure_regret(agent: str, seed: int, settings: dict) -> float:
    # Rewards are divided by the observed maximum, about 4, so their variance is about 1/16.
    settings = settings | {"agent.noise_variance": 1 / 16, "agent.features": 32}
    settings |= {"agent.prior_variance": 1, "agent.successor_start": 0.2}  # tuned for plain su
    settings |= {"actors.envs": 1, "actors.chunk_steps": 10, "agent.calibration_steps": 0}
    settings |= {"replay.warmup": 10, "replay.samples_per_insert": 128}
    settings |= {"replay.priority_exponent": 0}  # priorities would favour noisy rewards
    regrets: list[float] = []
    train_agent(
        None, agent, seed, settings, env=lambda: NoisyBandit(seed, regrets), episodes=_PULL_COUNT
    )
    return sum(regrets)


def print_gain_comparison() -> None:
    print_header(
        "Agent", "Weight", "Covariance", "Tree 50", "Stochastic Deep Sea 15", "Bandit's regret"
    )
    variants = [("su-ig1", weight) for weight in (0, 0.1, 10, 1000)]
    variants += [("su-ig2", weight) for weight in (0.1, 10, 1000)]
    cases = [(*variant, False) for variant in variants]
    cases += [("su-ig1", 0, True), ("su-ig1", 0.1, True), ("su-ig2", 0.1, True)]
    deep_sea_settings = {"env.kwargs.size": 15, "env.kwargs.stochastic": True}
    for agent, weight, is_frozen in cases:
        gain_settings = {"agent.gain_weight": weight, "agent.freeze_covariance": is_frozen}
        cells = [
            format_solved_episodes(
                [
                    train_agent(preset, agent, seed, gain_settings | task, episodes=1000)
                    for seed in _SEEDS
                ]
            )
            for preset, task in (
                ("binary-tree", {"env.kwargs.size": 50}),
                ("deep-sea", deep_sea_settings),
            )
        ]
        regrets = [measure_regret(agent, seed, gain_settings) for seed in _SEEDS]
        cells.append(f"{fmean(regrets):.0f} ± {stdev(regrets) / len(regrets) ** 0.5:.0f}")
        name = f"`{agent if weight else 'su'}`"
        print_cells(name, f"{weight:g}", "frozen" if is_frozen else "learnt", *cells)


def print_prior_comparison() -> None:
    print_header("Prior's value of moving right", "Episodes to solve Deep Sea 20")

    def train_with_prior(prior_value: float, seed: int) -> Summary:
        right_actions = np.r_[make_action_map(20, seed, axes=2).ravel(), 0]
        prior_function = (
            (lambda cell: prior_value * (np.arange(2) == right_actions[cell]))
            if prior_value
            else None
        )
        return train_agent(
            "deep-sea", "bsp", seed, {"env.kwargs.size": 20}, torso="mlp", prior=prior_function
        )

    for prior_value in (0, 1, -1):
        print_cells(
            f"{prior_value:+}",
            format_solved_episodes([train_with_prior(prior_value, seed) for seed in _SEEDS]),
        )


if __name__ == "__main__":
    benchmarks = {
        "easy": print_easy_tasks,
        "gain": print_gain_comparison,
        "prior": print_prior_comparison,
    }
    for run_benchmark in [benchmarks[name] for name in sys.argv[1:] or benchmarks]:
        run_benchmark()
