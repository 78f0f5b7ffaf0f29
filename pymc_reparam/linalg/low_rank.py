"""A diagonal precision that depends on the hyperparameters, with a fixed low-rank correction."""

from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt

from pymc_reparam._typing import Tensor
from pymc_reparam.linalg.factor import Conditioning, LatentValues, QuadraticForm, combine_forms


@dataclass(frozen=True)
class LowRankPrecision:
    noise: Any
    prior: QuadraticForm
    data: QuadraticForm
    """Both hold only the diagonal of their precision."""
    directions: Any = None
    """Orthonormal rows, along which the diagonally scaled variables have the sds `sds`."""
    sds: Any = None

    def create_factor(self, conditioning: Conditioning) -> LowRankFactor:
        return LowRankFactor(self, conditioning)


class LowRankFactor:
    def __init__(self, source: LowRankPrecision, conditioning: Conditioning) -> None:
        weight = conditioning.compute_data_weight(source.noise)
        precision, information = combine_forms(
            source.prior, source.data, weight, conditioning.regressors
        )
        if (scale := conditioning.dense_scale) is not None:
            precision = conditioning.is_standardized + scale**2 * precision
            information = scale * information
        self._source, self._sd, self._mean = source, 1 / pt.sqrt(precision), information / precision
        self._log_jac_det = pt.log(self._sd).sum()
        if source.sds is not None:
            self._log_jac_det += pt.log(source.sds).sum()

    def _scale_directions(self, z: Tensor, exponent: int) -> Tensor:
        directions, sds = self._source.directions, self._source.sds
        return z if sds is None else z + ((sds**exponent - 1) * (directions @ z)) @ directions

    def backward(self, z: LatentValues) -> tuple[LatentValues, Tensor]:
        dense = self._mean + self._sd * self._scale_directions(z.dense, 1)
        return LatentValues(dense), self._log_jac_det

    def forward(self, latent: LatentValues) -> LatentValues:
        return LatentValues(self._scale_directions((latent.dense - self._mean) / self._sd, -1))
