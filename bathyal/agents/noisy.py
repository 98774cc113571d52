"""NoisyNet DQN (Fortunato et al., 2018), with factorised noise on every dense layer."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from bathyal.agents.q_ensemble import PerturbedQ
from bathyal.agents.value_agent import ValueSettings
from bathyal.config import NonNegative, Period
from bathyal.envs.task import Task
from bathyal.networks.inputs import Input
from bathyal.networks.trunk import Dense, Stem, multiply_inputs, validate_weight_count


class NoisySettings(ValueSettings):
    noise_scale: NonNegative = 0.5
    """Initial standard deviation of the weight noise, multiplied by the square root of the layer's
    input count."""
    redraw_steps: Period = 1


class _NoisyDense(Dense):
    def __init__(self, fan_in: int, fan_out: int, scale: float) -> None:
        super().__init__(fan_in, fan_out)
        bound = fan_in**-0.5
        for mean in (self.weight, self.bias):
            nn.init.uniform_(mean, -bound, bound)
        self.weight_spread = nn.Parameter(torch.full_like(self.weight, scale * bound))
        self.bias_spread = nn.Parameter(torch.full_like(self.bias, scale * bound))

    def compute_noise(self, x: Tensor, input_noise: Tensor, output_noise: Tensor) -> Tensor:
        """The output of weights `weight_spread` * outer(input_noise, output_noise), and bias noise.

        The weight matrix is never materialised.
        """
        if x.ndim == 1:
            active_noise = input_noise.expand(len(x), -1).gather(1, x[:, None])
            y = active_noise * multiply_inputs(x, self.weight_spread)
        else:
            y = multiply_inputs(x * input_noise, self.weight_spread)
        return (y + self.bias_spread) * output_noise


class _NoisyNetwork(Stem):
    def __init__(self, settings: NoisySettings, task: Task) -> None:
        super().__init__(task, settings.torso, settings.hidden)
        widths = [*self.widths, task.actions]
        validate_weight_count(widths, 2, "agent.hidden")
        shapes = list(pairwise(widths))
        self.layers = nn.ModuleList(_NoisyDense(*shape, settings.noise_scale) for shape in shapes)
        self.noise_sizes = [size for shape in shapes for size in shape]

    def forward(self, x: Input, normals: Tensor | None = None) -> Tensor:
        """In training mode, every forward pass samples one set of weights for the whole batch."""
        y = self.compute_stem(x)
        if normals is None and self.training:
            normals = torch.randn(1, sum(self.noise_sizes), dtype=torch.float32, device=y.device)
        noise = normals if normals is None else normals.sign() * normals.abs().sqrt()
        factors = () if noise is None else noise.split(self.noise_sizes, 1)
        for i, layer in enumerate(self.layers):
            assert isinstance(layer, _NoisyDense)
            y = y.relu() if i else y
            y = (
                layer(y) + layer.compute_noise(y, *factors[2 * i : 2 * i + 2])
                if factors
                else layer(y)
            )
        return y[:, None]


class Noisy(PerturbedQ):
    Settings = NoisySettings
    network: _NoisyNetwork

    def __init__(self, settings: NoisySettings, task: Task) -> None:
        super().__init__(settings, task, _NoisyNetwork(settings, task))
        self.redraw_period = settings.redraw_steps

    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, sum(self.network.noise_sizes)), np.float32)
