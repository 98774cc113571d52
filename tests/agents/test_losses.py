import math

import pytest
import torch

from bathyal.agents.losses import compute_priorities, compute_td_errors, compute_weighted_loss
from bathyal.learner.adam import Adam


def test_priority_is_the_mean_absolute_error_of_the_unmasked_heads():
    td = torch.tensor([[2.0, -2.0, 50.0], [1.0, 1.0, 1.0]])
    assert compute_priorities(td, torch.tensor([[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]])).tolist() == [
        2,
        0,
    ]


def test_td_target_ignores_masked_actions():
    q_t, action_mask = torch.tensor([[[1.0, 100.0, 2.0]]]), torch.tensor([[True, False, True]])
    zero, half = torch.zeros(1), torch.tensor([0.5])
    assert compute_td_errors(q_t * 0, zero.long(), zero, half, q_t, q_t, action_mask).item() == 1


def test_terminal_state_with_all_actions_masked_gives_no_nan():
    q, zero = torch.ones(1, 1, 2), torch.zeros(1)
    assert (
        compute_td_errors(q, zero.long(), zero, zero, q, q, torch.zeros(1, 2, dtype=bool)).item()
        == -1
    )


def test_td_errors_match_a_loop_over_rows_and_heads():
    rng = torch.Generator().manual_seed(0)
    q_tm1, q_t, selector = torch.randn(3, 7, 4, 5, generator=rng)
    returns, discount = torch.rand(2, 7, generator=rng)
    action = torch.randint(5, (7,), generator=rng)
    td = compute_td_errors(q_tm1, action, returns, discount, q_t, selector, None)
    for b in range(7):
        for k in range(4):
            target = returns[b] + discount[b] * q_t[b, k, selector[b, k].argmax()]
            torch.testing.assert_close(td[b, k], target - q_tm1[b, k, action[b]])


@pytest.mark.parametrize("delta", [0.5, math.inf])
def test_loss_and_gradient_match_torch_huber_loss(delta):
    rng = torch.Generator().manual_seed(0)
    td, weight = (
        torch.randn(9, 4, generator=rng, requires_grad=True),
        torch.rand(9, 4, generator=rng),
    )
    huber = torch.nn.HuberLoss("none", min(delta, 1e9))(td, torch.zeros(9, 4))
    actual, expected = compute_weighted_loss(td, weight, delta), (weight * huber).mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, td), torch.autograd.grad(expected, td))


def test_adam_matches_torch_adam():
    initial = torch.randn(3, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    actual = initial.clone(memory_format=torch.channels_last).requires_grad_()
    expected = initial.clone().requires_grad_()
    optimisers = (
        Adam({"w": actual, "unused": torch.ones(1)}, 0.1, 1e-3),
        torch.optim.Adam([expected], 0.1, eps=1e-3),
    )
    for _ in range(5):
        expected.grad = None
        for weight, optimiser in zip((actual, expected), optimisers, strict=True):
            (weight - initial.flip(1)).pow(4).sum().backward()
            optimiser.step()
    torch.testing.assert_close(actual, expected)
