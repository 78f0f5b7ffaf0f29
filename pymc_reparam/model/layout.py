"""Which parameters are whitened together, and the position of each in the working vector.

The working vector is [dense block, regressors]. The dense block holds the unbounded coefficients
(the pooled ones as deviations from their mean), the pooled means, and the effects of small
groupings. It is whitened conditionally on the regressors: the bounded coefficients, the pooled
means that are separate free variables, and the constant 1.
"""

from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.linalg.factor import BlockSizes
from pymc_reparam.model.coordinates import BoundedCoefficients, combine_bases
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.coefficients import Affine, Block
from pymc_reparam.priors.hyperparameters import Hyperparameter
from pymc_reparam.priors.prior import Prior

_MAX_DENSE_OPERATIONS = 500_000
"""The multiplications that small groupings may add to each evaluation of the density."""


def get_location_scale(prior: Prior) -> tuple[Any, Any] | None:
    """The location and scale, each a number or a `Prior`, of a Normal similar to `prior`."""
    if prior.location_and_scale is None or {"tau", "lam"} & prior.parameters.keys():
        return None
    location, scale = prior.location_and_scale
    return prior.parameters.get(location, 0.0), prior.parameters.get(scale, 1.0)


def is_pooled(block: Block) -> bool:
    """Test whether the location or the scale of the block's prior is itself estimated."""
    return any(isinstance(part, Prior) for part in get_location_scale(block.prior) or ())


def get_parameter_name(block: Block, index: int) -> str:
    """The variable that holds a pooled block's location (0) or scale (1)."""
    assert block.prior.location_and_scale is not None
    return block.get_parameter_name(block.prior.location_and_scale[index])


class Layout:
    """The assignment of coefficients, pooled means and groupings to blocks."""

    def __init__(self, spec: ModelSpec, basis: Affine) -> None:
        prior, self.is_quadratic = spec.coefficients, spec.family.is_quadratic
        self.bounded = BoundedCoefficients(prior)
        self.pooled = [block for block in prior.blocks if is_pooled(block)]
        self.terms = np.flatnonzero(~prior.get_prior_mask("is_bounded"))
        pooled_means = {get_parameter_name(block, 0) for block in self.pooled}
        means = [h for h in spec.hyperparameters if h.name in pooled_means]
        self.means: tuple[Hyperparameter, ...] = tuple(
            mean for mean in means if get_location_scale(mean.prior) and not mean.prior.nested
        )
        self.conditioned_means = [mean.name for mean in means if mean not in self.means]

        self.shapes = [(g.grouping.size, len(g.grouping.levels)) for g in spec.group_priors]
        self.dense_size = len(self.terms) + len(self.means)
        self.dense: dict[int, Array] = {}
        """By grouping, the position of each effect at each level."""
        self.nested: list[int] = []
        """The finest of the large groupings, then those that contain it, each within the next."""
        self.parents: list[Array] = []
        """For each nested grouping but the last, each level's parent level in the next."""
        self.crossed: list[int] = []
        """The large groupings that cross the nested ones."""
        self._assign_small_groupings()
        self._assign_large_groupings(spec.merged_rows)
        self.largest = self.nested[0] if self.nested else None
        self.blocked = self.nested + self.crossed
        self.block_sizes = BlockSizes(self.dense_size, [self.shapes[g] for g in self.blocked])
        self.width = self.dense_size + len(self.bounded) + len(self.conditioned_means) + 1

        self.is_direct = prior.get_prior_mask("is_bounded")
        """The terms that the working vector holds on their prior's scale."""
        position = {mean.name: len(self.terms) + i for i, mean in enumerate(self.means)}
        position |= {
            n: self.dense_size + len(self.bounded) + i for i, n in enumerate(self.conditioned_means)
        }
        expansion = np.zeros((len(self.is_direct), self.width))
        expansion[self.terms, np.arange(len(self.terms))] = 1
        expansion[self.bounded.indices, self.dense_size + np.arange(len(self.bounded))] = 1
        for block in self.pooled:
            self.is_direct[block.indices] = True
            if (name := get_parameter_name(block, 0)) in position:
                expansion[block.indices, position[name]] = 1
            else:
                expansion[block.indices, -1] = (get_location_scale(block.prior) or (0,))[0]
        maps = combine_bases(basis, prior.to_theta, self.is_direct)
        constant = np.eye(1, self.width, self.width - 1)
        self.to_coefficients, self.to_theta = (
            m.matrix @ expansion + m.shift[:, None] * constant for m in maps
        )

    def _assign_small_groupings(self) -> None:
        sizes, first = [effects * levels for effects, levels in self.shapes], self.dense_size
        for g in sorted(range(len(sizes)), key=sizes.__getitem__)[:-1]:
            width = self.dense_size + sizes[g]
            if (width**2 - first**2) * (width + max(sizes)) <= _MAX_DENSE_OPERATIONS:
                self.dense[g] = np.arange(self.dense_size, width).reshape(self.shapes[g])
                self.dense_size = width

    def _assign_large_groupings(self, rows: Rows) -> None:
        large = [g for g in range(len(self.shapes)) if g not in self.dense]
        for g in sorted(large, key=lambda g: -self.shapes[g][1]):
            if self.nested:
                finer = rows.levels[self.nested[-1]]
                parents = np.zeros(self.shapes[self.nested[-1]][1], int)
                parents[finer] = rows.levels[g]
                if (parents[finer] != rows.levels[g]).any():
                    self.crossed.append(g)
                    continue
                self.parents.append(parents)
            self.nested.append(g)

    @property
    def is_diagonal(self) -> bool:
        """Whether the precision depends only on sigma, so that no factorization is needed."""
        return not self.pooled and self.largest is None
