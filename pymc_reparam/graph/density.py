"""A PyMC model's log density as a function of one flat, unconstrained vector."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph import graph_replace
from pytensor.graph.basic import clone

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction, evaluate_constants
from pymc_reparam.graph.terms import LogpTerms, build_rv_expressions
from pymc_reparam.linalg.arrays import replace_non_finite


def compute_initial_values(
    model: pm.Model, initvals: Mapping[Any, Any] | None = None
) -> dict[str, Array]:
    """Compute `model.initial_point()` without compiling; `initvals` are as in `pm.sample`."""
    overrides = convert_str_to_rv_dict(model, initvals or {})
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values | overrides,
        return_transformed=True,
    )
    return {var.name: x for var, x in zip(model.value_vars, evaluate_constants(*expressions))}


def stabilize_graph(graph: Tensor) -> Tensor:
    """Copy `graph` and apply PyTensor's stabilizing rewrites, which work in place."""
    [copy] = clone([], [graph], copy_inputs=False)[1]
    return rewrite_pregrad(copy)


class LogDensity:
    """The log density of `model`, Jacobians included, at points laid out like `start`."""

    def __init__(
        self, model: pm.Model, start: Mapping[str, Array] | None = None, is_stable: bool = False
    ) -> None:
        """A graph that `is_stable` needs none of PyTensor's slow rewrites to stay accurate."""
        self.model, self._is_stable = model, is_stable
        self.variables, self._discrete = model.value_vars, model.discrete_value_vars
        values = dict(start or {})
        if any(var.name not in values for var in self.variables):
            values = compute_initial_values(model) | values
        self.shapes = {var.name: np.shape(values[var.name]) for var in self.variables}
        ends = np.cumsum([prod(shape) for shape in self.shapes.values()]).tolist()
        self.slices = {name: slice(a, b) for name, a, b in zip(self.shapes, [0, *ends], ends)}
        self.size: int = ends[-1]
        self.start = self.ravel_values(values)

    def ravel_values(self, values: Mapping[str, Array]) -> Array:
        """Flatten one value of each value variable into a point."""
        return np.concatenate([np.ravel(values[name]) for name in self.shapes], dtype=float)

    def unravel_points(self, points: Array) -> dict[str, Array]:
        """Split the last axis of `points` into the value variables."""
        leading_shape = points.shape[:-1]
        values = {
            name: points[..., self.slices[name]].reshape((*leading_shape, *shape))
            for name, shape in self.shapes.items()
        }
        return values | {var.name: values[var.name].astype(var.dtype) for var in self._discrete}

    @cached_property
    def graph(self) -> Tensor:
        """PyMC's graph of the log density, in random variables, value variables or both."""
        model = self.model
        if not self._is_stable or model.observed_RVs:
            return model.logp()
        # Each variable states its own density, so PyMC's slow search for one can be skipped.
        terms = [pm.logp(rv, rv) for rv in model.free_RVs] + model.potentials
        for rv in model.free_RVs:
            if (transform := model.rvs_to_transforms[rv]) is not None:
                terms.append(transform.log_jac_det(model.rvs_to_values[rv], *rv.owner.inputs))
        return pt.add(*(term.sum() for term in terms), 0.0)

    @cached_property
    def terms(self) -> LogpTerms:
        """The density by variable and Potential."""
        return LogpTerms(self.model, self.unravel_points(self.start))

    @cached_property
    def term_sums(self) -> dict[Tensor, Tensor]:
        """The numerically stable log density of each variable and Potential, in value variables."""
        if self.terms.has_static_shapes:
            with suppress(RecursionError):
                return self.terms.sums
        terms = self.model.basic_RVs + self.model.potentials
        logps = [logp.sum() for logp in self.model.logp(terms, sum=False)]
        return dict(zip(terms, map(stabilize_graph, logps)))

    @cached_property
    def batched(self) -> BatchedFunction:
        """The log density as a function of the unravelled points."""
        if self._is_stable:
            return self.create_evaluator([self.graph])
        return BatchedFunction(self.variables, [pt.add(*self.term_sums.values(), 0.0)])

    @cached_property
    def _rv_expressions(self) -> dict[Tensor, Tensor]:
        return build_rv_expressions(self.model)

    @property
    def width(self) -> int:
        """The largest intermediate array for one point, which measures the cost of a point."""
        if not self.batched.width:
            self(self.start[None])
        return self.batched.width

    def __call__(self, points: Array, threads: int = 1) -> Array:
        [logp] = self.batched(*self.unravel_points(points).values(), threads=threads)
        return replace_non_finite(logp)

    def create_evaluator(self, outputs: Sequence[Tensor], *inputs: Tensor) -> BatchedFunction:
        """Create a function from unravelled points, and further `inputs`, to `outputs`."""
        return BatchedFunction([*self.variables, *inputs], outputs, self._rv_expressions)

    def build_flat_graph(self) -> tuple[Tensor, Tensor]:
        """Build a symbolic flat point, and the log density as a graph in it."""
        point = pt.vector("point", shape=(self.size,))
        parts = {}
        for var in self.variables:
            indices, shape = self.slices[var.name], self.shapes[var.name]
            part = point[indices].reshape(shape) if shape else point[indices.start]
            parts[var] = var.type.filter_variable(part)
        [graph] = self.model.replace_rvs_by_values([self.graph])
        return point, graph_replace(graph, parts, strict=False)
