"""Formats the output of `--dry-run`: the resource plan, as comments above the settings."""

import math

import tomli_w
import torch

from bathyal.distributed.placement import compute_placement
from bathyal.networks.cuda import find_unusable_gpu
from bathyal.networks.device import (
    narrow_learner_device,
    select_actor_device,
    select_device,
    uses_bf16,
)
from bathyal.settings.capacity import estimate_training_memory, measure_bytes_per_row
from bathyal.settings.resolve import Setup
from bathyal.settings.resources import (
    choose_thread_count,
    describe_runtime,
    evaluates_in_background,
)
from bathyal.utils.machine import count_usable_cores, get_usable_memory

_LARGE_CLUSTER_CPUS = 1e6


def format_plan(setup: Setup) -> str:
    config, source, task, address = setup
    row_bytes = measure_bytes_per_row(config, source, task)
    capacity, steps = config.replay.capacity, config.stop.steps
    replay = (
        f"{capacity:,} rows of about {row_bytes:,.0f} bytes "
        f"take {capacity * row_bytes / 2**30:,.2f} GiB"
    )
    budget = f"; this run stores at most {steps:,}" if steps and steps < capacity else ""
    local_memory = "" if address else f", of {get_usable_memory() / 2**30:,.1f} GiB here"
    planned = setup._replace(config=narrow_learner_device(config, task))  # as in training
    gpu_problem = None if address else find_unusable_gpu()
    lines = [
        describe_runtime(planned.config, address),
        *(_describe_cluster_resources(planned) if address else _describe_local_resources(planned)),
        *([f"GPU unusable: {gpu_problem}"] if gpu_problem else []),
        f"Memory:    {estimate_training_memory(config, task).format_summary()}, and replay",
        f"Replay:    {replay}{local_memory}{budget}",
    ]
    return "".join(f"# {line}\n" for line in lines) + "\n" + tomli_w.dumps(config.to_dict())


def _describe_local_resources(setup: Setup) -> list[str]:
    config, _, task, _ = setup
    actors, shard_count, cores = config.actors, config.replay.shards, count_usable_cores()
    learner_device, actor_device = (
        select_device(config.learner.device),
        select_actor_device(config, task),
    )
    if actors.count:
        thread_count = compute_placement(config, task, [cores], 0, is_private=True).learner_threads
        processes = (
            f"{2 + actors.count + shard_count} beside Ray's own (driver, learner, "
            f"actors: {actors.count}, shards: {shard_count})"
        )
        cpus = f"learner threads: {thread_count}, threads of each actor: {actors.threads}"
    else:
        processes, cpus = "1", f"threads: {choose_thread_count(task, cores)}"
    if evaluates_in_background(config):
        processes += ", and 1 for evaluations"
    gpus = len(
        {device.index or 0 for device in (learner_device, actor_device) if device.type == "cuda"}
    )
    is_bf16 = task.kind == "pixels" and uses_bf16(config.learner.precision, learner_device)
    return [
        f"Processes: {processes}",
        f"CPUs:      {cores} here ({cpus})",
        f"GPUs:      {gpus} of {torch.cuda.device_count()} here (learning on {learner_device} in "
        f"{'bf16' if is_bf16 else 'fp32'}, acting on {actor_device})",
    ]


def _describe_cluster_resources(setup: Setup) -> list[str]:
    config, _, task, _ = setup
    actor_count, shard_count = config.actors.count, config.replay.shards
    placement = compute_placement(config, task, [_LARGE_CLUSTER_CPUS], 0, is_private=False)
    cpus = (
        placement.learner_cpus
        + actor_count * placement.actor_cpus
        + shard_count * placement.shard_cpus
    )
    gpus = math.ceil(placement.learner_gpus + actor_count * placement.actor_gpus)
    return [
        f"Processes: {2 + actor_count + shard_count} "
        f"(driver, learner, actors: {actor_count}, shards: {shard_count})",
        f"CPUs:      up to {math.ceil(cpus)}, fewer on a small cluster (not contacted)",
        f"GPUs:      {'1 if the cluster has one' if config.learner.device == 'auto' else gpus}",
    ]
