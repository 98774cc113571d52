"""The throughput cost of evaluation, and the inference latency of a saved policy.

python -m benchmarks.using evaluation
python -m benchmarks.using acting    # needs Stable-Baselines3
"""

import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
import onnxruntime
import torch

import bathyal
from bathyal.envs.atari import OPTIONS
from bathyal.envs.atari_console import AtariConsole
from benchmarks.table import print_cells, print_header

_RUNS = {  # env, actors, seconds, seconds between evaluations
    "CartPole, serial": ("CartPole-v1", 0, 12, 1),
    "Pong, serial": ("ALE/Pong-v5", 0, 40, 5),
    "Pong, Ray with 1 actor": ("ALE/Pong-v5", 1, 40, 5),
}
_BATCH_SIZES = (1, 256)


def print_evaluation_cost(output_directory: Path) -> None:
    print_header("Run", "No evaluation", "In the background", "In the training process")
    for run_index, (name, (env, actors, seconds, interval)) in enumerate(_RUNS.items()):
        cells = []
        for mode_index, (period, background) in enumerate(
            ((0, True), (interval, True), (interval, False))
        ):
            settings = {"eval.every_seconds": period, "eval.background": background}
            run = bathyal.train(
                env=env,
                actors=actors,
                seconds=seconds,
                settings=settings | {"replay.warmup": 1000, "eval.max_steps": 500},
                out=output_directory / f"{run_index}-{mode_index}",
                quiet=True,
            )
            evaluation_count = (Path(run) / "metrics.jsonl").read_text().count('"eval_return"')
            cells.append(
                f"{run.summary.steps_per_second:,.0f}"
                + f" ({evaluation_count})" * bool(evaluation_count)
            )
        print_cells(name, *cells)


def print_inference_latency(output_directory: Path) -> None:
    from stable_baselines3.dqn.policies import CnnPolicy, MlpPolicy

    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print_header("Task", "Batch", "Stable-Baselines3", "`policy.act`", "ONNX Runtime")
    tasks = {
        "CartPole-v1": (gymnasium.make("CartPole-v1"), MlpPolicy, "mlp"),
        "ALE/Pong-v5": (AtariConsole("pong", **OPTIONS), CnnPolicy, "nature"),
    }
    for name, (env, peer_class, torso) in tasks.items():
        run = bathyal.train(
            env=name, agent="dqn", torso=torso, steps=1, out=output_directory / torso, quiet=True
        )
        policy = bathyal.load(run)
        policy.export(output_directory / "policy.onnx")
        session = onnxruntime.InferenceSession(output_directory / "policy.onnx", options)
        peer = peer_class(env.observation_space, env.action_space, lambda _: 0.0)
        observations = _collect_observations(env, max(_BATCH_SIZES))
        for batch_size in _BATCH_SIZES:
            calls = (peer.predict, policy.act, lambda x, s=session: s.run(None, {"observation": x}))
            print_cells(
                name,
                batch_size,
                *(
                    f"{_measure_microseconds(call, observations[-batch_size:]):,.0f}"
                    for call in calls
                ),
            )


def _collect_observations(env: gymnasium.Env, observation_count: int) -> np.ndarray:
    env.reset(seed=0)
    observations = []
    while len(observations) < observation_count:
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        observations.append(observation.copy())
        if terminated or truncated:
            env.reset()
    return np.array(observations)


def _measure_microseconds(call: Callable[[np.ndarray], object], observations: np.ndarray) -> float:
    call(observations)
    timer = timeit.Timer(lambda: call(observations))
    call_count, _ = timer.autorange()
    return 1e6 * median(timer.repeat(5, call_count)) / call_count


if __name__ == "__main__":
    for benchmark_name in sys.argv[1:]:
        with TemporaryDirectory() as temporary:
            {"evaluation": print_evaluation_cost, "acting": print_inference_latency}[
                benchmark_name
            ](Path(temporary))
