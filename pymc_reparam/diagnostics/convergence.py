"""R-hat and effective sample sizes, on arrays with the axes parameter, chain and draw.

They follow Vehtari and others (2021) and agree with arviz-stats, whose implementation loops over
parameters and costs more than drawing a small model's sample.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
import xarray as xr
from numpy.fft import irfft, rfft
from numpy.lib.stride_tricks import as_strided
from scipy.special import ndtri

from pymc_reparam._typing import Array

_MIN_DRAWS = 8
_DIRECT_LAG_COUNT = 24
"""Chains that mix well need only this many autocorrelations, which is cheaper than an FFT."""
_RANK_BLOCK_ELEMENTS = 2**15
_MAX_CACHED_ELEMENTS = 2**18
_last_diagnostics: deque[tuple[Array, Array]] = deque(maxlen=1)


def flatten_variables(posterior: xr.Dataset, variables: Sequence[str]) -> tuple[list[str], Array]:
    """A label such as beta[A:B] for each element of `variables`, and all their draws."""
    labels, draws = [], []
    for name in variables:
        variable = posterior.variables[name].transpose(..., "chain", "draw")
        axes = [
            posterior.variables[dim].values.tolist() if dim in posterior.variables else range(size)
            for dim, size in zip(variable.dims[:-2], variable.shape)
        ]
        labels += [f"{name}[{', '.join(map(str, i))}]" if i else name for i in product(*axes)]
        draws.append(variable.values.reshape(-1, *variable.shape[-2:]))
    return labels, np.ascontiguousarray(np.concatenate(draws, dtype=float))


def split_chains(draws: Array) -> Array:
    """Split each chain into halves, without the middle draw of an odd length."""
    count, chain_count, length = draws.shape
    if length % 2:
        draws = np.delete(draws, length // 2, axis=2)
    return draws.reshape(count, 2 * chain_count, length // 2)


def compute_quantiles(draws: Array, probabilities: Sequence[float]) -> Array:
    """Compute `np.quantile` by probability and parameter. A full sort is several times faster."""
    ordered = np.sort(draws.reshape(len(draws), -1)).T
    positions = np.multiply(probabilities, len(ordered) - 1)
    lower, upper = ordered[positions.astype(int)], ordered[np.ceil(positions).astype(int)]
    quantiles = lower + (upper - lower) * (positions % 1)[:, None]
    return np.where(np.isnan(ordered[-1]), np.nan, quantiles)


@lru_cache(maxsize=4)
def _compute_normal_scores(count: int, repeats: int) -> Array:
    """Blom's score of each rank from 1 to `count`, in steps of a half for ties."""
    return np.tile(ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4)), repeats)


