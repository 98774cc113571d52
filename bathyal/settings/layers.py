"""Reads layers of settings from presets, files and flags, then merges and validates them."""

import tomllib
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from bathyal import presets
from bathyal.agents import get_agent_class, list_builtin_bases
from bathyal.config import Config, flatten_settings
from bathyal.errors import InputError, suggest_choice
from bathyal.settings.named_code import validate_named_code
from bathyal.storage.paths import make_absolute
from bathyal.storage.store import Location, open_parent

Layer = dict[str, Any]

_BUDGET_KEYS = ("steps", "episodes", "seconds")
# By section: (trigger keys in a later layer, keys that they remove from previous layers).
_REPLACEMENTS = {
    "stop": (_BUDGET_KEYS, _BUDGET_KEYS),
    "eval": (("every_seconds", "every_episodes"), ("every_steps",)),
}


def merge_overrides(start: str | Path | None, overrides: Mapping[str, Any]) -> Layer:
    """Merge the preset or file with `overrides`, without defaults and without probing the env."""
    preset, user = read_layers(start, overrides)
    return merge_layers(
        apply_preset(preset, user, get_agent_name(merge_layers(preset, user))), user
    )


def split_preset_and_overrides(
    start: str | Path | None, overrides: Mapping[str, Any]
) -> tuple[str | None, dict[str, Any]]:
    """Return the preset's name if `start` is one, and all other settings by dotted key."""
    preset, user = read_layers(start, overrides)
    return str(start) if preset else None, dict(flatten_settings(user))


def read_layers(start: str | Path | None, overrides: Mapping[str, Any]) -> tuple[Layer, Layer]:
    """Return the preset layer and the user layer (the settings file, then `overrides`)."""
    preset, file = _read_preset_or_file(start)
    file, flags = _expand_dotted_keys(file), _expand_dotted_keys(_nest_keys(overrides))
    for layer in (file, flags):
        _validate_section_names(layer)
    user = merge_layers(file, flags)
    validate_named_code(start, flags, user)
    return preset, user


def apply_preset(preset: Layer, user: Layer, agent_name: str) -> Layer:
    preset = apply_agent_tables(preset, agent_name)
    if "env" in preset and user.get("env", {}).get("id") not in (None, preset["env"]["id"]):
        del preset["env"]  # the preset's env.kwargs apply to a different env
    return preset


def get_agent_name(layer: Layer) -> str:
    return str(layer.get("agent", {}).get("name", "bsp"))


def parse_config(settings: Layer) -> Config:
    agent = settings.get("agent", {})
    model = get_agent_class(get_agent_name(settings)).Settings
    return validate_section(Config, settings | {"agent": validate_section(model, agent, "agent")})


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE, where the value is TOML or else a bare string."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not key or not separator:
        raise InputError(f"--set takes KEY=VALUE, got {text!r}")
    return key, parse_value(value)


def parse_value(text: str) -> Any:
    text = text.strip()
    if text.lower() in ("true", "false"):  # Python's "False" would parse as a truthy string
        text = text.lower()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _read_preset_or_file(start: str | Path | None) -> tuple[Layer, Layer]:
    preset_names = presets.list_descriptions()
    if start is None or start in preset_names:
        return ({} if start is None else presets.read_preset(str(start))), {}
    if "://" in str(start):
        return {}, _read_toml(start)
    path = Path(start).expanduser()
    if make_absolute(path).is_dir():
        raise InputError(
            f"{path} is a directory; to resume it, use {path}/config.toml --out {path}"
        )
    if not make_absolute(path).exists():
        if path.suffix:
            raise InputError(f"there is no file {path}")
        hint = suggest_choice(str(start), preset_names)
        raise InputError(f"there is no preset {start} (pass an env id with --env); {hint}")
    return {}, _read_toml(path)


