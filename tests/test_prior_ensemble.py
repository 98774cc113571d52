import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from bathyal import InputError, PriorEnsemble

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (60, 1))
Y = np.sin(3 * X[:, 0])


def test_linear_members_are_samples_of_the_posterior():
    x, y = np.array([[1, 0], [1, 1], [0, 2]]), np.array([1, 2, 3])
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 2)
    options = {"prior_scale": 2**0.5, "noise_std": 0.5, "fit_intercept": False, "random_state": 0}
    weights = PriorEnsemble(200_000, hidden=(), **options).fit(x, y).predict_members(np.eye(2))
    assert weights.mean(0) == pytest.approx(covariance @ x.T @ y / 0.25, abs=0.005)
    assert np.cov(weights.T) == pytest.approx(covariance, abs=0.002)


def test_a_linear_bootstrap_has_the_standard_error_of_a_mean():
    y = RNG.normal(5, 2, 400)
    model = PriorEnsemble(1000, hidden=(), resample="bootstrap", random_state=0)
    mean, std = model.fit(np.zeros((400, 1)), y).predict([[0]], return_std=True)
    assert (mean[0], std[0]) == pytest.approx((y.mean(), y.std() / 20), rel=0.1)


@pytest.mark.parametrize("resample", ["gaussian", "bootstrap"])
def test_members_agree_near_the_data_and_the_prior_adds_variance_far_from_it(resample):
    def fit_model(scale):
        return PriorEnsemble(prior_scale=scale, resample=resample, random_state=0).fit(X, Y)

    mean, near_std = (model := fit_model(3)).predict(X, return_std=True)
    far_std, no_prior_std = (
        ensemble.predict([[-4], [4]], True)[1].mean() for ensemble in (model, fit_model(0))
    )
    assert abs(mean - Y).max() < 0.15
    assert far_std > max(20 * near_std.mean(), 1.5 * no_prior_std)


def test_predictions_are_equivariant_to_units():
    model = PriorEnsemble(steps=50, batch_size=16, random_state=0)
    mean, std = model.fit(X, Y).predict(X, return_std=True)
    x = X * 1e-3 + 1e4
    rescaled = model.fit(x, Y * 1e6 + 1e9).predict(x, return_std=True)
    assert np.r_[rescaled[0] - 1e9, rescaled[1]] / 1e6 == pytest.approx(np.r_[mean, std], abs=1e-3)


@pytest.mark.parametrize("hidden", [(), (8,)])
def test_fit_handles_shifted_tiny_and_constant_columns(hidden):
    x = np.c_[X + 2000, X**2 * 1e-6, np.resize([0.3, 0.1 + 0.2], len(X))]
    y = X[:, 0] + X[:, 0] ** 2
    model = PriorEnsemble(hidden=hidden, steps=500, random_state=0).fit(x, y)
    assert model.score(x.astype(np.float32), y) > 0.95


@pytest.mark.parametrize("hidden", [(), (8,)])
def test_estimator_passes_scikit_learn_checks(hidden):
    results = check_estimator(
        PriorEnsemble(3, hidden=hidden, steps=200), on_fail=None, on_skip=None
    )
    assert len(results) > 30
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []


@pytest.mark.parametrize(
    "arguments", [{"members": 0}, {"resample": "jackknife"}, {"noise_std": -1}]
)
def test_error_names_the_invalid_argument(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        PriorEnsemble(**arguments).fit(X, Y)
