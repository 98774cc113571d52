"""Compares the GPU learner with the CPU learner. `make gpu-check` runs these tests."""

import numpy as np
import pytest
import torch
from support import get_env_id, make_child_environment, on_ray, run_cli, train
from toys import CountingTorso

from bathyal import TrainingError
from bathyal.agents import AGENTS
from bathyal.learner.learner import ActorStats, Learner
from bathyal.replay.sampler import make_local_exchange
from benchmarks.recordings import make_filled_shard, record_chunks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run_learner(recording, **settings):
    """Return losses, stored priorities and weight changes, over eager and captured updates."""
    config, _, task, _ = recording.setup
    config = config.model_copy(update={"learner": config.learner.model_copy(update=settings)})
    shard = make_filled_shard(recording, 1000)
    learner, losses = Learner(config, task, [make_local_exchange(shard)], recording.state), []
    for max_reward in (1, 1, 4, 4):  # a captured update must see the new reward scale
        learner.absorb_stats(ActorStats(max_reward))
        losses.append(learner.run_updates(5).mean_loss)
    before, after = recording.state.weights.arrays, learner.get_state().weights.arrays
    learner.close()
    buffers = dict(learner.agent.named_buffers())
    weight_changes = [
        (after[name] - before[name]).ravel() for name in before if name not in buffers
    ]
    priorities = shard.take_snapshot({0: 10**9}).priorities
    return np.array(losses), priorities, np.concatenate(weight_changes)


@pytest.mark.parametrize(
    ("env", "overrides", "tolerance"),
    [
        ("CartPole-v1", {"learner.max_grad_norm": 0.1}, 1e-4),
        ("CartPole-v1", {"learner.fast_paths": False}, 1e-3),
        ("Taxi", {"agent.name": "bsr"}, 1e-4),
        *(
            (get_env_id(name), {"agent.name": name}, 1e-2)
            for name in ("su-ig2", "ucb", "ube", "d4pg")
        ),
        ("Taxi", {"agent.name": "su-ig2"}, 1e-2),
        ("ALE/MsPacman-v5", {"learner.precision": "fp32"}, 0.1),  # cuDNN's fp32 is TF32
        ("ALE/MsPacman-v5", {"learner.precision": "bf16"}, 0.2),
    ],
)
def test_gpu_learner_matches_cpu_learner(env, overrides, tolerance):
    settings = {"replay.priority_exponent": 0, "learner.batches_per_draw": 1}  # the same batches
    settings |= {"learner.target_period": 7, "learner.batch_size": 64, "actors.envs": 4}
    recording = record_chunks(env, 1000, settings | overrides)
    on_cpu = run_learner(recording, device="cpu", precision="fp32")
    for actual, expected in zip(run_learner(recording, device="cuda"), on_cpu, strict=True):
        relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert relative_error < tolerance


def test_gpu_actor_stores_same_values_as_cpu_actor():
    settings = {"learner.device": "cuda", "learner.precision": "fp32", "actors.envs": 8}
    on_gpu, on_cpu = (
        record_chunks("ALE/Breakout-v5", 256, settings | {"actors.device": device}).chunks
        for device in ("cuda", "cpu")
    )
    (actual, priorities), (expected, expected_priorities) = on_gpu[0], on_cpu[0]
    np.testing.assert_array_equal(actual.frames, expected.frames)
    np.testing.assert_allclose(actual.fields["prior"], expected.fields["prior"], atol=1e-3)
    np.testing.assert_allclose(priorities, expected_priorities, atol=1e-2)


def test_user_torso_runs_eagerly_at_every_update(monkeypatch):
    monkeypatch.setattr(CountingTorso, "training_calls", 0)
    settings = {"learner.device": "cuda", "agent.torso": "toys:CountingTorso", "replay.warmup": 100}
    run = train("run", "CartPole-v1", settings, steps=400)
    assert CountingTorso.training_calls == run.summary.learner_steps > 20


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_acts_and_learns_on_gpu(agent):
    settings = {"learner.device": "cuda", "actors.device": "cuda", "replay.warmup": 100}
    assert (
        train("run", get_env_id(agent), settings, agent=agent, steps=400).summary.learner_steps > 20
    )


def test_diverged_loss_stops_gpu_run():
    settings = {"learner.device": "cuda", "learner.learning_rate": 1e20, "replay.warmup": 100}
    with pytest.raises(TrainingError, match=r"learner, update \d+: .* not finite"):
        train("run", "CartPole-v1", settings, steps=2000)


@pytest.mark.parametrize("actors", [0, on_ray(2)])
def test_gpu_atari_run_resumes_on_cpu(actors):
    settings = {"learner.device": "cuda", "replay.warmup": 512, "replay.shards": 2}
    settings |= {"actors.envs": 16, "actors.device": "cuda"}
    assert train("run", "ALE/Pong-v5", settings, steps=4096, actors=actors).summary.learner_steps
    resume_arguments = ["train", "run/config.toml", "--out", "run", "--steps", 4608, "--actors", 0]
    resume_arguments += ["--set", "actors.device=auto"]
    result = run_cli(
        *resume_arguments,
        "--set",
        "learner.device=cpu",
        env=make_child_environment(CUDA_VISIBLE_DEVICES=""),
    )
    assert result.returncode == 0, result.stderr
