"""Families of times to an event: Weibull, exponential, lognormal and Cox."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table, factorize_column
from pymc_reparam.families.baseline_hazard import SplineHazard, select_knots
from pymc_reparam.families.censoring import (
    CENSORING_ROLES,
    ENTRY,
    UPPER,
    Censoring,
    get_censoring,
)
from pymc_reparam.families.continuous import LogNormal
from pymc_reparam.families.family import (
    POSITIVE,
    Arguments,
    Family,
    Parameter,
    VectorParameter,
    subtract_logs,
)
from pymc_reparam.families.links import (
    LOG,
    WIDE_LOG,
    compute_cloglog_log_probability,
    compute_normal_log_cdf,
)
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.priors.prior import Prior

STRATUM, BASELINE_HAZARD = "stratum", "baseline_hazard"
MAX_STRATA, MIN_EVENTS = 50, 5
LOG_TIME = replace(WIDE_LOG, intercept_sd=5.0)
"""The log link of a time. With few events, the typical time lies far beyond the observed ones."""

_SHAPE = Parameter(LOG, Prior("LogNormal", mu=0, sigma=1.5))
_FLOAT_LIMITS = np.finfo(float)


class SurvivalFamily(Family):
    """A distribution of positive times, which has a survival curve and allows delayed entry."""

    support = replace(
        POSITIVE,
        remedy="For an event on the first day, use half a day, or give the interval that holds it "
        "with upper=. Remove rows without follow-up. If zeros are real measurements, use "
        "family='hurdle_lognormal'.",
    )
    accepted_roles = ("weights", "offset", *CENSORING_ROLES, "strata")

    @property
    def ratio_name(self) -> str:
        return "hazard_ratio" if self.predicts_hazard else "time_ratio"

    def compute_restricted_mean(self, horizon: float, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute each row's expected min(time, `horizon`), the area under its survival curve."""
        raise NotImplementedError

    def compute_log_relative_hazard(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute the part of each row's log hazard that does not depend on time."""
        raise ValueError(
            f"the hazards of this {self.name} model are not proportional, so it has no constant "
            f"hazard ratio. Use scale='time_ratio' or 'rmst_difference', or family='cox'."
        )

    def invert_log_survival(self, value: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute the time at which each row's log survival probability equals `value`."""
        raise NotImplementedError

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        log_survival = -pm.Exponential.dist(pt.ones_like(eta))
        if ENTRY in arguments:
            log_survival += self.compute_log_survival(arguments[ENTRY], eta, arguments)
        time = self.invert_log_survival(log_survival, eta, arguments)
        # Under a wide prior a draw can underflow or overflow, which is outside the support.
        return pt.clip(time, _FLOAT_LIMITS.tiny, _FLOAT_LIMITS.max)

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        """Estimate the intercept from the number of events per unit of time at risk."""
        times, event_counts = estimate_event_times(rows)
        time_at_risk = rows.counts @ (times - rows.auxiliary.get(ENTRY, 0.0))
        log_rate = np.log(max(event_counts.sum(), 0.5) / time_at_risk)
        offset = np.average(rows.get_or_default("offset"), weights=rows.counts)
        return {None: float((log_rate if self.predicts_hazard else -log_rate) - offset)}

    def list_notes(self, rows: Rows) -> list[str]:
        is_exact = get_censoring(rows) == Censoring.EXACT
        distinct_count = len(np.unique(rows.outcome[is_exact]))
        if not 0 < distinct_count <= min(12, rows.counts[is_exact].sum() / 5):
            return []
        source = "prior" if self.predicts_hazard else f"form of family={self.name!r}"
        return [
            f"Heavy ties: the event times take only {distinct_count} distinct values, so the "
            f"baseline hazard between them rests on the {source}. If the times are rounded, give "
            f"their intervals with upper=."
        ]


def estimate_event_times(rows: Rows) -> tuple[Array, Array]:
    """Return each row's time, or the midpoint of its interval, and its number of events."""
    codes = get_censoring(rows)
    lower = np.where(codes == Censoring.LEFT, 0.0, rows.outcome)
    times = (lower + rows.auxiliary.get(UPPER, rows.outcome)) / 2
    return times, rows.counts * (codes != Censoring.RIGHT)


def learn_strata(table: Table, name: str, rows: Rows) -> list[Any]:
    """List the levels of the column `name`, if each can support a baseline hazard of its own.

    With few events per stratum, estimating every baseline biases the coefficients away from zero
    (the incidental parameter problem).
    """
    levels, event_count = (
        factorize_column(table.columns[name])[0],
        estimate_event_times(rows)[1].sum(),
    )
    if len(levels) > MAX_STRATA or (len(levels) > 4 and event_count < MIN_EVENTS * len(levels)):
        raise ValueError(
            f"strata {name!r} has {len(levels):,} levels for {event_count:,.0f} events; the limit "
            f"is {MAX_STRATA} levels, with {MIN_EVENTS} events per level on average. Merge levels, "
            f"or give them a frailty with (1 | {name})."
        )
    return levels


class HazardFamily(SurvivalFamily):
    """A family whose log survival is a cumulative hazard, and so is accurate in both tails."""

    def compute_log_interval(
        self, lower: Tensor, upper: Tensor, eta: Tensor, arguments: Arguments
    ) -> Tensor:
        return subtract_logs(
            *(self.compute_log_survival(x, eta, arguments) for x in (lower, upper))
        )


class Weibull(HazardFamily):
    """Survival exp(-(time / exp(eta)) ** shape), as in R's survreg, whose scale is 1 / shape."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {"shape": _SHAPE}

    def _compute_log_cumulative(self, time: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return arguments.get("shape", 1.0) * (pt.log(time) - eta)

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        log_cumulative = self._compute_log_cumulative(outcome, eta, arguments)
        log_slope = pt.log(arguments.get("shape", 1.0)) - pt.log(outcome)
        return log_slope + log_cumulative - pt.exp(log_cumulative)

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return -pt.exp(self._compute_log_cumulative(outcome, eta, arguments))

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        log_cumulative = self._compute_log_cumulative(outcome, eta, arguments)
        return compute_cloglog_log_probability(log_cumulative)

    def invert_log_survival(self, value: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return pt.exp(eta + pt.log(-value) / arguments.get("shape", 1.0))

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return pt.exp(eta + pt.gammaln(1 + 1 / arguments.get("shape", np.float64(1))))

    def compute_restricted_mean(self, horizon: float, eta: Tensor, arguments: Arguments) -> Tensor:
        shape = arguments.get("shape", np.float64(1))
        log_cumulative = self._compute_log_cumulative(np.float64(horizon), eta, arguments)
        fraction = pt.gammainc(1 / shape, pt.exp(log_cumulative))
        area = pt.exp(eta + pt.gammaln(1 + 1 / shape) + pt.log(fraction))
        # The fraction underflows only where survival to the horizon is practically certain.
        return pt.switch((log_cumulative < -40) | (fraction < 1e-300), horizon, area)

    def compute_log_relative_hazard(self, eta: Tensor, arguments: Arguments) -> Tensor:
        if self.formula_parameters:
            return super().compute_log_relative_hazard(eta, arguments)
        return -arguments.get("shape", 1.0) * eta

    def compute_effective_sd(self, values: Mapping[str, Tensor]) -> Tensor:
        return 1 / values["shape"] if "shape" in self.scalar_parameters else 1.0


class Exponential(Weibull):
    """A constant hazard exp(-eta): the Weibull family with shape 1."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {}


class LogNormalTime(SurvivalFamily, LogNormal):
    """The lognormal family as an accelerated failure time model."""

    def invert_log_survival(self, value: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        quantile = np.sqrt(2) * pt.erfcinv(2 * pt.exp(pt.maximum(value, -700.0)))
        time = pt.exp(eta + arguments["sigma"] * quantile)
        # An entry time beyond 37 sds has a survival probability below the range of float64.
        return pt.maximum(time, arguments.get(ENTRY, 0.0))

    def compute_restricted_mean(self, horizon: float, eta: Tensor, arguments: Arguments) -> Tensor:
        sigma = arguments["sigma"]
        z = (np.log(horizon) - eta) / sigma
        before = pt.exp(eta + sigma**2 / 2 + compute_normal_log_cdf(z - sigma))
        return before + horizon * pt.exp(compute_normal_log_cdf(-z))

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        return LogNormal.compute_baselines(self, rows)


class Cox(HazardFamily):
    """Proportional hazards exp(eta) * h(time), where h is a spline with a geometric mean near 1.

    The intercept is the log of a typical hazard per unit of time. The prior of h is a smooth
    random walk on its log weights, and so does not depend on that unit.
    """

    predicts_hazard = True

    @cached_property
    def baseline(self) -> SplineHazard:
        return SplineHazard(self.state["knots"])

    def learn_state(self, name: str, table: Table, rows: Rows) -> dict[str, Any]:
        times, event_counts = estimate_event_times(rows)
        entries = rows.auxiliary.get(ENTRY, np.zeros(len(rows)))
        strata = rows.auxiliary.get(STRATUM, np.zeros(len(rows), int))
        knots = []
        for stratum in range(strata.max() + 1):
            index = np.flatnonzero((strata == stratum) & (rows.counts > 0))
            index = index if len(index) else np.flatnonzero(rows.counts)
            origin = entries[index].min()
            knots.append(
                select_knots(times[index], rows.counts[index], event_counts[index], origin)
            )
        return {"knots": knots}

    @cached_property
    def vector_parameters(self) -> dict[str, VectorParameter]:
        if "knots" not in self.state:
            return {}
        from_innovations = self.baseline.from_innovations
        prefixes = [f"{x}: " for x in self.state.get("strata", ())]
        labels = [
            f"{prefix}{index + 1}"
            for prefix, size in zip(prefixes or [""], self.baseline.basis_sizes)
            for index in range(size)
        ]
        weights = VectorParameter(
            coords={"baseline_basis": labels},
            size=from_innovations.shape[1],
            constrain=lambda free: pt.exp(create_data_constant(from_innovations) @ free),
            prior=Prior("Normal", mu=0, sigma=1),
            prior_key="baseline_innovations",
            compute_start=lambda rows: np.zeros(from_innovations.shape[1]),
        )
        return {BASELINE_HAZARD: weights}

    @staticmethod
    def _get_spline_arguments(arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        stratum = pt.as_tensor(arguments[STRATUM]) if STRATUM in arguments else None
        return pt.as_tensor(arguments[BASELINE_HAZARD]), stratum

    def _compute_cumulative(self, time: Tensor, arguments: Arguments) -> Tensor:
        spline_arguments = self._get_spline_arguments(arguments)
        return self.baseline.compute_cumulative(pt.as_tensor(time), *spline_arguments)

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        outcome = pt.as_tensor(outcome)
        hazard = self.baseline.compute_hazard(outcome, *self._get_spline_arguments(arguments))
        return pt.log(hazard) + eta + self.compute_log_survival(outcome, eta, arguments)

    def compute_log_survival(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        return -pt.exp(eta) * self._compute_cumulative(outcome, arguments)

    def compute_log_cdf(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        log_cumulative = eta + pt.log(self._compute_cumulative(outcome, arguments))
        return compute_cloglog_log_probability(log_cumulative)

    def invert_log_survival(self, value: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        target = -value * pt.exp(-eta)
        return self.baseline.invert_cumulative(target, *self._get_spline_arguments(arguments))

    def compute_restricted_mean(self, horizon: float, eta: Tensor, arguments: Arguments) -> Tensor:
        spline_arguments = self._get_spline_arguments(arguments)
        return self.baseline.integrate_survival(horizon, pt.exp(eta), *spline_arguments)

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return self.compute_restricted_mean(np.inf, eta, arguments)

    def compute_log_relative_hazard(self, eta: Tensor, arguments: Arguments) -> Tensor:
        return eta
