"""Features and successor features of every action."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.networks.inputs import Input
from bathyal.networks.trunk import Dense, Trunk, multiply_inputs, validate_weight_count


class SuccessorOutput(NamedTuple):
    hidden: Tensor  # [B, width] or indices [B]: the input of the two heads
    features: Tensor  # [B, A, d], before `normalize_features`
    successors: Tensor  # [B, A, d]


def normalize_features(features: Tensor) -> Tensor:
    """Make `features` non-negative with unit norm. Uses abs, since a ReLU could give all zeros."""
    return features.abs() / (features * features).sum(-1, keepdim=True).clamp(min=1e-12).sqrt()


class SuccessorTables(nn.Module):
    """For Discrete observations. An untried state-action pair keeps its initial entries.

    Features stay in the first half of the coordinates, since `normalize_features` has zero gradient
    at zero. The data thus never narrows the posterior in the second half, where a successor feature
    starts large and converges to the discounted probability of reaching an untried pair.
    """

    def __init__(self, task: Task, feature_count: int, initial_successor: float) -> None:
        super().__init__()
        self.width, self._shape = task.states, (-1, task.actions, feature_count)
        advice = "agent.features, or split the Discrete observation into a MultiDiscrete"
        validate_weight_count([task.states, task.actions * feature_count], 2, advice)
        features = normalize_features(
            torch.randn(task.actions, feature_count)
            * (torch.arange(feature_count) < feature_count / 2)
        )
        self.features = nn.Parameter(features.flatten().repeat(task.states, 1))
        self.successors = nn.Parameter(torch.full_like(self.features, initial_successor))

    def forward(self, x: Tensor) -> SuccessorOutput:
        tables = self.features, self.successors
        return SuccessorOutput(
            x, *(multiply_inputs(x, table).view(self._shape) for table in tables)
        )


class SuccessorNetwork(nn.Module):
    """Linear heads on one trunk. All actions' successors share a term, as in a dueling network."""

    def __init__(self, task: Task, torso: str, hidden: Sequence[int], feature_count: int) -> None:
        super().__init__()
        self.trunk = Trunk(task, torso, hidden)
        self.width, self._shape = self.trunk.width, (-1, task.actions, feature_count)
        validate_weight_count([self.width, task.actions * feature_count], 2, "agent.features")
        self.features = Dense(self.width, task.actions * feature_count)
        self.shared = Dense(self.width, feature_count)
        self.successors = Dense(self.width, task.actions * feature_count)

    def forward(self, x: Input) -> SuccessorOutput:
        y = self.trunk(x)
        successors = self.successors(y).view(self._shape) + self.shared(y)[:, None]
        return SuccessorOutput(y, self.features(y).view(self._shape), successors)
