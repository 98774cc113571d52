import numpy as np
import pytest
import torch
from support import (
    NO_LEARNING,
    make_actor,
    on_ray,
    read_checkpoint,
    read_chunk_rows,
    read_episodes,
    read_stored_rows,
    train,
)

from bathyal.actors.actor import StepBudget

TWO_STEPS = NO_LEARNING | {"actors.envs": 4, "env.kwargs": {"shortest": 2, "longest": 2}}


def list_start_tags(rows):
    return rows.obs[rows.obs[:, 1] == 0, 0].tolist()


def collect_start_tags(seed, slot, incarnation):
    actor, chunks, setup = make_actor("toys:Tagged-v0", TWO_STEPS, slot, incarnation, seed=seed)
    actor.collect_chunk(StepBudget(4 * 3 * 2, 0))
    return set(list_start_tags(read_chunk_rows(chunks, setup.config, setup.task)))


def test_initial_states_differ_across_actors_envs_episodes_and_seeds():
    seed_0_tags, seed_1_tags = (
        set().union(*(collect_start_tags(seed, i, i) for i in range(4))) for seed in (0, 1)
    )
    assert len(seed_0_tags) == len(seed_1_tags) == 48
    assert not seed_0_tags & seed_1_tags


def test_restarted_actor_does_not_repeat_initial_states():
    assert not collect_start_tags(0, 0, 0) & collect_start_tags(0, 0, 1)


@pytest.mark.parametrize("actors", [0, on_ray(4)])
@pytest.mark.slow
def test_resumed_run_does_not_repeat_initial_states(actors):
    settings = TWO_STEPS | {"actors.chunk_steps": 6}
    train("run", "toys:Tagged-v0", settings, steps=96, actors=actors)
    tags = list_start_tags(read_stored_rows(train("run", "toys:Tagged-v0", settings, steps=192)))
    assert len(set(tags)) == len(tags) == 96


@pytest.mark.parametrize(("env", "steps"), [("CartPole-v1", 1200), ("ALE/Breakout-v5", 1024)])
def test_two_serial_runs_with_one_seed_are_identical(env, steps):
    def train_and_read_results(name, seed):
        torch.rand(1)  # the global RNG state must not affect the run
        run = train(name, env, {"replay.warmup": 600, "actors.envs": 4}, steps=steps, seed=seed)
        weights = read_checkpoint(run).read_policy().weights.arrays
        episodes = [episode | {"seconds": 0} for episode in read_episodes(run)]
        assert episodes
        assert run.summary.learner_steps
        return episodes, np.concatenate(
            [array.ravel() for _, array in sorted(weights.items())]
        ).tobytes()

    assert (
        train_and_read_results("a", 3)
        == train_and_read_results("b", 3)
        != train_and_read_results("c", 4)
    )
