"""Training, evaluation, a loaded policy and its export apply the same adapter."""

import os
import random
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from support import BANDIT, NO_LEARNING, read_episodes, read_stored_rows, read_summary, train
from toys import Counter, run_episode

import bathyal
from bathyal import InputError, TrainingError
from bathyal.api import prepare_setup

FAST = BANDIT | {"agent.calibration_steps": 64}


class Quiz(gymnasium.Env):
    """Observes `encode(answer)`, and rewards that answer. An episode has four steps."""

    action_space = Discrete(2)

    def __init__(self, space, encode):
        self.observation_space, self.encode = space, encode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.question_count = 0
        return self.ask_question(), {}

    def step(self, action):
        reward, self.question_count = float(action == self.answer), self.question_count + 1
        return self.ask_question(), reward, self.question_count == 4, False, {}

    def ask_question(self):
        self.answer = int(self.np_random.integers(2))
        return self.encode(self.answer)


def assert_perfect(run, make_env, make_bare_env=None):
    assert bathyal.evaluate(run, 5, env=make_env).mean_return == 4
    env, policy = (make_bare_env or make_env)(), bathyal.load(run)
    assert [run_episode(policy, env, seed) for seed in range(5)] == [4] * 5


@pytest.mark.parametrize(
    ("space", "encode"),
    [
        (Box(0, 2e9, (1,), np.float64), lambda bit: np.array([1e9 + bit])),
        (Box(0, 2, (1,), np.float64), lambda bit: np.array([1 + 1e-10 * bit])),
        (Box(0, 2e9, (1,), np.float32), lambda bit: [1e9 + bit]),
        (Dict(t=Box(0, 2**62, (), np.int64), a=Discrete(2)), lambda b: {"t": 2**61 + b, "a": 0}),
        (Box(0, 255, (2, 2), np.uint8), lambda bit: np.full((2, 2), 0.1 + 0.8 * bit)),
        (Dict(a=Box(0, 1, (1,)), b=Discrete(2)), lambda bit: {"a": float(bit), "b": 0}),
    ],
    ids=["1e9", "1e-10", "declared float32", "2**61", "floats in uint8", "scalar"],
)
def test_no_signal_is_lost_on_the_way_to_the_network(space, encode):
    make_env = lambda: Quiz(space, encode)  # noqa: E731
    assert_perfect(train("run", make_env, FAST, steps=600), make_env)


def test_floats_that_reach_a_uint8_space_later_stop_the_run():
    class Drifting(Counter):
        def __init__(self):
            super().__init__()
            self.observation_space = Box(0, 255, (1,), np.uint8)

        def observe(self):
            return np.array([0.5 if self.count > 600 else 1.0])

    with pytest.raises(TrainingError, match=r"step 601: the observation must hold uint8 values"):
        train("run", Drifting, NO_LEARNING | {"actors.envs": 1}, steps=700)


def test_the_order_of_a_dicts_keys_changes_nothing():
    def make_env(keys):
        space = Dict([(key, Box(-1, 1, (1,))) for key in keys])
        return Quiz(space, lambda bit: {"a": [0.0], "b": [bit], "c": [1.0 - bit]})

    run = train("run", lambda: make_env("cab"), FAST, steps=500)
    assert_perfect(run, lambda: make_env("bca"))
    assert train("run", lambda: make_env("abc"), FAST, steps=520).summary.env_steps == 520


def test_normalizing_wrappers_are_bypassed_with_their_clips():
    def make_bare_env():
        return Quiz(Box(0, 400, (1,)), lambda bit: np.float32([280 + 20 * bit]))

    def make_env():
        env = wrappers.NormalizeObservation(make_bare_env())
        env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), None)
        return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)

    assert_perfect(train("run", make_env, FAST, steps=500), make_env, make_bare_env)
    bathyal.load("run").start_episode(wrapped_env := make_env())
    assert run_episode(bathyal.load("run"), wrapped_env) == 4
    make_squashed_env = lambda: wrappers.TransformObservation(make_env(), np.tanh, None)  # noqa: E731
    with pytest.raises(InputError, match="TransformObservation transforms a normalised"):
        prepare_setup(None, {}, env=make_squashed_env)


class Jobs(gymnasium.Env):
    """Each of four jobs may run once; with the convention `reset`, only the first two ever."""

    action_space = Discrete(4, start=1)

    def __init__(self, convention):
        self.convention, self.observation_space = convention, MultiBinary(4)
        if convention in ("observation", "flattened", "stacked"):
            self.observation_space = Dict(inner=Dict(action_mask=Box(0, 1, (4,))))
        if convention == "method":
            self.action_masks = lambda: self.allowed

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        self.allowed = np.arange(4) < (2 if self.convention == "reset" else 4)
        return self.make_reply("reset")

    def step(self, action):
        assert self.allowed[action - 1], "a forbidden action"
        self.allowed[action - 1] = self.convention == "reset"
        self.step_count += 1
        observation, info = self.make_reply("step")
        return observation, float(action), self.step_count == 4, False, info

    def make_reply(self, call):
        if self.convention == "attribute":
            self.action_masks = self.allowed.copy()
        if isinstance(self.observation_space, Dict):
            return {"inner": {"action_mask": np.float32(self.allowed)}}, {}
        info = {"action_mask": self.allowed} if self.convention in (call, "info") else {}
        return np.zeros(4, np.int8), info


