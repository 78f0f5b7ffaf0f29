"""Descriptions of mixed models that are written without a builder, and draws from their priors.

Each coefficient is Normal(0, COEFFICIENT_SD). Each hyperparameter is Normal(mean, LOG_SD) and is
the log of an sd (by grouping and effect), of sigma, or of nu.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

from pymc_reparam.laplace.mixed import GroupStructure, LocationScaleLikelihood, MixedModel

COEFFICIENT_SD, LOG_SD = 0.7, 0.6
FAMILY_LOG_MEANS = {"gaussian": [-0.5], "student_t": [-0.5, 1.5], "bernoulli": []}


def list_log_means(family, groupings):
    effect_count = sum(design.shape[1] for _, _, design in groupings)
    return np.array([-0.3] * effect_count + FAMILY_LOG_MEANS[family])


def describe_model(family, design, groupings, outcome):
    """`groupings` holds triples of the level index, the level count and the design."""
    free, coefficients, predictor = pt.vector("h"), pt.vector("c"), pt.vector("eta")
    log_means, structures, start = list_log_means(family, groupings), [], 0
    scales, noise = pt.exp(free), None
    for index, count, group_design in groupings:
        size = group_design.shape[1]
        factor = np.eye(size) * scales[start : start + size]
        structures.append(GroupStructure(index, count, group_design, factor))
        start += size
    if family == "bernoulli":
        row_logp = outcome * predictor - pt.softplus(predictor)
    elif family == "gaussian":
        noise = LocationScaleLikelihood(outcome, scales[-1])
        row_logp = pm.Normal.logp(pt.constant(outcome), predictor, noise.scale)
    else:
        noise = LocationScaleLikelihood(outcome, scales[-2], scales[-1])
        row_logp = pm.StudentT.logp(pt.constant(outcome), scales[-1], predictor, noise.scale)
    row_count, size = design.shape
    return MixedModel(
        design=design,
        offset=np.zeros(row_count),
        weights=np.ones(row_count),
        groupings=tuple(structures),
        hyperparameters=free,
        hyperparameter_logp=-0.5 * pt.sqr((free - log_means) / LOG_SD).sum(),
        initial_hyperparameters=log_means,
        prior_matrix=np.eye(size),
        prior_shift=np.zeros(size),
        prior_coefficients=coefficients,
        coefficient_logp=-0.5 * pt.sqr(coefficients / COEFFICIENT_SD),
        initial_coefficients=np.zeros(size),
        predictor=predictor,
        row_logp=row_logp,
        location_scale=noise,
    )


def simulate_from_prior(family, design, groupings, rng):
    """Return an outcome, and the hyperparameters, coefficients and first effect behind it."""
    hyperparameters = rng.normal(list_log_means(family, groupings), LOG_SD)
    coefficients, scales = rng.normal(0, COEFFICIENT_SD, design.shape[1]), np.exp(hyperparameters)
    predictor, sds, effects = design @ coefficients, iter(scales), []
    for index, count, group_design in groupings:
        for column in group_design.T:
            effects.append(rng.normal(0, next(sds), count))
            predictor += effects[-1][index] * column
    if family == "bernoulli":
        outcome = rng.binomial(1, expit(predictor))
    elif family == "gaussian":
        outcome = rng.normal(predictor, scales[-1])
    else:
        outcome = predictor + scales[-2] * rng.standard_t(scales[-1], len(predictor))
    return outcome.astype(float), np.concatenate([hyperparameters, coefficients, effects[0][:1]])
