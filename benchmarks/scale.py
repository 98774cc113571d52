"""CPU cost per worker type as actors and shards are added, and a projection for a cluster."""

import math

import torch

from bathyal.actors.actor import Actor, StepBudget
from bathyal.api import prepare_setup
from bathyal.driver.initial_state import create_initial_state
from bathyal.utils.machine import reuse_freed_memory
from benchmarks.clock import measure_call_rate
from benchmarks.job import run_measurement
from benchmarks.table import format_number, print_cells, print_header
from benchmarks.work import CHUNK_ROWS, SCALE_GAME, SCALE_SAMPLES_PER_INSERT, SCALE_SETTINGS

_COMPONENTS = ("actors", "shards", "learner", "driver", "Ray")
_MAX_SHARD_UTILIZATION = 0.7  # fraction of a core


def print_scale(seconds: float) -> None:
    print(f"CPU microseconds a transition (and milliseconds a chunk of {CHUNK_ROWS}):")
    print_header(
        "Actors", "Shards", *(f"In {component}" for component in _COMPONENTS), "Idle cores"
    )
    for shard_count in (1, 8):
        for actor_count in (1, 8, 64):
            result = run_measurement(
                "synthetic:measure_costs", actor_count, shard_count, seconds + actor_count / 4
            )
            cost = result["per_transition"]
            cells = (
                f"{cost[name] * 1e6:.1f} ({cost[name] * CHUNK_ROWS * 1e3:.1f})"
                for name in _COMPONENTS
            )
            print_cells(actor_count, shard_count, *cells, f"{result['idle_cores']:.2f}")
    rate = run_measurement("scale:measure_actor_steps_per_second", seconds)
    print(
        f"\nA projection from the last row, and {format_number(rate)} steps/s for an actor's core:"
    )
    print_header("Actor cores", "Steps/s", "Samples/s", "Shards", "Prefetch cores", "Driver cores")
    for cores in (4, 16, 64, 256, 1000):
        steps = cores / (1 / rate + cost["actors"])
        rates = format_number(steps), format_number(steps * SCALE_SAMPLES_PER_INSERT)
        loads = (f"{steps * cost[component]:.2f}" for component in ("learner", "driver"))
        print_cells(
            cores, *rates, math.ceil(steps * cost["shards"] / _MAX_SHARD_UTILIZATION), *loads
        )


def measure_actor_steps_per_second(seconds: float) -> float:
    """Measure a real actor on one core, which loads new weights before each chunk."""
    torch.set_num_threads(1)
    reuse_freed_memory()
    setup = prepare_setup(None, SCALE_SETTINGS, env=SCALE_GAME, actors=0)
    weights = create_initial_state(*setup[:3]).learner.weights
    envs = setup.source.make_batch(setup.config.actors.envs)
    actor = Actor(setup.config, envs, 0, 0, [lambda *_: None])

    def collect_chunk() -> None:
        actor.collect_chunk(
            StepBudget(CHUNK_ROWS, 0), weights._replace(version=actor.weights_version + 1)
        )

    return measure_call_rate(collect_chunk, seconds) * CHUNK_ROWS
