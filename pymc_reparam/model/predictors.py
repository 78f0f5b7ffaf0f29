"""The linear predictors of a model: their designs, their scales and their baselines."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.censoring import Censored, estimate_true_moments
from pymc_reparam.families.links import IDENTITY, LOGIT, Link
from pymc_reparam.formula.design import Design, compute_location_scale, is_constant
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.model.encoder import Encoder
from pymc_reparam.priors.coefficients import OutcomeScale


@dataclass(frozen=True)
class Predictor:
    """The fixed part of one linear predictor."""

    parameter: str | None
    """None is the main predictor."""
    link: Link
    design: Design
    design_qr: DesignQR
    scale: OutcomeScale


def create_predictors(
    encoder: Encoder, rows: Rows, design_qr: DesignQR, centre: float, outcome_unit: float
) -> dict[str | None, Predictor]:
    """Describe each predictor; `design_qr` and the moments are those of the main one."""
    family = encoder.response.family
    baselines, predictors = family.compute_baselines(rows), {}
    for name in (None, *family.predictor_links):
        link, own_qr, own_centre, unit = family.link, design_qr, 0.0, 1.0
        design, matrix = encoder.get_design(name), rows.get_design(name)
        if name in family.formula_parameters:
            parameter = family.parameters[name]
            link, own_qr = (
                parameter.link,
                DesignQR.from_rows(design, replace(rows, design=matrix), 0.0),
            )
            typical = parameter.typical_value
            if parameter.has_outcome_units:
                own_centre = np.log(outcome_unit) if design.has_intercept else 0.0
                residual_sd = design_qr.residual_sd if family.has_outcome_units else 0.0
                typical = residual_sd if residual_sd > 1e-9 * outcome_unit else outcome_unit
            baselines.setdefault(name, float(link.forward(np.array(typical))))
        elif family.has_outcome_units:
            own_centre, unit = centre, outcome_unit
        baseline = _compute_baseline(baselines[name], link, design, matrix, rows.counts, own_qr)
        scale = OutcomeScale(float(own_centre), unit, baseline)
        predictors[name] = Predictor(name, link, design, own_qr, scale)
    return predictors


def compute_outcome_moments(encoder: Encoder, rows: Rows) -> tuple[float, float]:
    """Compute the centre of the main predictor's scale, and the sd of a continuous outcome."""
    family = encoder.response.family
    if not family.is_continuous:
        return 0.0, 1.0
    outcome = rows.outcome
    if family.has_outcome_units:
        outcome = outcome - rows.get_or_default("offset")
    standard_errors = rows.auxiliary.get("standard_error")
    if standard_errors is None and is_constant(outcome, rows.counts):
        raise ValueError(
            f"outcome {encoder.response.outcome.text!r} is constant at {outcome[0]:.6g}; a "
            f"{family.name} model needs at least two different values."
        )
    is_centred = encoder.design.has_intercept or not family.has_outcome_units
    centre, unit = compute_location_scale(outcome, rows.counts, is_centred)
    if isinstance(family, Censored) and family.has_outcome_units:
        mean, sd = estimate_true_moments(rows)
        centre, unit = (mean, sd) if is_centred else (0.0, float(np.hypot(mean, sd)))
    if standard_errors is not None:
        # Estimates that agree by chance must not make the priors narrower than their errors.
        unit = max(unit, float(np.sqrt(np.average(standard_errors**2, weights=rows.counts))))
    return centre * family.has_outcome_units, unit


def _compute_baseline(
    intercept: float, link: Link, design: Design, matrix: Array, counts: Array, design_qr: DesignQR
) -> Array:
    """Compute the standardized coefficients at which the default prior is centred."""
    size = len(design.names)
    if design.has_intercept:
        return intercept * np.eye(size)[0]
    if link is IDENTITY or link is LOGIT:
        return np.zeros(size)
    # The columns of 0 + g sum to an intercept, which must follow the unit of outcome or exposure.
    means = counts @ matrix / design_qr.total_count
    constant = design_qr.solve_coefficients(np.linalg.lstsq(design_qr.factor.T, means)[0])
    return intercept * constant if np.allclose(matrix @ constant, 1) else np.zeros(size)