def _normalize_ranks(draws: Array) -> Array:
    pooled = draws.reshape(len(draws), -1)
    count = pooled.shape[1]
    block_size = max(_RANK_BLOCK_ELEMENTS // count, 1)
    scores, table = np.empty(pooled.shape), _compute_normal_scores(count, block_size)
    for start in range(0, len(pooled), block_size):
        block = pooled[start : start + block_size]
        order = (block.argsort() + np.arange(0, block.size, count)[:, None]).ravel()
        ordered = block.ravel()[order]
        is_edge = np.empty(block.size + 1, bool)
        np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
        is_edge[::count] = True
        edges = np.flatnonzero(is_edge)
        # Tied draws share their mean rank. The table is tiled to follow the offset of each row.
        run_scores = table.take(edges[:-1] + edges[1:] - 1)
        scores[start : start + block_size].ravel()[order] = run_scores.repeat(np.diff(edges))
    return scores.reshape(draws.shape)


def _compute_classical_r_hat(chains: Array) -> Array:
    """`chains` holds normal scores, whose sums of squares lose no precision."""
    length = chains.shape[2]
    means = chains.sum(axis=2) / length
    within = (np.vecdot(chains, chains) - length * means**2).clip(0).mean(axis=1) / (length - 1)
    return np.sqrt(means.var(axis=1, ddof=1) / within + 1 - 1 / length)


def _compute_autocovariances(chains: Array, means: Array, lag_count: int) -> Array:
    """Compute the first `lag_count` autocovariances of each parameter, averaged over its chains."""
    count, chain_count, length = chains.shape
    if lag_count > _DIRECT_LAG_COUNT:
        padded_length = 2 ** (2 * length - 1).bit_length()
        spectrum = rfft(chains - means, padded_length)
        power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
        return irfft(power, padded_length)[:, :lag_count] / length
    # With zeros between the chains, one dot product for each lag covers them all.
    padded = np.zeros((count, chain_count, length + lag_count))
    np.subtract(chains, means, out=padded[..., :length])
    series = padded.reshape(count, -1)
    shape = (count, lag_count, series.shape[1] - lag_count)
    shifted = as_strided(series, shape, (*series.strides, series.itemsize), writeable=False)
    return np.vecdot(shifted[:, :1], shifted) / (chain_count * length)


def _compute_classical_ess(chains: Array, lag_count: int = _DIRECT_LAG_COUNT) -> Array:
    """Apply Geyer's initial monotone sequence estimator, with all lags where it needs more."""
    count, length = chains.shape[1] * chains.shape[2], chains.shape[2]
    means, lag_count = chains.mean(axis=2, keepdims=True), min(lag_count, length)
    autocovariance = _compute_autocovariances(chains, means, lag_count)
    variance = autocovariance[:, :1]
    pooled_variance = variance + means.var(axis=1, ddof=1)
    correlations = 1 - (variance * length / (length - 1) - autocovariance) / pooled_variance
    correlations[:, 0] = 1
    pair_count = (lag_count - 1) // 2
    even = correlations[:, : 2 * pair_count : 2]
    pairs = even + correlations[:, 1 : 2 * pair_count : 2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
    is_truncated = is_summed[:, -1] & (lag_count < length)
    is_summed[:, -1] = False
    last = np.arange(len(pairs)), is_summed.sum(axis=1)
    remainder = np.where((even[last] > 0) | (pairs[last] >= 0), even[last], 0)
    time = 2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=is_summed) - 1 + remainder
    ess = np.where(pooled_variance[:, 0] > 0, count / np.maximum(time, 1 / np.log10(count)), count)
    if is_truncated.any():
        ess[is_truncated] = _compute_classical_ess(chains[is_truncated], length)
    return ess


def _mask_undefined(values: Array, draws: Array) -> Array:
    """NaN where the draws are constant, which would otherwise get the full sample size, or NaN."""
    return np.where(np.ptp(draws.reshape(len(draws), -1), axis=1) > 0, values, np.nan)


def compute_r_hat_and_ess(draws: Array) -> tuple[Array, Array]:
    """Rank-normalized split R-hat and bulk ESS."""
    if draws.shape[2] < _MIN_DRAWS:
        return np.full(len(draws), np.nan), np.full(len(draws), np.nan)
    # A summary usually follows the sampler's check of the same draws.
    matches = (
        result for cached, result in tuple(_last_diagnostics) if np.array_equal(cached, draws)
    )
    if (result := next(matches, None)) is None:
        result = _compute_rank_diagnostics(np.ascontiguousarray(draws))
        if draws.size <= _MAX_CACHED_ELEMENTS:
            _last_diagnostics.append((draws.copy(), result))
    return result[0].copy(), result[1].copy()


@np.errstate(all="ignore")
def _compute_rank_diagnostics(draws: Array) -> Array:
    chains = split_chains(draws)
    ranked = _normalize_ranks(chains)
    folded = _normalize_ranks(np.abs(chains - compute_quantiles(draws, [0.5])[0, :, None, None]))
    r_hat = np.fmax(_compute_classical_r_hat(ranked), _compute_classical_r_hat(folded))
    return _mask_undefined(np.array([r_hat, _compute_classical_ess(ranked)]), draws)


def compute_r_hat(draws: Array) -> Array:
    return compute_r_hat_and_ess(draws)[0]


def compute_bulk_ess(draws: Array) -> Array:
    return compute_r_hat_and_ess(draws)[1]


@np.errstate(all="ignore")
def compute_tail_ess(draws: Array) -> Array:
    """The smaller ESS of the 5% and the 95% quantile."""
    if draws.shape[2] < _MIN_DRAWS:
        return np.full(len(draws), np.nan)
    quantiles, chains = compute_quantiles(draws, [0.05, 0.95])[..., None, None], split_chains(draws)
    indicators = (chains <= quantiles).reshape(-1, *chains.shape[1:]).astype(float)
    return _mask_undefined(_compute_classical_ess(indicators).reshape(2, -1).min(axis=0), draws)
