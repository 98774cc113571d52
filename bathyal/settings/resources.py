"""Chooses the runtime, actor count and thread count, and validates them against the machine."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from bathyal.config import Config
from bathyal.envs.source import EnvSource
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.cuda import find_cuda_problem
from bathyal.networks.device import select_device
from bathyal.utils.machine import count_usable_cores

MAX_ACTORS_PER_CORE = 4
_MIN_CORES_FOR_RAY = 8  # one process saturates fewer cores than this
_MAX_GPU_ACTORS = 12  # enough to saturate one GPU learner
_CORES_PER_GPU_ACTOR, _CORES_PER_SHARD, _ENVS_PER_CORE = 4, 8, 16
_NO_ROOM_COUNTING = {"count_rooms": False}  # the emulator that exposes its RAM is single-threaded


def choose_actor_count(source: EnvSource, task: Task, has_gpu: bool, address: str | None) -> int:
    """With small observations one learner thread is the bottleneck, so actors do not help."""
    if address:
        return 2
    cores = count_usable_cores()
    if task.kind != "pixels" or cores < _MIN_CORES_FOR_RAY:
        return 0
    if not has_gpu:
        return min(cores // 4, 8)
    return min(cores // _CORES_PER_GPU_ACTOR, _MAX_GPU_ACTORS) if source.atari_game else cores - 3


def find_joined_address(
    source: EnvSource, task: Task, preset: Mapping[str, Any], user: Mapping[str, Any]
) -> str | None:
    """Return the address of the Ray cluster that this process joined, unless the run is serial."""
    ray = sys.modules.get("ray")  # a serial run never imports it
    if not (ray and ray.is_initialized()):
        return None
    if (actor_count := user.get("actors", {}).get("count")) is None:
        device = user.get("learner", {}).get("device", "auto")
        has_gpu = expects_gpu(device, None)
        # Inside a Ray task, as in a sweep, a run is limited to that task's resources.
        is_driver = ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE
        needs_cluster = preset.get("actors", {}).get("count") or (has_gpu and find_cuda_problem())
        actor_count = choose_actor_count(source, task, has_gpu, None) or (
            is_driver and needs_cluster
        )
    return ray.get_runtime_context().gcs_address if actor_count else None


def choose_gpu_layout(actor_count: int) -> dict[str, dict[str, int]]:
    """For Atari, use few actors with many envs: each batches inference and costs a CUDA context."""
    cores_per_actor = min(count_usable_cores() // max(actor_count, 1), _CORES_PER_GPU_ACTOR)
    if not actor_count:
        return {"actors": {"envs": cores_per_actor * _ENVS_PER_CORE, **_NO_ROOM_COUNTING}}
    replay_layer = {
        "replay": {"shards": math.ceil(actor_count * max(cores_per_actor, 1) / _CORES_PER_SHARD)}
    }
    # The extra thread keeps cores busy while some actor waits for the GPU.
    actors_layer = {
        "actors": {
            "envs": cores_per_actor * _ENVS_PER_CORE,
            "threads": cores_per_actor + 1,
            **_NO_ROOM_COUNTING,
        }
    }
    return replay_layer | actors_layer if cores_per_actor > 1 else replay_layer


def choose_batches_per_draw(
    task: Task, batch_size: int, samples_per_insert: float, on_ray: bool
) -> int:
    """A shard call's cost is nearly independent of its size, and on Ray equals up to 4 updates."""
    row_count = 512.0
    if on_ray and task.kind != "pixels":  # prefetched, so limited to 64 env steps' samples
        row_count = min(max(64 * samples_per_insert, row_count), 2048)
    return min(max(int(row_count) // batch_size, 1), 16)


def expects_gpu(device: object, address: str | None) -> bool:
    if device == "auto":
        return not address and not find_cuda_problem()
    return str(device).startswith("cuda")


def choose_thread_count(task: Task, cores: int) -> int:
    """Operations on small observations are too short to benefit from multiple threads."""
    return max(1, min(cores, 16)) if task.has_images else 1


def waits_for_evaluation(config: Config) -> bool:
    """Whether training pauses for each evaluation.

    A serial run does if a count-based evaluation can stop it. Otherwise its last step would depend
    on the evaluation's speed.
    """
    can_stop_run = config.stop.when_solved and config.stop.mean_return is not None
    is_count_based = config.eval.every_steps or config.eval.every_episodes
    return bool(not config.actors.count and is_count_based and can_stop_run)


def evaluates_in_background(config: Config) -> bool:
    is_requested = config.eval.is_enabled and config.eval.background
    return is_requested and not waits_for_evaluation(config) and count_usable_cores() > 1


def validate_resources(config: Config, address: str | None) -> None:
    actor_count, cores = config.actors.count, count_usable_cores()
    if address:
        if not actor_count:
            raise InputError("--address needs at least one actor, but --actors is 0")
        if not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", address):
            raise InputError(f"--address takes the head node's HOST:PORT, or auto; got {address}")
        return
    for name, count in (
        ("actors", actor_count),
        ("shards", config.replay.shards if actor_count else 0),
    ):
        if count > MAX_ACTORS_PER_CORE * cores:
            raise InputError(
                f"{count} {name} are too many for {cores} cores: the maximum is "
                f"{MAX_ACTORS_PER_CORE * cores}, or join a cluster with --address"
            )
    select_device(config.learner.device)
    select_device(config.actors.device, "actors.device")


def describe_runtime(config: Config, address: str | None) -> str:
    setting = config.learner.device
    if address:
        device = "cuda if the cluster has a GPU, else cpu" if setting == "auto" else setting
    else:
        device = str(select_device(setting))
    if not config.actors.count:
        return f"serial runtime, learner on {device}"
    runtime = (
        f"the Ray cluster at {address}" if address else f"Ray on {count_usable_cores()} local cores"
    )
    counts = f"actors: {config.actors.count}, replay shards: {config.replay.shards}"
    return f"{runtime}, {counts}, learner on {device}"
