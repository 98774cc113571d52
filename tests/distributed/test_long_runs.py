"""Every wait has a timeout, and memory use is bounded."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import (
    get_object_store_stats,
    list_live_workers,
    read_checkpoint,
    run_cli,
    train,
    wait_until,
)
from toys import Sampled

from bathyal import InputError, TrainingError
from bathyal.api import prepare_setup
from bathyal.driver.tracker import Tracker


@pytest.mark.parametrize(("fault_step", "saved_steps"), [(3, None), (600, 592)])
def test_hung_env_in_the_training_process_ends_the_run(fault_step, saved_steps):
    settings = {"env.kwargs": {"fault": "hang", "at": fault_step}, "actors.envs": 1}
    expected_message = r"timed out after cluster.timeout_seconds=0.5, at .*toys.py, line"
    with pytest.raises(TrainingError, match=expected_message):
        train("run", "toys:Faulty-v0", settings | {"cluster.timeout_seconds": 0.5}, steps=1000)
    checkpoint = read_checkpoint("run")
    assert (checkpoint and checkpoint.manifest.progress.env_steps) == saved_steps


@pytest.mark.parametrize(
    ("is_listening", "expected_message"),
    [(False, "refused"), (True, "timed out after cluster.timeout_seconds=1")],
)
def test_address_without_ray_is_rejected(is_listening, expected_message):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        address = "{}:{}".format(*server.getsockname())
        result = run_cli(
            "train", "deep-sea", "--address", address, "--set", "cluster.timeout_seconds=1"
        )
    assert result.returncode == 2
    assert f"cannot join a Ray cluster at {address}" in result.stderr
    assert expected_message in result.stderr


def test_cuda_learner_without_a_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InputError, match="is cuda, but torch finds 0 GPUs"):
        prepare_setup("deep-sea", {"learner.device": "cuda"}, actors=1)


@pytest.mark.ray
def test_scheduling_timeout_names_the_missing_node_label():
    settings = {"cluster.reliable_nodes": "tier=gold", "cluster.room_seconds": 1}
    with pytest.raises(TrainingError, match=r"within 1 s.* 0 node\(s\) labelled tier=gold"):
        train("run", "CartPole-v1", settings, steps=100, actors=1)


@pytest.mark.ray
def test_replay_larger_than_cluster_memory_is_rejected():
    with pytest.raises(InputError, match=r"would need about [\d,.]+ GiB in 1 shards, and the clu"):
        train(
            "run", "CartPole-v1", {"replay.capacity": 10**12}, seconds=1, address="auto", actors=1
        )


@pytest.mark.ray
@pytest.mark.slow
def test_memory_is_constant_with_full_replay_and_a_slow_learner(monkeypatch):
    def measure_memory_at(steps):
        wait_until(
            lambda: (
                (checkpoint := read_checkpoint("run"))
                and checkpoint.manifest.replay.env_steps > steps
            )
        )
        pids = [worker["Pid"] for worker in list_live_workers().values()]
        return sum(psutil.Process(pid).memory_full_info().uss for pid in pids)

    def measure_memory_growth():
        try:
            wait_until(
                lambda: (
                    (checkpoint := read_checkpoint("run")) and checkpoint.manifest.progress.samples
                )
            )
            start = read_checkpoint("run").manifest.progress.env_steps + 2000
            return measure_memory_at(start), measure_memory_at(start + 10_000)
        finally:
            monkeypatch.setattr(Tracker, "steps_left", 0)

    # 10 KB per row.
    make_noise_env = partial(Sampled, Box(0, 255, (1, 84, 84), np.uint8), Discrete(2))
    settings = {"agent.torso": "toys:sleepy_torso", "replay.samples_per_insert": "inf"}
    settings |= {"replay.capacity": 1000, "checkpoint.every_seconds": 1}
    with ThreadPoolExecutor() as pool:
        measurement = pool.submit(measure_memory_growth)
        run = train("run", make_noise_env, settings, seconds=250, actors=1)
        before, after = measurement.result()
    assert run.summary.learner_steps <= run.summary.seconds + 2
    assert after - before < 30e6  # the rows inserted meanwhile total 100 MB
    assert get_object_store_stats().spilled_bytes_total == 0
