"""Bootstrapped DQN with randomized prior functions (Osband et al., 2018)."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from bathyal.agents.base import Arrays, Batch
from bathyal.agents.bs import Bootstrap, BootstrapSettings
from bathyal.agents.self_loops import UNCHANGED_FIELD, SelfLoopModel, mark_unchanged
from bathyal.config import NonNegative, Probability
from bathyal.envs.task import Task
from bathyal.networks.inputs import Input, convert_to_floats
from bathyal.networks.one_hot import OneHotPrior, make_index_task
from bathyal.networks.prior import Prior, TablePrior
from bathyal.networks.user_prior import UserPrior

_MAX_STORED_VALUES = 256  # above this, recomputing an MLP prior is cheaper than storing it
_MAX_FP16_SCALE = 10.0
_MAX_HORIZON = 200


class PriorSettings(BootstrapSettings):
    prior_scale: NonNegative = 0.3
    """Standard deviation of the prior, in scaled reward. Without calibration, a multiplier on the
    prior network's output. With a table, the magnitude of the prior."""
    optimism: Probability = 0.9995
    """With a table, the fraction of the prior that is constant. The remainder is Gaussian noise."""
    disagreement_bonus: NonNegative = 0.0
    """Upper bound on the disagreement between heads that is added to a bootstrap value, in scaled
    reward. 0 disables the bonus."""
    undershoot: NonNegative = 0.0
    """With `agent.reward_scaling=auto` and a cost at every step, the mean of the prior, as a
    multiple of the discounted return of incurring that cost indefinitely."""
    avoid_self_loops: bool = False
    """With networks, the `mean` policy penalises actions that are predicted to leave the
    observation unchanged."""
    prior_function: str | None = None
    """Import path of a user-defined prior function, which is added to the random prior."""


def _make_prior(settings: PriorSettings, task: Task) -> Prior | TablePrior | OneHotPrior:
    heads, scale = settings.heads, settings.prior_scale
    if settings.torso == "table":
        return TablePrior(task, heads, scale, settings.optimism)
    network = Prior(task, heads, settings.hidden, scale)
    if settings.torso == "one_hot":
        return OneHotPrior(
            TablePrior(make_index_task(task), heads, scale, settings.optimism), network
        )
    return network


class BootstrapWithPriors(Bootstrap):
    """Actors store each observation's prior values, so the learner runs no prior network."""

    Settings = PriorSettings
    settings: PriorSettings

    def __init__(self, settings: PriorSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.prior = _make_prior(settings, task)
        self.guide = UserPrior(task, settings.prior_function) if settings.prior_function else None
        self.max_bonus = settings.disagreement_bonus
        has_images = task.has_images
        self._stores_prior = has_images or settings.heads * task.actions <= _MAX_STORED_VALUES
        uses_fp16 = has_images and settings.prior_scale <= _MAX_FP16_SCALE
        self._stored_dtype = np.float16 if uses_fp16 else np.float32
        self.self_loops: SelfLoopModel | None = None
        if settings.avoid_self_loops and settings.torso not in ("table", "one_hot"):
            self.self_loops = SelfLoopModel(task, settings.hidden, settings.discount)

    def calibrate(self, observations: Tensor) -> None:
        super().calibrate(observations)
        self.prior.calibrate(observations, lambda batch: convert_to_floats(self.inputs(batch)))
        if self.guide:
            self.guide.calibrate(observations)

    def expect(self, cost: float) -> None:
        """Shift the prior's mean below the true values.

        A ReLU network amplifies a learnt trend when it extrapolates. If training lowers the values,
        it underestimates unvisited states and avoids them. If training raises the values, it
        overestimates those states and explores them.
        """
        horizon = 1 / max(1 - self.settings.discount, 1 / _MAX_HORIZON)
        if isinstance(self.prior, Prior) and self.settings.prior_scale:
            self.prior.shift_mean(-self.settings.undershoot * cost * horizon)

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        super().load_weights(weights)
        if self.guide:
            self.guide.verify_probes()

    def compute_offset(self, x: Input, stored_fields: Mapping[str, Tensor]) -> Tensor:
        prior = stored_fields["prior"].float() if "prior" in stored_fields else self.prior(x)
        return (
            self._add_user_prior(prior, stored_fields["guide"])
            if "guide" in stored_fields
            else prior
        )

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        x = self.inputs(observation)
        prior = self.prior(x)
        notes = {"q": self.network(x) + prior, "prior": prior}
        if self.guide:
            notes["guide"] = self.guide(observation)
            notes["q"] = self._add_user_prior(notes["q"], notes["guide"])
        return notes | {"observation": observation} if self.self_loops else notes

    def stored_fields(self, notes: Arrays, rng: np.random.Generator) -> Arrays:
        fields = super().stored_fields(notes, rng)
        if self._stores_prior:
            fields["prior"] = notes["prior"].astype(self._stored_dtype)
        if self.guide:
            fields["guide"] = notes["guide"]
        if self.self_loops and "observation" in notes:  # a subclass's `assess` may drop it
            fields[UNCHANGED_FIELD] = mark_unchanged(notes["observation"])
        return fields

    def add_auxiliary_loss(self, loss: Tensor, x_tm1: Input, batch: Batch) -> Tensor:
        if self.self_loops and UNCHANGED_FIELD in batch.fields_tm1:
            return loss + self.self_loops.compute_loss(x_tm1, batch)
        return loss

    def preferences(self, observation: Tensor) -> Tensor:
        values = super().preferences(observation)
        if self.self_loops:
            return self.self_loops.penalise_self_loops(self.inputs(observation), values)
        return values

    def q_values(self, observation: Tensor) -> Tensor:
        values = super().q_values(observation)
        return self._add_user_prior(values, self.guide(observation)) if self.guide else values

    def measure_prior(self, observation: Tensor) -> Tensor:
        magnitude = super().measure_prior(observation)
        return (
            magnitude + self.guide(observation).abs().max() * self.reward_scale
            if self.guide
            else magnitude
        )

    def _add_user_prior(self, values: Tensor, user_prior: Tensor) -> Tensor:
        return values + (user_prior * self.reward_scale)[:, None]
