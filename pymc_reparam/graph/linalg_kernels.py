"""Batched kernels of matrix products, factorizations and solves.

Each accepts any number of leading axes, so it supports a core Op and its `Blockwise`. A matrix
that cannot be factored gives NaN for that point only.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.sparse import SparseTensorType
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import TensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import Dot
from scipy.linalg import lapack

from pymc_reparam._typing import Array
from pymc_reparam.graph.kernels import BatchFlags, Kernel, create_kernel, create_loop_kernel
from pymc_reparam.linalg.arrays import multiply_stacks
from pymc_reparam.linalg.structured import StructuredMatrix

_MIN_LAPACK_SIZE = 24
"""From this matrix size, one LAPACK call per point is faster than NumPy across the batch."""


def _multiply_matrices(a: Array, b: Array) -> Array:
    # Against an unbatched matrix the whole batch is one product, not one per point.
    if a.ndim == 2 and b.ndim == 3:
        if b.shape[-1] == 1:
            return (b[..., 0] @ a.T)[..., None]
        columns = b.transpose(2, 0, 1).reshape(b.shape[2] * len(b), b.shape[1])
        return (columns @ a.T).reshape(b.shape[2], len(b), len(a)).transpose(1, 2, 0)
    if a.ndim == 3 and b.ndim == 2:
        rows = a.reshape(len(a) * a.shape[1], a.shape[2])
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return multiply_stacks(a, b)


def _multiply_by_constant(a: Array | StructuredMatrix, b: Array) -> Array:
    if not isinstance(a, StructuredMatrix):
        return _multiply_matrices(a, b)
    return a.multiply_columns(b[..., 0].T).T[..., None]


def _prepare_constant(matrix: Array) -> Array | StructuredMatrix:
    return StructuredMatrix(matrix) if StructuredMatrix.is_large_enough(matrix) else matrix


def specialize_constant_product(kernel: Kernel, node: Apply) -> tuple[Kernel, Kernel] | None:
    """For a constant matrix times a batch of vectors, return a preparation and a new kernel."""
    if kernel is _multiply_matrices and node.inputs[1].type.shape[1:] == (1,):
        return _prepare_constant, _multiply_by_constant
    return None


def _apply_to_matrices(function: Callable[..., Array], *operands: Array) -> Array:
    """Apply a stacked LAPACK routine whose result has the shape of its last operand."""
    try:
        return function(*operands)
    except np.linalg.LinAlgError:
        shape = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
        operands = tuple(np.broadcast_to(x, shape + x.shape[-2:]) for x in operands)
        if not shape:
            return np.full(operands[-1].shape, np.nan)
        return np.array([_apply_to_matrices(function, *point) for point in zip(*operands)])


def _factor_cholesky(matrices: Array, lower: bool) -> Array:
    if matrices.shape[-1] < _MIN_LAPACK_SIZE:
        return _apply_to_matrices(lambda x: np.linalg.cholesky(x, upper=not lower), matrices)
    # In place on the transposed view, which avoids both copies that NumPy makes.
    factors = np.array(matrices, float, order="C")
    for factor in factors.reshape(-1, *factors.shape[-2:]):
        if lapack.dpotrf(factor.T, lower=not lower, overwrite_a=True)[1]:
            factor[:] = np.nan
    return factors


def _solve_triangular(matrix: Array, columns: Array, lower: bool, unit: bool = False) -> Array:
    size = matrix.shape[-1]
    shape = np.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    columns = np.broadcast_to(columns, shape + columns.shape[-2:])

    def solve_system(factor: Array, right_side: Array) -> Array:
        solution, info = lapack.dtrtrs(factor.T, right_side, not lower, 1, unit)
        return solution * np.nan if info else solution

    if matrix.size == size**2 and columns.size:
        stacked = np.moveaxis(columns, -2, 0)
        solution = solve_system(matrix.reshape(size, size), stacked.reshape(size, -1))
        return np.moveaxis(solution.reshape(stacked.shape), 0, -2)
    if size >= _MIN_LAPACK_SIZE and matrix.shape[:-2] == shape:
        pairs = zip(matrix.reshape(-1, size, size), columns.reshape(-1, *columns.shape[-2:]))
        return np.reshape([solve_system(*pair) for pair in pairs], columns.shape)
    rows = np.empty((size, *shape, columns.shape[-1]))
    for i in range(size) if lower else reversed(range(size)):
        solved = slice(i) if lower else slice(i + 1, size)
        rows[i] = columns[..., i, :]
        if len(rows[solved]):
            rows[i] -= np.einsum("...j,j...k->...k", matrix[..., i, solved], rows[solved])
        if not unit:
            rows[i] /= matrix[..., i, i, None]
    return np.moveaxis(rows, 0, -2)


def _solve_system(op: Any, matrix: Array, right_side: Array) -> Array:
    columns = right_side[..., None] if op.b_ndim == 1 else right_side
    if isinstance(op, SolveTriangular):
        solution = _solve_triangular(matrix, columns, op.lower, op.unit_diagonal)
    elif isinstance(op, CholeskySolve):
        factor = matrix if op.lower else matrix.mT
        solution = _solve_triangular(factor.mT, _solve_triangular(factor, columns, True), False)
    else:
        if op.assume_a != "gen":
            # A symmetric solver reads one triangle only.
            triangle = np.tril(matrix if op.lower else matrix.mT)
            matrix = triangle + np.tril(triangle, -1).mT
        solution = _apply_to_matrices(np.linalg.solve, matrix, columns)
    return solution[..., 0] if op.b_ndim == 1 else solution


def _find_stacked_function(op: Any) -> Kernel | None:
    match op:
        case Dot():
            return _multiply_matrices
        case Cholesky():
            return lambda x: _factor_cholesky(x, op.lower)
        case SolveTriangular() | CholeskySolve() | Solve(assume_a="gen" | "sym" | "pos"):
            return lambda matrix, right_side: _solve_system(op, matrix, right_side)
        case MatrixInverse():
            return lambda x: _apply_to_matrices(np.linalg.inv, x)
        case Det():
            return np.linalg.det
    return None


@create_kernel.register(Dot)
@create_kernel.register(Cholesky)
@create_kernel.register(SolveTriangular)
@create_kernel.register(CholeskySolve)
@create_kernel.register(Solve)
@create_kernel.register(MatrixInverse)
@create_kernel.register(Det)
def _create_matrix_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    function = _find_stacked_function(op)
    if function is None or any(var.dtype.startswith("complex") for var in node.inputs):
        return create_loop_kernel(node, batched)
    dtype = node.outputs[0].dtype
    if dtype == "float64" and all(var.dtype == dtype for var in node.inputs):
        return function
    return lambda *arrays: np.asarray(function(*(np.asarray(x, dtype) for x in arrays)), dtype)


@create_kernel.register
def _create_log_determinant_kernel(op: SLogDet, node: Apply, batched: BatchFlags) -> Kernel:
    return lambda x: [
        np.asarray(y, var.dtype) for y, var in zip(np.linalg.slogdet(x), node.outputs)
    ]


@create_kernel.register
def _create_blockwise_kernel(op: Blockwise, node: Apply, batched: BatchFlags) -> Kernel:
    if _find_stacked_function(op.core_op) or isinstance(op.core_op, SLogDet):
        return create_kernel(op.core_op, node, batched)
    if not any(batched) and op.batch_ndim(node):
        return create_loop_kernel(node, batched)
    # All leading axes are flattened into the batch axis of the core Op's kernel.
    core_ndims = [len(signature) for signature in op.inputs_sig]
    core_inputs = [
        TensorType(var.dtype, var.type.shape[var.ndim - ndim :])()
        for var, ndim in zip(node.inputs, core_ndims)
    ]
    core_node = op.core_op.make_node(*core_inputs)
    core_batched = [
        flag or not all(var.type.broadcastable[: var.ndim - ndim])
        for var, ndim, flag in zip(node.inputs, core_ndims, batched)
    ]
    core_kernel = create_kernel(op.core_op, core_node, core_batched)

    def evaluate_node(*arrays: Array) -> Any:
        splits = [
            (x.shape[: x.ndim - n], x.shape[x.ndim - n :]) for x, n in zip(arrays, core_ndims)
        ]
        shape = np.broadcast_shapes(*(leading for leading, _ in splits))
        result = core_kernel(
            *(
                np.broadcast_to(x, shape + core).reshape(-1, *core) if flag else x.reshape(core)
                for x, (_, core), flag in zip(arrays, splits, core_batched)
            )
        )
        if not shape:
            return result
        if len(node.outputs) > 1:
            return [x.reshape(shape + x.shape[1:]) for x in result]
        return result.reshape(shape + result.shape[1:])

    evaluate_node.is_loop = getattr(core_kernel, "is_loop", False)  # type: ignore[attr-defined]
    return evaluate_node


@create_kernel.register(SparseDot)
@create_kernel.register(StructuredDot)
def _create_sparse_product_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    is_sparse = [isinstance(var.type, SparseTensorType) for var in node.inputs]
    if sum(is_sparse) != 1 or list(batched) != [not flag for flag in is_sparse]:
        return create_loop_kernel(node, batched)
    dtype = node.outputs[0].dtype

    def multiply_along_axis(matrix: Any, dense: Array, axis: int) -> Array:
        columns = np.moveaxis(dense, axis, 0)
        product = np.asarray(matrix @ columns.reshape(len(columns), -1), dtype)
        return np.moveaxis(product.reshape(-1, *columns.shape[1:]), 0, axis)

    if is_sparse[0]:
        return lambda matrix, dense: multiply_along_axis(matrix, dense, 1)
    return lambda dense, matrix: multiply_along_axis(matrix.T, dense, -1)
