"""A compiled sweep of slice updates, one coordinate at a time, as JAGS makes them.

Each update is a quantile slice step (Heiner and others, arXiv:2407.12608): it
slices the ratio of the density to a pseudo-target, and shrinks on the pseudo-target's
quantiles. The pseudo-target, a Student-t with two degrees of freedom, is fitted in the
warm-up only. Any choice gives the right posterior; a good one needs about one evaluation an update.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.compile import get_mode
from pytensor.graph import node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pymc_reparam._compat.numba_arrays import borrow_arrays
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.compilation import compile_cached, compile_numba_function
from pymc_reparam.graph.selection import get_core_op
from pymc_reparam.samplers.base import SamplerConfig, show_progress
from pymc_reparam.samplers.output import SamplerResult, create_result
from pymc_reparam.samplers.target import Target

_FIRST_WINDOW = 10
_MIN_DRAWS_PER_SLOPE = 20


class _PseudoTarget(NamedTuple):
    """Coordinate j has the location `centre[j] + slopes[j] @ (x - centre)` and `scales[j]`."""

    centre: Array
    slopes: Array
    """Zero on the diagonal, or without columns where there are too many to estimate."""
    scales: Array

    def fit_points(self, points: Array) -> _PseudoTarget:
        count, size = points.shape
        centre, sds = points.mean(axis=0), points.std(axis=0)
        scales = np.where(sds > 0, sds, self.scales)
        if count < _MIN_DRAWS_PER_SLOPE * size or not sds.all():
            return _PseudoTarget(centre, np.empty((size, 0)), scales)
        standardized = (points - centre) / sds
        precision = np.linalg.inv(standardized.T @ standardized / count + 1e-12 * np.eye(size))
        diagonal = np.diag(precision)
        slopes = (np.eye(size) - precision / diagonal[:, None]) * sds[:, None] / sds
        return _PseudoTarget(centre, slopes, scales / np.sqrt(diagonal))


@node_rewriter([Dot, Blockwise])
def _replace_blas_product(graph: Any, node: Any) -> list[Tensor] | None:
    """A product with a vector as a plain loop: calling BLAS costs more than a small product."""
    if not isinstance(get_core_op(node), Dot) or node.outputs[0].ndim != 2:
        return None
    left, right = node.inputs
    if right.type.shape[1] != 1:
        return None
    if left.type.shape[0] == 1:
        return [pt.sum(left[0] * right[:, 0])[None, None]]
    return [pt.sum(left * right.T, axis=1, keepdims=True)]


def _compile_logp(point: Tensor, logp: Tensor, data: list[Tensor]) -> Any:
    mode = get_mode("NUMBA").register((in2out(_replace_blas_product), 0.5))
    return compile_numba_function(point, [pt.scalar_from_tensor(logp)], data, mode)


@numba.njit(nogil=True, error_model="numpy")
def _run_sweeps(
    logp: Any, data: Any, pseudo_target: _PseudoTarget, x: Array, rng: Any, out: Array
) -> None:
    """Fill each row of `out` with the point after one more sweep, then its log density."""
    centre, slopes, scales = pseudo_target
    inputs = borrow_arrays((*data, x))  # type: ignore[call-arg, var-annotated]
    current_logp = logp(*inputs)[0]
    for sweep in range(len(out)):
        for j in range(len(x)):
            previous, location = x[j], centre[j]
            for k in range(slopes.shape[1]):
                location += slopes[j, k] * (x[k] - centre[k])
            # Mirrored so that the point is in the lower tail, where quantiles stay accurate.
            scale = -scales[j] if previous > location else scales[j]
            t = (previous - location) / scale
            square = 2 + t * t
            quantile = 1 / (square - t * np.sqrt(square))
            threshold, low, high = current_logp - rng.standard_exponential(), 0.0, 1.0
            while True:
                u = low + (high - low) * rng.random()
                if not low < u < high:
                    x[j] = previous
                    break
                variance_term = 2 * u * (1 - u)
                x[j] = location + scale * (2 * u - 1) / np.sqrt(variance_term)
                proposed_logp = logp(*inputs)[0]
                if threshold + 1.5 * np.log(variance_term * square) < proposed_logp < np.inf:
                    current_logp = proposed_logp
                    break
                if u < quantile:
                    low = u
                else:
                    high = u
            out[sweep, j] = x[j]
        out[sweep, -1] = current_logp


def _compute_window_ends(tune: int) -> list[int]:
    """The warm-up in windows of doubling length, so that each fit discards the transient."""
    return [tune >> k for k in range((tune // _FIRST_WINDOW).bit_length())][::-1]


def supports_target(target: Target) -> bool:
    return True


def sample_chains(target: Target, config: SamplerConfig) -> SamplerResult:
    logp, data = compile_cached(_compile_logp, *target.density.build_flat_graph())
    tune, size = config.get_tune(1000), target.density.size
    points, rngs = target.create_starts(config.chains, config.rng), config.rng.spawn(config.chains)
    pseudo_target = _PseudoTarget(points.mean(axis=0), np.empty((size, 0)), np.ones(size))
    out = np.empty((config.chains, tune + config.draws, size + 1))
    # Compiled code ignores Ctrl-C, so it runs for a fraction of a second at a time.
    stride = max(5_000_000 // (size * (target.density.batched.width + 50)), 1)
    with (
        ThreadPoolExecutor(config.cores) as pool,
        show_progress("Sampling", out.shape[1], config.progressbar) as advance,
    ):
        map_chains = pool.map if config.cores > 1 else map
        for first, end in pairwise([0, *_compute_window_ends(tune), out.shape[1]]):
            window = out[:, first:end]
            for start in range(0, end - first, stride):
                rows = window[:, start : start + stride]
                list(
                    map_chains(
                        partial(_run_sweeps, logp, tuple(data), pseudo_target), points, rngs, rows
                    )
                )
                advance(rows.shape[1])
            if end <= tune:
                pseudo_target = pseudo_target.fit_points(window[..., :-1].reshape(-1, size))
    return create_result(
        target, out[:, tune:, :-1], {"lp": out[:, tune:, -1]}, {"sampler": "gibbs"}
    )
