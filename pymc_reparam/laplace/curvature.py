"""Estimate the structured precision of any PyMC graph from differences of its gradient."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pytensor.tensor as pt
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, minres, splu

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.laplace.working import WorkingCoordinates
from pymc_reparam.linalg.block import BlockPrecision, GroupBlock, project_semidefinite
from pymc_reparam.linalg.factor import BlockSizes, Conditioning, Precision, QuadraticForm
from pymc_reparam.linalg.low_rank import LowRankPrecision
from pymc_reparam.linalg.triangular import TriangularMatrix

_DIFFERENCE_STEP = 1e-3
"""In conditional sds."""
_INITIAL_SD = 1e-2
"""Short enough for most units, until the curvature gives the conditional sds."""
_MAX_DENSE_SIZE = 80
"""The dense block is factorized at every evaluation of the density."""
_MAX_FULL_RANK_SIZE = 500
_MAX_DIRECT_SOLVE_SIZE = 200
_MAX_DIRECTION_ELEMENTS = 2**22
_MIN_DIRECTIONS, _MAX_DIRECTIONS = 16, 192


class PrecisionEstimator(Protocol):
    """The part of a `LatentModel` that depends on the precision's sparsity pattern."""

    latent_indices: Array
    block_sizes: BlockSizes

    def compute_precision(self, point: Array, is_final: bool = False) -> Precision: ...

    def create_conditioning(self, hyperparameters: Tensor) -> Conditioning: ...


def select_estimator(coordinates: WorkingCoordinates) -> PrecisionEstimator:
    """The block pattern with the smallest dense block if that is small enough, else low rank."""
    by_level_count = defaultdict(list)
    for rv, hierarchy in coordinates.hierarchies.items():
        by_level_count[hierarchy.positions.shape[1]].append(rv)
    groupings = [*by_level_count.values(), *([rv] for rv in coordinates.hierarchies), []]
    candidates = [BlockEstimator(coordinates, rvs) for rvs in groupings if coordinates.hierarchies]
    for estimator in sorted(candidates, key=lambda estimator: estimator.block_sizes.dense):
        size = estimator.block_sizes.dense
        if 0 < size <= _MAX_DENSE_SIZE and estimator.has_independent_levels():
            return estimator
    return LowRankEstimator(coordinates)


class LocalDerivatives:
    """Derivatives of the density's parts at `point`, with respect to the effects.

    The data's curvature in the effects, unlike that in their deviations, does not depend on the
    scales. Results have one leading row for each part.
    """

    def __init__(
        self, coordinates: WorkingCoordinates, point: Array, is_diagonal: bool = False
    ) -> None:
        self._coordinates, self._point = coordinates, point
        rows, columns, evaluator = coordinates.scale_evaluator
        entries, noise = evaluator.evaluate_point(point[coordinates.hyperparameter_indices])
        self.noise = np.array(noise, float)
        kept = (rows == columns) | (not is_diagonal)
        scale = sparse.csc_array((entries[kept], (rows[kept], columns[kept])), (len(point),) * 2)
        scale = (scale + sparse.diags_array(1.0 - coordinates.is_effect)).tocsc()
        self._scale_factor = splu(scale)
        self.effects = scale @ point
        self.gradient = self._compute_gradients(point[None])[:, 0]
        self.prior_precision = coordinates.is_effect / scale.diagonal() ** 2

    def _compute_gradients(self, points: Array) -> Array:
        gradients = self._coordinates.compute_gradient(points).astype(float)
        return np.array([self._scale_factor.solve(part.T, trans="T").T for part in gradients])

    def multiply_precision(self, directions: Array) -> Array:
        """The negated Hessian times each row of `directions`, which are about one sd long."""
        steps = _DIFFERENCE_STEP * self._scale_factor.solve(directions.T).T
        gradients = self._compute_gradients(self._point + np.vstack([-steps, steps]))
        lower, upper = np.split(gradients, 2, axis=1)
        return (lower - upper) / (2 * _DIFFERENCE_STEP)

    def multiply_indicators(self, groups: Sequence[Array], sds: Array) -> Array:
        """`multiply_precision` with one direction for each group of indices, scaled by `sds`."""
        directions = np.zeros((len(groups), len(sds)))
        for direction, group in zip(directions, groups):
            direction[group] = sds[group]
        return self.multiply_precision(directions)

    def compute_conditional_sds(self, curvature: Array, previous: Array) -> Array:
        """A coordinate without measurable curvature gets a longer step at each call."""
        precision = curvature.sum(axis=0) + self.prior_precision
        sds = 1 / np.sqrt(np.maximum(precision, 1e-6 / previous**2))
        sds[self._coordinates.hyperparameter_indices] = 1
        return sds


