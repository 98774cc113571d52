"""`bathyal reproduce`: run an experiment, and write its figure and its data."""

import io
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from bathyal.errors import InputError, suggest_choice
from bathyal.experiments import EXPERIMENTS
from bathyal.experiments.study import Study
from bathyal.storage.store import Location, convert_store_errors
from bathyal.sweeps.runner import open_sweep_runner
from bathyal.sweeps.table import format_csv
from bathyal.sweeps.trials import Row


def reproduce(
    name: str,
    *,
    full: bool = False,
    agents: Sequence[str] = (),
    seeds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    out: Location | None = None,
    jobs: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> list[Row]:
    """Run the experiment `name` and return one row per run. Repeating the call resumes."""
    if name not in EXPERIMENTS:
        raise InputError(f"unknown experiment {name}; {suggest_choice(name, EXPERIMENTS)}")
    out = f"runs/{name}-{'full' if full else 'quick'}" if out is None else out
    figure_name, csv_name = f"{name}.png", f"{name}.csv"
    with open_sweep_runner(out, jobs, address, quiet, (figure_name, csv_name)) as runner:
        study = Study(runner, full, agents, seeds, settings or {})
        figure, data, summary_lines = import_module(
            f"{__package__}.{name.replace('-', '_')}"
        ).run_experiment(study)
        figure.supxlabel(
            f"bathyal reproduce {name}: {study.describe_options()}", size="small", color="0.4"
        )
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=130)
        with convert_store_errors(runner.store):
            runner.store.write(figure_name, image.getvalue())
            runner.store.write(csv_name, format_csv(data))
        if not quiet:
            print(*summary_lines, f"Wrote {out}/{figure_name} and {csv_name}", sep="\n")
        return runner.rows
