"""The settings that a warm start inherits from its source run, and those that it may change."""

from typing import Any

import numpy as np

from bathyal.agents import make_agent
from bathyal.config import AgentConfig, CheckpointConfig, Config
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.runs.checkpoints import read_saved_policy
from bathyal.runs.formats import SavedPolicy
from bathyal.settings.layers import Layer, validate_section


def read_warm_start(
    requested: Layer, previous_config: Config | None
) -> tuple[Layer, SavedPolicy | None]:
    """Return the settings inherited by a warm start and, for a new run, the source policy."""
    settings = validate_section(CheckpointConfig, requested.get("checkpoint", {}), "checkpoint")
    if previous_config and previous_config.checkpoint.start_from:
        start_settings = previous_config.checkpoint.model_dump(
            include={"start_from", "start_weights"}
        )
        return {"agent": previous_config.agent.model_dump(), "checkpoint": start_settings}, None
    if settings.start_weights and not settings.start_from:
        raise InputError("--weights requires --from: it selects that run's best or last weights")
    if previous_config or not settings.start_from:
        return {}, None
    policy = read_saved_policy(settings.start_from, settings.start_weights)
    choice = {"start_weights": policy.choice}
    return {"agent": inherit_settings(policy), "checkpoint": choice}, policy


def inherit_settings(policy: SavedPolicy) -> dict[str, Any]:
    """The default `agent.*` settings of a warm start. Trained weights need no epsilon decay."""
    settings = policy.settings.model_dump()
    return settings | {"epsilon_steps": 0} if "epsilon_steps" in settings else settings


def validate_warm_start(policy: SavedPolicy, config: Config, task: Task) -> None:
    """An `agent.*` setting may differ from the source run's unless the weights depend on it."""
    start_from, stored_settings, requested_settings = (
        config.checkpoint.start_from,
        policy.settings,
        config.agent,
    )
    if _describe_spaces(policy.task) != _describe_spaces(task):
        raise InputError(
            f"cannot start from {start_from}: it has {_describe_spaces(policy.task)}, "
            f"not {_describe_spaces(task)}"
        )
    for key, value in requested_settings.model_dump().items():
        if value != getattr(stored_settings, key) and (
            key == "name" or _affects_weights(policy, key, requested_settings)
        ):
            raise InputError(
                f"cannot start from {start_from}: its weights have agent.{key}="
                f"{getattr(stored_settings, key)}, which cannot change to {value}"
            )


def _affects_weights(policy: SavedPolicy, key: str, requested_settings: AgentConfig) -> bool:
    if key == "prior_function":
        return True
    changed_settings = policy.settings.model_copy(update={key: getattr(requested_settings, key)})
    old, new = (
        make_agent(settings, policy.task).copy_weights()
        for settings in (policy.settings, changed_settings)
    )
    return old.keys() != new.keys() or not all(np.array_equal(old[k], new[k]) for k in old)


def _describe_spaces(task: Task) -> str:
    observations = (
        f"{task.states} states" if task.states else f"{task.dtype} arrays of shape {task.shape}"
    )
    observations += f" (env.frame_stack={task.frame_stack})" * (task.frame_stack > 1)
    box = task.action_box
    return f"{observations} and {task.actions} actions" + (
        f" from {box.low} to {box.high}" if box else ""
    )
