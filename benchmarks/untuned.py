"""Env steps to learn each task with no settings: `python -m benchmarks.untuned [TASK ...]`.

It needs the packages minigrid and, for `--peer`, stable-baselines3. A run is evaluated at
fixed step counts, so its result does not depend on the machine's speed or load.
"""

import argparse
import tempfile
from statistics import fmean

import gymnasium

import bathyal
from benchmarks.table import print_cells
from benchmarks.tasks import BENCHMARK_TASKS, BenchmarkTask

_MAX_STEPS, _EVALUATION_STEPS = 200_000, 5000


def train_bathyal(task: BenchmarkTask, seed: int) -> tuple[float, int]:
    """Return the best evaluation, and the env steps taken."""
    settings = {"stop.mean_return": task.target, "eval.episodes": task.episodes}
    settings |= {"eval.every_steps": _EVALUATION_STEPS, "eval.background": False}
    if has_own_rule := "solved_share" in task.make_env().metadata:  # Deep Sea has a rule of its own
        settings = {"stop.when_solved": True}
    with tempfile.TemporaryDirectory() as out:
        options = {"seed": seed, "steps": _MAX_STEPS, "actors": 0, "out": out, "quiet": True}
        summary = bathyal.train(env=task.make_env, settings=settings, **options).summary
    best = task.target * (summary.status == "solved") if has_own_rule else summary.best_eval_return
    return best, summary.env_steps


def train_peer(task: BenchmarkTask, seed: int) -> tuple[float, int]:
    """Stable-Baselines3's DQN with its defaults. Epsilon decays over a tenth of the budget."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv

    def make_env() -> gymnasium.Env:
        env = task.make_env()
        if isinstance(env.observation_space, gymnasium.spaces.Dict):
            env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
            env = gymnasium.wrappers.FlattenObservation(env)
        return Monitor(env)

    model = DQN("MlpPolicy", make_env(), seed=seed, device="cpu")
    evaluation_envs, scores = DummyVecEnv([make_env] * min(task.episodes, 10)), []

    def should_continue(*_: object) -> bool:
        if model.num_timesteps % _EVALUATION_STEPS:
            return True
        returns, _ = evaluate_policy(
            model, evaluation_envs, task.episodes, return_episode_rewards=True
        )
        scores.append(fmean(returns))
        return scores[-1] < task.target

    model.learn(_MAX_STEPS, callback=should_continue)
    return max(scores), model.num_timesteps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(BENCHMARK_TASKS), metavar="TASK")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task = BENCHMARK_TASKS[name]
        runs = [
            (train_peer if arguments.peer else train_bathyal)(task, seed)
            for seed in arguments.seeds
        ]
        cells = (
            f"{steps:,}" if best >= task.target else f"no ({best:.3g})" for best, steps in runs
        )
        print_cells(name, f"{task.target:g}", "; ".join(cells))
