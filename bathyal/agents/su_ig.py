"""SU with an information bonus (Tsetis): acts on Q + gain_weight * discounted future gain."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from bathyal.agents import information, losses
from bathyal.agents.base import Arrays, Batch
from bathyal.agents.su import SuccessorUncertainties, SuErrors, SuSettings
from bathyal.config import NonNegative, Probability
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.successors import SuccessorOutput
from bathyal.networks.trunk import Dense

_NODE_COUNT = 16


class GainSettings(SuSettings):
    gain_weight: NonNegative = 0.1
    """Weight (lambda) of the information gain, in scaled reward per nat."""
    gain_discount: Probability = 0.9
    """Discount factor for future information gains."""
    thesis_gain: bool = False
    """Computes the information gain with the formulas exactly as printed in Tsetis's thesis."""


class SuWeightGain(SuccessorUncertainties):
    """IG1: information gain about the weights.

    Gains become far smaller than Adam's step size, so the gain head predicts in units of
    `usual_gain`. The head sends no gradient into the trunk and does not affect priorities, so the
    SU updates are unchanged.
    """

    Settings = GainSettings
    settings: GainSettings
    usual_gain: Tensor

    def __init__(self, settings: GainSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.gains = Dense(self.network.width, task.actions).zero_weights()
        initial_gain = self._compute_weight_gain(torch.tensor(settings.prior_variance))
        self.register_buffer("usual_gain", initial_gain)

    def compute_gain(
        self, features: Tensor, successors: Tensor, action_mask: Tensor | None
    ) -> Tensor:
        """[B], from the taken action's `features` [B, d] and all `successors` [B, A, d]."""
        return self._compute_weight_gain(self.covariance.compute_variance(features))

    def compute_acting_values(self, output: SuccessorOutput, index: Tensor) -> Tensor:
        bonus = self.gains(output.hidden) * (self.settings.gain_weight * self.usual_gain)
        return super().compute_acting_values(output, index) + bonus

    def absorb(self, statistic: Arrays) -> None:
        super().absorb(statistic)
        root, evidence = self.covariance.root.double(), self.covariance.evidence
        if total_evidence := evidence.trace():
            self.usual_gain.copy_(
                self._compute_weight_gain((root @ evidence @ root).trace() / total_evidence)
            )

    def compute_extra_errors(
        self,
        batch: Batch,
        output_tm1: SuccessorOutput,
        output_t: SuccessorOutput,
        errors: SuErrors,
        target: Self,
    ) -> list[Tensor]:
        if not self.settings.gain_weight:  # the head's gradient would affect global norm clipping
            return []
        with torch.no_grad():  # use the current covariance: a stored gain would never decay
            gain = self.compute_gain(
                errors.features, output_tm1.successors, batch.fields_tm1.get("legal")
            )
            gain_t = (errors.policy_t * target.gains(output_t.hidden)).sum(1) * (batch.discount > 0)
            step_weight = losses.sum_discounts(self.settings.gain_discount, batch)
            discount = 1 - (1 - self.settings.gain_discount) * step_weight  # to the power n
            gain_target = step_weight * gain / self.usual_gain + discount * gain_t
        predicted = self.gains(output_tm1.hidden.detach()).gather(1, batch.action[:, None])
        return [gain_target[:, None] - predicted]

    def _compute_weight_gain(self, variance: Tensor) -> Tensor:
        noise_variance = 1.0 if self.settings.thesis_gain else self.settings.noise_variance
        return information.compute_weight_gain(variance, noise_variance)


class SuActionGain(SuWeightGain):
    """IG2: information gain about which action is best."""

    nodes: Tensor
    node_weights: Tensor

    def __init__(self, settings: GainSettings, task: Task) -> None:
        super().__init__(settings, task)
        if settings.thesis_gain and task.actions != 2:
            raise InputError(
                f"agent.thesis_gain is defined for 2 actions, and the env has {task.actions}"
            )
        # The thesis holds the mean fixed, which equals a quadrature with one node at zero.
        nodes, weights = np.polynomial.hermite_e.hermegauss(
            1 if settings.thesis_gain else _NODE_COUNT
        )
        self.register_buffer("nodes", torch.tensor(nodes), persistent=False)
        self.register_buffer("node_weights", torch.tensor(weights / weights.sum()), False)

    def compute_gain(
        self, features: Tensor, successors: Tensor, action_mask: Tensor | None
    ) -> Tensor:
        root, noise_variance = self.covariance.root, self.settings.noise_variance
        if self.task.actions == 2:
            difference = successors[:, 0] - successors[:, 1]
            gain = information.compute_better_action_gain(
                (difference @ self.mean).squeeze(1),
                *(difference @ root, features @ root),
                noise_variance=noise_variance,
                nodes=self.nodes,
                weights=self.node_weights,
            )
            return gain if action_mask is None else gain * action_mask.all(1)
        best_actions = losses.mark_greedy_actions(
            self.compute_sampled_values(successors), action_mask
        )
        rewards = self.compute_deviations(features[:, None]).squeeze(2)
        return information.compute_best_action_gain(best_actions, rewards, noise_variance)
