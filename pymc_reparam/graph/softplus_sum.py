"""The sum of a logistic likelihood's terms, with one logarithm for several rows."""

from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.kernels import BatchFlags, Kernel, create_kernel
from pymc_reparam.linalg.arrays import sum_logarithms


def sum_softplus(x: Array) -> Array:
    """The sum of log(1 + exp(x)) over the last axis, with one logarithm for several elements."""
    factors = np.exp(x)
    factors += 1
    total = sum_logarithms(factors)
    return total if np.isfinite(total).all() else np.logaddexp(0, x).sum(axis=-1)


class _SoftplusSum(OpFromGraph):
    """The inner graph serves gradients and compilation, and `sum_softplus` serves batches."""


@cache
def _create_op() -> _SoftplusSum:
    x = pt.dvector()
    return _SoftplusSum([x], [pt.softplus(x).sum()], inline=True)


def build_softplus_sum(x: Tensor) -> Tensor:
    """Build `softplus(x).sum()` for a vector."""
    return _create_op()(x)


@create_kernel.register
def _create_softplus_sum_kernel(op: _SoftplusSum, node: Apply, batched: BatchFlags) -> Kernel:
    return sum_softplus
