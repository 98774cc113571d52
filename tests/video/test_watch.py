import shutil

import av
import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete
from PIL import ImageColor
from support import NO_LEARNING, TESTS, train

import bathyal
from bathyal.video.panel import SELECTED_COLOUR, WIDTH, Panel


def decode_frames(video):
    with av.open(video.path) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


class BrightnessEnv(toys.Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__(length=3)
        self.render_mode = render_mode

    def render(self):
        return np.full((7, 9, 3), 80 * self.count, np.uint8)


gymnasium.register("Brightness-v0", BrightnessEnv)


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_video_contains_rendered_frame_of_each_step_and_final_state(kind):
    run = train("run", "Brightness-v0", NO_LEARNING | {"env.frame_stack": 2}, steps=8)
    video = bathyal.watch(run, f"my video.{kind}", episodes=2)
    assert video.returns == [3, 3]
    assert decode_frames(video)[:, 240, 100, 0] == pytest.approx([0, 80, 160, 240, 240] * 2, abs=6)


def test_env_that_lists_rgb_array_but_rejects_render_mode_raises(monkeypatch):
    run = train("run", "Brightness-v0", NO_LEARNING, steps=8)
    monkeypatch.setattr(BrightnessEnv, "__init__", lambda self: toys.Counter.__init__(self, 3))
    with pytest.raises(bathyal.InputError, match="must take render_mode"):
        bathyal.watch(run)


def test_grid_video_shows_trajectory_and_returns_match_evaluate():
    shutil.copytree(TESTS / "data/format-3", "run")
    video = bathyal.watch("run")
    assert video == ("run/video.mp4", bathyal.evaluate("run", 1).returns, "best")
    diagonal = decode_frames(video)[:4, 60::120, 60:480:120].diagonal(0, 1, 2)  # [frame, rgb, cell]
    assert diagonal[:, 0].argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (lambda: toys.Sampled(Dict(a=Box(0, 1, (40, 36, 3)), b=Discrete(2)), Discrete(99)), "su"),
        (toys.Aim, "d4pg"),
        ("ALE/Breakout-v5", "dqn"),
        ("Taxi", "bsp"),
        ("bathyal/CartpoleSwingup-v0", "bsp"),
    ],
)
def test_watch_renders_each_env_and_agent_type(env, agent):
    settings = NO_LEARNING | {"agent.calibration_steps": 0, "actors.envs": 1}
    run = train("run", env, settings, agent=agent, steps=8)
    frame = decode_frames(bathyal.watch(run, steps=3, env=env if callable(env) else None))[0]
    assert np.ptp(frame[:, :-WIDTH]) > 50


def test_dot_positions_of_selected_action_are_linear_in_value():
    values = np.array([[0.0, 1], [0, 5], [0, 3]])
    image = np.array(Panel("ab").draw(values, np.ones(2, bool), 1, ""))[:, 136:430]
    rows, columns = (image == ImageColor.getrgb(SELECTED_COLOUR)).all(2).nonzero()
    dot_columns = np.split(columns, np.flatnonzero(np.diff(rows) > 1) + 1)
    low, high, middle = map(np.mean, dot_columns)
    assert middle == pytest.approx((low + high) / 2, abs=2)
    assert high > low + 100
