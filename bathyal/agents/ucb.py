"""DQN with a bonus from true visit counts, the count baseline of Osband et al. (2018)."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from bathyal.agents import losses
from bathyal.agents.base import Arrays, Batch, NewTransitions
from bathyal.agents.q_ensemble import QEnsemble, QSettings, ensemble
from bathyal.config import NonNegative, Probability
from bathyal.envs.task import Task
from bathyal.errors import InputError


class UcbSettings(QSettings):
    bonus_scale: NonNegative = 0.1
    """Count bonus on the first visit to a state, in scaled reward. After n visits it is divided by
    the square root of n."""
    epsilon: Probability = 0.05  # a state bonus does not favour untried actions


class Ucb(QEnsemble):
    Settings = UcbSettings
    settings: UcbSettings
    visits: Tensor  # [states]

    def __init__(self, settings: UcbSettings, task: Task) -> None:
        if task.kind != "index":
            raise InputError(
                f"the agent {settings.name} counts visits, so its observation space must be "
                "Discrete, but it is a Box"
            )
        super().__init__(settings, task, ensemble(settings, task, heads=1))
        self.register_buffer("visits", torch.zeros(task.states, dtype=torch.int64))

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        return super().assess(observation, index) | {"state": self.inputs(observation)}

    def first_priorities(self, rows: NewTransitions) -> np.ndarray:
        bonus = self._compute_bonus(
            torch.as_tensor(rows.at_tm1["state"], device=self.visits.device)
        )
        returns = rows.returns + bonus.numpy(force=True)
        return super().first_priorities(rows._replace(returns=returns))

    def summarise(self, rows: NewTransitions) -> Arrays:
        return {"visits": np.bincount(rows.at_tm1["state"], minlength=self.task.states)}

    def absorb(self, statistic: Arrays) -> None:
        self.visits += torch.tensor(statistic["visits"], device=self.visits.device)

    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        bonus = self._compute_bonus(self.inputs(batch.obs_tm1))
        bonus = bonus * losses.sum_discounts(self.settings.discount, batch)
        return super().loss(batch._replace(returns=batch.returns + bonus), target)

    @property
    def max_step_bonus(self) -> float:
        return super().max_step_bonus + self.settings.bonus_scale

    def _compute_bonus(self, states: Tensor) -> Tensor:
        visits = self.visits.index_select(0, states).float()
        return self.settings.bonus_scale * visits.clamp(min=1).rsqrt()
