"""Bootstrapped DQN, regularised towards its initial weights (Osband et al., 2018)."""

from typing import Self

import torch
from torch import Tensor

from bathyal.agents.base import Batch
from bathyal.agents.bs import Bootstrap, BootstrapSettings
from bathyal.config import NonNegative
from bathyal.envs.task import Task
from bathyal.errors import InputError


class RegularizedSettings(BootstrapSettings):
    regularization: NonNegative = 1e-4
    """Coefficient of the squared L2 distance between each head's weights and their initial
    values."""


class RegularizedBootstrap(Bootstrap):
    Settings = RegularizedSettings
    anchor: Tensor

    def __init__(self, settings: RegularizedSettings, task: Task) -> None:
        if settings.torso == "table":
            raise InputError(
                f"the agent {settings.name} regularises network weights, and agent.torso=table "
                "has none; set agent.torso=mlp"
            )
        super().__init__(settings, task)
        self.register_buffer("anchor", self._flatten_weights().detach())
        # The TD loss is a mean over heads, so each head's penalty is too.
        self._penalty_coefficient = settings.regularization / settings.heads

    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        loss, priorities = super().loss(batch, target)
        squared_distance = (self._flatten_weights() - self.anchor).square().sum()
        return loss + self._penalty_coefficient * squared_distance, priorities

    def _flatten_weights(self) -> Tensor:
        return torch.cat([weight.reshape(-1) for weight in self.network.parameters()])
