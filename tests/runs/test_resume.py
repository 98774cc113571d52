import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import (
    COMMAND,
    ENV,
    QUICK,
    TESTS,
    assert_logs_have_no_repeats,
    make_child_environment,
    on_ray,
    read_checkpoint,
    read_file_contents,
    read_full_state,
    read_json_lines,
    read_stored_rows,
    read_summary,
    run_cli,
    train,
    wait_until,
)

import bathyal
from bathyal import InputError, TrainingError
from bathyal.policies.evaluation import evaluate
from bathyal.storage.store import open_store


@pytest.mark.parametrize(
    ("actors", "changes"),
    [(0, {"replay.capacity": 500}), (0, {"replay.shards": 3}), on_ray(1, {"replay.shards": 3})],
)
def test_resume_restores_the_saved_state_exactly(actors, changes):
    initial_settings = QUICK | {
        key: value for key, value in changes.items() if key != "replay.shards"
    }
    before = read_full_state(train("run", ENV, initial_settings, steps=800))
    assert any(name.startswith("adam.exp_avg_sq") for name in before[1])
    run = train("run", ENV, QUICK | changes, steps=800, actors=actors)  # loads, then saves again
    assert read_checkpoint(run).number == 2
    assert read_full_state(run) == before


def test_chunks_are_written_once_and_pruned_when_evicted():
    for steps in range(400, 2001, 400):
        train("run", ENV, QUICK | {"replay.capacity": 300}, steps=steps)
    names = sorted(path.name for path in Path("run/checkpoints").iterdir())
    assert names == ["000004", "000005", "replay"]
    assert len(list(Path("run/checkpoints/replay").iterdir())) == 4  # a segment and priorities each


@pytest.mark.parametrize(
    ("actors", "stop_signal"), [(0, signal.SIGINT), (0, signal.SIGKILL), on_ray(1, signal.SIGTERM)]
)
@pytest.mark.slow
def test_same_command_finishes_a_stopped_run(actors, stop_signal):
    def is_half_done():
        return (saved := read_checkpoint("run")) and saved.manifest.progress.env_steps >= 5000

    arguments = ["train", "--env", ENV, "--out", "run", "--steps", "10000", "--actors", str(actors)]
    arguments += ["--set", "checkpoint.every_seconds=0.2", "--set", "replay.samples_per_insert=16"]
    command = [*COMMAND, *arguments]
    with subprocess.Popen(command, env=make_child_environment(), start_new_session=True) as process:
        wait_until(is_half_done)
        # Signal the whole process group, as a terminal or `timeout` does.
        os.killpg(process.pid, stop_signal)
    summary, (version, _, rows) = read_summary("run"), read_full_state("run")
    if stop_signal != signal.SIGKILL:
        assert (process.returncode, summary["status"]) == (128 + stop_signal, "stopped")
        manifest = read_checkpoint("run").manifest
        assert manifest.progress.env_steps == manifest.replay.env_steps == summary["env_steps"]
        assert version == summary["learner_steps"]
    assert summary["env_steps"] < 10_000
    assert "Resuming" in run_cli(*arguments).stderr
    assert read_summary("run")["env_steps"] == 10_000
    assert_logs_have_no_repeats("run")
    resumed_rows = read_full_state("run")[2]
    assert all(resumed_rows[chunk][:3] == stored[:3] for chunk, stored in rows.items())
    failures = (
        read_json_lines("run", "failures.jsonl") if Path("run/failures.jsonl").exists() else []
    )
    assert [line["part"] for line in failures] == ["the main process"] * (
        stop_signal == signal.SIGKILL
    )


def test_checkpoint_determines_all_random_state():
    settings = QUICK | {"agent.torso": "toys:dropout_torso"}
    shutil.copytree(train("one", ENV, settings, steps=400), "other")
    before = read_full_state("one")
    first_state, second_state = (
        read_full_state(train(out, ENV, settings, steps=800)) for out in ("one", "other")
    )
    assert first_state == second_state != before


