"""Small generalized linear models, whose graphs are built once for each structure.

Building PyTensor graphs takes longer than sampling such a model. So the same terms of the log
density are built on placeholders, cached, and bound to each new table. Sampling then needs no
`pm.Model`, which is assembled only when one of its attributes is first read.
"""

from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import batched

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.family import Family
from pymc_reparam.families.links import BoundedProbabilityLink
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.laplace.approximation import LaplaceSolver
from pymc_reparam.linalg.arrays import compute_log_determinant, map_arrays
from pymc_reparam.linalg.factor import Conditioning, LatentValues, Precision, QuadraticForm
from pymc_reparam.linalg.spectral import SpectralPrecision
from pymc_reparam.model.coordinates import constrain_value, unconstrain_value
from pymc_reparam.model.latent import SpecLatentModel, get_prior_graph
from pymc_reparam.model.layout import Layout
from pymc_reparam.model.log_density import compute_row_logp, sum_weighted_rows
from pymc_reparam.model.mode_candidates import is_unimodal
from pymc_reparam.model.precision import PrecisionAssembler
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.coefficients import CoefficientPrior
from pymc_reparam.priors.hyperparameters import Hyperparameter

_MAX_DESIGN_ELEMENTS = 50_000
"""Beyond this size of the compressed design, evaluating the density outweighs building it."""
_MAX_COUNT_ROWS = 250
"""With more rows, an overdispersed count gains more from a graph specialized to its values."""


def is_small_glm(spec: ModelSpec) -> bool:
    """Test for one linear predictor with unbounded, independent priors, and a single mode."""
    family, rows = spec.family, spec.compressed_rows
    return (
        spec.request.coordinates == "whitened"
        and spec.has_single_predictor
        and not spec.is_hierarchical
        and not (family.state or rows.auxiliary or family.is_heavy_tailed)
        and (family.is_continuous or not family.parameters or len(rows) <= _MAX_COUNT_ROWS)
        and not isinstance(family.link, BoundedProbabilityLink)
        and not any(block.prior.is_bounded for block in spec.coefficients.blocks)
        and not any(parameter.prior.nested for parameter in spec.hyperparameters)
        and rows.design.size <= _MAX_DESIGN_ELEMENTS
        and pytensor.config.floatX == "float64"
        and is_unimodal(spec)
    )


@dataclass(frozen=True)
class _Structure:
    """What the graphs depend on. Models with equal keys share them."""

    key: tuple[object, ...]
    family: Family = field(compare=False)
    prior: CoefficientPrior = field(compare=False)
    hyperparameters: tuple[Hyperparameter, ...] = field(compare=False)
    example_row: Rows = field(compare=False)


