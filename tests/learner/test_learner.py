"""Compares the learner's fast paths with plain PyTorch."""

import numpy as np
import pytest
import torch
from support import get_env_id, train
from toys import CountingTorso

from bathyal.accel.capture.tape import Tape
from bathyal.agents import AGENTS
from bathyal.learner.device_transfer import DeviceTransfer
from bathyal.learner.learner import ActorStats, Learner
from bathyal.learner.prefetcher import Prefetcher
from bathyal.replay.sampler import Sampler, make_local_exchange
from benchmarks.eager import EagerBsp
from benchmarks.recordings import make_filled_shard, record_chunks

SAME_BATCHES = {"learner.device": "cpu", "replay.priority_exponent": 0}


def make_learner(recording, **options):
    config, _, task, _ = recording.setup
    shard = make_filled_shard(recording, 200)
    return Learner(config, task, [make_local_exchange(shard)], recording.state, **options), shard


def run_learner(recording, **options):
    learner, shard = make_learner(recording, **options)
    torch.manual_seed(0)
    for max_reward in (1, 30):
        learner.absorb_stats(ActorStats(max_reward))
        loss = learner.run_updates(4).mean_loss
    weights = learner.get_state().weights.arrays
    learner.close()
    return loss, weights, list(shard.take_snapshot({0: 99}).group_priorities_by_chunk().values())


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *((get_env_id(name), {"agent.name": name}) for name in AGENTS),
        ("Taxi", {"agent.name": "su-ig2", "agent.successor_policy": "sampled"}),
        ("FrozenLake-v1", {"agent.name": "noisy"}),
        ("CartPole-v1", {"agent.dueling": True, "agent.huber_delta": 0.1}),
        ("CartPole-v1", {"learner.max_grad_norm": 0.01, "learner.batch_size": 1}),
        ("CartPole-v1", {"learner.batch_size": 512, "learner.target_period": 0}),
        ("Taxi", {"agent.heads": 50, "agent.hidden": [4, 4]}),  # masks; a recomputed prior
        ("Taxi", {"agent.hidden": [7], "agent.dueling": True, "agent.name": "bsr"}),
        ("bathyal/DeepSea-v0", {"agent.hidden": [20]}),
    ],
)
def test_taped_updates_and_actors_match_eager_torch(env, settings):
    settings = SAME_BATCHES | {"learner.target_period": 3, "learner.batch_size": 32} | settings
    settings |= {"learner.adam_epsilon": 1e-4}  # avoids amplifying rounding in tiny gradients
    taped = run_learner(record_chunks(env, 200, settings))
    settings |= {"learner.fast_paths": False}
    torch.testing.assert_close(
        taped, run_learner(record_chunks(env, 200, settings)), atol=2e-5, rtol=1e-4
    )


def test_tape_calls_function_once_and_rereads_inputs():
    x, calls = torch.zeros(2, 3), []

    def compute_output():
        calls.append(None)
        return (x.T.exp().add(x.T, alpha=2).reshape(-1).cumsum(0) + torch.ones(6)).max(0).values

    tape = Tape(compute_output)
    for value in (0.0, 1.0, -2.0):
        x.copy_(torch.arange(6).view(2, 3) * value)
        torch.testing.assert_close(tape(), compute_output())
    assert len(calls) == 1 + 3


@pytest.mark.parametrize("function", [lambda x: x * float(x.sum()), lambda x: x[x > 0]])
def test_tape_rejects_data_dependent_operations(function):
    with pytest.raises(RuntimeError, match="cannot be captured"):
        Tape(lambda: function(torch.ones(3)))()


def test_user_torso_runs_eagerly_at_every_update(monkeypatch):
    monkeypatch.setattr(CountingTorso, "training_calls", 0)
    settings = {"agent.torso": "toys:CountingTorso", "replay.warmup": 100}
    updates = train("run", "CartPole-v1", settings, steps=400).summary.learner_steps
    assert CountingTorso.training_calls == updates > 20


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5"])
def test_prefetching_and_pending_updates_do_not_change_results(env, monkeypatch):
    recording = record_chunks(env, 200, SAME_BATCHES | {"learner.batches_per_draw": 1})
    expected = run_learner(recording)
    monkeypatch.setattr(DeviceTransfer, "max_pending_updates", 2)  # as on a GPU
    torch.testing.assert_close(run_learner(recording, remote_shards=True), expected, atol=0, rtol=0)


def test_atari_update_matches_eager_benchmark_implementation():
    settings = {"agent.torso": "nature", "learner.precision": "fp32", "learner.batch_size": 16}
    recording = record_chunks("ALE/MsPacman-v5", 200, SAME_BATCHES | settings | {"actors.envs": 2})
    learner, batch_source = make_learner(recording)[0], make_learner(recording)[0]
    eager = EagerBsp(recording.setup.config, recording.state.weights, learner.device)
    for _ in range(4):
        packed = batch_source._prefetcher.take_batch(1)
        loss, priorities = eager.update(packed.packing.unpack(packed.data))
        report = learner.run_updates(1)
        assert report.mean_loss == pytest.approx(loss, rel=1e-3)
        assert report.mean_td_error == pytest.approx(priorities.mean().item(), rel=1e-3)


@pytest.mark.parametrize("shard_count", [1, 8])
def test_call_count_is_independent_of_shard_count_and_batches_span_all_shards(shard_count):
    settings = SAME_BATCHES | {"replay.shards": shard_count, "learner.batches_per_draw": 2}
    recording, calls = record_chunks("CartPole-v1", 200, settings), []

    def count_calls(exchange):
        return lambda request: calls.append(request.count) or exchange(request)

    exchanges = [
        count_calls(make_local_exchange(make_filled_shard(recording, 100)))
        for _ in range(shard_count)
    ]
    config, _, task, _ = recording.setup
    prefetcher = Prefetcher(
        config,
        task,
        Sampler(exchanges, np.random.default_rng(0)),
        DeviceTransfer(),
        prefetch_depth=2,
    )
    batches = [prefetcher.take_batch(1) for _ in range(160)]
    prefetcher.close()
    assert 80 <= np.count_nonzero(calls) <= 80 + shard_count + 2
    assert all(len(set(packed.keys % shard_count)) == shard_count for packed in batches)
    assert np.mean([packed.age for packed in batches]) == pytest.approx(
        49.5 * shard_count, rel=0.01
    )
