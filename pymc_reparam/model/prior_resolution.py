"""Resolve ``priors=``, a builder's presets and the defaults into the prior of every parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pymc_reparam import names
from pymc_reparam.data.rows import Rows
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.families.family import Family
from pymc_reparam.formula.design import ROUNDING
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.formula.groups import Grouping
from pymc_reparam.model.encoder import Encoder
from pymc_reparam.model.predictors import Predictor
from pymc_reparam.model.request import Request
from pymc_reparam.priors.coefficients import (
    Affine,
    Block,
    CoefficientPrior,
    create_coefficient_prior,
    list_term_keys,
    normalize_key,
)
from pymc_reparam.priors.hyperparameters import (
    GroupPrior,
    Hyperparameter,
    list_nested_hyperparameters,
    validate_positive_prior,
)
from pymc_reparam.priors.prior import Prior


@dataclass(frozen=True)
class ResolvedPriors:
    coefficients: CoefficientPrior
    hyperparameters: tuple[Hyperparameter, ...]
    group_priors: tuple[GroupPrior, ...]


def resolve_priors(
    request: Request,
    encoder: Encoder,
    rows: Rows,
    predictors: Mapping[str | None, Predictor],
    outcome_unit: float,
) -> ResolvedPriors:
    """Resolve every prior, and refuse those that leave sigma without a proper posterior."""
    family, main = encoder.response.family, predictors[None]
    presets, slope_sds = request.presets, {n: p.link.coefficient_sd for n, p in predictors.items()}
    if request.presets_in_outcome_sds:
        presets = {key: _rescale_prior(prior, main.scale.unit) for key, prior in presets.items()}
    min_sigma = 0.0
    if family.is_heavy_tailed:
        min_sigma = _compute_min_sigma(rows, main.design_qr, outcome_unit)
    if request.robust:
        correction = np.sqrt(1 - 1 / main.design_qr.total_count) if main.design.has_intercept else 1
        slope_sds[None] = 10 * correction
        presets = presets | {"sigma": Prior("Uniform", "standardized", lower=min_sigma, upper=1000)}

    reserved = [*family.scalar_parameters]
    reserved += [vector.prior_key for vector in family.vector_parameters.values()]
    for grouping in encoder.groupings:
        for alias in _list_grouping_aliases(grouping, family):
            reserved += [
                names.get_sd_name(alias),
                *[names.get_corr_name(alias)] * bool(grouping.pairs),
            ]
    smooth_keys = {name: _list_smooth_keys(p, request) for name, p in predictors.items()}
    reserved += [key for by_smooth in smooth_keys.values() for own in by_smooth for key in own]
    keys = {name: _list_keys(p, request, reserved) for name, p in predictors.items()}
    term_keys = [key for by_column in keys.values() for own in by_column for key in own]
    _validate_keys(request.priors, term_keys + reserved, family)

    layers = [
        {key: prior for key, prior in layer.items() if key not in reserved}
        for layer in (request.priors, presets)
    ]
    parts, smooth_sds = [], []
    for name, p in predictors.items():
        sds = [_create_smooth_sd(own, request.priors, p) for own in smooth_keys[name]]
        smooth_sds += sds
        parts.append(
            create_coefficient_prior(
                p.design,
                keys[name],
                layers,
                p.design_qr,
                p.scale,
                slope_sds[name],
                p.link.intercept_sd,
                {sd.name: sd.prior for sd in sds},
            )
        )
    priors = presets | request.priors
    coefficients = CoefficientPrior.stack_priors(parts + _create_vector_priors(family, priors))
    group_priors = tuple(
        GroupPrior.from_priors(
            grouping, _get_group_priors(grouping, family, priors), predictors[name].scale.unit
        )
        for grouping, name in zip(encoder.groupings, encoder.group_parameters)
    )
    fixed_blocks = [block for block in coefficients.blocks if not block.is_smooth]
    hyperparameters = [
        h for b in fixed_blocks for h in list_nested_hyperparameters(b.name, b.prior)
    ]
    hyperparameters += [
        h for sd in smooth_sds for h in (*list_nested_hyperparameters(sd.name, sd.prior), sd)
    ]
    hyperparameters += _create_family_hyperparameters(family, priors, outcome_unit, min_sigma)
    for prior in group_priors:
        hyperparameters += list_nested_hyperparameters(
            names.get_sd_name(prior.grouping.name), prior.sd
        )
    # The predictors of a categorical outcome share their nested priors.
    hyperparameters = list(dict.fromkeys(hyperparameters))
    _validate_sigma(encoder, rows, main, hyperparameters, parts[0])
    return ResolvedPriors(coefficients, tuple(hyperparameters), group_priors)


def _rescale_prior(prior: Prior, unit: float) -> Prior:
    """Multiply a variable whose location is `mu` and whose scale is `sigma` by `unit`."""
    if unit == 1:
        return prior
    parameters = prior.parameters
    for name in parameters.keys() & {"mu", "sigma"}:
        value = parameters[name]
        parameters[name] = _rescale_prior(value, unit) if name in prior.nested else value * unit
    return Prior(prior.name, prior.on, **parameters)


def _list_keys(predictor: Predictor, request: Request, reserved: list[str]) -> list[list[str]]:
    """List, for each column of the design, the keys that cover it, the most specific first."""
    columns = predictor.design.fixed_effects.columns
    if predictor.parameter not in request.formulas:
        return [list_term_keys(column, request.factors, reserved) for column in columns]
    name, keys = names.get_coefficients_name(predictor.parameter), []
    for column in columns:
        term = ":".join(variable.text for variable in column.term)
        keys.append([f"{name}[{column.name}]", *[f"{name}[{term}]", name] * bool(column.atoms)])
    return keys


def _list_smooth_keys(predictor: Predictor, request: Request) -> list[list[str]]:
    """List, for each smooth, the name of its sd and the key shared by all levels of ``by=``."""
    prefix = f"{predictor.parameter}_" * (predictor.parameter in request.formulas)
    return [
        [names.get_sd_name(names.sanitize_name(prefix + name)) for name in (x.name, x.shared_name)]
        for x in predictor.design.smooths
    ]


def _create_smooth_sd(
    keys: list[str], priors: Mapping[str, Prior], predictor: Predictor
) -> Hyperparameter:
    """Create a smoothing sd, by default with the prior sd of a slope as its prior mean."""
    stated = {normalize_key(key): prior for key, prior in priors.items()}
    default = Prior("Exponential", "standardized", lam=1 / predictor.link.coefficient_sd)
    prior = next((stated[key] for key in map(normalize_key, keys) if key in stated), default)
    validate_positive_prior(keys[0], prior)
    prior.validate_size(keys[0], 0)
    if prior.is_flat:
        raise ValueError(
            f"a flat prior on {keys[0]} can leave no proper posterior; use an Exponential."
        )
    unit = predictor.scale.unit if prior.on == "standardized" else 1.0
    return Hyperparameter(keys[0], prior, unit)


def _validate_keys(priors: Mapping[str, Prior], known: list[str], family: Family) -> None:
    accepted = set(map(normalize_key, known))
    first_keys: dict[tuple[str, ...], str] = {}
    for key in priors:
        normalized = normalize_key(key)
        if normalized not in accepted and key in family.vector_parameters:
            raise ValueError(
                f"priors[{key!r}] cannot be set directly. Use the key 'Intercept' for its "
                f"location, and {family.vector_parameters[key].prior_key!r} for the rest."
            )
        if normalized not in accepted and key in family.formula_parameters:
            name = names.get_coefficients_name(key)
            raise ValueError(
                f"priors[{key!r}] does not apply, since {key} has a formula. Use the keys "
                f"'{name}[Intercept]' and {name!r}."
            )
        if normalized not in accepted:
            raise create_unknown_name_error("key of priors", key, dict.fromkeys(known))
        if first_keys.setdefault(normalized, key) != key:
            raise ValueError(f"the keys {first_keys[normalized]!r} and {key!r} name the same term.")


def _list_grouping_aliases(grouping: Grouping, family: Family) -> list[str]:
    """List a grouping's name, after the name that covers it in every category, if there is one."""
    shared_name = names.sanitize_name(":".join(grouping.by))
    return [shared_name] * bool(family.category_predictors) + [grouping.name]


