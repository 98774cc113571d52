"""Osband et al. (2018), Figure 4."""

import math

from bathyal.experiments.figures import COLOURS, create_panels
from bathyal.experiments.study import (
    ExperimentResult,
    Study,
    Variant,
    compute_median_episodes,
    select_rows,
)

# Setting key, agent, quick-size values, full-size values.
_AXES = (
    ("agent.heads", "bsp", (1, 5, 20), (1, 2, 5, 10, 20, 40)),
    ("agent.regularization", "bsr", (1e-7, 1e-5, 1e-3), (1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)),
    ("agent.prior_scale", "bsp", (0.1, 1.0, 10.0, 100.0), (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)),
)


def run_experiment(study: Study) -> ExperimentResult:
    budget = {"stop.episodes": study.choose_size(500, 50_000)}
    variants = study.make_variants(
        [
            Variant("deep-sea-paper", agent, {key: value}, budget | {key: value})
            for key, agent, quick, full in _AXES
            for value in study.choose_size(quick, full)
        ]
    )
    sizes = study.choose_size((5, 8, 11, 14, 17, 20), tuple(range(5, 61, 5)))
    rows = study.run_increasing_sizes(variants, sizes, study.get_seeds(3, 5))
    max_episodes = max(row["episodes"] for row in rows)
    figure, axes = create_panels(
        f"The largest Deep Sea that most seeds solve in {max_episodes:,} episodes", 3
    )
    data, summary_lines = [], []
    for panel, (key, agent, _, _) in zip(axes, _AXES, strict=True):
        max_solved_sizes = {}
        for variant in (variant for variant in variants if key in variant.labels):
            medians = compute_median_episodes(select_rows(rows, variant))
            solved = (size for size, episodes in medians.items() if math.isfinite(episodes))
            max_solved_sizes[variant.labels[key]] = max(solved, default=0)
        panel.plot(list(max_solved_sizes), list(max_solved_sizes.values()), "o-", color=COLOURS[0])
        panel.set(xscale="log", xlabel=key, ylabel="size", title=agent, ylim=(0, max(sizes) + 1))
        data += [
            {"setting": key, "value": v, "largest_size": n} for v, n in max_solved_sizes.items()
        ]
        summary_lines.append(
            f"{key}: " + "; ".join(f"{v:g} solves {n}" for v, n in max_solved_sizes.items())
        )
    return ExperimentResult(figure, data, summary_lines)
