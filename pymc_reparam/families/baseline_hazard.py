"""The baseline hazard of a Cox model: a cubic M-spline for each stratum.

The hazard is a positive combination of M-splines, and the cumulative hazard is the same combination
of their integrals (Ramsay 1988, Statistical Science 3, 425-441). Each M-spline is scaled to a
B-spline, so that equal weights give a constant hazard in any unit of time. The hazard is zero
before the first knot and constant after the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import factorial
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy
from scipy.linalg import block_diag, cholesky, toeplitz

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.variables import create_data_constant

DEGREE = 3
MIN_EVENTS_PER_KNOT = 12
STEP_CORRELATION = 0.8
_BISECTION_STEPS, _NEWTON_STEPS = 6, 3
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(5)


def select_knots(times: Array, counts: Array, event_counts: Array, origin: float) -> list[float]:
    """Place knots at `origin`, at quantiles of the event times and at the end of follow-up.

    Each quantile is a mean over a range of order statistics. It is therefore the same for weighted
    and for repeated rows, and it is not the time of a single individual.
    """
    order = np.argsort(times)
    times, counts, event_counts = times[order], counts[order], event_counts[order]

    def average_quantiles(weights: Array, edges: Array) -> Array:
        ranks, sums = (np.append(0, np.cumsum(x)) for x in (weights, weights * (times - origin)))
        return np.diff(np.interp(edges * ranks[-1], ranks, sums)) / np.diff(edges * ranks[-1])

    tail_fraction = min(max(0.05, 3 / counts.sum()), 1)
    [end] = average_quantiles(counts, np.array([1 - tail_fraction, 1]))
    distinct_count = len(np.unique(times[event_counts > 0]))
    event_count = event_counts.sum()
    size = 6 if event_count < 1000 else 8
    size = min(size, int(event_count // MIN_EVENTS_PER_KNOT), distinct_count - 3)
    knots = [0.0]
    if size > 0:
        for knot in average_quantiles(event_counts, (np.arange(size + 1) + 0.5) / (size + 1)):
            if 1.001 * knots[-1] < knot < end / 1.001:
                knots.append(knot)
    return [float(origin + knot) for knot in (*knots, end)]


@dataclass(frozen=True)
class SplineHazard:
    """Piecewise polynomials in a table indexed by stratum and segment.

    Segment j of a stratum starts at its knot j. The last one has no end, and strata with fewer
    knots are padded with segments that are never reached. Methods take the weights of all strata
    in one vector, and `stratum` as one index for each row, or None if there is a single stratum.
    """

    knots: Sequence[Sequence[float]]
    """For each stratum, its distinct knots in increasing order, boundaries included."""

    @property
    def basis_sizes(self) -> list[int]:
        return [len(knots) + DEGREE - 1 for knots in self.knots]

    @cached_property
    def from_innovations(self) -> Array:
        """The matrix from independent innovations to log weights with mean zero in each stratum.

        The differences of adjacent log weights have the variance of the innovations, and an AR(1)
        correlation, which allows steep trends but not oscillation.
        """
        blocks = []
        for size in self.basis_sizes:
            factor = cholesky(toeplitz(STEP_CORRELATION ** np.arange(size - 1)), lower=True)
            sums = np.tri(size, size - 1, -1) @ factor
            blocks.append(sums - sums.mean(axis=0))
        return block_diag(*blocks)

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array]:
        """Return the start and the width of each segment, and the cumulative basis.

        The basis has the axes power, stratum, segment and weight. It is a polynomial in
        (time - start) / width.
        """
        shape = len(self.knots), max(map(len, self.knots))
        starts, widths = np.full(shape, np.inf), np.ones(shape)
        polynomials = np.zeros((DEGREE + 2, *shape, sum(self.basis_sizes)))
        for stratum, (knots, size) in enumerate(zip(map(np.array, self.knots), self.basis_sizes)):
            count, first = len(knots), sum(self.basis_sizes[:stratum])
            starts[stratum, :count] = knots
            widths[stratum, :count] = np.diff(knots, append=2 * knots[-1] - knots[0])
            padded = np.pad(knots, DEGREE, "edge")
            spline = scipy.interpolate.BSpline(padded, np.eye(size), DEGREE).antiderivative()
            for power in range(DEGREE + 2):
                scales = widths[stratum, :count, None] ** power / factorial(power)
                polynomials[power, stratum, :count, first : first + size] = (
                    spline(knots, nu=power) * scales
                )
            polynomials[2:, stratum, count - 1] = 0
        return starts, widths, polynomials

    def _locate_segments(
        self, time: Tensor, stratum: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's flat segment index, its position in that segment, and the width."""
        starts, widths, _ = self._tables
        row_starts = _select_stratum(starts, stratum)
        segment = (time[..., None] >= row_starts[..., 1:]).sum(axis=-1, dtype="int64")
        if stratum is not None:
            segment += stratum * starts.shape[1]
        start, width = (create_data_constant(x.ravel())[segment] for x in (starts, widths))
        return segment, (time - start) / width, width

    def _evaluate_spline(
        self, polynomials: Array, segment: Tensor, position: Tensor, weights: Tensor
    ) -> Tensor:
        # The basis does not depend on the weights, so a batched evaluation computes it once.
        flat = polynomials.reshape(len(polynomials), -1, polynomials.shape[-1])
        basis = _evaluate_polynomial(
            [create_data_constant(x)[segment] for x in flat], pt.maximum(position, 0)[..., None]
        )
        return basis @ weights if weights.ndim == 1 else (basis * weights).sum(axis=-1)

    def compute_cumulative(self, time: Tensor, weights: Tensor, stratum: Tensor | None) -> Tensor:
        """Compute the cumulative baseline hazard at each row's time."""
        segment, position, _ = self._locate_segments(time, stratum)
        return self._evaluate_spline(self._tables[2], segment, position, weights)

    def compute_hazard(self, time: Tensor, weights: Tensor, stratum: Tensor | None) -> Tensor:
        """Compute the baseline hazard at each row's time."""
        segment, position, width = self._locate_segments(time, stratum)
        derivatives = np.polynomial.polynomial.polyder(self._tables[2])
        return self._evaluate_spline(derivatives, segment, position, weights) * (
            (position >= 0) / width
        )

    def invert_cumulative(self, target: Tensor, weights: Tensor, stratum: Tensor | None) -> Tensor:
        """Compute the time at which each row's cumulative baseline hazard reaches `target`."""
        starts, widths, polynomials = self._tables
        by_segment = [_combine_basis(basis, weights, stratum) for basis in polynomials]
        is_real = _select_stratum(np.isfinite(starts), stratum)
        is_reached = (target[..., None] >= by_segment[0]) & is_real
        segment = is_reached[..., 1:].sum(axis=-1, dtype="int64")
        is_selected = pt.eq(segment[..., None], np.arange(starts.shape[1]))
        start, width, *coefficients = (
            pt.switch(is_selected, values, 0.0).sum(axis=-1)
            for values in (*(_select_stratum(x, stratum) for x in (starts, widths)), *by_segment)
        )
        coefficients[0] -= target
        derivative = [power * x for power, x in enumerate(coefficients) if power]
        position, step = pt.zeros_like(target), 1.0
        for _ in range(_BISECTION_STEPS):
            step /= 2
            position += step * (_evaluate_polynomial(coefficients, position + step) < 0)
        lower, upper = position, position + step
        for _ in range(_NEWTON_STEPS):
            error = _evaluate_polynomial(coefficients, position)
            position -= error / _evaluate_polynomial(derivative, position)
            position = pt.minimum(pt.maximum(position, lower), upper)
        is_last = pt.eq(segment, is_real.sum(axis=-1) - 1)
        return start + width * pt.switch(is_last, -coefficients[0] / coefficients[1], position)

    def integrate_survival(
        self, horizon: float, risk: Tensor, weights: Tensor, stratum: Tensor | None
    ) -> Tensor:
        """Integrate exp(-risk * cumulative hazard) from 0 to `horizon`, which may be infinite.

        Gauss-Legendre quadrature covers the segments between the knots. The first is subdivided
        geometrically, for rows whose survival falls to zero within it. The tail has a closed form.
        """
        starts, widths, polynomials = self._tables
        strata, last = np.arange(len(starts)), np.isfinite(starts).sum(axis=1) - 1
        splits = 4.0 ** np.arange(-3, 0)
        segments = np.append(np.zeros(len(splits), int), np.arange(starts.shape[1] - 1))
        lower, upper = np.zeros(len(segments)), np.ones(len(segments))
        lower[1 : len(splits) + 1] = upper[: len(splits)] = splits
        with np.errstate(invalid="ignore"):
            limits = np.where(
                segments < last[:, None], ((horizon - starts) / widths)[:, segments], 0
            )
        lengths = np.clip(limits, lower, upper) - lower
        positions = lower[:, None] + lengths[..., None] * (_NODES + 1) / 2
        basis = _evaluate_polynomial(polynomials[:, :, segments, None], positions[..., None])
        node_weights = (lengths * widths[:, segments])[..., None] * _NODE_WEIGHTS / 2
        cumulative = _combine_basis(
            basis.reshape(len(starts), -1, basis.shape[-1]), weights, stratum
        )
        survival = pt.exp(-risk[..., None] * cumulative)
        inner = (survival * _select_stratum(node_weights.reshape(len(starts), -1), stratum)).sum(-1)

        tail_cumulative, tail_slope = (
            risk * _combine_basis(x[strata, last, None], weights, stratum)[..., 0]
            for x in polynomials[:2]
        )
        tail_width = _select_stratum(widths[strata, last], stratum)
        tail_length = _select_stratum(np.maximum(horizon - starts[strata, last], 0), stratum)
        rate = tail_slope / tail_width
        tail = pt.exp(-tail_cumulative) * -pt.expm1(-rate * tail_length) / rate
        return _select_stratum(np.minimum(starts[:, 0], horizon), stratum) + inner + tail


def _evaluate_polynomial(coefficients: Any, x: Any) -> Any:
    """Apply Horner's rule to arrays or tensors; `coefficients` start with the constant."""
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _select_stratum(table: Array, stratum: Tensor | None) -> Tensor:
    """Select each row's entry of a table whose first axis is the stratum."""
    return (
        create_data_constant(table[0]) if stratum is None else create_data_constant(table)[stratum]
    )


def _combine_basis(basis: Array, weights: Tensor, stratum: Tensor | None) -> Tensor:
    """Combine a basis (stratum, point, weight) to values whose last axes are row and point.

    `weights` is one vector, or has leading axes of which the last broadcasts against the rows.
    """
    flat = create_data_constant(basis.reshape(-1, basis.shape[-1]).T)
    values = (weights[None] if weights.ndim == 1 else weights) @ flat
    if stratum is None:
        return values
    point_index = stratum[:, None] * basis.shape[1] + np.arange(basis.shape[1])
    return values[..., 0, :][..., point_index]
