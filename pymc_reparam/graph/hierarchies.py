"""Find the location-scale hierarchies in a model's graph, centred or not.

A hierarchy that is missed or misread costs speed only: the maps built on it stay bijections.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.timeseries import RandomWalkRV
from pymc.logprob.transforms import LogTransform
from pytensor.compile.ops import ViewOp
from pytensor.graph import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Identity, Mul
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import evaluate_constants
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.selection import find_variable_inputs, get_core_op, iterate_products
from pymc_reparam.linalg.triangular import TriangularMatrix

MAX_HYPERPARAMETERS = 25
"""The most coordinates whose mode is found by differences of the density."""
_MAX_EFFECTS = 6
_LOCATION_SCALE = (pm.Normal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)


@dataclass(frozen=True)
class Hierarchy:
    """A variable whose effects are `scale` times standard deviations, level by level."""

    rv: Tensor
    positions: Array
    """Where each effect (row) of each level (column) lies in the flattened variable."""
    scale: Tensor
    """Broadcasts against the variable or, if `is_correlated`, is a Cholesky factor."""
    location: Tensor | None = None
    """None if the variable is written non-centred."""
    is_correlated: bool = False
    is_walk: bool = False

    def compute_covariance_factor(self, shape: tuple[int, ...]) -> TriangularMatrix:
        effects = range(len(self.positions))
        if self.is_correlated:
            return [{j: self.scale[i, j] for j in range(i + 1)} for i in effects]
        if all(self.scale.type.broadcastable):
            return [{i: self.scale.squeeze()} for i in effects]
        flat = pt.broadcast_to(self.scale, shape).ravel()
        return [{i: flat[self.positions[i]]} for i in effects]

    def compute_value(self, deviations: Tensor) -> tuple[Tensor, Tensor]:
        """The variable as it is written, and the log Jacobian."""
        if self.location is None:
            return deviations, pt.constant(0.0)
        if self.is_correlated:
            log_jac_det = pt.log(pt.diagonal(self.scale)).sum() * self.positions.shape[1]
            return self.location + deviations @ self.scale.T, log_jac_det
        value = self.location + self.scale * deviations
        log_jac_det = pt.log(self.scale).mean() * self.positions.size
        return pt.cumsum(value) if self.is_walk else value, log_jac_det

    def compute_deviations(self, value: Tensor) -> Tensor:
        if self.location is None:
            return value
        if self.is_correlated:
            return pt.linalg.solve_triangular(
                self.scale, value - self.location, lower=True, b_ndim=1
            )
        steps = pt.concatenate([value[:1], pt.diff(value)]) if self.is_walk else value
        return (steps - self.location) / self.scale


@dataclass(frozen=True)
class Structure:
    hierarchies: list[Hierarchy]
    scales: set[Tensor]
    """The variables that the hierarchies are whitened given."""
    noise_term: Tensor | None = None
    """An observed variable whose one scale, `noise`, determines the data's precision."""
    noise: Tensor | None = None
    has_many_scales: bool = False
    """A hierarchy was left out because it has a scale for each element, as a horseshoe does."""


def find_structure(density: LogDensity, variables: Sequence[Tensor]) -> Structure:
    model = density.model
    shapes = {rv: density.shapes[model.rvs_to_values[rv].name] for rv in variables}
    clients = FunctionGraph(outputs=model.basic_RVs + model.potentials, clone=False).clients
    found: list[Hierarchy] = []
    scales: set[Tensor] = set()
    has_many_scales = False

    def add_scales(graphs: list[Tensor], excluded: Tensor | None = None) -> bool:
        needed = find_variable_inputs(model, graphs)
        free = set(variables) - {excluded, *(hierarchy.rv for hierarchy in found)}
        if not needed or not needed <= free:
            return False
        if sum(prod(shapes[rv]) for rv in scales | needed) > MAX_HYPERPARAMETERS:
            return False
        scales.update(needed)
        return True

    for rv in sorted(variables, key=lambda rv: -prod(shapes[rv])):
        hierarchy = None if rv in scales else _detect_hierarchy(density, rv, shapes[rv], clients)
        if hierarchy and add_scales([hierarchy.scale, *_get_tail_arguments(rv)], rv):
            found.append(hierarchy)
        elif hierarchy:
            scale_inputs = find_variable_inputs(model, [hierarchy.scale])
            sizes = [prod(shapes.get(x, ())) for x in scale_inputs]
            has_many_scales |= sum(sizes) > MAX_HYPERPARAMETERS
    for rv in model.observed_RVs if found else []:
        if isinstance(rv.owner.op, (*_LOCATION_SCALE, pm.LogNormal)):
            noise = _get_arguments(rv)[-1]
            if all(noise.type.broadcastable) and add_scales([noise, *_get_tail_arguments(rv)]):
                return Structure(found, scales, rv, noise.squeeze(), has_many_scales)
    return Structure(found, scales, has_many_scales=has_many_scales)


def has_product_of_vectors(model: pm.Model, vectors: set[Tensor]) -> bool:
    """Whether the model multiplies different `vectors`, as it does loadings and their factors."""
    arguments = [x for rv in model.observed_RVs for x in rv.owner.inputs]
    return any(
        a and b and a.isdisjoint(b)
        for operands in iterate_products(model, arguments + model.potentials)
        for a, b in combinations([x & vectors for x in operands], 2)
    )


def _get_arguments(rv: Tensor) -> list[Tensor]:
    return list(rv.owner.op.dist_params(rv.owner))


def _get_tail_arguments(rv: Tensor) -> list[Tensor]:
    return _get_arguments(rv)[:1] if isinstance(rv.owner.op, pm.StudentT) else []


