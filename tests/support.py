"""Helpers that run the product's components and read what they stored."""

import csv
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bathyal
from bathyal.actors.actor import Actor
from bathyal.agents.weights import Weights
from bathyal.api import prepare_setup
from bathyal.replay.chunk import STEP, ChunkId, make_chunk
from bathyal.replay.rows import (
    RowFormat,
    decode_into,
    get_row_addresses,
    is_interleaved,
    join_rows,
    read_rows,
)
from bathyal.replay.shard import Shard
from bathyal.runs.checkpoints import find_latest_checkpoint
from bathyal.runs.replay_snapshots import ReplaySnapshotStore
from bathyal.storage.store import open_store

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-m", "bathyal"]
STARTING_ENVIRONMENT = dict(os.environ)  # before any Ray of ours adds to it
BANDIT = {"replay.warmup": 40, "learner.batch_size": 16, "replay.samples_per_insert": 8}
BANDIT |= {"actors.envs": 2, "agent.n_step": 1, "agent.discount": 0, "agent.epsilon": 0.5}
BANDIT |= {"learner.learning_rate": 2e-3}  # soon learns which action pays
ENV = "toys:Tagged-v0"
QUICK = {"replay.warmup": 100, "replay.shards": 2, "learner.target_period": 7, "agent.discount": 1}
NO_LEARNING = {"replay.warmup": 100_000}


UNSHARE = ["unshare", "--net", "--map-root-user"]
needs_namespaces = pytest.mark.skipif(
    not (shutil.which("unshare") and shutil.which("ip"))
    or subprocess.call([*UNSHARE, "true"]) != 0,
    reason="needs network namespaces and iproute2",
)


def on_ray(*values):
    return pytest.param(*values, marks=pytest.mark.ray)


both_runtimes = pytest.mark.parametrize("actors", [0, on_ray(1)])


def get_env_id(agent):
    """Return an easy task that this agent supports."""
    return {"ucb": "FrozenLake-v1", "d4pg": "Pendulum-v1"}.get(agent, "CartPole-v1")


def make_toy_settings(settings=None, **kwargs):
    return {"learner.device": "cpu", "env.kwargs": kwargs} | (settings or {})


def train(out, env, settings=None, **options):
    options = {"actors": 0} | options
    settings = {"learner.device": "cpu"} | (settings or {})
    return bathyal.train(env=env, out=out, settings=settings, quiet=True, **options)


def make_actor(env, settings=None, slot=0, incarnation=0, **options):
    """Return an actor, the list that receives its chunks, and its setup."""
    setup = prepare_setup(None, settings or {}, env=env, **{"actors": 0} | options)
    chunks = []
    envs = setup.source.make_batch(setup.config.actors.envs)
    actor = Actor(setup.config, envs, slot, incarnation, [lambda chunk, _: chunks.append(chunk)])
    actor.receive_weights(Weights(0, actor.agent.copy_weights()))
    return actor, chunks, setup


def decode_rows(rows, task):
    observations = np.empty((2, len(rows.action), math.prod(task.shape)), task.dtype)
    decode_into(observations, rows, task.frame_shape)
    if is_interleaved(task.stack, observations.dtype):
        observations = observations.reshape(2, len(rows.action), -1, task.stack).swapaxes(2, 3)
    obs, next_obs = observations.reshape(2, -1, *task.shape)
    return SimpleNamespace(obs=obs, next_obs=next_obs, **rows._asdict())


def read_chunk_rows(chunks, config, task):
    row_format = RowFormat(task.stack, config.agent.discount, config.agent.reward_clip)
    parts = [
        read_rows(get_row_addresses(chunk), chunk.fields.dtype, row_format) for chunk in chunks
    ]
    return decode_rows(join_rows(parts), task)


def read_checkpoint(run):
    return find_latest_checkpoint(open_store(run), log=str)


def read_replay(run):
    """Each (chunk, priorities) that a resume would load."""
    archive = ReplaySnapshotStore(open_store(run), read_checkpoint(run).manifest.replay)
    return [(chunk, priorities) for _, chunk, priorities in archive.load_chunks(1)]


def read_stored_chunks(run):
    return [chunk for chunk, _ in read_replay(run)]


def read_stored_rows(run):
    return read_chunk_rows(
        read_stored_chunks(run), run.config, read_checkpoint(run).read_policy().task
    )


def read_episodes(run):
    return list(csv.DictReader(open_store(run).read("episodes.csv").decode().splitlines()))


def read_json_lines(run, name):
    return list(map(json.loads, open_store(run).read(name).splitlines()))


def read_summary(run):
    return json.loads(open_store(run).read("summary.json"))


def read_full_state(run):
    weights, training = read_checkpoint(run).read_state().learner
    replay = {
        chunk.id: [array.tobytes() for array in (*chunk[1:], priorities)]
        for chunk, priorities in read_replay(run)
    }
    arrays = {name: array.tobytes() for name, array in (weights.arrays | training).items()}
    return weights.version, arrays, replay


def assert_logs_have_no_repeats(run):
    episodes, lines = read_episodes(run), read_json_lines(run, "metrics.jsonl")
    assert [int(episode["episode"]) for episode in episodes] == list(range(1, len(episodes) + 1))
    for key in ("seconds", "env_steps", "learner_steps"):
        assert [line[key] for line in lines] == sorted(line[key] for line in lines)
    assert lines[-1]["episodes"] == len(episodes)


def make_labelled_chunk(labels, sequence=0):
    """One episode with a row for each label, which is its action."""
    steps = np.zeros(len(labels) + 1, STEP)
    steps["action"][:-1], steps["return_length"][:-1] = labels, 1
    return make_chunk(ChunkId(0, sequence), steps, np.zeros((len(steps), 1), np.float32), {})


def make_shard(capacity, priorities=(), first_label=0, exponent=1.0):
    shard = Shard(capacity, exponent, RowFormat(1, 0.9, np.inf), np.random.default_rng(first_label))
    if len(priorities):
        labels = first_label + np.arange(len(priorities))
        shard.insert(make_labelled_chunk(labels), np.array(priorities, np.float32))
    return shard


def make_child_environment(**extra):
    """For a child process that should find the toy environments."""
    path = [str(TESTS), STARTING_ENVIRONMENT.get("PYTHONPATH")]
    return STARTING_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, path))} | extra


def run_cli(*arguments, python_options=(), **options):
    options = {"env": make_child_environment()} | options
    command = [COMMAND[0], *python_options, *COMMAND[1:], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)


def has_trained(run):
    metrics = Path(run) / "metrics.jsonl"
    return metrics.exists() and '"loss"' in metrics.read_text()


def list_live_workers():
    """Return Ray's record of each live worker, by name."""
    from ray._private.state import actors

    alive = (actor for actor in actors().values() if actor["State"] == "ALIVE")
    return {actor["Name"].partition(" #")[0]: actor for actor in alive}


def get_object_store_stats():
    import ray
    from ray._private import internal_api

    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats


def read_file_contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*.*") if path.name != ".lock"}


def assert_no_row_mixes_episodes(rows):
    """For the Tagged env at discount 1."""
    tag, steps = rows.obs[:, 0], rows.next_obs[:, 1] - rows.obs[:, 1]
    np.testing.assert_array_equal(rows.next_obs[:, 0], tag)
    np.testing.assert_allclose(rows.returns, tag * steps, rtol=1e-6)
    assert np.all(np.where(rows.discount > 0, steps == 5, (steps >= 1) & (steps <= 5)))
    assert len(np.unique(rows.obs, axis=0)) == len(tag)
