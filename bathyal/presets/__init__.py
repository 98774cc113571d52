"""Named presets. Files that start with an underscore contain the defaults for a kind of task.

A table `agents.NAME` is an additional layer of settings for that agent and its subclasses.
"""

import tomllib
from importlib.resources import files
from typing import Any


def read_preset(name: str) -> dict[str, Any]:
    return tomllib.loads(_read_text(name))


def list_descriptions() -> dict[str, str]:
    """Map each preset's name to the comment on its first line."""
    names = [file.name for file in files(__name__).iterdir() if not file.name.startswith("_")]
    presets = sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))
    return {name: _read_text(name).splitlines()[0].removeprefix("# ") for name in presets}


def _read_text(name: str) -> str:
    return (files(__name__) / f"{name}.toml").read_text("utf-8")
