"""The partition of a mixed model's coefficients and effects into blocks that are drawn jointly.

Every block holds the dense part (coefficients and small groupings) and one nest: a chain of
groupings, each nested in the next. Crossed groupings are in different blocks, because a joint
Cholesky factor would fill in. Sharing the dense part makes the sweep a collapsed Gibbs sampler
(Papaspiliopoulos, Roberts and Zanella, arXiv:1803.09460).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy import sparse

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mixed import GroupStructure, MixedModel
from pymc_reparam.linalg.nested import LevelIndex, NestedMatrix, NestedPattern

_MAX_DENSE_SIZE = 100
_MIN_DENSE_BUDGET = 30_000
_DENSE_BUDGET_PER_ROW = 4
"""The work that small groupings may add to a factorization, in elementwise operations."""

type _Entries = list[tuple[Array | int, Array]]
"""The non-zero entries of each row of a design: pairs of column indices and values."""


@dataclass
class WalkerState:
    """The position of every walker. The first axis of each array is the walker."""

    hyperparameters: Array
    dense: Array
    nests: list[Array]

    def get_block(self, index: int) -> Array:
        return np.concatenate([self.dense, self.nests[index]], axis=1)

    def set_block(self, index: int, values: Array) -> None:
        size = self.dense.shape[1]
        self.dense, self.nests[index] = values[:, :size], values[:, size:]

    def select_walkers(self, indices: Array) -> WalkerState:
        arrays = [self.hyperparameters, self.dense, *self.nests]
        hyperparameters, dense, *nests = (values[indices] for values in arrays)
        return WalkerState(hyperparameters, dense, nests)


def find_parent_levels(inner: GroupStructure, outer: GroupStructure) -> Array | None:
    """Return the level of `outer` that contains each level of `inner`, if they are nested."""
    parents = np.zeros(inner.level_count, np.intp)
    parents[inner.level_index] = outer.level_index
    return parents if np.array_equal(parents[inner.level_index], outer.level_index) else None


def partition_groupings(model: MixedModel) -> tuple[list[int], list[list[int]]]:
    """Return the groupings of the dense part, and those of each nest from finest to coarsest."""
    groupings, nests = model.groupings, list[list[int]]()
    finest_first = sorted(range(len(groupings)), key=lambda g: -groupings[g].level_count)
    for g in finest_first:
        for nest in nests:
            if find_parent_levels(groupings[nest[-1]], groupings[g]) is not None:
                nest.append(g)
                break
        else:
            nests.append([g])
    dense: list[int] = []
    size, sparse_size = model.design.shape[1], sum(grouping.size for grouping in groupings)
    budget = _MIN_DENSE_BUDGET + _DENSE_BUDGET_PER_ROW * len(model.design)
    for g in reversed(finest_first[1:]):
        added = groupings[g].size
        work = added * sparse_size * (1 + (size + added) / 50) + (size + added) ** 3 / 10
        # Within a single nest the factorization is already joint.
        if len(nests) > 1 and size + added <= _MAX_DENSE_SIZE and work <= budget:
            dense.append(g)
            size, budget = size + added, budget - int(work)
            nests = [rest for nest in nests if (rest := [other for other in nest if other != g])]
    return dense, nests


class GroupDesign:
    """The design of several groupings, as a linear map from their concatenated effects."""

    def __init__(self, groupings: Sequence[GroupStructure]) -> None:
        self.size = sum(grouping.size for grouping in groupings)
        self.entries: _Entries = []
        self._columns: list[tuple[slice, LevelIndex, Array | None]] = []
        start = 0
        for grouping in groupings:
            index = LevelIndex(grouping.level_index, grouping.level_count)
            for values in np.ascontiguousarray(grouping.design.T):
                end = start + grouping.level_count
                self.entries.append((start + grouping.level_index, values))
                multiplier = None if (values == 1).all() else values
                self._columns.append((slice(start, end), index, multiplier))
                start = end

    def add_product(self, effects: Array, predictor: Array) -> None:
        """Add the contribution of `effects` to `predictor` in place."""
        for columns, index, multiplier in self._columns:
            term = index.gather_values(effects[:, columns])
            predictor += term if multiplier is None else term * multiplier

    def multiply_transposed(self, row_values: Array) -> list[Array]:
        return [
            index.sum_by_level(row_values if multiplier is None else row_values * multiplier)
            for _, index, multiplier in self._columns
        ]

    def to_sparse(self, row_count: int) -> sparse.csr_array:
        return _create_sparse_rows(self.entries, row_count, self.size)


def _create_sparse_rows(entries: _Entries, row_count: int, size: int) -> sparse.csr_array:
    columns = np.empty((row_count, len(entries)), np.int32)
    values = np.empty(columns.shape)
    for j, entry in enumerate(entries):
        columns[:, j], values[:, j] = entry
    starts = np.arange(row_count + 1, dtype=np.int32) * len(entries)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (row_count, size))


class BlockLayout:
    """The blocks of `model`. The dense part is [coefficients, family parameters, effects]."""

    def __init__(self, model: MixedModel, family_size: int) -> None:
        self.model = model
        self.dense_groupings, self.nests = partition_groupings(model)
        self.coefficients = slice(0, model.design.shape[1])
        self.family = slice(self.coefficients.stop, self.coefficients.stop + family_size)
        self.dense_design, *self.nest_designs = (
            GroupDesign([model.groupings[g] for g in members])
            for members in (self.dense_groupings, *self.nests)
        )
        self.dense_size = self.family.stop + self.dense_design.size
        self.patterns = [self._create_pattern(nest) for nest in self.nests]
        self.locations: dict[int, tuple[int | None, slice]] = {}
        """By grouping, its nest (None for the dense part) and its slice there."""
        for nest, members in [(None, self.dense_groupings), *enumerate(self.nests)]:
            sizes = [model.groupings[g].size for g in members]
            ends = list(accumulate(sizes, initial=self.family.stop if nest is None else 0))
            for g, start, end in zip(members, ends, ends[1:]):
                self.locations[g] = nest, slice(start, end)
        self._transposed_design = np.ascontiguousarray(model.design.T)

    def _create_pattern(self, nest: list[int]) -> NestedPattern:
        tiers = [self.model.groupings[g] for g in nest]
        ancestors = [
            [
                LevelIndex(np.asarray(find_parent_levels(tier, outer)), outer.level_count)
                for outer in tiers[t + 1 :]
            ]
            for t, tier in enumerate(tiers)
        ]
        shapes = [(tier.effect_count, tier.level_count) for tier in tiers]
        return NestedPattern(self.dense_size, shapes, ancestors)

    def get_effects(self, state: WalkerState, g: int) -> Array:
        """Return a view of the effects of grouping `g`, with axes walker, effect and level."""
        nest, columns = self.locations[g]
        values = (state.dense if nest is None else state.nests[nest])[:, columns]
        return values.reshape(len(values), -1, self.model.groupings[g].level_count, copy=False)

    def multiply_design(self, block: int, values: Array) -> Array:
        """Return the contribution of the block's `values` to the linear predictor."""
        predictor = values[:, self.coefficients] @ self._transposed_design
        self.dense_design.add_product(values[:, self.family.stop :], predictor)
        self.nest_designs[block].add_product(values[:, self.dense_size :], predictor)
        return predictor

    def multiply_transposed(self, block: int, row_values: Array) -> Array:
        """Apply the transpose of `multiply_design`."""
        parts = [
            row_values @ self._transposed_design.T,
            np.zeros((len(row_values), self.family.stop - self.family.start)),
            *self.dense_design.multiply_transposed(row_values),
            *self.nest_designs[block].multiply_transposed(row_values),
        ]
        return np.concatenate(parts, axis=1)

    def compute_offset(self, block: int, state: WalkerState) -> Array:
        """Return the part of the linear predictor that the block does not hold."""
        if len(self.nests) == 1:
            return self.model.offset[None]
        offset = np.tile(self.model.offset, (len(state.dense), 1))
        for other, design in enumerate(self.nest_designs):
            if other != block:
                design.add_product(state.nests[other], offset)
        return offset

    def compute_predictor(self, state: WalkerState) -> Array:
        return self.multiply_design(0, state.get_block(0)) + self.compute_offset(0, state)

    def create_gram_function(
        self, block: int, family_design: Array | None = None
    ) -> Callable[[Array], NestedMatrix]:
        """Return the linear map from a batch of row weights to the block's Gram matrices."""
        design, size, start = self.model.design, self.dense_size, self.family.stop
        if family_design is not None:
            design = np.hstack([design, family_design])
        small: _Entries = [(start + index, x) for index, x in self.dense_design.entries]
        dense: _Entries = [*enumerate(design.T), *small]
        tiers = [self.model.groupings[g] for g in self.nests[block]]
        operators = []
        for t, tier in enumerate(tiers):
            own = [x for later in tiers[t:] for x in later.design.T]
            columns = [*enumerate(own), *((len(own) + index, x) for index, x in dense)]
            shape = (tier.effect_count, len(own) + size, tier.level_count)
            entries: _Entries = [
                ((k * shape[1] + index) * shape[2] + tier.level_index, left * right)
                for k, left in enumerate(tier.design.T)
                for index, right in columns
            ]
            operators.append((shape, _create_sparse_rows(entries, len(design), np.prod(shape)).T))
        entries = [(i * size + j, left * right) for i, left in small for j, right in dense]
        small_operator = _create_sparse_rows(entries, len(design), size**2).T if small else None
        transposed = np.ascontiguousarray(design.T)

        def compute_gram(weights: Array) -> NestedMatrix:
            count, by_row = len(weights), np.ascontiguousarray(weights.T)
            gram = (transposed * weights[:, None]) @ design
            if small_operator is not None:
                fixed, gram = gram, (small_operator @ by_row).T.reshape(count, size, size)
                gram[:, :start, :start] = fixed
                gram[:, :start, start:] = gram[:, start:, :start].mT
            sums = [
                np.ascontiguousarray((operator @ by_row).reshape(*shape, count).mT)
                for shape, operator in operators
            ]
            return NestedMatrix(gram, sums)

        return compute_gram