class BlockEstimator:
    """A dense block, and one grouping, made of the hierarchies `grouping`, beside it."""

    def __init__(self, coordinates: WorkingCoordinates, grouping: list[Tensor]) -> None:
        self._coordinates, self._grouping = coordinates, grouping
        effects = [coordinates.get_effect_indices(rv) for rv in grouping]
        self.level_indices = levels = np.vstack(effects) if effects else np.zeros((0, 0), int)
        self._dense = np.setdiff1d(coordinates.latent_indices, levels)
        self.latent_indices = np.concatenate([self._dense, levels.ravel()])
        self.block_sizes = BlockSizes(len(self._dense), [levels.shape] if grouping else [])
        self._sds = np.full(coordinates.size, _INITIAL_SD)

    def has_independent_levels(self) -> bool:
        """Whether no term of the density involves two levels."""
        if not self._grouping:
            return True
        rng, levels, coordinates = np.random.default_rng(0), self.level_indices, self._coordinates
        point = coordinates.start + 1e-3 * rng.normal(size=coordinates.size)
        moved = levels[:, rng.permutation(levels.shape[1]) < levels.shape[1] / 2]
        steps = rng.uniform(1, 2, len(point)) * self._sds
        response = np.abs(LocalDerivatives(coordinates, point).multiply_indicators([moved], steps))
        return response[..., np.setdiff1d(levels, moved)].sum() <= 1e-4 * response[..., moved].sum()

    def compute_precision(self, point: Array, is_final: bool = False) -> BlockPrecision:
        derivatives = LocalDerivatives(self._coordinates, point)
        dense, levels, sds, count = self._dense, self.level_indices, self._sds, len(self._dense)
        products = derivatives.multiply_indicators([*dense[:, None], *levels], sds)
        columns = products[:, :count] / sds[dense, None]
        # The axes are part, level, then the rows and columns of a small matrix.
        gram = (products[:, count:, levels] / sds[levels][:, None]).transpose(0, 3, 1, 2)
        coupling = columns[..., levels].transpose(0, 3, 1, 2)
        residual, explained, coupling, gram = project_semidefinite(
            columns[..., dense], coupling, gram
        )

        curvature = np.zeros_like(derivatives.gradient)
        curvature[:, dense] = (residual + explained).diagonal(0, 1, 2)
        curvature[:, levels] = gram.diagonal(0, 2, 3).transpose(0, 2, 1)
        self._sds = derivatives.compute_conditional_sds(curvature, sds)

        # Whatever involves the levels counts as data, so that each form stays semidefinite.
        prior = residual[0] + np.diag(1e-13 / self._sds[dense] ** 2)
        data = residual[1:].sum(axis=0) + explained.sum(axis=0)
        coupling, gram, gradient = coupling.sum(axis=0), gram.sum(axis=0), derivatives.gradient
        y, u = derivatives.effects[dense], derivatives.effects[levels]
        prior_information = gradient[0, dense] + prior @ y
        data_information = gradient[1:, dense].sum(axis=0) + data @ y
        data_information += np.einsum("lik,kl->i", coupling, u)
        level_information = gradient[:, levels].sum(axis=0) + np.einsum("lik,i->kl", coupling, y)
        level_information += np.einsum("lkj,jl->kl", gram, u)
        block = GroupBlock(gram.transpose(1, 2, 0), coupling.T, level_information[:, None])
        return BlockPrecision(
            derivatives.noise,
            QuadraticForm(prior, prior_information[:, None]),
            QuadraticForm(data, data_information[:, None]),
            [block] if self._grouping else [],
        )

    def create_conditioning(self, hyperparameters: Tensor) -> Conditioning:
        coordinates, dense = self._coordinates, self._dense
        scale, is_effect = None, coordinates.is_effect[dense]
        if others := [rv for rv in coordinates.hierarchies if rv not in self._grouping]:
            rows, columns, entries = coordinates.compute_scale_entries(others, hyperparameters)
            pattern = np.diag(~is_effect).astype(int)
            positions = np.searchsorted(dense, rows), np.searchsorted(dense, columns)
            pattern[positions] = 2 + np.arange(len(rows))
            scale = pt.concatenate([np.array([0.0, 1.0]), entries])[pattern]
        factor: TriangularMatrix = []
        for rv in self._grouping:
            block, offset = coordinates.compute_covariance_factor(rv, hyperparameters), len(factor)
            factor += [{offset + j: entry for j, entry in row.items()} for row in block]
        return Conditioning(
            noise=coordinates.compute_noise(hyperparameters),
            dense_scale=scale,
            is_standardized=is_effect,
            covariance_factors=[factor] if factor else [],
        )


