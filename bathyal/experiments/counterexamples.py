"""Osband et al. (2018), section 2. Methods are fitted numerically, not solved in closed form."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bathyal.experiments.figures import COLOURS, create_panels
from bathyal.experiments.regression import compute_posterior, compute_predictive_std
from bathyal.experiments.study import ExperimentResult, Study
from bathyal.learner.adam import Adam
from bathyal.prior_ensemble import PriorEnsemble
from bathyal.utils.seeding import Stream, seed_torch

Curves = tuple[np.ndarray, dict[str, np.ndarray]]  # x, and each method's uncertainty at x

_POSTERIOR_LABEL, _ENSEMBLE_LABEL = "true posterior", "ensemble with priors"
_SAMPLE_COUNTS = np.array([1, 3, 10, 30, 100, 300, 1000])
_LINE_STYLES = ("--", "black"), ("o", COLOURS[0]), ("s-", COLOURS[1])
_UNIT_COUNT, _KEEP_PROBABILITY, _DRAW_COUNT = 10, 0.5, 64


def fit_dropout(steps: int, member_count: int) -> Curves:
    """Fit n observations of y = 1, with noise std 1, by a sum of units under dropout."""

    def sample_outputs(weights: Tensor, draw_count: int) -> Tensor:
        return ((torch.rand(draw_count, _UNIT_COUNT) < _KEEP_PROBABILITY) * weights).sum(1)

    def fit_std(n: int) -> float:
        y = torch.ones(n).repeat(-(-_DRAW_COUNT // n))
        weights = _minimise_loss(
            lambda w: (sample_outputs(w, len(y)) - y).square().mean(), _UNIT_COUNT, steps
        )
        return float(sample_outputs(weights, member_count).std())

    data = [(np.ones((n, 1)), np.ones(n)) for n in _SAMPLE_COUNTS]
    return _SAMPLE_COUNTS, {
        _POSTERIOR_LABEL: np.array([compute_posterior(x, y, 1)[1].item() ** 0.5 for x, y in data]),
        _ENSEMBLE_LABEL: np.array(
            [_compute_ensemble_std(x, y, x[:1], member_count).item() for x, y in data]
        ),
        "dropout": np.array([fit_std(n) for n in _SAMPLE_COUNTS]),
    }


def fit_variational(steps: int, member_count: int) -> Curves:
    """A zero-reward transition to a state of value N(1, s^2), so both values are N(1, s^2)."""
    scales = torch.linspace(0, 2, 5)[:, None]

    def compute_bellman_error(fit: Tensor) -> Tensor:
        (mean, std), noise = fit.view(2, -1, 1), torch.randn(2, len(scales), _DRAW_COUNT)
        return (mean + (1 + std) * noise[0] - (1 + scales * noise[1])).square().mean()

    targets = 1 + scales * torch.randn(len(scales), member_count)  # one fixed target per member
    member_values = _minimise_loss(
        lambda v: (v - targets.ravel()).square().sum(), targets.numel(), steps, 0.1
    )
    stds = 1 + _minimise_loss(compute_bellman_error, 2 * len(scales), steps)[len(scales) :]
    return scales.ravel().numpy(), {
        _POSTERIOR_LABEL: scales.ravel().numpy(),
        _ENSEMBLE_LABEL: member_values.view_as(targets).std(1).numpy(),
        "variational": stds.abs().numpy(),
    }


def fit_distributional(steps: int, member_count: int) -> Curves:
    """Uncertainty about the mean of a coin after n heads and n tails."""

    def fit_std(n: int) -> float:
        flips = torch.arange(2 * n) % 2
        logits = _minimise_loss(
            lambda z: -(z + torch.arange(2)).log_softmax(0)[flips].mean(), 2, steps
        )
        return float((logits + torch.arange(2)).softmax(0).prod().sqrt())

    # The prior std is that of a uniform distribution, and the noise std that of a fair coin.
    data = [(np.ones((2 * n, 1)), np.arange(2 * n) % 2 - 0.5) for n in _SAMPLE_COUNTS]
    ensemble_stds = [
        _compute_ensemble_std(x, y, x[:1], member_count, 12**-0.5, 0.5).item() for x, y in data
    ]
    return _SAMPLE_COUNTS, {
        _POSTERIOR_LABEL: 0.5 / np.sqrt(2 * _SAMPLE_COUNTS + 3),  # of Beta(n + 1, n + 1)
        _ENSEMBLE_LABEL: np.array(ensemble_stds),
        "distributional": np.array([fit_std(n) for n in _SAMPLE_COUNTS]),
    }


def compute_pseudo_counts(steps: int, member_count: int) -> Curves:
    """Rewards are linear in x, so 100 observations near (1, 0) also determine (-1, 0)."""
    rng, angles = np.random.default_rng(0), np.linspace(0, np.pi, 25)
    x, y = rng.normal((1, 0), 0.1, (100, 2)), rng.normal(size=100)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    posterior_stds = compute_predictive_std(circle, compute_posterior(x, y, 1)[1])
    # The negative log density, up to a constant.
    surprisal = compute_predictive_std(circle - x.mean(0), np.linalg.inv(np.cov(x.T))) ** 2 / 2
    return np.degrees(angles), {
        _POSTERIOR_LABEL: posterior_stds,
        _ENSEMBLE_LABEL: _compute_ensemble_std(x, y, circle, member_count),
        "log of the count bonus, rescaled": surprisal * posterior_stds.max() / surprisal.max(),
    }


_CASES = {  # by the value of the CSV's "example" column
    "dropout": (fit_dropout, "Dropout does not concentrate", "observations", "log"),
    "variational": (
        fit_variational,
        "Variational Bellman error collapses",
        "next state's spread",
        "linear",
    ),
    "distributional": (
        fit_distributional,
        "A distribution is not a posterior",
        "heads seen, and tails",
        "log",
    ),
    "pseudo_counts": (
        compute_pseudo_counts,
        "Unfamiliar is not uncertain",
        "degrees from the data",
        "linear",
    ),
}


def run_experiment(study: Study) -> ExperimentResult:
    study.reject_training_options()
    figure, axes = create_panels("Four measures of uncertainty that are not a posterior", 2, rows=2)
    data, summary_lines = [], []
    for panel, (name, (compute_curves, title, label, scale)) in zip(
        axes, _CASES.items(), strict=True
    ):
        with seed_torch(0, Stream.TORCH):
            x, curves = compute_curves(*study.choose_size((1000, 2000), (10_000, 50_000)))
        for (method, values), (style, colour) in zip(curves.items(), _LINE_STYLES, strict=True):
            panel.plot(x, values, style, color=colour, label=method, markersize=4)
            data += [
                {"example": name, "method": method, "x": x_value, "uncertainty": value}
                for x_value, value in zip(x, values, strict=True)
            ]
        panel.set(title=title, xlabel=label, xscale=scale, ylabel="standard deviation")
        panel.legend(frameon=False, fontsize="small")
        final_values = ", ".join(f"{method} {values[-1]:.3f}" for method, values in curves.items())
        summary_lines.append(f"{title}. At {x[-1]:g} ({label}): {final_values}")
    return ExperimentResult(figure, data, summary_lines)


def _minimise_loss(
    loss: Callable[[Tensor], Tensor], size: int, steps: int, learning_rate: float = 0.02
) -> Tensor:
    """Run Adam from zero. Return the mean of the last half of the iterates, to reduce noise."""
    weights, total = torch.zeros(size, requires_grad=True), torch.zeros(size)
    optimiser = Adam({"weights": weights}, learning_rate, 1e-8)
    for step in range(steps):
        loss(weights).backward()
        optimiser.step()
        total += weights.detach() * (step >= steps // 2)
    return total / (steps - steps // 2)


def _compute_ensemble_std(
    x: np.ndarray,
    y: np.ndarray,
    query_x: np.ndarray,
    member_count: int,
    prior_scale: float = 1,
    noise_std: float = 1,
) -> np.ndarray:
    model = PriorEnsemble(
        member_count, hidden=(), prior_scale=prior_scale, noise_std=noise_std, random_state=0
    )
    return model.set_params(fit_intercept=False).fit(x, y).predict(query_x, return_std=True)[1]
