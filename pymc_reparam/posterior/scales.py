"""The scales that a contrast can be reported on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.errors import create_unknown_name_error, format_values
from pymc_reparam.families.continuous import LogNormal
from pymc_reparam.families.family import Arguments, Family
from pymc_reparam.families.survival import SurvivalFamily
from pymc_reparam.posterior.evaluation import Quantity

HORIZON_SCALES = ("survival_difference", "rmst_difference")
EXPOSURE = "exposure"
"""The key of the exposure in `Rows.auxiliary`, for rows whose rate depends on it."""
_INTEGRAL_COST = 40


@dataclass(frozen=True)
class Scale:
    """A contrast is `compare` of two cells' `transform(mean of quantity)`, or exp of that."""

    name: str
    quantity: Quantity
    uses_rows: bool
    """Whether a cell's mean is over the fitted rows, and not over the reference grid."""
    transform: Callable[[Array], Array] = np.asarray
    compare: Callable[[Array, Array], Array] = np.subtract
    is_ratio: bool = False
    is_predictor: bool = False
    """Whether `quantity` is the linear predictor."""
    is_conditional: bool = False
    """Whether the contrast compares rows with equal covariates, even if it averages over rows."""
    sign: int = 1
    """-1 if a larger contrast means a smaller outcome, as a larger hazard means a shorter time."""
    centre: float = 0.0
    """The value of `compare` for two equal cells."""
    cost: float = 1
    """The cost of evaluating `quantity`, relative to an inverse link."""
    categories: tuple[Any, ...] = ()
    """The outcome's categories, if there is one contrast for each."""

    @property
    def marginal(self) -> bool:
        return self.uses_rows and not self.is_conditional


def resolve_scale(
    name: str, family: Family, marginal: bool | None, horizon: float | None = None
) -> Scale:
    """Look up a scale. Unless `marginal` is given, those of the outcome use the fitted rows."""
    link_scale = _create_link_scale(family, bool(marginal))
    scales = [link_scale]
    if family.ratio_name is not None:
        scales.append(replace(link_scale, name=family.ratio_name, is_ratio=True))
    scales += _create_outcome_scales(family, marginal is not False)
    if isinstance(family, SurvivalFamily):
        hazard = replace(link_scale, quantity=_compute_log_hazard, is_predictor=False, sign=-1)
        scales.append(replace(hazard, name="hazard_ratio", is_ratio=True))
        time = _validate_horizon(horizon, name) if name in HORIZON_SCALES else np.nan
        scales.append(Scale("survival_difference", _SurvivalAtHorizon(time), marginal is not False))
        scales.append(
            Scale(
                "rmst_difference", _RestrictedMean(time), marginal is not False, cost=_INTEGRAL_COST
            )
        )
    known = {"link": link_scale}
    for scale in scales:
        known.setdefault(scale.name, scale)
    if not isinstance(name, str) or name not in known:
        kind = f"scale for family={family.name!r}, under the {family.link.name} link,"
        raise create_unknown_name_error(kind, name, known)
    if horizon is not None and name not in HORIZON_SCALES:
        raise ValueError(
            f"horizon= is for the scales {format_values(HORIZON_SCALES)}, not {name!r}."
        )
    return known[name]


def _validate_horizon(horizon: Any, scale_name: str) -> float:
    if (
        isinstance(horizon, bool)
        or not isinstance(horizon, Real)
        or not 0 < float(horizon) < np.inf
    ):
        raise ValueError(
            f"scale={scale_name!r} needs horizon=, one positive time in the units of the outcome; "
            f"got {horizon!r}."
        )
    return float(horizon)


def is_time_to_event(family: Family) -> bool:
    """Whether the outcome is a time. A lognormal one is only with status= or entry=."""
    has_follow_up = not {"status", "entry"}.isdisjoint(family.roles)
    return isinstance(family, SurvivalFamily) and (
        has_follow_up or not isinstance(family, LogNormal)
    )


