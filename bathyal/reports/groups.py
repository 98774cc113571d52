"""Partition runs by task, and each task's runs into groups that differ only in their seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bathyal.reports.history import History

Settings = Mapping[str, Any]

# These settings affect a run's duration or storage, not what the agent learns.
_IGNORED_PREFIXES = ("stop.", "cluster.", "checkpoint.every", "checkpoint.keep", "eval.every")
_LABEL_PREFIX_ORDER = ("agent.name", "agent.", "env.", "")


class Group(NamedTuple):
    label: str
    runs: list[History]


class Section(NamedTuple):
    title: str
    groups: list[Group]

    @property
    def runs(self) -> list[History]:
        return [run for group in self.groups for run in group.runs]


def group_runs(runs: Sequence[History]) -> list[Section]:
    sections = []
    for env, env_runs in sorted(_split_runs(runs, lambda run: run.settings["env.id"]).items()):
        tasks = _build_labelled_groups(
            env_runs, lambda key: key.startswith("env."), required_keys=()
        )
        for label, task_runs in tasks:
            groups = _build_labelled_groups(
                task_runs, lambda key: True, required_keys=("agent.name",)
            )
            sections.append(Section(f"{env}, {label}" if label else env, groups))
    return sections


def _build_labelled_groups(
    runs: Sequence[History], is_relevant: Callable[[str], bool], required_keys: Sequence[str]
) -> list[Group]:
    """Group `runs`, and label each group with only the settings that distinguish it."""
    all_keys = {key for run in runs for key in run.settings if is_relevant(key)}
    keys = {key for key in all_keys if not (_is_seed(key) or key.startswith(_IGNORED_PREFIXES))}
    # Runs with the same seed and different budgets are not independent samples.
    if len(_split_by_settings(runs, [*keys, *filter(_is_seed, all_keys)])) < len(runs):
        keys |= {key for key in all_keys if key.startswith("stop.")}
    label_keys = list(required_keys)
    for key in sorted(keys, key=lambda key: (_get_precedence(key), key)):
        if len(_split_by_settings(runs, [*label_keys, key])) > len(
            _split_by_settings(runs, label_keys)
        ):
            label_keys.append(key)
    partitions = sorted(
        _split_by_settings(runs, label_keys).values(),
        key=lambda partition: _make_sort_key(partition[0], label_keys),
    )
    return [
        Group(
            _format_label(partition[0].settings, label_keys),
            sorted(partition, key=lambda run: _make_sort_key(run, ["seed"])),
        )
        for partition in partitions
    ]


def _is_seed(key: str) -> bool:
    return key.endswith(("_seed", ".seed")) or key == "seed"


def _get_precedence(key: str) -> int:
    return next(i for i, prefix in enumerate(_LABEL_PREFIX_ORDER) if key.startswith(prefix))


def _make_sort_key(run: History, keys: Iterable[str]) -> list[tuple[float, str]]:
    values = map(run.settings.get, keys)
    return [(value, "") if isinstance(value, int | float) else (0, str(value)) for value in values]


def _format_label(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(
        str(settings[key])
        if key == "agent.name"
        else f"{_shorten_key(key)}={format_value(settings[key])}"
        for key in keys
        if key in settings
    )


def _shorten_key(key: str) -> str:
    return key.removeprefix("agent.").removeprefix("env.kwargs.")


def format_value(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _split_by_settings(runs: Sequence[History], keys: Sequence[str]) -> dict[Any, list[History]]:
    return _split_runs(runs, lambda run: repr([run.settings.get(key) for key in keys]))


def _split_runs(
    runs: Iterable[History], get_key: Callable[[History], Any]
) -> dict[Any, list[History]]:
    partitions = defaultdict(list)
    for run in runs:
        partitions[get_key(run)].append(run)
    return partitions
