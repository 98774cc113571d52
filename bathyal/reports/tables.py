"""Summary statistics that compare groups of runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from bathyal.envs.atari import identify_protocol
from bathyal.envs.atari_scores import compute_human_normalized_score
from bathyal.envs.source import find_atari_game
from bathyal.reports.groups import Section, format_value
from bathyal.reports.history import History
from bathyal.runs.progress import RECENT_EPISODES

_MIN_TIME_FRACTION = 0.005
_KWARGS_PREFIX = "env.kwargs."

Statistic = Callable[[History], float | None]  # inf if the event never occurred; None if unknown


class Cell(NamedTuple):
    text: str
    detail: str = ""


def compute_final_return(run: History) -> float | None:
    returns = run.episodes["return"]
    recent = returns[-min(RECENT_EPISODES, math.ceil(len(returns) / 10)) :]
    return float(recent.mean()) if len(recent) else None


def _compute_normalised_percent(run: History) -> float | None:
    score = compute_final_return(run)
    fraction = (
        None
        if score is None
        else compute_human_normalized_score(find_atari_game(run.settings["env.id"]), score)
    )
    return None if fraction is None else 100 * fraction


def _get_first_reward_step(run: History) -> float | None:
    return run.summary.first_reward_step or math.inf if run.summary.states_visited else None


def _get_solved_episode(run: History) -> float | None:
    unsolved_value = math.inf if run.settings.get("stop.when_solved") else None
    return run.summary.solved_at_episode or unsolved_value


def _compute_throughput(run: History) -> float | None:
    """Env steps per second after warm-up, or over the whole run if warm-up did not finish."""
    summary = run.summary
    return summary.steps_per_second or (summary.env_steps / (summary.seconds or math.inf) or None)


_STATISTICS: dict[str, Statistic] = {
    "Final return": compute_final_return,
    "Final, % of human": _compute_normalised_percent,
    "Best evaluation": lambda run: run.summary.best_eval_return,
    "First reward, step": _get_first_reward_step,
    "Solved, episode": _get_solved_episode,
    "States": lambda run: run.summary.states_visited,
    "Rooms": lambda run: run.summary.rooms_visited,
    "Env steps": lambda run: run.summary.env_steps,
    "Seconds": lambda run: run.summary.seconds,
    "Steps/s": _compute_throughput,
}


def build_comparison_table(groups: Sequence[Sequence[History]]) -> dict[str, list[Cell]]:
    """Map each column title to one cell per group, with the median and range of its runs."""
    columns = {}
    for title, statistic in _STATISTICS.items():
        values = [[x for x in map(statistic, runs) if x is not None] for runs in groups]
        if any(values):
            columns[title] = list(map(_make_cell, values))
    return columns


def build_summary_lines(runs: Sequence[History]) -> list[str]:
    def format_run_count(count: int) -> str:
        return f" in {count} of {len(runs)} runs" * (len(runs) > 1)

    summaries, lines = [run.summary for run in runs], []
    if steps := [summary.collapsed_at_step for summary in summaries if summary.collapsed_at_step]:
        step_text = f"by step {max(steps):,}"
        lines.append(
            f"The ensemble collapsed before any reward{format_run_count(len(steps))}, {step_text}."
        )
    if count := sum(_get_first_reward_step(run) == math.inf for run in runs):
        lines.append(f"No reward was found{format_run_count(count)}.")
    status_messages = {
        "running": "Still running, or killed",
        "failed": "Failed",
        "stopped": "Stopped early",
    }
    counts = Counter(summary.status for summary in summaries)
    return lines + [
        f"{status_messages[status]}{format_run_count(run_count)}."
        for status, run_count in counts.items()
        if status in status_messages
    ]


def describe_protocol(section: Section) -> str | None:
    settings = section.runs[0].settings
    options = {key.removeprefix(_KWARGS_PREFIX): value for key, value in settings.items()}
    return identify_protocol(options) if find_atari_game(settings["env.id"]) else None


def describe_env_kwargs(section: Section) -> str:
    """The Atari protocol name, or else the env kwargs common to all runs in `section`."""
    if name := describe_protocol(section):
        return f"protocol: {name}"
    first_settings, *other_settings = (run.settings for run in section.runs)
    return ", ".join(
        f"{key.removeprefix(_KWARGS_PREFIX)}={format_value(value)}"
        for key, value in first_settings.items()
        if key.startswith(_KWARGS_PREFIX)
        and all(settings.get(key) == value for settings in other_settings)
    )


def aggregate_games(sections: Sequence[Section]) -> list[list[str]]:
    """Rows of label, protocol, games, median and mean, where runs cover several Atari games."""
    scores: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for section in sections:
        for label, runs in section.groups:
            for run in runs:
                if (score := _compute_normalised_percent(run)) is not None:
                    scores[label, str(describe_protocol(section))][run.settings["env.id"]].append(
                        score
                    )
    means = {key: list(map(fmean, games.values())) for key, games in scores.items()}
    return [
        [*key, str(len(games)), format_number(median(games)), format_number(fmean(games))]
        for key, games in means.items()
        if len(games) > 1
    ]


def format_time_fractions(run: History) -> str:
    intervals = np.diff(run.metrics["seconds"], prepend=0)
    fractions = {
        name.removeprefix("time/"): np.nansum(intervals * values) / intervals.sum()
        for name, values in run.metrics.items()
        if name.startswith("time/")
    }
    stages = sorted(fractions, key=fractions.__getitem__, reverse=True)
    return ", ".join(
        f"{stage} {fractions[stage]:.0%}"
        for stage in stages
        if fractions[stage] > _MIN_TIME_FRACTION
    )


def build_settings_table(section: Section) -> list[tuple[str, list[str]]]:
    """Rows of key and per-group values (one value if all agree). Differing rows come first."""
    keys = {key: None for run in section.runs for key in run.settings}
    rows = []
    for key in keys:
        values_by_group = (
            [format_value(run.settings.get(key, "")) for run in group.runs]
            for group in section.groups
        )
        values = ["; ".join(dict.fromkeys(group_values)) for group_values in values_by_group]
        rows.append((key, values if len(set(values)) > 1 else values[:1]))
    return sorted(rows, key=lambda row: len(row[1]) == 1)


def format_number(value: float) -> str:
    if math.isinf(value):
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _make_cell(values: Sequence[float]) -> Cell:
    if not values:
        return Cell("")
    low, high = format_number(min(values)), format_number(max(values))
    return Cell(format_number(median(values)), f"{low} to {high}" * (low != high))
