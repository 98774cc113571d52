"""Parses a run's logs, which may have been edited, saved by a spreadsheet or truncated."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from bathyal.runs.progress import Progress

EPISODE_COLUMNS = ("episode", "env_steps", "seconds", "actor", "head", "return", "length")
_REQUIRED_COLUMNS = {"episode", "env_steps", "seconds", "return"}
_DELIMITERS = ",;\t"
_METRIC_COUNTERS = ("env_steps", "learner_steps", "episodes", "seconds")


def find_delimiter(header: str) -> str:
    return max(_DELIMITERS, key=header.count)


def parse_episodes(lines: Iterable[str]) -> Iterator[list[str] | None]:
    """Yield the header, then each row, or None for an invalid line. `EPISODE_COLUMNS` are first."""
    lines = (line for line in lines if line.strip(_DELIMITERS + '" \r\n'))
    for line in lines:
        delimiter = find_delimiter(line)
        names = _split_cells(line, delimiter)
        if _REQUIRED_COLUMNS.issubset(names):
            break
        yield None
    else:
        return
    # Rows that a run appended lack the columns that a user has added after the standard ones.
    min_cell_count = 1 + max(names.index(name) for name in EPISODE_COLUMNS if name in names)
    names += [name for name in EPISODE_COLUMNS if name not in names]
    column_order = list(map(names.index, EPISODE_COLUMNS))
    column_order += [index for index in range(len(names)) if index not in column_order]
    yield [names[index] for index in column_order]
    for line in lines:
        cells, row = _split_cells(line, delimiter), None
        if len(cells) >= min_cell_count and not any(cells[len(column_order) :]):
            cells += [""] * (len(column_order) - len(cells))
            with suppress(ValueError):
                row = _normalize_episode([cells[index] for index in column_order], delimiter)
        yield row


def format_row(cells: list[str]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerow(cells)
    return buffer.getvalue()


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter)) if '"' in line else line.split(delimiter)
    return list(map(str.strip, cells))


def _normalize_episode(row: list[str], delimiter: str) -> list[str]:
    """Raises ValueError unless each standard cell is a number, or is optional and empty."""
    for index, name in enumerate(EPISODE_COLUMNS):
        text = row[index] if delimiter == "," else row[index].replace(",", ".")  # a decimal comma
        if text or name in _REQUIRED_COLUMNS:
            is_integer = float(text).is_integer()
            if name not in ("seconds", "return"):
                text = str(int(float(text) if is_integer else text))
        row[index] = text
    return row


def parse_json_line(line: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(line)
    except ValueError:
        return None
    return fields if isinstance(fields, dict) else None


def parse_metrics_line(line: str) -> dict[str, Any] | None:
    fields = parse_json_line(line) or {}
    is_valid = all(isinstance(fields.get(name), int | float) for name in _METRIC_COUNTERS)
    return fields if is_valid else None


def is_logged_after(fields: dict[str, Any], progress: Progress) -> bool:
    """Whether the metrics line `fields` is newer than the checkpoint with this `progress`."""
    is_later = any(fields[name] > getattr(progress, name) for name in _METRIC_COUNTERS)
    return is_later or fields.get("eval_number", 0) > progress.evaluations
