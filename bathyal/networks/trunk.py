"""The layers between the inputs and an agent's output layer, and limits on their size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.inputs import Input, convert_to_floats, get_input_shape
from bathyal.networks.torsos import FIRST_BIAS, make_torso

_MAX_WEIGHTS = 250_000_000  # 1 GB in float32; training holds about ten copies


@contextmanager
def use_float32_default() -> Iterator[None]:
    """For building networks: a user's script or env may have changed torch's default dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def validate_space_sizes(task: Task) -> None:
    """Reject spaces that exceed the weight limit under any settings, before allocating."""
    width = math.prod(get_input_shape(task))
    weight_count = width * task.actions if task.states else max(width, task.actions)
    if weight_count <= _MAX_WEIGHTS:
        return
    advice = (
        "split each large Discrete observation into a MultiDiscrete of small factors, or "
        "describe it by a Box of features"
        if width > task.actions
        else "reduce the action space"
    )
    raise InputError(
        f"{width:,} observation inputs and {task.actions:,} actions exceed the limit of "
        f"{_MAX_WEIGHTS:,} weights: {advice}"
    )


def validate_weight_count(widths: Sequence[int], copies: int, setting_names: str) -> None:
    weight_count = copies * sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
    if weight_count > _MAX_WEIGHTS:
        raise InputError(
            f"{copies} x layers of {list(widths)} need {weight_count:,} weights, which exceeds "
            f"the limit of {_MAX_WEIGHTS:,}: lower {setting_names}"
        )


def make_glorot_parameter(shape: tuple[int, ...], fan_in: int, fan_out: int) -> nn.Parameter:
    bound = math.sqrt(6 / (fan_in + fan_out))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def multiply_inputs(x: Tensor, weight: Tensor) -> Tensor:
    """[B, in] or indices [B], times [in, out]. A one-hot input is a row lookup."""
    return weight.index_select(0, x) if x.ndim == 1 else x @ weight


class Dense(nn.Module):
    """[B, in] or indices [B] -> [B, copies * out]."""

    def __init__(self, fan_in: int, fan_out: int, copies: int = 1) -> None:
        super().__init__()
        self.weight = make_glorot_parameter((fan_in, copies * fan_out), fan_in, fan_out)
        self.bias = nn.Parameter(torch.zeros(copies * fan_out))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return multiply_inputs(x, self.weight) + self.bias
        return torch.addmm(self.bias, x, self.weight)

    def zero_weights(self) -> "Dense":
        nn.init.zeros_(self.weight)
        return self


class Stem(nn.Module):
    """The first stage of a network: a shared torso, or the identity if `torso` is `mlp`."""

    def __init__(self, task: Task, torso: str, hidden: Sequence[int]) -> None:
        super().__init__()
        shape = get_input_shape(task)
        self.torso: nn.Module | None = None
        self.widths = [math.prod(shape), *hidden]  # the stem's output, then the hidden layers
        if torso != "mlp":
            self.torso, feature_count = make_torso(torso, task)
            self.widths = [feature_count]
        self.first_bias = FIRST_BIAS if self.torso is None and task.kind != "index" else 0.0
        self._state_count = task.states

    def compute_stem(self, x: Input) -> Tensor:
        """[B, widths[0]], or indices [B]."""
        if self.torso is None:
            x = convert_to_floats(x)
            return x.flatten(1) if x.ndim > 2 else x
        if self._state_count:
            x = nn.functional.one_hot(convert_to_floats(x), self._state_count).float()
        return self.torso(x)


class Trunk(Stem):
    """One network, up to its last hidden layer."""

    def __init__(self, task: Task, torso: str, hidden: Sequence[int]) -> None:
        super().__init__(task, torso, hidden)
        validate_weight_count(self.widths, 1, "agent.hidden")
        self.width = self.widths[-1]
        self.layers = nn.ModuleList(Dense(*pair) for pair in pairwise(self.widths))
        if self.layers:
            nn.init.constant_(self.layers.get_parameter("0.bias"), self.first_bias)

    def require_hidden_layer(self, requirement: str) -> None:
        if not (self.torso or self.layers):
            raise InputError(f"agent.hidden is empty, so there are no {requirement}")

    def forward(self, x: Input) -> Tensor:
        y = self.compute_stem(x)
        for layer in self.layers:
            y = layer(y).relu()
        return y
