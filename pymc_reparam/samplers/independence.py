"""Metropolis-Hastings with proposals that do not depend on the state.

Thousands of proposals are therefore evaluated in one batched call, and nothing is compiled. The
proposal adapts in the warm-up only. See Chopin and Ridgway, arXiv:1506.08640.
"""

from collections.abc import Callable

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.diagnostics.psis import compute_pointwise_loo
from pymc_reparam.samplers.adaptation import (
    MAX_THINNING,
    Adaptation,
    adapt_proposal,
    draw_batch,
    normalize_weights,
)
from pymc_reparam.samplers.base import SamplerConfig, show_progress
from pymc_reparam.samplers.coverage import MAX_UNCOVERED_DRAWS, count_uncovered_draws
from pymc_reparam.samplers.integrated import IntegratedTarget, can_integrate
from pymc_reparam.samplers.output import SamplerResult, create_result
from pymc_reparam.samplers.target import Target

_MAX_SEPARATED_SIZE = 24
"""The most coordinates in which the mixture fits the long tails of separation."""
_MAX_UNINTEGRATED_THINNING = 15
"""Above this, integrating the largest grouping out costs less than thinning."""
_MAX_PARETO_K = 0.7


def supports_target(target: Target) -> bool:
    """Every mode and every tail must be one that the warm-up can find."""
    geometry = target.geometry
    if not geometry.is_analysed or geometry.has_multimodal_levels or not target.has_usable_mode:
        return False
    if np.isinf(target.marginal_mode.log_density):
        return False
    if geometry.requires_mode_search and not target.can_search_modes:
        return False
    size = len(target.unwhitened) + len(target.dense)
    return not _has_unlisted_modes(target) and (
        not geometry.is_separated or size <= _MAX_SEPARATED_SIZE
    )


def _has_unlisted_modes(target: Target) -> bool:
    return len(target.multimodal_profiles) > int(target.has_several_modes)


def sample_chains(target: Target, config: SamplerConfig) -> SamplerResult | None:
    """A second attempt, with a longer warm-up, follows a failed one."""
    if can_integrate(target):
        with show_progress("Warm-up", None, config.progressbar):
            first = adapt_proposal(target, config, max_thinning=_MAX_UNINTEGRATED_THINNING)
        if first.thinning <= _MAX_UNINTEGRATED_THINNING:
            attempt = _run_chains(target, config, first)
            if attempt.is_efficient:
                return attempt
        with show_progress("Warm-up", None, config.progressbar):
            target = IntegratedTarget(target)
    result, adaptation = None, None
    for _ in range(2):
        with show_progress("Warm-up", None, config.progressbar):
            adaptation = adapt_proposal(target, config, adaptation)
        if adaptation.thinning > MAX_THINNING and (result or config.is_automatic):
            break
        result = _run_chains(target, config, adaptation)
        if result.is_efficient:
            break
    return result


def _run_chains(target: Target, config: SamplerConfig, adaptation: Adaptation) -> SamplerResult:
    thinning = min(adaptation.thinning, MAX_THINNING)
    points = np.empty((config.chains, config.draws, target.state_size))
    logp = np.empty((config.chains, config.draws))
    with show_progress("Sampling", logp.size * thinning, config.progressbar) as advance:
        log_weights, acceptance = _fill_chains(target, adaptation, config, advance, points, logp)
    pareto_k = estimate_pareto_k(log_weights)
    attrs = {"sampler": "independence", "thinning": thinning, "pareto_k": pareto_k}
    problems = []
    if pareto_k > _MAX_PARETO_K:
        problems.append(f"the importance weights have a heavy tail (Pareto k = {pareto_k:.2f})")
    elif config.checks_coverage:
        draws, mean = (
            points.reshape(logp.size, -1),
            np.logaddexp.reduce(log_weights) - np.log(len(log_weights)),
        )
        count = count_uncovered_draws(
            target.density, adaptation.proposal, draws, logp.ravel(), mean, thinning, config.rng
        )
        if count > MAX_UNCOVERED_DRAWS:
            problems.append("local moves find posterior mass that the proposal does not reach")
    if isinstance(target, IntegratedTarget):
        attrs["quadrature_nodes"], target = target.integrated.node_count, target.joint
        logp = target.density(points.reshape(logp.size, -1), config.cores).reshape(logp.shape)
    stats = {"lp": logp, "acceptance_rate": acceptance}
    weighs_modes = not _has_unlisted_modes(target)
    return create_result(target, points, stats, attrs, problems, weighs_modes=weighs_modes)


