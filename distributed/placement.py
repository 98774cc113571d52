"""Computes the CPU, GPU and thread allocation of each process in a run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bathyal.config import Config
from bathyal.envs.task import Task
from bathyal.networks.cuda import find_cuda_problem
from bathyal.settings.resources import choose_thread_count

_SHARD_CPUS = 0.25  # a shard only copies bytes
_MIN_CPU_FRACTION = 0.2


class Placement(NamedTuple):
    actor_cpus: float
    actor_gpus: float
    shard_cpus: float  # never zero, which would allow a head node without CPUs
    learner_cpus: float
    learner_gpus: float
    learner_threads: int
    learner_concurrency: int  # 1 on a CPU, where a second call would start a second OpenMP team
    is_oversubscribed: bool  # processes share cores, so idle threads must spin only briefly


def compute_placement(
    config: Config,
    task: Task,
    node_cpus: Sequence[float],
    gpus: float,
    is_private: bool,
    eligible_cpus: Sequence[float] | None = None,  # of nodes eligible for the learner and shards
) -> Placement:
    """On one node, scale every CPU request by the same fraction until all fit.

    On several nodes, or one that is far too small, actors request whole CPUs and wait for nodes.
    On a private Ray, no process requests a GPU: each uses the device that its setting names.
    """
    cores, device, actors = sum(node_cpus), config.learner.device, config.actors
    has_gpu = not find_cuda_problem() if is_private else gpus > 0
    is_on_gpu = device.startswith("cuda") or (device == "auto" and has_gpu)
    # The rate limiter idles the actors while a CPU learner catches up, so it may use their cores.
    eligible_node_cpus = node_cpus if eligible_cpus is None else eligible_cpus
    spare_cores = int(min(max(eligible_node_cpus, default=1), max(cores - actors.count / 2, 2)))
    thread_count = min(choose_thread_count(task, spare_cores), 2 if is_on_gpu else spare_cores or 1)
    non_actor_cpus = thread_count + _SHARD_CPUS * config.replay.shards
    requested_cpus = actors.count * actors.threads + non_actor_cpus
    cpu_fraction = min(1.0, math.floor(100 * cores / requested_cpus) / 100)
    is_elastic = not is_private and (len(node_cpus) > 1 or cpu_fraction < _MIN_CPU_FRACTION)
    if is_elastic:  # a second actor's CPUs allow for fragmentation across nodes
        has_enough_cpus = (
            cores >= non_actor_cpus + min(actors.count, 2) * actors.threads
            and sum(eligible_node_cpus) >= non_actor_cpus
        )
        cpu_fraction = 1 if has_enough_cpus else _MIN_CPU_FRACTION
    gpu_actor_count = actors.count * actors.device.startswith("cuda")
    processes_per_gpu = max(1, math.ceil((is_on_gpu + gpu_actor_count) / max(gpus, 1)))
    gpu_fraction = 0.0 if is_private else math.floor(1000 / processes_per_gpu) / 1000
    return Placement(
        actor_cpus=actors.threads
        if is_elastic
        else _round_cpu_request(actors.threads * cpu_fraction),
        actor_gpus=gpu_fraction if gpu_actor_count else 0,
        shard_cpus=_SHARD_CPUS * cpu_fraction,
        learner_cpus=_round_cpu_request(thread_count * cpu_fraction),
        learner_gpus=gpu_fraction if is_on_gpu else 0,
        learner_threads=thread_count,
        learner_concurrency=1 + is_on_gpu,
        is_oversubscribed=requested_cpus > cores,
    )


def apply_placement(config: Config, placement: Placement) -> Config:
    """On a joined cluster, a process uses the GPU that Ray assigns, whatever the set index."""
    # `auto` stays, so that a learner whose GPU proves unusable falls back to the CPU.
    learner_gpu = "auto" if config.learner.device == "auto" else "cuda"
    devices = {
        "learner": learner_gpu if placement.learner_gpus else "cpu",
        "actors": "cuda" if placement.actor_gpus else "cpu",
    }
    return config.model_copy(
        update={
            section: getattr(config, section).model_copy(update={"device": device})
            for section, device in devices.items()
        }
    )


def _round_cpu_request(cpus: float) -> float:
    return cpus if cpus < 1 else math.floor(cpus)  # Ray rejects fractions above one
