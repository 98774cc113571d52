"""Keeps the greedy policy from repeating an action that leaves the observation unchanged.

The value of such a self-loop is only one step's discount below the best value, which is within a
network's approximation error. Yet a stateless policy that selects it once repeats it indefinitely.
Whether an action changes the observation is a supervised label, which is far easier to learn than
that action gap.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bathyal.agents.base import Batch
from bathyal.envs.task import Task
from bathyal.networks.ensemble import EnsembleQ
from bathyal.networks.inputs import Input

UNCHANGED_FIELD = "unchanged"

# An action that usually leaves the observation unchanged may be optimal, as in a uniform corridor.
_MIN_PROBABILITY = 0.97
_PENALTY_FRACTION = 0.25  # of the value that is lost by repeating the action indefinitely
_MAX_HORIZON = 1000


def mark_unchanged(observations: np.ndarray) -> np.ndarray:
    """[P]: whether each of a chunk's observations equals the next one."""
    flat = observations.reshape(len(observations), -1)
    return np.append((flat[1:] == flat[:-1]).all(1), False)


class SelfLoopModel(nn.Module):
    """For each action: the logit that it is a self-loop, and its scaled reward if it is."""

    def __init__(self, task: Task, hidden: Sequence[int], discount: float) -> None:
        super().__init__()
        torso = "tiny" if task.has_images else "mlp"
        self.network = EnsembleQ(replace(task, actions=2 * task.actions), 1, torso, hidden, False)
        last_layer = [self.network.first, *self.network.rest][-1]
        for parameter in last_layer.parameters():  # so that a reward of 0 is predicted exactly
            nn.init.zeros_(parameter)
        self._horizon = 1 / max(1 - discount, 1 / _MAX_HORIZON)

    def forward(self, x: Input) -> Tensor:
        """[B, 2, A]"""
        return self.network(x).unflatten(2, (2, -1))[:, 0]

    def compute_loss(self, x_tm1: Input, batch: Batch) -> Tensor:
        """A term with a gradient but a value of 0, so the logged loss remains the TD loss."""
        assert batch.step_count is not None and batch.first_reward is not None
        predictions = self(x_tm1).gather(2, batch.action[:, None, None].expand(-1, 2, 1))[..., 0]
        with torch.no_grad():
            continues = (batch.step_count > 1) | (batch.discount > 0)
            is_self_loop = (batch.fields_tm1[UNCHANGED_FIELD] & continues).float()
            # The gradients of the cross-entropy, and of the squared error on self-loops.
            errors = (
                predictions[:, 0].sigmoid() - is_self_loop,
                (predictions[:, 1] - batch.first_reward) * is_self_loop,
            )
            gradient = torch.stack(errors, 1) * batch.weight[:, None]
        return (gradient * (predictions - predictions.detach())).mean()

    def penalise_self_loops(self, x: Input, values: Tensor) -> Tensor:
        """[B, A]. An optimal self-loop has the value of repeating it, so its penalty is 0."""
        logits, rewards = self(x).unbind(1)
        is_self_loop = logits > math.log(_MIN_PROBABILITY / (1 - _MIN_PROBABILITY))
        regret = (values - rewards * self._horizon).relu()
        return torch.where(is_self_loop, values - _PENALTY_FRACTION * regret, values)
