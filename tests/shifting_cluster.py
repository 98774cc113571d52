"""Trains while nodes join and leave, and records worker placement. Needs a network namespace."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}

import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402
from support import has_trained, list_live_workers, read_json_lines, train, wait_until  # noqa: E402

from bathyal.driver.tracker import Tracker  # noqa: E402

NODE_OPTIONS = {"object_store_memory": 100 << 20, "include_dashboard": False}
node_names, placements = {}, []


def add_node(name, cpus=1, **labels):
    node = cluster.add_node(num_cpus=cpus, labels=labels, **NODE_OPTIONS)
    node_names[node.node_id] = name
    return node


def record_placement():
    node_by_worker = {
        worker_name: node_names[worker["Address"]["NodeID"]]
        for worker_name, worker in list_live_workers().items()
    }
    actors = sorted(
        node_by_worker.pop(worker_name)
        for worker_name in list(node_by_worker)
        if worker_name.startswith("actor")
    )
    placements.append(node_by_worker | {"actor": actors})


def add_and_remove_nodes():
    try:
        wait_until(lambda: has_trained("run"))
        record_placement()
        add_node("spare", tier="reliable")
        wait_until(lambda: len(list_live_workers()) == 4)
        record_placement()
        cluster.remove_node(reliable_node)
        wait_until(lambda: Path("run/failures.jsonl").exists())
        wait_until(lambda: "made room" in Path("run/failures.jsonl").read_text())
        update_count = read_json_lines("run", "metrics.jsonl")[-1]["learner_steps"]
        wait_until(
            lambda: (
                read_json_lines("run", "metrics.jsonl")[-1]["learner_steps"] > update_count + 200
            )
        )
        record_placement()
    finally:
        Tracker.steps_left = 0


cluster = Cluster(shutdown_at_exit=False)
try:
    add_node("head", cpus=0)
    add_node("spot")
    reliable_node = add_node("reliable", tier="reliable")
    ray.init(cluster.address)
    with ThreadPoolExecutor() as pool:
        node_changes = pool.submit(add_and_remove_nodes)
        settings = {"cluster.reliable_nodes": "tier=reliable"}
        train("run", "CartPole-v1", settings, seconds=250, actors=2, address=cluster.address)
        node_changes.result()
    Path("placements.json").write_text(json.dumps(placements))
finally:
    ray.shutdown()
    cluster.shutdown()
