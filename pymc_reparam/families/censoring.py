"""Censoring and delayed entry, for any family that has a log distribution function."""

from dataclasses import fields
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.family import Arguments, Family, PredictorBounds

CENSORING_ROLES = ("status", "upper", "entry")
CENSORING, UPPER, ENTRY = "censoring", "upper", "entry"
"""The keys of `Rows.auxiliary`: a `Censoring` code, the end of an interval, and the entry time."""


class Censoring(IntEnum):
    """How a row's true value Y relates to its stored outcome y, which is always finite."""

    EXACT = 0
    RIGHT = 1
    """Y > y."""
    LEFT = 2
    """Y <= y."""
    INTERVAL = 3
    """y < Y <= upper."""


def get_censoring(rows: Rows) -> Array:
    """Get the `Censoring` code of each row."""
    return rows.auxiliary.get(CENSORING, np.zeros(len(rows)))


def describe_censoring(rows: Rows) -> str:
    """Count the individuals with each `Censoring` code."""
    counts = np.bincount(get_censoring(rows).astype(int), rows.counts, len(Censoring))
    labels = ("observed exactly", "right-censored", "left-censored", "interval-censored")
    return ", ".join(f"{count:,.0f} {label}" for count, label in zip(counts, labels) if count)


def estimate_true_moments(rows: Rows) -> tuple[float, float]:
    """Estimate the mean and sd of the true values, net of the offset, as those of a Gaussian.

    Under heavy censoring the moments of the bounds would give priors that exclude the truth. A weak
    penalty toward those moments keeps the estimate finite if no value is observed exactly.
    """
    codes, offset, counts = get_censoring(rows), rows.get_or_default("offset"), rows.counts
    centre = np.average(rows.outcome - offset, weights=counts)
    unit = np.sqrt(np.average((rows.outcome - offset - centre) ** 2, weights=counts)) or 1.0
    lower = (rows.outcome - offset - centre) / unit
    upper = (rows.auxiliary.get(UPPER, rows.outcome) - offset - centre) / unit
    is_exact = codes == Censoring.EXACT
    bounds = np.array(
        [
            np.where(codes == Censoring.LEFT, -np.inf, lower),
            np.where(codes == Censoring.RIGHT, np.inf, upper),
        ]
    )[:, ~is_exact]

    def compute_loss(point: Array) -> float:
        mean, log_sd = point
        z = (bounds - mean) / np.exp(log_sd)
        # Reflect each interval into the lower tail, where the log CDF keeps its precision.
        smaller, larger = scipy.special.log_ndtr(np.where(z[0] > -z[1], -z[::-1], z))
        censored = larger + np.log(np.maximum(-np.expm1(smaller - larger), 1e-300))
        exact = -(((lower[is_exact] - mean) / np.exp(log_sd)) ** 2) / 2 - log_sd
        log_likelihood = counts[is_exact] @ exact + counts[~is_exact] @ censored
        return ((mean / 30) ** 2 / 2 + (log_sd / 2) ** 2 / 2 - log_likelihood) / counts.sum()

    result = scipy.optimize.minimize(
        compute_loss, np.zeros(2), method="L-BFGS-B", bounds=[(-1e3, 1e3), (-5, 7)], tol=1e-12
    )
    return float(centre + unit * result.x[0]), float(unit * np.exp(result.x[1]))


def add_censoring(family: Family) -> Family:
    """Return `family` with the likelihood of censored rows, if its roles call for it."""
    if set(family.roles).isdisjoint(CENSORING_ROLES):
        return family
    values = {field.name: getattr(family, field.name) for field in fields(family)}
    family_type: type = type(family)
    return _create_censored_type(family_type)(**values)


@cache
def _create_censored_type(family_type: type[Family]) -> type[Family]:
    return type(f"Censored{family_type.__name__}", (Censored, family_type), {})


class Censored(Family):
    """A mixin that replaces a family's density by the probability of what was observed.

    Draws and means remain those of the true values: the censoring process is not modelled.
    """

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        def compute_interval(lower: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
            return self.compute_log_interval(lower, arguments[UPPER], eta, arguments)

        functions: dict[Censoring, Any] = {
            Censoring.EXACT: super().compute_logp,
            Censoring.RIGHT: self.compute_log_survival,
        }
        if UPPER in self.roles:
            functions[Censoring.LEFT] = self.compute_log_cdf
            functions[Censoring.INTERVAL] = compute_interval
        # Each function sees only its own rows. A switch would evaluate all of them on every row,
        # and an overflow in an unselected branch would make the gradient NaN.
        codes, parts, indices = pt.as_tensor(arguments[CENSORING]), [], []
        for code, function in functions.items():
            [index] = pt.eq(codes, int(code)).nonzero()
            selected = self._select_arguments(arguments, index)
            parts.append(function(_select_rows(outcome, index), _select_rows(eta, index), selected))
            indices.append(index)
        order = pt.concatenate(indices)
        inverse = pt.zeros(codes.shape, "int64")[order].set(pt.arange(order.shape[0]))
        logp = pt.concatenate(parts, axis=-1)[..., inverse]
        if ENTRY not in arguments:
            return logp
        # The log of an entry time of 0 has no gradient, so those rows use their outcome instead.
        is_delayed = pt.as_tensor(arguments[ENTRY]) > 0
        entry = pt.switch(is_delayed, arguments[ENTRY], outcome)
        return logp - pt.switch(is_delayed, self.compute_log_survival(entry, eta, arguments), 0.0)

    def _select_arguments(self, arguments: Arguments, index: Tensor) -> Arguments:
        return {
            name: value if name in self.vector_parameters else _select_rows(value, index)
            for name, value in arguments.items()
        }

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        if self.has_outcome_units:
            return {None: estimate_true_moments(rows)[0]}
        return super().compute_baselines(rows)

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        codes = get_censoring(rows)
        has_lower, has_upper = codes != Censoring.LEFT, codes != Censoring.RIGHT
        if self.predicts_hazard:
            return [PredictorBounds(None, below=has_upper, above=has_lower)]
        return [PredictorBounds(None, below=has_lower, above=has_upper)]


def _select_rows(values: Any, index: Tensor) -> Tensor:
    """Select rows along the last axis, unless `values` is shared by all rows."""
    values = pt.as_tensor(values)
    return values[..., index] if values.ndim and not values.type.broadcastable[-1] else values
