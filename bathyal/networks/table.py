"""Action values with an entry for each state, head and action."""

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.trunk import validate_weight_count


class Table(nn.Module):
    """Tabular Q-values, updated without gradients.

    Adam's momentum overshoots by more than one step's discount, and shared weights would change the
    values of untried actions.
    """

    values: Tensor
    sample_counts: Tensor  # weighted count of the rows that each entry was trained on
    _rows: Tensor  # scratch: each entry's total row weight in one batch

    def __init__(self, task: Task, heads: int, step_size: float, warmup: int = 0) -> None:
        super().__init__()
        if not task.states:
            raise InputError("agent.torso=table needs Discrete observations; choose mlp")
        validate_weight_count([task.states, task.actions], heads, "agent.heads")
        self.register_buffer("values", torch.zeros(task.states, heads, task.actions))
        self.register_buffer("_rows", torch.zeros(self.values.numel()), persistent=False)
        self._step_size = step_size
        self._warmup = warmup
        if warmup:
            self.register_buffer("sample_counts", torch.zeros(self.values.numel()))

    def forward(self, states: Tensor) -> Tensor:
        return self.values.index_select(0, states)

    def update_entries(
        self, states: Tensor, actions: Tensor, error: Tensor, weight: Tensor
    ) -> None:
        """Move each entry by step size * its rows' mean error. `error` and `weight` are [B, K]."""
        _, head_count, action_count = self.values.shape
        head_offsets = torch.arange(head_count, device=states.device) * action_count
        entries = (
            (states * (head_count * action_count) + actions)[:, None] + head_offsets
        ).flatten()
        total_weights = self._rows.index_add_(0, entries, weight.flatten()).index_select(0, entries)
        self._rows.index_fill_(0, entries, 0)
        error_terms = (error * weight).flatten() / total_weights.clamp(min=1)
        step_size: Tensor | float = self._step_size
        if self._warmup:  # a rarely sampled entry needs larger steps, and has little to average
            counts = self.sample_counts.index_add_(0, entries, weight.flatten())
            step_size = (self._warmup / (self._warmup + counts.index_select(0, entries))).clamp(
                min=self._step_size
            )
        self.values.view(-1).index_add_(0, entries, error_terms * step_size)
