"""Distributed deep exploration for reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from bathyal.errors import InputError, TrainingError

if TYPE_CHECKING:
    from bathyal.api import Run, train
    from bathyal.policies.evaluation import evaluate
    from bathyal.policies.policy import Policy, load
    from bathyal.prior_ensemble import PriorEnsemble
    from bathyal.reports.page import report
    from bathyal.sweeps.grid import sweep
    from bathyal.video.recording import watch

__all__ = [
    "InputError",
    "Policy",
    "PriorEnsemble",
    "Run",
    "TrainingError",
    "evaluate",
    "load",
    "report",
    "sweep",
    "train",
    "watch",
]

gymnasium.register("bathyal/DeepSea-v0", "bathyal.envs.deep_sea:DeepSea")
gymnasium.register("bathyal/BinaryTree-v0", "bathyal.envs.binary_tree:BinaryTree")
gymnasium.register(
    "bathyal/CartpoleSwingup-v0",
    "bathyal.envs.cartpole_swingup:CartpoleSwingup",
    max_episode_steps=1000,
)

# Imported lazily: they import torch, which `bathyal --help` and replay shards do not need.
_LAZY_MODULES = {
    "Policy": "policies.policy",
    "PriorEnsemble": "prior_ensemble",
    "Run": "api",
    "evaluate": "policies.evaluation",
    "load": "policies.policy",
    "report": "reports.page",
    "sweep": "sweeps.grid",
    "train": "api",
    "watch": "video.recording",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'bathyal' has no attribute {name!r}")
    return getattr(import_module(f"bathyal.{_LAZY_MODULES[name]}"), name)
