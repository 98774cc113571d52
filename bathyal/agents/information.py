"""Information gain from one noisy reward, in nats, under a Gaussian over the weights w.

Input vectors are whitened: multiplied by a square root of the covariance, so that their dot
products are covariances.
"""

import math

import torch
from torch import Tensor

_MIN_GROUP_SIZE = 4  # with fewer samples, an action uses the pooled variance
_EPSILON = 1e-30


def compute_weight_gain(variance: Tensor, noise_variance: float) -> Tensor:
    """The gain about w. `variance` is the posterior variance of the expected reward."""
    return torch.log1p(variance / noise_variance) / 2


def compute_better_action_gain(
    gap: Tensor,  # [B] the mean difference between two actions' values
    difference: Tensor,  # [B, d] between their successor features
    features: Tensor,  # [B, d]
    noise_variance: float,
    nodes: Tensor,  # [N] quadrature nodes for the standardised reward residual
    weights: Tensor,  # [N]
) -> Tensor:
    """The gain [B] about which of two actions is better.

    Computed in float64, since it is a small difference of two entropies.
    """
    gap, difference, features = (tensor.double() for tensor in (gap[:, None], difference, features))
    variance = (difference * difference).sum(1, keepdim=True)
    reward_std = ((features * features).sum(1, keepdim=True) + noise_variance).sqrt()
    shift = (difference * features).sum(1, keepdim=True) / reward_std
    posterior_entropy = (
        _compute_sign_entropy(gap + shift * nodes, variance - shift * shift) @ weights
    )
    return (
        (_compute_sign_entropy(gap, variance).squeeze(1) - posterior_entropy).clamp(min=0).float()
    )


def compute_best_action_gain(
    best_actions: Tensor, rewards: Tensor, noise_variance: float
) -> Tensor:
    """A lower bound [B] on the gain about which action is best.

    Uses J joint samples of the one-hot `best_actions` [B, J, A] and the mean `rewards` [B, J].
    Given the best action, the reward has at most the entropy of a Gaussian.
    """
    centred = rewards - rewards.mean(1, keepdim=True)
    powers = torch.stack([torch.ones_like(centred), centred, centred * centred], 1)
    count, total, squares = torch.bmm(powers, best_actions).unbind(1)  # each [B, A]
    sample_count = best_actions.shape[1]
    pooled_variance = squares.sum(1, keepdim=True) / (sample_count - 1)
    group_variance = (squares - total * total / count.clamp(min=1)) / (count - 1).clamp(min=1)
    group_variance = torch.where(
        count < _MIN_GROUP_SIZE, pooled_variance, group_variance.clamp(min=0)
    )
    gains = compute_weight_gain(pooled_variance, noise_variance) - compute_weight_gain(
        group_variance, noise_variance
    )
    return ((count * gains).sum(1) / sample_count).clamp(min=0)


def _compute_sign_entropy(mean: Tensor, variance: Tensor) -> Tensor:
    """The entropy of the sign of a Gaussian."""
    p = torch.erfc(mean.abs() / (math.sqrt(2) * variance.clamp(min=_EPSILON).sqrt())) / 2
    return -p * p.clamp(min=_EPSILON).log() - (1 - p) * torch.log1p(-p)
