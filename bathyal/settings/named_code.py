"""Decides whether the code that a layer of settings names was named by the user."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bathyal.runs.checkpoints import MANIFEST, ROOT, list_committed_checkpoints
from bathyal.runs.names import CONFIG
from bathyal.storage.store import open_parent
from bathyal.utils.trust import NamedCode, record_trust, require_trust
from bathyal.utils.user_code import list_agent_imports, list_env_imports


def validate_named_code(
    start: str | Path | None, flags: Mapping[str, Any], merged: Mapping[str, Any]
) -> None:
    """Trust the code named in flags and settings files, but not in a stored run's config.toml."""
    record_trust(list_imports(flags))
    if _is_run_config(str(start)):
        require_trust(list_imports(merged, skip_imported=True), start)
    else:
        record_trust(list_imports(merged))


def list_imports(settings: Mapping[str, Any], skip_imported: bool = False) -> list[NamedCode]:
    env_code = list_env_imports(settings.get("env", {}), skip_imported)
    return env_code + list_agent_imports(settings.get("agent", {}))


def _is_run_config(location: str) -> bool:
    if not location.endswith(CONFIG):
        return False
    store, _ = open_parent(location)
    return store.has_file(MANIFEST) or bool(list_committed_checkpoints(store.list_files(ROOT)))
