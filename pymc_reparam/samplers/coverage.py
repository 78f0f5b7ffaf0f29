"""Detect posterior mass that an independence proposal almost never reaches.

The importance weights of the proposals say nothing about a region without proposals, such as the
far end of a tail or of a curved ridge. Short chains with local moves do reach it. They start at
the draws with the largest weights, and their moves leave the posterior invariant, so the number
that end where the weight is extreme is a lower bound on the draws that belong there.
"""

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import LogDensityFunction
from pymc_reparam.samplers.proposal import Proposal

_CHAIN_COUNT, _STEP_COUNT = 64, 24
_MIN_CHECKED_WEIGHT = 3.0
"""If no draw has a larger weight than this, relative to the mean, no region is undersampled."""
_UNCOVERED_WEIGHT = 10.0
"""For each thinning step. A region with this relative weight is entered once in 10 of its draws."""
MAX_UNCOVERED_DRAWS = 5


def count_uncovered_draws(
    logp: LogDensityFunction,
    proposal: Proposal,
    draws: Array,
    draw_logp: Array,
    log_mean_weight: float,
    thinning: int,
    rng: np.random.Generator,
) -> int:
    """Count the local chains that end in a region which `proposal` does not cover."""
    log_weights = draw_logp - proposal.compute_logpdf(draws) - log_mean_weight
    if log_weights.max() < np.log(_MIN_CHECKED_WEIGHT):
        return 0
    selected = np.argsort(-log_weights)[:_CHAIN_COUNT]
    points, values, count = draws[selected], draw_logp[selected], len(selected)
    centre, indices = draws.mean(axis=0), proposal.mixture_indices
    extreme = np.arange(count), np.argmax(np.abs(points - centre) / draws.std(axis=0), axis=1)
    for step in range(_STEP_COUNT):
        proposed, log_jac_det = points.copy(), np.zeros(count)
        first, second = draws[rng.integers(len(draws), size=(2, count, 1)), indices]
        sizes = rng.normal(size=(count, 1)) * 10 ** rng.uniform(-1, 0.3, (count, 1))
        if step % 3 == 0 or not len(indices):
            # Scaling the most extreme coordinate crosses a polynomial tail in a few steps.
            log_jac_det, origin = sizes[:, 0], centre[extreme[1]]
            proposed[extreme] = origin + (points[extreme] - origin) * np.exp(log_jac_det)
        elif step % 3 == 1:
            # Scaling the distance to another draw follows a ridge.
            sizes /= np.sqrt(len(indices))
            proposed[:, indices] = first + (points[:, indices] - first) * np.exp(sizes)
            log_jac_det = sizes[:, 0] * len(indices)
        else:
            proposed[:, indices] += (first - second) * sizes / np.sqrt(len(indices))
        proposed_values = logp(proposed)
        is_accepted = proposed_values + log_jac_det > values - rng.standard_exponential(count)
        points[is_accepted], values[is_accepted] = (
            proposed[is_accepted],
            proposed_values[is_accepted],
        )
    log_weights = values - proposal.compute_logpdf(points) - log_mean_weight
    return int((log_weights > np.log(_UNCOVERED_WEIGHT * thinning)).sum())
