"""The nested Laplace approximation of a model whose latent variables have a banded precision.

Random walks, autoregressions and other Markov priors have one, as do their partial sums when they
are written in terms of increments. The bands are found numerically, for each value of the other
parameters, from one gradient per colour of the band (Curtis, Powell and Reid, 1974). So the prior
may depend on those parameters in any way, and the cost is linear in the length of the series.
"""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.hierarchies import MAX_HYPERPARAMETERS
from pymc_reparam.linalg.banded import factor_banded, solve_banded_factor

_MAX_BANDWIDTH = 6
_MAX_SUMMATIONS = 2
_DIFFERENCE_STEP = 1e-3
"""In conditional sds."""
_INITIAL_SD = 1e-2


@dataclass(frozen=True)
class Expansion:
    """Where Newton's method starts, and the conditional sds that scale the finite differences."""

    series: Array
    sds: Array


class BandedLatentModel:
    """A `LatentModel` on the flat points of `density`, with the longest variables as the series.

    The series is the latent variables, interleaved by position and summed `summation_count` times.
    """

    def __init__(self, density: LogDensity, names: list[str]) -> None:
        self.density, self.start = density, density.start
        self.evaluate_logp = self.evaluate_surrogate = density
        indices = [np.arange(density.size)[density.slices[name]] for name in names]
        self._order = np.argsort(np.concatenate([x - x[-1] for x in indices]), kind="stable")
        self.latent_indices = np.concatenate(indices)[self._order]
        self.hyperparameter_indices = np.setdiff1d(np.arange(density.size), self.latent_indices)
        variables = {var.name: var for var in density.variables}
        gradients = pt.grad(pt.add(*density.term_sums.values()), [variables[x] for x in names])
        self._gradient = BatchedFunction(density.variables, gradients)
        self.bandwidth = self.summation_count = 0
        self.is_periodic = False
        self._sds = np.full(len(self.latent_indices), _INITIAL_SD)

    def compute_series(self, points: Array) -> Array:
        """Return the series of each flat point."""
        series = points[..., self.latent_indices]
        for _ in range(self.summation_count):
            series = series.cumsum(axis=-1)
        return series

    def compute_points(self, hyperparameters: Array, series: Array) -> Array:
        """Invert `compute_series`; the Jacobian determinant is 1."""
        points = np.empty((*series.shape[:-1], self.density.size))
        points[..., self.hyperparameter_indices] = hyperparameters
        for _ in range(self.summation_count):
            series = np.diff(series, prepend=0)
        points[..., self.latent_indices] = series
        return points

    def _compute_gradients(self, hyperparameters: Array, series: Array) -> Array:
        points = self.compute_points(hyperparameters, series).reshape(-1, self.density.size)
        parts = self._gradient(*self.density.unravel_points(points).values())
        gradients = np.hstack([x.reshape(len(points), -1) for x in parts])
        if len(parts) > 1:
            gradients = gradients[:, self._order]
        for _ in range(self.summation_count):
            gradients = -np.diff(gradients, append=0)
        return gradients.reshape(series.shape)

    def compute_system(self, hyperparameters: Array, series: Array, sds: Array) -> list[Array]:
        """Return the gradient and the bands of the negated Hessian, for each row."""
        size, colour_count = len(sds), 2 * self.bandwidth + 1
        columns, steps = np.arange(size), _DIFFERENCE_STEP * sds
        shifts = np.zeros((colour_count + 1, 1, size))
        shifts[1 + columns % colour_count, 0, columns] = steps
        gradients = self._compute_gradients(hyperparameters, series + shifts)
        bands = np.zeros((len(series), size, self.bandwidth + 1))
        for offset in range(self.bandwidth + 1):
            kept = columns[: size - offset]
            shifted = gradients[1 + kept % colour_count, :, kept + offset].T
            bands[:, : len(kept), offset] = (gradients[0, :, offset:] - shifted) / steps[kept]
        return [gradients[0], bands]

    def find_bandwidth(self, rng: np.random.Generator) -> bool:
        """Set `bandwidth` and `summation_count`; return False if the precision is not banded."""
        size = len(self.latent_indices)
        point = self.start + 1e-2 * rng.normal(size=len(self.start))
        # Consecutive positions cover every interleaved variable.
        positions = np.r_[0, size // 2 - 3 : size // 2 + 3, size - 1, rng.integers(size, size=8)]
        shifts = np.zeros((len(positions) + 1, size))
        shifts[1 + np.arange(len(positions)), positions] = 1e-2
        distances = np.abs(positions[:, None] - np.arange(size))
        for self.summation_count in range(_MAX_SUMMATIONS + 1):  # noqa: B020
            series = self.compute_series(point) + shifts
            gradients = self._compute_gradients(point[self.hyperparameter_indices], series)
            responses = np.abs(gradients[1:] - gradients[0])
            noise = 1e-9 * responses.max() + 1e-13 * np.abs(gradients[0]).max()
            self.bandwidth = int(distances.max(where=~(responses <= noise), initial=0))
            if self.bandwidth <= _MAX_BANDWIDTH:
                return True
        return False

    def compute_precision(self, point: Array, is_final: bool = False) -> Expansion:
        """Return the expansion at `point`; the bands are computed for each hyperparameter value."""
        series = self.compute_series(point)
        _, [bands] = self.compute_system(
            point[self.hyperparameter_indices], series[None], self._sds
        )
        self._sds = np.fmax(np.abs(bands[:, 0]), 1e-6 / self._sds**2) ** -0.5
        return Expansion(series, self._sds)

    def transform_latent(
        self, expansion: Expansion, hyperparameters: Array, z: Array | float, step_count: int
    ) -> tuple[Array, Array]:
        """Map z to flat points, by the Gaussian that `step_count` Newton steps arrive at.

        Returns the points and the log Jacobian determinants.
        """
        series = np.tile(expansion.series, (len(hyperparameters), 1))
        for step in range(step_count):
            gradients, bands = self.compute_system(hyperparameters, series, expansion.sds)
            factors = factor_banded(bands)
            whitened = solve_banded_factor(factors, np.nan_to_num(gradients))
            noise = z if step == step_count - 1 else 0
            series = series + solve_banded_factor(factors, whitened + noise, transpose=True)
        return self.compute_points(hyperparameters, series), -np.log(factors[..., 0]).sum(axis=1)

    def count_newton_steps(self, expansion: Expansion, hyperparameters: Array) -> int:
        """Return 1 if the density is quadratic in the series, and otherwise 2."""
        series = expansion.series + np.outer([0, 1], expansion.sds)
        _, bands = self.compute_system(hyperparameters, series, expansion.sds)
        return 1 if np.allclose(bands[0, :, 0], bands[1, :, 0], rtol=1e-4, atol=0) else 2


def find_banded_model(density: LogDensity, rng: np.random.Generator) -> BandedLatentModel | None:
    """Describe `density` as a `BandedLatentModel`, or return None if it has another structure."""
    sizes = {name: int(np.prod(shape)) for name, shape in density.shapes.items()}
    names = [name for name, size in sizes.items() if size >= max(sizes.values()) - _MAX_SUMMATIONS]
    latent_size = sum(sizes[name] for name in names)
    if latent_size <= 4 * _MAX_BANDWIDTH or density.size - latent_size > MAX_HYPERPARAMETERS:
        return None
    model = BandedLatentModel(density, names)
    return model if model.find_bandwidth(rng) else None
