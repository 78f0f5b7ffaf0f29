"""One NumPy function per graph node, vectorized along a leading batch axis.

If any input of a node is batched then all of its outputs are, except for shapes. An Op without a
registered kernel uses its own `perform`, once per point.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce, singledispatch
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import normal_lcdf
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import GammaLn, Log1mexp, Sigmoid, Softplus
from pytensor.tensor import TensorType
from pytensor.tensor.basic import (
    Alloc,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)
from pytensor.tensor.symbolic import FusibleSymbolicOp

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph import special_functions

type Kernel = Callable[..., Any]
type BatchFlags = Sequence[bool]

SHAPE_OPS = (Shape, Shape_i)
"""The Ops whose output has no batch axis even if their input has one."""
_MAX_SHORT_AXIS = 12
"""A last axis up to this length is too short for NumPy's inner loop to be efficient."""


class RaggedBatchError(Exception):
    """The shape of an intermediate result differs between the points of a batch."""


@singledispatch
def create_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    """Create the function that computes `node`; `batched` flags the inputs with a batch axis."""
    return create_loop_kernel(node, batched)


def create_loop_kernel(node: Apply, batched: BatchFlags) -> Kernel:
    """Create a kernel that evaluates one point at a time; `is_loop` marks it as slow."""
    if not any(batched):
        return _create_perform_kernel(node)
    evaluate_point = create_kernel(node.op, node, [False] * len(batched))

    def evaluate_node(*arrays: Array) -> Any:
        results = [
            evaluate_point(*(x[i] if flag else x for x, flag in zip(arrays, batched)))
            for i in range(get_batch_size(arrays, batched))
        ]
        if len(node.outputs) == 1:
            return _stack_results(results, node.outputs[0].type)
        return [_stack_results(x, var.type) for x, var in zip(zip(*results), node.outputs)]

    evaluate_node.is_loop = True  # type: ignore[attr-defined]
    return evaluate_node


def _stack_results(results: Sequence[Any], output_type: Any) -> Array:
    if type(output_type) not in (TensorType, ps.ScalarType):
        return np.fromiter(results, object, len(results))
    if len({np.shape(result) for result in results}) > 1:
        raise RaggedBatchError
    return np.array(results, output_type.dtype)