def _get_group_priors(
    grouping: Grouping, family: Family, priors: Mapping[str, Prior]
) -> dict[str, Prior]:
    return {
        get_key(grouping.name): priors[get_key(alias)]
        for alias in _list_grouping_aliases(grouping, family)
        for get_key in (names.get_sd_name, names.get_corr_name)
        if get_key(alias) in priors
    }


def _create_vector_priors(family: Family, priors: Mapping[str, Prior]) -> list[CoefficientPrior]:
    parts = []
    for vector in family.vector_parameters.values():
        if not vector.size:
            continue
        prior = priors.get(vector.prior_key, vector.prior)
        prior.validate_size(vector.prior_key, vector.size)
        if prior.is_flat:
            raise ValueError(
                f"a flat prior on {vector.prior_key} can leave no proper posterior; use a Normal."
            )
        block = Block(vector.prior_key, prior, np.arange(vector.size))
        parts.append(CoefficientPrior((block,), Affine(np.eye(vector.size), np.zeros(vector.size))))
    return parts


def _compute_min_sigma(rows: Rows, design_qr: DesignQR, unit: float) -> float:
    """Compute a bound far below the residuals; at zero, tied outcomes give an improper posterior.

    One gross outlier inflates the residual sd, but not the outcome's interquartile range.
    """
    outcome = rows.outcome - rows.get_or_default("offset")
    quartiles = np.quantile(outcome, [0.25, 0.75], weights=rows.counts, method="inverted_cdf")
    spread = min(design_qr.residual_sd, np.ptp(quartiles) or np.inf)
    return float(np.clip(spread / unit / 100, 1e-12, 1e-3))


