"""Randomized prior functions (Osband et al., 2018)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.networks.ensemble import EnsembleQ
from bathyal.networks.inputs import Input, split_rows


class Prior(nn.Module):
    """K fixed random functions. They share nothing with a trained network, torso included."""

    gain: Tensor

    def __init__(self, task: Task, heads: int, hidden: Sequence[int], scale: float) -> None:
        super().__init__()
        torso = "tiny" if task.has_images else "mlp"
        self.network = EnsembleQ(task, heads, torso, hidden, dueling=False).requires_grad_(False)
        self.register_buffer("gain", torch.tensor(scale))
        self._scale = scale
        self._is_joined = bool(task.image_spans)

    def forward(self, x: Input) -> Tensor:
        return self.network(x) * self.gain

    def calibrate(self, rows: Tensor, encode: Callable[[Tensor], Tensor] = Tensor.float) -> None:
        """Rescale the outputs on `encode(rows)` to a root mean square of `scale`."""

        def measure_rms(module: nn.Module) -> float:
            squares = (module(encode(x)).square().mean().item() * len(x) for x in split_rows(rows))
            return math.sqrt(sum(squares) / len(rows))

        # Without a bias a ReLU network is zero at the centre, where inputs are densest.
        if encode(rows[:1]).ndim > 1 and not self._is_joined:  # a joined torso has later biases
            layer = next(module for module in self.network.modules() if hasattr(module, "bias"))
            assert isinstance(layer.bias, Tensor)
            layer.bias.normal_(std=measure_rms(layer) / 2 or 1.0)
        self.gain.fill_(self._scale / (measure_rms(self.network) or 1.0))

    def shift_mean(self, mean: float) -> None:
        [self.network.first, *self.network.rest][-1].get_parameter("bias").add_(mean / self.gain)


class TablePrior(nn.Module):
    """Independent entries: scale * (optimism + (1 - optimism) * Gaussian noise).

    An untried action keeps this value, and a tried action converges to its successor's discounted
    value. So if the noise is less than one step's discount, the greedy policy moves to the nearest
    untried action. A network would cancel the constant in all states at once, with a bias.
    """

    values: Tensor

    def __init__(self, task: Task, heads: int, scale: float, optimism: float) -> None:
        super().__init__()
        noise = torch.randn(task.states, heads, task.actions)
        self.register_buffer("values", scale * (optimism + (1 - optimism) * noise))

    def forward(self, states: Tensor) -> Tensor:
        return self.values.index_select(0, states)

    def calibrate(self, rows: Tensor, encode: Callable[[Tensor], Tensor]) -> None:
        """No-op: the scale is exact by construction."""
