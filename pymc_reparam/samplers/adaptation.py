"""The independence sampler's warm-up: adapt the proposal, and choose the thinning."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from pymc_reparam._typing import Array
from pymc_reparam.samplers.base import SamplerConfig
from pymc_reparam.samplers.integrated import IntegratedTarget
from pymc_reparam.samplers.marginal_maps import MarginalMaps
from pymc_reparam.samplers.proposal import DEFENSIVE_WEIGHT, Proposal
from pymc_reparam.samplers.ridge_maps import MAX_TRACED_SIZE, find_ridge_directions, fit_ridge_maps
from pymc_reparam.samplers.target import COSTLY_WIDTH, MAX_SEARCH_SIZE, Target

MAX_THINNING = 60
_THINNINGS = np.unique(np.geomspace(1, 4 * MAX_THINNING, 40).astype(int)).tolist()
_MAX_ROUNDS, _MAX_REFINED_ROUNDS = 8, 12
_MAX_MIXTURE_SIZE = 12
_MAX_RIDGE_SIZE, _MAX_TRACED_RIDGES = 250, 3
_MIN_JOINT_MODE_WIDTH = 200
"""For a cheaper density, thinning costs less than a second optimization."""
_MAX_ELEMENTS_PER_DRAW = 3 * COSTLY_WIDTH
"""Above this work, allowing some autocorrelation gives more effective draws a second."""
_MAX_SUBSPACE_SIZE, _SUBSPACE_POINT_COUNT = 4, 40
_MIN_SUBSPACE_GRADIENT = 0.4
"""The root mean square gradient of the log weights that puts a direction in the mixture."""
_MAX_BOUNDED_WEIGHT = 2.5
"""If no weight exceeds the mean by this factor, the proposal covers the tails."""
_MIN_MAPPED_SD = 0.4
"""On its log or logit scale, a parameter this uncertain has a long tail towards its bound."""
_MAX_UNWHITENED = 5 * MAX_SEARCH_SIZE
_MIN_THREADED_ELEMENTS = 2e6


@dataclass(frozen=True)
class Batch:
    points: Array
    states: Array
    logp: Array
    log_weights: Array

    @property
    def weights(self) -> Array:
        return normalize_weights(self.log_weights)


@dataclass(frozen=True)
class Adaptation:
    proposal: Proposal
    thinning: int
    batches: list[Batch]


def _has_other_mode(target: Target) -> bool:
    """The main mode is that of the start, and can have negligible mass beside a single other."""
    return target.can_search_modes and (
        target.has_several_modes or target.modes[0] is not target.main_mode
    )


def _create_initial_proposal(target: Target) -> Proposal:
    geometry, searched = target.geometry, np.concatenate([target.unwhitened, target.dense])
    modes, affine_indices, scales = [target.marginal_mode], target.unwhitened, target.unwhitened
    has_other_mode = _has_other_mode(target)
    is_skewed = not (geometry.is_gaussian or geometry.is_hierarchical)
    is_skewed &= len(searched) <= _MAX_MIXTURE_SIZE
    if has_other_mode or geometry.is_separated or is_skewed:
        modes, affine_indices = target.modes, searched
    mixture_size = len(affine_indices)
    if isinstance(target, IntegratedTarget):
        scales = scales[: len(target.joint.unwhitened)]
        if mixture_size > 8 and not geometry.is_separated:
            mixture_size = len(scales)
    if not geometry.is_hierarchical:
        is_single = is_skewed and not (has_other_mode or geometry.requires_mode_search)
        if is_single and target.density.width >= _MIN_JOINT_MODE_WIDTH:
            modes = [target.joint_mode]
        sds = np.linalg.norm(modes[0].covariance_factor[scales], axis=1)
        if is_single and (sds > _MIN_MAPPED_SD).any():
            maps = MarginalMaps.scan_density(target.density, modes[0], scales)
            weight = 2 * DEFENSIVE_WEIGHT
            return Proposal.from_modes(modes, affine_indices, mixture_size, weight, maps)
        return Proposal.from_modes(modes, affine_indices, mixture_size, DEFENSIVE_WEIGHT)
    if has_other_mode:
        # The logs of group sds have long tails, which the first round must reach.
        return Proposal.from_modes(modes, affine_indices, mixture_size, 0.5)
    maps = MarginalMaps.scan_density(target.density, target.marginal_mode, scales)
    return Proposal.from_modes(modes, affine_indices, mixture_size, 2 * DEFENSIVE_WEIGHT, maps)


def create_ridge_proposal(target: Target) -> Proposal | None:
    """Create a proposal that follows the skew and the curvature of a single mode, if possible."""
    geometry, size = target.geometry, target.density.size
    is_dense = len(target.unwhitened) + len(target.dense) == size <= _MAX_RIDGE_SIZE
    if not geometry.is_analysed or geometry.is_hierarchical or not is_dense or target.is_multimodal:
        return None
    if _has_other_mode(target) or (len(target.unwhitened) and size > MAX_TRACED_SIZE):
        return None
    mode = target.joint_mode
    factor, scalar_count = mode.covariance_factor, len(target.unwhitened)
    directions = factor[np.concatenate([target.unwhitened, target.dense])]
    if geometry.compute_coefficients:
        values = geometry.compute_coefficients(np.vstack([mode.point, mode.point + factor.T / 100]))
        directions = np.vstack([directions[:scalar_count], (values[1:] - values[0]).T])
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    ridges = find_ridge_directions(lambda z: target.density(mode.point + z @ factor.T), directions)
    # The mixture covers the leading coordinates, so rotate the least Gaussian directions there.
    leading = list(dict.fromkeys([*ridges, *range(scalar_count)]))[:_MAX_MIXTURE_SIZE]
    rotation = np.linalg.qr(directions[leading].T, mode="complete")[0]
    factor, directions = factor @ rotation, directions @ rotation
    # A scalar that changes the remainder less can still be the parameter of the longest tail.
    traced = [index for rank, index in enumerate(ridges) if not rank or index < scalar_count]
    del traced[_MAX_TRACED_RIDGES:]
    maps = fit_ridge_maps(
        lambda z: target.density(mode.point + z @ factor.T), directions, directions[traced]
    )
    mixture_size = size if size <= _MAX_MIXTURE_SIZE or geometry.is_separated else len(leading)
    proposal = Proposal.from_modes([mode], np.arange(size), mixture_size, DEFENSIVE_WEIGHT)
    return replace(proposal, covariance_factor=factor, ridge_maps=maps)


def _create_subspace_proposal(target: Target, initial: Proposal, points: Array) -> Proposal | None:
    """Extend the mixture of a hierarchy's scales to the least Gaussian whitened directions.

    Where a smooth has few events, the likelihood bounds it on one side only. The gradients of the
    log weights at `points` span such directions.
    """
    scales, dense = target.unwhitened, target.dense
    has_plain_mixture = np.array_equal(initial.affine_indices, scales)
    has_plain_mixture &= not isinstance(target, IntegratedTarget)
    if (
        not has_plain_mixture
        or target.geometry.is_gaussian
        or not 0 < len(dense) <= MAX_SEARCH_SIZE
    ):
        return None
    points, step = points[:_SUBSPACE_POINT_COUNT], 1e-4
    offsets = step * np.pad(target.create_axes(dense).T, ((1, 0), (0, 0)))
    values = np.array([target.density(point + offsets) for point in points])
    is_finite = np.isfinite(values).all(axis=1)
    gradients = (values[is_finite, 1:] - values[is_finite, :1]) / step + points[is_finite][:, dense]
    # A single point in a steep tail must not determine the directions.
    gradients /= np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True) / 3, 1)
    _, magnitudes, rotation = np.linalg.svd(gradients / np.sqrt(len(points)))
    if not (count := min(int(sum(magnitudes > _MIN_SUBSPACE_GRADIENT)), _MAX_SUBSPACE_SIZE)):
        return None
    proposal = Proposal.from_modes(
        [target.main_mode],
        np.concatenate([scales, dense]),
        len(scales) + count,
        initial.defensive_weight,
        initial.marginal_maps,
    )
    return replace(proposal, covariance_factor=block_diag(initial.covariance_factor, rotation.T))


def draw_batch(target: Target, proposal: Proposal, count: int, config: SamplerConfig) -> Batch:
    points, logq = proposal.draw_points(config.rng, count)
    threads = config.cores if target.density.width * count > _MIN_THREADED_ELEMENTS else 1
    logp, states = target.evaluate_states(points, threads)
    return Batch(points, states, logp, logp - logq)


def normalize_weights(log_weights: Array) -> Array:
    if np.isinf(log_weights.max()):
        raise ValueError("no proposal has a finite density; use sampler='nuts'.")
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _estimate_thinning(weights: Array, max_autocorrelation_time: float) -> int:
    """A state with rejection probability r is unchanged after t steps with probability r**t."""
    weights = np.sort(weights[weights > 0])
    acceptance = (np.cumsum(weights) / weights + np.arange(len(weights))[::-1]) / (len(weights) + 1)
    for thinning in _THINNINGS:
        rejection = (1 - acceptance) ** thinning
        if weights @ ((1 + rejection) / (1 - rejection)) <= max_autocorrelation_time:
            break
    return int(thinning)


def _fit_batches(proposal: Proposal, batches: list[Batch]) -> Proposal:
    """Fit the pooled points, with the weights tempered where a few points would dominate."""
    counts = []
    for batch in batches:
        for power in 0.8 ** np.arange(30):
            weights = normalize_weights(power * batch.log_weights)
            if 1 / (weights @ weights) >= min(50, len(weights) / 10):
                break
        counts.append(weights / (weights @ weights) * power**2)
    return proposal.fit_points(np.concatenate([b.points for b in batches]), np.concatenate(counts))


def adapt_proposal(
    target: Target,
    config: SamplerConfig,
    failed: Adaptation | None = None,
    max_thinning: int = MAX_THINNING,
) -> Adaptation:
    """Stops early if the thinning stays above `max_thinning`.

    After a `failed` adaptation the batches are larger and the proposal is more defensive.
    """
    if len(target.unwhitened) > _MAX_UNWHITENED:
        raise ValueError(
            f"sampler='independence' adapts to at most {_MAX_UNWHITENED} unwhitened coordinates, "
            f"got {len(target.unwhitened):,}. Use coordinates='whitened' or sampler='nuts'."
        )
    proposal = failed.proposal if failed else _create_initial_proposal(target)
    is_costly = target.density.width >= COSTLY_WIDTH
    max_autocorrelation_time, sufficient_thinning = (1.5, 1) if is_costly else (1.1, 4)
    count = max(config.get_tune(400 if is_costly else 2000), 100) * (3 if failed else 1)
    min_rounds = 4 if max_thinning == MAX_THINNING else 2
    min_rounds = 1 if len(proposal.diagonal_indices) > 100 else min_rounds
    # A few coefficients with one mode usually need no adaptation, which a smaller batch confirms.
    geometry = target.geometry
    is_complex = geometry.is_hierarchical or geometry.is_separated or geometry.propose_modes
    is_simple = (
        not (is_complex or is_costly or failed or config.tune) and 0 < len(target.dense) <= 12
    )
    batches: list[Batch] = []
    best: Adaptation | None = None
    refined: Proposal | None = None
    for round_index in range(_MAX_REFINED_ROUNDS):
        size = count // 2 if is_simple and not round_index else count
        batches = [*batches[-5 if refined else -3 :], draw_batch(target, proposal, size, config)]
        thinning = _estimate_thinning(batches[-1].weights, max_autocorrelation_time)
        has_improved = best is None or thinning < best.thinning
        if best is None or thinning <= best.thinning:
            best = Adaptation(proposal, thinning, batches)
        has_failed = best.thinning > max_thinning and round_index >= min_rounds + 2 * bool(refined)
        has_converged = not has_improved and round_index >= (1 if is_costly else 2)
        has_converged &= best.thinning <= 4 * sufficient_thinning
        # A refined mixture improves unevenly, and a round costs less than a step of thinning.
        has_converged &= not refined or round_index >= best.thinning
        is_last = round_index + 1 == _MAX_ROUNDS and not refined
        if thinning <= sufficient_thinning or has_converged or has_failed or is_last:
            break
        if round_index == 0 and not failed and max_thinning == MAX_THINNING:
            refined = create_ridge_proposal(target)
            if not refined and thinning > 4 * sufficient_thinning:
                refined = _create_subspace_proposal(target, proposal, batches[0].points)
            if refined:
                proposal, batches = refined, []
                continue
        proposal = _fit_batches(proposal, batches)
    assert best is not None
    if failed:
        defensive = replace(_fit_batches(best.proposal, batches), defensive_weight=0.3)
        return Adaptation(defensive, max(best.thinning, 3 * failed.thinning), best.batches)
    weights, affordable = best.batches[-1].weights, _MAX_ELEMENTS_PER_DRAW // target.density.width
    if best.thinning > affordable and len(target.whitened) == len(target.dense):
        return replace(best, thinning=max(affordable, _estimate_thinning(weights, 1.5)))
    # The warm-up misses the rarest weights; where points are cheap, thin more to allow for them.
    has_large_weights = weights.max() * len(weights) > _MAX_BOUNDED_WEIGHT
    return replace(
        best, thinning=best.thinning + int(has_large_weights and target.density.width < 100)
    )
