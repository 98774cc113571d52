"""Osband et al. (2018), Algorithm 1 and Lemma 3."""

import numpy as np
from matplotlib.axes import Axes

from bathyal.experiments.figures import COLOURS, create_panels
from bathyal.experiments.study import ExperimentResult, Study
from bathyal.prior_ensemble import PriorEnsemble
from bathyal.sweeps.trials import Row

_NOISE_STD, _MAX_PLOTTED_MEMBERS = 0.05, 30


def compute_posterior(
    x: np.ndarray, y: np.ndarray, noise_std: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of linear weights whose prior is N(0, I)."""
    covariance = np.linalg.inv(x.T @ x / noise_std**2 + np.eye(x.shape[1]))
    return covariance @ x.T @ y / noise_std**2, covariance


def compute_predictive_std(x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.sqrt(((x @ covariance) * x).sum(1))


def run_experiment(study: Study) -> ExperimentResult:
    study.reject_training_options()
    rng = np.random.default_rng(0)
    x, grid = np.r_[rng.uniform(-1.5, -0.7, 8), rng.uniform(0.3, 1, 8)], np.linspace(-3, 3, 121)
    y = np.sin(x) / 2 + rng.normal(0, _NOISE_STD, len(x))
    figure, axes = create_panels(
        "Regression with randomized priors: mean and two standard deviations", 3
    )
    data, summary_lines = [], []
    for panel, (title, scale) in zip(axes, {"No prior": 0.0, "Prior": 2.0}.items(), strict=False):
        model = PriorEnsemble(study.choose_size(20, 200), prior_scale=scale, noise_std=_NOISE_STD)
        model.set_params(random_state=0).fit(x[:, None], y)
        data += _plot_members(panel, title, grid, members := model.predict_members(grid[:, None]))
        std_at_data, std_at_edges = (
            model.predict(x[:, None], return_std=True)[1].mean(),
            members.std(0)[[0, -1]],
        )
        summary_lines.append(
            f"{title}: spread {std_at_data:.2f} at the data "
            f"and {std_at_edges.mean():.2f} at the edges"
        )

    features, grid_features = (
        np.exp(-2 * (v[:, None] - np.linspace(-3, 3, 13)) ** 2) for v in (x, grid)
    )
    member_count = study.choose_size(10_000, 1_000_000)
    model = PriorEnsemble(
        member_count, hidden=(), prior_scale=1, noise_std=_NOISE_STD, fit_intercept=False
    )
    members = model.set_params(random_state=0).fit(features, y).predict_members(grid_features)
    data += _plot_members(axes[2], "Linear in 13 features", grid, members)
    weights, covariance = compute_posterior(features, y, _NOISE_STD)
    mean, std = grid_features @ weights, compute_predictive_std(grid_features, covariance)
    lines = axes[2].plot(grid, np.c_[mean, mean - 2 * std, mean + 2 * std], "k--", linewidth=1)
    axes[2].legend(lines[:1], ["exact posterior"], frameon=False)
    data += _make_rows("Exact posterior", grid, mean, std)
    errors = abs(members.mean(0) - mean) / std, abs(members.std(0) / std - 1)
    summary_lines.append(
        f"Linear, {member_count:,} samples: the mean is within {errors[0].max():.3f} "
        f"standard deviations of the posterior's, and the spread within {errors[1].max():.1%}"
    )
    for panel in axes:
        panel.plot(x, y, "o", color=COLOURS[1], markersize=4)
        panel.set(xlabel="x", ylim=(-4, 4))
    return ExperimentResult(
        figure, _make_rows("Data", x, y, np.full_like(y, _NOISE_STD)) + data, summary_lines
    )


def _plot_members(axes: Axes, title: str, grid: np.ndarray, members: np.ndarray) -> list[Row]:
    mean, std = members.mean(0), members.std(0)
    axes.plot(grid, members[:_MAX_PLOTTED_MEMBERS].T, color=COLOURS[0], alpha=0.25, linewidth=0.6)
    axes.plot(grid, mean, color=COLOURS[0])
    axes.fill_between(grid, mean - 2 * std, mean + 2 * std, color=COLOURS[0], alpha=0.15)
    axes.set_title(title)
    return _make_rows(title, grid, mean, std)


def _make_rows(series: str, *columns: np.ndarray) -> list[Row]:
    return [{"series": series, "x": x, "mean": m, "std": s} for x, m, s in np.c_[columns]]
