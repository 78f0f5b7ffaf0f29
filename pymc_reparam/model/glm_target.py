"""The target of a small generalized linear model, which reads no attribute of its `pm.Model`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.model.fingerprint import compute_checksum
from pymc_reparam.model.glm import get_glm_functions
from pymc_reparam.model.reparam_model import ReparamModel, SmallGlm
from pymc_reparam.model.reporting import create_coords, get_outcome_name
from pymc_reparam.model.target import create_target
from pymc_reparam.samplers.target import Geometry, Target

_FREE_NAME = names.get_free_name(names.BETA, "whitened")


@dataclass(frozen=True)
class _Labels:
    named_vars_to_dims: dict[str, tuple[str, ...]]
    coords: dict[str, Any]


class _GlmDensity:
    """Evaluates the points of a `LogDensity`, which is built only if a sampler needs its graph."""

    def __init__(
        self, function: BatchedFunction, start: Array, count: int, create: Callable[[], LogDensity]
    ) -> None:
        self._function, self._hyperparameter_count, self._create = function, count, create
        self.start, self.size, self.width = start, len(start), function.width

    def __call__(self, points: Array, threads: int = 1) -> Array:
        count = self._hyperparameter_count
        [logp] = self._function(points[:, :count], points[:, count:], threads=threads)
        return replace_non_finite(logp)

    @cached_property
    def _graph_density(self) -> LogDensity:
        return self._create()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph_density, name)


class GlmTarget(Target):
    """Gives the results of `create_target`, up to rounding, from the cached functions."""

    def __init__(self, model: ReparamModel, glm: SmallGlm) -> None:
        self._spec = spec = glm.spec
        functions, coordinates = get_glm_functions(spec), glm.coordinates
        values = functions.map_data(spec, coordinates.layout)
        values |= functions.map_precision(coordinates.approximation.precision)
        self._results = functions.results.bind_values(values, len(coordinates.initial_point))
        modes = [glm.modes[parameter.free_name] for parameter in spec.hyperparameters]
        start = np.concatenate([modes, coordinates.initial_point])
        density = _GlmDensity(
            functions.whitened_logp.bind_values(values, max(spec.compressed_rows.design.shape)),
            start,
            len(modes),
            lambda: create_target(model).density,
        )
        whitened = np.arange(len(modes), len(start))
        geometry = Geometry(
            whitened=whitened,
            dense=whitened,
            is_analysed=True,
            is_gaussian=spec.family.is_quadratic,
            is_separated=spec.is_separated,
        )
        contrasts = [] if spec.arm_contrasts is None else [str(spec.encoder.contrast_name)]
        checked = [names.BETA, *contrasts, *(parameter.name for parameter in spec.hyperparameters)]
        super().__init__(model, cast(LogDensity, density), geometry, checked)
        dims: dict[str, tuple[str, ...]] = dict.fromkeys(contrasts, (names.ARM,))
        dims |= {_FREE_NAME: (names.AXIS,), names.BETA: (names.TERM,)}
        dims |= dict.fromkeys(glm.data, (names.ROW,))
        dims[names.DESIGNS["standardized"]] = (names.ROW, names.TERM)
        coords = create_coords(spec)
        self._outcome_name = get_outcome_name(
            spec, {*dims, *coords, *glm.modes, *checked, names.ROW, names.AXIS}
        )
        self._data = glm.data
        self.labels = _Labels(dims | {self._outcome_name: (names.ROW,)}, coords)

    def compute_variables(self, points: Array) -> dict[str, Array]:
        spec, count = self._spec, len(self._spec.hyperparameters)
        coefficients, *scalars = self._results(points[:, :count], points[:, count:])
        values = {h.free_name: x for h, x in zip(spec.hyperparameters, scalars)}
        values[_FREE_NAME] = points[:, count:]
        values[names.BETA] = coefficients @ spec.design.to_original.T
        if spec.arm_contrasts is not None:
            values[str(spec.encoder.contrast_name)] = coefficients @ spec.arm_contrasts.T
        return values | {h.name: x for h, x in zip(spec.hyperparameters, scalars[count:])}

    def get_data(self) -> tuple[dict[str, Array], dict[str, Array]]:
        constants = self._data | {names.CHECKSUM: compute_checksum(self._spec)}
        name = names.DATA["outcome"]
        # PyMC casts a discrete outcome, whose `pm.Data` then counts as constant data too.
        is_continuous = self._spec.family.is_continuous
        outcome = constants.pop(name) if is_continuous else constants[name].astype("int64")
        return {self._outcome_name: outcome}, constants