def _create_family_hyperparameters(
    family: Family, priors: Mapping[str, Prior], outcome_unit: float, min_sigma: float
) -> list[Hyperparameter]:
    hyperparameters = []
    for name, parameter in family.scalar_parameters.items():
        prior, has_units = priors.get(name, parameter.prior), parameter.has_outcome_units
        validate_positive_prior(name, prior)
        prior.validate_size(name, 0)
        if prior.upper_bound > parameter.upper_bound:
            raise ValueError(
                f"{name} is at most {parameter.upper_bound:g}, but its prior {prior} allows larger "
                f"values. Use one such as Beta or Uniform."
            )
        if prior.is_flat and not has_units:
            raise ValueError(f"a flat prior on {name} leaves no proper posterior; use a Gamma.")
        floor = parameter.lower_bound
        if has_units and family.is_heavy_tailed:
            # This is added to sigma, so it must be too small to affect any summary.
            floor = max(1e-5 * min_sigma, 1e-12) * outcome_unit
        unit = outcome_unit if has_units and prior.on == "standardized" else 1.0
        hyperparameters += list_nested_hyperparameters(name, prior)
        hyperparameters.append(Hyperparameter(name, prior, unit, 0.0 if name in priors else floor))
    return hyperparameters


def _validate_sigma(
    encoder: Encoder,
    rows: Rows,
    main: Predictor,
    hyperparameters: list[Hyperparameter],
    coefficients: CoefficientPrior,
) -> None:
    """Refuse a model in which the posterior of sigma diverges at zero or at infinity."""
    family, design_qr = encoder.response.family, main.design_qr
    sigma = next((h for h in hyperparameters if h.name == "sigma"), None)
    if sigma is None:
        return
    name, flat_count = encoder.response.outcome.text, coefficients.get_prior_mask("is_flat").sum()
    if sigma.prior.is_flat and design_qr.total_count < flat_count + 2:
        raise ValueError(
            f"{design_qr.total_count:.0f} rows are too few for flat priors on sigma and "
            f"{flat_count} term(s); there is no proper posterior. Give sigma a proper prior."
        )
    magnitude = abs(main.scale.centre) + main.scale.unit
    if not family.has_outcome_units:
        if (informative := family.select_informative_rows(rows)) is not None:
            rows = rows.take_rows(informative)
        if (rows.outcome <= 0).any():
            return
        rows = replace(rows, outcome=main.link.forward(rows.outcome))
        design_qr, magnitude = (
            DesignQR.from_rows(main.design, rows, 0.0),
            1 + abs(rows.outcome).max(),
        )
    is_exact = design_qr.residual_sd <= 4 * ROUNDING * magnitude
    excludes_zero = (
        sigma.floor or sigma.prior.lower_bound or sigma.prior.name in ("LogNormal", "InverseGamma")
    )
    if is_exact and design_qr.total_count > design_qr.rank and not excludes_zero:
        raise ValueError(
            f"the predictors fit outcome {name!r} exactly, so sigma has no proper posterior. Leave "
            f"out the column that {name!r} was computed from, or give sigma a LogNormal prior."
        )
