"""Resource limits, resource-dependent defaults and bottleneck reports."""

import json
import os
import re
import tomllib

import psutil
import pytest
import torch
from support import both_runtimes, make_toy_settings, read_stored_chunks, train

import bathyal
from bathyal import InputError
from bathyal.api import prepare_setup
from bathyal.driver.preview import format_plan
from bathyal.driver.stage_times import StageTimes
from bathyal.networks.device import select_actor_device
from bathyal.settings import capacity, resources
from bathyal.utils import machine

GIB = 2**30


@pytest.mark.parametrize(
    ("cores", "actors", "expected"),
    [
        (2, None, (0, 32, 1, 1, "cuda")),
        (16, None, (4, 64, 5, 2, "cuda")),
        (128, None, (12, 64, 5, 6, "cuda")),
        (16, 14, (14, 16, 1, 2, "cpu")),
    ],
)
def test_atari_with_a_gpu_uses_few_actors_with_many_envs(cores, actors, expected, monkeypatch):
    monkeypatch.setattr(resources, "count_usable_cores", lambda: cores)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    config, _, task, _ = prepare_setup("atari", {}, actors=actors, steps=1000)
    layout = config.actors.count, config.actors.envs, config.actors.threads, config.replay.shards
    assert (*layout, select_actor_device(config, task).type) == expected


def test_container_limits_apply(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    unlimited = machine.count_usable_cores(), machine.get_usable_memory()
    for cpu_quota, memory_limit, expected in [("max", "max", unlimited), (50_000, GIB, (1, GIB))]:
        (tmp_path / "cpu.max").write_text(f"{cpu_quota} 100000\n")
        (tmp_path / "memory.max").write_text(f"{memory_limit}\n")
        assert (machine.count_usable_cores(), machine.get_usable_memory()) == expected


@pytest.mark.parametrize(
    ("own_cgroups", "files"),
    [
        (
            "0::/slurm/job_7/step_0/task_0",
            {
                "slurm/memory.max": 4 * GIB,
                "slurm/job_7/memory.max": GIB,
                "slurm/job_7/cpu.max": "250000 100000",
                "slurm/job_7/step_0/task_0/memory.max": "max",
                "slurm/job_8/memory.max": GIB // 2,
            },
        ),
        (
            "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/docker/unmounted\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job_7/memory.limit_in_bytes": GIB,
                "cpu,cpuacct/cpu.cfs_quota_us": 250_000,
                "cpu,cpuacct/cpu.cfs_period_us": 100_000,
                "cpu,cpuacct/docker/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/docker/cpu.cfs_period_us": 100_000,
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_limits_of_ancestor_cgroups_apply(own_cgroups, files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    for name, content in (files | {"own": own_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (machine.count_usable_cores(), machine.get_usable_memory()) == (3, GIB)


def test_replay_capacity_shrinks_to_fit_unless_set_explicitly(monkeypatch):
    monkeypatch.setattr(capacity, "get_usable_memory", lambda: GIB // 4)
    assert prepare_setup("atari", {}).config.replay.capacity == 200_000
    assert prepare_setup("atari", {}, steps=100_000).config.replay.capacity == 1_000_000
    with pytest.raises(InputError, match=r"about 0\.\d GiB.* has 0\.2 GiB.* 200,000 rows"):
        prepare_setup("atari", {"replay.capacity": 1_000_000})


def test_plan_is_toml_and_estimates_the_stored_row_size():
    text = format_plan(prepare_setup("atari", {"learner.device": "cpu"}, actors=2))
    assert tomllib.loads(text)["actors"]["count"] == 2
    assert "# Processes: 5 " in text
    assert f"# CPUs:      {machine.count_usable_cores()} here" in text
    chunks = read_stored_chunks(train("run", "ALE/Pong-v5", steps=4096))
    row_bytes = sum(chunk.nbytes for chunk in chunks) / sum(len(chunk.rows) for chunk in chunks)
    assert int(re.search(r"about (\d+) bytes", text)[1]) == pytest.approx(37 + row_bytes, rel=0.2)


@both_runtimes
@pytest.mark.slow
def test_slow_env_is_reported_in_metrics_and_final_output(actors, capsys):
    settings = {"replay.warmup": 16, "replay.samples_per_insert": 8, "actors.chunk_steps": 4}
    settings = make_toy_settings(settings | {"agent.calibration_steps": 0}, seconds=0.01)
    run = bathyal.train(env="toys:Slow-v0", settings=settings, steps=640, actors=actors)
    assert "Limited by the actors: stepping environments took" in capsys.readouterr().err
    lines = list(map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()))
    assert max(line.get("time/env", 0) for line in lines) > 0.5
    assert 0 <= lines[-1]["policy_lag"] <= 2 * bool(actors)
    assert 100 < lines[-1]["sample_age"] < 640


@pytest.mark.parametrize(
    ("actors", "seconds", "expected"),
    [
        (0, {"env": 2, "update": 7, "sample": 1}, "learner: updating the networks took 70%"),
        (0, {"env": 2, "update": 1, "evaluate": 7}, "eval.every_seconds"),
        (4, {"env": 16, "update": 2, "sample": 7}, "replay.shards"),
        (4, {"env": 30, "policy": 8, "update": 7}, "actors: stepping environments took 75%"),
        (4, {"env": 8, "update": 3}, "busy 30% of the time and the actors 20%"),
    ],
)
def test_bottleneck_report_names_the_busiest_worker(actors, seconds, expected):
    stage_times = StageTimes(prepare_setup("deep-sea", {}, actors=actors).config, start_seconds=5)
    stage_times.add_seconds(seconds)
    assert expected in stage_times.describe_bottleneck(now=15)


def test_bottleneck_report_suggests_a_finite_samples_per_insert():
    stage_times = StageTimes(
        prepare_setup("deep-sea", {"replay.samples_per_insert": "inf"}).config, start_seconds=0
    )
    stage_times.add_seconds({"update": 9})
    assert stage_times.describe_bottleneck(now=10).endswith(
        "set a finite replay.samples_per_insert."
    )


def test_resumed_run_keeps_its_replay_capacity_if_it_fits(monkeypatch):
    train("run", "toys:Counter-v0", steps=64)
    monkeypatch.setattr(capacity, "get_usable_memory", lambda: 200 * 2**20)
    assert (
        prepare_setup(None, {}, env="toys:Counter-v0", episodes=1).config.replay.capacity
        < 1_000_000
    )
    for start, options in [(None, {"env": "toys:Counter-v0"}), ("run/config.toml", {})]:
        config = prepare_setup(start, {}, out="run", episodes=1, **options).config
        assert config.replay.capacity == 1_000_000
    monkeypatch.setattr(capacity, "get_usable_memory", lambda: 100 * 2**20)
    with pytest.raises(InputError, match="capacity=1000000 would need about"):
        prepare_setup(None, {}, env="toys:Counter-v0", out="run", episodes=1)


def test_plan_uses_cpu_affinity_instead_of_the_total_core_count(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(psutil, "cpu_count", lambda *_: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 70})
    monkeypatch.setattr(machine, "_read_cpu_quotas", list)
    assert "# CPUs:      2 here" in format_plan(prepare_setup("deep-sea", {}, actors=2))
    with pytest.raises(InputError, match="32 actors are too many for 2 cores: the maximum is 8"):
        prepare_setup("deep-sea", {}, actors=32)
