"""The base of DQN and its variants: K heads trained by n-step Q-learning."""

from collections.abc import Mapping
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bathyal.agents import losses
from bathyal.agents.base import Arrays, Batch, NewTransitions
from bathyal.agents.value_agent import ValueAgent, ValueSettings
from bathyal.config import Natural
from bathyal.envs.task import Task
from bathyal.networks.ensemble import EnsembleQ
from bathyal.networks.inputs import Input, convert_to_floats
from bathyal.networks.one_hot import OneHotTable, make_index_task
from bathyal.networks.table import Table


class QSettings(ValueSettings):
    dueling: bool = False
    """Uses a dueling architecture: a state value plus an advantage for each action."""
    table_step: Annotated[float, Field(gt=0, le=1)] = 0.3
    """With a table, the step size: the fraction of its TD error by which an update moves an
    entry."""
    table_warmup: Natural = 0
    """With a table, an entry that has been trained on n sampled transitions has a step size of at
    least `table_warmup / (table_warmup + n)`. 0 disables the warm-up."""


def ensemble(settings: QSettings, task: Task, heads: int) -> nn.Module:
    if settings.torso == "table":
        return Table(task, heads, settings.table_step, settings.table_warmup)
    if settings.torso == "one_hot":
        return OneHotTable(
            Table(make_index_task(task), heads, settings.table_step, settings.table_warmup),
            EnsembleQ(task, heads, "mlp", settings.hidden, settings.dueling),
        )
    return EnsembleQ(task, heads, settings.torso, settings.hidden, settings.dueling)


class QEnsemble(ValueAgent):
    max_bonus = 0.0  # see `losses.compute_td_errors`

    def __init__(
        self,
        settings: ValueSettings,
        task: Task,
        network: nn.Module,  # inputs -> [B, heads, A]
        heads: int = 1,
        mask_prob: float = 1.0,
    ) -> None:
        super().__init__(settings, task)
        self.network = network
        self._head_count = heads
        self._mask_prob = mask_prob

    def set_fast_paths(self, enabled: bool) -> None:
        super().set_fast_paths(enabled)
        self._is_capture_enabled &= not isinstance(self.network, OneHotTable)

    def compute_offset(self, x: Input, stored_fields: Mapping[str, Tensor]) -> Tensor | None:
        """The untrained term [B, K, A] that is added to the network's output, or None."""
        return None

    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self._head_count, size=count)

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        return {"q": self.q_values(observation)}

    def sampled_values(
        self, notes: Arrays, index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return notes["q"][np.arange(len(index)), index]

    def stored_fields(self, notes: Arrays, rng: np.random.Generator) -> Arrays:
        return {"mask": rng.random(notes["q"].shape[:2]) < self._mask_prob}

    def noted_values(self, notes: Arrays) -> np.ndarray:
        return notes["q"]

    def first_priorities(self, rows: NewTransitions) -> np.ndarray:
        to_tensor = torch.from_numpy
        q_t = to_tensor(rows.at_t["q"])
        action_mask_t = to_tensor(rows.at_t["legal"]) if self.task.masks_actions else None
        td = losses.compute_td_errors(
            to_tensor(rows.at_tm1["q"]),
            to_tensor(rows.action),
            to_tensor(rows.returns),
            to_tensor(rows.discount),
            q_t,
            q_t,
            action_mask_t,
            self.max_bonus,
        )
        return losses.compute_priorities(td, to_tensor(rows.at_tm1["mask"])).numpy()

    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        with self.computing_targets():
            x_tm1, x_t = self.inputs(batch.obs_tm1), self.inputs(batch.obs_t)
            offset_tm1 = self.compute_offset(x_tm1, batch.fields_tm1)
            offset_t = self.compute_offset(x_t, batch.fields_t)
            q_t = selector_t = _add_offset(target.network(x_t), offset_t)
            if self.settings.double and target is not self:
                selector_t = _add_offset(self.network(x_t), offset_t)
            bounds = self.update_bounds(batch, offset_t)
        td = losses.compute_td_errors(
            _add_offset(self.network(x_tm1), offset_tm1),
            batch.action,
            batch.returns,
            batch.discount,
            q_t,
            selector_t,
            batch.fields_t.get("legal"),
            self.max_bonus,
            bounds,
        )
        mask = batch.fields_tm1["mask"].float()
        weight, huber_delta = batch.weight[:, None] * mask, self.settings.huber_delta
        if isinstance(self.network, Table | OneHotTable):
            self.network.update_entries(
                convert_to_floats(x_tm1), batch.action, td.clamp(-huber_delta, huber_delta), weight
            )
        loss = losses.compute_weighted_loss(td, weight, huber_delta)
        return self.add_auxiliary_loss(loss, x_tm1, batch), losses.compute_priorities(td, mask)

    def add_auxiliary_loss(self, loss: Tensor, x_tm1: Input, batch: Batch) -> Tensor:
        return loss

    @property
    def max_step_bonus(self) -> float:
        return super().max_step_bonus + self.max_bonus

    def measure_prior(self, observation: Tensor) -> Tensor:
        offset = self.compute_offset(self.inputs(observation), {})
        return super().measure_prior(observation) if offset is None else offset.abs().max()

    def q_values(self, observation: Tensor) -> Tensor:
        x = self.inputs(observation)
        return _add_offset(self.network(x), self.compute_offset(x, {}))


class PerturbedQ(QEnsemble):
    """A single head. The index is a noise sample, the network's second argument."""

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        return {"q": self.network(self.inputs(observation), index)}

    def get_deterministic_modules(self) -> list[nn.Module]:
        """Excludes `network`, which samples noise for targets too, but includes its torso."""
        return [module for module in self.modules() if module is not self.network]

    def sampled_values(
        self, notes: Arrays, index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return notes["q"][:, 0]


def _add_offset(values: Tensor, offset: Tensor | None) -> Tensor:
    return values if offset is None else values + offset
