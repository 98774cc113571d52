"""Every exit path saves the run, and a failed write to a stream does not change the outcome."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import Future

import numpy as np
import psutil
import pytest
import toys
from support import (
    BANDIT,
    COMMAND,
    NO_LEARNING,
    has_trained,
    make_child_environment,
    read_checkpoint,
    read_summary,
    train,
    wait_until,
)

import bathyal
from bathyal.driver import loop
from bathyal.driver.signals import StopSignals
from bathyal.errors import Stopped
from bathyal.runtime import serial

EVALUATING = BANDIT | {"eval.every_steps": 100, "eval.episodes": 1, "eval.background": False}


def make_env():
    return toys.Counter(5)


@pytest.fixture
def frequent_callbacks(monkeypatch):
    monkeypatch.setattr(loop, "_CALLBACK_SECONDS", 0)


def test_hangup_with_a_closed_pipe_saves_and_exits_with_the_signal_status():
    command = [*COMMAND, "train", "--env", "CartPole-v1", "--steps", "1e8", "--out", "run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=make_child_environment(), **pipes) as process:
        process.stdout.close()
        wait_until(lambda: has_trained("run") or process.poll() is not None)
        process.send_signal(signal.SIGHUP)
    summary = read_summary("run")
    assert (process.returncode, summary["status"]) == (128 + signal.SIGHUP, "stopped")
    assert read_checkpoint("run").manifest.replay.env_steps == summary["env_steps"] > 0


def test_run_finishes_when_progress_and_an_envs_print_cannot_be_written(monkeypatch):
    class PrintingEnv(toys.Counter):
        def step(self, action):
            print("step", flush=True)
            return super().step(action)

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream, monkeypatch.context() as patch:  # closing flushes
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        run = bathyal.train(env=PrintingEnv, steps=40)
        assert sys.stdout is stream
    assert run.summary.status == "finished"


def test_hangup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopSignals(owns_process=False) as signals:
            signal.raise_signal(signal.SIGHUP)
        assert not signals.is_pending()
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_repeated_hangup_does_not_abort_the_save(monkeypatch):
    monkeypatch.setattr("bathyal.driver.signals._DEBOUNCE_SECONDS", 0)
    with StopSignals(owns_process=False) as signals:
        signals.defer_signals()
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)
        assert signals.received == signal.SIGHUP
        with pytest.raises(Stopped):
            signal.raise_signal(signal.SIGTERM)


def test_ctrl_z_suspends_and_resumes_worker_processes():
    code = "from bathyal.utils.worker import WorkerProcess; w = WorkerProcess(1); "
    code += "input('ready\\n'); w.kill(); w.join()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], process_group=0, **pipes) as parent:
        try:
            parent.stdout.readline()
            processes = [psutil.Process(parent.pid), *psutil.Process(parent.pid).children()]
            assert len(processes) == 2
            os.killpg(parent.pid, signal.SIGTSTP)
            wait_until(
                lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED}
            )
            os.killpg(parent.pid, signal.SIGCONT)
            wait_until(
                lambda: psutil.STATUS_STOPPED not in {process.status() for process in processes}
            )
        finally:
            parent.kill()


@pytest.mark.parametrize(
    ("result", "expected_status"),
    [(True, "stopped"), (np.True_, "stopped"), (Future(), "finished"), (1, "finished")],
)
def test_only_a_true_boolean_from_the_callback_stops_the_run(
    frequent_callbacks, result, expected_status
):
    run = train("run", make_env, NO_LEARNING, steps=200, callback=lambda _: result)
    assert run.summary.status == expected_status


def test_callback_that_stops_between_evaluations_gets_the_last_weights_evaluated(
    frequent_callbacks,
):
    def stop_after_step_150(metrics):
        return metrics["env_steps"] > 150

    run = train("run", make_env, EVALUATING, steps=1000, callback=stop_after_step_150)
    progress = read_checkpoint(run).manifest.progress
    assert progress.evaluated_learner_steps == progress.learner_steps


@pytest.mark.parametrize(("stop_step", "is_stale"), [(190, True), (450, False)])
def test_best_weights_are_stale_long_after_the_last_evaluation(
    frequent_callbacks, stop_step, is_stale
):
    def exit_at_stop_step(metrics):
        if metrics["env_steps"] >= stop_step:
            sys.exit()

    with pytest.raises(SystemExit):
        train("run", make_env, EVALUATING, steps=1000, callback=exit_at_stop_step)
    progress = read_checkpoint("run").manifest.progress
    assert progress.env_steps >= stop_step
    assert (bathyal.load("run").learner_steps == progress.learner_steps) == is_stale


@pytest.mark.parametrize(
    "target", ["actors.rollouts.Evaluation.run_episodes", "actors.actor.Actor._insert_fragment"]
)
def test_exception_outside_the_learner_is_raised_after_a_save(
    frequent_callbacks, monkeypatch, target
):
    def break_target_after_step_50(metrics):
        if metrics["env_steps"] > 50:
            monkeypatch.setattr(f"bathyal.{target}", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        train("run", make_env, EVALUATING, steps=1000, callback=break_target_after_step_50)
    summary = read_summary("run")
    assert summary["status"] == "failed"
    assert read_checkpoint("run").manifest.replay.env_steps == summary["env_steps"] > 50


def test_finished_run_is_freed_without_garbage_collection(monkeypatch):
    def track_components(runtime):
        learner = runtime.learner
        components = (*runtime.shards, runtime.actor, runtime.actor.agent, learner, learner.agent)
        references.extend(
            map(weakref.ref, (*components, learner.target, *learner.agent.parameters()))
        )
        return restore_replay(runtime)

    references, restore_replay = [], serial.SerialRuntime.restore_replay
    monkeypatch.setattr(serial.SerialRuntime, "restore_replay", track_components)
    gc.disable()
    try:
        train("run", "CartPole-v1", {"replay.warmup": 40}, steps=100)
        assert references
        assert [
            type(reference()).__name__ for reference in references if reference() is not None
        ] == []
    finally:
        gc.enable()
