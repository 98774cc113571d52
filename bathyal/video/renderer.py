"""Render any env: with its `render()` if available, else as a grid map or the observation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

from bathyal.envs.source import EnvSource
from bathyal.envs.task import Task
from bathyal.envs.visit_stats import Cell, VisitTracker
from bathyal.errors import InputError
from bathyal.video.panel import BACKGROUND, FAINT, FONT, FOREGROUND, HEIGHT, SELECTED_COLOUR

_MAX_LINES = 20
_TRAJECTORY_COLOUR = "#56B4E9"


class FrameRenderer(gymnasium.Wrapper):
    """Stores an episode's last frame in `final_frame`, since the env is reset immediately."""

    def __init__(self, source: EnvSource, task: Task) -> None:
        env = source.make_env()
        if not env.render_mode and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            with _convert_render_errors():
                env = source.make_env(render_mode="rgb_array")
        super().__init__(env)
        self.final_frame: Image.Image | None = None
        self._task = task

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._visit_tracker = VisitTracker(self.env, info)
        self._bounds = set(self._visit_tracker.take_stats().cells)
        self._trajectory: dict[Cell, None] = {}
        self._record_cell(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._record_cell(observation, info)
        if terminated or truncated:
            self.final_frame = self.render_env_frame()
        return observation, reward, terminated, truncated, info

    def get_action_names(self) -> list[str]:
        task, get_meanings = self._task, getattr(self.unwrapped, "get_action_meanings", None)
        if task.continuous:
            return ["own"]
        names = list(map(str, get_meanings())) if get_meanings else []
        action_ids = range(task.action_start, task.action_start + task.actions)
        return names if len(names) == task.actions else list(map(str, action_ids))

    def render_frame(self, encoded: np.ndarray) -> Image.Image:
        """`encoded` is the observation in the agent's input encoding."""
        if image := self.render_env_frame():
            return image
        return (
            _render_image_observation(self._task, encoded)
            if self._task.has_images
            else _render_numeric_observation(encoded)
        )

    def render_env_frame(self) -> Image.Image | None:
        if self.render_mode == "rgb_array":
            with _convert_render_errors():
                return Image.fromarray(np.asarray(self.render(), np.uint8)).convert("RGB")
        return self._render_grid() if self._trajectory else None

    def _record_cell(self, observation: Any, info: dict[str, Any]) -> None:
        if cell := self._visit_tracker.find_cell(self.env, observation, info):
            self._trajectory.pop(cell, None)
            self._trajectory[cell] = None

    def _render_grid(self) -> Image.Image:
        cells = np.array([(0, 0), *self._bounds, *self._trajectory])
        origin = cells.min(0)
        rows, columns = cells.max(0) - origin + 1
        cell_size = HEIGHT / max(rows, columns)
        image = Image.new("RGB", (HEIGHT, HEIGHT), BACKGROUND)
        draw = ImageDraw.Draw(image)
        draw.rectangle((0, 0, columns * cell_size, rows * cell_size), FAINT)
        colours, fill_size = (
            [_TRAJECTORY_COLOUR] * (len(self._trajectory) - 1) + [SELECTED_COLOUR],
            max(cell_size - 2, 1),
        )
        for (y, x), colour in zip(
            (list(self._trajectory) - origin) * cell_size, colours, strict=True
        ):
            draw.rectangle((x, y, x + fill_size, y + fill_size), colour)
        return image


@contextmanager
def _convert_render_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            "an env that lists the render mode rgb_array must take render_mode=, and its render() "
            f"must return an image: {type(error).__name__}: {error}"
        ) from error


def _render_image_observation(task: Task, encoded: np.ndarray) -> Image.Image:
    """Render the observation's first image, or the newest frame of a stack."""
    channels = task.extract_first_images(encoded[None])[0]
    channels = channels[-3:] if len(channels) % 3 == 0 else channels[-1:].repeat(3, 0)
    if channels.dtype != np.uint8:
        channels = 255 * (channels - channels.min()) / (np.ptp(channels) or 1)
    return Image.fromarray(np.moveaxis(channels, 0, -1).astype(np.uint8))


def _render_numeric_observation(encoded: np.ndarray) -> Image.Image:
    image, values = Image.new("RGB", (HEIGHT // 2, HEIGHT), BACKGROUND), encoded.ravel()
    lines = ["observation", *(f"{value:.6g}" for value in values[:_MAX_LINES])]
    lines += [f"and {len(values) - _MAX_LINES:,} more"] * (len(values) > _MAX_LINES)
    ImageDraw.Draw(image).multiline_text((16, 14), "\n".join(lines), FOREGROUND, FONT, spacing=6)
    return image