def _create_perform_kernel(node: Apply) -> Kernel:
    node = Apply(node.op, list(node.inputs), [var.type() for var in node.outputs])
    node.op.prepare_node(node, None, None, "py")
    is_tensor = [type(var.type) is TensorType for var in node.inputs]

    def evaluate_node(*values: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        inputs = [np.asarray(x) if flag else x for x, flag in zip(values, is_tensor)]
        node.op.perform(node, inputs, storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]

    return evaluate_node


def get_batch_size(arrays: Sequence[Array], batched: BatchFlags) -> int:
    """Return the length of the batch axis of the first batched array."""
    return len(arrays[list(batched).index(True)])


def broadcast_batch_axis(arrays: Sequence[Array], batched: BatchFlags) -> list[Array]:
    """Give the unbatched arrays the batch axis of the others, as read-only views."""
    size = get_batch_size(arrays, batched)
    return [x if b else np.broadcast_to(x, (size, *np.shape(x))) for x, b in zip(arrays, batched)]


def _align_batched(x: Array, ndim: int) -> Array:
    """Insert axes after the batch axis, so that `x` broadcasts against `ndim` dimensions."""
    return x[(slice(None), *[None] * (ndim - x.ndim))]


# Elementwise Ops


def _compute_sigmoid(x: Array) -> Array:
    # SciPy's expit has no SIMD implementation.
    result = np.asarray(np.negative(x))
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def _compute_power(x: Array, exponent: Array) -> Array:
    # NumPy's fast path for squares and square roots needs a scalar exponent.
    is_scalar = np.size(exponent) == 1 and np.ndim(exponent) <= np.ndim(x)
    return x ** exponent.item() if is_scalar else x**exponent


def _compute_clip(x: Array, low: Array, high: Array) -> Array:
    if np.all(low <= high):
        return np.clip(x, low, high)
    return np.where(x < low, low, np.where(x > high, high, x))


def _compute_switch(condition: Array, if_true: Array, if_false: Array) -> Array:
    # Most conditions guard against invalid values and are uniform, and np.where is slow.
    if condition.size > 256 or if_true.size > 256 or if_false.size > 256:
        count = np.count_nonzero(condition)
        if count in (0, condition.size):
            selected = if_true if count else if_false
            shape = np.broadcast(condition, if_true, if_false).shape
            return selected if selected.shape == shape else np.broadcast_to(selected, shape)
    return np.where(condition, if_true, if_false)


_ELEMENTWISE_FUNCTIONS: dict[Any, Any] = {
    ps.Pow: _compute_power,
    ps.Switch: _compute_switch,
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
    ps.Second: lambda like, x: np.broadcast_to(x, np.broadcast(like, x).shape),
    ps.Clip: _compute_clip,
    ps.Log1p: special_functions.compute_log1p,
    GammaLn: special_functions.compute_log_gamma,
    Softplus: special_functions.compute_softplus,
    Sigmoid: _compute_sigmoid,
    Log1mexp: special_functions.compute_log1mexp,
}


def _find_numpy_function(scalar_op: Any) -> Kernel | None:
    if type(scalar_op) in _ELEMENTWISE_FUNCTIONS:
        return _ELEMENTWISE_FUNCTIONS[type(scalar_op)]
    if not getattr(scalar_op, "nfunc_spec", None):
        return None
    module, _, name = scalar_op.nfunc_spec[0].rpartition(".")
    return getattr(import_module(module or "numpy"), name)


def _apply_with_long_inner_axis(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    """Apply `ufunc` so that a short last axis, such as categories, is outermost in memory.

    Later ufuncs and reductions keep that layout, and their inner loops run over the rows.
    """
    if max(a.shape[-1], b.shape[-1]) > _MAX_SHORT_AXIS or max(a.size, b.size) < 256:
        return ufunc(a, b)
    if max(a.shape[-2], b.shape[-2]) <= _MAX_SHORT_AXIS:
        return ufunc(a, b, order="F")
    a, b = (x if x.ndim == max(a.ndim, b.ndim) else x[None] for x in (a, b))
    axes = range(a.ndim - 1)
    result = ufunc(a.transpose(-1, *axes), b.transpose(-1, *axes), order="C")
    return result.transpose(*(axis + 1 for axis in axes), 0)


@create_kernel.register
def _create_elemwise_kernel(op: Elemwise, node: Apply, batched: BatchFlags) -> Kernel:
    scalar_op, dtype = op.scalar_op, node.outputs[0].dtype
    function = _find_numpy_function(scalar_op)
    if function is None or len(node.outputs) > 1:
        return _create_scalar_loop_kernel(op, node, batched)
    if isinstance(function, np.ufunc) and function.nin == 2:
        binary: Kernel = function
        if any(batched) and node.outputs[0].ndim > 1:
            binary = partial(_apply_with_long_inner_axis, function)
        function = binary if len(node.inputs) == 2 else lambda *terms: reduce(binary, terms)

    # PyTensor computes in the output dtype, where NumPy would promote by its own rules.
    first_operand = int(isinstance(scalar_op, ps.Switch | ps.Second))
    is_comparison = dtype == "bool" and not isinstance(scalar_op, ps.Cast)
    cast_indices = [
        i
        for i, var in enumerate(node.inputs)
        if i >= first_operand and var.dtype != dtype and not is_comparison
    ]
    if not cast_indices and (dtype == "float64" or is_comparison):
        return function
    if any(node.inputs[i].dtype.startswith("complex") for i in cast_indices):
        cast_indices = []

    def evaluate_node(*arrays: Array) -> Array:
        operands = list(arrays)
        for i in cast_indices:
            operands[i] = operands[i].astype(dtype)
        return np.asarray(function(*operands), dtype)

    return evaluate_node


def _create_scalar_loop_kernel(op: Elemwise, node: Apply, batched: BatchFlags) -> Kernel:
    """Create a kernel for a scalar Op without a ufunc, which runs once per element in Python."""
    if not any(batched):
        return _create_perform_kernel(node)
    flat_inputs = [TensorType(var.dtype, (None,))() for var in node.inputs]
    perform = _create_perform_kernel(op.make_node(*flat_inputs))

    def evaluate_node(*arrays: Array) -> Any:
        operands = np.broadcast_arrays(*arrays)
        result, shape = perform(*(x.ravel() for x in operands)), operands[0].shape
        return (
            [x.reshape(shape) for x in result] if op.scalar_op.nout > 1 else result.reshape(shape)
        )

    evaluate_node.is_loop = True  # type: ignore[attr-defined]
    return evaluate_node


class NormalLogCdf(FusibleSymbolicOp):
    """The log distribution function of a standard normal, as one node so that it has a kernel."""

    def build_inner_graph(self, z: Tensor) -> list[Tensor]:
        return [normal_lcdf(0.0, 1.0, z)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        # Above 30 the density is negligible, and erfcx approaches overflow.
        mills_ratio = pt.erfcx(pt.minimum(inputs[0], 30.0) * -np.sqrt(0.5)) * np.sqrt(np.pi / 2)
        return [cotangents[0] / mills_ratio]


@create_kernel.register
def _create_normal_log_cdf_kernel(op: NormalLogCdf, node: Apply, batched: BatchFlags) -> Kernel:
    return special_functions.compute_log_ndtr


@create_kernel.register
def _create_reduction_kernel(op: CAReduce, node: Apply, batched: BatchFlags) -> Kernel:
    axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
    # PyTensor accepts axis 0 for a scalar.
    axis = tuple(a + batched[0] for a in axes if node.inputs[0].ndim)
    ufunc, dtype = op.ufunc, node.outputs[0].dtype
    if "O" in ufunc.types[0]:
        return create_loop_kernel(node, batched)
    if (accumulator := op.acc_dtype or dtype) != dtype:
        return lambda x: ufunc.reduce(x, axis, accumulator).astype(dtype)
    return lambda x: ufunc.reduce(x, axis, dtype)


@create_kernel.register
def _create_cumulative_kernel(op: CumOp, node: Apply, batched: BatchFlags) -> Kernel:
    ufunc, dtype = np.add if op.mode == "add" else np.multiply, node.outputs[0].dtype
    return lambda x: ufunc.accumulate(x, op.axis + batched[0], dtype)


@create_kernel.register(SortOp)
@create_kernel.register(ArgSortOp)
def _create_sort_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    if list(batched) != [True, False]:
        return create_loop_kernel(node, batched)
    function: Any = np.sort if isinstance(op, SortOp) else np.argsort
    return lambda x, axis: function(x, int(axis) % (x.ndim - 1) + 1, op.kind)


# Conditions


@create_kernel.register
def _create_check_kernel(op: CheckAndRaise, node: Apply, batched: BatchFlags) -> Kernel:
    """A failed check gives -inf for a density, and NaN where it fails for particular points."""
    is_density = isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf
    is_float = getattr(node.outputs[0].type, "dtype", "").startswith("float")
    can_mask = is_density or (is_float and any(batched[1:]))
    fill_value = -np.inf if is_density else np.nan
    trailing_axes = (..., *[None] * getattr(node.outputs[0].type, "ndim", 0))

    def evaluate_node(value: Array, *conditions: Array) -> Array:
        is_valid = np.asarray(reduce(np.logical_and, conditions), bool)
        if is_valid.all():
            if batched[0] or not any(batched):
                return value
            return np.broadcast_to(value, (len(is_valid), *np.shape(value)))
        if not can_mask:
            raise op.exc_type(op.msg)
        return np.where(is_valid[trailing_axes], value, fill_value).astype(value.dtype)

    return evaluate_node


@create_kernel.register
def _create_ifelse_kernel(op: IfElse, node: Apply, batched: BatchFlags) -> Kernel:
    def select_branch(condition: Array, if_true: Array, if_false: Array) -> Array:
        if (count := np.count_nonzero(condition)) in (0, np.size(condition)):
            return if_true if count else if_false
        if if_true.shape != if_false.shape:
            raise RaggedBatchError
        return np.where(_align_batched(condition, if_true.ndim), if_true, if_false)

    def evaluate_node(*arrays: Array) -> Any:
        condition, *branches = broadcast_batch_axis(arrays, batched) if any(batched) else arrays
        pairs = zip(branches[: op.n_outs], branches[op.n_outs :])
        results = [select_branch(condition, *pair) for pair in pairs]
        return results if op.n_outs > 1 else results[0]

    return evaluate_node


# Shapes


@create_kernel.register(ScalarFromTensor)
@create_kernel.register(TensorFromScalar)
@create_kernel.register(SpecifyShape)
@create_kernel.register(TypeCastingOp)
@create_kernel.register(DeepCopyOp)
def _create_identity_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    if any(batched) and not batched[0]:
        return create_loop_kernel(node, batched)
    return return_first


def return_first(x: Any, *others: Any) -> Any:
    """The identity kernel, which the evaluator omits from its steps."""
    return x


@create_kernel.register(Shape)
@create_kernel.register(Shape_i)
def _create_shape_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    index = op.i if isinstance(op, Shape_i) else slice(None)
    if batched[0] and type(node.inputs[0].type) is not TensorType:
        return lambda x: np.array(np.shape(x[0])[index], "int64")
    return lambda x: np.array(np.shape(x)[int(batched[0]) :][index], "int64")


@create_kernel.register
def _create_dimshuffle_kernel(op: DimShuffle, node: Apply, batched: BatchFlags) -> Kernel:
    offset = int(batched[0])
    order = [*range(offset), *(axis + offset for axis in (*op.shuffle, *op.drop))]
    kept = (None if axis == "x" else slice(None) for axis in op.new_order)
    index = (*[slice(None)] * offset, *kept, *[0] * len(op.drop))
    if order == sorted(order):
        return lambda x: x[index]
    return lambda x: x.transpose(order)[index]


@create_kernel.register(Reshape)
@create_kernel.register(JoinDims)
@create_kernel.register(SplitDims)
def _create_reshape_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    if not batched[0] or any(batched[1:]):
        return create_loop_kernel(node, batched)
    if isinstance(op, Reshape):
        return lambda x, shape: x.reshape(len(x), *shape)
    reshape_point = _create_perform_kernel(node)
    return lambda x, *shape: x.reshape(len(x), *reshape_point(x[0], *shape).shape)


@create_kernel.register
def _create_alloc_kernel(op: Alloc, node: Apply, batched: BatchFlags) -> Kernel:
    if any(batched[1:]):
        return create_loop_kernel(node, batched)
    if not batched[0]:
        return lambda x, *shape: np.full(tuple(map(int, shape)), x)
    return lambda x, *shape: np.broadcast_to(
        _align_batched(x, len(shape) + 1), (len(x), *map(int, shape))
    )


@create_kernel.register
def _create_make_vector_kernel(op: MakeVector, node: Apply, batched: BatchFlags) -> Kernel:
    if not any(batched):
        return lambda *items: np.array(items, op.dtype)

    def evaluate_node(*items: Array) -> Array:
        result = np.empty((len(items), get_batch_size(items, batched)), op.dtype)
        for row, item in zip(result, items):
            row[:] = item
        return result.T

    return evaluate_node


@create_kernel.register
def _create_join_kernel(op: Join, node: Apply, batched: BatchFlags) -> Kernel:
    if not any(batched):
        return _create_perform_kernel(node)
    axis, dtype = op.axis + 1, node.outputs[0].dtype

    def evaluate_node(*arrays: Array) -> Array:
        parts = broadcast_batch_axis(arrays, batched)
        length = sum(part.shape[axis] for part in parts)
        if axis == 1 or axis < parts[0].ndim - 1 or length > _MAX_SHORT_AXIS:
            return np.concatenate(parts, axis, dtype=dtype)
        result = np.empty((length, *parts[0].shape[:-1]), dtype).transpose(*range(1, axis + 1), 0)
        return np.concatenate(parts, axis, out=result)

    return evaluate_node


@create_kernel.register
def _create_split_kernel(op: Split, node: Apply, batched: BatchFlags) -> Kernel:
    if list(batched) != [True, False] or op.len_splits == 1:
        return create_loop_kernel(node, batched)
    return lambda x, sizes: np.split(x, np.cumsum(sizes[:-1]), op.axis + 1)


@create_kernel.register
def _create_diagonal_kernel(op: ExtractDiag, node: Apply, batched: BatchFlags) -> Kernel:
    return lambda x: x.diagonal(op.offset, op.axis1 + batched[0], op.axis2 + batched[0])


# Indexing


def _move_batch_last(x: Array) -> Array:
    # np.moveaxis validates its arguments, which costs more than most kernels.
    return x.transpose(*range(1, x.ndim), 0)


def _move_batch_first(x: Array) -> Array:
    return x.transpose(-1, *range(x.ndim - 1))


@create_kernel.register(Subtensor)
@create_kernel.register(AdvancedSubtensor)
def _create_index_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    if not batched[0] or any(batched[1:]):
        return create_loop_kernel(node, batched)
    if isinstance(op, Subtensor):
        return lambda x, *indices: x[
            :, *indices_from_subtensor([int(i) for i in indices], op.idx_list)
        ]
    axis = len(op.idx_list) - 1
    if tuple(op.idx_list) == (*[slice(None)] * axis, 0) and node.inputs[1].dtype != "bool":
        # Advanced indexing would put the batch axis last in memory and slow every later step.
        return lambda x, index: x.take(index, axis + 1)

    def evaluate_node(x: Array, *indices: Array) -> Array:
        selected = _move_batch_last(x)[*indices_from_subtensor(indices, op.idx_list), ...]
        return np.ascontiguousarray(_move_batch_first(selected))

    return evaluate_node


@create_kernel.register(IncSubtensor)
@create_kernel.register(AdvancedIncSubtensor)
def _create_scatter_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    if not any(batched) or any(batched[2:]):
        return create_loop_kernel(node, batched)
    is_advanced, dtype = isinstance(op, AdvancedIncSubtensor), node.outputs[0].dtype
    adds_duplicates = is_advanced and not (op.set_instead_of_inc or op.ignore_duplicates)

    def scatter_slices(base: Array, values: Array, *indices: Any) -> Array:
        result = np.empty(
            (get_batch_size([base, values], batched), *base.shape[batched[0] :]), dtype
        )
        result[:] = base
        target = result[:, *indices_from_subtensor([*map(int, indices)], op.idx_list)]
        values = _align_batched(values, target.ndim) if batched[1] else values
        target[:] = values if op.set_instead_of_inc else target + values
        return result

    def scatter_values(base: Array, values: Array, *indices: Any) -> Array:
        # With the batch axis last, every index keeps the meaning that it has for one point.
        base, values = broadcast_batch_axis([base, values], batched[:2])
        result, values = _move_batch_last(base).copy(), _move_batch_last(values)
        index = indices_from_subtensor(indices, op.idx_list)
        if adds_duplicates:
            np.add.at(result, index, values)
        elif op.set_instead_of_inc:
            result[index] = values
        else:
            result[index] += values
        return _move_batch_first(result)

    def scatter_by_counting(base: Array, values: Array, *indices: Any) -> Array:
        shape = base.shape[batched[0] :]
        size = prod(shape)
        cells = np.arange(size).reshape(shape)[indices_from_subtensor(indices, op.idx_list)]
        values = _align_batched(values, cells.ndim + 1)
        cells = _align_batched(np.arange(len(values)) * size, cells.ndim + 1) + cells
        weights = np.broadcast_to(values, cells.shape).ravel()
        return base + np.bincount(cells.ravel(), weights, len(values) * size).reshape(-1, *shape)

    if not is_advanced:
        return scatter_slices
    # np.bincount is several times faster than np.add.at, but accumulates only in float64.
    return (
        scatter_by_counting
        if adds_duplicates and batched[1] and dtype == "float64"
        else scatter_values
    )
