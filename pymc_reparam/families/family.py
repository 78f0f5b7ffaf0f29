"""The interface of an outcome distribution. No code outside `families` branches on a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Column, Table
from pymc_reparam.errors import format_values
from pymc_reparam.families.links import IDENTITY, Link
from pymc_reparam.priors.prior import Prior

type Arguments = Mapping[str, Tensor]
"""A family's parameters and row columns (such as ``"trials"``) by name."""


@dataclass(frozen=True)
class Support:
    """The interval of values that an outcome can take."""

    description: str
    lower: float = -np.inf
    upper: float = np.inf
    includes_lower: bool = False
    is_discrete: bool = False
    remedy: str = ""

    def contains_values(self, values: Any) -> Any:
        """Test each element of an array or a tensor."""
        is_above = values >= self.lower if self.includes_lower else values > self.lower
        return is_above & (values < self.upper)


REAL = Support("finite")
POSITIVE = Support(
    "positive",
    lower=0,
    remedy="If zeros are real outcomes, use family='hurdle_gamma' or 'hurdle_lognormal'.",
)
NON_NEGATIVE = Support(
    "0 or more", lower=0, includes_lower=True, remedy="For signed values use family='gaussian'."
)
UNIT_INTERVAL = Support(
    "strictly between 0 and 1",
    lower=0,
    upper=1,
    remedy="Divide percentages by 100. For events out of trials, which can reach 0 and 1, use "
    "family='beta_binomial' with trials=.",
)
COUNT = Support("a whole number of 0 or more", lower=0, includes_lower=True, is_discrete=True)
BINARY = Support("0 or 1", lower=0, upper=2, includes_lower=True, is_discrete=True)


@dataclass(frozen=True)
class Parameter:
    """A scalar parameter of a family, which ``formulas=`` can replace by a linear predictor."""

    link: Link
    """The link of that linear predictor."""
    prior: Prior
    """The default prior of the scalar. If it is standardized, the parameter has outcome units."""
    typical_value: float = 1.0
    """The centre of the default prior of the linear predictor, before the link."""
    lower_bound: float = 0.0
    """The constant that is added to the scalar under its default prior."""
    upper_bound: float = np.inf

    @property
    def has_outcome_units(self) -> bool:
        return self.prior.on == "standardized"


@dataclass(frozen=True)
class VectorParameter:
    """A vector parameter, whose unconstrained form is whitened with the coefficients."""

    coords: Mapping[str, list[Any]]
    """The dimensions and labels of the constrained value."""
    size: int
    """The length of the unconstrained vector."""
    constrain: Callable[[Tensor], Tensor]
    prior: Prior
    """The default prior of the unconstrained elements, which are independent."""
    prior_key: str
    """The key of ``priors=`` that replaces `prior`."""
    compute_start: Callable[[Rows], Array]
    """Estimate the unconstrained vector roughly, for a model with only an intercept."""


