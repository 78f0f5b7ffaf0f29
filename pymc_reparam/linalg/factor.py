"""The interface of a structured precision matrix and of its factor.

Given the hyperparameters, and with the log likelihood replaced by a quadratic, the latent variables
x are Gaussian with a mean m and a precision R R'. The map x = m + inv(R') z is a bijection however
poor the quadratic is. It equals the centred parameterization where the data dominate, and the
non-centred one where the prior does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.linalg.triangular import TriangularMatrix


@dataclass(frozen=True)
class LatentValues:
    """The latent variables, or their whitened coordinates, split by block."""

    dense: Tensor
    deviations: list[list[Tensor]] = field(default_factory=list)
    """For each grouping outside the dense block and each of its effects, a vector over levels."""

    def concatenate_parts(self) -> Tensor:
        return pt.concatenate([self.dense, *chain(*self.deviations)])


@dataclass(frozen=True)
class BlockSizes:
    dense: int
    groupings: Sequence[tuple[int, int]] = ()
    """The numbers of effects and of levels of each grouping outside the dense block."""

    @property
    def total(self) -> int:
        return self.dense + sum(effects * levels for effects, levels in self.groupings)

    def get_level_slices(self, offset: int = 0) -> list[list[slice]]:
        """By grouping and effect, the position of its levels in a vector, after `offset` others."""
        slices, start = [], offset + self.dense
        for effect_count, level_count in self.groupings:
            starts = [start + k * level_count for k in range(effect_count)]
            slices.append([slice(first, first + level_count) for first in starts])
            start += effect_count * level_count
        return slices

    def split_vector(self, vector: Tensor, offset: int = 0) -> LatentValues:
        if not offset and not self.groupings:
            return LatentValues(vector)
        deviations = [[vector[part] for part in parts] for parts in self.get_level_slices(offset)]
        return LatentValues(vector[offset : offset + self.dense], deviations)


@dataclass(frozen=True)
class Conditioning:
    """The functions of the hyperparameters that a precision depends on."""

    noise: Tensor | None = None
    """The residual sd, if the data's precision is proportional to its inverse square."""
    regressors: Tensor = field(default_factory=lambda: pt.constant(np.ones(1)))
    """The information vector is linear in these. The last one is the constant 1."""
    dense_scale: Tensor | None = None
    """The matrix, or its diagonal, that maps the dense block to the scale of the precision."""
    is_standardized: Array | None = None
    """The dense elements with a standard normal prior, which the stored precision omits."""
    covariance_factors: Sequence[TriangularMatrix] = ()
    """For each grouping outside the dense block, the map from deviations to effects."""

    def compute_data_weight(self, reference_noise: Tensor) -> Tensor:
        return 1.0 if self.noise is None else (reference_noise / self.noise) ** 2

    def scale_dense(self, dense: Tensor) -> Tensor:
        if self.dense_scale is None:
            return dense
        return self.dense_scale * dense if self.dense_scale.ndim == 1 else self.dense_scale @ dense


@dataclass(frozen=True)
class QuadraticForm:
    """The log density -y' `precision` y / 2 + y' `information` @ regressors."""

    precision: Any
    information: Any


class PrecisionFactor(Protocol):
    def backward(self, z: LatentValues) -> tuple[LatentValues, Tensor]:
        """The latent variables and the log Jacobian determinant."""

    def forward(self, latent: LatentValues) -> LatentValues: ...


class Precision(Protocol):
    """A dataclass of arrays. `map_arrays` converts them to tensors before `create_factor`."""

    def create_factor(self, conditioning: Conditioning) -> PrecisionFactor: ...


def combine_forms(
    prior: QuadraticForm, data: QuadraticForm, weight: Tensor, regressors: Tensor
) -> tuple[Tensor, Tensor]:
    """The precision and the information vector of `prior` + `weight` * `data`."""
    return (
        prior.precision + weight * data.precision,
        prior.information @ regressors + weight * (data.information @ regressors),
    )
