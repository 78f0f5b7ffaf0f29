"""Specialize a graph to its data in one bottom-up pass.

PyTensor's rewriter takes longer than a whole fit, and it cannot use the values of the data. This
pass evaluates each node once, so it knows every shape and constant. It folds constants, merges
common subexpressions, removes checks that cannot fail, and substitutes numerically stable forms.
Shapes must not depend on the values of the inputs.
"""

from collections.abc import Mapping, Sequence
from enum import IntFlag
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Erf, Erfc, Sigmoid, Softplus
from pytensor.tensor import TensorType
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.shape import Reshape
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.kernels import SHAPE_OPS, create_kernel, return_first

SELECTION_OPS = (DimShuffle, Subtensor, AdvancedSubtensor, Reshape, Alloc)
"""The Ops whose output elements are elements of their first input."""
_MIN_PRODUCT_ROWS = 256
"""From this length, a sum of scaled data columns is faster as one matrix product."""


class Fact(IntFlag):
    """What holds for every element of a variable at every point, in exact arithmetic."""

    FINITE = 1
    NONNEGATIVE = 2
    POSITIVE = 2 | 4
    AT_MOST_ONE = 8


def unpack_node(var: Tensor) -> tuple[Any, ...]:
    """Return the scalar or core Op that computes `var` and its inputs, for pattern matching."""
    if var.owner is None:
        return (None,)
    op = var.owner.op
    if isinstance(op, Elemwise):
        op = op.scalar_op
    elif isinstance(op, Blockwise):
        op = op.core_op
    return (op, *var.owner.inputs)


def is_filled_with(var: Tensor, value: float) -> bool:
    """Return whether `var` is a constant whose elements all equal `value`."""
    return isinstance(var, Constant) and bool(np.all(var.data == value))


