"""The product of a sparse matrix in coordinate format with a vector, as one graph node."""

from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply
from scipy import sparse

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.kernels import BatchFlags, Kernel, create_kernel


class _SparseProduct(OpFromGraph):
    """Compilers inline it, and batched evaluation needs no array over the non-zero entries."""


@cache
def _create_operation() -> _SparseProduct:
    base, values, vector = pt.vector("base"), pt.vector("values"), pt.vector("vector")
    rows, columns = pt.lvector("rows"), pt.lvector("columns")
    result = base[rows].inc(values * vector[columns])
    return _SparseProduct([base, rows, columns, values, vector], [result], inline=True)


def add_sparse_product(
    base: Tensor, rows: Tensor, columns: Tensor, values: Tensor, vector: Tensor
) -> Tensor:
    """Return `base + matrix @ vector`, where `matrix[rows, columns]` is the sum of `values`."""
    operation = _create_operation()
    return operation(base, rows.astype("int64"), columns.astype("int64"), values, vector)


@create_kernel.register
def _create_sparse_product_kernel(op: _SparseProduct, node: Apply, batched: BatchFlags) -> Kernel:
    if any(batched[1:4]) or not batched[4]:
        return create_kernel.dispatch(OpFromGraph)(op, node, batched)
    cached: list[tuple[Array, sparse.csr_array]] = []

    def evaluate_node(
        base: Array, rows: Array, columns: Array, values: Array, vector: Array
    ) -> Array:
        # The constants are recomputed together, so one of them identifies the matrix.
        if not cached or cached[0][0] is not values:
            shape = (base.shape[-1], vector.shape[-1])
            cached[:] = [(values, sparse.csr_array((values, (rows, columns)), shape))]
        return np.add(base, (cached[0][1] @ vector.T).T, order="C")

    return evaluate_node
