"""The total and free resources of a Ray cluster's nodes."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray
from ray._private.state import available_resources_per_node

from bathyal.distributed.host import ResourceRequest


class Node(NamedTuple):
    id: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]

    @property
    def cpus(self) -> float:
        return self.resources.get("CPU", 0)

    def has_labels(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()

    def can_host(self, request: ResourceRequest) -> bool:
        requested = {
            "CPU": request.cpus,
            "GPU": request.gpus,
            "memory": request.memory,
        }
        has_resources = all(
            self.resources.get(name, 0) >= amount for name, amount in requested.items()
        )
        return has_resources and self.has_labels(request.labels)


def list_alive_nodes() -> list[Node]:
    alive_nodes = (node for node in ray.nodes() if node["Alive"])
    return [
        Node(node["NodeID"], _drop_apple_gpu(node["Resources"]), node["Labels"])
        for node in alive_nodes
    ]


def _drop_apple_gpu(resources: Mapping[str, float]) -> Mapping[str, float]:
    """Ray counts an Apple Silicon GPU as `GPU`, but it cannot run CUDA."""
    is_apple = any(re.match(r"accelerator_type:M\d($|-)", name) for name in resources)
    return {**resources, "GPU": 0} if is_apple else resources


def list_free_resources() -> list[Node]:
    """Return the alive nodes, with `resources` reduced to the free amounts."""
    free_resources = available_resources_per_node()
    return [node._replace(resources=free_resources.get(node.id, {})) for node in list_alive_nodes()]


def is_node_alive(node_id: str) -> bool:
    return any(node.id == node_id for node in list_alive_nodes())


def sum_resource(nodes: Sequence[Node], resource: str) -> float:
    return sum(node.resources.get(resource, 0) for node in nodes)


def describe_shortage(request: ResourceRequest) -> str:
    nodes = [node for node in list_free_resources() if node.has_labels(request.labels)]
    label_text = "".join(f" labelled {key}={value}" for key, value in request.labels.items())
    memory = f", {request.memory / 2**30:.1f} GiB" if request.memory else ""
    return (
        f"it requests {request.cpus:g} CPUs{memory} and {request.gpus:g} GPUs on one node; "
        f"the cluster's {len(nodes)} node(s){label_text} have "
        f"{sum_resource(nodes, 'CPU'):g} CPUs, {sum_resource(nodes, 'memory') / 2**30:.1f} GiB "
        f"and {sum_resource(nodes, 'GPU'):g} GPUs free"
    )
