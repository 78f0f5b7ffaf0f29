"""Evaluate a PyTensor graph at thousands of points with NumPy alone: no JIT, no C compiler."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.special import LogAddExp, LogSumExp
from pytensor.tensor.variable import TensorConstant

from pymc_reparam._compat.pytensor import get_inner_graph, get_scan_layout
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.kernels import (
    SHAPE_OPS,
    BatchFlags,
    Kernel,
    RaggedBatchError,
    broadcast_batch_axis,
    create_kernel,
    create_loop_kernel,
    get_batch_size,
    return_first,
)
from pymc_reparam.graph.linalg_kernels import specialize_constant_product
from pymc_reparam.linalg.structured import StructuredMatrix

type _Step = tuple[Kernel, list[int], list[int]]
"""A kernel, the slots that it reads and the slots that it writes."""

_CACHE_ELEMENTS = 2**16
"""The size of an intermediate array that stays in the CPU cache."""
_MAX_BLOCK_ELEMENTS = 2**20


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A], threads: int) -> list[B]:
    """Apply `function` to each item, in a thread pool if `threads` exceeds 1."""
    if threads <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


class _Program:
    """A graph as a list of kernel calls on numbered slots, with common subexpressions merged."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        batched: BatchFlags,
        replacements: Mapping[Tensor, Tensor],
    ) -> None:
        self._slots: dict[Any, int] = {var: i for i, var in enumerate(inputs)}
        self._slot_count = len(inputs)
        self._leaves: dict[int, Tensor] = {}
        self._constant_steps: list[_Step] = []
        steps: list[_Step] = []
        batched_slots = {slot for slot, flag in enumerate(batched) if flag}
        varying_slots = set(range(len(inputs)))
        merged: dict[Any, list[int]] = {}
        for node in self._sort_nodes(inputs, outputs, replacements):
            sources = [self._get_slot(var) for var in node.inputs]
            key = (node.op, *sources)
            if (targets := merged.get(key)) is None:
                flags = [source in batched_slots for source in sources]
                kernel = create_kernel(node.op, node, flags)
                if kernel is return_first:
                    self._slots[node.outputs[0]] = sources[0]
                    continue
                is_constant_product = flags == [False, True] and sources[0] not in varying_slots
                if is_constant_product and (kernels := specialize_constant_product(kernel, node)):
                    (prepare, kernel), prepared = kernels, self._allocate_slot()
                    self._constant_steps.append((prepare, sources[:1], [prepared]))
                    sources = [prepared, sources[1]]
                targets = merged[key] = [self._allocate_slot() for _ in node.outputs]
                if varying_slots.isdisjoint(sources):
                    self._constant_steps.append((kernel, sources, targets))
                else:
                    steps.append((kernel, sources, targets))
                    varying_slots.update(targets)
                if any(flags) and not isinstance(node.op, SHAPE_OPS):
                    batched_slots.update(targets)
            # One output of a node can be an input of the program while another is computed.
            for var, target in zip(node.outputs, targets):
                self._slots.setdefault(var, target)
        self._output_slots = [self._get_slot(var) for var in outputs]
        self.output_batched = [slot in batched_slots for slot in self._output_slots]
        self.has_loop = any(getattr(kernel, "is_loop", False) for kernel, _, _ in steps)

        self.has_scan = any(isinstance(key[0], Scan) for key in merged)

        last_reads = {slot: i for i, (_, sources, _) in enumerate(steps) for slot in sources}
        releasable = varying_slots.difference(self._output_slots)
        self._steps = [
            (
                kernel,
                itemgetter(*sources)
                if sources[1:]
                else itemgetter(slice(sources[0], sources[0] + 1)),
                slice(targets[0], targets[-1] + 1) if targets[1:] else targets[0],
                [slot for slot in sources if last_reads[slot] == i and slot in releasable],
            )
            for i, (kernel, sources, targets) in enumerate(steps)
        ]
        self.compute_constants()

    def _sort_nodes(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        replacements: Mapping[Tensor, Tensor],
    ) -> Iterator[Apply]:
        blockers = [*inputs, *replacements]
        for var, replacement in replacements.items():
            yield from toposort([replacement], blockers=blockers)
            self._slots[var] = self._get_slot(replacement)
        yield from toposort(outputs, blockers=blockers)

    def _allocate_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1

    def _get_slot(self, var: Tensor) -> int:
        if var not in self._slots:
            if not isinstance(var, Constant | SharedVariable):
                raise ValueError(f"the graph depends on {var}, which is not among its inputs.")
            is_scalar = isinstance(var, TensorConstant) and var.ndim == 0
            key = (var.dtype, var.data.tobytes()) if is_scalar else var
            if key not in self._slots:
                self._slots[key] = self._allocate_slot()
                self._leaves[self._slots[key]] = var
            self._slots[var] = self._slots[key]
        return self._slots[var]

    def compute_constants(self, bound: Mapping[Tensor, Array] | None = None) -> None:
        values: list[Any] = [None] * self._slot_count
        for slot, var in self._leaves.items():
            if isinstance(var, Constant):
                values[slot] = var.data
            else:
                values[slot] = var.get_value(borrow=True) if bound is None else bound[var]
        with np.errstate(all="ignore"):
            for kernel, sources, targets in self._constant_steps:
                result = kernel(*[values[slot] for slot in sources])
                values[targets[0] : targets[-1] + 1] = result if targets[1:] else [result]
        self._constants = values

    @property
    def has_large_matrix(self) -> bool:
        """Whether a constant matrix of a product exceeds the CPU cache."""
        return any(isinstance(value, StructuredMatrix) for value in self._constants)

    def run_steps(self, arrays: Sequence[Any], sizes: list[int] | None = None) -> list[Any]:
        """Compute the outputs, and append the size of each intermediate result to `sizes`."""
        values = self._constants.copy()
        values[: len(arrays)] = arrays
        for kernel, get_arguments, target, released in self._steps:
            values[target] = result = kernel(*get_arguments(values))
            if sizes is not None:
                sizes += map(np.size, result if isinstance(target, slice) else [result])
            for slot in released:
                values[slot] = None
        return [values[slot] for slot in self._output_slots]

    def run_batched(self, arrays: Sequence[Any], count: int) -> list[Array]:
        """Compute the outputs, each with a batch axis of length `count`."""
        return [
            x if flag else np.broadcast_to(x, (count, *np.shape(x)))
            for x, flag in zip(self.run_steps(arrays), self.output_batched)
        ]