def _fill_chains(
    target: Target,
    adaptation: Adaptation,
    config: SamplerConfig,
    advance: Callable[[float], None],
    points: Array,
    logp: Array,
) -> tuple[Array, Array]:
    """Fill `points` and `logp`; return the proposals' log weights and the acceptance rates."""
    batch, thinning = adaptation.batches[-1], min(adaptation.thinning, MAX_THINNING)
    chain_count, length = logp.shape
    starts = config.rng.choice(len(batch.points), chain_count, p=batch.weights)
    states, state_logp, state_weights = (
        batch.states[starts],
        batch.logp[starts],
        batch.log_weights[starts],
    )
    # Batches are small enough to fit in memory, and for Ctrl-C to take effect soon.
    max_batch_size = min(2**20 // target.state_size, 2**25 // target.density.width)
    stride = max(max_batch_size // (thinning * chain_count), 1)
    log_weights, acceptance = [], np.empty(logp.shape)
    for first in range(0, length, stride):
        kept = slice(first, min(first + stride, length))
        count = (kept.stop - first) * thinning * chain_count
        batch = draw_batch(target, adaptation.proposal, count, config)
        proposed = batch.log_weights.reshape(chain_count, -1)
        thresholds = proposed + config.rng.standard_exponential(proposed.shape)
        is_accepted = np.array(list(map(find_accepted, thresholds, proposed, state_weights)))
        positions = np.arange(count).reshape(proposed.shape)
        last_accepted = np.maximum.accumulate(np.where(is_accepted, positions, -1), axis=1)
        indices = last_accepted[:, thinning - 1 :: thinning]
        points[:, kept], logp[:, kept] = batch.states[indices], batch.logp[indices]
        chains, draws = np.nonzero(indices < 0)
        points[chains, first + draws], logp[chains, first + draws] = (
            states[chains],
            state_logp[chains],
        )
        states, state_logp = points[:, kept.stop - 1], logp[:, kept.stop - 1]
        state_weights = np.where(
            indices[:, -1] < 0, state_weights, batch.log_weights[indices[:, -1]]
        )
        log_weights.append(batch.log_weights)
        rates = is_accepted.reshape(-1, thinning) @ np.ones(thinning) / thinning
        acceptance[:, kept] = rates.reshape(indices.shape)
        advance(count)
    return np.concatenate(log_weights), acceptance


def find_accepted(thresholds: Array, log_weights: Array, initial_log_weight: float) -> Array:
    """Mark each proposal whose threshold exceeds the log weight of the last accepted one."""
    count = len(thresholds)
    previous = np.concatenate([[initial_log_weight], log_weights[:-1]])
    # This is right wherever the previous proposal was accepted, so only runs of rejections loop.
    is_accepted = thresholds > previous
    accepted, limits, states = memoryview(is_accepted), memoryview(thresholds), memoryview(previous)
    index = -1
    for start in np.flatnonzero(~is_accepted).tolist():
        if start > index:
            state, index = states[start], start + 1
            while index < count:
                accepted[index] = is_run_over = limits[index] > state
                if is_run_over:
                    break
                index += 1
    return is_accepted


def estimate_pareto_k(log_weights: Array) -> float:
    """The tail shape of the largest weights, or 0 if they are too small to affect a chain."""
    weights = normalize_weights(log_weights)
    if weights.max() < max(5 / len(weights), 1e-3) or np.count_nonzero(weights) < 100:
        return 0.0
    return float(compute_pointwise_loo(-log_weights[None, weights > 0], 1.0)[2][0])
