"""Reads a run directory from outside the run, and checks the drills' conditions."""

import csv
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from bathyal.runs.checkpoints import find_latest_checkpoint
from bathyal.storage.store import Location, open_store

TRAIN = [sys.executable, "-m", "bathyal", "train"]


def require(condition: object, claim: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {claim}")


def wait_until(claim: str, condition: Callable[[], object], timeout: float = 300) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        require(time.monotonic() < deadline, f"{claim} within {timeout:g} s")
        time.sleep(min(1, timeout / 3000))


def format_settings(**values: object) -> list[str]:
    """Return `--set` options. Each `__` in a key stands for a dot."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]


def read_saved_steps(run: Location) -> int:
    checkpoint = find_latest_checkpoint(open_store(run), log=str)
    return checkpoint.manifest.progress.env_steps if checkpoint else 0


def read_json_lines(run: Location, name: str) -> list[dict[str, Any]]:
    """Return the complete lines of a log that may still be growing."""
    store = open_store(run)
    text = store.read(name) if store.has_file(name) else b""
    return list(map(json.loads, text.split(b"\n")[:-1]))


def read_summary(run: Location) -> dict[str, Any]:
    return json.loads(open_store(run).read("summary.json"))


def list_workers(dashboard_url: str, node_address: str) -> list[str]:
    """Return the names of the actors, shards and learner that are alive on one node."""
    from ray.util.state import list_actors, list_nodes  # the import reads RAY_AUTH_MODE

    node_ids = {n.node_id for n in list_nodes(dashboard_url) if n.node_ip == node_address}
    alive = list_actors(dashboard_url, [("state", "=", "ALIVE"), ("class_name", "=", "Host")])
    return sorted(actor.name.partition(" #")[0] for actor in alive if actor.node_id in node_ids)


def require_logs_without_repeats(run: Location) -> None:
    episodes = csv.DictReader(open_store(run).read("episodes.csv").decode().splitlines())
    numbers = [int(episode["episode"]) for episode in episodes]
    require(
        numbers == list(range(1, read_summary(run)["episodes"] + 1)), "each episode is logged once"
    )
    metrics = read_json_lines(run, "metrics.jsonl")
    for key in ("seconds", "env_steps", "learner_steps"):
        values = [line[key] for line in metrics]
        require(values == sorted(values), f"{key} never decreases in metrics.jsonl")