class BatchedFunction:
    """A function of `inputs` whose arguments and results have a leading batch axis.

    Subgraphs that do not depend on the inputs are computed once, from the current values of the
    shared variables; `refresh_constants` reads those again.

    Parameters
    ----------
    inputs, outputs
        The symbolic arguments and results, without the batch axis.
    replacements
        Each key is evaluated as its value, which may use earlier keys. This avoids a graph copy.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        replacements: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self._program = _Program(inputs, outputs, [True] * len(inputs), replacements or {})
        self._min_block_size = 1
        self.width = 0
        """The size of the largest intermediate array per point; 0 before the first call."""
        self.is_vectorized = not self._program.has_loop
        """False if a step loops over the points in Python."""

    def refresh_constants(self) -> None:
        """Read the shared variables again."""
        self._program.compute_constants()

    def bind_values(self, values: Mapping[Tensor, Array], width: int = 0) -> BatchedFunction:
        """Return a copy that reads each shared variable from `values`. This builds no graph.

        If the `width` is not given, the first call measures it.
        """
        function = copy(self)
        function._program, function.width = copy(self._program), width
        function._program.compute_constants(values)
        return function

    def _evaluate_block(self, arrays: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            try:
                return self._program.run_batched(arrays, len(arrays[0]))
            except RaggedBatchError:
                points = [[x[i : i + 1] for x in arrays] for i in range(len(arrays[0]))]
                results = [self._program.run_batched(point, 1) for point in points]
                return [np.concatenate(parts) for parts in zip(*results)]

    def __call__(self, *arrays: Array, threads: int = 1) -> list[Array]:
        """Evaluate the outputs at each point, in blocks that fit the CPU cache."""
        if not self.width:
            sizes = [1]
            with np.errstate(all="ignore"):
                self._program.run_steps([array[:1] for array in arrays], sizes)
            self.width = max(sizes)
            # A product runs at full speed from about 16 points, or 128 if its matrix is large.
            self._min_block_size = 128 if self._program.has_large_matrix else 16
        block_size = max(
            _CACHE_ELEMENTS // self.width,
            min(self._min_block_size, _MAX_BLOCK_ELEMENTS // self.width),
            1,
        )
        if self._program.has_scan:
            # Each step of a scan touches one slice, and its overhead is shared by the block.
            block_size = max(_MAX_BLOCK_ELEMENTS // 2 // self.width, 1)
        count = len(arrays[0])
        if count <= block_size:
            return self._evaluate_block(arrays)
        # Freeing a large array raises glibc's mmap threshold, which halves the time on tall data.
        np.empty(30 * 2**20, np.uint8)
        first = self._evaluate_block([array[:block_size] for array in arrays])
        results = [np.empty((count, *part.shape[1:]), part.dtype) for part in first]

        def fill_block(start: int) -> None:
            rows = slice(start, start + block_size)
            parts = self._evaluate_block([array[rows] for array in arrays]) if start else first
            for result, part in zip(results, parts):
                result[rows] = part

        map_in_threads(fill_block, range(0, count, block_size), threads)
        return results

    def evaluate_point(self, *point: Any) -> list[Array]:
        """Evaluate the outputs at a single point."""
        return [result[0] for result in self(*(np.asarray(value)[None] for value in point))]


def create_point_function(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Callable[[Sequence[Any]], list[Any]]:
    """Create a function of one point, whose inputs may include random generators."""
    return _Program(inputs, outputs, [False] * len(inputs), {}).run_steps


def evaluate_constants(*outputs: Tensor) -> list[Array]:
    """Evaluate expressions in constants and shared variables, without compiling."""
    return [np.asarray(value) for value in _Program([], outputs, [], {}).run_steps([])]


@create_kernel.register
def _create_inner_graph_kernel(op: OpFromGraph, node: Apply, batched: BatchFlags) -> Kernel:
    program = _Program(*get_inner_graph(op), batched, {})

    def evaluate_node(*arrays: Array) -> Any:
        if any(batched):
            results = program.run_batched(arrays, get_batch_size(arrays, batched))
        else:
            results = program.run_steps(arrays)
        return results if len(results) > 1 else results[0]

    evaluate_node.is_loop = program.has_loop  # type: ignore[attr-defined]
    return evaluate_node


@create_kernel.register(LogSumExp)
@create_kernel.register(LogAddExp)
def _create_log_sum_kernel(op: Any, node: Apply, batched: BatchFlags) -> Kernel:
    """Sum the exponentials directly, and shift by the maximum only if that loses precision."""
    evaluate_shifted = _create_inner_graph_kernel(op, node, batched)
    ndims = {var.ndim for var in node.inputs}
    if len(ndims) > 1 or any(var.dtype != "float64" for var in node.inputs):
        return evaluate_shifted

    def evaluate_node(*arrays: Array) -> Array:
        total = reduce(np.add, map(np.exp, arrays))
        if isinstance(op, LogSumExp):
            total = total.sum(tuple(axis + batched[0] * (axis >= 0) for axis in op.axis))
        if total.min(initial=1) > 1e-290 and total.max(initial=1) < np.inf:
            return np.log(total)
        return evaluate_shifted(*arrays)

    return evaluate_node


@create_kernel.register
def _create_scan_kernel(op: Scan, node: Apply, batched: BatchFlags) -> Kernel:
    """Loop over the steps in Python, with all points of the batch in each step."""
    layout, offset = get_scan_layout(op), int(any(batched))
    counts = [1, layout.sequence_count, len(layout.read_offsets), layout.untraced_count]
    bounds = np.cumsum([*counts, layout.collected_count]).tolist()
    sequences, buffers, untraced, lengths, constants = map(slice, bounds, [*bounds[1:], None])
    if offset and (layout.has_stop_condition or batched[0] or any(batched[lengths])):
        return create_loop_kernel(node, batched)
    reads = [(i, tap) for i, taps in enumerate(layout.read_offsets) for tap in taps]
    writes = [(i, tap) for i, taps in enumerate(layout.write_offsets) for tap in taps]
    writes += [(len(layout.read_offsets) + i, 0) for i in range(layout.collected_count)]
    state_flags = [bool(offset)] * (len(reads) + layout.untraced_count)
    inner_flags = [*batched[sequences], *state_flags, *batched[constants]]
    program = _Program(*get_inner_graph(op), inner_flags, {})

    def evaluate_node(*arrays: Array) -> Any:
        states = broadcast_batch_axis(arrays, batched) if offset else arrays
        count = get_batch_size(arrays, batched) if offset else 0
        series = [x.swapaxes(0, int(b)) for x, b in zip(arrays[sequences], batched[sequences])]
        traces = [x.swapaxes(0, offset).copy() for x in states[buffers]]
        carried, step_count = list(states[untraced]), int(arrays[0])
        for step in range(step_count):
            arguments = [x[step] for x in series] + [traces[i][step + tap] for i, tap in reads]
            arguments += [*carried, *arrays[constants]]
            results = (
                program.run_batched(arguments, count) if offset else program.run_steps(arguments)
            )
            if step == 0:
                collected = results[len(writes) - layout.collected_count : len(writes)]
                traces += [
                    np.zeros((int(length), *x.shape), x.dtype)
                    for length, x in zip(arrays[lengths], collected)
                ]
            for (i, tap), result in zip(writes, results):
                traces[i][step + tap] = result
            carried = results[len(writes) : len(writes) + layout.untraced_count]
            if layout.has_stop_condition and results[-1]:
                traces = [x[: len(x) - step_count + step + 1] for x in traces]
                break
        for var in node.outputs[len(traces) : len(node.outputs) - len(carried)]:
            traces.append(np.empty((0, *[count] * offset, *[0] * (var.ndim - 1)), var.dtype))
        outputs = [*(x.swapaxes(0, offset) for x in traces), *carried]
        return outputs if len(outputs) > 1 else outputs[0]

    evaluate_node.is_loop = program.has_loop  # type: ignore[attr-defined]
    return evaluate_node
