"""Evaluate a sum over many rows in tiles of rows, which stay in the CPU cache.

Without tiles, a block of points reads the whole design from memory, and a block holds few points.
"""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.math import Sum

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction, map_in_threads
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.simplification import Simplifier
from pymc_reparam.graph.summation import build_sum

_MIN_TILED_ROWS = 2_048
_MIN_ROWS_PER_PARAMETER = 4
"""With fewer, storing the parameters for the tiles costs more than the tiles save."""
_TILE_ROWS = 4_096
_MAX_INPUT_ELEMENTS = 2**20


def tile_row_sum(density: LogDensity, row_sum: Tensor) -> None:
    """Make `density` evaluate its term `row_sum` in tiles, if that has enough rows.

    `row_sum` must be a sum of one term for each row, and every shared variable that it reads must
    have the rows as its first axis.
    """
    inputs = ancestors([row_sum], density.model.free_RVs)
    arrays = [x for x in inputs if isinstance(x, SharedVariable)]
    row_count = len(arrays[0].get_value(borrow=True))
    if row_count >= max(_MIN_TILED_ROWS, _MIN_ROWS_PER_PARAMETER * density.size):
        density.batched = _TiledFunction(density, row_sum, arrays)  # type: ignore[assignment]


class _TiledFunction:
    """Has the interface of a `BatchedFunction`."""

    is_vectorized = True

    def __init__(self, density: LogDensity, row_sum: Tensor, arrays: list[Tensor]) -> None:
        blockers = density.model.free_RVs
        row_wise, inputs = set(arrays), dict[Tensor, None]()
        for node in toposort([row_sum], blockers=blockers):
            if not row_wise.isdisjoint(node.inputs):
                inputs |= dict.fromkeys(x for x in node.inputs if x not in row_wise)
                row_wise.update(node.outputs)
        varying = [x for x in inputs if not set(blockers).isdisjoint(ancestors([x], blockers))]
        remainder = graph_replace(density.graph, {row_sum: pt.constant(np.float64(0))})
        self._compute_inputs = density.create_evaluator([remainder, *varying])

        self._density, self._varying, self._arrays = density, varying, arrays
        self._terms = row_sum.owner.inputs[0] if isinstance(row_sum.owner.op, Sum) else row_sum
        self.width = len(arrays[0].get_value(borrow=True))
        self._block_size = max(_MAX_INPUT_ELEMENTS // density.size, 16)

    @cached_property
    def _tiles(self) -> list[BatchedFunction]:
        start = self._density.unravel_points(self._density.start)
        _, *examples = self._compute_inputs.evaluate_point(*start.values())
        # The simplifier must not see how an input was computed.
        inputs, tiles = [x.type() for x in self._varying], []
        for first in range(0, self.width, _TILE_ROWS):
            simplifier = Simplifier(dict(zip(inputs, examples)))
            for var, placeholder in zip(self._varying, inputs):
                simplifier.replace_variable(var, placeholder)
            for array in self._arrays:
                values = array.get_value(borrow=True)[first : first + _TILE_ROWS]
                simplifier.replace_variable(array, array.type.make_constant(values))
            total = build_sum(simplifier, simplifier.simplify_graph(self._terms))
            tiles.append(BatchedFunction(inputs, [total]))
        return tiles

    def __call__(self, *arrays: Array, threads: int = 1) -> list[Array]:
        starts = range(0, len(arrays[0]), self._block_size)
        blocks = ([array[i : i + self._block_size] for array in arrays] for i in starts)
        return [np.concatenate([self._evaluate_block(block, threads) for block in blocks])]

    def _evaluate_block(self, arrays: list[Array], threads: int) -> Array:
        remainder, *inputs = self._compute_inputs(*arrays)
        # The tiles are added in a fixed order, so the result does not depend on `threads`.
        with np.errstate(all="ignore"):
            return sum(
                map_in_threads(lambda tile: tile(*inputs)[0], self._tiles, threads), remainder
            )
