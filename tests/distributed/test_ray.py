import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from support import (
    COMMAND,
    TESTS,
    UNSHARE,
    has_trained,
    make_child_environment,
    needs_namespaces,
    read_episodes,
    read_json_lines,
    read_summary,
    run_cli,
    train,
    wait_until,
)
from toys import Tagged

from bathyal.distributed import cluster, supervisor

pytestmark = pytest.mark.ray

LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
CLUSTER_SCRIPT = """
import sys, ray
from bathyal.distributed.cluster import open_private_ray
with open_private_ray():
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.readline()
    alive = [a for a in ray._private.state.actors().values() if a["State"] != "DEAD"]
    result = ray.get(ray.remote(lambda: "running").remote(), timeout=60)
    print(f"\\nactors={len(alive)} {result}", flush=True)
    sys.stdin.readline()
"""
KILL_RAYLET_SCRIPT = """
import os, signal, sys, time
from bathyal.distributed.tasks import RayTaskPool
pool = RayTaskPool(sys.argv[1], jobs=1, process_count=1, needs_gpu=False)
future = pool.submit(lambda _: time.sleep(3600))
os.kill(int(sys.argv[2]), signal.SIGKILL)
print(future.exception(120))
pool.close()
"""


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_namespaces
def test_private_ray_uses_only_loopback_and_leaks_no_process(tmp_path):
    (temp_directory := tmp_path / ("t" * 90)).mkdir()
    train_command = [*COMMAND, "train", "deep-sea", "--actors", "2", "--episodes", "60"]
    command = [*UNSHARE, sys.executable, TESTS / "watch_network.py", *train_command]
    report = json.loads(
        subprocess.check_output(command, env=make_child_environment(TMPDIR=str(temp_directory)))
    )
    assert report["status"] == 0
    assert report["processes"] > 6
    assert report["listeners"]
    assert set(report["listeners"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert (report["packets"], report["leaked_pids"]) == (0, [])


def send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def find_descendant(process, name):
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() == name and is_running(child):
                return child
    return None


@pytest.mark.slow
def test_run_survives_suspension_and_no_process_outlives_sigkill():
    def get_update_count():
        return read_json_lines("run", "metrics.jsonl")[-1]["learner_steps"]

    command = [*COMMAND, "train", "--env", "CartPole-v1", "--actors", "1", "--out", "run"]
    command += ["--set", "cluster.timeout_seconds=5", "--set", "checkpoint.every_seconds=1"]
    with psutil.Popen(command, env=make_child_environment()) as training:
        try:
            wait_until(lambda: has_trained("run"))
            children = training.children(recursive=True)
            temp_directory = next(
                Path(p.cmdline()[-1]) for p in children if "cleanup.py" in str(p.cmdline())
            )
            assert temp_directory.is_dir()
            send_signal([training, *children], signal.SIGSTOP)
            time.sleep(6)
            update_count = get_update_count()
            training.resume()
            time.sleep(0.5)  # the training process checks for hangs before any worker can reply
            send_signal(children, signal.SIGCONT)
            wait_until(lambda: get_update_count() > update_count + 50)
        finally:
            training.kill()
    assert not Path("run/failures.jsonl").exists()
    assert len(children) > 5
    wait_until(lambda: not any(map(is_running, children)), seconds=20)
    assert not temp_directory.exists()


def test_run_restarts_its_private_ray_after_a_raylet_dies(tmp_path):
    """One raylet dies while Ray starts, and the next while checkpoints pass through its store."""
    command = [*COMMAND, "train", "--env", "ray_toys:Throttled-v0", "--actors", "1", "--out", "run"]
    settings = {"env.kwargs.release_file": tmp_path / "release", "stop.steps": 400}
    settings |= {"actors.envs": 1, "actors.chunk_steps": 8, "agent.calibration_steps": 0}
    settings |= {"replay.warmup": 16, "replay.samples_per_insert": 4}
    settings |= {"checkpoint.every_seconds": 0.1}
    command += [f"--set={key}={value}" for key, value in settings.items()]
    with psutil.Popen(command, env=make_child_environment()) as training:
        wait_until(lambda: find_descendant(training, "raylet"))
        find_descendant(training, "raylet").kill()
        wait_until(lambda: any(Path("run/checkpoints/replay").glob("*-0000.safetensors")), 240)
        descendants = training.children(recursive=True)
        find_descendant(training, "raylet").kill()
        (tmp_path / "release").touch()
    assert (training.returncode, read_summary("run")["env_steps"]) == (0, 400)
    losses = [(loss["part"], loss["cause"]) for loss in read_json_lines("run", "failures.jsonl")]
    assert losses == [("Ray", "its raylet died")] * 2
    assert not any(map(is_running, descendants))


def test_death_of_any_ray_server_raises_with_its_name():
    targets = ["gcs/gcs_server", "ray::DashboardAgent", "distributed.driver"]
    command = [sys.executable, TESTS / "kill_ray_servers.py", *targets]
    output = subprocess.check_output(command, env=make_child_environment(), text=True, timeout=240)
    gcs, agent, driver = (line for line in output.splitlines() if line.startswith("cause:"))
    assert gcs == "cause: its gcs_server died"
    assert agent in ("cause: its dashboard agent died", "cause: its raylet died")
    assert driver == "cause: its driver process ended with SIGKILL"


def test_address_auto_skips_a_private_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with suppress(ConnectionError):  # unless this machine also runs a real cluster
        assert cluster._find_local_cluster() != ray.get_runtime_context().gcs_address
    monkeypatch.setattr(cluster, "_PRIVATE_LABEL", "some-other-label")
    assert cluster._find_local_cluster()


def test_actors_close_their_envs_within_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_CLOSE_SECONDS", 4)
    kwargs = {"directory": str(tmp_path), "main_pid": os.getpid(), "hangs": True}
    train(
        "run", "ray_toys:Tracked-v0", {"env.kwargs": kwargs, "actors.envs": 1}, steps=20, actors=1
    )
    assert not list(tmp_path.glob("*.open"))
    assert len({file.name.split("-")[0] for file in tmp_path.glob("*.closed")}) == 2


@pytest.mark.slow
def test_run_trains_on_an_external_cluster_and_leaves_it_running():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER_SCRIPT], env=make_child_environment(), **pipes
    ) as cluster_process:
        address = cluster_process.stdout.readline().strip()
        join_arguments = ["train", "deep-sea", "--address", address]
        layout_options = ["--actors", 3, "--set", "replay.shards=2", "--out", "run"]
        training_result = run_cli(
            *join_arguments, *layout_options, env=make_child_environment(**LOOPBACK_ENVIRONMENT)
        )
        gpu_options = ["--set", "learner.device=cuda", "--set", "cluster.timeout_seconds=3"]
        gpu_result = run_cli(
            *join_arguments, *gpu_options, env=make_child_environment(**LOOPBACK_ENVIRONMENT)
        )
        print(file=cluster_process.stdin, flush=True)
        # Ray may print notices of its own.
        cluster_status = next(line for line in cluster_process.stdout if line.startswith("actors="))
        raylet = find_descendant(psutil.Process(cluster_process.pid), "raylet")
        command = [sys.executable, "-c", KILL_RAYLET_SCRIPT, address, str(raylet.pid)]
        failure = subprocess.check_output(
            command, env=make_child_environment(**LOOPBACK_ENVIRONMENT), text=True
        )
        cluster_process.kill()
    assert training_result.returncode == 0, training_result.stderr
    assert {episode["actor"] for episode in read_episodes("run")} == {"0", "1", "2"}
    assert json.loads(Path("run/summary.json").read_text())["status"] == "solved"
    assert cluster_status == "actors=0 running\n"
    assert "Ray was lost: its raylet died" in failure.splitlines()
    if not shutil.which("nvidia-smi"):
        assert "cannot schedule the learner" in gpu_result.stderr


def test_actors_train_and_evaluate_on_an_env_made_by_a_lambda():
    settings = {"eval.every_seconds": 0.2, "eval.episodes": 3}
    run = train("run", lambda: Tagged(3, 3), settings, steps=2400, actors=2)
    assert {episode["length"] for episode in read_episodes(run)} == {"3"}
    assert 0 < run.summary.best_eval_return < 3
