"""The posterior covariance of Bayesian linear regression. Each row is counted exactly once."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from bathyal.agents.base import Arrays
from bathyal.agents.value_agent import ValueSettings

Variance = Annotated[float, Field(ge=1e-12, le=1e12)]


class CovarianceSettings(ValueSettings):
    prior_variance: Variance = 1.0
    """Prior variance of each regression weight."""
    noise_variance: Variance = 1.0
    """Noise variance of a scaled reward; for `bdqn` and `ube`, of a TD target."""
    covariance_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Factor by which each new transition multiplies the accumulated evidence. 1 disables decay."""
    freeze_covariance: bool = False
    """Keeps the covariance at its prior value, for ablations."""


def compute_gram_matrix(features: np.ndarray) -> Arrays:
    """The sufficient statistic of `features` [..., rows, d]: its Gram matrix and row count."""
    features_fp64 = features.astype(np.float64)
    return {
        "gram": features_fp64.swapaxes(-1, -2) @ features_fp64,
        "rows": np.array(features.shape[-2]),
    }


class Covariance(nn.Module):
    """(I / prior variance + evidence / noise variance)^-1, for weights of `shape` [..., d].

    Only the evidence decays, and `add_evidence` recomputes the root from its eigendecomposition. So
    the covariance stays positive definite and bounded by the prior's in a run of any length.
    """

    evidence: Tensor  # [..., d, d] the decayed sum of outer products of features
    root: Tensor  # [..., d, d] the covariance's symmetric square root

    def __init__(self, settings: CovarianceSettings, *shape: int) -> None:
        super().__init__()
        self._settings = settings
        self.register_buffer("evidence", torch.zeros(*shape, shape[-1], dtype=torch.float64))
        root = torch.eye(shape[-1]) * settings.prior_variance**0.5
        self.register_buffer("root", root.expand_as(self.evidence).clone())

    def add_evidence(self, statistic: Arrays) -> None:
        """All rows in `statistic` get the same weight: the mean of their decay factors."""
        settings, row_count = self._settings, int(statistic["rows"])
        if settings.freeze_covariance:
            return
        decay = settings.covariance_decay
        mean_weight = 1 if decay == 1 else (1 - decay**row_count) / (1 - decay) / row_count
        evidence = (
            self.evidence.cpu() * decay**row_count + torch.tensor(statistic["gram"]) * mean_weight
        )
        eigenvalues, eigenvectors = torch.linalg.eigh(evidence)
        precision = 1 / settings.prior_variance + eigenvalues.clamp(min=0) / settings.noise_variance
        self.evidence.copy_(evidence)
        self.root.copy_((eigenvectors * precision.rsqrt()[..., None, :]) @ eigenvectors.mT)

    def sample_weights(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """[count, ..., d] deviations from the mean."""
        root = self.root.numpy(force=True)
        return (root @ rng.standard_normal((count, *root.shape[:-1], 1), np.float32))[..., 0]

    def compute_variance(self, features: Tensor) -> Tensor:
        """The predictive variance at `features`: [B, d] -> [..., B]."""
        whitened = features @ self.root
        return (whitened * whitened).sum(-1)
