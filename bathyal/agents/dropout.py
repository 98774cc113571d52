"""DQN with a dropout posterior (Gal and Ghahramani, 2016). The index is a dropout mask."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bathyal.agents.q_ensemble import PerturbedQ
from bathyal.agents.value_agent import ValueSettings
from bathyal.config import Period
from bathyal.envs.task import Task
from bathyal.networks.inputs import Input
from bathyal.networks.trunk import Dense, Trunk


class DropoutSettings(ValueSettings):
    keep_prob: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Probability that dropout keeps a hidden unit."""
    redraw_steps: Period = 0


class _DropoutNetwork(Trunk):
    def __init__(self, settings: DropoutSettings, task: Task) -> None:
        super().__init__(task, settings.torso, settings.hidden)
        self.require_hidden_layer("units to drop")
        self.last = Dense(self.width, task.actions)
        self.noise_sizes = self.widths[1:] or self.widths
        self._keep_prob = settings.keep_prob

    def forward(self, x: Input, uniforms: Tensor | None = None) -> Tensor:
        """In training mode, every forward pass samples an independent mask for each row."""
        y = self.compute_stem(x)
        if uniforms is None and self.training:
            uniforms = torch.rand(
                len(y), sum(self.noise_sizes), dtype=torch.float32, device=y.device
            )
        masks = (
            uniforms if uniforms is None else (uniforms < self._keep_prob).float() / self._keep_prob
        )
        for i in range(len(self.noise_sizes)):
            y = self.layers[i](y).relu() if self.layers else y
            y = y if masks is None else y * masks.split(self.noise_sizes, 1)[i]
        return self.last(y)[:, None]


class Dropout(PerturbedQ):
    Settings = DropoutSettings
    network: _DropoutNetwork

    def __init__(self, settings: DropoutSettings, task: Task) -> None:
        super().__init__(settings, task, _DropoutNetwork(settings, task))
        self.redraw_period = settings.redraw_steps

    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((count, sum(self.network.noise_sizes)), np.float32)
