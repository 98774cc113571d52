"""Bayesian DQN (Azizzadenesheli et al., 2018): a Gaussian over each action's last layer."""

import numpy as np
from torch import Tensor

from bathyal.agents.base import Arrays, NewTransitions
from bathyal.agents.covariance import Covariance, CovarianceSettings, compute_gram_matrix
from bathyal.agents.q_ensemble import QEnsemble
from bathyal.config import Period
from bathyal.envs.task import Task
from bathyal.networks.inputs import Input
from bathyal.networks.trunk import Dense, Trunk, validate_weight_count


class BdqnSettings(CovarianceSettings):
    redraw_steps: Period = 0


class _FeatureNetwork(Trunk):
    def __init__(self, settings: CovarianceSettings, task: Task) -> None:
        super().__init__(task, settings.torso, settings.hidden)
        self.require_hidden_layer("features to regress on")
        validate_weight_count([self.width] * 2, task.actions, "the last of agent.hidden")
        self.last = Dense(self.width, task.actions).zero_weights()

    def compute_features(self, x: Input) -> Tensor:
        return super().forward(x)

    def forward(self, x: Input) -> Tensor:
        return self.last(self.compute_features(x))[:, None]


class LastLayerBayes(QEnsemble):
    """Q-learning fits the mean. Each action's covariance uses the rows with that action."""

    network: _FeatureNetwork

    def __init__(self, settings: CovarianceSettings, task: Task) -> None:
        super().__init__(settings, task, _FeatureNetwork(settings, task))
        self.covariance = Covariance(settings, task.actions, self.network.width)

    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        features = self.network.compute_features(self.inputs(observation))
        return {"q": self.network.last(features)[:, None], "features": features}

    def summarise(self, rows: NewTransitions) -> Arrays:
        features, width = rows.at_tm1["features"], self.network.width
        gram_matrices = np.zeros((self.task.actions, width, width))
        for action in np.unique(rows.action):
            gram_matrices[action] = compute_gram_matrix(features[rows.action == action])["gram"]
        return {"gram": gram_matrices, "rows": np.array(len(features))}

    def absorb(self, statistic: Arrays) -> None:
        self.covariance.add_evidence(statistic)


class Bdqn(LastLayerBayes):
    Settings = BdqnSettings

    def __init__(self, settings: BdqnSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.redraw_period = settings.redraw_steps

    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.covariance.sample_weights(count, rng)

    def sampled_values(
        self, notes: Arrays, index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return notes["q"][:, 0] + (index @ notes["features"][:, :, None])[..., 0]
