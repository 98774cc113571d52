"""Format result rows as CSV."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    columns = list({name: None for row in rows for name in row})
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue().encode()


def _format_cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return "'" + value  # prevents formula injection in spreadsheets
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else value
