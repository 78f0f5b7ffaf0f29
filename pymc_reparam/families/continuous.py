"""Families of continuous outcomes: Gaussian, Student-t, lognormal, gamma and beta."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_reparam._typing import Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.family import (
    POSITIVE,
    UNIT_INTERVAL,
    Arguments,
    Family,
    Parameter,
    compute_log_baseline,
)
from pymc_reparam.families.links import (
    CUMULATIVE_LINKS,
    LOG,
    LOGIT,
    WIDE_LOG,
    Link,
    ProbabilityLink,
    compute_normal_log_cdf,
)
from pymc_reparam.priors.prior import SCALE_PRIOR, Prior

PRECISION = Parameter(LOG, Prior("LogNormal", mu=2.5, sigma=2), typical_value=12.0)
_SIGMA = Parameter(LOG, SCALE_PRIOR)
_NU = Parameter(LOG, Prior("Gamma", alpha=2, beta=0.1), typical_value=15.0, lower_bound=1.0)
_LOG_SCALE_SIGMA = Parameter(LOG, Prior("Exponential", lam=1), typical_value=0.7)
_SHAPE = Parameter(LOG, Prior("LogNormal", mu=1, sigma=2), typical_value=3.0)


def _compute_mean_baseline(rows: Rows) -> float:
    return float(np.average(rows.outcome - rows.get_or_default("offset"), weights=rows.counts))


class LocationScale(Family):
    """A symmetric family whose scale is the parameter sigma or the column standard_error."""

    accepted_roles = ("weights", "offset", "standard_error", "status", "upper")

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {} if "standard_error" in self.roles else {"sigma": _SIGMA}

    @property
    def has_native_density(self) -> bool:
        return set(self.roles) <= {"offset", "standard_error"}

    def get_scale(self, arguments: Arguments) -> Tensor:
        """Get the scale of each row, or of all rows."""
        return arguments["standard_error" if "standard_error" in self.roles else "sigma"]

    def compute_standard_log_cdf(self, z: Tensor, arguments: Arguments) -> Tensor:
        """Compute the log distribution function at location 0 and scale 1."""
        raise NotImplementedError

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        z = (outcome - self.link.inverse(eta)) / self.get_scale(arguments)
        return self.compute_standard_log_cdf(z, arguments)

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        z = (outcome - self.link.inverse(eta)) / self.get_scale(arguments)
        return self.compute_standard_log_cdf(-z, arguments)

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        if self.has_outcome_units:
            return {None: _compute_mean_baseline(rows)}
        if (mean := np.average(rows.outcome, weights=rows.counts)) <= 0:
            raise ValueError(
                f"link='log' needs an outcome with a positive mean, but the mean is {mean:.6g}. "
                f"Use link='identity'."
            )
        return {None: compute_log_baseline(rows)}


class Gaussian(LocationScale):
    links = (WIDE_LOG,)

    @property
    def is_quadratic(self) -> bool:
        has_plain_rows = set(self.roles) <= {"weights", "offset"}
        return self.has_outcome_units and has_plain_rows and not self.formula_parameters

    @property
    def is_log_concave(self) -> bool:
        return self.has_outcome_units and not self.formula_parameters

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.Normal.logp(outcome, self.link.inverse(eta), self.get_scale(arguments))

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.Normal.dist(self.link.inverse(eta), self.get_scale(arguments))

    def compute_standard_log_cdf(self, z: Tensor, arguments: Arguments) -> Tensor:
        return compute_normal_log_cdf(z)

    def compute_effective_sd(self, values: Mapping[str, Tensor]) -> Tensor:
        return values["sigma"] if "sigma" in self.scalar_parameters else 1.0


class StudentT(LocationScale):
    is_heavy_tailed = True

    @property
    def parameters(self) -> dict[str, Parameter]:
        return super().parameters | {"nu": _NU}

    @property
    def is_log_concave(self) -> bool:
        return False

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.StudentT.logp(outcome, arguments["nu"], eta, self.get_scale(arguments))

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.StudentT.dist(arguments["nu"], mu=eta, sigma=self.get_scale(arguments))

    def compute_standard_log_cdf(self, z: Tensor, arguments: Arguments) -> Tensor:
        nu = arguments["nu"]
        tail = pt.betainc(nu / 2, 0.5, nu / (nu + z**2)) / 2
        return pt.switch(z < 0, pt.log(tail), pt.log1p(-tail))

    def compute_effective_sd(self, values: Mapping[str, Tensor]) -> Tensor:
        if "sigma" not in self.scalar_parameters:
            return 1.0
        if "nu" not in self.scalar_parameters:
            return values["sigma"]
        return values["sigma"] * pt.sqrt(1 + 2 / (values["nu"] + 1))


class LogNormal(Family):
    """The log of the outcome is Gaussian, with the linear predictor as its mean."""

    support = POSITIVE

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"sigma": _LOG_SCALE_SIGMA}

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.Normal.logp(pt.log(outcome), eta, arguments["sigma"]) - pt.log(outcome)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.LogNormal.dist(eta, arguments["sigma"])

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pt.exp(eta + arguments["sigma"] ** 2 / 2)

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return compute_normal_log_cdf((pt.log(outcome) - eta) / arguments["sigma"])

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return compute_normal_log_cdf((eta - pt.log(outcome)) / arguments["sigma"])

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        return {None: _compute_mean_baseline(replace(rows, outcome=np.log(rows.outcome)))}

    def compute_effective_sd(self, values: Mapping[str, Tensor]) -> Tensor:
        return values["sigma"] if "sigma" in self.scalar_parameters else 1.0


class Gamma(Family):
    """A gamma outcome with mean exp(eta) and coefficient of variation 1 / sqrt(shape)."""

    support = POSITIVE
    accepted_roles = ("weights", "offset", "status", "upper")

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"shape": _SHAPE}

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        shape, log_ratio = arguments["shape"], pt.log(outcome) - eta
        constant = shape * (pt.log(shape) - 1) - pt.gammaln(shape)
        return shape * (log_ratio - pt.expm1(log_ratio)) + (constant - pt.log(outcome))

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        shape = arguments["shape"]
        # Under a small shape a draw can underflow to zero, which is outside the support.
        return pt.maximum(pm.Gamma.dist(shape, shape * pt.exp(-eta)), np.finfo(float).tiny)

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        shape = arguments["shape"]
        return pt.log(pt.gammainc(shape, shape * outcome * pt.exp(-eta)))

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        shape = arguments["shape"]
        return pt.log(pt.gammaincc(shape, shape * outcome * pt.exp(-eta)))

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        return {None: compute_log_baseline(rows)}

    def compute_effective_sd(self, values: Mapping[str, Tensor]) -> Tensor:
        return values["shape"] ** -0.5 if "shape" in self.scalar_parameters else 1.0


def compute_beta_shapes(link: Link, eta: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the two shapes of the beta distribution whose mean is the inverse link of `eta`."""
    assert isinstance(link, ProbabilityLink)
    # The lower bound keeps a shape from underflowing to zero, where gammaln is infinite.
    if link is LOGIT:
        odds = pt.exp(pt.minimum(pt.maximum(eta, -600.0), 600.0))
        beta = precision / (1 + odds)
        return beta * odds, beta
    log_mean = pt.maximum(link.log_probability(eta), -600.0)
    log_complement = pt.maximum(link.log_complement(eta), -600.0)
    return precision * pt.exp(log_mean), precision * pt.exp(log_complement)


