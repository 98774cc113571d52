"""Extract curves from logs, and aggregate seeds into a mean and a confidence interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bathyal.reports.history import Columns, History

_MAX_POINTS, _BOOTSTRAP_RESAMPLES, _MAX_SPEED_BINS = 120, 1000, 40


class Curve(NamedTuple):
    x: np.ndarray  # ascending
    y: np.ndarray


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    per_run: np.ndarray  # [runs, x]
    end_x: np.ndarray  # [runs] each run's last x, after which its last value is repeated


def extract_column(columns: Columns, x_axis: str, name: str) -> Curve:
    values = columns.get(name, np.full_like(columns[x_axis], np.nan))
    is_finite = np.isfinite(values)
    return Curve(columns[x_axis][is_finite], values[is_finite])


def compute_rolling_returns(curve: Curve, window: int) -> Curve:
    """The trailing mean over `window` values, or over fewer at the start of the curve."""
    sums, ends = np.r_[0, curve.y.cumsum()], np.arange(1, len(curve.y) + 1)
    starts = np.maximum(ends - max(window, 1), 0)
    return Curve(curve.x, (sums[ends] - sums[starts]) / (ends - starts))


def extract_evaluations(run: History, x_axis: str) -> Curve:
    """Evaluation returns, each at the x where its weights were copied, not where it finished."""
    metrics = run.metrics
    steps = np.fmin(metrics.get("eval_env_steps", np.nan), metrics["env_steps"])
    x = np.interp(steps, metrics["env_steps"], metrics[x_axis]) if len(steps) else steps
    return extract_column(metrics | {x_axis: x}, x_axis, "eval_return")


def compute_speed(run: History, x_axis: str) -> Curve:
    seconds = run.metrics["seconds"]
    if not len(seconds) or not seconds[-1]:
        return Curve(seconds[:0], seconds[:0])
    edges = np.linspace(0, seconds[-1], min(len(seconds), _MAX_SPEED_BINS) + 1)
    steps, x = (
        np.interp(edges, np.r_[0, seconds], np.r_[0, run.metrics[name]])
        for name in ("env_steps", x_axis)
    )
    return Curve(x[1:], np.diff(steps) / np.diff(edges))


def compute_band(curves: Sequence[Curve]) -> Band | None:
    """The mean, with a 95% percentile bootstrap over the runs."""
    if not (curves := [curve for curve in curves if len(curve.x)]):
        return None
    end_x = np.array([curve.x[-1] for curve in curves])
    start_x = max(curve.x[0] for curve in curves)
    x = np.unique(np.concatenate([curve.x[curve.x >= start_x] for curve in curves]))
    if len(x) > _MAX_POINTS:  # a uniform grid, plus extra points where the data is dense
        x = np.union1d(np.linspace(x[0], x[-1], _MAX_POINTS), x[:: len(x) // 20 + 1])
    per_run, run_count = np.array([np.interp(x, *curve) for curve in curves]), len(curves)
    weights = (
        np.random.default_rng(0).multinomial(
            run_count, [1 / run_count] * run_count, _BOOTSTRAP_RESAMPLES
        )
        / run_count
    )
    low, high = (
        np.percentile(weights @ per_run, (2.5, 97.5), axis=0) if run_count > 1 else per_run[[0, 0]]
    )
    return Band(x, per_run.mean(0), low, high, per_run, end_x)
