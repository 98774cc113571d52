"""D4PG (Barth-Maron et al., 2018): deterministic policy gradients with a categorical critic."""

from itertools import pairwise
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bathyal.agents.base import ActionContext, Agent, Arrays, Batch, NewTransitions
from bathyal.agents.value_agent import InputSettings, Widths
from bathyal.config import NonNegative, Positive
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.inputs import get_input_shape
from bathyal.networks.trunk import Dense, validate_weight_count


class D4pgSettings(InputSettings):
    hidden: Widths = (64, 64)
    action_noise: NonNegative = 0.3
    """Standard deviation of the Gaussian exploration noise, with actions normalised to [-1, 1]."""
    atoms: Annotated[int, Field(ge=2, le=1024)] = 51
    """Number of atoms in the critic's categorical distribution."""
    value_limit: Positive = 100.0
    """The atoms span [-`value_limit`, `value_limit`], in scaled reward."""


def project_distribution(values: Tensor, mass: Tensor, limit: float) -> Tensor:
    """Project `mass` at `values`, both [B, N], onto N evenly spaced atoms in [-limit, limit]."""
    last_index = mass.shape[1] - 1
    position = (values.clamp(-limit, limit) + limit) * (last_index / (2 * limit))
    floor = position.floor().clamp(max=last_index - 1)
    upper_mass, lower_index = mass * (position - floor), floor.long()
    return (
        torch.zeros_like(mass)
        .scatter_add(1, lower_index, mass - upper_mass)
        .scatter_add(1, lower_index + 1, upper_mass)
    )


def _make_mlp(*widths: int) -> nn.Sequential:
    validate_weight_count(widths, 1, "agent.hidden")
    *hidden_layers, last_layer = (Dense(*pair) for pair in pairwise(widths))
    return nn.Sequential(
        *(module for layer in hidden_layers for module in (layer, nn.ReLU())),
        last_layer.zero_weights(),
    )


class D4pg(Agent):
    Settings = D4pgSettings
    continuous = True
    support: Tensor  # [atoms]

    def __init__(self, settings: D4pgSettings, task: Task) -> None:
        super().__init__(settings, task)
        if task.kind != "vector":
            actual = "images" if task.kind == "pixels" else "Discrete observations"
            raise InputError(f"the agent {settings.name} takes Box observations, but not {actual}")
        (input_size,), limit = get_input_shape(task), settings.value_limit
        self.settings = settings
        self.inputs = settings.make_inputs(task)
        self.policy = _make_mlp(input_size, *settings.hidden, task.actions).append(nn.Tanh())
        self.critic = _make_mlp(input_size + task.actions, *settings.hidden, settings.atoms)
        self.register_buffer("support", torch.linspace(-limit, limit, settings.atoms))

    def calibrate(self, observations: Tensor) -> None:
        self.inputs.calibrate(observations)

    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(count, np.float32)  # unused: `choose` samples noise at each step

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        return {"best": self.policy(self.inputs(observation))}

    def choose(
        self, notes: Arrays, index: np.ndarray, situation: ActionContext, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.normal(notes["best"], self.settings.action_noise).clip(-1, 1)

    def first_priorities(self, rows: NewTransitions) -> np.ndarray:
        """The cross-entropy of a uniform critic."""
        return np.full(len(rows.action), np.log(self.settings.atoms), np.float32)

    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        x_tm1, x_t = self.inputs(batch.obs_tm1), self.inputs(batch.obs_t)
        with torch.no_grad():
            mass_t = target._compute_logits(x_t, target.policy(x_t)).softmax(1)
            values = torch.addcmul(batch.returns[:, None], batch.discount[:, None], self.support)
            target_mass = project_distribution(values, mass_t, self.settings.value_limit)
        logits = self._compute_logits(x_tm1, batch.fields_tm1["action"])
        cross_entropy = -(target_mass * logits.log_softmax(1)).sum(1)
        # The policy loss uses dQ/da as a constant, so it sends no gradient into the critic.
        action = self.policy(x_tm1)
        detached_action = action.detach().requires_grad_()
        (action_gradient,) = torch.autograd.grad(
            self._compute_value(x_tm1, detached_action).sum(), detached_action
        )
        return (
            batch.weight * cross_entropy - (action_gradient * action).sum(1)
        ).mean(), cross_entropy.detach()

    def q_values(self, observation: Tensor) -> Tensor:
        """[B, 1, 1]: the value of the policy's action."""
        x = self.inputs(observation)
        return self._compute_value(x, self.policy(x))[:, None, None]

    def preferences(self, observation: Tensor) -> Tensor:
        return self.policy(self.inputs(observation))

    def _compute_logits(self, x: Tensor, action: Tensor) -> Tensor:
        return self.critic(torch.cat([x, action], 1))

    def _compute_value(self, x: Tensor, action: Tensor) -> Tensor:
        return (self._compute_logits(x, action).softmax(1) * self.support).sum(1)
