"""A dense precision whose prior and data parts are diagonal in one basis.

When the residual sd is the only hyperparameter that matters, no evaluation needs a factorization.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy.linalg import lapack

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.linalg.factor import Conditioning, LatentValues, QuadraticForm, combine_forms

_MIN_SHORTCUT_SIZE = 64
_MAX_CORRELATION_NORM = 1e-4
"""Ignoring correlations of this Frobenius norm changes the log density by about as much."""


@dataclass(frozen=True)
class SpectralPrecision:
    noise: Any
    prior: QuadraticForm
    data: QuadraticForm
    """Both are expressed in `basis`, and hold only the diagonal of their precision."""
    basis: Any
    inverse_basis: Any
    basis_log_determinant: Any

    @classmethod
    def diagonalize_forms(
        cls, noise: Array, prior: QuadraticForm, data: QuadraticForm, follows_noise: bool = True
    ) -> SpectralPrecision:
        """Unless the data's weight `follows_noise`, only the sum of the forms must be diagonal."""
        total = prior.precision + data.precision
        if _are_diagonal(prior.precision, data.precision):
            sds = np.diag(total) ** -0.5
            prior, data = (
                QuadraticForm(np.abs(np.diag(x.precision)) * sds**2, sds[:, None] * x.information)
                for x in (prior, data)
            )
            return cls(noise, prior, data, np.diag(sds), np.diag(1 / sds), np.log(sds).sum())
        factor = np.linalg.cholesky(total + 1e-13 * np.diag(np.diag(total)))
        inverse_factor = lapack.dtrtri(factor, lower=True)[0]
        log_determinant = -np.log(np.diag(factor)).sum()
        if not follows_noise and len(total) >= _MIN_SHORTCUT_SIZE:
            prior, data = (
                QuadraticForm(np.full(len(total), 0.5), inverse_factor @ form.information)
                for form in (prior, data)
            )
            return cls(noise, prior, data, inverse_factor.T, factor.T, log_determinant)
        rotation = np.linalg.eigh(inverse_factor @ data.precision @ inverse_factor.T)[1]
        basis = inverse_factor.T @ rotation
        prior, data = (
            QuadraticForm(
                np.abs(((form.precision @ basis) * basis).sum(axis=0)), basis.T @ form.information
            )
            for form in (prior, data)
        )
        return cls(noise, prior, data, basis, (factor @ rotation).T, log_determinant)

    def create_factor(self, conditioning: Conditioning) -> SpectralFactor:
        return SpectralFactor(self, conditioning)


def _are_diagonal(prior: Array, data: Array) -> bool:
    """Whether both are diagonal already, as for a Gaussian outcome under the default prior."""
    variances = np.diag(prior) + np.diag(data)
    if len(variances) < _MIN_SHORTCUT_SIZE or not (variances > 0).all():
        return False
    sds = np.sqrt(variances)
    correlations = (np.abs(prior) + np.abs(data)) / sds / sds[:, None]
    np.fill_diagonal(correlations, 0)
    return bool(np.linalg.norm(correlations) < _MAX_CORRELATION_NORM)


class SpectralFactor:
    def __init__(self, source: SpectralPrecision, conditioning: Conditioning) -> None:
        weight = conditioning.compute_data_weight(source.noise)
        precision, information = combine_forms(
            source.prior, source.data, weight, conditioning.regressors
        )
        self._source, self._sd, self._mean = source, 1 / pt.sqrt(precision), information / precision
        self._log_jac_det = pt.log(self._sd).sum() + source.basis_log_determinant

    def backward(self, z: LatentValues) -> tuple[LatentValues, Tensor]:
        dense = self._source.basis @ (self._mean + self._sd * z.dense)
        return LatentValues(dense), self._log_jac_det

    def forward(self, latent: LatentValues) -> LatentValues:
        return LatentValues((self._source.inverse_basis @ latent.dense - self._mean) / self._sd)
