"""Render the report from its template."""

import os
from contextlib import suppress
from pathlib import Path

import jinja2

from bathyal.errors import InputError
from bathyal.reports import drawing, figures, tables
from bathyal.reports.groups import group_runs
from bathyal.reports.history import find_runs
from bathyal.storage.store import (
    Location,
    open_parent,
    open_store,
    validate_output_suffix,
    write_output,
)

_DEFAULT_FILE_NAME, _GENERATOR_TAG = "report.html", b'<meta name="generator" content="Bathyal">'
_MAX_DETAILED_RUNS = 3  # runs per group that get a visit map and per-head charts


def report(*runs: Location, out: Location | None = None) -> str:
    """Write one HTML page for the runs found under `runs`, and return its path."""
    if not runs:
        raise InputError("a report needs at least one run")
    if out is None:
        out = (
            f"{open_store(runs[0]).location}/{_DEFAULT_FILE_NAME}"
            if len(runs) == 1
            else _DEFAULT_FILE_NAME
        )
        _reject_foreign_file(out)
    validate_output_suffix(out, "html")
    sections = group_runs(find_runs(runs))
    labels = dict.fromkeys(group.label for section in sections for group in section.groups)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        sections=sections,
        styles={label: index for index, label in enumerate(labels)},
        max_detailed_runs=_MAX_DETAILED_RUNS,
        drawing=drawing,
        figures=figures,
        tables=tables,
    )
    write_output(out, page.encode(errors="replace"))
    return os.fspath(out)


def _reject_foreign_file(location: str) -> None:
    directory, name = open_parent(location)
    with suppress(OSError):
        if _GENERATOR_TAG not in directory.read(name):
            raise InputError(f"{location} is not a Bathyal report; choose another file with --out")
