"""Temporal-difference errors, losses and priorities for K heads, as pure functions."""

import math

import torch
from torch import Tensor

from bathyal.agents.base import Batch


def compute_td_errors(
    q_tm1: Tensor,  # [B, K, A]
    action: Tensor,  # [B]
    returns: Tensor,  # [B]
    discount: Tensor,  # [B]
    q_t: Tensor,  # [B, K, A] evaluates the next action
    selector_t: Tensor,  # [B, K, A] selects it; `q_t` itself except in double Q-learning
    action_mask_t: Tensor | None,  # [B, A]
    max_bonus: float = 0.0,  # cap on the heads' disagreement that is added to the next value
    bounds: tuple[Tensor, Tensor] | None = None,  # (lower, upper) clamp on the next value
) -> Tensor:
    """[B, K]. Heads never share a target or an argmax: that would erode their disagreement."""
    assert q_tm1.shape == q_t.shape == selector_t.shape
    assert action.shape == returns.shape == discount.shape == q_tm1.shape[:1]
    with torch.no_grad():
        selector_t = _apply_action_mask(selector_t, action_mask_t)
        best = selector_t.max(-1, keepdim=True)
        value_t = (best.values if selector_t is q_t else q_t.gather(-1, best.indices)).squeeze(-1)
        if bounds is not None:
            value_t = value_t.clamp(*bounds)
        if max_bonus:  # capped, since the bonus itself increases the disagreement
            disagreement = (value_t - value_t.mean(1, keepdim=True)).abs().mean(1, keepdim=True)
            value_t = value_t + disagreement.clamp(max=max_bonus)
        target = torch.addcmul(returns[:, None], discount[:, None], value_t)
    action_index = action[:, None, None].expand(-1, q_tm1.shape[1], 1)
    return target - q_tm1.gather(-1, action_index).squeeze(-1)


def sum_discounts(discount: float, batch: Batch) -> Tensor:
    """[B]: 1 + discount + ... over each row's steps, the weight of a per-step bonus.

    A row has only its first observation's bonus, which approximates those of its later steps.
    """
    step_count = torch.ones_like(batch.returns) if batch.step_count is None else batch.step_count
    if discount == 1:
        return step_count
    return -torch.expm1(step_count * math.log(max(discount, 1e-30))) / (1 - discount)


def mark_greedy_actions(values: Tensor, action_mask: Tensor | None) -> Tensor:
    """[B, K, A]: one-hot argmax among the actions that `action_mask` allows."""
    best = _apply_action_mask(values, action_mask).max(-1, keepdim=True).indices
    return (best == torch.arange(values.shape[2], device=values.device)).float()


def _apply_action_mask(values: Tensor, action_mask: Tensor | None) -> Tensor:
    return values if action_mask is None else values.masked_fill(~action_mask[:, None], -math.inf)


def compute_weighted_loss(td: Tensor, weight: Tensor, huber_delta: float) -> Tensor:
    """Mean over rows and heads of weight * td^2 / 2, growing linearly beyond `huber_delta`."""
    assert td.shape == weight.shape
    # `slope` is detached, so autograd differentiates only one product.
    error = td.detach()
    slope = error.clamp(-huber_delta, huber_delta)
    return (weight * slope * (td - slope / 2)).mean()


def compute_priorities(td: Tensor, mask: Tensor) -> Tensor:
    """[B]: the mean |TD error| of the unmasked heads, or zero if there are none."""
    return (td.detach().abs() * mask).sum(1) / mask.sum(1).clamp(min=1)
