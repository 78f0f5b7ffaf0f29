"""Factor the precision of a large grouping's effects, at a cost that is linear in its levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pytensor.tensor as pt

from pymc_reparam._typing import Tensor
from pymc_reparam.linalg.triangular import (
    TriangularMatrix,
    compute_inner_product,
    multiply_lower,
    multiply_transposed,
    solve_lower,
    solve_transposed,
    sum_terms,
)

type Gram = Sequence[Sequence[Tensor]]
"""`gram[i][j]` holds, for all levels, the data's precision between effects i and j."""


class LevelFactor:
    """The Cholesky factor of each level's small precision matrix, computed entry by entry.

    The effects are `covariance_factor` times standard normal deviations, and `gram` is multiplied
    by `weight`. The levels are the last axis of every tensor.
    """

    def __init__(self, covariance_factor: TriangularMatrix, gram: Gram, weight: Tensor) -> None:
        self._weighted = [{j: weight * x for j, x in row.items()} for row in covariance_factor]
        half_product = [multiply_transposed(self._weighted, row) for row in gram]
        self.triangle: TriangularMatrix = []
        for i in range(len(covariance_factor)):
            precision = multiply_transposed(covariance_factor, [row[i] for row in half_product])
            row = dict(enumerate(solve_lower(self.triangle, precision)))
            pivot = 1 + precision[i] - sum_terms([entry**2 for entry in row.values()])
            self.triangle.append(row | {i: pt.sqrt(pivot)})
        self.log_jac_det = -sum_terms([pt.log(row[i]).sum() for i, row in enumerate(self.triangle)])

    def whiten_information(self, information: Sequence[Tensor]) -> list[Tensor]:
        """Convert linear terms in the effects to linear terms in z."""
        return solve_lower(self.triangle, multiply_transposed(self._weighted, information))

    def backward(self, z: Sequence[Tensor]) -> list[Tensor]:
        return solve_transposed(self.triangle, z)

    def forward(self, deviations: Sequence[Tensor]) -> list[Tensor]:
        return multiply_transposed(self.triangle, deviations)


class CrossedFactor:
    """A grouping that is whitened marginally, since its joint Cholesky factor would fill in.

    The mean over its levels keeps the prior's sd: the intercept absorbs that mean, so the data do
    not constrain it.
    """

    def __init__(self, levels: LevelFactor, information: Sequence[Tensor]) -> None:
        self._levels, self._means = levels, levels.whiten_information(information)
        self._average = [{j: entry.mean() for j, entry in row.items()} for row in levels.triangle]
        self.log_jac_det = levels.log_jac_det + sum_terms(
            [pt.log(row[i]) for i, row in enumerate(self._average)]
        )

    def backward(self, z: Sequence[Tensor]) -> list[Tensor]:
        centred = self._levels.backward([x - x.mean() + m for x, m in zip(z, self._means)])
        return [deviation + x.mean() for deviation, x in zip(centred, z)]

    def forward(self, deviations: Sequence[Tensor]) -> list[Tensor]:
        scaled = [x - m for x, m in zip(self._levels.forward(deviations), self._means)]
        averages = solve_transposed(self._average, [x.mean() for x in scaled])
        return [x - y + m for x, y, m in zip(scaled, self._levels.forward(averages), averages)]


@dataclass(frozen=True)
class NestedGrouping:
    """The data's quadratic form in one of several nested groupings."""

    covariance_factor: TriangularMatrix
    gram: Gram
    coupling: Sequence[Tensor]
    """For each effect, its precision with the dense block, which is the first axis."""
    information: Sequence[Tensor]
    ancestor_grams: Sequence[Gram]
    """For each coarser grouping, the precision between its effects (i) and these (j)."""
    ancestor_levels: Sequence[Tensor]
    """For each coarser grouping, its level that contains each of these levels."""


class SchurComplement:
    """One grouping's conditional distribution, given the dense block and the coarser groupings."""

    def __init__(self, grouping: NestedGrouping, weight: Tensor) -> None:
        self.covariance_factor = grouping.covariance_factor
        self.levels = LevelFactor(grouping.covariance_factor, grouping.gram, weight)
        whiten = self.levels.whiten_information
        self.slopes, self.means = whiten(grouping.coupling), whiten(grouping.information)
        self._ancestor_slopes = [[whiten(row) for row in gram] for gram in grouping.ancestor_grams]
        self._ancestor_levels, self._weight = grouping.ancestor_levels, weight

    def marginalize_levels(self, index: int, coarser: NestedGrouping) -> NestedGrouping:
        """The coarser grouping at `index`, after this one is integrated out."""
        slopes, levels = self._ancestor_slopes[index], self._ancestor_levels[index]

        def subtract_product(terms: Sequence[Tensor], whitened: Sequence[Tensor]) -> list[Tensor]:
            return [
                term[..., levels].inc(compute_inner_product(slope, whitened) / -self._weight)
                for term, slope in zip(terms, slopes)
            ]

        def subtract_gram(gram: Gram, whitened: Gram) -> Gram:
            return [subtract_product(row, other) for row, other in zip(gram, whitened)]

        return replace(
            coarser,
            gram=subtract_gram(coarser.gram, slopes),
            coupling=subtract_product(coarser.coupling, self.slopes),
            information=subtract_product(coarser.information, self.means),
            ancestor_grams=list(
                map(subtract_gram, coarser.ancestor_grams, self._ancestor_slopes[index + 1 :])
            ),
        )

    def compute_means(self, dense: Tensor, coarser: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The whitened mean, given the scaled dense block and the coarser groupings' effects."""
        means = [mean - dense @ slope for mean, slope in zip(self.means, self.slopes)]
        for effects, slopes, levels in zip(coarser, self._ancestor_slopes, self._ancestor_levels):
            gathered = [effect[levels] for effect in effects]
            means = [m - compute_inner_product(gathered, s) for m, s in zip(means, zip(*slopes))]
        return means

    def compute_effects(self, deviations: Sequence[Tensor]) -> list[Tensor]:
        return multiply_lower(self.covariance_factor, deviations)


def eliminate_groupings(
    groupings: Sequence[NestedGrouping], weight: Tensor
) -> list[SchurComplement]:
    """Eliminate the finest grouping first, which causes no fill-in."""
    if not groupings:
        return []
    finest = SchurComplement(groupings[0], weight)
    coarser = [
        finest.marginalize_levels(index, grouping) for index, grouping in enumerate(groupings[1:])
    ]
    return [finest, *eliminate_groupings(coarser, weight)]
