"""`sample` on general PyMC models, against the reference posteriors of posteriordb."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import REFERENCE_DIRECTORY, assert_moments_match, compute_moments, sample_posterior


def add_centred_schools(data):
    theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


def add_non_centred_schools(data):
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", pm.Deterministic("theta", theta), data["sigma"], observed=data["y"])


def add_autoregression(data):
    y, order = data["y"], data["K"]
    lags = np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)])
    mean = pm.Normal("alpha", 0, 10) + lags @ pm.Normal("beta", 0, 10, shape=order)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y[order:])


def add_arma(data):
    y, mu = data["y"], pm.Normal("mu", 0, 10)
    phi, theta = pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
    first = y[0] - mu - phi * mu
    errors = pytensor.scan(
        lambda residual, error, theta: residual - theta * error,
        sequences=y[1:] - mu - phi * y[:-1],
        outputs_info=first,
        non_sequences=theta,
        return_updates=False,
    )
    noise = pm.Normal.dist(0, pm.HalfCauchy("sigma", 2.5))
    pm.Potential("y", pm.logp(noise, pt.concatenate([[first], errors])))


def add_garch(data):
    y, first = data["y"], np.float64(data["sigma1"]) ** 2
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat_on_triangle", pt.log(1 - alpha1))
    variances = pytensor.scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=pt.as_tensor(first),
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([[first], variances])), observed=y)


def create_covariance():
    return pm.HalfNormal("alpha", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("rho", 25, 4))


def add_marginal_process(data):
    covariance = create_covariance()(data["x"][:, None]) + pm.HalfNormal("sigma") * np.eye(11)
    pm.MvNormal("y", np.zeros(11), covariance, observed=data["y"])


def add_latent_process(data):
    process = pm.gp.Latent(cov_func=create_covariance())
    pm.Poisson(
        "k", pt.exp(process.prior("f", data["x"][:, None], jitter=1e-10)), observed=data["k"]
    )


def add_mixture(data):
    ordered, theta = pm.distributions.transforms.ordered, pm.Beta("theta", 5, 5)
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=[-1, 1])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=data["y"])


CASES = [
    ("eight_schools", add_centred_schools),
    ("eight_schools", add_non_centred_schools),
    ("arK", add_autoregression),
    ("arma11", add_arma),
    ("garch11", add_garch),
    ("gp_regr", add_marginal_process),
    ("gp_pois_regr", add_latent_process),
    ("low_dim_gauss_mix", add_mixture),
]


def build_model(case, add_variables):
    data = json.loads((REFERENCE_DIRECTORY / "general_models" / case / "data.json").read_text())
    with pm.Model() as model:
        add_variables({key: np.array(x, float) if np.ndim(x) else x for key, x in data.items()})
    return model


@pytest.mark.parametrize(("case", "add_variables"), CASES)
def test_default_sampler_matches_the_reference(case, add_variables):
    directory = REFERENCE_DIRECTORY / "general_models" / case
    if not directory.exists():
        pytest.skip("the posteriordb references are not beside the checkout")
    expected = pd.read_csv(directory / "posterior.csv").set_index("variable")
    expected.index = expected.index.str.replace(
        r"\[(\d+)\]", lambda match: f"[{int(match[1]) - 1}]", regex=True
    )
    idata = sample_posterior(build_model(case, add_variables))
    assert_moments_match(compute_moments(idata), expected)
