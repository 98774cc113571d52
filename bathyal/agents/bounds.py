"""The interval that contains every true value, given the rewards and priors sampled so far."""

import torch
from torch import Tensor, nn

_MIN_DISCOUNT_COMPLEMENT = 1e-6  # keeps the bound finite when the discount is 1
_MAX_BOUND = 1e30


class ValueBounds(nn.Module):
    """If every row has return <= M (1 - discount), a Bellman backup maps values <= M to <= M.

    A terminal row has a discount of 0, so a reward that ends the episode counts only once. Each
    buffer stores (-lower, upper), so that one maximum updates both bounds.
    """

    by_rewards: Tensor  # in raw reward, since the reward scale changes
    by_priors: Tensor  # in scaled reward; at least 1, to cover the initial network's outputs
    _signs: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("by_rewards", torch.zeros(2))
        self.register_buffer("by_priors", torch.ones(2))
        self.register_buffer("_signs", torch.tensor([[-1.0], [1.0]]), persistent=False)

    def forward(
        self, returns: Tensor, discount: Tensor, reward_scale: Tensor, prior: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Widen the interval to cover a batch, and return (lower, upper) in scaled reward."""
        self._widen_bounds(
            self.by_rewards,
            returns / (1 - discount).clamp(min=_MIN_DISCOUNT_COMPLEMENT) / reward_scale,
        )
        if prior is not None:
            self._widen_bounds(self.by_priors, prior)
        bounds = torch.maximum(self.by_rewards * reward_scale, self.by_priors)
        return -bounds[0], bounds[1]

    def _widen_bounds(self, bounds: Tensor, values: Tensor) -> None:
        extremes = (self._signs * values.reshape(1, -1)).amax(1)
        bounds.clamp_(min=extremes.clamp(max=_MAX_BOUND))
