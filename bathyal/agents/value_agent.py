"""The base of agents that act greedily on sampled values, with optional epsilon-greedy actions."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from bathyal.agents.base import ActionContext, Agent, Arrays, Batch, select_greedy_actions
from bathyal.agents.bounds import ValueBounds
from bathyal.config import AgentConfig, Limit, Natural, Probability
from bathyal.envs.task import Task
from bathyal.networks.inputs import Inputs

Widths = tuple[Annotated[int, Field(ge=1, le=16_384)], ...]


class InputSettings(AgentConfig):
    compress_inputs: bool = False
    """Compresses float inputs logarithmically where they are far outside their calibrated range."""

    def make_inputs(self, task: Task) -> Inputs:
        return Inputs(task, compress=self.compress_inputs and self.calibration_steps > 0)


class ValueSettings(InputSettings):
    torso: str = "mlp"
    """Network architecture. `mlp` is a separate network per head. `nature` is the CNN of Mnih et
    al. with 512 units; `small` has 16, 32 and 32 channels and 256 units; `tiny` is the prior's CNN.
    `table` needs `Discrete` observations. `one_hot` uses a table for one-hot vectors and an `mlp`
    for other vectors. Also accepts the import path of a user-defined torso."""
    hidden: Widths = (64, 64)
    """Hidden layer widths of `mlp`, and of the prior unless observations are images. A network may
    have at most 250 million weights."""
    double: bool = True
    """Uses double Q-learning."""
    huber_delta: Limit = math.inf
    """Huber loss threshold: the loss is quadratic up to this TD error, and linear above it."""
    epsilon: Probability = 0.0
    """Probability of a uniformly random action. For `dqn`, the largest per-env epsilon."""
    epsilon_steps: Natural = 0
    """Env steps over which epsilon decays linearly from 1 to its final value. With `--from`, the
    default is 0."""
    bound_targets: bool = False
    """Clamps bootstrap values to the range that the sampled rewards and priors allow."""


class ValueAgent(Agent):
    def __init__(self, settings: ValueSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.settings = settings
        self._takes_raw_inputs = settings.torso == "one_hot"
        self.inputs = Inputs(task) if self._takes_raw_inputs else settings.make_inputs(task)
        self.value_bounds = ValueBounds() if settings.bound_targets else None

    def calibrate(self, observations: Tensor) -> None:
        if not self._takes_raw_inputs:
            self.inputs.calibrate(observations)

    def update_bounds(
        self, batch: Batch, prior: Tensor | None = None
    ) -> tuple[Tensor, Tensor] | None:
        """The range of this batch's bootstrap values, if `agent.bound_targets` is set."""
        if self.value_bounds is None:
            return None
        return self.value_bounds(batch.returns.detach(), batch.discount, self.reward_scale, prior)

    def sampled_values(
        self, notes: Arrays, index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """[E, A]: the action values under each env's `index`."""
        return notes["sampled"]

    def get_final_epsilon(self, rank: np.ndarray) -> np.ndarray | float:
        return self.settings.epsilon

    def choose(
        self, notes: Arrays, index: np.ndarray, situation: ActionContext, rng: np.random.Generator
    ) -> np.ndarray:
        values = self.sampled_values(notes, index, rng)
        decay_steps = self.settings.epsilon_steps
        remaining = (
            1 - situation.env_steps / decay_steps if situation.env_steps < decay_steps else 0.0
        )
        if self.settings.epsilon or remaining:
            final_epsilon = self.get_final_epsilon(situation.rank)
            is_random = rng.random(len(index)) < final_epsilon + (1 - final_epsilon) * remaining
            values = np.where(is_random[:, None], rng.random(values.shape), values)
        return select_greedy_actions(values, situation.legal)