@pytest.mark.parametrize("action_repeat", [1, 3])
@pytest.mark.parametrize("convention", ["info", "reset", "step", "method", "observation"])
def test_every_mask_convention_is_obeyed(convention, action_repeat):
    make_env = lambda: Jobs(convention)  # noqa: E731
    run = train("run", make_env, FAST | {"env.action_repeat": action_repeat}, steps=100)
    assert not read_stored_rows(run).fields["legal"].all()
    policy, env = bathyal.load(run), make_env()
    assert run_episode(policy, env) == bathyal.evaluate(run, 1, env=make_env).mean_return
    observation, _ = env.reset()
    if convention == "observation":
        observation["inner"]["action_mask"][:] = [0, 0, 1, 0]
        assert policy.act(observation) == 3
        return
    with pytest.raises(InputError, match="pass the env's mask"):
        policy.act(observation)
    with pytest.raises(InputError, match="pass the env's mask"):
        episode = policy.start_episode()
        episode.act(observation)
        episode.act(observation)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Jobs("attribute"),
        lambda: wrappers.FlattenObservation(Jobs("flattened")),
        lambda: wrappers.FrameStackObservation(Jobs("stacked"), 2),
    ],
    ids=["attribute", "flattened", "stacked"],
)
def test_masks_are_found_on_the_env_and_under_wrappers(make_env):
    run = train("run", make_env, FAST, steps=100)
    assert not read_stored_rows(run).fields["legal"].all()
    assert bathyal.evaluate(run, 2, env=make_env).returns == [10, 10]


