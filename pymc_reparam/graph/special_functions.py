"""Special functions of large float64 arrays, in vectorized NumPy operations.

SciPy evaluates them element by element, and so does NumPy's log1p without AVX-512. Looking up the
coefficients of a piecewise polynomial takes a third of that time, and the error stays within a few
rounding errors. Small arrays and values outside a table go to the library's function.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import special

from pymc_reparam._typing import Array

_MIN_SIZE = 8192
"""For fewer elements, the overhead of further NumPy calls exceeds the gain."""
_NODES = np.polynomial.chebyshev.chebpts1(5)
_HAS_SIMD_LOG1P = any(
    not target["current"].startswith("baseline")
    for target in np.lib.introspect.opt_func_info("^log1p$", "float64").get("log1p", {}).values()
)


def _is_large(x: Array) -> bool:
    return x.size >= _MIN_SIZE and x.dtype == np.float64


class _PiecewisePolynomial:
    """Interpolates `function` between `lower` and `upper` at the Chebyshev nodes of each cell."""

    def __init__(self, function: Callable[[Array], Array], lower: float, upper: float) -> None:
        self._function, self._lower, self._upper = function, lower, upper

    def _list_edges(self) -> Array:
        """List the boundaries of the cells, in increasing order."""
        raise NotImplementedError

    def _locate_cells(self, x: Array) -> tuple[Array, Array]:
        """Return the index of each element's cell, and its distance from the lower edge."""
        raise NotImplementedError

    @cached_property
    def _coefficients(self) -> Array:
        """By decreasing power and by cell."""
        edges = self._list_edges()
        starts, widths = edges[:-1, None], np.diff(edges)[:, None]
        # The nodes have few significant bits, so that they are exact in every cell.
        nodes = np.round((_NODES + 1) * 512) / 1024
        values = self._function(starts + widths * nodes)
        centre = values[:, len(nodes) // 2, None]
        coefficients = np.linalg.solve(np.vander(nodes), (values - centre).T)
        coefficients[-1] += centre[:, 0]
        return np.ascontiguousarray(coefficients / np.vander(widths[:, 0], len(nodes)).T)

    def _interpolate_values(self, x: Array) -> Array:
        cells, offsets = self._locate_cells(x)
        result = self._coefficients[0].take(cells)
        for coefficients in self._coefficients[1:]:
            result *= offsets
            result += coefficients.take(cells)
        return result

    def __call__(self, x: Array) -> Array:
        if not _is_large(x):
            return self._function(x)
        if self._lower <= x.min() and x.max() < self._upper:
            return self._interpolate_values(x)
        outside = np.flatnonzero(~((self._lower <= x) & (x < self._upper)))
        if len(outside) > x.size // 2:
            return self._function(x)
        result = x.copy()
        result.put(outside, self._lower)
        result = self._interpolate_values(result)
        result.put(outside, self._function(x.take(outside)))
        return result


class _UniformTable(_PiecewisePolynomial):
    """Cells of equal width between integer bounds."""

    _CELLS_PER_UNIT = 256

    def _list_edges(self) -> Array:
        count = int(self._upper - self._lower) * self._CELLS_PER_UNIT
        return np.linspace(self._lower, self._upper, count + 1)

    def _locate_cells(self, x: Array) -> tuple[Array, Array]:
        starts = x * self._CELLS_PER_UNIT
        np.floor(starts, out=starts)
        cells = starts.astype(np.intp)
        cells -= int(self._lower) * self._CELLS_PER_UNIT
        starts *= 1 / self._CELLS_PER_UNIT
        return cells, np.subtract(x, starts, out=starts)


class _GeometricTable(_PiecewisePolynomial):
    """Cells between two powers of 2, indexed by the exponent and the leading bits of a float."""

    _OFFSET_BITS = 44

    def _list_edges(self) -> Array:
        first, last = np.array([self._lower, self._upper]).view(np.int64) >> self._OFFSET_BITS
        return (np.arange(first, last + 1) << self._OFFSET_BITS).view(np.float64)

    def _locate_cells(self, x: Array) -> tuple[Array, Array]:
        cells = x.view(np.int64) >> self._OFFSET_BITS
        starts = (cells << self._OFFSET_BITS).view(np.float64)
        cells -= np.float64(self._lower).view(np.int64) >> self._OFFSET_BITS
        return cells, np.subtract(x, starts, out=starts)


def compute_log1p(x: Array) -> Array:
    """Compute log(1 + x) from the logarithm and a correction for the rounding of 1 + x."""
    if _HAS_SIMD_LOG1P or not _is_large(x) or not (x.min() > -1 and x.max() < 1e15):
        return np.log1p(x)
    rounded = x + 1
    correction = rounded - 1
    np.subtract(x, correction, out=correction)
    correction /= rounded
    return np.add(np.log(rounded, out=rounded), correction, out=correction)


def compute_log1mexp(x: Array) -> Array:
    """Compute log(1 - exp(x))."""
    if not _is_large(x):
        return np.where(x < -0.6931, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))
    # expm1 is slow, and further from zero the subtraction loses at most a few bits.
    result, near_zero = compute_log1p(-np.exp(x)), np.flatnonzero(x > -1 / 32)
    result.put(near_zero, np.log(-np.expm1(x.take(near_zero))))
    return result


def _compute_direct_softplus(x: Array) -> Array:
    if np.ndim(x) == 0 or not x.max(initial=0) < (700 if x.itemsize == 8 else 80):
        return np.maximum(x, 0) + compute_log1p(np.exp(-np.abs(x)))
    result = np.exp(x)
    return np.log1p(result, out=result)


compute_softplus = (
    _compute_direct_softplus
    if _HAS_SIMD_LOG1P
    else _UniformTable(_compute_direct_softplus, -12.0, 12.0)
)
compute_log_gamma = _GeometricTable(special.gammaln, 2.0**-12, 2.0**20)
compute_log_ndtr = _UniformTable(special.log_ndtr, -12.0, 6.0)