def _read_toml(location: Location) -> Layer:
    try:
        parent_store, name = open_parent(location)
        return tomllib.loads(parent_store.read(name).decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {location} as UTF-8 TOML: {error}") from error


def apply_agent_tables(preset: Layer, agent_name: str) -> Layer:
    """Merge in the preset's `agents.NAME` tables for `agent_name` and its built-in bases."""
    common = {key: value for key, value in preset.items() if key != "agents"}
    return reduce(
        merge_layers,
        (
            preset.get("agents", {}).get(base_name, {})
            for base_name in list_builtin_bases(agent_name)
        ),
        common,
    )


def merge_layers(base: Layer, override: Layer) -> Layer:
    """Merge `override` into `base`, applying `_REPLACEMENTS`.

    A new budget replaces all previous budgets. `eval.every_seconds` and `eval.every_episodes`
    replace a previous `eval.every_steps`.
    """
    for section, (triggers, replaced) in _REPLACEMENTS.items():
        old, new = base.get(section), override.get(section)
        if isinstance(old, dict) and isinstance(new, dict) and new.keys() & triggers:
            base = base | {section: {k: value for k, value in old.items() if k not in replaced}}
    return _merge_recursively(base, override)


def _merge_recursively(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_recursively(base.get(key), value) for key, value in override.items()}


def _nest_keys(dotted: Mapping[str, Any]) -> Layer:
    layers = (
        reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        for key, value in dotted.items()
    )
    return reduce(_merge_recursively, layers, {})


def _expand_dotted_keys(layer: Layer) -> Layer:
    """Nest quoted TOML keys such as "learner.batch_size", which parse as one key with a dot.

    No setting's name contains a dot. Keys inside `env.kwargs` may, and are left unchanged.
    """
    sections = (
        _nest_keys(
            {key: _nest_keys(value) if key in Config.model_fields and _is_table(value) else value}
        )
        for key, value in layer.items()
    )
    return reduce(_merge_recursively, sections, {})


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _validate_section_names(layer: Layer) -> None:
    for key, value in layer.items():
        if key not in Config.model_fields:
            matching_sections = [
                section for section, keys in _get_section_keys().items() if key in keys
            ]
            hint = (
                f"did you mean {matching_sections[0]}.{key}?"
                if matching_sections
                else suggest_choice(key, _get_section_keys())
            )
            raise InputError(f"there is no setting {key}; {hint}")
        if key != "seed" and not isinstance(value, dict):
            raise InputError(f"{key} is a section, not a setting: set {key}.KEY, got {value!r}")


def _get_section_keys() -> dict[str, Iterable[str]]:
    models: Layer = {name: field.annotation for name, field in Config.model_fields.items()}
    models["agent"] = get_agent_class("bsp").Settings
    return {name: getattr(model, "model_fields", ()) for name, model in models.items()}


def validate_section[Model: BaseModel](model: type[Model], settings: Layer, *prefix: str) -> Model:
    try:
        return model.model_validate(settings)
    except ValidationError as errors:
        error = errors.errors()[0]
    *sections, field_name = [*map(str, error["loc"])] or [""]
    key = ".".join([*prefix, *sections, field_name])
    if error["type"] == "value_error":
        raise InputError(error["msg"].removeprefix("Value error, "))
    if error["type"] == "extra_forbidden":
        section_model: Any = model.model_fields[sections[0]].annotation if sections else model
        agent_suffix = (
            f" for the agent {settings.get('name', 'bsp')}" if prefix == ("agent",) else ""
        )
        raise InputError(
            f"there is no setting {key}{agent_suffix}; "
            f"{suggest_choice(field_name, section_model.model_fields)}"
        )
    problem = error["msg"].removeprefix("Input ").replace("a valid tuple", "a list such as [8, 8]")
    if error["type"] == "string_pattern_mismatch":
        problem = "should be auto, cpu, cuda or cuda:N"
    raise InputError(f"{key} {problem}, got {error['input']!r}")