@pytest.mark.parametrize(
    ("first_mask", "late_mask", "message"),
    [
        ([1, 1], [0, 0], "allows no action"),
        ([1, 1], [1, 1, 1], "a 0 or 1 for each of 2 actions"),
        (None, [0, 1], "also return action_mask from reset"),
    ],
)
def test_a_bad_mask_saves_and_ends_the_run(first_mask, late_mask, message):
    class Masked(Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": first_mask}

        def step(self, action):
            *reply, _ = super().step(action)
            return *reply, {"action_mask": late_mask if self.count == 600 else first_mask}

    with pytest.raises(TrainingError, match=f"actor 0, step 600: .*{message}"):
        train("run", Masked, NO_LEARNING | {"actors.envs": 1}, steps=700)
    assert read_summary("run")["env_steps"] > 500


def test_an_episode_stacks_frames_and_repeats_actions_as_evaluation_does():
    actions = []

    class Recording(gymnasium.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=3)

        def step(self, action):
            actions.append(action)
            return self.env.step(action)

    make_env = lambda: Recording(gymnasium.make("Acrobot-v1", max_episode_steps=60))  # noqa: E731
    settings = NO_LEARNING | {"env.frame_stack": 4, "env.action_repeat": 3}
    run = train("run", make_env, settings | {"agent.calibration_steps": 64}, steps=8)
    actions.clear()
    bathyal.evaluate(run, 1, env=make_env)
    expected = actions.copy()
    actions.clear()
    run_episode(bathyal.load(next(Path("run").glob("checkpoints/*/last.*"))), make_env())
    assert actions == expected
    assert len(set(expected)) > 1
    with pytest.raises(InputError, match="one observation"):
        bathyal.load(run).start_episode().act(np.zeros((4, 6)))


def test_kwargs_reach_every_copy_as_they_were_given():
    received = []

    def make_env(options):
        received.append(options.pop("walls", None))
        return Counter(2)

    settings = {"env.kwargs.options.walls": [(1, 2), [3, (4,)]]}
    bathyal.evaluate(train("run", make_env, settings, steps=8), 1, env=make_env)
    bathyal.train("run/config.toml", env=make_env, out="run", steps=16, quiet=True)
    assert received == [[(1, 2), [3, (4,)]]] * len(received)
    with pytest.raises(InputError, match=r"env\.kwargs\.options\.0 must fit in TOML"):
        prepare_setup(None, {"env.kwargs.options": [{1: 2}]}, env=make_env)


def test_a_repeated_action_is_a_new_array_each_time():
    class Scaling(Counter):
        def __init__(self):
            super().__init__(6)
            self.action_space = Box(-1, 1, (1,))

        def step(self, action):
            assert abs(action[0]) <= 1
            action *= 100
            return super().step(action)

    run = train("run", Scaling, {"env.action_repeat": 3}, agent="d4pg", steps=16)
    assert run_episode(bathyal.load(run), Scaling()) == 6


def test_an_env_may_change_directory_and_compute_gradients():
    class Simulator(Counter):
        def __init__(self):
            super().__init__(2)
            os.chdir("scratch")

        def step(self, action):
            assert Path.cwd().name == "scratch"
            torch.ones(1, requires_grad=True).sum().backward()
            return super().step(action)

    Path("scratch").mkdir()
    train("run", Simulator, FAST, steps=64)
    assert bathyal.evaluate("run", 2, env=Simulator).returns == [2, 2]
    assert not list(Path("scratch").iterdir())


def test_an_env_that_exits_saves_and_ends_the_run():
    class Exiting(Counter):
        def step(self, action):
            return sys.exit() if self.count == 600 else super().step(action)

    with pytest.raises(TrainingError, match=r"step 601: the env called sys\.exit"):
        train("run", Exiting, NO_LEARNING | {"actors.envs": 1}, steps=700)
    assert read_summary("run")["env_steps"] > 500


def test_the_seed_covers_global_generators_and_leaves_the_callers_alone():
    class Dice(Counter):
        def __init__(self):
            super().__init__(1)
            self.offset = np.random.rand()  # noqa: NPY002

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.offset + random.random() + torch.rand(()), *rest

    def collect_returns(name, seed):
        random.random()
        state = random.getstate()
        run = train(name, Dice, steps=8, seed=seed)
        scores = bathyal.evaluate(run, 3, seed, env=Dice)
        assert random.getstate() == state
        return [episode["return"] for episode in read_episodes(run)] + scores.returns

    first, same, other = map(collect_returns, "abc", (1, 1, 2))
    assert first == same
    assert len(set(first + other)) == 22


def test_each_case_of_a_list_is_played_once():
    class Cases(Counter):
        case = -1

        def reset(self, **options):
            self.case += 1
            self.rewards = (float(self.case),)
            return super().reset(**options)

    make_env = lambda: Cases(1)  # noqa: E731
    run = train("run", make_env, {"actors.envs": 1}, steps=3)
    assert [episode["return"] for episode in read_episodes(run)] == ["0.0", "1.0", "2.0"]
    assert bathyal.evaluate(run, 20, env=make_env).returns == list(range(20))
    assert bathyal.watch(run, episodes=3, env=make_env).returns == [0, 1, 2]


def test_evaluation_validates_replies_as_training_does():
    run = train("run", lambda: Counter(3), steps=8)
    with pytest.raises(TrainingError, match="evaluation, step 2: the reward is not finite"):
        bathyal.evaluate(run, env=lambda: Counter(3, (0.0, np.nan)))


def test_an_env_that_can_exist_only_once():
    device = threading.Lock()

    class Robot(Counter):
        def __init__(self):
            if not device.acquire(blocking=False):
                raise OSError("the device is busy")
            super().__init__(7)

        def close(self):
            device.release()

    with pytest.raises(InputError, match=r"busy.*set env\.single_instance=true"):
        train("run", Robot, steps=100)
    settings = {"env.single_instance": True, "eval.every_steps": 40, "agent.n_step": 3}
    run = train("run", Robot, settings, steps=200)
    rows = read_stored_rows(run)
    assert run.summary.best_eval_return == bathyal.evaluate(run, env=Robot).mean_return == 7
    assert len(rows.obs) > 190
    assert set((rows.next_obs - rows.obs).ravel()) == {1, 2, 3}  # no row spans an evaluation
    assert {episode["length"] for episode in read_episodes(run)} == {"7"}
    with pytest.raises(InputError, match=r"remove actors\.count=2"):
        prepare_setup(None, settings, env=Robot, actors=2)


class OldReset(Counter):
    def reset(self):
        return self.array


class FourValues(Counter):
    def step(self, action):
        return self.array, 0.0, False, {}


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (OldReset, "old Gym API"),
        (FourValues, "old Gym API"),
        (lambda: wrappers.TimeLimit(FourValues(), 5), "old Gym API"),
        (lambda: Counter(rewards=[np.zeros(2)]), "the reward must be one number"),
        (type("Env", (), {"__module__": "gym.core"}), "the old gym package"),
        (object, "must be one gymnasium.Env, but it is a builtins.object"),
        (sys.exit, "cannot make the environment: SystemExit"),
        ("Unimported-v0", "use unimported:Unimported-v0"),
    ],
)
def test_an_env_that_cannot_work_gets_one_line(make_env, message, tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=message) as error:
        prepare_setup(None, {}, env=make_env)
    assert "\n" not in str(error.value)


def test_an_env_that_cannot_be_pickled_is_refused_before_ray_starts():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"the env cannot be pickled .* use --actors 0"):
        prepare_setup(None, {}, env=lambda: lock and Counter(), actors=1)


@pytest.mark.ray
def test_annotations_may_name_what_was_never_imported():
    class Annotated(Counter):
        def step(self, action: TypeCheckingOnly) -> TypeCheckingOnly:  # noqa: F821
            return super().step(action)

    assert train("run", Annotated, steps=64, actors=1).summary.env_steps == 64
