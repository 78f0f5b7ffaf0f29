"""Dispersed starting points for a mode search: jittered as in `pm.sample`, and from the prior."""

from contextlib import suppress

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.selection import unconstrain_variable
from pymc_reparam.graph.terms import build_rv_expressions

_MAX_DRAWN_SIZE = 50
"""A larger variable is jittered, since a time series is drawn one step at a time."""


def draw_jittered_points(start: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw antithetic pairs around `start`, which converge to mirrored modes if there are any."""
    jitter = rng.uniform(-1, 1, (-(-count // 2), len(start)))
    return start + np.stack([jitter, -jitter], axis=1).reshape(2 * len(jitter), len(start))[:count]


def _create_generators(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    return list(map(np.random.default_rng, rng.integers(2**63, size=count)))


def _is_generator(var: Tensor) -> bool:
    return var.owner is None and isinstance(var.type, RandomType)


def draw_prior_points(density: LogDensity, count: int, rng: np.random.Generator) -> Array:
    """Draw flat points from the prior; an element that cannot be drawn is jittered instead."""
    model, points = density.model, draw_jittered_points(density.start, count, rng)
    expressions = build_rv_expressions(model)
    earlier = {rv: expressions[rv] for rv in model.observed_RVs}
    for rv in model.free_RVs:
        name = model.rvs_to_values[rv].name
        if points[0, density.slices[name]].size <= _MAX_DRAWN_SIZE:
            # An improper prior has no draws, and extreme parents can be invalid parameters.
            with suppress(NotImplementedError, ValueError, np.linalg.LinAlgError):
                draw = unconstrain_variable(model, rv)
                generators = [x for x in ancestors([draw], earlier) if _is_generator(x)]
                seeds = [np.array(_create_generators(rng, count)) for _ in generators]
                inputs = [*density.variables, *generators]
                [values] = BatchedFunction(inputs, [draw], earlier)(
                    *density.unravel_points(points).values(), *seeds
                )
                values, target = values.reshape(count, -1), points[:, density.slices[name]]
                np.copyto(target, values, where=np.isfinite(values))
        earlier[rv] = expressions[rv]
    return points
