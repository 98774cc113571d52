"""Computes each process's resource request for the cluster's current nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from bathyal.distributed.host import ResourceRequest
from bathyal.distributed.nodes import Node, sum_resource
from bathyal.distributed.placement import Placement, apply_placement, compute_placement
from bathyal.errors import InputError
from bathyal.settings.capacity import estimate_replay_bytes
from bathyal.settings.resolve import Setup

# Idle learner threads spin through the gaps within an update, then yield their cores to actors.
_SHORT_SPIN_ENVIRONMENT = {"GOMP_SPINCOUNT": "30000"}


class ResourcePlan(NamedTuple):
    setup: Setup
    actor: ResourceRequest
    shard: ResourceRequest
    learner: ResourceRequest
    learner_threads: int


def plan_resources(setup: Setup, nodes: Sequence[Node], is_private: bool) -> ResourcePlan:
    labels = _parse_node_labels(setup)
    placement = _compute_node_placement(setup, nodes, is_private)
    eligible_nodes = [node for node in nodes if node.cpus and node.has_labels(labels)]
    memory = (
        0 if is_private or not eligible_nodes else _estimate_shard_memory(setup, eligible_nodes)
    )
    environment = _SHORT_SPIN_ENVIRONMENT if placement.is_oversubscribed else {}
    return ResourcePlan(
        setup if is_private else setup._replace(config=apply_placement(setup.config, placement)),
        ResourceRequest(placement.actor_cpus, placement.actor_gpus),
        ResourceRequest(placement.shard_cpus, 0, memory, labels),
        ResourceRequest(
            placement.learner_cpus,
            placement.learner_gpus,
            0,
            labels,
            environment,
            placement.learner_concurrency,
        ),
        placement.learner_threads,
    )


def compute_actor_cpus(setup: Setup, nodes: Sequence[Node]) -> float:
    return _compute_node_placement(setup, nodes, is_private=False).actor_cpus


def _parse_node_labels(setup: Setup) -> dict[str, str]:
    key, _, value = (setup.config.cluster.reliable_nodes or "").partition("=")
    return {key: value} if key else {}


def _compute_node_placement(setup: Setup, nodes: Sequence[Node], is_private: bool) -> Placement:
    eligible_nodes = [node for node in nodes if node.has_labels(_parse_node_labels(setup))]
    cpus, eligible_cpus = [node.cpus for node in nodes], [node.cpus for node in eligible_nodes]
    return compute_placement(
        setup.config,
        setup.task,
        cpus,
        sum_resource(eligible_nodes, "GPU"),
        is_private,
        eligible_cpus,
    )


def _estimate_shard_memory(setup: Setup, eligible_nodes: Sequence[Node]) -> int:
    """Return the memory request that makes Ray spread the shards. Raises if they cannot fit."""
    config, source, task, _ = setup
    shard_count, node_memories = (
        config.replay.shards,
        [node.resources.get("memory", 0) for node in eligible_nodes],
    )
    if (replay_bytes := estimate_replay_bytes(config, source, task, min(node_memories))) is None:
        return 0
    shard_bytes = int(replay_bytes / shard_count) + 1
    if (max_shards := sum(int(memory // shard_bytes) for memory in node_memories)) < shard_count:
        raise InputError(
            f"replay.capacity={config.replay.capacity} would need about "
            f"{replay_bytes / 2**30:,.1f} GiB in {shard_count} shards, and the cluster's nodes "
            f"have {sum(node_memories) / 2**30:,.1f} GiB, which holds {max_shards} such shards; "
            "lower replay.capacity, or add nodes and replay.shards"
        )
    return shard_bytes
