"""Recovery from processes that crash or hang."""

import gc
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import (
    TESTS,
    UNSHARE,
    assert_logs_have_no_repeats,
    assert_no_row_mixes_episodes,
    get_object_store_stats,
    list_live_workers,
    make_child_environment,
    make_labelled_chunk,
    make_shard,
    needs_namespaces,
    read_checkpoint,
    read_json_lines,
    read_stored_rows,
    train,
    wait_until,
)

import bathyal
from bathyal import TrainingError
from bathyal.config import ReplayConfig
from bathyal.distributed import scheduler
from bathyal.driver.tracker import Tracker
from bathyal.policies.evaluation import evaluate
from bathyal.replay.rate_limiter import RateLimiter
from bathyal.replay.rows import RowFormat
from bathyal.replay.sampler import RowsMissingError, Sampler, make_local_exchange
from bathyal.replay.shard import NO_ROWS, Request, Shard
from bathyal.runtime.serial import SerialRuntime


@pytest.mark.ray
@pytest.mark.slow
def test_training_progress_survives_a_crash_or_hang_of_any_worker(monkeypatch):
    def read_manifest():
        return read_checkpoint("run").manifest

    def inject_failures():
        gc.disable()
        try:
            wait_until(
                lambda: read_checkpoint("run") and read_manifest().progress.solved_at_episode
            )
            for worker_name, signal_number in failures:
                pid, steps = (
                    list_live_workers()[worker_name]["Pid"],
                    read_manifest().progress.env_steps,
                )
                os.kill(pid, signal_number)
                wait_until(lambda: list_live_workers().get(worker_name, {"Pid": pid})["Pid"] != pid)  # noqa: B023
                steps = max(steps, read_manifest().progress.env_steps)
                wait_until(lambda: read_manifest().replay.env_steps > steps + 500)  # noqa: B023
            assert get_object_store_stats().object_store_bytes_primary_copy < 10e6  # no old weights
        finally:
            gc.enable()
            monkeypatch.setattr(Tracker, "steps_left", 0)  # the budget is reached

    failures = [
        (worker_name, signal.SIGKILL)
        for worker_name in ("actor 0", "replay shard 0", "the learner")
    ]
    failures += [("replay shard 1", signal.SIGSTOP)]
    monkeypatch.setattr(scheduler, "_EVICTION_SECONDS", 120)  # a slow start must not cause eviction
    versions, record_policy_lag = [], Tracker.record_policy_lag
    monkeypatch.setattr(
        Tracker,
        "record_policy_lag",
        lambda *call: (versions.append(call[1]), record_policy_lag(*call)),
    )
    settings = {"replay.shards": 2, "checkpoint.every_seconds": 0.5, "stop.when_solved": False}
    settings |= {"cluster.timeout_seconds": 6, "learner.device": "cpu", "env.kwargs.size": 8}
    settings |= {"cluster.room_seconds": 120}  # on a busy machine a process starts slowly
    settings |= {"agent.torso": "mlp"}  # whose optimiser counts its updates
    with ThreadPoolExecutor() as pool:
        injection = pool.submit(inject_failures)
        run = bathyal.train("deep-sea", out="run", actors=1, seconds=250, settings=settings)
        injection.result()
    losses = read_json_lines(run, "failures.jsonl")
    assert [(loss["part"], loss["unit"]) for loss in losses] == list(
        zip(dict(failures), ("env_steps", "rows", "updates", "rows"), strict=True)
    )
    assert "no answer in 6 s" in losses[-1]["cause"]
    assert versions == sorted(versions)
    training = read_checkpoint(run).read_state().learner.training
    (updates,) = {int(value) for name, value in training.items() if name.startswith("adam.step")}
    assert updates == run.summary.learner_steps - losses[2]["cost"]
    rows = read_stored_rows(run)
    missing_rows = run.summary.env_steps - len(rows.obs)
    assert missing_rows == pytest.approx(losses[1]["cost"] + losses[3]["cost"], abs=300)
    assert evaluate(run, 1).returns == pytest.approx([0.99])
    assert_logs_have_no_repeats(run)


@pytest.mark.ray
@needs_namespaces
@pytest.mark.slow
def test_workers_are_placed_by_label_as_nodes_join_and_leave():
    command = [*UNSHARE, sys.executable, TESTS / "shifting_cluster.py"]
    subprocess.run(command, env=make_child_environment(HOME=str(Path.cwd())), check=True)
    reliable_workers = {"the learner": "reliable", "replay shard 0": "reliable"}
    initial, after_join, after_removal = json.loads(Path("placements.json").read_text())
    assert initial == reliable_workers | {"actor": ["spot"]}
    assert after_join == reliable_workers | {"actor": ["spare", "spot"]}
    assert after_removal == dict.fromkeys(reliable_workers, "spare") | {"actor": ["spot"]}
    causes = {loss["cause"] for loss in read_json_lines("run", "failures.jsonl")}
    assert any(cause.startswith("it made room for") for cause in causes)


