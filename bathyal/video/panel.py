"""The video's side panel: per-head Q-values for each action, and the maximum over time."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 480, 480
BACKGROUND, FAINT, DIM, FOREGROUND = "#14181d", "#2a313a", "#8b96a3", "#e8ecf1"
SELECTED_COLOUR, _UNSELECTED_COLOUR, _SELECTED_ROW_COLOUR = "#E69F00", "#56B4E9", "#332b18"
FONT = ImageFont.load_default(14)

_LEFT, _RIGHT = 136, WIDTH - 52  # bounds of the value axis
_TOP, _BOTTOM, _HISTORY_Y_RANGE = 66, 350, (400, 468)
_MAX_ROWS, _MAX_ROW_HEIGHT, _MAX_DOTS = 18, 96, 32
_GLYPH_SIZE = 18, 20
_AXIS_SMOOTHING = 0.05  # the axis widens immediately and narrows slowly, to avoid flicker


class Panel:
    def __init__(self, action_names: Sequence[str]) -> None:
        self._action_names = action_names
        self._history: deque[np.ndarray] = deque(maxlen=(_RIGHT - _LEFT) // 2)
        self._axis_range: np.ndarray | None = None

    def draw(
        self, values: np.ndarray, action_mask: np.ndarray, action: int, caption: str
    ) -> Image.Image:
        """`values` is [heads, actions]."""
        image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
        _draw_text(image, 12, 16, caption, FOREGROUND)
        _draw_text(image, 12, 48, "action", DIM)
        _draw_text(
            image,
            _LEFT,
            48,
            "value: each head, and their mean" if len(values) > 1 else "value",
            DIM,
        )
        _draw_text(image, WIDTH - 10, 48, "votes", DIM, align=1)
        self._draw_actions(image, values, action_mask, action)
        self._draw_history(image, values[:, action_mask].max(1))
        return image

    def _draw_actions(
        self, image: Image.Image, values: np.ndarray, action_mask: np.ndarray, action: int
    ) -> None:
        masked_values = np.where(action_mask, values, -np.inf)
        votes = np.bincount(masked_values.argmax(1), minlength=len(action_mask))
        ranking = np.where(np.arange(len(action_mask)) == action, np.inf, masked_values.mean(0))
        visible_actions = np.sort(np.argsort(-ranking, kind="stable")[:_MAX_ROWS])
        low, high = self._update_axis_range(
            values[:, visible_actions[action_mask[visible_actions]]]
        )
        x_positions = _LEFT + (values - low) / (high - low) * (_RIGHT - _LEFT)
        height = min(_MAX_ROW_HEIGHT, (_BOTTOM - _TOP) / len(visible_actions))
        draw, head_count = ImageDraw.Draw(image), min(len(values), _MAX_DOTS)
        # Each head has a fixed vertical offset within a row.
        y_offsets = ((np.arange(head_count) + 0.5) / head_count - 0.5) * (0.8 * height - 4)
        for row, row_action in enumerate(visible_actions):
            y, colour = (
                _TOP + (row + 0.5) * height,
                SELECTED_COLOUR if row_action == action else _UNSELECTED_COLOUR,
            )
            if row_action == action:
                draw.rectangle((4, y - height / 2, WIDTH - 4, y + height / 2), _SELECTED_ROW_COLOUR)
            _draw_text(
                image,
                12,
                y,
                self._action_names[row_action][:14],
                colour if action_mask[row_action] else FAINT,
            )
            if action_mask[row_action]:
                draw.line((_LEFT, y, _RIGHT, y), FAINT)
                for x, y_offset in zip(x_positions[:, row_action], y_offsets, strict=False):
                    draw.ellipse((x - 2.5, y + y_offset - 2.5, x + 2.5, y + y_offset + 2.5), colour)
                mean = x_positions[:, row_action].mean()
                draw.line((mean, y - height / 2 + 2, mean, y + height / 2 - 2), FOREGROUND, 2)
                _draw_text(image, WIDTH - 10, y, str(votes[row_action] or ""), colour, align=1)
        y = _TOP + len(visible_actions) * height + 14
        _draw_text(image, _LEFT, y, f"{low:.4g}", DIM)
        _draw_text(image, _RIGHT, y, f"{high:.4g}", DIM, align=1)

    def _draw_history(self, image: Image.Image, max_values: np.ndarray) -> None:
        self._history.append(np.array([max_values.min(), max_values.mean(), max_values.max()]))
        history, (top, bottom) = np.array(self._history), _HISTORY_Y_RANGE
        low, high = _compute_padded_range(history)
        x = range(_LEFT, _LEFT + 2 * len(history), 2)
        min_y, mean_y, max_y = (bottom - (history.T - low) / (high - low) * (bottom - top)).tolist()
        draw = ImageDraw.Draw(image)
        draw.rectangle((_LEFT, top, _RIGHT, bottom), outline=FAINT)
        band = [*zip(x, min_y, strict=True), *zip(x[::-1], max_y[::-1], strict=True)]
        draw.polygon(band, "#27485e")
        draw.line(list(zip(x, mean_y, strict=True)), FOREGROUND, 2)
        _draw_text(image, _LEFT, top - 12, "best value over time: mean and range", DIM)
        _draw_text(image, _LEFT - 8, top + 6, f"{high:.4g}", DIM, align=1)
        _draw_text(image, _LEFT - 8, bottom - 6, f"{low:.4g}", DIM, align=1)

    def _update_axis_range(self, values: np.ndarray) -> np.ndarray:
        target_range = _compute_padded_range(values)
        smoothed_range = (
            target_range
            if self._axis_range is None
            else self._axis_range + _AXIS_SMOOTHING * (target_range - self._axis_range)
        )
        self._axis_range = np.array(
            [min(smoothed_range[0], target_range[0]), max(smoothed_range[1], target_range[1])]
        )
        return self._axis_range


def _compute_padded_range(values: np.ndarray) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    margin = 0.04 * (high - low) or 0.04 * abs(low) or 1.0
    return np.array([low - margin, high + margin])


def _draw_text(
    image: Image.Image, x: float, y: float, text: str, colour: str, align: int = 0
) -> None:
    """Draw `text` vertically centred on `y`: left-aligned at `x`, or right-aligned if `align`=1."""
    mask = _render_text(text)
    image.paste(colour, (round(x) - align * mask.width, round(y) - mask.height // 2), mask)


@lru_cache(256)
def _render_text(text: str) -> Image.Image:
    glyphs = list(map(_render_glyph, text))
    *starts, width = accumulate((advance for _, advance in glyphs), initial=0.0)
    line = Image.new("L", (round(width) + 1, _GLYPH_SIZE[1]))
    for (mask, _), start in zip(glyphs, starts, strict=True):
        line.paste(255, (round(start), 0), mask)
    return line


@lru_cache
def _render_glyph(character: str) -> tuple[Image.Image, float]:
    """Cached, since rasterising every string would dominate the time per frame."""
    mask = Image.new("L", _GLYPH_SIZE)
    ImageDraw.Draw(mask).text((0, _GLYPH_SIZE[1] / 2), character, 255, FONT, anchor="lm")
    return mask, FONT.getlength(character)
