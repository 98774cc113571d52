"""An experiment's options, its helpers for running trials, and its result type."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from textwrap import fill
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from bathyal.errors import InputError, TrainingError, suggest_choice
from bathyal.sweeps.grid import filter_agent_settings
from bathyal.sweeps.runner import SweepRunner, describe_result
from bathyal.sweeps.trials import Row, Trial


class ExperimentResult(NamedTuple):
    figure: Figure
    data: list[Row]  # every value that the figure plots
    summary_lines: list[str]


class Variant(NamedTuple):
    """One line of a figure."""

    preset: str
    agent: str
    labels: Row
    settings: Mapping[str, Any] = {}


class Study:
    def __init__(
        self,
        runner: SweepRunner,
        full: bool,
        agents: Sequence[str],
        seeds: int | None,
        settings: Mapping[str, Any],
    ) -> None:
        if reserved_keys := settings.keys() & {"seed", "agent.name"}:
            raise InputError(f"the experiment sets {min(reserved_keys)}; use --seeds or --agent")
        self.runner = runner
        self._is_full = full
        self._agents = agents
        self._seed_count = seeds
        self._settings = settings

    def choose_size[Choice](self, quick: Choice, full: Choice) -> Choice:
        return full if self._is_full else quick

    def get_seeds(self, quick: int, full: int) -> range:
        self._seed_count = self._seed_count or self.choose_size(quick, full)
        return range(self._seed_count)

    def make_variants(self, variants: Sequence[Variant]) -> list[Variant]:
        """Filter `variants` by the requested agents, and apply the user's setting overrides."""
        agents = [variant.agent for variant in variants]
        for agent in self._agents:
            if agent not in agents:
                raise InputError(
                    f"this experiment has no agent {agent}; {suggest_choice(agent, set(agents))}"
                )
        for key in self._settings.keys() & {key for variant in variants for key in variant.labels}:
            raise InputError(f"this experiment varies {key}; for other values, use bathyal sweep")
        return [
            variant._replace(
                settings={
                    **variant.settings,
                    **filter_agent_settings(self._settings, variant.agent, agents),
                }
            )
            for variant in variants
            if variant.agent in (self._agents or agents)
        ]

    def reject_training_options(self) -> None:
        if self._agents or self._seed_count or self._settings:
            raise InputError("this experiment trains no agent, and takes only --full and --out")

    def run_trials(self, trials: Sequence[Trial]) -> list[Row]:
        """Run `trials`, and return the rows of those that did not fail."""
        rows = self.runner.run_trials(trials)
        completed_rows = [row for row in rows if row["status"] != "failed"]
        if not completed_rows and all(row["status"] == "failed" for row in self.runner.rows):
            raise TrainingError(f"every run {describe_result(rows[0])}")
        return completed_rows

    def run_increasing_sizes(
        self, variants: Sequence[Variant], sizes: Iterable[int], seeds: range
    ) -> list[Row]:
        """Run each variant at increasing sizes, until no seed solves a size."""
        rows: list[Row] = []
        for size in sizes:
            new_rows = self.run_trials(
                [make_sized_trial(variant, size, seed) for seed in seeds for variant in variants]
            )
            rows += new_rows
            variants = [
                variant
                for variant in variants
                if any(row["solved_at_episode"] for row in select_rows(new_rows, variant))
            ]
        return rows

    def describe_options(self) -> str:
        parts = [self.choose_size("quick size", "full size")]
        parts += [f"seeds: {self._seed_count}"] if self._seed_count else []
        parts += [f"{key}={value}".removesuffix(".0") for key, value in self._settings.items()]
        if failed_count := sum(row["status"] == "failed" for row in self.runner.rows):
            parts.append(f"failed runs left out: {failed_count}")
        return fill(", ".join(parts), 110).replace("$", r"\$")


def make_trial(
    variant: Variant, seed: int, settings: Mapping[str, Any] = {}, **labels: Any
) -> Trial:
    overrides = {"agent.name": variant.agent, **variant.settings, **settings, "seed": seed}
    return Trial(variant.preset, overrides, variant.labels | labels | {"seed": seed})


def make_sized_trial(variant: Variant, size: int, seed: int) -> Trial:
    """`seed` is also the default for `env.kwargs.mapping_seed`."""
    if "env.kwargs.size" in variant.settings:
        raise InputError(
            "this experiment varies env.kwargs.size; for other values, use bathyal sweep"
        )
    variant = variant._replace(settings={"env.kwargs.mapping_seed": seed, **variant.settings})
    return make_trial(variant, seed, {"env.kwargs.size": size}, size=size)


def select_rows(rows: Iterable[Row], variant: Variant) -> list[Row]:
    return [row for row in rows if variant.labels.items() <= row.items()]


def compute_median_episodes(rows: Sequence[Row]) -> dict[int, float]:
    """Median episodes to solve each size. An unsolved run counts as infinite."""
    sizes = sorted({row["size"] for row in rows})
    return {
        size: median(row["solved_at_episode"] or math.inf for row in rows if row["size"] == size)
        for size in sizes
    }
