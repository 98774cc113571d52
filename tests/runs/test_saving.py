"""Damaged files, full disks and slow saves."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from support import (
    ENV,
    QUICK,
    assert_logs_have_no_repeats,
    assert_no_row_mixes_episodes,
    make_labelled_chunk,
    make_shard,
    read_checkpoint,
    read_file_contents,
    read_full_state,
    read_stored_rows,
    run_cli,
    train,
    wait_until,
)

import bathyal
from bathyal import InputError, TrainingError
from bathyal.runs import replay_snapshots
from bathyal.runs.manifest import Snapshot
from bathyal.runs.saver import Saver
from bathyal.storage.directory_store import DirectoryStore
from bathyal.storage.store import open_store

FREQUENT_CHECKPOINTS = QUICK | {"checkpoint.every_seconds": 0.05}
CORRUPTIONS = {
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    # Change the last "4", so that a manifest remains valid JSON with the same format version.
    "changed": lambda data: b"5".join(data.rsplit(b"4", 1)),
}


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("original")
    for steps in (200, 400):
        train(run, ENV, QUICK, steps=steps)
    return run


@pytest.fixture
def run(original_run):
    """Checkpoint 1 is at step 200, and checkpoint 2 at step 400."""
    return shutil.copytree(original_run, Path("run"))


def corrupt_file(path, kind="truncated"):
    path.write_bytes(CORRUPTIONS[kind](path.read_bytes()))


def add_write_hook(monkeypatch, hook):
    write = DirectoryStore.write
    monkeypatch.setattr(DirectoryStore, "write", lambda *call: (hook(call[1]), write(*call)))


def raise_enospc():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("kind", CORRUPTIONS)
@pytest.mark.parametrize("name", ["manifest.json", "config.toml", "last.*", "training.*"])
def test_damaged_checkpoint_is_reported_and_the_previous_one_is_used(run, name, kind, caplog):
    (path,) = (run / "checkpoints/000002").glob(name)
    corrupt_file(path, kind)
    assert train(run, ENV, QUICK, steps=200).summary.env_steps == 200
    assert caplog.messages == [f"{path} is damaged; using checkpoint 000001 instead"]
    assert (run / "checkpoints/000001").exists()  # the damaged one does not count towards `keep`
    assert_no_row_mixes_episodes(read_stored_rows(train(run, ENV, QUICK, steps=300)))
    assert_logs_have_no_repeats(run)


def test_no_file_is_modified_if_every_checkpoint_is_damaged(run):
    corrupt_file(run / "checkpoints/000001/manifest.json")
    (run / "checkpoints/000002/last.safetensors").unlink()
    before, result = read_file_contents(run), run_cli("train", run / "config.toml", "--out", run)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "000002/last.safetensors is missing; run/checkpoints/000001/manifest.json is" in line
    assert read_file_contents(run) == before
    with pytest.raises(InputError, match="no checkpoint is intact"):
        bathyal.load(run)


def test_transient_read_error_does_not_skip_a_checkpoint(run, monkeypatch):
    def read_or_fail(store, name):
        if name == "checkpoints/000002/training.safetensors":
            raise OSError(errno.EIO, "Input/output error")
        return read(store, name)

    read = DirectoryStore.read
    monkeypatch.setattr(DirectoryStore, "read", read_or_fail)
    with pytest.raises(InputError, match="Input/output error"):
        train(run, ENV, QUICK, steps=600)


def test_damaged_segment_loses_only_its_own_rows(run, caplog):
    before = read_full_state(run)
    corrupt_file(run / "checkpoints/replay/000002-0000.safetensors")
    version, arrays, replay = read_full_state(train(run, ENV, QUICK, steps=400))
    assert "000002-0000.safetensors is damaged" in caplog.text
    assert (version, arrays) == before[:2]
    assert replay == {id_: chunk for id_, chunk in before[2].items() if id_.incarnation == 0}


def test_damaged_priorities_lose_no_rows(run, caplog):
    before = read_full_state(run)[2]
    corrupt_file(run / "checkpoints/replay/000002-priorities.safetensors")
    after = read_full_state(train(run, ENV, QUICK, steps=400))[2]
    assert "equal priorities" in caplog.text
    assert {id_: c[:3] for id_, c in after.items()} == {id_: c[:3] for id_, c in before.items()}


def test_newer_format_is_rejected_without_falling_back_to_an_older_checkpoint(run):
    (run / "checkpoints/000002/manifest.json").write_text(json.dumps({"format": 99}))
    before = read_file_contents(run)
    for open_run in (lambda: bathyal.load(run), lambda: train(run, ENV, QUICK, steps=600)):
        with pytest.raises(InputError, match="has format 99, and this Bathyal reads formats up to"):
            open_run()
    assert read_file_contents(run) == before


@pytest.mark.parametrize("name", ["last.safetensors", "manifest.json"])
def test_persistently_full_disk_fails_the_run_and_corrupts_nothing(run, name, monkeypatch):
    before = read_full_state(run)
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        add_write_hook(patch, lambda file: file.endswith(name) and raise_enospc())
        train(run, ENV, FREQUENT_CHECKPOINTS, steps=10**9)
    assert read_full_state(run) == before
    assert not (run / "checkpoints/000003").exists()
    assert train(run, ENV, QUICK, steps=600).summary.env_steps == 600
    assert_logs_have_no_repeats(run)


def test_failed_save_is_retried_and_loses_no_rows(run, monkeypatch, caplog):
    failing_files = {"training.safetensors", "priorities.safetensors"}

    def fail_once_each(file):
        for name in list(filter(file.endswith, failing_files)):
            failing_files.remove(name)
            raise_enospc()

    add_write_hook(monkeypatch, fail_once_each)
    resumed = train(run, ENV, FREQUENT_CHECKPOINTS, steps=3000)
    assert caplog.text.count("No space left") == 2
    assert len(read_stored_rows(resumed).obs) > 2970  # all but the last steps of each env


def test_checkpoint_is_saved_if_the_replay_snapshot_runs_out_of_space(run, monkeypatch):
    rows = read_full_state(run)[2]
    add_write_hook(monkeypatch, lambda file: "priorities" in file and raise_enospc())
    with pytest.raises(TrainingError, match=r"saved, but replay only up to step 400: .*No space"):
        train(run, ENV, QUICK, steps=600)
    assert read_checkpoint(run).manifest.progress.env_steps == 600
    assert read_full_state(run)[2] == rows
    assert not list(run.glob("checkpoints/replay/000003*"))


def test_slow_snapshot_blocks_neither_training_nor_the_checkpoint_on_sigterm(run, monkeypatch):
    def read_saved_steps():
        return read_checkpoint(run).manifest.progress.env_steps

    def stop_run():
        try:
            wait_until(lambda: read_saved_steps() > 1500, seconds=60)
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(
                lambda: final_save_started.is_set() and read_saved_steps() == requested_steps[-1],
                seconds=60,
            )
            snapshot_steps.append(read_checkpoint(run).manifest.replay.env_steps)
        finally:
            released.set()

    def record_save(saver, state, *arguments):
        requested_steps.append(state.progress.env_steps)
        start_save(saver, state, *arguments)

    released, final_save_started, requested_steps, snapshot_steps = (
        threading.Event(),
        threading.Event(),
        [],
        [],
    )
    start_save, wait_until_saved = Saver.start_save, Saver.wait_until_saved
    monkeypatch.setattr(Saver, "start_save", record_save)
    monkeypatch.setattr(
        Saver, "wait_until_saved", lambda saver: (final_save_started.set(), wait_until_saved(saver))
    )
    add_write_hook(monkeypatch, lambda file: "/replay/" in file and released.wait())
    threading.Thread(target=stop_run).start()
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved"):
        train(run, ENV, FREQUENT_CHECKPOINTS, seconds=90)
    assert snapshot_steps == [400]
    assert read_checkpoint(run).manifest.replay.env_steps == read_saved_steps() > 1500


def test_segments_load_oldest_first_with_any_shard_count(monkeypatch):
    monkeypatch.setattr(replay_snapshots, "_SEGMENT_BYTES", 3 * replay_snapshots._MIN_CHUNK_BYTES)
    settings = {"replay.warmup": 1000, "replay.shards": 3, "actors.envs": 1}
    before = read_full_state(train("run", ENV, settings, steps=960))[2]
    assert len(read_checkpoint("run").manifest.replay.segments) == 20
    reduced_settings = {"replay.warmup": 160, "replay.capacity": 160, "actors.envs": 1}
    retained_chunks = read_full_state(train("run", ENV, reduced_settings, steps=960))[2]
    assert np.mean([chunk.sequence for chunk in retained_chunks]) > 52
    assert all(before[chunk][:3] == stored[:3] for chunk, stored in retained_chunks.items())


def test_rows_of_a_shard_lost_during_a_snapshot_do_not_count_as_saved():
    shard, snapshot_store = (
        make_shard(10, [1, 1, 1]),
        replay_snapshots.ReplaySnapshotStore(open_store("run"), Snapshot()),
    )
    source = replay_snapshots.ShardSource(lambda: shard.take_snapshot({0: 9}), shard.get_chunks)
    snapshot_store.save_snapshot(0, 3, [source], bool)
    shard.insert(make_labelled_chunk([7, 8], sequence=1), np.ones(2, np.float32))
    snapshot_store.save_snapshot(1, 5, [source._replace(get_chunks=lambda _: [])], bool)
    assert snapshot_store.insert_counts[0] == 3
    assert [len(priorities) for *_, priorities in snapshot_store.reload_shard(0)] == [3]
