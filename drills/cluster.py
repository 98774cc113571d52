"""`make drill`: train on a real cluster while its machines fail."""

import logging
import os
import secrets
import subprocess
import time
from itertools import count
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer

from bathyal.policies.evaluation import evaluate
from drills import namespaces
from drills.checks import (
    format_settings,
    list_workers,
    read_json_lines,
    read_saved_steps,
    read_summary,
    require,
    require_logs_without_repeats,
    wait_until,
)

_SUBMIT_SCRIPT = Path(__file__).parents[1] / "deploy/submit.sh"
_STEP_BUDGET, _PARTITION_SECONDS, _ATARI_SECONDS = 60_000, 25, 60
_host_numbers, _started_at = count(2), time.monotonic()


def log_message(text: str) -> None:
    print(f"[{time.monotonic() - _started_at:4.0f} s] {text}", flush=True)


class Cluster:
    """The head has one CPU, for an actor. The learner and shards may run on any other node."""

    def __init__(self) -> None:
        self.head = namespaces.Machine(next(_host_numbers))
        self.dashboard = f"http://{self.head.address}:8265"
        self._start_ray(self.head, "--head", "--num-cpus=1", "--dashboard-host=0.0.0.0")
        self.workers = [self.add_node(namespaces.Machine(next(_host_numbers))) for _ in range(2)]

    def add_node(self, machine: namespaces.Machine) -> namespaces.Machine:
        address = f"--address={self.head.address}:6379"
        self._start_ray(machine, address, "--num-cpus=2", "--labels=tier=worker")
        return machine

    def submit(self, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        placement_options = format_settings(
            cluster__reliable_nodes="tier=worker", learner__device="cpu"
        )
        environment = os.environ | {"RAY_API_SERVER_ADDRESS": self.dashboard} | variables
        return subprocess.Popen(
            [_SUBMIT_SCRIPT, *arguments, *placement_options],
            env=environment,
            cwd=_SUBMIT_SCRIPT.parent,
            start_new_session=True,
        )

    def list_workers_on(self, machine: namespaces.Machine) -> list[str]:
        return list_workers(self.dashboard, machine.address)

    def require_no_spills(self) -> None:
        for machine in (self.head, *self.workers):
            machine.run_command(
                "sh", "-c", "grep 'Spilled ' $HOME/ray/session_latest/logs/raylet.out; [ $? = 1 ]"
            )

    def kill(self) -> None:
        for machine in (self.head, *self.workers):
            machine.kill()

    @staticmethod
    def _start_ray(machine: namespaces.Machine, *options: str) -> None:
        node_options = [
            f"--node-ip-address={machine.address}",
            f"--object-store-memory={500 << 20}",
        ]
        machine.run_command("ray", "start", "--disable-usage-stats", *node_options, *options)


def train_through_failures() -> Cluster:
    def wait_for_progress(situation: str) -> None:
        start, steps = time.monotonic(), read_saved_steps(run) + 1000
        wait_until(f"training continues {situation}", lambda: read_saved_steps(run) > steps)
        log_message(
            f"Training continues {situation}: 1,000 more steps saved "
            f"in {time.monotonic() - start:.0f} s"
        )

    run = "s3://runs/deep-sea"
    job = ["deep-sea", "--out", run, "--steps", str(_STEP_BUDGET), "--actors", "4"]
    job += format_settings(env__kwargs__size=40, stop__when_solved="false", replay__shards=2)
    job += format_settings(
        checkpoint__every_seconds=3, cluster__timeout_seconds=15, agent__torso="mlp"
    )
    cluster = Cluster()
    require(cluster.submit(*job, RAY_AUTH_TOKEN="wrong").wait(), "a wrong token is rejected")
    first_job = cluster.submit(*job)
    wait_for_progress("from the start")

    learner_node, other_node = sorted(
        cluster.workers, key=lambda node: "the learner" not in cluster.list_workers_on(node)
    )
    log_message(f"Killing {learner_node.address}, with {cluster.list_workers_on(learner_node)}")
    learner_node.kill()
    wait_for_progress("after the kill")

    log_message(
        f"Partitioning {other_node.address} for {_PARTITION_SECONDS} s, "
        f"with {cluster.list_workers_on(other_node)}"
    )
    other_node.set_connected(False)
    time.sleep(_PARTITION_SECONDS)
    other_node.set_connected(True)
    time.sleep(5)
    if not other_node.is_running("raylet"):
        log_message("Ray marked the partitioned node as dead, so it rejoins")
        cluster.add_node(other_node)
    wait_for_progress("after the partition")

    cluster.workers.append(new_node := cluster.add_node(namespaces.Machine(next(_host_numbers))))
    wait_until("the new node gets an actor", lambda: cluster.list_workers_on(new_node))
    wait_for_progress(f"with {cluster.list_workers_on(new_node)} on the new node")

    require(first_job.poll() is None, "the first job is still running")
    log_message(f"Killing the whole cluster at step {read_saved_steps(run):,}")
    cluster.kill()
    os.killpg(first_job.pid, 9)
    cluster = Cluster()
    require(cluster.submit(*job).wait() == 0, "the resubmitted job succeeds")

    result, losses = read_summary(run), read_json_lines(run, "failures.jsonl")
    for loss in losses:
        log_message("Lost {part} at step {env_steps:,}: {cause}; cost {cost} {unit}".format(**loss))
    require(result["env_steps"] == _STEP_BUDGET, "the run reaches its budget")
    require(
        result["status"] == "solved" and evaluate(run, 1).returns[0] > 0.9, "the task is solved"
    )
    require(
        {"the learner", "the main process"} <= {loss["part"] for loss in losses},
        "losses are logged",
    )
    require_logs_without_repeats(run)
    log_message(
        f"Solved at episode {result['solved_at_episode']}, and ended at step {_STEP_BUDGET:,}"
    )
    return cluster


def measure_atari(cluster: Cluster) -> None:
    def read_counters() -> tuple[int, int, int]:
        """Read just after a checkpoint, which records the step count."""
        previous_steps = read_saved_steps(run)
        wait_until("a checkpoint", lambda: read_saved_steps(run) > previous_steps)
        sent_bytes = sum(machine.count_bytes_sent() for machine in (cluster.head, *cluster.workers))
        return (
            read_saved_steps(run),
            sent_bytes - namespaces.count_bytes_to_gateway(),
            namespaces.count_bytes_to_gateway(),
        )

    run = "s3://runs/pong"
    settings = format_settings(replay__shards=2, checkpoint__every_seconds=15, eval__every_steps=0)
    seconds = str(_ATARI_SECONDS + 75)
    job = cluster.submit("atari", "--out", run, "--actors", "3", "--seconds", seconds, *settings)
    wait_until(
        "Atari warms up",
        lambda: any("loss" in metrics for metrics in read_json_lines(run, "metrics.jsonl")),
    )
    for machine in (cluster.head, *cluster.workers):
        log_message(f"{machine.address} has {cluster.list_workers_on(machine)}")
    start = read_counters()
    time.sleep(_ATARI_SECONDS - 5)
    steps, node_bytes, store_bytes = (
        after - before for before, after in zip(start, read_counters(), strict=True)
    )
    require(job.wait() == 0, "the Atari job succeeds")
    log_message(f"Pong, {steps:,} steps: {node_bytes / steps:,.0f} bytes per step between nodes")
    log_message(f"and {store_bytes / steps:,.0f} to the object store, with a checkpoint every 15 s")


def main() -> None:
    namespaces.enter_namespaces()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer(namespaces.GATEWAY, 9000, verbose=False).start()
    os.environ |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "AWS_ENDPOINT_URL": f"http://{namespaces.GATEWAY}:9000",
        "AWS_ACCESS_KEY_ID": "drill",
        "AWS_SECRET_ACCESS_KEY": "drill",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    boto3.client("s3").create_bucket(Bucket="runs")
    measure_atari(cluster := train_through_failures())
    cluster.require_no_spills()
    log_message("The drill passed")


if __name__ == "__main__":
    main()