class GlmFunctions:
    """The functions of one structure, on placeholders that `map_data` gives the values of."""

    def __init__(self, structure: _Structure) -> None:
        family, size = structure.family, len(structure.prior.to_theta.shift)
        count, self._size = len(structure.hyperparameters), size
        rows = structure.example_row.map_arrays(_create_placeholder)
        shapes = [*[(size, size), (size,)] * 2, (), (count,), (count,)]
        arrays = [_create_placeholder(np.ones(shape)) for shape in shapes]
        *maps, log_jac_det, floors, units = arrays
        self._data = [*rows.list_arrays(), *arrays]
        form = QuadraticForm(np.eye(size), np.ones((size, 1)))
        example = SpectralPrecision.diagonalize_forms(np.array(1.0), form, form)
        self._precision: list[Tensor] = []
        precision = map_arrays(partial(_create_placeholder, created=self._precision), example)

        hyperparameters, latent, z = (
            pt.vector(name) for name in ("hyperparameters", "latent", "z")
        )
        values, free_values, starts, log_terms = {}, [], [], [log_jac_det]
        for index, parameter in enumerate(structure.hyperparameters):
            dist = parameter.prior.build_distribution(parameter.name, {})
            free, log_term = constrain_value(dist, hyperparameters[index])
            values[parameter.name] = floors[index] + units[index] * free
            free_values.append(free)
            starts.append(unconstrain_value(dist, hyperparameters[index]))
            log_terms += [pm.logp(dist, free), log_term]
        theta, coefficients = (
            matrix @ latent + shift for matrix, shift in batched(maps, 2, strict=True)
        )
        eta = rows.compute_predictor(coefficients, [])
        row_logp = compute_row_logp(family, rows, eta, values)
        # Without a hierarchy, the prior does not depend on the hyperparameters.
        prior = get_prior_graph(structure.prior, structure.hyperparameters)
        log_terms += [sum_weighted_rows(row_logp, rows), prior.logp.sum()]
        logp, noise = pt.add(*log_terms), pt.as_tensor(family.compute_effective_sd(values))
        factor = precision.create_factor(Conditioning(noise if family.is_quadratic else None))
        image, z_log_jac_det = factor.backward(LatentValues(z))

        self.unconstrain = BatchedFunction([hyperparameters], starts)
        self.logp = BatchedFunction([hyperparameters, latent], [logp], {prior.theta: theta})
        state = [theta, coefficients, eta, noise, pt.constant(1.0)]
        self.state = BatchedFunction([hyperparameters, latent], state)
        self.row_logp = BatchedFunction([eta, hyperparameters], [row_logp])
        self._conditional_mode = BatchedFunction(
            [hyperparameters], [image.dense, z_log_jac_det], {z: pt.constant(np.zeros(size))}
        )
        self.whitened_logp = BatchedFunction(
            [hyperparameters, z], [logp + z_log_jac_det], {latent: image.dense, prior.theta: theta}
        )
        results = [coefficients, *free_values, *values.values()]
        self.results = BatchedFunction([hyperparameters, z], results, {latent: image.dense})

    def map_data(self, spec: ModelSpec, layout: Layout) -> dict[Tensor, Array]:
        """Give each placeholder of the data its value."""
        arrays = spec.compressed_rows.list_arrays()
        for affine in (layout.to_theta, layout.to_coefficients):
            arrays += [affine[:, :-1], affine[:, -1]]
        arrays.append(np.array(compute_log_determinant(layout.to_theta)))
        arrays += list(np.reshape([(h.floor, h.unit) for h in spec.hyperparameters], (-1, 2)).T)
        return dict(zip(self._data, arrays, strict=True))

    def map_precision(self, precision: Precision | None) -> dict[Tensor, Array]:
        arrays: list[Array] = []
        map_arrays(arrays.append, precision)
        return dict(zip(self._precision, arrays, strict=True))

    def bind_conditional_mode(
        self, data: dict[Tensor, Array], precision: Precision
    ) -> BatchedFunction:
        return self._conditional_mode.bind_values(data | self.map_precision(precision), self._size)


def _create_placeholder(example: Array, created: list[Tensor] | None = None) -> Tensor:
    placeholder = pytensor.shared(np.ones_like(example), shape=(None,) * example.ndim)
    if created is not None:
        created.append(placeholder)
    return placeholder


_create_functions = lru_cache(maxsize=32)(GlmFunctions)


def get_glm_functions(spec: ModelSpec) -> GlmFunctions:
    family, row = spec.family, spec.compressed_rows.take_rows(np.zeros(1, int))
    key = (
        (type(family), family.name, family.link, family.roles),
        spec.coefficients.blocks,
        tuple((h.name, h.free_name, h.prior) for h in spec.hyperparameters),
        tuple((name, x.dtype) for name, x in vars(row).items() if isinstance(x, np.ndarray)),
    )
    return _create_functions(_Structure(key, family, spec.coefficients, spec.hyperparameters, row))


class GlmLatentModel(SpecLatentModel):
    """The same latent model, with the cached functions in place of new graphs."""

    def _build_functions(self, initial_noise: float) -> None:
        spec, functions = self._spec, get_glm_functions(self._spec)
        data, count = functions.map_data(spec, self.layout), len(spec.hyperparameters)
        estimates = self._estimate_hyperparameters(initial_noise)
        typical = np.array([h.prior.support_point for h in spec.hyperparameters])
        estimated = [estimates.get(h.free_name, x) for h, x in zip(spec.hyperparameters, typical)]
        candidates = functions.unconstrain(np.array([estimated, typical])) if count else []
        self._starts = [np.array([[*x[np.isfinite(x)], 0.0][0] for x in candidates])]
        self.variable_indices = {
            h.free_name: np.array(i) for i, h in enumerate(spec.hyperparameters)
        }
        self.bounded_slice, width = slice(count, count), max(spec.compressed_rows.design.shape)
        self._logp, self._state = (
            functions.logp.bind_values(data, width),
            functions.state.bind_values(data, width),
        )
        self._surrogate, self._row_logp = self._logp, functions.row_logp.bind_values(data, width)
        self._joint, self._assembler = None, PrecisionAssembler(self.layout, spec.compressed_rows)
        self._bind_conditional_mode = partial(functions.bind_conditional_mode, data)

    def compute_precision(self, point: Array, is_final: bool = False) -> Precision:
        """The last Newton step was negligible, so its precision serves as the final one."""
        if not is_final:
            self._last_precision = super().compute_precision(point)
        return self._last_precision

    def create_solver(self) -> LaplaceSolver:
        return LaplaceSolver(self, self._bind_conditional_mode)
