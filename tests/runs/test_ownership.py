"""A run changes only files that it wrote, and follows its directory."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest
from support import (
    ENV,
    NO_LEARNING,
    assert_logs_have_no_repeats,
    read_checkpoint,
    read_summary,
    train,
)

import bathyal
from bathyal import InputError, TrainingError
from bathyal.driver import loop
from bathyal.storage import lease
from bathyal.storage.paths import pin_working_directory
from bathyal.storage.store import open_store

SETTINGS = NO_LEARNING | {"agent.calibration_steps": 0, "checkpoint.keep": 1}


def write_files(directory, names):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"format": 1}')
    return paths


def train_with_action(monkeypatch, action):
    """Calls `action` once, in the middle of the run."""
    pending = [action]

    def callback(metrics):
        if metrics["env_steps"] >= 100 and pending:
            pending.pop()()

    monkeypatch.setattr(loop, "_CALLBACK_SECONDS", 0)
    return train("run", ENV, SETTINGS, steps=400, callback=callback)


@pytest.fixture
def without_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)


def test_user_files_survive_checkpointing_and_pruning():
    names = ["000000/model.pt", "000001/last.safetensors", "000001/config.toml"]
    names += ["replay/000002-0000.safetensors", "replay/000000.safetensors.partial"]
    paths = write_files("run/checkpoints", names)
    paths += write_files("run", ["config.toml.partial", "result.json", "events.out.tfevents.1"])
    Path("elsewhere").mkdir()
    Path("run/checkpoints/000003").symlink_to(Path("elsewhere").absolute())
    first_directory = (
        f"run/checkpoints/{read_checkpoint(train('run', ENV, SETTINGS, steps=40)).number:06}"
    )
    paths += write_files(first_directory, ["notes.txt", "best.safetensors"])
    paths += write_files("run/checkpoints", ["000006/manifest.json"])
    for steps in (80, 120):
        train("run", ENV, SETTINGS, steps=steps)
    assert {path.read_text() for path in paths} == {'{"format": 1}'}
    assert not list(Path("elsewhere").iterdir())
    assert {p.name for p in Path(first_directory).iterdir()} == {"best.safetensors", "notes.txt"}
    assert len(list(Path("run/checkpoints").glob("*/training.safetensors"))) == 1


def test_files_of_an_interrupted_save_are_pruned():
    train("run", ENV, SETTINGS, steps=40)
    unfinished = shutil.copytree("run/checkpoints/000001", Path("run/checkpoints/000002"))
    (unfinished / "manifest.json").rename(unfinished / f".bathyal-{0:016}.partial")
    replay = Path("run/checkpoints/replay")
    orphan = shutil.copy(replay / "000001-0000.safetensors", replay / "000002-0000.safetensors")
    train("run", ENV, SETTINGS, steps=80)
    assert not unfinished.exists()
    assert not orphan.exists()


@pytest.mark.parametrize("name", ["failures.jsonl", "checkpoints/000000/manifest.json"])
def test_new_run_rejects_a_directory_with_a_conflicting_file(name):
    (path,) = write_files("run", [name])
    with pytest.raises(InputError, match=rf"{path.name} .*choose another --out"):
        train("run", ENV, SETTINGS, steps=40)
    assert path.read_text() == '{"format": 1}'


def test_new_run_does_not_write_through_a_dangling_link():
    Path("run").mkdir()
    Path("run/episodes.csv").symlink_to("../target.csv")
    with pytest.raises(InputError, match=r"episodes\.csv"):
        train("run", ENV, SETTINGS, steps=40)
    assert not Path("target.csv").exists()


def test_resuming_a_hard_linked_copy_leaves_the_original_unchanged():
    train("run", ENV, SETTINGS, steps=40)
    shutil.copytree("run", "copy", copy_function=os.link)
    expected = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    train("copy", ENV, SETTINGS, steps=80)
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == expected


def test_resume_with_a_smaller_budget_keeps_the_settings_file():
    train("run", ENV, SETTINGS, steps=80)
    expected = Path("run/config.toml").read_text()
    train("run", ENV, SETTINGS, steps=40)
    assert Path("run/config.toml").read_text() == expected
    train("run", ENV, SETTINGS, steps=120)
    assert "steps = 120" in Path("run/config.toml").read_text()


def test_run_continues_in_its_renamed_directory(monkeypatch):
    def rename_and_reuse_name():
        Path("run").rename("renamed")
        Path("run").mkdir()

    run = train_with_action(monkeypatch, rename_and_reuse_name)
    assert run.path.samefile("renamed")
    assert not list(Path("run").iterdir())
    assert read_checkpoint(run).manifest.replay.env_steps == read_summary(run)["env_steps"] == 400
    assert_logs_have_no_repeats(run)


def test_run_fails_if_its_directory_is_deleted(monkeypatch):
    with pytest.raises(TrainingError, match="run was deleted"):
        train_with_action(monkeypatch, lambda: shutil.rmtree("run"))
    assert not Path("run").exists()


def test_run_fails_if_its_directory_is_emptied(monkeypatch):
    def delete_visible_files():
        shutil.rmtree("run/checkpoints")
        for path in Path("run").glob("[!.]*"):
            path.unlink()

    with pytest.raises(TrainingError, match="were deleted"):
        train_with_action(monkeypatch, delete_visible_files)


def test_log_that_an_editor_replaces_mid_run_loses_no_row(monkeypatch):
    def save_as_new_file():
        Path("edited").write_bytes(Path("run/episodes.csv").read_bytes().rstrip())
        Path("edited").replace("run/episodes.csv")

    assert_logs_have_no_repeats(train_with_action(monkeypatch, save_as_new_file))


def test_relative_paths_ignore_a_later_chdir(tmp_path):
    Path("scratch").mkdir()
    Path("settings.toml").write_text(f"env.id = '{ENV}'")
    with pin_working_directory():
        os.chdir("scratch")
        run = bathyal.train("settings.toml", out="run", steps=40, quiet=True)
    assert Path.cwd() == tmp_path
    assert run.path == Path("run")
    assert read_summary(run)["env_steps"] == 40


def test_without_flock_a_concurrent_run_is_rejected(without_flock):
    with open_store("run").acquire_lock(), pytest.raises(InputError, match="another run"):
        train("run", ENV, SETTINGS, steps=40)


def test_without_flock_the_lease_of_a_killed_run_expires(without_flock, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    train("run", ENV, SETTINGS, steps=40)
    (holder,) = Path("run/.lease").iterdir()
    holder.write_text("last renewal")
    assert train("run", ENV, SETTINGS, steps=80).summary.env_steps == 80
