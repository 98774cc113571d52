"""Select the charts for a task, with their titles and captions."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from bathyal.reports import curves
from bathyal.reports.curves import Curve
from bathyal.reports.drawing import Chart, Series, draw_chart
from bathyal.reports.groups import Section
from bathyal.reports.history import X_AXES, History

_MAX_WINDOW, _WINDOWS_PER_RUN = 100, 20
_WINDOWS_PER_HEAD, _MAX_HEADS = 8, 32
_METRICS = {
    "states_visited": ("States visited", "A plateau with no reward means exploration has stalled."),
    "rooms_visited": ("Rooms visited", "In training, over all actors."),
    "disagreement": ("Head disagreement", "The probability that two heads' actions differ."),
    "value_spread": ("Spread of values", "Across heads. Near zero, action choices are noise."),
    "prior_share": (
        "Prior fraction",
        "The fraction of the prior that remains in the values of visited states.",
    ),
}


class Figure(NamedTuple):
    title: str
    caption: str
    charts: dict[str, Chart]  # by x axis


def build_figures(section: Section, styles: Mapping[str, int]) -> Iterator[Figure]:
    def build_figure(
        title: str,
        caption: str,
        extract_curve: Callable[[History, str], Curve],
        **chart_options: bool,
    ) -> Iterator[Figure]:
        charts = {}
        for x_axis in X_AXES:
            bands = {
                label: curves.compute_band([extract_curve(run, x_axis) for run in runs])
                for label, runs in section.groups
            }
            if series := [
                Series(label, styles[label], band) for label, band in bands.items() if band
            ]:
                charts[x_axis] = draw_chart(series, **chart_options)
        if charts:
            yield Figure(title, caption, charts)

    min_episodes = min(run.summary.episodes for run in section.runs)
    window = int(np.clip(min_episodes // _WINDOWS_PER_RUN, 1, _MAX_WINDOW))
    caption = f"The mean of the last {window} episodes." if window > 1 else "Per episode."
    yield from build_figure(
        "Training return", caption, partial(_extract_returns, window), wide=True
    )
    yield from build_figure("Evaluation return", "Without exploration.", curves.extract_evaluations)
    for name, (title, caption) in _METRICS.items():
        yield from build_figure(title, caption, partial(_extract_metric, name), from_zero=True)
    if any("success_share" in run.metrics for run in section.runs):
        caption = "The fraction of all episodes so far."
        yield from build_figure("Successes", caption, _extract_success_fraction, from_zero=True)
    yield from build_figure(
        "Throughput", "Env steps per second.", curves.compute_speed, from_zero=True
    )


def build_head_return_charts(run: History) -> Figure | None:
    heads = run.episodes["head"]
    if len(head_indices := np.unique(heads[heads < _MAX_HEADS]).astype(int)) < 2:
        return None
    series = {x_axis: list[Series]() for x_axis in X_AXES}
    for head in head_indices:
        head_episodes = {name: values[heads == head] for name, values in run.episodes.items()}
        window = min(len(head_episodes["head"]) // _WINDOWS_PER_HEAD, _MAX_WINDOW)
        for x_axis in X_AXES:
            if band := curves.compute_band(
                [
                    curves.compute_rolling_returns(
                        Curve(head_episodes[x_axis], head_episodes["return"]), window
                    )
                ]
            ):
                series[x_axis].append(Series(f"head {head}", head, band))
    charts = {x_axis: draw_chart(lines) for x_axis, lines in series.items()}
    return Figure(
        "Return per head", f"A rolling mean for each of {len(head_indices)} heads.", charts
    )


def _extract_returns(window: int, run: History, x_axis: str) -> Curve:
    return curves.compute_rolling_returns(
        curves.extract_column(run.episodes, x_axis, "return"), window
    )


def _extract_success_fraction(run: History, x_axis: str) -> Curve:
    """`success_share` is not logged before the first success, so missing values count as 0."""
    x = run.metrics[x_axis]
    return Curve(x, np.nan_to_num(run.metrics.get("success_share", np.zeros_like(x))))


def _extract_metric(name: str, run: History, x_axis: str) -> Curve:
    return curves.extract_column(run.metrics, x_axis, name)
