"""The rows that actors store in replay."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    NO_LEARNING,
    assert_no_row_mixes_episodes,
    both_runtimes,
    decode_rows,
    make_actor,
    make_toy_settings,
    on_ray,
    read_chunk_rows,
    read_stored_rows,
    train,
)

import bathyal
from bathyal.actors.actor import StepBudget
from bathyal.actors.recorder import Recorder
from bathyal.envs.batch import ObservationBatch
from bathyal.envs.task import Task
from bathyal.replay.chunk import ChunkId, make_chunk
from bathyal.replay.rows import RowFormat, get_row_addresses, read_rows

ONE_ENV = NO_LEARNING | {"actors.envs": 1}


@both_runtimes
def test_time_limit_is_not_a_terminal_state(actors):
    settings = {"agent.discount": 0.9, "agent.n_step": 1, "learner.target_period": 10}
    settings |= {"replay.warmup": 200, "learner.learning_rate": 3e-3}
    run = train(
        "run", "toys:OneState-v0", make_toy_settings(settings, length=5), steps=5000, actors=actors
    )
    values = bathyal.load(run).q_values(np.ones(1))
    np.testing.assert_allclose(values.max(axis=1), 10, atol=0.2)  # 3.6 if it were terminal


@pytest.mark.parametrize(("actors", "reuse"), [(0, False), (0, True), on_ray(1, True)])
def test_last_row_stores_final_observation_even_if_env_reuses_array(actors, reuse):
    settings = make_toy_settings(ONE_ENV | {"agent.n_step": 1}, length=3, reuse=reuse)
    rows = read_stored_rows(train("run", "toys:Counter-v0", settings, steps=60, actors=actors))
    assert np.hstack([rows.obs, rows.next_obs]).tolist() == [[0, 1], [1, 2], [2, 3]] * 20


@pytest.mark.parametrize(
    ("ending", "discounts", "actors"),
    [
        ("truncated", [0.125, 0.125, 0.25, 0.5], 0),
        ("terminated", [0.125, 0, 0, 0], 0),
        ("both", [0.125, 0, 0, 0], 0),
        on_ray("truncated", [0.125, 0.125, 0.25, 0.5], 1),
    ],
)
def test_returns_stop_at_the_end_of_an_episode(ending, discounts, actors):
    settings = ONE_ENV | {"agent.discount": 0.5, "agent.n_step": 3, "actors.chunk_steps": 3}
    settings = make_toy_settings(settings, length=4, rewards=[1, 2, 3, 4], ending=ending)
    rows = read_stored_rows(train("run", "toys:Counter-v0", settings, episodes=2, actors=actors))
    assert rows.returns.tolist() == [2.75, 4.5, 5, 4] * 2
    assert rows.discount.tolist() == discounts * 2


@pytest.mark.parametrize(("chunk_steps", "actors"), [(1, 0), (4, 0), (100, 0), on_ray(4, 1)])
def test_rows_are_independent_of_chunk_size(chunk_steps, actors):
    settings = {"agent.discount": 0.9, "agent.n_step": 5, "actors.chunk_steps": chunk_steps}
    rows = read_stored_rows(
        train("run", "toys:Counter-v0", ONE_ENV | settings, steps=250, actors=actors)
    )
    assert rows.obs.ravel().tolist() == list(range(246))
    np.testing.assert_allclose(rows.discount, 0.9**5)
    np.testing.assert_allclose(rows.returns + 10 * rows.discount, 10, rtol=1e-6)


@both_runtimes
def test_reset_is_not_counted_as_a_step(actors):
    settings = make_toy_settings(ONE_ENV | {"agent.n_step": 1}, length=2, ending="terminated")
    run = train("run", "toys:Counter-v0", settings, episodes=50, actors=actors)
    rows = read_stored_rows(run)
    assert (run.summary.env_steps, run.summary.episodes) == (100, 50)
    assert np.hstack([rows.obs, rows.next_obs]).tolist() == [[0, 1], [1, 2]] * 50


@both_runtimes
def test_no_row_mixes_episodes_after_the_ring_wraps_or_the_run_resumes(actors):
    settings = {"agent.discount": 1, "replay.capacity": 700, "replay.shards": 2}
    train("run", "toys:Tagged-v0", settings, steps=2000, actors=actors)
    rows = read_stored_rows(train("run", "toys:Tagged-v0", settings, steps=2300, actors=actors))
    assert 700 <= len(rows.obs) < 700 + 2 * 80  # the oldest chunks hold some evicted rows
    assert_no_row_mixes_episodes(rows)


def test_interrupted_actor_loses_no_rows():
    actor, chunks, (config, _, task, _) = make_actor(
        "toys:Counter-v0", {"actors.envs": 1, "agent.n_step": 3}
    )
    reports = [actor.collect_chunk(StepBudget(16, 0), interrupted=lambda: True) for _ in range(10)]
    assert [report.steps for report in reports] == [1] * 10
    assert read_chunk_rows(chunks, config, task).obs.ravel().tolist() == list(range(8))


def generate_reference_rows(episode, stack, n_step, discount):
    """`episode` is (frames, rewards, "terminated" | "truncated" | None if unfinished)."""
    frames, rewards, ending = episode
    padded = [np.zeros_like(frames[0])] * (stack - 1) + frames
    for t in range(len(rewards)):
        end = min(t + n_step, len(rewards))
        if ending or t + n_step <= len(rewards):
            yield (
                np.array(padded[t : t + stack]).tobytes(),
                np.array(padded[end : end + stack]).tobytes(),
                sum(discount**i * reward for i, reward in enumerate(rewards[t:end])),
                0 if ending == "terminated" and end == len(rewards) else discount ** (end - t),
            )


@given(
    stack=st.sampled_from([2, 4]),
    n_step=st.integers(1, 6),
    envs=st.integers(1, 3),
    end_probability=st.sampled_from([0, 0.15, 0.5, 1]),
    fragment_lengths=st.lists(st.integers(1, 7), min_size=1, max_size=12),
    seed=st.integers(0, 999),
)
def test_rows_match_reference_implementation(
    stack, n_step, envs, end_probability, fragment_lengths, seed
):
    rng = np.random.default_rng(seed)
    task = Task(kind="pixels", shape=(stack, 3, 5), dtype="uint8", actions=2, stack=stack)
    recorder = Recorder(task, envs, max(fragment_lengths), n_step)
    running_episodes, finished_episodes, actual = [([], [], None) for _ in range(envs)], [], []

    def record_random_observations(env_indices):
        observations = rng.integers(3, size=(len(env_indices), *task.shape), dtype=np.uint8)
        recorder.record_observations(ObservationBatch(observations, None), {}, env_indices)
        for env, frames in zip(env_indices, observations, strict=True):
            running_episodes[env][0].append(frames[-1])

    record_random_observations(np.arange(envs))
    for steps in fragment_lengths:
        for _ in range(steps):
            rewards = rng.integers(9, size=envs)
            recorder.record_actions(np.zeros(envs), rewards)
            for env in range(envs):
                running_episodes[env][1].append(rewards[env])
            record_random_observations(np.arange(envs))
            done_envs = np.flatnonzero(rng.random(envs) < end_probability)
            terminated = rng.random(len(done_envs)) < 0.5
            recorder.record_episode_ends(done_envs, terminated)
            for env, terminal in zip(done_envs, terminated, strict=True):
                finished_episodes.append(
                    (*running_episodes[env][:2], "terminated" if terminal else "truncated")
                )
                running_episodes[env] = ([], [], None)
            record_random_observations(done_envs)
        if fragment := recorder.take_fragment():
            chunk = make_chunk(ChunkId(0, 0), fragment.steps, fragment.frames, {})
            row_format = RowFormat(stack, 0.5, np.inf)
            rows = decode_rows(
                read_rows(get_row_addresses(chunk), chunk.fields.dtype, row_format), task
            )
            stacks = ([obs.tobytes() for obs in side] for side in (rows.obs, rows.next_obs))
            actual += zip(*stacks, rows.returns.tolist(), rows.discount.tolist(), strict=True)
    expected = [
        row
        for episode in finished_episodes + running_episodes
        for row in generate_reference_rows(episode, stack, n_step, 0.5)
    ]
    assert sorted(actual) == sorted(expected)