def test_pixel_run_keeps_its_torso_on_another_device(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bathyal.settings.defaults.expects_gpu", lambda *_: True)
        first_run = train("run", "ALE/Pong-v5", {"actors.envs": 1}, steps=32)
    resumed_run = train("run", "ALE/Pong-v5", {"actors.envs": 1}, steps=64)
    assert (first_run.config.agent.torso, resumed_run.config.agent.torso) == ("nature", "nature")
    assert resumed_run.summary.env_steps == 64


def test_warm_start_copies_weights_and_resumes_without_the_source_run():
    source_run = train("old", ENV, QUICK | {"agent.heads": 3, "agent.prior_scale": 2}, steps=400)
    options = {"settings": {"agent.discount": 0.5, "replay.warmup": 1000}, "start_from": source_run}
    new_run = train("new", ENV, steps=100, seed=1, **options)
    assert (new_run.summary.env_steps, new_run.summary.learner_steps) == (100, 0)
    np.testing.assert_array_equal(
        *(bathyal.load(run).q_values([0.5, 1]) for run in (source_run, new_run))
    )
    for change in ({"agent.heads": 4}, {"agent.prior_scale": 1}, {"agent.name": "bs"}):
        with pytest.raises(InputError, match=f"{next(iter(change))}=.* cannot change"):
            train("refused", ENV, change, steps=100, start_from=source_run)
    with pytest.raises(InputError, match=r"shape \(2,\) and 4 actions, not"):
        train("refused", "CartPole-v1", steps=100, start_from=source_run)
    assert not Path("refused").exists()
    shutil.rmtree("old")
    assert train("new", ENV, steps=200, seed=1, **options).summary.env_steps == 200
    assert train("new", ENV, steps=300, seed=1).config.agent.heads == 3
    with pytest.raises(InputError, match="start_from=old, which cannot change to other"):
        train("new", ENV, steps=400, seed=1, start_from="other")


@pytest.mark.parametrize(
    ("actors", "field"), [(0, "reward"), (0, "observation"), on_ray(1, "reward")]
)
def test_nan_stops_the_run_and_previous_chunks_are_saved(actors, field):
    settings = {"env.kwargs": {"fault": field, "at": 600}, "actors.envs": 1}
    with pytest.raises(TrainingError, match=f"actor 0, step 600: the {field} is not finite"):
        train("run", "toys:Faulty-v0", QUICK | settings, steps=2000, actors=actors)
    assert read_checkpoint("run").manifest.progress.env_steps == 592  # every chunk before it
    assert np.isfinite(bathyal.load("run").q_values([0.5, 1])).all()
    assert read_summary("run")["status"] == "failed"


def test_diverged_weights_are_not_checkpointed():
    before = read_full_state(train("run", ENV, QUICK, steps=400))
    with pytest.raises(TrainingError, match=r"learner, update \d+: .* not finite"):
        train("run", ENV, QUICK | {"learner.learning_rate": 1e30}, steps=800)
    assert read_full_state("run") == before


@pytest.mark.parametrize("change", [{"agent.heads": 3}, {"seed": 1}, {"env.kwargs.longest": 5}])
def test_changing_an_immutable_setting_is_rejected_and_modifies_no_file(change):
    before = read_file_contents(train("run", ENV, QUICK, steps=200))
    with pytest.raises(InputError, match=f"{next(iter(change))}=.* cannot change"):
        train("run", ENV, QUICK | change, steps=400)
    assert read_file_contents("run") == before


def test_resume_reports_changed_settings_and_an_exhausted_budget(capsys):
    train("run", ENV, {"learner.learning_rate": 0.5}, steps=100)
    bathyal.train(env=ENV, out="run", steps=100)
    stderr = capsys.readouterr().err
    assert "learner.learning_rate changes from 0.5 to 0.001" in stderr
    assert "Nothing to do" in stderr


def test_concurrent_run_is_rejected():
    with open_store("run").acquire_lock(), pytest.raises(InputError, match="another run"):
        train("run", ENV, steps=10)


def test_user_files_are_not_overwritten():
    Path("config.toml").write_text("# mine")
    with pytest.raises(InputError, match="no checkpoint"):
        train(".", ENV, steps=10)
    assert Path("config.toml").read_text() == "# mine"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_run_in_each_stored_format_evaluates_and_resumes(version):
    shutil.copytree(TESTS / f"data/format-{version}", "run")
    before = read_full_state("run")
    assert evaluate(Path("run"), 2).returns == pytest.approx([0.99, 0.99])
    run = bathyal.train("run/config.toml", out="run", episodes=110, quiet=True)
    assert read_full_state(run)[2].keys() > before[2].keys()
    rows = read_stored_rows(run)
    assert len(rows.obs) == 110 * 4
    assert np.array_equal(rows.next_obs // 4, rows.obs // 4 + 1)  # each step descends one row
    first_reward_step = run.summary.first_reward_step  # formats 1 and 2 do not store it
    assert first_reward_step < 400 if version == 3 else first_reward_step is None
    assert_logs_have_no_repeats(run)