class Simplifier:
    """Builds simplified copies of graphs in the variables of `point`, which gives their values.

    The copies have static shapes and hold the current values of shared variables as constants.
    """

    def __init__(self, point: Mapping[Tensor, Array]) -> None:
        self.values: dict[Tensor, Any] = {}
        """The value at `point` of each simplified variable."""
        self._results: dict[Tensor, Tensor] = {}
        self._merged: dict[Any, Any] = {}
        self._facts: dict[Tensor, Fact] = {}
        self._lower_triangular: set[Tensor] = set()
        self._linear_forms: dict[Tensor, list[tuple[Array, Tensor]]] = {}
        for var, value in point.items():
            self.add_input(var, value)

    def add_input(self, var: Tensor, value: Array) -> None:
        """Allow later graphs to depend on `var`, which is finite and has the shape of `value`."""
        self.values[var], self._results[var], self._facts[var] = value, var, Fact.FINITE

    def replace_variable(self, var: Tensor, replacement: Tensor) -> None:
        """Read `var` as `replacement` in every later graph."""
        self._results[var] = self.simplify_graph(replacement.astype(var.dtype))

    def simplify_graph(self, graph: Tensor) -> Tensor:
        """Return the simplified copy of `graph`."""
        results = self._results
        stack = [graph]
        while stack:
            var = stack[-1]
            if var in results:
                stack.pop()
            elif var.owner is None:
                results[var] = self._simplify_leaf(var)
            elif pending := [x for x in var.owner.inputs if x not in results]:
                stack += pending
            else:
                outputs = self.apply_node(var.owner, [results[x] for x in var.owner.inputs])
                for old, new in zip(var.owner.outputs, outputs):
                    results.setdefault(old, new)
        return results[graph]

    def _simplify_leaf(self, var: Tensor) -> Tensor:
        if not isinstance(var, Constant | SharedVariable):
            raise ValueError(f"the graph depends on {var}, which is not among its inputs.")
        value = var.data if isinstance(var, Constant) else var.get_value(borrow=True)
        return self.create_constant(value, var.type)

    def create_constant(self, value: Any, like: Any = None) -> Tensor:
        """Create a simplified constant with the dtype of the type `like`; equal ones are merged."""
        key: Any = None
        if like is None or type(like) is TensorType:
            value = np.asarray(value, like and like.dtype)
            key = (value.dtype, value.shape, hash(value.tobytes()))
            known = self._merged.get(key)
            if known is not None and known.data.tobytes() == value.tobytes():
                return known
            like = TensorType(value.dtype.name, value.shape)
        elif isinstance(like, ps.ScalarType) and (key := (like, value.item())) in self._merged:
            return self._merged[key]
        var = self._merged[key] = like.make_constant(value)
        self._results[var], self.values[var] = var, var.data
        return var

    def get_shape(self, var: Tensor) -> tuple[int, ...]:
        """Return the shape of a simplified variable."""
        return np.shape(self.values[var])

    def get_size(self, var: Tensor) -> int:
        """Return the number of elements of a simplified variable."""
        return np.size(self.values[var])

    def apply_node(self, template: Apply, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Apply the Op of `template` to simplified inputs, which may have other shapes."""
        op = template.op
        if (outputs := self._merged.get(key := (op, *inputs))) is not None:
            return outputs
        node = Apply(op, inputs, [var.type() for var in template.outputs])
        kernel = create_kernel(op, node, [False] * len(inputs))
        is_constant = all(isinstance(x, Constant) for x in inputs) or isinstance(op, SHAPE_OPS)
        if kernel is return_first and not isinstance(op, ScalarFromTensor | TensorFromScalar):
            if isinstance(op, SpecifyAssumptions) and _assumes_lower_triangular(op):
                self._lower_triangular.add(inputs[0])
            return [inputs[0]]
        if isinstance(op, CheckAndRaise) and not is_constant:
            # A check that fails at this point must not stop the evaluation of the graph.
            kernel = return_first
        with np.errstate(all="ignore"):
            result = kernel(*(self.values[x] for x in inputs))
        values = result if len(node.outputs) > 1 else [result]
        if is_constant and not any(isinstance(x, np.random.Generator) for x in values):
            outputs = [self.create_constant(x, var.type) for x, var in zip(values, node.outputs)]
        else:
            outputs = node.outputs
            for var, value in zip(outputs, values):
                if type(var.type) is TensorType and var.type.shape != value.shape:
                    var.type = TensorType(var.dtype, value.shape)
                self._results[var], self.values[var] = var, value
            if len(outputs) == 1 and (rewritten := self._rewrite_variable(outputs[0])) is not None:
                outputs = [self._match_type(rewritten, outputs[0])]
        self._merged[key] = outputs
        return outputs

    def _match_type(self, graph: Any, var: Tensor) -> Tensor:
        """Simplify `graph`, a graph or a number, and give it the dtype and shape of `var`."""
        shape = self.get_shape(var)
        if isinstance(graph, bool | float):
            return self.create_constant(np.full(shape, graph), var.type)
        result = self.simplify_graph(graph.astype(var.dtype))
        if self.get_shape(result) == shape:
            return result
        return self.simplify_graph(pt.alloc(result, *shape))

    def has_fact(self, var: Tensor, fact: Fact) -> bool:
        """Return whether `fact` is known to hold for a simplified variable."""
        return fact in self._get_facts(var)

    def _get_facts(self, var: Tensor) -> Fact:
        if var not in self._facts:
            self._facts[var] = Fact(self._infer_facts(var))
        return self._facts[var]

    def _infer_facts(self, var: Tensor) -> int:
        if type(var.type) is not TensorType:
            return 0
        if isinstance(var, Constant):
            low, high = (var.data.min(), var.data.max()) if var.data.size else (1, 1)
            return (
                Fact.FINITE * bool(np.isfinite(low) and np.isfinite(high))
                | Fact.NONNEGATIVE * bool(low >= 0)
                | Fact.POSITIVE * bool(low > 0)
                | Fact.AT_MOST_ONE * bool(high <= 1)
            )
        op, *inputs = unpack_node(var)
        if isinstance(op, SELECTION_OPS):
            return self._get_facts(inputs[0])
        facts = [self._get_facts(x) for x in inputs]
        common = reduce(and_, facts)
        finite = common & Fact.FINITE
        positive = Fact.FINITE | Fact.POSITIVE if finite else Fact.NONNEGATIVE
        match op:
            case Join() | MakeVector():
                return common
            case ps.Exp() | Softplus():
                return positive
            case Sigmoid() | Softmax():
                return positive | Fact.AT_MOST_ONE
            case ps.Add() if Fact.NONNEGATIVE in common:
                return finite | max(fact & Fact.POSITIVE for fact in facts)
            case ps.Mul() if Fact.NONNEGATIVE in common:
                return common
            case ps.Sqr() | ps.Abs():
                return finite | common & Fact.POSITIVE | Fact.NONNEGATIVE
            case ps.TrueDiv() if Fact.POSITIVE | Fact.FINITE in facts[1]:
                is_fraction = Fact.POSITIVE in common and inputs[0] in _get_terms(inputs[1])
                is_fraction &= all(self.has_fact(x, Fact.POSITIVE) for x in _get_terms(inputs[1]))
                return facts[0] & ~Fact.AT_MOST_ONE | Fact.AT_MOST_ONE * is_fraction
            case ps.Sqrt() | ps.Reciprocal() | ps.Pow() if Fact.POSITIVE in facts[0] and finite:
                return positive
            case ps.Log() if Fact.POSITIVE in common:
                return finite
            case ps.Add() | ps.Sub() | ps.Mul() | ps.Neg() | Dot() | Sum() | CumOp() | LogSoftmax():
                return finite
        return 0

    def _rewrite_variable(self, var: Tensor) -> Any:
        """Return a graph or a number that is preferable to the new variable `var`, or None."""
        op, *inputs = unpack_node(var)
        if isinstance(var.owner.op, Elemwise):
            if var.type.shape[1:] == (1,) and var.type.shape[0] != 1:
                # Column vectors come from stacking; the other rewrites match plain vectors.
                return var.owner.op(*(x.squeeze(1) for x in inputs)).dimshuffle(0, "x")
            if any(isinstance(unpack_node(x)[0], Alloc) for x in inputs):
                return var.owner.op(*map(_remove_broadcast, inputs))
            if var.dtype == "bool":
                return self._rewrite_condition(op, inputs)
            if var.dtype == "float64":
                return self._rewrite_arithmetic(var, op, inputs)
        match op, *inputs:
            case CheckAndRaise(), value, *conditions:
                if all(isinstance(x, Constant) and x.data for x in conditions):
                    return value
            case DimShuffle(), x if isinstance(inner := unpack_node(x)[0], DimShuffle):
                order = [i if i == "x" else inner.new_order[i] for i in op.new_order]
                source = x.owner.inputs[0]
                if order == list(range(source.ndim)):
                    return source
                if None not in source.type.shape:
                    return source.dimshuffle(order)
            case All(), x if x.dtype == "bool" and x.ndim == 0:
                return x
            case All(), x if isinstance(unpack_node(x)[0], MakeVector) and x.dtype == "bool":
                return reduce(pt.and_, x.owner.inputs)
            case Sum(), x if isinstance(unpack_node(x)[0], Softmax):
                axes = [np.arange(x.ndim)[list(y.axis or ())].tolist() for y in (op, x.owner.op)]
                return 1.0 if axes[0] == axes[1] else None
            case Sum(axis=(axis,)), x if len(parts := self._get_stacked_parts(x, axis)) == 2:
                return (parts[0] + parts[1]).squeeze(axis)
            case LogSumExp(axis=(axis,)), x if len(parts := self._get_stacked_parts(x, axis)) == 2:
                return pt.logaddexp(*(self.simplify_graph(part.squeeze(axis)) for part in parts))
            case LogAddExp(), a, b:
                return self._rewrite_log_add_exp(a, b)
            case XLogY() | XLog1PY(), x, y if isinstance(x, Constant) or isinstance(y, Constant):
                log = self.simplify_graph(pt.log(y) if isinstance(op, XLogY) else pt.log1p(y))
                if self.has_fact(log, Fact.FINITE):
                    return x * log
                return pt.switch(pt.eq(x, 0), 0.0, x * log)
            case DimShuffle() | Reshape(), x, *_ if var.type == x.type and x.ndim < 2:
                return x
            case Cholesky(lower=True), x if isinstance(unpack_node(x)[0], Dot):
                factor, transposed = x.owner.inputs
                if (
                    factor in self._lower_triangular
                    and self.simplify_graph(factor.mT) is transposed
                ):
                    return factor * pt.sign(pt.diagonal(factor, 0, -2, -1))[..., None, :]
        return None

    def _get_stacked_parts(self, var: Tensor, axis: int) -> list[Tensor]:
        """Return the slices of length 1 that `var` joins along `axis`."""
        op, *parts = unpack_node(var)
        is_stack = isinstance(op, Join) and var.ndim > 1 and op.axis == axis % var.ndim
        return parts if is_stack and all(self.get_shape(x)[axis] == 1 for x in parts) else []

    def _rewrite_log_add_exp(self, a: Tensor, b: Tensor) -> Tensor | None:
        for x, other in ((a, b), (b, a)):
            # The zero component of a zero-inflated density is -inf on every nonzero row.
            for term in _get_terms(x) or [x]:
                if isinstance(term, Constant) and (is_zero := np.isneginf(term.data)).any():
                    rest = [y for y in _get_terms(x) if y is not term]
                    finite = pt.add(np.where(is_zero, 0.0, term.data), *rest)
                    return pt.switch(is_zero, other, pt.logaddexp(finite, other))
        return None

    def _rewrite_condition(self, op: Any, inputs: list[Tensor]) -> Any:
        match op, *inputs:
            case ps.AND() | ps.Mul() | ps.OR(), a, b:
                is_or = isinstance(op, ps.OR)
                for x, other in ((a, b), (b, a)):
                    if is_filled_with(x, is_or):
                        return is_or
                    if is_filled_with(x, not is_or):
                        return other
            case ps.IsNan() | ps.IsInf(), x if self.has_fact(x, Fact.FINITE):
                return False
            case ps.EQ(), a, b:
                if self._is_greater(a, b, strictly=True) or self._is_greater(b, a, strictly=True):
                    return False
            case ps.GT() | ps.GE() | ps.LT() | ps.LE(), a, b:
                a, b = (a, b) if isinstance(op, ps.GT | ps.GE) else (b, a)
                is_strict = isinstance(op, ps.GT | ps.LT)
                if self._is_greater(a, b, is_strict):
                    return True
                if self._is_greater(b, a, not is_strict):
                    return False
        return None

    def _is_greater(self, a: Tensor, b: Tensor, strictly: bool) -> bool:
        """Return whether `a` exceeds `b` everywhere; one of them must be a constant."""
        if isinstance(b, Constant):
            if is_filled_with(b, -np.inf):
                return self.has_fact(a, Fact.FINITE)
            fact = Fact.POSITIVE if strictly else Fact.NONNEGATIVE
            return bool(np.all(b.data <= 0)) and self.has_fact(a, fact)
        if is_filled_with(a, np.inf):
            return self.has_fact(b, Fact.FINITE)
        return not strictly and is_filled_with(a, 1) and self.has_fact(b, Fact.AT_MOST_ONE)

    def _rewrite_arithmetic(self, var: Tensor, op: Any, inputs: list[Tensor]) -> Any:
        first = int(isinstance(op, ps.Switch | ps.Second))
        if any(isinstance(x, Constant) and x.dtype != var.dtype for x in inputs[first:]):
            operands = [
                self.create_constant(x.data, var.type) if isinstance(x, Constant) else x
                for x in inputs[first:]
            ]
            return self.apply_node(var.owner, inputs[:first] + operands)[0]
        match op, *inputs:
            case (ps.Identity(), x) | (ps.Second(), _, x):
                return x
            case ps.Switch(), Constant() as condition, if_true, if_false:
                if condition.data.all() or not condition.data.any():
                    return if_true if condition.data.all() else if_false
                return _merge_branches(condition, if_true, if_false)
            case ps.Log(), x:
                return self._build_stable_log(x)
            case ps.Log1p(), x:
                match unpack_node(x):
                    case ps.Exp(), y:
                        return pt.softplus(y)
                    case ps.Neg(), y if isinstance(unpack_node(y)[0], ps.Exp):
                        return pt.log1mexp(y.owner.inputs[0])
                    case ps.Neg(), y if (complement := self._build_complement(y)) is not None:
                        return pt.log(complement)
            case ps.Neg(), x if isinstance(unpack_node(x)[0], ps.Neg):
                return x.owner.inputs[0]
            case ps.Pow(), x, exponent:
                if is_filled_with(exponent, 2):
                    return pt.sqr(x)
                if not isinstance(exponent, Constant) and self.has_fact(x, Fact.POSITIVE):
                    return pt.exp(exponent * pt.log(x))
            case ps.Sub(), a, b:
                if is_filled_with(b, 0):
                    return a
                if is_filled_with(a, 1):
                    return self._build_complement(b)
                if is_filled_with(b, 1) and isinstance(unpack_node(a)[0], ps.Exp):
                    return pt.expm1(a.owner.inputs[0])
            case ps.TrueDiv(), a, b:
                if is_filled_with(b, 1):
                    return a
                odds = _find_added_to_one(b)
                if odds is not None and isinstance(unpack_node(odds)[0], ps.Exp):
                    log_odds = odds.owner.inputs[0]
                    return pt.sigmoid(log_odds) if a is odds else a * pt.sigmoid(-log_odds)
            case ps.Add() | ps.Mul(), a, b:
                for x, other in ((a, b), (b, a)):
                    if is_filled_with(x, isinstance(op, ps.Mul)):
                        return other
                if isinstance(op, ps.Add):
                    pairs = zip(self._get_stacked_parts(a, -1), self._get_stacked_parts(b, -1))
                    if (sums := [x + y for x, y in pairs]) and self.get_shape(var)[-1] == 2:
                        return pt.concatenate(sums, -1)
                    if self._is_complement(a, b) or self._is_complement(b, a):
                        return 1.0
                    return self._merge_linear_forms(var, a, b)
        return None

    def _is_complement(self, a: Tensor, b: Tensor) -> bool:
        if not (self.has_fact(a, Fact.AT_MOST_ONE) and self.has_fact(b, Fact.AT_MOST_ONE)):
            return False
        return not isinstance(b, Constant) and self.simplify_graph(1 - b) is a

    def _build_complement(self, x: Tensor) -> Tensor | None:
        """Build a form of `1 - x` without cancellation, if there is one."""
        match unpack_node(x):
            case Sigmoid(), y:
                return pt.sigmoid(-y)
            case Erf(), y:
                return pt.erfc(y)
            case ps.TrueDiv(), part, total if len(terms := _get_terms(total)) == 2:
                if part in terms:
                    return terms[1 - terms.index(part)] / total
            case op, y, *others if isinstance(op, SELECTION_OPS):
                if (complement := self._build_complement(y)) is not None:
                    return self.apply_node(x.owner, [self.simplify_graph(complement), *others])[0]
        return None

    def _build_stable_log(self, x: Tensor) -> Tensor | None:
        """Build a form of `log(x)` that cannot overflow or underflow, if there is one."""
        match unpack_node(x):
            case ps.Exp(), y:
                return y
            case Sigmoid(), y:
                return -pt.softplus(-y)
            case Erfc(), y:
                # Below -6, erfc equals 2 to machine precision and erfcx approaches overflow.
                clipped = pt.maximum(y, -6.0)
                return pt.log(pt.erfcx(clipped)) - pt.sqr(clipped)
            case Softmax() as op, y:
                return pt.special.log_softmax(y, op.axis)
            case Sum() as op, y if isinstance(unpack_node(y)[0], ps.Exp):
                return pt.logsumexp(y.owner.inputs[0], op.axis)
            case ps.Add(), a, b:
                if (other := _find_added_to_one(x)) is not None:
                    return pt.log1p(other)
                is_exponential = all(isinstance(unpack_node(y)[0], ps.Exp) for y in (a, b))
                if is_exponential and self.get_size(a) == self.get_size(b):
                    return pt.logaddexp(a.owner.inputs[0], b.owner.inputs[0])
            case ps.Sub(), a, b if is_filled_with(a, 1):
                return pt.log1p(-b)
            case Join(), *_ if len(parts := self._get_stacked_parts(x, -1)) == 2:
                return pt.concatenate([pt.log(part) for part in parts], -1)
            case ps.Mul() | ps.TrueDiv() as op, a, b:
                if all(self.has_fact(y, Fact.NONNEGATIVE) for y in (a, b)):
                    logs = [self._build_stable_log(y) for y in (a, b)]
                    is_small = min(self.get_size(a), self.get_size(b)) < self.get_size(x)
                    if is_small or any(log is not None for log in logs):
                        return (pt.add if isinstance(op, ps.Mul) else pt.sub)(pt.log(a), pt.log(b))
            case op, y, *others if isinstance(op, SELECTION_OPS):
                if (log := self._build_stable_log(y)) is not None:
                    return self.apply_node(x.owner, [self.simplify_graph(log), *others])[0]
        return None

    def find_linear_form(self, var: Tensor) -> list[tuple[Array, Tensor]] | None:
        """Write a vector as a sum of constant matrices times variable vectors."""
        if var in self._linear_forms:
            return self._linear_forms[var]
        if self.get_size(var) == 1 and not isinstance(var, Constant):
            return [(np.ones((1, 1)), var)]
        match unpack_node(var):
            case (ps.Mul(), Constant() as column, x) | (ps.Mul(), x, Constant() as column):
                return [(column.data[:, None], x)] if self.get_size(x) == 1 else None
            case DimShuffle(new_order=(0,)), product:
                match unpack_node(product):
                    case Dot(), Constant() as matrix, x if x.ndim == matrix.ndim == 2:
                        return [(matrix.data, x[:, 0])]
        return None

    def _merge_linear_forms(self, var: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        if var.ndim != 1 or (row_count := self.get_size(var)) < _MIN_PRODUCT_ROWS:
            return None
        first, second = self.find_linear_form(a), self.find_linear_form(b)
        if first is None or second is None or len(form := first + second) > 50:
            return None
        matrix = np.hstack([np.broadcast_to(x, (row_count, x.shape[1])) for x, _ in form])
        coefficients = pt.concatenate([x for _, x in form])
        product = self.simplify_graph(self.create_constant(matrix, var.type) @ coefficients)
        self._linear_forms[product] = form
        return product


def _assumes_lower_triangular(op: SpecifyAssumptions) -> bool:
    return any(
        key.name == "lower_triangular" and state.name == "TRUE" for key, state in op.assumptions
    )


def _merge_branches(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor | None:
    """Write branches f(x) and f(-x), as in a Bernoulli density, as one evaluation of f."""
    (op, *inputs), (other_op, *other_inputs) = unpack_node(if_true), unpack_node(if_false)
    if isinstance(op, ps.Neg) and inputs[0] is if_false:
        return np.where(condition.data, -1.0, 1.0) * if_false
    if isinstance(other_op, ps.Neg) and other_inputs[0] is if_true:
        return np.where(condition.data, 1.0, -1.0) * if_true
    if isinstance(op, ps.UnaryScalarOp) and op == other_op:
        merged = _merge_branches(condition, inputs[0], other_inputs[0])
        return None if merged is None else if_true.owner.op(merged)
    return None


def _remove_broadcast(var: Tensor) -> Tensor:
    op, *inputs = unpack_node(var)
    return inputs[0] if isinstance(op, Alloc) else var


def _get_terms(var: Tensor) -> list[Tensor]:
    op, *inputs = unpack_node(var)
    return inputs if isinstance(op, ps.Add) else []


def _find_added_to_one(var: Tensor) -> Tensor | None:
    match _get_terms(var):
        case [a, b] if is_filled_with(a, 1) or is_filled_with(b, 1):
            return b if is_filled_with(a, 1) else a
    return None
