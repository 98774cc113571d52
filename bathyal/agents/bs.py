"""Bootstrapped DQN (Osband et al., 2016): one head per episode, with per-row bootstrap masks."""

from typing import Annotated

from pydantic import Field

from bathyal.agents.q_ensemble import QEnsemble, QSettings, ensemble
from bathyal.config import Period
from bathyal.envs.task import Task


class BootstrapSettings(QSettings):
    heads: Annotated[int, Field(ge=1, le=1024)] = 10
    """Number of ensemble heads."""
    mask_prob: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Probability that a head's bootstrap mask includes a transition."""
    redraw_steps: Period = 0
    """Env steps between draws of a head or posterior sample within an episode. With 0, one is drawn
    only at the start of each episode."""


class Bootstrap(QEnsemble):
    Settings = BootstrapSettings

    def __init__(self, settings: BootstrapSettings, task: Task) -> None:
        network = ensemble(settings, task, settings.heads)
        super().__init__(settings, task, network, settings.heads, settings.mask_prob)
        self.redraw_period = settings.redraw_steps
