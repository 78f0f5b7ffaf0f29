"""The terms of the log density, each written once."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_reparam import names
from pymc_reparam._typing import Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.family import Family
from pymc_reparam.formula.groups import Grouping
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.linalg.triangular import multiply_lower, sum_terms
from pymc_reparam.model.coordinates import Coordinates, HyperparameterValues, Parameters
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.hyperparameters import GroupPrior, Hyperparameter

type VariableFactory = Callable[[str, Tensor, tuple[str, ...]], Tensor]
"""Creates a free variable's value from its name, its distribution and its dimensions."""


def get_effect_dims(grouping: Grouping) -> tuple[str, ...]:
    return () if grouping.is_scalar else (f"{grouping.name}_effect",)


def get_pair_dims(grouping: Grouping) -> tuple[str, ...]:
    return (f"{grouping.name}_pair",)


def get_free_sd_name(prior: GroupPrior) -> str:
    """Get the name of the free sds, which differs from the reported one off the original scale."""
    name = names.get_sd_name(prior.grouping.name)
    return name if prior.sd.on == "original" else names.get_free_name(name, prior.sd.on)


def create_hyperparameters(
    spec: ModelSpec, excluded: Sequence[Hyperparameter], create_variable: VariableFactory
) -> HyperparameterValues:
    """Create every hyperparameter but the `excluded` ones, which are part of the coordinates."""
    values: dict[str, Tensor] = {}
    for hyperparameter in spec.hyperparameters:
        if hyperparameter not in excluded:
            name, free_name = hyperparameter.name, hyperparameter.free_name
            value = create_variable(
                free_name, hyperparameter.prior.build_distribution(name, values), ()
            )
            if free_name != name:
                floor, unit = map(create_data_constant, (hyperparameter.floor, hyperparameter.unit))
                value = floor + unit * value
            values[name] = value
    covariance_factors = []
    for prior in spec.group_priors:
        grouping, partials = prior.grouping, None
        size = None if grouping.is_scalar else grouping.size
        dist = prior.sd.build_distribution(names.get_sd_name(grouping.name), values, size=size)
        sds = create_variable(get_free_sd_name(prior), dist, get_effect_dims(grouping))
        if grouping.pairs:
            name = names.get_free_name(names.get_corr_name(grouping.name), names.PARTIAL)
            dist = pm.Beta.dist(prior.partial_shapes, prior.partial_shapes)
            partials = create_variable(name, dist, get_pair_dims(grouping))
        covariance_factors.append(prior.build_covariance_factor(sds, partials))
    return HyperparameterValues(values, covariance_factors)


def compute_latent_logp(
    spec: ModelSpec,
    means: Sequence[Hyperparameter],
    latent: Parameters,
    hyperparameters: HyperparameterValues,
) -> Tensor:
    """Compute the log prior of the coefficients, the pooled `means` and the deviations."""
    terms = [
        spec.coefficients.compute_logp(latent.theta, hyperparameters.values | latent.means).sum()
    ]
    terms += [pm.logp(m.prior.build_distribution(m.name, {}), latent.means[m.name]) for m in means]
    for g, deviations in latent.deviations.items():
        constant = np.log(2 * np.pi) * len(spec.group_priors[g].grouping.levels)
        terms += [-0.5 * (pt.sqr(deviation).sum() + constant) for deviation in deviations]
    return sum_terms(terms)


def draw_parameters(
    spec: ModelSpec, coordinates: Coordinates, hyperparameters: HyperparameterValues
) -> Parameters:
    """Build a prior draw of the parameters that the coordinates map to."""
    means = {mean.name: mean.prior.build_distribution(mean.name, {}) for mean in coordinates.means}
    prior = spec.coefficients
    theta = prior.concatenate_blocks(
        [block.build_distribution(hyperparameters.values | means) for block in prior.blocks]
    )
    deviations = {
        g: [pm.Normal.dist(size=len(grouping.levels)) for _ in range(grouping.size)]
        for g, grouping in enumerate(spec.encoder.groupings * coordinates.includes_groups)
    }
    return Parameters(theta, means, deviations)


def compute_group_effects(
    latent: Parameters, hyperparameters: HyperparameterValues
) -> list[list[Tensor]]:
    """Multiply each grouping's standard normal deviations by its covariance factor."""
    return [
        multiply_lower(hyperparameters.covariance_factors[g], columns)
        for g, columns in latent.deviations.items()
    ]


def get_row_arguments(rows: Rows) -> dict[str, Tensor]:
    """Get the arguments of a family that are data."""
    return dict(rows.auxiliary) | ({} if rows.trials is None else {"trials": rows.trials})


def get_family_arguments(
    family: Family,
    rows: Rows,
    values: Mapping[str, Tensor],
    effects: Sequence[Sequence[Tensor]] | None = None,
) -> dict[str, Tensor]:
    """Collect what the methods of `family` read besides the main linear predictor.

    `values` has the keys `family.value_names`. `effects` are those of every grouping in `rows`;
    they are needed only if a grouping enters another predictor than the main one.
    """
    if effects is None and any(rows.group_parameters[: len(rows.levels)]):
        raise TypeError("effects is required when a grouping enters the predictor of a parameter.")
    arguments = {n: values[n] for n in (*family.scalar_parameters, *family.vector_parameters)}
    for name, link in family.predictor_links.items():
        coefficients = values[names.get_standardized_coefficients_name(name)]
        arguments[name] = link.inverse(rows.compute_predictor(coefficients, effects or (), name))
    return arguments | get_row_arguments(rows)


def compute_row_logp(
    family: Family,
    rows: Rows,
    eta: Tensor,
    values: Mapping[str, Tensor],
    effects: Sequence[Sequence[Tensor]] | None = None,
) -> Tensor:
    """Compute the log density of each row's outcome, without the weights."""
    arguments = get_family_arguments(family, rows, values, effects)
    return family.compute_logp(rows.outcome, eta, arguments)


def sum_weighted_rows(logps: Tensor, rows: Rows) -> Tensor:
    """Sum the row-wise log densities, each multiplied by its weight."""
    return logps.sum() if rows.weights is None else logps @ rows.weights
