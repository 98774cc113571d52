"""Successor Uncertainties (Janz et al., 2019): Q = successors . w, with a Gaussian over w."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bathyal.agents import losses
from bathyal.agents.base import Arrays, Batch, NewTransitions
from bathyal.agents.covariance import Covariance, CovarianceSettings, Variance, compute_gram_matrix
from bathyal.agents.value_agent import ValueAgent
from bathyal.config import Period
from bathyal.envs.task import Task
from bathyal.networks.successors import (
    SuccessorNetwork,
    SuccessorOutput,
    SuccessorTables,
    normalize_features,
)


class SuSettings(CovarianceSettings):
    prior_variance: Variance = 0.1
    noise_variance: Variance = 1e-4
    features: Annotated[int, Field(ge=2, le=1024)] = 8
    """Dimension of the features, the successor features and the reward weights w."""
    posterior_samples: Annotated[int, Field(ge=2, le=4096, multiple_of=2)] = 32
    """Number of fixed posterior samples, used by `q_values`, by `successor_policy=sampled`, and by
    `su-ig2` with more than two actions."""
    redraw_steps: Period = 0
    successor_start: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """With `Discrete` observations, the initial value of every successor feature."""
    successor_policy: Literal["optimistic", "sampled"] = "optimistic"
    """The policy whose successor features are learnt: `optimistic` is greedy on the mean plus one
    standard deviation; `sampled`, as in the paper, averages the greedy policies of the posterior
    samples."""


class SuErrors(NamedTuple):
    """The prediction errors of B rows, and the features and policy used to compute them."""

    reward: Tensor  # [B, 1]
    successors: Tensor  # [B, d]
    value: Tensor  # [B, 1]
    features: Tensor  # [B, d] of the action taken
    policy_t: Tensor  # [B, A]

    def compute_priorities(self) -> Tensor:
        """Includes the successor error, the only learning signal before the first reward."""
        return (self.value.detach().abs() + self.successors.detach().abs()).mean(1)


class SuccessorUncertainties(ValueAgent):
    """The index is a deviation of w from its mean, which is learnt by gradient descent."""

    Settings = SuSettings
    settings: SuSettings
    normals: Tensor  # [J, d] fixed antithetic pairs, so that their mean is zero

    def __init__(self, settings: SuSettings, task: Task) -> None:
        super().__init__(settings, task)
        feature_count = settings.features
        self.redraw_period = settings.redraw_steps
        self.covariance = Covariance(settings, feature_count)
        self.mean = nn.Parameter(torch.zeros(feature_count, 1))
        self.network: SuccessorTables | SuccessorNetwork
        if task.kind == "index" and settings.torso == "mlp":
            self.network = SuccessorTables(task, feature_count, settings.successor_start)
        else:
            self.network = SuccessorNetwork(task, settings.torso, settings.hidden, feature_count)
            nn.init.xavier_uniform_(self.mean)  # at 0, the value loss gives the trunk no gradient
        normals = torch.randn(settings.posterior_samples // 2, feature_count)
        self.register_buffer("normals", torch.cat([normals, -normals]))

    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.covariance.sample_weights(count, rng)

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        output = self._run_network(observation)
        notes = {"features": output.features, "successors": output.successors}
        return notes | {"sampled": self.compute_acting_values(output, index)}

    def compute_acting_values(self, output: SuccessorOutput, index: Tensor) -> Tensor:
        return torch.bmm(output.successors, self.mean + index[:, :, None]).squeeze(2)

    def first_priorities(self, rows: NewTransitions) -> np.ndarray:
        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=self.mean.device)

        successors_t = to_tensor(rows.at_t["successors"])
        errors = self._compute_errors(
            to_tensor(rows.at_tm1["features"]),
            to_tensor(rows.at_tm1["successors"]),
            to_tensor(rows.action),
            to_tensor(rows.returns),
            to_tensor(rows.discount),
            successors_t=successors_t,
            selector_t=successors_t,
            action_mask_t=to_tensor(rows.at_t["legal"]) if self.task.masks_actions else None,
        )
        return errors.compute_priorities().numpy(force=True)

    def summarise(self, rows: NewTransitions) -> Arrays:
        action_features = rows.at_tm1["features"][np.arange(len(rows.action)), rows.action]
        return compute_gram_matrix(normalize_features(torch.from_numpy(action_features)).numpy())

    def absorb(self, statistic: Arrays) -> None:
        self.covariance.add_evidence(statistic)

    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        with self.computing_targets():
            bounds = self.update_bounds(batch)
            x_t = self.inputs(batch.obs_t)
            output_t = selector_t = target.network(x_t)
            if self.settings.double and target is not self:
                selector_t = self.network(x_t)
        output_tm1 = self._run_network(batch.obs_tm1)
        errors = self._compute_errors(
            *(
                output_tm1.features,
                output_tm1.successors,
                batch.action,
                batch.returns,
                batch.discount,
            ),
            successors_t=output_t.successors,
            selector_t=selector_t.successors,
            action_mask_t=batch.fields_t.get("legal"),
            bounds=bounds,
        )
        reward, successors, value, *extra_losses = (
            losses.compute_weighted_loss(
                td, batch.weight[:, None].expand_as(td), self.settings.huber_delta
            )
            for td in (
                *errors[:3],
                *self.compute_extra_errors(batch, output_tm1, output_t, errors, target),
            )
        )
        return sum(extra_losses, reward + successors + value), errors.compute_priorities()

    def compute_extra_errors(
        self,
        batch: Batch,
        output_tm1: SuccessorOutput,
        output_t: SuccessorOutput,
        errors: SuErrors,
        target: Self,
    ) -> list[Tensor]:
        """Additional errors, each [B, 1], for a subclass with more loss terms."""
        return []

    def q_values(self, observation: Tensor) -> Tensor:
        return self.compute_sampled_values(self._run_network(observation).successors)

    def noted_values(self, notes: Arrays) -> np.ndarray:
        successors = torch.as_tensor(notes["successors"], device=self.mean.device)
        return self.compute_sampled_values(successors).numpy(force=True)

    def preferences(self, observation: Tensor) -> Tensor:
        """The exact mean. A sample mean would round away values far below the samples' spread."""
        return self.compute_mean_values(self._run_network(observation).successors)[:, 0]

    def compute_sampled_values(self, successors: Tensor) -> Tensor:
        """[B, J, A]"""
        return self.compute_mean_values(successors) + self.compute_deviations(successors)

    def compute_mean_values(self, successors: Tensor) -> Tensor:
        """[B, 1, A]"""
        return (successors @ self.mean).mT

    def compute_deviations(self, successors: Tensor) -> Tensor:
        """[B, J, A]: the J posterior samples of Q, minus their mean."""
        return (successors @ (self.covariance.root @ self.normals.T)).mT

    def _run_network(self, observation: Tensor) -> SuccessorOutput:
        return self.network(self.inputs(observation))

    def _compute_errors(
        self,
        features: Tensor,
        successors: Tensor,
        action: Tensor,
        returns: Tensor,
        discount: Tensor,
        successors_t: Tensor,
        selector_t: Tensor,
        action_mask_t: Tensor | None,
        bounds: tuple[Tensor, Tensor] | None = None,
    ) -> SuErrors:
        """A row's n steps are treated as one step, whose features predict the n-step return."""
        action_index = action[:, None, None].expand(-1, 1, successors.shape[2])
        features = normalize_features(features.gather(1, action_index).squeeze(1))
        with torch.no_grad():
            q_t = q_selector = self.compute_mean_values(successors_t)
            if selector_t is not successors_t:
                q_selector = self.compute_mean_values(selector_t)
            policy_t = self._compute_target_policy(q_selector, selector_t, action_mask_t)
            next_successors = torch.bmm(policy_t[:, None], successors_t).squeeze(1)
            successor_target = torch.addcmul(features, discount[:, None], next_successors)
        q_tm1 = self.compute_mean_values(successors)
        return SuErrors(
            returns[:, None] - features @ self.mean,
            successor_target - successors.gather(1, action_index).squeeze(1),
            losses.compute_td_errors(
                q_tm1, action, returns, discount, q_t, q_selector, action_mask_t, 0, bounds
            ),
            features.detach(),
            policy_t,
        )

    def _compute_target_policy(
        self, mean: Tensor, successors: Tensor, action_mask: Tensor | None
    ) -> Tensor:
        """[B, A]: the target policy of the successor features.

        With `sampled`, half of the samples avoid an untried action, so its effect on the successor
        features halves at each earlier step.
        """
        if self.settings.successor_policy == "sampled":
            values = mean + self.compute_deviations(successors)
        else:
            values = mean + self.covariance.compute_variance(successors).sqrt()[:, None]
        return losses.mark_greedy_actions(values, action_mask).mean(1)
