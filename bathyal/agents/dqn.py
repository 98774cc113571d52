"""DQN with the per-env epsilons of Ape-X (Horgan et al., 2018), over all envs of all actors."""

import numpy as np

from bathyal.agents.q_ensemble import QEnsemble, QSettings, ensemble
from bathyal.config import NonNegative, Probability
from bathyal.envs.task import Task


class DqnSettings(QSettings):
    epsilon: Probability = 0.4
    epsilon_spread: NonNegative = 7.0
    """Per-env epsilons decrease geometrically from `epsilon` to `epsilon ** (1 +
    epsilon_spread)`."""


class Dqn(QEnsemble):
    Settings = DqnSettings

    def __init__(self, settings: DqnSettings, task: Task) -> None:
        super().__init__(settings, task, ensemble(settings, task, heads=1))
        self._epsilon_spread = settings.epsilon_spread

    def get_final_epsilon(self, rank: np.ndarray) -> np.ndarray:
        return self.settings.epsilon ** (1 + self._epsilon_spread * rank)
