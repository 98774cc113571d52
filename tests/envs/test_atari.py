import gymnasium
import numpy as np
import pytest
from support import (
    NO_LEARNING,
    both_runtimes,
    make_actor,
    read_chunk_rows,
    read_episodes,
    read_stored_chunks,
    read_stored_rows,
    train,
)

import bathyal
from bathyal.actors.actor import StepBudget
from bathyal.config import EnvConfig
from bathyal.envs.source import find_env
from bathyal.policies.evaluation import evaluate


def test_a_sampled_stack_is_byte_for_byte_what_the_actor_saw():
    settings = {"actors.envs": 3, "actors.chunk_steps": 7, "agent.n_step": 3}
    settings["env.kwargs.max_num_frames_per_episode"] = 700  # some games end, others are cut off
    actor, chunks, (config, _, task, _) = make_actor("ALE/Breakout-v5", settings)
    games, finished_games, step = (
        [[obs.copy()] for obs in actor._batch.observation],
        [],
        actor._envs.step,
    )

    def record_step(actions):
        outcome = step(actions)
        for i, env in enumerate(np.flatnonzero(outcome.done)):
            finished_games.append([*games[env], outcome.final.observation[i].copy()])
            games[env] = []
        for game, obs in zip(games, outcome.current.observation, strict=True):
            game.append(obs.copy())
        return outcome

    actor._envs.step = record_step
    for _ in range(80):
        actor.collect_chunk(StepBudget(21, 0))
    pairs = [(g[t], g[min(t + 3, len(g) - 1)]) for g in finished_games for t in range(len(g) - 1)]
    pairs += [(g[t], g[t + 3]) for g in games for t in range(len(g) - 3)]
    rows = read_chunk_rows(chunks, config, task)
    assert 0 < (rows.discount == 0).sum() < 3 * len(finished_games)
    assert sorted((a.tobytes(), b.tobytes()) for a, b in pairs) == sorted(
        (a.tobytes(), b.tobytes()) for a, b in zip(rows.obs, rows.next_obs, strict=True)
    )


@both_runtimes
def test_logs_keep_raw_rewards_and_training_clips_them(actors):
    settings = NO_LEARNING | {"actors.envs": 1, "agent.n_step": 1}
    run = train("run", "ALE/MsPacman-v5", settings, episodes=1, actors=actors)
    raw = np.concatenate([chunk.steps["reward"][chunk.rows] for chunk in read_stored_chunks(run)])
    assert raw[raw > 0].min() == 10
    assert float(read_episodes(run)[0]["return"]) == raw.sum()
    np.testing.assert_array_equal(read_stored_rows(run).returns, raw > 0)


def test_five_lives_are_one_episode():
    envs, lives = find_env(EnvConfig(id="ALE/Breakout-v5")).make_batch(1), []
    envs.reset(np.random.default_rng(0))
    step = envs._env.step

    def record_step(actions):
        *outcome, info = step(actions)
        lives.append(int(info["lives"][0]))
        return *outcome, info

    envs._env.step = record_step
    while not envs.step(np.array([1])).done[0]:
        assert len(lives) < 5000
    assert list(dict.fromkeys(lives[:-1])) == [5, 4, 3, 2, 1]


def test_a_transition_takes_a_tenth_of_a_raw_frame():
    run = train("run", "ALE/Pong-v5", NO_LEARNING, steps=2048)
    chunks = read_stored_chunks(run)
    assert sum(c.nbytes for c in chunks) / sum(len(c.rows) for c in chunks) < 84 * 84 / 10


@pytest.mark.parametrize(("torso", "precision"), [("small", "bf16"), ("nature", "fp32")])
def test_atari_trains_resumes_and_plays(torso, precision):
    settings = {"replay.warmup": 256, "learner.batch_size": 16, "replay.samples_per_insert": 0.25}
    settings |= {"agent.torso": torso, "learner.precision": precision, "eval.max_steps": 200}
    for steps in (512, 1024):
        run = train("run", "ALE/Pong-v5", settings, steps=steps)
    assert run.summary.learner_steps >= 9
    assert bathyal.load(run).q_values(read_stored_rows(run).obs[-1]).shape == (10, 6)
    assert all(-5 <= score <= 5 for score in evaluate(run.path, 2).returns)


def test_an_action_that_would_hang_the_emulator_is_refused():
    with pytest.raises(ValueError, match="from 0 to 5"):
        find_env(EnvConfig(id="ALE/Pong-v5")).make_batch(1).step(np.array([6]))


def test_game_variants_come_from_the_id_or_from_kwargs():
    def observe_frames(env_id, **kwargs):
        envs = find_env(EnvConfig(id=env_id, kwargs=kwargs)).probe_task().make_batch(1)
        envs.reset(np.random.default_rng(0))
        return np.concatenate([envs.step(np.array([0])).current.observation for _ in range(9)])

    kwargs = {"game": "freeway", "mode": 7, "full_action_space": True}
    gymnasium.register("OwnFreeway-v0", "ale_py.env:AtariEnv", kwargs=kwargs)
    registered = observe_frames("OwnFreeway-v0")
    assert (registered == observe_frames("ALE/Freeway-v5", mode=7)).all()
    assert (registered != observe_frames("ALE/Freeway-v5", mode=0)).any()
    assert observe_frames("ALE/Freeway-v5", obs_type="ram").shape == (9, 128)
    assert observe_frames("ALE/Freeway-v5", obs_type="rgb").shape == (9, 12, 84, 84)
    assert find_env(EnvConfig(id="OwnFreeway-v0")).probe_task().task.actions == 18
    with pytest.raises(bathyal.InputError, match=r"mode must be one of \[0, 1, "):
        observe_frames("ALE/Freeway-v5", mode=99)


def test_an_episode_turns_raw_screens_into_the_frames_of_training():
    settings = NO_LEARNING | {"env.kwargs.noop_max": 0, "actors.envs": 1, "eval.max_steps": 30}
    run = train("run", "PongNoFrameskip-v4", settings | {"agent.calibration_steps": 8}, steps=4)
    policy, inputs = bathyal.load(run), []
    policy._select_actions = lambda frames, _: inputs.append(frames.copy()) or np.array([0])
    env, episode = gymnasium.make("PongNoFrameskip-v4"), policy.start_episode()
    screen, _ = env.reset(seed=0)
    for _ in range(4 * 30 + 1):
        screen, *_ = env.step(episode.act(screen))
    envs = find_env(run.config.env).make_batch(1)
    envs.reset(np.random.default_rng(0))
    expected = [envs.step(np.array([0])).current.observation for _ in range(30)]
    assert np.abs(np.int16(inputs[1:]) - expected).max() <= 1
    scores = evaluate(run, 2)
    assert (scores.cut_episodes, scores.human_normalized) == (2, None)
    assert "2 of 2 were cut short" in scores.format_summary()
