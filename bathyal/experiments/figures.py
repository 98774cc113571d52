"""The common figure style, and the plot of episodes against size."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bathyal.experiments.study import (
    ExperimentResult,
    Variant,
    compute_median_episodes,
    select_rows,
)
from bathyal.sweeps.trials import Row

# The Okabe-Ito palette, which is colour-blind safe.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777", "#000000")
_MARKERS = "osD^vP<>"
_MIN_FIT_POINTS = 3
_MIN_FIT_SIZE = 10  # at smaller sizes, chance and warm-up dominate the episode count


def create_panels(
    title: str, columns: int, rows: int = 1, width: float = 4.4
) -> tuple[Figure, list[Axes]]:
    figure = Figure((width * columns, 3.7 * rows + 0.8), layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
        panel.set_axisbelow(True)
    return figure, axes


def fit_exponent(medians: dict[int, float]) -> float | None:
    """The exponent of a power law fitted to episodes against size, over the solved sizes."""
    solved = [(n, t) for n, t in medians.items() if n >= _MIN_FIT_SIZE and math.isfinite(t)]
    if len(solved) < _MIN_FIT_POINTS:
        return None
    sizes, episodes = np.log(solved).T
    return float(np.polyfit(sizes, episodes, 1)[0])


def plot_scaling(title: str, variants: Sequence[Variant], rows: Sequence[Row]) -> ExperimentResult:
    """Plot each variant's episodes to learn against size."""
    figure, (axes,) = create_panels(title, 1, width=9)
    data, summary_lines = [], []
    for index, variant in enumerate(variants):
        variant_rows, colour, name = (
            select_rows(rows, variant),
            COLOURS[index],
            variant.labels["method"],
        )
        medians = compute_median_episodes(variant_rows)
        exponent = fit_exponent(medians)
        label = name if exponent is None else f"{name}: size^{exponent:.1f}"
        unsolved_sizes = [size for size, count in medians.items() if math.isinf(count)]
        legend = f"{label}, unsolved at {unsolved_sizes[0]}" if unsolved_sizes else label
        solved = {size: count for size, count in medians.items() if math.isfinite(count)}
        axes.plot(
            list(solved), list(solved.values()), f"{_MARKERS[index]}-", c=colour, label=legend
        )
        for row in variant_rows:
            episodes = row["solved_at_episode"]
            point = (
                row["size"] * (1 + 0.006 * (index - len(variants) / 2)),
                episodes or row["episodes"],
            )
            axes.plot(*point, "." if episodes else "x", color=colour, alpha=0.5, markersize=5)
            columns = ("method", "size", "seed", "solved_at_episode", "episodes", "seconds")
            data.append({key: row[key] for key in columns} | {"exponent": exponent})
        counts = (
            f"{size}: {count:,.0f}".replace("inf", "unsolved") for size, count in medians.items()
        )
        summary_lines.append(f"{label} ({'; '.join(counts)})")
    axes.plot([], [], "x", color="0.5", label="a run that spent its budget")
    axes.set(xscale="log", yscale="log", xlabel="size", ylabel="episodes to learn (median)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ExperimentResult(figure, data, ["Median episodes to learn, by size:", *summary_lines])
