"""Estimates the memory of training and replay, and fits `replay.capacity` to the machine."""

import math
from typing import NamedTuple

import numpy as np

from bathyal.actors.actor import Actor, StepBudget
from bathyal.agents import make_agent
from bathyal.agents.covariance import Covariance
from bathyal.config import Config
from bathyal.envs.source import EnvSource
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.replay.chunk import Chunk
from bathyal.replay.shard import INDEX_BYTES_PER_ROW
from bathyal.utils.machine import get_usable_memory

_MEASUREMENT_STEPS = 256
_MAX_NON_FRAME_BYTES = 2048  # per row: the step record, masks and prior values
_DEFAULT_MEMORY_FRACTION = 0.5  # of total memory; a trained policy's frames compress less well
_MAX_FREE_FRACTION = 0.75  # of the memory left after `TrainingMemory`
_COVARIANCE_COPIES = 5  # the merged statistic, and temporaries of its eigendecomposition
_ACTIVATION_COPIES = 4  # three forward passes and one backward pass


class TrainingMemory(NamedTuple):
    """Estimated peak bytes of all processes, without replay and the interpreters themselves."""

    networks: int
    optimiser: int
    covariance: int
    batches: int

    def format_summary(self) -> str:
        parts = (f"{name} {size / 2**30:,.2f}" for name, size in self._asdict().items() if size)
        return f"about {sum(self) / 2**30:,.2f} GiB ({', '.join(parts)})"


def estimate_training_memory(config: Config, task: Task) -> TrainingMemory:
    agent, learner, actor_count = (
        make_agent(config.agent, task),
        config.learner,
        config.actors.count,
    )
    covariances = [module for module in agent.modules() if isinstance(module, Covariance)]
    evidence_bytes = sum(covariance.evidence.nbytes for covariance in covariances)
    covariance_bytes = evidence_bytes + sum(covariance.root.nbytes for covariance in covariances)
    network_bytes = sum(tensor.nbytes for tensor in agent.state_dict().values()) - covariance_bytes
    trained_bytes = sum(
        parameter.nbytes for parameter in agent.parameters() if parameter.requires_grad
    )
    # Weight copies: initial state, learner, checkpoint arrays and checkpoint file; target network;
    # evaluator and best weights; and on Ray, one per actor and two in the object store.
    copy_count = 4 + bool(learner.target_period) + 2 * config.eval.is_enabled
    copy_count += actor_count + 2 * bool(actor_count)
    # The current batch plus `batches_per_draw` batches per sample. Ray prefetches two more samples.
    batch_count = 1 + learner.batches_per_draw * (3 if actor_count else 1)
    packed_bytes = 2 * task.stack * _count_frame_bytes(task) * batch_count
    unit_count = sum(
        parameter.numel() for name, parameter in agent.named_parameters() if name.endswith("bias")
    )
    activation_bytes = 4 * _ACTIVATION_COPIES * (math.prod(task.shape) + unit_count + task.actions)
    return TrainingMemory(
        networks=copy_count * network_bytes,
        optimiser=7 * trained_bytes,  # gradients; two moments, live and twice in a checkpoint
        covariance=copy_count * covariance_bytes
        + (_COVARIANCE_COPIES + actor_count) * evidence_bytes,
        batches=learner.batch_size * (packed_bytes + activation_bytes),
    )


def _validate_training_memory(
    training: TrainingMemory, config: Config, memory_bytes: float
) -> None:
    if sum(training) < memory_bytes:
        return
    size_keys = (
        ("heads", "hidden", "features")
        if config.agent.model_dump().get("torso", "mlp") in ("mlp", "table")
        else ()
    )
    keys = [f"agent.{key}" for key in size_keys if key in type(config.agent).model_fields]
    hint = f"lower {' or '.join(keys)}" if keys else "shrink the observations or agent.torso"
    if training.batches == max(training):
        hint = "lower learner.batch_size or learner.batches_per_draw"
    raise InputError(
        f"training would need {training.format_summary()} before any replay, and this machine has "
        f"{memory_bytes / 2**30:,.1f} GiB: {hint}"
    )


