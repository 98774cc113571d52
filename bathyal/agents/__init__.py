"""The agent registry. To add an agent, write its module and add an entry to `AGENTS`."""

import pkgutil
from typing import Any

from bathyal.agents.base import Agent
from bathyal.config import AgentConfig
from bathyal.envs.task import Task
from bathyal.errors import InputError, suggest_choice
from bathyal.networks.trunk import use_float32_default, validate_space_sizes
from bathyal.utils.seeding import Stream, seed_torch
from bathyal.utils.user_code import is_import_path, resolve_user_code

AGENTS = {
    "bsp": "bathyal.agents.bsp:BootstrapWithPriors",
    "bs": "bathyal.agents.bs:Bootstrap",
    "bsr": "bathyal.agents.bsr:RegularizedBootstrap",
    "dqn": "bathyal.agents.dqn:Dqn",
    "su": "bathyal.agents.su:SuccessorUncertainties",
    "su-ig1": "bathyal.agents.su_ig:SuWeightGain",
    "su-ig2": "bathyal.agents.su_ig:SuActionGain",
    "noisy": "bathyal.agents.noisy:Noisy",
    "dropout": "bathyal.agents.dropout:Dropout",
    "ucb": "bathyal.agents.ucb:Ucb",
    "bdqn": "bathyal.agents.bdqn:Bdqn",
    "ube": "bathyal.agents.ube:Ube",
    "d4pg": "bathyal.agents.d4pg:D4pg",
}


def get_agent_class(name: str) -> type[Agent]:
    if name in AGENTS:
        return pkgutil.resolve_name(AGENTS[name])
    if not is_import_path(name):
        raise InputError(f"there is no agent {name}; {suggest_choice(name, AGENTS)}")
    agent_class = resolve_user_code("name", name)
    if not (
        isinstance(agent_class, type)
        and issubclass(agent_class, Agent)
        and hasattr(agent_class, "Settings")
    ):
        raise InputError(f"the agent {name} must be a subclass of Agent, with a Settings class")
    if missing_methods := sorted(agent_class.__abstractmethods__):
        raise InputError(
            f"the agent {name} lacks the abstract methods {', '.join(missing_methods)}"
        )
    return agent_class


def parse_stored_settings(fields: dict[str, Any]) -> AgentConfig:
    """Settings that were added after `fields` was stored take their defaults."""
    return get_agent_class(fields["name"]).Settings.model_validate(fields)


def list_builtin_bases(name: str) -> list[str]:
    """Names of the built-in agents in the MRO of agent `name`, base classes first."""
    names_by_path = {path: builtin_name for builtin_name, path in AGENTS.items()}
    paths = (
        f"{base.__module__}:{base.__name__}" for base in reversed(get_agent_class(name).__mro__)
    )
    return [names_by_path[path] for path in paths if path in names_by_path]


def make_agent(settings: AgentConfig, task: Task, seed: int = 0, fast_paths: bool = True) -> Agent:
    agent_class = get_agent_class(settings.name)
    if agent_class.continuous != task.continuous:
        expected, actual = (
            ("a Box", "Discrete") if agent_class.continuous else ("Discrete", "a Box")
        )
        compatible = (
            name for name in AGENTS if get_agent_class(name).continuous == task.continuous
        )
        raise InputError(
            f"the action space must be {expected} for the agent {settings.name}, but it is "
            f"{actual}, which suits --agent {', '.join(compatible)}"
        )
    validate_space_sizes(task)
    with seed_torch(seed, Stream.NETWORKS), use_float32_default():
        agent = agent_class(settings, task).eval()
    agent.set_fast_paths(fast_paths)
    return agent