class Beta(Family):
    """A proportion with mean m and variance m (1 - m) / (1 + precision)."""

    support = UNIT_INTERVAL
    accepted_roles = ("weights", "offset", "status", "upper")
    links = CUMULATIVE_LINKS
    mean_name = "proportion"

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"precision": PRECISION}

    @property
    def is_log_concave(self) -> bool:
        return False

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        alpha, beta = compute_beta_shapes(self.link, eta, arguments["precision"])
        constant = pt.gammaln(arguments["precision"]) - pt.gammaln(alpha) - pt.gammaln(beta)
        return constant + (alpha - 1) * pt.log(outcome) + (beta - 1) * pt.log1p(-outcome)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        draws = pm.Beta.dist(*compute_beta_shapes(self.link, eta, arguments["precision"]))
        # Under small shapes a draw can round to 0 or 1, which are outside the support.
        return pt.clip(draws, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        alpha, beta = compute_beta_shapes(self.link, eta, arguments["precision"])
        return pt.log(pt.betainc(alpha, beta, outcome))

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        alpha, beta = compute_beta_shapes(self.link, eta, arguments["precision"])
        # 1 - outcome loses a tiny outcome, below which a small shape still puts much mass.
        near_zero = pt.log1p(-pt.betainc(alpha, beta, pt.minimum(outcome, 1e-8)))
        return pt.switch(outcome < 1e-8, near_zero, pt.log(pt.betainc(beta, alpha, 1 - outcome)))

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        mean = self.link.forward(np.average(rows.outcome, weights=rows.counts))
        return {None: float(mean - np.average(rows.get_or_default("offset"), weights=rows.counts))}