def measure_bytes_per_row(config: Config, source: EnvSource, task: Task) -> float:
    """Measure on a short rollout of an untrained agent. The rollout is discarded."""
    actors = config.actors.model_copy(update={"envs": 1, "device": "cpu"})
    chunks: list[Chunk] = []
    actor = Actor(
        config.model_copy(update={"actors": actors}),
        source.make_batch(1),
        slot=0,
        incarnation=0,
        shards=[lambda chunk, _: chunks.append(chunk)],
    )
    for step_count in range(0, _MEASUREMENT_STEPS, actors.chunk_steps):
        if actor.collect_chunk(
            StepBudget(min(actors.chunk_steps, _MEASUREMENT_STEPS - step_count), 0)
        ).failure:
            break
    actor.close()
    row_count = sum(len(chunk.rows) for chunk in chunks)
    stored_bytes = (
        sum(chunk.nbytes for chunk in chunks) / row_count if row_count else _count_frame_bytes(task)
    )
    return INDEX_BYTES_PER_ROW + stored_bytes


def estimate_replay_bytes(
    config: Config, source: EnvSource, task: Task, available_bytes: float
) -> float | None:
    """Return replay's peak size in this run, or None if it must fit in `available_bytes`."""
    if _fits_in_worst_case(config, task, available_bytes):
        return None
    return _compute_required_bytes(
        config, config.replay.capacity, measure_bytes_per_row(config, source, task)
    )


def fit_replay_capacity(
    config: Config, source: EnvSource, task: Task, is_explicit: bool, previous_capacity: int
) -> int:
    """Shrink the default capacity to fit, or reject one that `is_explicit` and cannot fit.

    The result is never shrunk below `previous_capacity`, so a resumed run loses no rows by default.
    """
    capacity, memory_bytes = config.replay.capacity, get_usable_memory()
    training = estimate_training_memory(config, task)
    _validate_training_memory(training, config, memory_bytes)
    free_bytes = memory_bytes - sum(training)
    default_bytes = min(memory_bytes * _DEFAULT_MEMORY_FRACTION, free_bytes * _MAX_FREE_FRACTION)
    available_bytes = free_bytes if is_explicit or capacity <= previous_capacity else default_bytes
    if _fits_in_worst_case(config, task, available_bytes):
        return capacity
    row_bytes = measure_bytes_per_row(config, source, task)
    if _compute_required_bytes(config, capacity, row_bytes) <= available_bytes:
        return capacity
    max_rows = max(1, int(default_bytes / row_bytes))
    # Keep one significant digit, so that measurement noise seldom changes the result.
    max_rows -= max_rows % 10 ** (len(str(max_rows)) - 1)
    capacity = capacity if is_explicit else min(capacity, max(max_rows, previous_capacity))
    if (required_bytes := _compute_required_bytes(config, capacity, row_bytes)) > free_bytes:
        raise InputError(
            f"replay.capacity={capacity} would need about {required_bytes / 2**30:,.1f} GiB in "
            f"this run, and this machine has {memory_bytes / 2**30:,.1f} GiB, of which the rest of "
            f"training takes {sum(training) / 2**30:,.1f}; {max_rows:,} rows fit"
        )
    return capacity


def _fits_in_worst_case(config: Config, task: Task, available_bytes: float) -> bool:
    context_factor = 1 + (task.stack + config.agent.n_step) / config.actors.chunk_steps
    max_row_bytes = context_factor * (_count_frame_bytes(task) + _MAX_NON_FRAME_BYTES)
    return _compute_required_bytes(config, config.replay.capacity, max_row_bytes) <= available_bytes


def _compute_required_bytes(config: Config, capacity: int, row_bytes: float) -> float:
    filled_rows = min(capacity, config.stop.steps or capacity)
    return filled_rows * row_bytes + (capacity - filled_rows) * INDEX_BYTES_PER_ROW


def _count_frame_bytes(task: Task) -> int:
    return math.prod(task.frame_shape) * np.dtype(task.dtype).itemsize
