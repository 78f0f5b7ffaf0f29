"""Unconstrained draws from a posterior or from its approximation, with their gradients."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_reparam._typing import Array
from pymc_reparam.diagnostics.convergence import flatten_variables
from pymc_reparam.errors import format_values
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity, stabilize_graph
from pymc_reparam.graph.hierarchies import find_structure
from pymc_reparam.graph.selection import (
    find_parents,
    get_continuous_variables,
    unconstrain_variable,
)
from pymc_reparam.graph.variables import DefinedRV
from pymc_reparam.linalg.triangular import sum_terms
from pymc_reparam.samplers.output import create_dataset
from pymc_reparam.transforms.approximation import approximate_posterior

_MIN_DRAWS = 50


def _compute_draw_count(size: int) -> int:
    return int(np.clip(2**22 // size, 200, 4000))


class GeometryDraws:
    """`points` has a row for each draw and a column for each continuous coordinate."""

    def __init__(self, model: pm.Model, values: Mapping[str, Array]) -> None:
        self.model, self.variables = model, get_continuous_variables(model)
        self._values = [values[var.name].astype(var.dtype) for var in model.value_vars]
        self.labels: list[str] = []
        columns = []
        for rv in self.variables:
            x = values[model.rvs_to_values[rv].name]
            # The coordinates of a simplex or an ordered vector are not the variable's elements.
            is_elementwise = not getattr(model.rvs_to_transforms[rv], "ndim_supp", 0)
            name = rv.name if is_elementwise else model.rvs_to_values[rv].name
            dataset = create_dataset(model, {name: x[None, :1]}, ("chain", "draw"))
            self.labels += flatten_variables(dataset, [name])[0] if x.size else []
            columns.append(x.reshape(len(x), -1))
        self.points = np.hstack(columns, dtype=float)
        self.variable_indices = np.repeat(np.arange(len(columns)), [x.shape[1] for x in columns])
        self.sds = self.points.std(axis=0)
        self.varying = np.flatnonzero(np.ptp(self.points, axis=0) > 0)
        density = LogDensity(model, {name: x[0] for name, x in values.items()})
        self.hierarchies = {h.rv: h for h in find_structure(density, self.variables).hierarchies}

    def select_coordinates(self, max_count: int) -> Array:
        """Select up to `max_count` varying coordinates, spread evenly over the variables."""
        variable_indices = self.variable_indices[self.varying]
        rank = np.arange(len(variable_indices)) - np.searchsorted(
            variable_indices, variable_indices
        )
        return np.sort(self.varying[np.argsort(rank, kind="stable")[:max_count]])

    @cached_property
    def gradients(self) -> tuple[Array, Array, Array]:
        """The points where the gradient is finite, the gradient, and the root priors' part of it.

        A root prior has no parents, and is not that of a standardized effect or a whitened vector.
        """
        model, data_weight = self.model, pt.scalar()
        roots = [
            rv
            for rv in self.variables
            if not (find_parents(model, rv) or rv in self.hierarchies)
            and not isinstance(rv.owner.op, DefinedRV)
        ]
        terms = model.basic_RVs + model.potentials
        logps = [logp.sum() for logp in model.logp(terms, sum=False)]
        logp = sum_terms([x if term in roots else data_weight * x for term, x in zip(terms, logps)])
        wrt = [model.rvs_to_values[rv] for rv in self.variables]
        gradients = pt.grad(stabilize_graph(logp), wrt, disconnected_inputs="ignore")
        function = BatchedFunction([data_weight, *model.value_vars], [x.ravel() for x in gradients])
        total, prior = (
            np.hstack(function(np.full(len(self.points), x), *self._values)) for x in (1.0, 0.0)
        )
        is_finite = np.isfinite(total + prior).all(axis=1)
        return self.points[is_finite], total[is_finite], prior[is_finite]


def draw_from_approximation(model: pm.Model) -> GeometryDraws:
    """Draw from the Laplace approximation of `model`."""
    approximation = approximate_posterior(model, get_continuous_variables(model))
    size = approximation.size
    z = np.random.default_rng(0).normal(size=(_compute_draw_count(size), size))
    return GeometryDraws(model, approximation.evaluate_values(z))


def unconstrain_posterior(model: pm.Model, posterior: xr.Dataset) -> GeometryDraws:
    """Thin the draws of `posterior` and map them to unconstrained coordinates."""
    if missing := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
        raise ValueError(
            f"idata has no draws of {format_values(missing)}. Pass draws of this model, with all "
            "its free variables, or omit idata."
        )
    arrays = [posterior[rv.name].transpose("chain", "draw", ...).values for rv in model.free_RVs]
    arrays = [x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in arrays]
    if (count := len(arrays[0])) < _MIN_DRAWS:
        raise ValueError(
            f"idata has {count} draws; diagnose needs {_MIN_DRAWS}. Draw more, or omit idata."
        )
    stride = -(-count // _compute_draw_count(sum(x[0].size for x in arrays)))
    function = BatchedFunction(
        model.free_RVs, [unconstrain_variable(model, rv) for rv in model.free_RVs]
    )
    values = function(*(x[::stride] for x in arrays))
    is_finite = np.all([np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in values], axis=0)
    if is_finite.mean() < 0.5:
        invalid = [rv.name for rv, x in zip(model.free_RVs, values) if not np.isfinite(x).all()]
        raise ValueError(
            f"most draws of {format_values(invalid)} lie outside the model's support. "
            "Pass draws of this model."
        )
    names = [model.rvs_to_values[rv].name for rv in model.free_RVs]
    return GeometryDraws(model, {name: x[is_finite] for name, x in zip(names, values)})
