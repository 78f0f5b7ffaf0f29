"""Families of events and counts: Bernoulli, binomial, beta-binomial, Poisson, negative binomial."""

from typing import ClassVar

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import binomln, factln
from pytensor.graph import Constant

from pymc_reparam._typing import Tensor
from pymc_reparam.data.rows import FIXED_ROWS_NAME, Rows
from pymc_reparam.families.continuous import PRECISION, compute_beta_shapes
from pymc_reparam.families.family import (
    BINARY,
    COUNT,
    Arguments,
    Family,
    Parameter,
    PredictorBounds,
    compute_log_baseline,
    compute_probability_baseline,
)
from pymc_reparam.families.links import (
    CLOGLOG,
    CUMULATIVE_LINKS,
    IDENTITY_PROBABILITY,
    LOG,
    LOG_PROBABILITY,
    LOGIT,
    PROBIT,
    BoundedProbabilityLink,
    Link,
    ProbabilityLink,
)
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.priors.prior import Prior

_MAX_CONCENTRATION = 1e8
"""Beyond this, overdispersion is below 1e-8 and differences of gammaln are rounding noise."""
_ALPHA = Parameter(LOG, Prior("LogNormal", mu=1, sigma=2), typical_value=3.0)


class Binomial(Family):
    """A number of events out of ``trials``."""

    support = COUNT
    links: ClassVar[tuple[Link, ...]] = (*CUMULATIVE_LINKS, LOG_PROBABILITY, IDENTITY_PROBABILITY)
    accepted_roles: ClassVar[tuple[str, ...]] = ("weights", "offset", "trials")
    mean_name = "risk"
    has_trials = True

    @property
    def contrast_name(self) -> str:
        return "log_hazard_ratio" if self.link is CLOGLOG else super().contrast_name

    @property
    def ratio_name(self) -> str | None:
        return "hazard_ratio" if self.link is CLOGLOG else super().ratio_name

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        assert isinstance(self.link, ProbabilityLink)
        trials = arguments["trials"]
        return binomln(trials, outcome) + self.link.compute_log_kernel(outcome, trials, eta)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.Binomial.dist(arguments["trials"].astype("int64"), self.link.inverse(eta))

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        events = rows.get_or_default("weights") @ rows.outcome
        return {None: compute_probability_baseline(self.link, events, rows)}

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        below, above = rows.outcome > 0, rows.outcome < rows.get_or_default("trials")
        if isinstance(self.link, BoundedProbabilityLink):
            below, above = below | np.isfinite(self.link.lower), np.ones_like(above)
        return [PredictorBounds(None, below, above)]


class Bernoulli(Binomial):
    """An event or its absence."""

    support = BINARY
    accepted_roles = ("weights", "offset")
    has_trials = False

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        assert isinstance(self.link, ProbabilityLink)
        if self.link is LOGIT:
            return outcome * eta - pt.softplus(eta)
        if self.link is PROBIT:
            return self.link.log_probability((2 * outcome - 1) * eta)
        return self.link.compute_log_kernel(outcome, 1, eta)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.Bernoulli.dist(self.link.inverse(eta))


class BetaBinomial(Binomial):
    """A binomial whose risk varies between rows as a beta distribution."""

    links = CUMULATIVE_LINKS

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"precision": PRECISION}

    @property
    def is_log_concave(self) -> bool:
        return False

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        trials = arguments["trials"]
        precision = pt.minimum(arguments["precision"], _MAX_CONCENTRATION)
        alpha, beta = compute_beta_shapes(self.link, eta, precision)
        return (
            binomln(trials, outcome)
            + _compute_log_rising_factorial(alpha, outcome)
            + _compute_log_rising_factorial(beta, trials - outcome)
            - _compute_log_rising_factorial(precision, trials)
        )

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        risk = pm.Beta.dist(*compute_beta_shapes(self.link, eta, arguments["precision"]))
        return pm.Binomial.dist(arguments["trials"].astype("int64"), risk)


def _compute_log_rising_factorial(base: Tensor, count: Tensor) -> Tensor:
    """Compute log(base (base + 1) ... (base + count - 1)).

    gammaln costs more than the rest of a row's density, and counts take few distinct values. So
    for a scalar `base` and fixed data it is evaluated once for each distinct count.
    """
    is_fixed = isinstance(count, Constant) or getattr(count, "name", None) == FIXED_ROWS_NAME
    if np.ndim(base) or not is_fixed or count.ndim != 1:
        return pt.gammaln(base + count) - pt.gammaln(base)
    values = count.data if isinstance(count, Constant) else count.get_value(borrow=True)
    distinct, index = np.unique(values, return_inverse=True)
    # Only arrays over the rows may be shared. A rounded length lets tables share compiled code.
    distinct = create_data_constant(np.resize(distinct, 2 ** max(len(distinct), 15).bit_length()))
    index = create_data_constant(index) if isinstance(count, Constant) else pytensor.shared(index)
    return (pt.gammaln(base + distinct) - pt.gammaln(base))[index]


class Poisson(Family):
    """A count with mean exp(eta)."""

    support = COUNT
    accepted_roles = ("weights", "offset", "exposure")
    mean_name = "rate"

    @property
    def has_additive_counts(self) -> bool:
        return not self.parameters

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return outcome * eta - pt.exp(eta) - factln(outcome)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.Poisson.dist(pt.exp(eta))

    def compute_cumulative_hazard(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute -log P(Y = 0)."""
        return pt.exp(eta)

    def build_positive_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Build the count conditional on being positive, without rejection sampling.

        The count is that of a process on the unit interval. Draw the first event, given that
        there is one, and then the number of events after it.
        """
        hazard = self.compute_cumulative_hazard(eta, arguments)
        first_hazard = -pt.log1p(-pm.Uniform.dist(0, -pt.expm1(-hazard)))
        remaining_rate = self._build_remaining_rate(first_hazard, eta, arguments)
        return 1 + pm.Poisson.dist(pt.maximum(remaining_rate, 0))

    def _build_remaining_rate(self, hazard: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        """Build the expected count after a first event at the cumulative hazard `hazard`."""
        return pt.exp(eta) - hazard

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        return {None: compute_log_baseline(rows, minimum_total=0.5)}

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        return [PredictorBounds(None, rows.outcome > 0, np.ones(len(rows), bool))]


class NegativeBinomial(Poisson):
    """A count with mean m = exp(eta) and variance m + m**2 / alpha."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"alpha": _ALPHA}

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        alpha = pt.minimum(arguments["alpha"], _MAX_CONCENTRATION)
        log_odds = eta - pt.log(alpha)
        constant = _compute_log_rising_factorial(alpha, outcome) - factln(outcome)
        return constant + outcome * log_odds - (outcome + alpha) * pt.softplus(log_odds)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pm.NegativeBinomial.dist(mu=pt.exp(eta), alpha=arguments["alpha"])

    def compute_cumulative_hazard(self, eta: Tensor, arguments: Arguments) -> Tensor:
        alpha = pt.minimum(arguments["alpha"], _MAX_CONCENTRATION)
        return alpha * pt.softplus(eta - pt.log(alpha))

    def _build_remaining_rate(self, hazard: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        # The rate is Gamma(alpha, alpha / mean); the first event adds one to its shape.
        alpha = arguments["alpha"]
        elapsed = alpha * pt.expm1(hazard / alpha)
        return (pt.exp(eta) - elapsed) * pm.Gamma.dist(alpha + 1, alpha + elapsed)