def compute_survival(family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
    """Compute each row's probability of surviving beyond the time in `rows.outcome`."""
    return pt.exp(family.compute_log_survival(rows.outcome, eta, arguments))


def repeat_at_times(rows: Rows, times: Array) -> Rows:
    """Repeat each row once for each of `times`, which becomes its outcome."""
    repeated = rows.take_rows(np.repeat(np.arange(len(rows)), len(times)))
    return replace(repeated, outcome=np.tile(times, len(rows)))


@dataclass(frozen=True)
class _SurvivalAtHorizon:
    horizon: float

    def __call__(self, family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
        times = pt.constant(np.full(rows.design.type.shape[0], self.horizon))
        return compute_survival(family, eta, arguments, replace(rows, outcome=times))


@dataclass(frozen=True)
class _RestrictedMean:
    horizon: float

    def __call__(self, family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
        assert isinstance(family, SurvivalFamily)
        return family.compute_restricted_mean(self.horizon, eta, arguments)


def _compute_log_hazard(family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
    assert isinstance(family, SurvivalFamily)
    return family.compute_log_relative_hazard(eta, arguments)


def create_outcome_scale(family: Family, uses_rows: bool = True) -> Scale:
    """Create the difference in the expected outcome, or in the probability of each category."""
    if family.categories is None:
        quantity = _compute_mean
        cost = _INTEGRAL_COST if family.predicts_hazard else 1
        return Scale(f"{family.mean_name}_difference", quantity, uses_rows, cost=cost)
    quantity = _compute_probabilities
    categories = tuple(family.categories)
    return Scale(
        "risk_difference", quantity, uses_rows, cost=2 * len(categories), categories=categories
    )


def compute_predictors(family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
    """Return the linear predictor, or stack those of all categories along a last axis."""
    if not family.category_predictors:
        return eta
    return pt.stack([arguments[name] if name else eta for name in family.category_predictors], -1)


def has_mean_link(family: Family) -> bool:
    """Whether the linear predictor is the link of the expected outcome."""
    return type(family).compute_mean is Family.compute_mean


def _create_link_scale(family: Family, uses_rows: bool) -> Scale:
    name, categories = family.contrast_name, tuple(family.category_predictors.values())
    outcome = replace(create_outcome_scale(family), name=name, categories=categories)
    if uses_rows and has_mean_link(family):
        return replace(outcome, transform=family.link.forward)
    if uses_rows and categories:
        return replace(outcome, transform=lambda p: np.log(p[..., 1:] / p[..., :1]))
    # A mixture of rows has no proportional odds or hazards, so the rows' own effects are averaged.
    quantity = compute_predictors
    return Scale(
        name,
        quantity,
        uses_rows,
        is_predictor=True,
        is_conditional=True,
        sign=-1 if family.predicts_hazard else 1,
        categories=categories,
    )


def _create_outcome_scales(family: Family, uses_rows: bool) -> list[Scale]:
    difference = create_outcome_scale(family, uses_rows)
    scales = [difference]
    if family.support.lower >= 0:
        name = difference.name.replace("difference", "ratio")
        scales.append(replace(difference, name=name, transform=np.log, is_ratio=True))
    if family.categories is not None and not family.category_predictors:
        win = replace(difference, compare=_compute_win_probability, centre=0.5, categories=())
        scales.append(replace(win, name="win_probability"))
        scales.append(Scale("mean_difference", _compute_mean, uses_rows))
    return scales


def _compute_mean(family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
    """Compute the expected outcome, per unit of exposure if the model has one."""
    if (exposure := rows.auxiliary.get(EXPOSURE)) is None:
        return family.compute_mean(eta, arguments)
    return family.compute_mean(eta + pt.log(exposure), arguments) / exposure


def _compute_probabilities(family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
    return family.compute_probabilities(eta, arguments)


def _compute_win_probability(arm: Array, baseline: Array) -> Array:
    """Compute P(arm > baseline) + P(arm = baseline) / 2 from the categories' probabilities."""
    return (arm * (baseline.cumsum(axis=-1) - baseline / 2)).sum(axis=-1, keepdims=True)
