"""Small operations on NumPy arrays that several layers share."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import lapack

from pymc_reparam._typing import Array


def replace_non_finite(log_densities: Array) -> Array:
    return np.where(np.isfinite(log_densities), log_densities, -np.inf)


def is_upper_triangular(matrix: Array) -> bool:
    """Small matrices are not tested, since that takes as long as the general algorithms."""
    is_large_square = len(matrix) == matrix.shape[1] >= 64
    return is_large_square and not matrix[-1, :-1].any() and not np.tril(matrix, -1).any()


def invert_matrix(matrix: Array) -> Array:
    """Invert `matrix`, with an eighth of the operations if it is upper triangular."""
    if is_upper_triangular(matrix) and np.diag(matrix).all():
        return lapack.dtrtri(matrix)[0]
    return np.linalg.inv(matrix)


def compute_qr_triangle(*blocks: Array) -> Array:
    """The upper triangle R, with a positive diagonal, of the stacked rows' QR factorization."""
    triangle = np.vstack(blocks)
    if not is_upper_triangular(triangle):
        triangle = np.linalg.qr(triangle, mode="r")
    return triangle * np.sign(np.diag(triangle))[:, None]


def compute_log_determinant(triangle: Array) -> float:
    return float(np.log(np.abs(np.diag(triangle))).sum())


def map_arrays(function: Callable[[Array], Any], tree: Any) -> Any:
    """A copy of nested dataclasses and lists, with `function` applied to each array in order."""
    if isinstance(tree, np.ndarray | np.floating):
        return function(np.asarray(tree))
    if isinstance(tree, list):
        return [map_arrays(function, item) for item in tree]
    if is_dataclass(tree) and not isinstance(tree, type):
        mapped = {f.name: map_arrays(function, getattr(tree, f.name)) for f in fields(tree)}
        return replace(tree, **mapped)
    return tree


def multiply_stacks(a: Array, b: Array) -> Array:
    """Compute `a @ b`. BLAS is several times slower than dot products for a few long vectors."""
    if (
        min(a.ndim, b.ndim) >= 2
        and a.shape[-1] >= 256
        and a.shape[-2] * b.shape[-1] <= 64
        and a.strides[-1] == b.strides[-2] == a.itemsize
    ):
        return np.vecdot(a[..., :, None, :], b.mT[..., None, :, :])
    return a @ b


def sum_logarithms(x: Array) -> Array:
    """Sum the logs of non-negative `x` over its last axis, with one log for several elements."""
    length, group_size = x.shape[-1], 16
    if length >= 8 * group_size:
        end = length - length % group_size
        products = x[..., :end].reshape(*x.shape[:-1], group_size, -1).prod(axis=-2)
        # Within these bounds no partial product can have overflowed or lost precision.
        if x.min() > 1e-18 and products.max() < np.inf:
            return np.log(products).sum(axis=-1) + np.log(x[..., end:]).sum(axis=-1)
    return np.log(x).sum(axis=-1)
