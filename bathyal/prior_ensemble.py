"""Regression with randomized prior functions (Osband et al., 2018, Algorithm 1).

Shapes: K members, N rows, D features, O outputs.
"""

from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bathyal.accel.capture import capture_function
from bathyal.agents.value_agent import Widths
from bathyal.config import Count, NonNegative, Positive, Section
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.learner.adam import Adam
from bathyal.networks.ensemble import EnsembleQ
from bathyal.networks.prior import Prior
from bathyal.networks.trunk import use_float32_default
from bathyal.settings.layers import validate_section
from bathyal.utils.seeding import Stream, seed_torch

_MAX_DRAWS = 250_000_000  # one for each member, row and output
_MAX_BLOCK_ACTIVATIONS = 2**22
_ROUNDING_TOLERANCE = 1e-12
_NOISE_FRACTION = 0.1  # default `noise_std`, relative to the standard deviation of y


class _Settings(Section):
    members: Annotated[int, Field(ge=1)]
    hidden: Widths
    prior_scale: NonNegative | None
    resample: Literal["gaussian", "bootstrap"]
    noise_std: NonNegative | None
    fit_intercept: bool
    steps: Count
    batch_size: Count
    learning_rate: Positive


class PriorEnsemble(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A scikit-learn regressor whose members agree near the data and disagree far from it.

    Each member is a trained network plus a fixed random network, fitted to its own perturbed copy
    of the data. With `hidden=()` the members are linear and solved exactly; with Gaussian
    resampling, each is then a sample of the Bayesian posterior. docs/python.md describes the
    arguments.
    """

    def __init__(
        self,
        members: int = 10,
        *,
        hidden: tuple[int, ...] = (20, 20),
        prior_scale: float | None = None,
        resample: str = "gaussian",
        noise_std: float | None = None,
        fit_intercept: bool = True,
        steps: int = 2000,
        batch_size: int = 128,
        learning_rate: float = 3e-3,
        random_state: Any = None,
    ) -> None:
        self.members = members
        self.hidden = hidden
        self.prior_scale = prior_scale
        self.resample = resample
        self.noise_std = noise_std
        self.fit_intercept = fit_intercept
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        settings = validate_section(
            _Settings, {key: getattr(self, key) for key in _Settings.model_fields}
        )
        x, targets = validate_data(self, X, y, dtype=float, multi_output=True, y_numeric=True)
        if (draw_count := settings.members * targets.size) > _MAX_DRAWS:
            raise InputError(
                f"members x targets is {draw_count:,}, which exceeds the limit of {_MAX_DRAWS:,}"
            )
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        model_class = _NetworkEnsemble if settings.hidden else _LinearEnsemble
        self.model_ = model_class(settings, x, targets.reshape(len(x), -1).astype(float), rng)
        self.target_shape_ = targets.shape[1:]
        return self

    def predict_members(self, X: ArrayLike) -> np.ndarray:
        """[members, rows], or [members, rows, outputs] if `y` was two-dimensional in `fit`."""
        check_is_fitted(self)
        values = self.model_(validate_data(self, X, dtype=float, reset=False))
        return values.reshape(*values.shape[:2], *self.target_shape_)

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """The members' mean and, with `return_std`, their standard deviation (excluding noise)."""
        values = self.predict_members(X)
        return (values.mean(0), values.std(0)) if return_std else values.mean(0)


def _perturb_data(
    settings: _Settings, y: np.ndarray, noise_std: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each member's targets [K, N, O] and row counts [K, N, 1]. K is 1 where they are shared."""
    members, row_count = settings.members, len(y)
    if settings.resample == "gaussian":
        return y + noise_std * rng.standard_normal((members, *y.shape)), np.ones((1, row_count, 1))
    return y[None], rng.multinomial(row_count, np.full(row_count, 1 / row_count), members)[
        ..., None
    ]


def _resolve_scales(
    settings: _Settings, y: np.ndarray, default_prior_scale: np.ndarray
) -> np.ndarray:
    """[2, O]: the prior scale and the noise standard deviation."""
    defaults = default_prior_scale, _NOISE_FRACTION * _compute_column_scales(y)
    pairs = zip((settings.prior_scale, settings.noise_std), defaults, strict=True)
    return np.array(
        [default if value is None else np.full_like(default, value) for value, default in pairs]
    )


def _compute_column_scales(columns: np.ndarray) -> np.ndarray:
    """Each column's standard deviation; its magnitude, or 1, if it is constant up to rounding."""
    magnitude, std = np.abs(columns).max(0), columns.std(0)
    return np.where(
        std > _ROUNDING_TOLERANCE * magnitude, std, np.where(magnitude > 0, magnitude, 1.0)
    )


class _LinearEnsemble:
    """Equation 5 of the paper: a sample of the prior, plus a ridge regression on its residuals."""

    def __init__(
        self, settings: _Settings, x: np.ndarray, y: np.ndarray, rng: np.random.Generator
    ) -> None:
        if settings.prior_scale == 0:
            raise InputError("with hidden=(), prior_scale must be above 0, or every weight is 0")
        self._intercept_count = int(settings.fit_intercept)
        self._centre, self._scale = np.zeros(x.shape[1]), np.ones(x.shape[1])
        if settings.prior_scale is None:  # make the default prior invariant to the units of x
            self._centre = x.mean(0) * self._intercept_count
            self._scale = np.hypot(x.mean(0) - self._centre, _compute_column_scales(x))
        x = self._compute_features(x)
        prior_scale, noise_std = _resolve_scales(
            settings, y, np.hypot(y.mean(0), _compute_column_scales(y))
        )
        self._weights = prior_scale * rng.standard_normal(
            (settings.members, x.shape[1], y.shape[1])
        )
        targets, counts = _perturb_data(settings, y, noise_std, rng)
        residuals = np.sqrt(counts) * (targets - x @ self._weights)
        for k, sqrt_counts in enumerate(np.sqrt(counts)):
            member_slice = slice(k, None, len(counts))
            left, singular, right = np.linalg.svd(sqrt_counts * x, full_matrices=False)
            is_nonzero = singular > singular[0] * max(x.shape) * np.finfo(float).eps
            gain = singular[is_nonzero, None] / (
                singular[is_nonzero, None] ** 2 + (noise_std / prior_scale) ** 2
            )
            self._weights[member_slice] += right[is_nonzero].T @ (
                gain * (left.T[is_nonzero] @ residuals[member_slice])
            )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._compute_features(x) @ self._weights

    def _compute_features(self, x: np.ndarray) -> np.ndarray:
        return np.c_[(x - self._centre) / self._scale, np.ones((len(x), self._intercept_count))]


class _NetworkEnsemble:
    """The agents' ensemble and prior networks, on standardised inputs and targets."""

    def __init__(
        self, settings: _Settings, x: np.ndarray, y: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._x_centre, self._x_scale = x.mean(0), _compute_column_scales(x)
        self._y_centre, self._y_scale = y.mean(0), _compute_column_scales(y)
        prior_scale, noise_std = _resolve_scales(settings, y, self._y_scale)
        self._prior_gain = torch.tensor(prior_scale / self._y_scale).float()
        self._block_rows = max(
            1, _MAX_BLOCK_ACTIVATIONS // (settings.members * max(settings.hidden))
        )
        task = Task(kind="vector", shape=x.shape[1:], dtype="float32", actions=y.shape[1])
        inputs = self._standardise_inputs(x).float()
        with seed_torch(int(rng.integers(2**63)), Stream.NETWORKS), use_float32_default():
            self._network = EnsembleQ(task, settings.members, "mlp", settings.hidden, False)
            self._prior = Prior(task, settings.members, settings.hidden, 1.0)
            self._prior.calibrate(inputs[rng.permutation(len(x))[: self._block_rows]])
        targets, counts = _perturb_data(settings, y, noise_std, rng)
        targets = (targets - self._y_centre) / self._y_scale
        member_targets, weights = (
            torch.tensor(array).float().transpose(0, 1) for array in (targets, counts)
        )
        with torch.enable_grad():
            self._train_network(
                settings, (inputs, member_targets - self._compute_priors(inputs), weights), rng
            )
        # In float32, the rounding of a prediction depends on the size of its batch.
        self._network.double()
        self._prior.double()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        inputs = self._standardise_inputs(x)
        with torch.no_grad():
            trained = torch.cat([self._network(block) for block in inputs.split(self._block_rows)])
        values = (trained + self._compute_priors(inputs)).transpose(0, 1).numpy()
        return values * self._y_scale + self._y_centre

    def _train_network(
        self, settings: _Settings, data: tuple[torch.Tensor, ...], rng: np.random.Generator
    ) -> None:
        row_count = len(data[0])
        batch_indices = torch.arange(min(row_count, settings.batch_size))
        optimiser = Adam(dict(self._network.named_parameters()), settings.learning_rate, 1e-8)

        def run_update() -> None:
            inputs, targets, weights = (tensor.index_select(0, batch_indices) for tensor in data)
            (weights * (self._network(inputs) - targets).square()).mean(0).sum().backward()
            optimiser.step()

        run_step = capture_function(run_update, batch_indices.device)
        for _ in range(settings.steps):
            if len(batch_indices) < row_count:
                batch_indices.numpy()[:] = rng.integers(row_count, size=len(batch_indices))
            run_step()

    def _standardise_inputs(self, x: np.ndarray) -> torch.Tensor:
        return torch.tensor((x - self._x_centre) / self._x_scale)

    def _compute_priors(self, inputs: torch.Tensor) -> torch.Tensor:
        blocks = inputs.split(self._block_rows)
        return torch.cat([self._prior(block) for block in blocks]) * self._prior_gain
