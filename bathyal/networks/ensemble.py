"""K action-value functions, evaluated together."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.networks.fast_paths import KernelModule
from bathyal.networks.inputs import Input
from bathyal.networks.lookup import MAX_OUTPUTS, FusedLookup
from bathyal.networks.trunk import Dense, Stem, make_glorot_parameter, validate_weight_count


class PerHeadLinear(nn.Module):
    """K linear layers, each on its own input: [K, B, in] -> [K, B, out]."""

    def __init__(self, heads: int, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight = make_glorot_parameter((heads, fan_in, fan_out), fan_in, fan_out)
        self.bias = nn.Parameter(torch.zeros(heads, 1, fan_out))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class EnsembleQ(Stem, KernelModule):
    """Separate MLPs if `torso` is `mlp`; otherwise linear heads on one shared torso."""

    def __init__(
        self, task: Task, heads: int, torso: str, hidden: Sequence[int], dueling: bool
    ) -> None:
        super().__init__(task, torso, hidden)
        widths = [*self.widths, task.actions + dueling]
        validate_weight_count(
            widths, heads, "agent.heads or agent.hidden" if heads > 1 else "agent.hidden"
        )
        self.first = Dense(widths[0], widths[1], copies=heads)
        nn.init.constant_(self.first.bias, self.first_bias)
        self.rest = nn.ModuleList(PerHeadLinear(heads, *pair) for pair in pairwise(widths[1:]))
        self._head_count = heads
        self._is_dueling = dueling
        self._supports_lookup = len(self.rest) == 1 and widths[-1] <= MAX_OUTPUTS

    def forward(self, x: Input) -> Tensor:
        """Network inputs [B, ...] -> values [B, K, A]."""
        x = self.compute_stem(x)
        uses_lookup = self.uses_kernels and self._supports_lookup and x.ndim == 1 and x.is_cpu
        if uses_lookup and not torch.compiler.is_exporting():
            y = FusedLookup.apply(x, *self.parameters())
        else:
            y = self.first(x).view(x.shape[0], self._head_count, -1).transpose(0, 1)
            for layer in self.rest:
                y = layer(y.relu())
            y = y.transpose(0, 1)
        if not self._is_dueling:
            return y
        advantage = y[..., 1:]
        return y[..., :1] + advantage - advantage.mean(-1, keepdim=True)
