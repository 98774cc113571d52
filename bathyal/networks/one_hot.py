"""Tabular values for one-hot vectors.

A network generalises from trained actions to untried ones and then bootstraps from those, so on a
task with cycles all values grow. A table's entries share no weights.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.inputs import compress_magnitudes, get_input_shape
from bathyal.networks.prior import Prior
from bathyal.networks.table import Table


def make_index_task(task: Task) -> Task:
    """A copy of `task` with one discrete state for each element of its observation vector."""
    if task.kind != "vector" or task.has_images:
        raise InputError("agent.torso=one_hot needs vector observations; choose mlp")
    return replace(task, kind="index", shape=(), dtype="int64", states=get_input_shape(task)[0])


def decode_one_hot(x: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N] -> each row's index [B], or 0 if it has none, and whether it is one-hot [B]."""
    is_one_hot = (x.sum(1) == 1) & (x.sign().abs_().sum(1) == 1)
    positions = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
    return torch.where(is_one_hot, x @ positions, 0).long(), is_one_hot


class OneHotSwitch(nn.Module):
    """Raw vectors -> [B, K, A], from `table` for a one-hot row and from `network` for any other.

    It skips an unused network by branching on values, so it cannot be captured.
    """

    def __init__(self, table: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.table = table
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        states, is_one_hot = decode_one_hot(x)
        values = self.table(states)
        if not torch.compiler.is_exporting() and is_one_hot.all():
            return values
        return torch.where(is_one_hot[:, None, None], values, self.network(compress_magnitudes(x)))


class OneHotTable(OneHotSwitch):
    table: Table

    def update_entries(self, x: Tensor, actions: Tensor, error: Tensor, weight: Tensor) -> None:
        """As `Table.update_entries`, for one-hot rows. Gradient descent fits the other rows."""
        states, is_one_hot = decode_one_hot(x)
        self.table.update_entries(states, actions, error.detach(), weight * is_one_hot[:, None])


class OneHotPrior(OneHotSwitch):
    network: Prior

    def calibrate(self, rows: Tensor, encode: Callable[[Tensor], Tensor]) -> None:
        self.network.calibrate(rows, lambda batch: compress_magnitudes(encode(batch)))
