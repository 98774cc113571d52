"""Regenerate the tables of settings.md from the settings classes and the presets."""

import ast
import inspect
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import tomli_w

from bathyal import presets
from bathyal.agents import AGENTS, get_agent_class
from bathyal.config import Config, flatten_settings

PAGE = Path(__file__).with_name("settings.md")

_GENERATED_MARKER = "<!-- `make docs` writes the rest of this page from the code. -->\n"
_FOOTER = """
An agent's row also applies to its subclasses: `bsp` inherits from `bs`. A float observation of
16 or more values is treated as integer or one-hot if the first observation after reset is.
[Performance](performance.md#what-the-defaults-choose) lists the machine-dependent defaults.
"""
_BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_LAYERS = {  # FILE or FILE.TABLE, and the condition under which it applies
    "_index": "`Discrete` observations",
    "_vector": "Other observations without images",
    "_pixels": "Images",
    "_gpu": "Images, with a GPU",
    "_table": "`agent.torso=table`",
    "_untuned.all": "No preset, not Atari",
    "_untuned.index": "and `Discrete` observations",
    "_untuned.physics": "and real values",
    "_untuned.symbols": "and integer or categorical values",
    "_untuned.one_hot": "and one-hot observations",
    "_untuned.one_hot_table": "and their default table, on top of the `Discrete` row",
    "_untuned.endless": "and no registered time limit",
}


def render_page():
    lines = ["", "## Presets", "", *_format_header("Preset", "Purpose")]
    for name, text in presets.list_descriptions().items():
        lines.append(_format_row(f"[`{name}`](../bathyal/presets/{name}.toml)", text))
    sections = {"": {None: Config}}
    for name, field in Config.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            sections[f"{name}."] = {None: field.annotation}
    sections["agent."] = {name: get_agent_class(name).Settings for name in AGENTS}
    for prefix, models in sections.items():
        lines += ["", f"## {prefix.strip('.').title() or 'Seed'}", ""]
        lines += [
            *_format_header("Key", "Default", "Limits", "Meaning"),
            *_generate_setting_rows(prefix, models),
        ]
    lines += [
        "",
        "## Defaults by task",
        "",
        *_format_header("When", "Agents", "Settings"),
        *_generate_layer_rows(),
    ]
    return (
        PAGE.read_text().partition(_GENERATED_MARKER)[0]
        + _GENERATED_MARKER
        + "\n".join(lines)
        + "\n"
        + _FOOTER
    )


def _generate_setting_rows(prefix, models):
    """Yield a row per key and description. `models` is keyed by agent name, or by None."""
    rows, first_descriptions = defaultdict(dict), {}
    for agent, model in models.items():
        descriptions = _read_field_docstrings(model)
        for key in model.model_fields if prefix else ["seed"]:
            description = descriptions.get(key) or first_descriptions[key]
            first_descriptions.setdefault(key, description)
            rows[key, description][agent] = model
    for (key, description), owners in rows.items():
        defaults = defaultdict(list)
        for agent, model in owners.items():
            field = model.model_fields[key]
            defaults["" if field.is_required() else _format_value(field.default)].append(agent)
        first_default, *other_defaults = defaults
        default = "; ".join(
            [
                first_default,
                *(
                    f"{value} for {_format_agent_names(defaults[value])}"
                    for value in other_defaults
                ),
            ]
        )
        agents_without_key = [agent for agent in models if agent not in owners]
        agent_scope = (
            f"Not {_format_agent_names(agents_without_key)}"
            if len(agents_without_key) == 1
            else _format_agent_names(owners)
        )
        limits = _format_limits(next(iter(owners.values())), key)
        yield _format_row(
            f"`{prefix}{key}`",
            default,
            limits,
            f"{agent_scope}: " * bool(agents_without_key) + description,
        )


def _generate_layer_rows():
    for name, condition in _LAYERS.items():
        file, _, table = name.partition(".")
        layer = presets.read_preset(file)[table] if table else presets.read_preset(file)
        by_agent = layer.pop("agents", {})
        for agent, settings in ({"": layer} | by_agent).items():
            pairs = (
                f"`{key}={_format_value(value).strip('`')}`"
                for key, value in flatten_settings(settings)
            )
            if settings:
                yield _format_row(condition, agent and f"`{agent}`", ", ".join(pairs))


def _read_field_docstrings(model):
    docstrings = {}
    for model_class in (
        model_class
        for model_class in reversed(model.__mro__)
        if "bathyal" in model_class.__module__
    ):
        for field, next_statement in pairwise(
            ast.parse(inspect.getsource(model_class)).body[0].body
        ):
            if isinstance(field, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
                docstrings[field.target.id] = " ".join(next_statement.value.value.split())
    return docstrings


def _format_limits(model, key):
    schema = model.model_json_schema()["properties"][key]
    schema = schema.get("anyOf", [schema])[0]
    bounds = (
        f"{symbol} {schema[name]:,.6g}" for name, symbol in _BOUND_SYMBOLS.items() if name in schema
    )
    return ", ".join([*bounds, *["even"] * (schema.get("multipleOf") == 2)])


def _format_value(value):
    if not isinstance(value, str | int | float | tuple | list):
        return ""
    text = "".join(tomli_w.dumps({"": value}).partition("=")[2].split())
    return f"`{text.replace(',]', ']').strip(chr(34))}`"


def _format_agent_names(agents):
    return ", ".join(f"`{agent}`" for agent in agents)


def _format_header(*titles):
    return [_format_row(*titles), "|---" * len(titles) + "|"]


def _format_row(*cells):
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(render_page())
