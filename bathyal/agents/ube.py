"""The uncertainty Bellman equation (O'Donoghue et al., 2018)."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bathyal.agents import losses
from bathyal.agents.base import Arrays, Batch
from bathyal.agents.bdqn import LastLayerBayes
from bathyal.agents.covariance import CovarianceSettings
from bathyal.config import NonNegative
from bathyal.envs.task import Task
from bathyal.networks.trunk import Dense


class UbeSettings(CovarianceSettings):
    noise_scale: NonNegative = 0.5
    """Multiplier on the standard deviation of the noise that is added to each action's value."""


class Ube(LastLayerBayes):
    """Each action's noise variance is a learnt discounted sum of future local variances."""

    Settings = UbeSettings
    settings: UbeSettings

    def __init__(self, settings: UbeSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.uncertainty = Dense(self.network.width, task.actions).zero_weights()

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        notes = super().assess(observation, index)
        # A lower bound on the sum.
        local_variance = self.covariance.compute_variance(notes["features"]).T
        return notes | {
            "variance": torch.maximum(self.uncertainty(notes["features"]), local_variance)
        }

    def sampled_values(
        self, notes: Arrays, index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        noise_std = self.settings.noise_scale * np.sqrt(notes["variance"])
        return rng.normal(notes["q"][:, 0], noise_std)

    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        loss, priorities = super().loss(batch, target)
        with self.computing_targets():
            features = self.network.compute_features(self.inputs(batch.obs_tm1))
            features_t = target.network.compute_features(self.inputs(batch.obs_t))
            local_variance = (
                self.covariance.compute_variance(features).gather(0, batch.action[None]).squeeze(0)
            )
        td = losses.compute_td_errors(
            self.uncertainty(features)[:, None],
            batch.action,
            local_variance * losses.sum_discounts(self.settings.discount**2, batch),
            batch.discount * batch.discount,
            target.uncertainty(features_t)[:, None],
            target.network.last(features_t)[:, None],
            batch.fields_t.get("legal"),
        )
        return loss + losses.compute_weighted_loss(td, batch.weight[:, None], math.inf), priorities