def _detect_hierarchy(
    density: LogDensity, rv: Tensor, shape: tuple[int, ...], clients: Mapping
) -> Hierarchy | None:
    model, op = density.model, rv.owner.op
    transform, positions = model.rvs_to_transforms[rv], np.arange(prod(shape)).reshape(shape)
    if isinstance(op, pm.MvNormal) and transform is None:
        location, covariance = _get_arguments(rv)
        if not all(covariance.type.broadcastable[:-2]):
            return None
        factor = pt.linalg.cholesky(covariance[(0,) * (covariance.ndim - 2)])
        if shape[-1] > _MAX_EFFECTS or not find_variable_inputs(model, [factor]):
            return None
        return Hierarchy(rv, positions.reshape(-1, shape[-1]).T, factor, location, True)
    if (found := _get_location_and_scale(rv, transform, shape)) is None:
        return None
    location, scale = found
    is_walk = isinstance(op, RandomWalkRV)
    if find_variable_inputs(model, [scale]):
        return Hierarchy(rv, _arrange_by_effect(positions), scale, location, is_walk=is_walk)
    if is_walk or positions.size < 3 or find_variable_inputs(model, [location]):
        return None
    mean, sd = evaluate_constants(location, scale)
    if isinstance(op, pm.LogNormal) or (mean != 0).any() or (sd != 1).any():
        return None
    hierarchy = _detect_non_centred(rv, positions, clients)
    return hierarchy if hierarchy and _is_positive_scale(density, hierarchy, shape) else None


def _get_location_and_scale(
    rv: Tensor, transform: object, shape: tuple[int, ...]
) -> Sequence[Tensor] | None:
    """Those of the unconstrained value, or of its steps if it is a random walk."""
    op = rv.owner.op
    if isinstance(op, _LOCATION_SCALE) and transform is None:
        return _get_arguments(rv)[-2:]
    if isinstance(op, pm.LogNormal) and isinstance(transform, LogTransform):
        return _get_arguments(rv)
    if isinstance(op, pm.ZeroSumNormal) and all(_get_arguments(rv)[0].type.broadcastable):
        return pt.constant(0.0), _get_arguments(rv)[0].squeeze()
    if isinstance(op, RandomWalkRV) and transform is None and len(shape) == 1:
        first, step = rv.owner.inputs[:2]
        if all(isinstance(part.owner.op, _LOCATION_SCALE) for part in (first, step)):
            return [
                pt.concatenate([pt.broadcast_to(a, (1,)), pt.broadcast_to(b, (shape[0] - 1,))])
                for a, b in zip(_get_arguments(first)[-2:], _get_arguments(step)[-2:])
            ]
    return None


def _arrange_by_effect(positions: Array) -> Array:
    if positions.ndim != 2 or min(positions.shape) > _MAX_EFFECTS:
        return positions.reshape(1, -1)
    return positions if len(positions) < positions.shape[1] else positions.T


def _detect_non_centred(rv: Tensor, positions: Array, clients: Mapping) -> Hierarchy | None:
    """Follow a standardized variable through linear operations to the factors that scale it."""
    var, is_whole, is_transposed = rv, True, False
    factors: list[Tensor] = []
    while True:
        uses = [x for x in clients[var] if x[0].outputs and not isinstance(x[0].op, Shape)]
        if len(uses) != 1:
            break
        [(node, position)] = uses
        op = get_core_op(node)
        others = node.inputs[:position] + node.inputs[position + 1 :]
        is_data = not any(
            isinstance(x.owner.op, RNGConsumerOp) for x in ancestors(others) if x.owner
        )
        if isinstance(op, ViewOp | Identity | SpecifyShape) and position == 0:
            pass
        elif isinstance(op, DimShuffle) and op.is_transpose and is_whole and not factors:
            positions, is_transposed = positions.transpose(op.shuffle), True
        elif is_data and isinstance(op, AdvancedSubtensor | DimShuffle | CumOp | Mul | Dot):
            is_whole = False
        elif isinstance(op, Mul):
            if all((scale := pt.mul(*others)).type.broadcastable):
                factors.append(scale.squeeze())
            elif is_whole and not is_transposed:
                factors.append(scale)
            else:
                break
        elif isinstance(op, Dot) and is_whole and not factors and var.ndim == others[0].ndim == 2:
            by_effect, factor = (positions, others[0]) if position else (positions.T, others[0].T)
            is_small = len(by_effect) <= _MAX_EFFECTS
            return Hierarchy(rv, by_effect, factor, is_correlated=True) if is_small else None
        else:
            break
        var = node.outputs[0]
    return (
        Hierarchy(rv, _arrange_by_effect(positions), reduce(pt.mul, factors)) if factors else None
    )


def _is_positive_scale(density: LogDensity, hierarchy: Hierarchy, shape: tuple[int, ...]) -> bool:
    """Whether the multiplier has the right shape and stays positive, unlike a loading."""
    model = density.model
    if any(
        not rv.dtype.startswith("float") for rv in find_variable_inputs(model, [hierarchy.scale])
    ):
        return False
    points = density.start + np.random.default_rng(0).uniform(-5, 5, (20, density.size))
    [scale] = density.create_evaluator([hierarchy.scale])(*density.unravel_points(points).values())
    if hierarchy.is_correlated:
        is_square = scale.shape[1:] == (len(hierarchy.positions),) * 2
        is_lower = is_square and not np.triu(scale, 1).any()
        return is_lower and bool((scale.diagonal(0, 1, 2) > 0).all())
    return np.broadcast_shapes(scale.shape[1:], shape) == shape and bool((scale > 0).all())