@pytest.mark.ray
def test_hung_actor_is_replaced_with_new_seeds_and_corrupts_no_row(tmp_path):
    kwargs = {"fault": "hang", "at": 600, "once": str(tmp_path / "failed")}
    settings = {"env.kwargs": kwargs, "agent.discount": 1, "actors.envs": 1}
    settings |= {"cluster.timeout_seconds": 4, "replay.samples_per_insert": 4}
    settings |= {"cluster.room_seconds": 120}
    run = train("run", "toys:Faulty-v0", settings, steps=1500, actors=1)
    rows, (loss,) = read_stored_rows(run), read_json_lines(run, "failures.jsonl")
    assert (loss["part"], loss["cost"], run.summary.env_steps) == ("actor 0", 16, 1500)
    assert len(rows.obs) > 1490
    assert_no_row_mixes_episodes(rows)


@pytest.mark.ray
def test_env_exception_ends_the_run_with_its_traceback():
    settings = {"env.kwargs": {"fault": "raise", "at": 600}, "actors.envs": 1}
    with pytest.raises(TrainingError, match=r"(?s)actor 0, step 600.*toys\.py.*a bug in the env"):
        train("run", "toys:Faulty-v0", settings, steps=1000, actors=1)
    assert read_checkpoint("run").manifest.progress.env_steps == 592


@pytest.mark.ray
@pytest.mark.slow
def test_actor_that_always_crashes_ends_the_run_after_three_attempts():
    settings = {"env.kwargs": {"fault": "exit", "at": 3}, "agent.calibration_steps": 0}
    with pytest.raises(
        TrainingError, match="actor 0 was lost 3 consecutive times: its process died"
    ):
        train("run", "toys:Faulty-v0", settings, steps=1000, actors=1)


def test_replacement_shard_ignores_priority_updates_for_the_lost_shard():
    lost_shard = make_shard(3, [1, 1, 1])
    replacement = Shard(3, 1.0, RowFormat(1, 0.9, np.inf), np.random.default_rng(0), generation=1)
    replacement.insert(make_labelled_chunk([7, 8]), np.ones(2, np.float32))
    keys = lost_shard.exchange(Request(NO_ROWS.keys, np.empty(0), 3)).keys
    reply = replacement.exchange(Request(keys, np.full(3, 100.0), 2))
    assert (reply.total_mass, reply.rows.action.tolist(), reply.total_age, len(replacement)) == (
        2,
        [7, 8],
        1,
        2,
    )


def test_sampler_excludes_a_lost_shard_until_it_is_restored():
    shards, lost_shards = [make_shard(1, [1], 0), make_shard(1, [3], 1)], set()

    def make_exchange(shard_index):
        return lambda request: (
            (lambda: NO_ROWS)
            if shard_index in lost_shards
            else make_local_exchange(shards[shard_index])(request)
        )

    sampler = Sampler([make_exchange(0), make_exchange(1)], np.random.default_rng(0))
    assert set(sampler.request_sample(64)().probability) == {0.25, 0.75}
    lost_shards.add(1)
    with pytest.raises(RowsMissingError):
        sampler.request_sample(64)()
    assert sampler.request_sample(64)().probability.tolist() == [1] * 64
    lost_shards.clear()
    sampler.request_sample(64)()
    assert set(sampler.request_sample(64)().probability) == {0.25, 0.75}


def test_replay_that_shrinks_below_warmup_warms_up_again():
    limiter = RateLimiter(ReplayConfig(warmup=100, samples_per_insert=8), 32, stored_rows=100)
    assert limiter.reserve_steps(500)
    limiter.commit_steps(500, 500)
    assert not limiter.reserve_steps(60)
    limiter.set_stored_rows(40)
    assert not limiter.reserve_batches(10)
    assert limiter.reserve_steps(64)
    limiter.commit_steps(64, 64)
    assert limiter.reserve_batches(10) == 1


def test_os_error_from_outside_the_store_is_not_blamed_on_the_run_directory(monkeypatch):
    def raise_os_error(*_):
        raise OSError("no such device")

    monkeypatch.setattr(SerialRuntime, "start_updates", raise_os_error)
    with pytest.raises(OSError, match=r"^no such device$"):
        train("run", "CartPole-v1", {"replay.warmup": 16}, steps=200)
