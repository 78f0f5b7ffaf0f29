"""Link functions, with the log probabilities that stay accurate in their tails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.kernels import NormalLogCdf

LOG_EPSILON = -36.0
"""Below this value of x, log(1 - exp(-exp(x))) equals x in float64."""


@dataclass(frozen=True)
class Link:
    """A map between a mean and its linear predictor."""

    name: str
    forward: Callable[[Array], Array]
    """From means to linear predictors, on NumPy arrays."""
    inverse: Callable[[Tensor], Tensor]
    """From linear predictors to means, on tensors."""
    coefficient_sd: float
    """The sd of the default prior along each orthonormal direction of the design."""
    intercept_sd: float

    def __post_init__(self) -> None:
        _LINKS.setdefault(self._get_key(), self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Links are compared by identity, which a pickled or copied model must keep."""
        return _get_link, (self._get_key(),)

    def _get_key(self) -> tuple[Any, ...]:
        return type(self).__name__, self.name, self.coefficient_sd, self.intercept_sd


_LINKS: dict[tuple[Any, ...], Link] = {}


def _get_link(key: tuple[Any, ...]) -> Link:
    return _LINKS[key]


@dataclass(frozen=True)
class ProbabilityLink(Link):
    """A link whose inverse F is a probability."""

    log_probability: Callable[[Tensor], Tensor]
    """log F(eta)."""
    log_complement: Callable[[Tensor], Tensor]
    """log(1 - F(eta))."""

    def compute_log_kernel(self, events: Tensor, trials: Tensor, eta: Tensor) -> Tensor:
        """Compute log(F(eta)**events * (1 - F(eta))**(trials - events))."""
        if self is LOGIT:
            return events * eta - trials * pt.softplus(eta)
        return events * self.log_probability(eta) + (trials - events) * self.log_complement(eta)


@dataclass(frozen=True)
class BoundedProbabilityLink(ProbabilityLink):
    """A link that gives a probability only between `lower` and `upper`.

    The likelihood is zero if the linear predictor of any fitted row is outside that interval.
    """

    lower: float
    upper: float

    def compute_boundary_distance(self, eta: Tensor) -> Tensor:
        """Compute the distance of each predictor from the nearer end of the interval."""
        return pt.minimum(self.upper - eta, eta - self.lower)

    def compute_log_kernel(self, events: Tensor, trials: Tensor, eta: Tensor) -> Tensor:
        is_valid = (eta > self.lower) & (eta < self.upper)
        valid_eta = pt.switch(is_valid, eta, self.forward(np.array(0.5)))
        return pt.switch(is_valid, super().compute_log_kernel(events, trials, valid_eta), -np.inf)


@dataclass(frozen=True)
class CumulativeLink(ProbabilityLink):
    """A link whose inverse F is a distribution function on the real line."""

    log_interval: Callable[[Tensor, Tensor, Tensor], Tensor]
    """log(F(upper) - F(lower)) from `lower`, `upper` and log(1 - exp(lower - upper))."""


def compute_normal_log_cdf(z: Tensor) -> Tensor:
    """Compute the log distribution function of a standard normal."""
    z = pt.as_tensor(z).astype("float64")
    return _create_log_cdf_op(z.type)(z)


@lru_cache(maxsize=64)
def _create_log_cdf_op(input_type: Any) -> NormalLogCdf:
    return NormalLogCdf()(input_type()).owner.op


def compute_cloglog_log_probability(eta: Tensor) -> Tensor:
    """Compute log(1 - exp(-exp(eta))), with a finite gradient for every `eta`."""
    clipped = pt.minimum(pt.maximum(eta, LOG_EPSILON), 6.0)
    return pt.log1mexp(-pt.exp(clipped)) + pt.minimum(eta - LOG_EPSILON, 0.0)


def _compute_normal_log_interval(lower: Tensor, upper: Tensor, log_gap: Tensor) -> Tensor:
    # Reflect the interval into the lower tail, where the log CDF keeps its precision.
    larger = compute_normal_log_cdf(pt.minimum(upper, -lower))
    smaller = compute_normal_log_cdf(pt.minimum(lower, -upper))
    return larger + pt.log1mexp(pt.maximum(smaller - larger, -700.0))


IDENTITY = Link("identity", np.asarray, lambda eta: eta, coefficient_sd=2.5, intercept_sd=2.5)
LOG = Link("log", np.log, pt.exp, coefficient_sd=1.0, intercept_sd=2.5)
WIDE_LOG = Link("log", np.log, pt.exp, coefficient_sd=2.5, intercept_sd=2.5)
"""The log link of a positive measurement, whose effects can span orders of magnitude."""

LOGIT = CumulativeLink(
    "logit",
    special.logit,
    pt.sigmoid,
    coefficient_sd=2.5,
    intercept_sd=2.5,
    log_probability=lambda eta: -pt.softplus(-eta),
    log_complement=lambda eta: -pt.softplus(eta),
    log_interval=lambda lower, upper, log_gap: log_gap - pt.softplus(-upper) - pt.softplus(lower),
)
PROBIT = CumulativeLink(
    "probit",
    special.ndtri,
    lambda eta: pt.erfc(eta * -np.sqrt(0.5)) / 2,
    coefficient_sd=1.5,
    intercept_sd=1.5,
    log_probability=compute_normal_log_cdf,
    log_complement=lambda eta: compute_normal_log_cdf(-eta),
    log_interval=_compute_normal_log_interval,
)
CLOGLOG = CumulativeLink(
    "cloglog",
    lambda probability: np.log(-np.log1p(-probability)),
    lambda eta: -pt.expm1(-pt.exp(pt.minimum(eta, 6.0))),
    coefficient_sd=2.0,
    intercept_sd=2.0,
    log_probability=compute_cloglog_log_probability,
    log_complement=lambda eta: -pt.exp(pt.minimum(eta, 700.0)),
    log_interval=lambda lower, upper, log_gap: (
        compute_cloglog_log_probability(upper + log_gap) - pt.exp(lower)
    ),
)
LOG_PROBABILITY = BoundedProbabilityLink(
    "log",
    np.log,
    lambda eta: pt.exp(pt.minimum(eta, 0.0)),
    coefficient_sd=1.0,
    intercept_sd=2.5,
    log_probability=lambda eta: eta,
    log_complement=pt.log1mexp,
    lower=-np.inf,
    upper=0.0,
)
IDENTITY_PROBABILITY = BoundedProbabilityLink(
    "identity",
    np.asarray,
    lambda eta: pt.minimum(pt.maximum(eta, 0.0), 1.0),
    coefficient_sd=0.5,
    intercept_sd=0.5,
    log_probability=pt.log,
    log_complement=lambda eta: pt.log1p(-eta),
    lower=0.0,
    upper=1.0,
)
CUMULATIVE_LINKS = (LOGIT, PROBIT, CLOGLOG)
