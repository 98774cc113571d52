"""Lay out charts as SVG coordinates, and render visit maps as PNG images."""

import base64
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from bathyal.reports.curves import Band

_MARGINS = 52, -12, 8, -24  # left, right, top, bottom
_MAX_THIN_LINES = 10
_MAX_MAP_SIDE = 500  # pixels; a larger grid is downsampled
_COLOUR_MAP = [(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)]  # viridis


class Series(NamedTuple):
    label: str
    style: int
    band: Band


class Line(NamedTuple):
    label: str
    style: int
    area: str  # this field and the next three hold SVG `points` attributes
    solid: str
    extrapolated: str  # the mean after the first run has ended
    thin: list[str]
    is_dot: bool


class Chart(NamedTuple):
    width: int
    height: int
    box: list[float]  # left, right, top, bottom
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


class VisitMap(NamedTuple):
    data_url: str
    rows: int
    columns: int
    visited_count: int
    max_visits: int  # of a single cell
    is_whole_grid: bool  # if False, rows and columns are the visited cells' bounding box


class _PlotArea(NamedTuple):
    box: np.ndarray  # left, right, top, bottom
    max_x: float
    y_range: np.ndarray  # min, max

    def scale_x(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, (0, self.max_x), self.box[:2])

    def scale_y(self, y: np.ndarray) -> np.ndarray:
        return np.interp(y, self.y_range, self.box[[3, 2]])

    def format_points(self, x: np.ndarray, y: np.ndarray) -> str:
        # A single point is duplicated, since SVG does not draw a polyline of one point.
        pairs = np.c_[self.scale_x(x), self.scale_y(y)].repeat(1 + (len(x) == 1), 0)
        return "%.1f,%.1f " * len(pairs) % tuple(pairs.ravel().tolist())


def draw_chart(series: Sequence[Series], wide: bool = False, from_zero: bool = False) -> Chart:
    """If `wide`, the chart also has a thin line for each run."""
    width, height = (1000, 300) if wide else (330, 190)
    y_values = [
        entry.band.per_run if wide else np.r_[entry.band.low, entry.band.high] for entry in series
    ]
    plot_area = _PlotArea(
        np.array([0, width, 0, height]) + _MARGINS,
        max(max(entry.band.x[-1] for entry in series), 1e-9),
        _compute_y_range(np.concatenate([np.zeros(int(from_zero)), *map(np.ravel, y_values)])),
    )
    x = _compute_ticks(0, plot_area.max_x, 8 if wide else 4)
    y = _compute_ticks(plot_area.y_range[0], plot_area.y_range[1], 6 if wide else 5)
    return Chart(
        width,
        height,
        plot_area.box.tolist(),
        list(zip(plot_area.scale_x(x).round(1), map(_format_tick, x), strict=True)),
        list(zip(plot_area.scale_y(y).round(1), map(_format_tick, y), strict=True)),
        [_build_line(entry, plot_area, wide) for entry in series],
    )


def _build_line(series: Series, plot_area: _PlotArea, shows_runs: bool) -> Line:
    label, style, (x, mean, low, high, per_run, end_x) = series
    solid_count, format_points = (
        max(1, x.searchsorted(end_x.min(), "right")),
        plot_area.format_points,
    )
    runs = (
        zip(per_run, end_x, strict=True)
        if shows_runs and 1 < len(per_run) <= _MAX_THIN_LINES
        else ()
    )
    return Line(
        label,
        style,
        area=format_points(np.r_[x, x[::-1]], np.r_[low, high[::-1]]) if len(per_run) > 1 else "",
        solid=format_points(x[:solid_count], mean[:solid_count]),
        extrapolated=format_points(x[solid_count - 1 :], mean[solid_count - 1 :])
        if solid_count < len(x)
        else "",
        thin=[format_points(x[x <= end], y[x <= end]) for y, end in runs],
        is_dot=solid_count == 1,
    )


def _compute_y_range(values: np.ndarray) -> np.ndarray:
    min_value, max_value = values.min(), values.max()
    if max_value - min_value <= 1e-4 * max(abs(min_value), abs(max_value)):
        min_value, max_value = (
            min_value - (abs(min_value) / 10 or 1),
            max_value + (abs(max_value) / 10 or 1),
        )
    return np.array([min_value, max_value]) + (max_value - min_value) * np.array([-0.03, 0.06])


def draw_visit_map(cells: np.ndarray) -> VisitMap:
    """`cells` is [N, 3]. Colour is logarithmic in visits; unvisited cells are transparent."""
    positions, visits = cells[:, :2] - cells[:, :2].min(0), cells[:, 2]
    rows, columns = (positions.max(0) + 1).astype(int).tolist()
    positions = (positions // math.ceil(max(rows, columns) / _MAX_MAP_SIDE)).astype(int)
    counts = np.zeros(positions.max(0) + 1)
    np.maximum.at(counts, tuple(positions.T), visits)
    level = np.log(counts.clip(min=1)) / math.log(max(counts.max(), 2)) * (len(_COLOUR_MAP) - 1)
    colours = [
        np.interp(level, range(len(_COLOUR_MAP)), channel) for channel in np.transpose(_COLOUR_MAP)
    ]
    data = io.BytesIO()
    Image.fromarray(np.dstack([*colours, 255 * (counts > 0)]).astype(np.uint8)).save(data, "png")
    data_url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
    is_whole_grid = bool((visits == 0).any())  # only a grid's corners are listed unvisited
    return VisitMap(
        data_url, rows, columns, int((visits > 0).sum()), int(visits.max()), is_whole_grid
    )


def _compute_ticks(low: float, high: float, target_count: int) -> np.ndarray:
    """About `target_count` round tick values in [low, high]."""
    raw_step = (high - low) / target_count
    unit = 10.0 ** math.floor(math.log10(raw_step))
    step = unit * next(size for size in (1, 2, 2.5, 5, 10) if size * unit >= 0.999 * raw_step)
    return np.arange(math.ceil(low / step), math.floor(high / step + 1e-6) + 1) * step


def _format_tick(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"