class LowRankEstimator:
    """The Hessian's diagonal and, in the final precision, its extreme eigenvectors."""

    def __init__(self, coordinates: WorkingCoordinates) -> None:
        self._coordinates, self.latent_indices = coordinates, coordinates.latent_indices
        self.block_sizes, size = BlockSizes(len(self.latent_indices)), coordinates.size
        self._sds = np.full(size, _INITIAL_SD)
        self._direction_count = int(
            np.clip(_MAX_DIRECTION_ELEMENTS // size, _MIN_DIRECTIONS, _MAX_DIRECTIONS)
        )
        by_size = sorted(coordinates.indices.values(), key=np.size)
        ends = np.cumsum([indices.size for indices in by_size])
        limit = size if self.block_sizes.dense <= _MAX_FULL_RANK_SIZE else self._direction_count
        exact = [indices.ravel() for indices, end in zip(by_size, ends) if end <= limit]
        self._exact = np.intersect1d(
            np.concatenate([np.zeros(0, int), *exact]), self.latent_indices
        )

    def _estimate_diagonal(self, derivatives: LocalDerivatives) -> Array:
        """Exact for small variables, and Hutchinson's estimate for the others."""
        exact, sds, curvature = self._exact, self._sds, np.zeros_like(derivatives.gradient)
        if len(exact):
            products = derivatives.multiply_indicators(list(exact[:, None]), sds)
            curvature[:, exact] = products[:, np.arange(len(exact)), exact]
        if len(others := np.setdiff1d(self.latent_indices, exact)):
            signs = np.zeros((max(self._direction_count // 4, _MIN_DIRECTIONS), len(sds)))
            signs[:, others] = np.random.default_rng(0).choice([-1, 1], (len(signs), len(others)))
            curvature += (derivatives.multiply_precision(signs * sds) * signs).mean(axis=1)
        return np.abs(curvature) / sds

    def _multiply_scaled(self, derivatives: LocalDerivatives, directions: Array) -> Array:
        """The product with the latent variables' precision, scaled to a unit diagonal."""
        latent = self.latent_indices
        sds, steps = self._sds[latent], np.zeros((len(directions), len(self._sds)))
        lengths = np.abs(directions).max(axis=1, keepdims=True) + 1e-300
        steps[:, latent] = directions / lengths * sds
        products = derivatives.multiply_precision(steps).sum(axis=0)
        return (products + derivatives.prior_precision * steps)[:, latent] * sds * lengths

    def _solve_scaled(self, derivatives: LocalDerivatives, vector: Array) -> Array:
        """Solve with the scaled precision, whose eigenvalues are made positive if it is small."""
        size = len(vector)
        if size <= _MAX_DIRECT_SOLVE_SIZE:
            matrix = self._multiply_scaled(derivatives, np.eye(size))
            values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
            return vectors @ (vector @ vectors / np.maximum(np.abs(values), 1e-12))
        operator = LinearOperator(
            (size, size),
            lambda x: self._multiply_scaled(derivatives, x.reshape(1, -1))[0],
            dtype=float,
        )
        return minres(operator, vector, rtol=1e-6, maxiter=100)[0]

    def _find_extreme_directions(self, derivatives: LocalDerivatives) -> tuple[Array, Array]:
        """Eigenvectors with eigenvalues far from 1, from a block Krylov space, and those values."""
        size = len(self.latent_indices)
        if size <= _MAX_FULL_RANK_SIZE:
            basis = np.eye(size)
            products = self._multiply_scaled(derivatives, basis)
        else:
            basis = products = np.zeros((0, size))
            block = np.random.default_rng(0).normal(size=(4, size))
            while len(basis) < self._direction_count:
                for _ in range(2):
                    block = np.linalg.qr((block - block @ basis.T @ basis).T)[0].T
                basis, block = np.vstack([basis, block]), self._multiply_scaled(derivatives, block)
                products = np.vstack([products, block])
        projected = basis @ products.T
        values, vectors = np.linalg.eigh((projected + projected.T) / 2)
        values = np.maximum(np.abs(values), 1e-14)
        kept = np.abs(np.log(values)) > np.log(1.5)
        # Orthonormalizing again keeps the inverse map exact despite accumulated rounding error.
        return np.linalg.qr(basis.T @ vectors[:, kept])[0].T, values[kept]

    def compute_precision(self, point: Array, is_final: bool = False) -> LowRankPrecision:
        derivatives = LocalDerivatives(self._coordinates, point, is_diagonal=True)
        latent, curvature = self.latent_indices, self._estimate_diagonal(derivatives)
        self._sds = derivatives.compute_conditional_sds(curvature, self._sds)
        sds, effects = self._sds[latent], derivatives.effects[latent]
        curvature, prior_precision = curvature[:, latent], derivatives.prior_precision[latent]
        curvature[0] += np.maximum(sds**-2 - curvature.sum(axis=0) - prior_precision, 0)

        gradient = derivatives.gradient[:, latent].sum(axis=0) - prior_precision * effects
        step = sds * self._solve_scaled(derivatives, sds * gradient)
        step *= np.sign(step @ gradient)
        # Shift the diagonal approximation's mode to the Newton step of the whole Hessian.
        information = derivatives.gradient[:, latent] + curvature * effects
        information[-1] += step / sds**2 - gradient
        prior = QuadraticForm(curvature[0], information[0, :, None])
        data = QuadraticForm(curvature[1:].sum(axis=0), information[1:].sum(axis=0)[:, None])
        if is_final and len((extremes := self._find_extreme_directions(derivatives))[1]):
            return LowRankPrecision(
                derivatives.noise, prior, data, extremes[0], extremes[1] ** -0.5
            )
        return LowRankPrecision(derivatives.noise, prior, data)

    def create_conditioning(self, hyperparameters: Tensor) -> Conditioning:
        coordinates, scale = self._coordinates, None
        if hierarchies := list(coordinates.hierarchies):
            rows, columns, entries = coordinates.compute_scale_entries(hierarchies, hyperparameters)
            pattern, diagonal = np.zeros(coordinates.size, int), np.flatnonzero(rows == columns)
            pattern[rows[diagonal]] = 1 + diagonal
            scale = pt.concatenate([np.ones(1), entries])[pattern[self.latent_indices]]
        return Conditioning(
            noise=coordinates.compute_noise(hyperparameters),
            dense_scale=scale,
            is_standardized=coordinates.is_effect[self.latent_indices],
        )
