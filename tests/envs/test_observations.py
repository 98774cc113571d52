import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import TransformObservation
from support import BANDIT, NO_LEARNING, make_toy_settings, read_stored_rows, train
from toys import Counter, Sampled

import bathyal
from bathyal.api import prepare_setup
from bathyal.envs.task import describe_task

SHORT = BANDIT | {"agent.calibration_steps": 64}
SCREEN = Box(0, 255, (40, 36, 3), np.uint8)
SPACES = {
    "choices": (MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]), "vector"),
    "switches": (MultiBinary([2, 3]), "vector"),
    "tuple": (Tuple([Discrete(3, start=2), Box(-1, 1, ())]), "vector"),
    "nested": (Dict(a=Dict(b=Box(-9, 9, (2,), np.int8)), c=Tuple([MultiBinary(2)])), "vector"),
    "one cell": (Dict(cell=Discrete(4, start=1)), "index"),
    "one screen": (Dict(screen=SCREEN), "pixels"),
    "stacked screens": (Tuple([Box(0, 255, (2, 40, 36, 3), np.uint8)]), "pixels"),
    "screen and more": (Dict(screen=SCREEN, fuel=Box(0, 1, (1,))), "vector"),
}


@pytest.mark.parametrize("name", SPACES)
def test_decoding_inverts_encoding(name):
    space, kind = SPACES[name]
    task = describe_task(space, Discrete(2))
    space.seed(0)
    assert task.kind == kind
    for observation in (space.sample() for _ in range(5)):
        array = np.asarray(task.encode_observation(observation), task.dtype)
        assert array.shape == task.shape
        flat = (
            gymnasium.spaces.flatten(space, value)
            for value in (task.decode_observation(array), observation)
        )
        assert data_equivalence(*flat)


@pytest.mark.parametrize("name", SPACES)
def test_every_space_trains_unwrapped_and_the_policy_takes_raw_observations(name):
    space, _ = SPACES[name]
    space.seed(0)
    run = train("run", lambda: Sampled(space, Discrete(3, start=-1)), SHORT, steps=300)
    assert (run.config.agent.torso == "small") == ("screen" in name)
    assert bathyal.load(run).act(space.sample()) == -1


def test_choices_are_one_hot_and_channels_come_first():
    task = describe_task(Dict(a=MultiDiscrete([2, 3], start=[1, 0]), b=SCREEN), Discrete(2))
    screen = np.zeros(SCREEN.shape, np.uint8)
    screen[..., 1] = 255
    array = task.encode_observation({"a": [2, 0], "b": screen})
    ((span, shape),) = task.image_spans
    assert array[:5].tolist() == [0, 1, 1, 0, 0]
    assert array[span].reshape(shape).mean((1, 2)).tolist() == [0, 1, 0]


def test_text_is_left_out_with_a_notice(caplog):
    space = Dict(mission=Text(9), place=Box(0, 1, (2,)), way=Discrete(4))
    policy = bathyal.load(train("run", lambda: Sampled(space, Discrete(2)), steps=8))
    assert "Leaving out observation['mission']" in caplog.text
    assert policy.task.shape == (6,)
    with pytest.raises(bathyal.InputError, match=r"has no observation\['way'\]"):
        policy.act({"place": [0, 0]})
    with pytest.raises(bathyal.InputError, match=r"observation\['way'\] is outside its space"):
        policy.act({"place": [0, 0], "way": 4})


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict(bag=Sequence(Discrete(2))), r"observation\['bag'\] is a Sequence space"),
        (Text(5), "nothing that a network can take"),
        (MultiDiscrete([10**9, 2]), "give large numbers as a Box"),
    ],
)
def test_unsupported_spaces_are_refused_by_name(space, message):
    with pytest.raises(bathyal.InputError, match=message):
        prepare_setup(None, {}, env=lambda: Sampled(space, Discrete(2)))


def test_a_stack_holds_the_latest_frames_of_its_own_episode():
    settings = make_toy_settings(NO_LEARNING, length=4, reuse=True) | {"env.frame_stack": 3}
    rows = read_stored_rows(train("run", "toys:Counter-v0", settings, steps=64))
    assert set(map(tuple, rows.obs[..., 0])) == {(0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 2, 3)}


def test_an_observation_of_the_wrong_size_is_not_broadcast():
    env = lambda: TransformObservation(Counter(), lambda x: x, Box(0, 9, (3,)))  # noqa: E731
    with pytest.raises(bathyal.InputError, match=r"has shape \(1,\), not \(3,\)"):
        prepare_setup(None, {}, env=env)


def test_a_stack_leaves_text_out():
    env = lambda: Sampled(Dict(mission=Text(9), way=Discrete(4)), Discrete(2))  # noqa: E731
    assert prepare_setup(None, {"env.frame_stack": 2}, env=env).task.shape == (8,)


def test_stacked_images_stay_images():
    task = prepare_setup(
        None, {"env.frame_stack": 2}, env=lambda: Sampled(SCREEN, Discrete(2))
    ).task
    assert (task.kind, task.shape) == ("pixels", (6, 40, 36))