@dataclass(frozen=True)
class Family:
    """An outcome distribution, configured for one model.

    A subclass states the support, the links and the parameters, and implements `compute_logp`
    and `build_distribution`. Every method that takes `eta` works row by row on tensors: `eta` is
    the main linear predictor, and `arguments` holds everything else that the density reads.
    """

    name: str
    link: Link
    roles: tuple[str, ...] = ()
    """The column arguments that the model uses, such as ``"standard_error"``."""
    formula_parameters: tuple[str, ...] = ()
    """The parameters that are named in ``formulas=``."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """The plain data that `learn_state` returned for the training table."""

    support: ClassVar[Support] = REAL
    links: ClassVar[tuple[Link, ...]] = ()
    """The links that are allowed besides the default."""
    accepted_roles: ClassVar[tuple[str, ...]] = ("weights", "offset")
    mean_name: ClassVar[str] = "mean"
    """The name of the expected outcome, as in ``risk_difference``."""
    has_trials: ClassVar[bool] = False
    is_heavy_tailed: ClassVar[bool] = False
    """Whether rows can be treated as outliers, so that the posterior can have several modes."""
    has_proportional_mean: ClassVar[bool] = True
    """Whether the expected outcome is proportional to ``exposure=``, if that is given."""
    predicts_hazard: ClassVar[bool] = False
    """Whether the predictor is a log hazard, so that a larger one means a smaller outcome."""
    intercept_parameter: ClassVar[str | None] = None
    """The vector parameter that absorbs the intercept, which is then absent from ``beta``.

    The intercept is minus its element ``state["anchor"]``.
    """

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The scalar parameters by name, including those that have a linear predictor."""
        return {}

    @property
    def vector_parameters(self) -> dict[str, VectorParameter]:
        return {}

    @property
    def categories(self) -> list[Any] | None:
        """The labels of an outcome that is coded 0, 1, 2 and so on; None for a number."""
        return self.state.get("categories")

    @property
    def category_predictors(self) -> dict[str | None, Any]:
        """The category of each linear predictor that uses the main formula, if there are several.

        The key None is the main predictor.
        """
        return {}

    @cached_property
    def predictor_links(self) -> dict[str, Link]:
        """The link of each linear predictor other than the main one."""
        links = {name: IDENTITY for name in self.category_predictors if name is not None}
        return links | {name: self.parameters[name].link for name in self.formula_parameters}

    @cached_property
    def scalar_parameters(self) -> dict[str, Parameter]:
        """The parameters that have one value for all rows."""
        return {n: p for n, p in self.parameters.items() if n not in self.formula_parameters}

    @property
    def value_names(self) -> list[str]:
        """The keys of the values from which `get_family_arguments` computes the arguments."""
        coefficients = map(names.get_standardized_coefficients_name, self.predictor_links)
        return [*self.scalar_parameters, *coefficients, *self.vector_parameters]

    @property
    def is_continuous(self) -> bool:
        return not self.support.is_discrete

    @property
    def has_outcome_units(self) -> bool:
        """Whether the main linear predictor is a location in the units of the outcome."""
        return self.link is IDENTITY

    @property
    def is_quadratic(self) -> bool:
        """Whether the likelihood depends on the rows only through one weighted sum of squares."""
        return False

    @property
    def has_additive_counts(self) -> bool:
        """Whether rows with equal predictors enter only by their total count and exposure."""
        return False

    @property
    def has_native_density(self) -> bool:
        """Whether PyMC's density of `build_distribution` is as accurate as `compute_logp`."""
        return False

    @property
    def is_log_concave(self) -> bool:
        """Whether the likelihood is log-concave in the coefficients, given the scalars."""
        return not self.formula_parameters

    @property
    def contrast_name(self) -> str:
        """The name of a difference of linear predictors."""
        return {
            "identity": f"{self.mean_name}_difference",
            "logit": "lor",
            "log": f"log_{self.ratio_name}",
        }.get(self.link.name, f"{self.link.name}_difference")

    @property
    def ratio_name(self) -> str | None:
        """The name of the exponential of that difference, where it has a meaning."""
        return {"logit": "odds_ratio", "log": f"{self.mean_name}_ratio"}.get(self.link.name)

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute the log density of each row's outcome, which must be in the support."""
        raise NotImplementedError

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Build a random variable that draws one outcome for each row."""
        raise NotImplementedError

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute each row's expected outcome, for one trial."""
        return self.link.inverse(eta)

    def compute_probabilities(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute each row's probability of each of `categories`, along a new last axis."""
        raise ValueError(f"family={self.name!r} has no categories.")

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute log P(Y <= outcome) for each row."""
        raise ValueError(f"family={self.name!r} has no distribution function.")

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute log P(Y > outcome) for each row."""
        raise ValueError(f"family={self.name!r} has no survival function.")

    def compute_log_interval(
        self, lower: Tensor, upper: Tensor, eta: Tensor, arguments: Arguments
    ) -> Tensor:
        """Compute log P(lower < Y <= upper) from the tail in which it does not cancel."""
        cdfs = [self.compute_log_cdf(x, eta, arguments) for x in (upper, lower)]
        survivals = [self.compute_log_survival(x, eta, arguments) for x in (lower, upper)]
        is_lower_tail = cdfs[0] < survivals[0]
        return subtract_logs(*(pt.switch(is_lower_tail, *pair) for pair in zip(cdfs, survivals)))

    def compute_support_mask(self, outcome: Any, arguments: Arguments) -> Any:
        """Test whether each row's outcome is possible."""
        is_possible = self.support.contains_values(outcome)
        return is_possible & (outcome <= arguments["trials"]) if self.has_trials else is_possible

    def compute_effective_sd(self, values: Mapping[str, Tensor]) -> Tensor:
        """Compute the sd of a Gaussian outcome with equal Fisher information about `eta`.

        It is 1 for a family whose information is not proportional to a scalar parameter.
        """
        return 1.0

    def learn_state(self, name: str, table: Table, rows: Rows) -> dict[str, Any]:
        """Learn plain data, such as the categories, from the training table.

        `table` holds the outcome as the column `name`; `rows` has no outcome yet.
        """
        return {}

    def encode_outcome(self, name: str, column: Column, table: Table) -> Array:
        """Convert the outcome column to numbers, or raise if a value is outside the support."""
        values = Table({name: column}, table.labels).get_numbers(name)
        if self.support.is_discrete:
            return table.validate_counts(name, values)
        if (is_outside := ~self.support.contains_values(values)).any():
            raise ValueError(
                f"outcome {name!r} must be {self.support.description} for family={self.name!r}, "
                f"but has {format_values(values[is_outside][:3])} in "
                f"{table.format_rows(is_outside)}. {self.support.remedy}"
            )
        return values

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        """Estimate the intercept of a model with no other terms, net of the offset.

        The key None is the main predictor. A missing parameter takes its `typical_value`.
        """
        raise NotImplementedError

    def select_informative_rows(self, rows: Rows) -> Array | None:
        """Mark the rows whose density depends on the main predictor; None if all do."""
        return None

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        """List the conditions that the check for separation tests."""
        return []

    def list_notes(self, rows: Rows) -> list[str]:
        """Describe what the outcome leaves to the priors of the family's own parameters."""
        return []


@dataclass(frozen=True)
class PredictorBounds:
    """The rows whose density tends to zero as a linear predictor tends to either infinity."""

    parameter: str | None
    """The predictor; None is the main one."""
    below: Array
    above: Array
    intervals: Array | None = None
    """If the predictor lies between thresholds that can move, the index of each row's interval."""


def subtract_logs(larger: Tensor, smaller: Tensor) -> Tensor:
    """Compute log(exp(larger) - exp(smaller)), with a finite gradient however far apart."""
    return larger + pt.log1mexp(pt.maximum(smaller - larger, -700.0))


def compute_log_baseline(rows: Rows, minimum_total: float = 0.0) -> float:
    """Compute the log of the total outcome over the total of exp(offset), without overflow."""
    weights, offset = rows.get_or_default("weights"), rows.get_or_default("offset")
    exposure = weights @ np.exp(offset - offset.max())
    return float(np.log(max(weights @ rows.outcome, minimum_total) / exposure) - offset.max())


def compute_probability_baseline(link: Link, events: float, rows: Rows) -> float:
    """Compute the link of the proportion `events` / `rows.counts`, less the mean offset."""
    total = rows.counts.sum()
    proportion = np.clip(events, 0.5, total - 0.5) / total
    return float(link.forward(proportion) - rows.counts @ rows.get_or_default("offset") / total)
