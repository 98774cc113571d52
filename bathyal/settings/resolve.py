"""Resolves a preset, a file and overrides to one validated configuration.

In increasing precedence: defaults for the task and machine, the preset, the file, the overrides.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from bathyal.agents import make_agent
from bathyal.agents.rules import validate_rule
from bathyal.config import (
    AgentConfig,
    ClusterConfig,
    Config,
    EnvConfig,
    flatten_settings,
)
from bathyal.envs.probe import MAX_PROBE_STEPS
from bathyal.envs.source import FACTORY_ID, EnvSource, Factory, find_env
from bathyal.envs.task import Task
from bathyal.envs.watchdog import enforce_env_timeouts
from bathyal.errors import InputError, log_notice
from bathyal.runs.checkpoints import Checkpoint
from bathyal.settings.capacity import fit_replay_capacity
from bathyal.settings.defaults import (
    adapt_defaults,
    get_general_defaults,
    get_table_defaults,
    get_untuned_defaults,
)
from bathyal.settings.layers import (
    Layer,
    apply_preset,
    get_agent_name,
    merge_layers,
    parse_config,
    read_layers,
    validate_section,
)
from bathyal.settings.named_code import list_imports
from bathyal.settings.resources import find_joined_address, validate_resources
from bathyal.settings.warm_start import read_warm_start, validate_warm_start
from bathyal.utils.pickling import prepare_for_pickling
from bathyal.utils.trust import record_trust
from bathyal.utils.user_code import (
    CODE_ARGUMENTS,
    bind_user_code,
    register_user_code,
    replace_stored_code,
)

_SINGLE_INSTANCE = {"actors": {"count": 0, "envs": 1}, "eval": {"background": False}}


class Setup(NamedTuple):
    config: Config
    source: EnvSource
    task: Task
    address: str | None = None


def resolve_settings(
    start: str | Path | None,
    overrides: Mapping[str, Any],
    factory: Factory | None = None,
    address: str | None = None,
    find_checkpoint: Callable[[], Checkpoint | None] | None = None,
) -> Setup:
    """`start` names a preset or a TOML file, and `overrides` has dotted keys."""
    preset, user = read_layers(start, {**overrides, "env.id": FACTORY_ID} if factory else overrides)
    if callable(agent := user.get("agent", {}).get("name")):  # needed to read a stored run
        user["agent"]["name"] = register_user_code("name", agent)
    with replace_stored_code(k for k in CODE_ARGUMENTS if callable(user.get("agent", {}).get(k))):
        checkpoint = find_checkpoint() if find_checkpoint else None
        previous_config = checkpoint.read_config() if checkpoint else None
        resumed_task = checkpoint.read_policy("last").task if checkpoint else None
        inherited, warm_start = read_warm_start(merge_layers(preset, user), previous_config)
    agent_name = get_agent_name(reduce(merge_layers, (inherited, preset, user)))
    _register_code_objects(
        user, previous_config.agent if previous_config else warm_start and warm_start.settings
    )
    preset = apply_preset(preset, user, agent_name)
    user = _apply_single_instance(merge_layers(preset, user), user, address)
    warm_start_task = warm_start.task if warm_start else None
    source = _probe_env(merge_layers(preset, user), factory, resumed_task, warm_start_task)
    assert source.task
    env, task = source.settings.model_dump(), source.task
    address = address or find_joined_address(source, task, preset, user)
    if not address:  # a preset's actors.count applies only to a cluster
        preset.get("actors", {}).pop("count", None)
    requested = merge_layers(preset, user)

    general = get_general_defaults(source, task, requested, address, agent_name)
    untuned = (
        {}
        if preset or source.atari_game
        else get_untuned_defaults(source.make_batch(1), agent_name)
    )
    # A resumed run keeps its agent settings, even on another machine or Bathyal version.
    resumed = (
        {"agent": previous_config.agent.model_dump()}
        if previous_config and previous_config.agent.name == agent_name
        else {}
    )
    table = get_table_defaults(
        reduce(merge_layers, (untuned, resumed, preset, inherited, user)), user, untuned, task
    )
    defaults = reduce(
        merge_layers, (general, untuned, preset, table, _remove_keys(resumed, preset), inherited)
    )

    def build_config(defaults: Layer) -> Config:
        return parse_config(merge_layers(adapt_defaults(defaults, user, task), user) | {"env": env})

    config = build_config(defaults)
    setup = Setup(config, replace(source, counts_rooms=config.actors.count_rooms), task, address)
    validate_rule(make_agent(config.agent, task), config.eval.policy)  # also validates the torso
    if warm_start:
        validate_warm_start(warm_start, config, task)
    validate_resources(config, address)
    if factory and config.actors.envs > 1:
        with enforce_env_timeouts(config.cluster):
            source.validate_copies()
    _validate_pickling(setup)
    record_trust(list_imports(config.to_dict()))
    if address:
        return setup
    capacity = _fit_local_capacity(setup, requested.get("replay", {}), previous_config)
    return setup._replace(
        config=build_config(merge_layers(defaults, {"replay": {"capacity": capacity}}))
    )


def _apply_single_instance(requested: Layer, user: Layer, address: str | None) -> Layer:
    """Return `user` merged with the settings that `env.single_instance` implies."""
    if not validate_section(
        EnvConfig, {"id": ""} | requested.get("env", {}), "env"
    ).single_instance:
        return user
    user_settings = dict(flatten_settings(user))
    for key, value in flatten_settings(_SINGLE_INSTANCE):
        if address or user_settings.get(key, value) != value:
            conflict = "--address" if address else f"{key}={user_settings[key]}"
            raise InputError(
                f"env.single_instance allows one env in one process; remove {conflict}"
            )
    return merge_layers(user, _SINGLE_INSTANCE)


def _validate_pickling(setup: Setup) -> None:
    """Only Ray actors require pickling: an unpicklable evaluation runs in this process instead."""
    config = setup.config
    if not (config.actors.count or config.eval.is_enabled):
        return
    code = {
        "the env": setup.source,
        "your agent, torso or prior": bind_user_code(bool, config.agent),
    }
    for name, value in code.items():
        if (error := prepare_for_pickling(value)) and config.actors.count:
            raise InputError(
                f"{name} cannot be pickled for Ray's processes ({error}); use --actors 0, or "
                "create its unpicklable attributes inside its constructor"
            )


def _register_code_objects(user: Layer, stored: AgentConfig | None) -> None:
    for key in CODE_ARGUMENTS:
        if callable(code := user.get("agent", {}).get(key)):
            user["agent"][key] = register_user_code(key, code, getattr(stored, key, None))


def _probe_env(
    requested: Layer,
    factory: Factory | None,
    resumed_task: Task | None,
    warm_start_task: Task | None,
) -> EnvSource:
    if "id" not in requested.get("env", {}):
        raise InputError(
            "no environment: specify a preset, a settings file or --env. To resume a run, repeat "
            "its command or specify its config.toml"
        )
    source = find_env(validate_section(EnvConfig, requested["env"], "env"), factory)
    is_calibrated = requested.get("agent", {}).get("calibration_steps") != 0
    with enforce_env_timeouts(
        validate_section(ClusterConfig, requested.get("cluster", {}), "cluster")
    ):
        source = source.probe_task(
            MAX_PROBE_STEPS * (is_calibrated and not resumed_task),
            resumed_task or warm_start_task,
            is_warm_start=bool(warm_start_task),
        )
    if source.traits and (text_parts := source.traits.text):
        log_notice(f"Leaving out {', '.join(text_parts)}: text observations are not supported")
    return source.adopt_task(resumed_task) if resumed_task else source


def _fit_local_capacity(
    setup: Setup, replay_overrides: Layer, previous_config: Config | None
) -> int:
    config, source, task, _ = setup
    previous_capacity = previous_config.replay.capacity if previous_config else 0
    with enforce_env_timeouts(config.cluster):
        capacity = fit_replay_capacity(
            config, source, task, "capacity" in replay_overrides, previous_capacity
        )
    if "warmup" in replay_overrides and config.replay.warmup > capacity:
        raise InputError(f"replay.warmup is above the {capacity:,} rows that fit in memory")
    return capacity


def _remove_keys(layer: Layer, excluded: Layer) -> Layer:
    return {
        section: {key: value for key, value in keys.items() if key not in excluded.get(section, {})}
        for section, keys in layer.items()
    }
