"""Zero-inflated and hurdle families, each built on the family of its other part."""

from dataclasses import dataclass, field, replace

import pymc as pm
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.discrete import Poisson
from pymc_reparam.families.family import (
    COUNT,
    NON_NEGATIVE,
    Arguments,
    Family,
    Parameter,
    PredictorBounds,
    compute_probability_baseline,
)
from pymc_reparam.families.links import LOGIT
from pymc_reparam.priors.prior import Prior

ZERO_PROBABILITY = "zero_probability"
_PARAMETER = Parameter(LOGIT, Prior("Beta", alpha=1, beta=1), typical_value=0.25, upper_bound=1.0)


@dataclass(frozen=True)
class ZeroModified(Family):
    """Zero with probability ``zero_probability``, and otherwise a draw from a second part."""

    base: Family = field(kw_only=True)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.base.parameters | {ZERO_PROBABILITY: _PARAMETER}

    def build_second_part(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Build the random variable of the second part."""
        return self.base.build_distribution(eta, arguments)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        is_zero = pm.Bernoulli.dist(arguments[ZERO_PROBABILITY] * pt.ones_like(eta))
        return (1 - is_zero) * self.build_second_part(eta, arguments)

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return (1 - arguments[ZERO_PROBABILITY]) * self.base.compute_mean(eta, arguments)

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        is_positive = rows.outcome > 0
        # With no positive count, the base family assumes half an event.
        return self.base.compute_baselines(
            rows.take_rows(is_positive) if is_positive.any() else rows
        )

    def list_notes(self, rows: Rows) -> list[str]:
        if (rows.outcome > 0).all():
            return [
                f"The outcome has no zeros, so the data bound {ZERO_PROBABILITY} only from "
                f"above; how near it is to 0 rests on the prior."
            ]
        if not rows.outcome.any():
            return ["Every outcome is zero, so the coefficients rest on the prior."]
        return []


class ZeroInflated(ZeroModified):
    """A count whose second part can also be zero."""

    support = COUNT
    accepted_roles = Poisson.accepted_roles

    @property
    def is_log_concave(self) -> bool:
        return False

    @property
    def ratio_name(self) -> str:
        return "rate_ratio"

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        probability = arguments[ZERO_PROBABILITY]
        count_logp = self.base.compute_logp(outcome, eta, arguments)
        zero_logp = pt.log(probability + (1 - probability) * pt.exp(count_logp))
        return pt.switch(pt.eq(outcome, 0), zero_logp, pt.log1p(-probability) + count_logp)

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        # The probability of a zero decreases in the mean of the count, as in the base family.
        is_positive = rows.outcome > 0
        zero_bounds = PredictorBounds(ZERO_PROBABILITY, ~is_positive, is_positive)
        return [*self.base.find_predictor_bounds(rows), zero_bounds]


class Hurdle(ZeroModified):
    """An outcome whose second part is positive; this class implements the continuous ones."""

    support = NON_NEGATIVE

    @property
    def ratio_name(self) -> str:
        return "positive_ratio"

    def compute_positive_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute the log density of a positive outcome, given that it is positive."""
        # Rows of zero are evaluated too, and log(0) would make the gradient NaN.
        return self.base.compute_logp(outcome + pt.eq(outcome, 0), eta, arguments)

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        probability, is_zero = arguments[ZERO_PROBABILITY], pt.eq(outcome, 0)
        positive_logp = self.compute_positive_logp(outcome, eta, arguments)
        return pt.switch(is_zero, pt.log(probability), pt.log1p(-probability) + positive_logp)

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        if self.is_continuous and not rows.outcome.any():
            raise ValueError(
                f"every outcome is zero, but family={self.name!r} needs a positive one to set "
                f"the scale of its priors. For zero against positive use family='bernoulli'."
            )
        zeros = rows.counts @ (rows.outcome == 0)
        log_odds = compute_probability_baseline(LOGIT, zeros, replace(rows, offset=None))
        return super().compute_baselines(rows) | {ZERO_PROBABILITY: log_odds}

    def select_informative_rows(self, rows: Rows) -> Array:
        return rows.outcome > 0

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        return [PredictorBounds(ZERO_PROBABILITY, rows.outcome == 0, rows.outcome > 0)]


class CountHurdle(Hurdle):
    """A hurdle whose second part is a count, truncated at zero."""

    support = COUNT
    has_proportional_mean = False
    accepted_roles = Poisson.accepted_roles

    @property
    def ratio_name(self) -> str:
        return "rate_ratio"

    def _compute_log_positive_mass(self, eta: Tensor, arguments: Arguments) -> Tensor:
        assert isinstance(self.base, Poisson)
        # Without the floor, a hazard that underflows would make the density infinite.
        hazard = pt.maximum(self.base.compute_cumulative_hazard(eta, arguments), 1e-300)
        return pt.log1mexp(-hazard)

    def compute_positive_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        count_logp = self.base.compute_logp(outcome, eta, arguments)
        return count_logp - self._compute_log_positive_mass(eta, arguments)

    def build_second_part(self, eta: Tensor, arguments: Arguments) -> Tensor:
        assert isinstance(self.base, Poisson)
        return self.base.build_positive_distribution(eta, arguments)

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        positive_mean = pt.exp(eta - self._compute_log_positive_mass(eta, arguments))
        return (1 - arguments[ZERO_PROBABILITY]) * positive_mean

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        count_bounds = PredictorBounds(None, rows.outcome > 1, rows.outcome > 0)
        return [count_bounds, *super().find_predictor_bounds(rows)]
