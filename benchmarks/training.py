"""Bathyal's training benchmarks, through its public interfaces."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import bathyal
from benchmarks.work import DEEP_SEA_SIZE, IMPORTANCE_EXPONENT, PRIORITY_EXPONENT, DqnWorkload

_WARMUP_SECONDS = 4.0  # replay warm-up and the first updates


def compile_kernels() -> None:
    """Fill numba's cache, so that no measurement includes the one-time compilation."""
    for env in ("CartPole-v1", "ALE/Pong-v5"):
        bathyal.train(env=env, steps=1100, actors=0, settings={"replay.warmup": 500}, quiet=True)
    bathyal.train("deep-sea", episodes=20, settings={"agent.torso": "mlp"}, quiet=True)


def measure_dqn_rate(fields: list[Any], agent: str = "dqn", actors: int = 0) -> float:
    """Env steps per second. `bsp` adds 10 heads, their priors and prioritized replay."""
    workload, is_dqn = DqnWorkload(*fields), agent == "dqn"
    settings = {
        "agent": {
            "name": agent,
            "torso": "nature" if workload.game else "mlp",
            "n_step": 1,
            "double": False,
            "dueling": False,
            "huber_delta": 1.0,
            "epsilon": workload.epsilon,
            "epsilon_steps": 0,
            **({"epsilon_spread": 0} if is_dqn else {"heads": 10}),
        },
        "actors": {"count": actors, "envs": workload.envs},
        "replay": {
            "capacity": workload.capacity,
            "warmup": workload.warmup,
            "samples_per_insert": workload.samples_per_insert,
            "priority_exponent": 0 if is_dqn else PRIORITY_EXPONENT,
            "importance_exponent": 0 if is_dqn else IMPORTANCE_EXPONENT,
        },
        "learner": {
            "device": "cpu",
            "batch_size": workload.batch_size,
            "learning_rate": workload.learning_rate,
            "target_period": workload.target_period,
        },
    }
    env = f"ALE/{workload.game}-v5" if workload.game else "CartPole-v1"
    # Steps are counted per chunk. Samples are smoother, and the rate limiter fixes their ratio.
    return measure_rates(env, settings, workload.seconds)["samples"] / workload.samples_per_insert


def measure_rates(env: str, settings: dict[str, Any], seconds: float) -> dict[str, float]:
    """Steps and samples per second, in steady state."""
    settings = settings | {"checkpoint.every_seconds": 0}
    run = bathyal.train(env=env, seconds=seconds + _WARMUP_SECONDS, settings=settings, quiet=True)
    lines = list(map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()))
    # Start a second after the first update. Skip the last line, logged after some workers stop.
    learning_lines = [line for line in lines[:-1] if line["learner_steps"]]
    first, *_, last = (
        line for line in learning_lines if line["seconds"] >= learning_lines[0]["seconds"] + 1
    )
    elapsed, steps, updates = (
        last[key] - first[key] for key in ("seconds", "env_steps", "learner_steps")
    )
    return {"steps": steps / elapsed, "samples": updates * run.config.learner.batch_size / elapsed}


def solve_deep_sea(seed: int) -> int | None:
    """Run `bathyal train deep-sea`, and return the episode at which the task is solved."""
    kwargs = f"env.kwargs={{size={DEEP_SEA_SIZE}, mapping_seed={seed}}}"
    options = ["--seed", str(seed), "--set", kwargs, "--set", "learner.device=cpu", "--out", "run"]
    options += ["--set", "agent.torso=mlp"]  # an ensemble of networks, as the peer has
    subprocess.run([sys.executable, "-m", "bathyal", "train", "deep-sea", *options], check=True)
    return json.loads(Path("run/summary.json").read_text())["solved_at_episode"]
