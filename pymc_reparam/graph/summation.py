"""Sum a simplified log density over its rows with as few operations per row as possible.

The sum propagates constant weights through every linear operation. Terms that do not depend on
the parameters become one number, linear terms become a short dot product, each branch of a switch
on the data is evaluated on its own rows only, and identical rows are evaluated once.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Softplus
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.kernels import create_kernel
from pymc_reparam.graph.simplification import SELECTION_OPS, Simplifier, unpack_node
from pymc_reparam.graph.softplus_sum import build_softplus_sum

_MIN_SIZE = 48
"""A smaller array is summed directly: the overhead of more nodes would exceed the saving."""
_MIN_PRODUCT_ROWS = 128
_MAX_DISTINCT_FRACTION = 0.75
_MAX_TERMS = 200
"""A bound on the expansion of one sum, which is exponential in graphs that reuse their terms."""


def build_sum(simplifier: Simplifier, var: Tensor) -> Tensor:
    """Build the sum of all elements of a simplified variable."""
    return simplifier.simplify_graph(
        _SumBuilder(simplifier).build_term(var, np.ones(simplifier.get_shape(var)))
    )


class _SumBuilder:
    def __init__(self, simplifier: Simplifier) -> None:
        self._simplifier, self._term_count = simplifier, 0

    def build_term(self, var: Tensor, weights: Array) -> Tensor:
        """Build the sum of `weights * var`, in which an element of zero weight has no effect."""
        simplifier = self._simplifier
        shape = simplifier.get_shape(var)
        shape = (1,) * (weights.ndim - len(shape)) + shape
        axes = tuple(i for i, length in enumerate(shape) if length != weights.shape[i])
        weights = weights.sum(axes).reshape(simplifier.get_shape(var))
        if isinstance(var, Constant) or not weights.any():
            is_used = weights != 0
            return simplifier.create_constant(weights[is_used] @ simplifier.values[var][is_used])
        self._term_count += 1
        if weights.size >= _MIN_SIZE and self._term_count < _MAX_TERMS:
            if (distributed := self._distribute_weights(var, weights)) is not None:
                return distributed
            var, weights = _drop_redundant_rows(simplifier, var, weights)
            if (products := self._build_softplus_products(var, weights)) is not None:
                return products
        if weights.size == 1:
            return var.squeeze() if weights.item() == 1 else var.squeeze() * weights.item()
        if (weights == 1).all():
            return var.sum()
        if not weights.all():
            var = pt.switch(weights != 0, var, 0.0)
        return var @ weights if var.ndim == 1 else (var * weights).sum()

    def _distribute_weights(self, var: Tensor, weights: Array) -> Tensor | None:
        simplifier, build_term = self._simplifier, self.build_term
        if var.dtype != "float64":
            return None

        def is_scalar(x: Tensor) -> bool:
            return simplifier.get_size(x) == 1

        def is_finite_constant(x: Tensor) -> bool:
            return isinstance(x, Constant) and bool(np.isfinite(x.data).all())

        match unpack_node(var):
            case ps.Add(), *terms:
                return pt.add(*(build_term(x, weights) for x in terms))
            case ps.Sub(), a, b:
                return build_term(a, weights) + build_term(b, -weights)
            case ps.Neg(), x:
                return build_term(x, -weights)
            case ps.Mul(), a, b:
                for x, other in ((a, b), (b, a)):
                    if is_finite_constant(x):
                        return build_term(other, weights * x.data)
                    if is_scalar(x):
                        return x.squeeze() * build_term(other, weights)
            case ps.TrueDiv(), a, b if is_scalar(b):
                return build_term(a, weights) / b.squeeze()
            case ps.Sqr(), x:
                match unpack_node(x):
                    case ps.TrueDiv(), a, b if is_scalar(b):
                        return build_term(simplifier.simplify_graph(pt.sqr(a)), weights) / pt.sqr(
                            b.squeeze()
                        )
                return self._build_sum_of_squares(x, weights)
            case ps.Switch(), Constant() as condition, a, b:
                is_true = condition.data != 0
                return build_term(a, weights * is_true) + build_term(b, weights * ~is_true)
            case ps.Switch(), condition, a, b if is_scalar(condition):
                return pt.switch(
                    condition.squeeze(), build_term(a, weights), build_term(b, weights)
                )
            case CheckAndRaise() as op, value, *conditions:
                # A negative weight would turn the -inf of a failed check into +inf.
                if (weights >= 0).all():
                    return op(build_term(value, weights), *conditions)
            case Sum() as op, x:
                expanded = np.expand_dims(weights, op.axis)
                return build_term(x, np.broadcast_to(expanded, simplifier.get_shape(x)))
            case LogSoftmax() as op, x:
                return build_term(
                    simplifier.simplify_graph(x - pt.logsumexp(x, op.axis, True)), weights
                )
            case Dot(), matrix, x if is_finite_constant(matrix) and var.ndim == 2:
                return build_term(x, matrix.data.T @ weights)
            case Join() as op, *parts:
                lengths = [simplifier.get_shape(x)[op.axis] for x in parts]
                return pt.add(
                    *map(build_term, parts, np.split(weights, np.cumsum(lengths), op.axis))
                )
            case op, x, *others if isinstance(op, SELECTION_OPS):
                if all(isinstance(other, Constant) for other in others):
                    shape, size = simplifier.get_shape(x), simplifier.get_size(x)
                    select = create_kernel(op, var.owner, [False] * len(var.owner.inputs))
                    sources = select(np.arange(size).reshape(shape), *(y.data for y in others))
                    totals = np.bincount(sources.ravel(), weights.ravel(), size)
                    return build_term(x, totals.reshape(shape))
        return None

    def _build_softplus_products(self, var: Tensor, weights: Array) -> Tensor | None:
        """Sum the rows of the commonest weight as the logarithm of a product."""
        op, *inputs = unpack_node(var)
        if not isinstance(op, Softplus) or var.ndim != 1 or var.dtype != "float64":
            return None
        values, counts = np.unique(weights, return_counts=True)
        weight = values[counts.argmax()]
        if weight == 0 or counts.max() < max(_MIN_PRODUCT_ROWS, len(weights) / 3):
            return None
        if len(values) == 1:
            return weight * build_softplus_sum(inputs[0])
        selected = select_rows(self._simplifier, inputs[0], np.flatnonzero(weights == weight))
        remainder = self.build_term(var, weights * (weights != weight))
        return weight * build_softplus_sum(selected) + remainder

    def _build_sum_of_squares(self, residual: Tensor, weights: Array) -> Tensor | None:
        """Reduce the squared residuals of a linear predictor to a triangular system."""
        simplifier = self._simplifier
        if residual.ndim != 1 or not ((weights >= 0).all() or (weights <= 0).all()):
            return None
        match unpack_node(residual):
            case ps.Sub(), Constant() as outcome, mean:
                form = simplifier.find_linear_form(mean)
            case _:
                return None
        if form is None or 4 * sum(x.shape[1] for x, _ in form) > len(weights):
            return None
        columns = [*(x for x, _ in form), outcome.data[:, None]]
        matrix = np.hstack([np.broadcast_to(x, (len(weights), x.shape[1])) for x in columns])
        if not np.isfinite(matrix).all():
            return None
        factor = np.linalg.qr(np.sqrt(np.abs(weights))[:, None] * matrix, mode="r")
        reduced = factor[:, -1] - pt.dot(factor[:, :-1], pt.concatenate([x for _, x in form]))
        return np.sign(weights.sum()) * pt.sqr(reduced).sum()


def _drop_redundant_rows(
    simplifier: Simplifier, var: Tensor, weights: Array
) -> tuple[Tensor, Array]:
    """Restrict `var` to its distinct rows of nonzero weight, and add up their weights."""
    rows = np.flatnonzero(weights.reshape(len(weights), -1).any(axis=1))
    first_rows, codes = find_distinct_rows(iterate_row_data(simplifier, var), rows)
    if len(rows) == len(weights) and len(first_rows) > _MAX_DISTINCT_FRACTION * len(weights):
        return var, weights
    totals = np.zeros((len(first_rows), *weights.shape[1:]))
    np.add.at(totals, codes, weights[rows])
    return select_rows(simplifier, var, first_rows), totals


def find_distinct_rows(columns: Iterable[Array], rows: Array) -> tuple[Array, Array]:
    """Group those `rows` that are equal in all `columns`.

    Returns the first row of each group, and the group of each of `rows`.
    """
    codes = np.zeros(len(rows), int)
    for column in columns:
        column_codes = pd.factorize(column[rows], use_na_sentinel=False)[0]
        codes = pd.factorize(codes * len(rows) + column_codes)[0]
        if codes.max() + 1 == len(rows):
            break
    return rows[np.unique(codes, return_index=True)[1]], codes


def iterate_row_data(simplifier: Simplifier, var: Tensor, given: Tensor = None) -> Iterator[Array]:
    """Yield the data columns that determine a row of `var`, apart from the same row of `given`."""
    pending, visited = [(var, 0)], {(given, 0)}
    while pending:
        var, axis = item = pending.pop()
        if item in visited:
            continue
        visited.add(item)
        length = simplifier.get_shape(var)[axis]
        if isinstance(var, Constant):
            yield from np.moveaxis(var.data, axis, -1).reshape(-1, length)
        elif (sources := find_row_sources(simplifier, var, axis)) is None:
            yield np.arange(length)
        else:
            pending += [(var.owner.inputs[i], source_axis) for i, source_axis in sources.items()]


def select_rows(simplifier: Simplifier, var: Tensor, rows: Array) -> Tensor:
    """Build `var[rows]` by selecting the rows of the data, so that no others are computed."""
    selected: dict[tuple[Tensor, int], Tensor] = {}

    def select_along_axis(var: Tensor, axis: int) -> Tensor:
        if (var, axis) not in selected:
            if not (sources := find_row_sources(simplifier, var, axis)):
                selected[var, axis] = simplifier.simplify_graph(var[(*[slice(None)] * axis, rows)])
            else:
                inputs = [
                    select_along_axis(x, sources[i]) if i in sources else x
                    for i, x in enumerate(var.owner.inputs)
                ]
                [selected[var, axis]] = simplifier.apply_node(var.owner, inputs)
        return selected[var, axis]

    return select_along_axis(var, 0)


def find_row_sources(simplifier: Simplifier, var: Tensor, axis: int) -> dict[int, int] | None:
    """Map the position of each input that `axis` of `var` runs along to that input's axis.

    Returns None unless each slice of `var` depends only on the same slice of those inputs.
    """
    if var.owner is None:
        return None
    op, inputs = var.owner.op, var.owner.inputs
    match op:
        case Dot() | Blockwise(Dot()) if var.ndim == 2:
            return {axis: axis}
        case Elemwise() | LogAddExp() | Alloc() if len(var.owner.outputs) == 1:
            operands = inputs[:1] if isinstance(op, Alloc) else inputs
            sources = {
                i: source_axis
                for i, x in enumerate(operands)
                if (source_axis := axis - var.ndim + x.ndim) >= 0
                and simplifier.get_shape(x)[source_axis] != 1
            }
            return None if sources and isinstance(op, Alloc) else sources
        case DimShuffle() if op.new_order[axis] != "x":
            return {0: op.new_order[axis]}
        case CheckAndRaise():
            return {0: axis}
        case CAReduce() | LogSumExp() if op.axis is not None:
            return {0: int(np.delete(np.arange(inputs[0].ndim), op.axis)[axis])}
        case Softmax() | LogSoftmax() | CumOp() | Join() if op.axis is not None:
            if axis not in np.atleast_1d(op.axis) % var.ndim:
                return dict.fromkeys(range(len(inputs)), axis)
        case Subtensor() if axis == 0 and op.idx_list[:1] == (slice(None),):
            return {0: 0}
        case AdvancedSubtensor() if axis == 0 and op.idx_list[0] == 0:
            arrays = {i: 0 for i, x in enumerate(inputs) if i and getattr(x, "ndim", 0)}
            is_aligned = all(
                inputs[i].dtype != "bool"
                and simplifier.get_shape(inputs[i]) == simplifier.get_shape(var)[:1]
                for i in arrays
            )
            return arrays if is_aligned and arrays else None
    return None
