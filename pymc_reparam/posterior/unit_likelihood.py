"""The likelihood of whole groups of rows, with the effects that belong to them integrated out.

For each draw, Newton's method gives a Gaussian approximation to the conditional posterior of a
unit's effects, and importance sampling corrects it. One of the particles is the posterior draw of
those effects. That makes the reciprocal of the estimate unbiased for any proposal, and the
reciprocal is the importance ratio that leave-one-out cross-validation needs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import sparse

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.evaluation import (
    ParameterValues,
    RowFunction,
    iterate_blocks,
)

MAX_UNIT_EFFECTS = 300

_PARTICLE_COUNT = 8
_NEWTON_STEP_COUNT = 2
_DIFFERENCE_STEP = 1e-3
_UNITS_PER_BATCH = 64


@dataclass(frozen=True)
class _Layout:
    """Where a batch of units keeps its whitened effects, in an array by unit and dimension."""

    shape: tuple[int, int]
    levels: dict[int, Array]
    """For each integrated grouping, the indices of its levels that occur in the batch."""
    positions: dict[int, Array]
    """For each integrated grouping, the flat position of each of its effects at each level."""
    row_positions: list[Array]
    """For each effect of those groupings, the flat position that each row reads."""
    row_units: Array


def iterate_unit_likelihoods(
    draws: Draws,
    values: ParameterValues,
    rows: Rows,
    units: Array,
    create_function: Callable[[Rows], RowFunction],
) -> Iterator[tuple[Array, Array]]:
    """Yield the indices of some units, and their log likelihood by unit and draw."""
    level_units = _find_owned_groupings(rows, units, values)
    factors = draws.compute_covariance_factors() if level_units else []
    dimensions = np.zeros(units.max() + 1, int)
    for g, owners in level_units.items():
        dimensions += values.effects[g].shape[1] * np.bincount(
            owners[owners >= 0], minlength=len(dimensions)
        )
    if dimensions.max() > MAX_UNIT_EFFECTS:
        raise ValueError(
            f"a unit has {dimensions.max():,} effects to integrate out; the limit is "
            f"{MAX_UNIT_EFFECTS}. Pass the innermost grouping as unit=."
        )
    is_exact = draws.model.encoder.response.family.is_quadratic
    mean_effects = {g: values.effects[g].mean(axis=0, keepdims=True) for g in level_units}
    # Units of similar dimension share a batch, which keeps the padding small.
    order, rng = np.argsort(dimensions, kind="stable"), np.random.default_rng(0)
    for batch in iterate_blocks(len(order), 1, _UNITS_PER_BATCH):
        selected = np.sort(order[batch])
        index = np.flatnonzero(np.isin(units, selected))
        layout, batch_rows = _create_layout(
            rows.take_rows(index),
            np.searchsorted(selected, units[index]),
            {g: np.searchsorted(selected, owners) for g, owners in level_units.items()},
            int(dimensions[selected].max()),
        )
        integral = _UnitIntegral(layout, create_function(batch_rows))
        result = np.empty((len(selected), len(values)))
        width = max(len(index), layout.shape[0] * layout.shape[1] ** 2 // 8)
        for block in iterate_blocks(len(values), width, 2**17):
            own_factors = {g: factors[g][block] for g in level_units}
            estimate = integral.estimate_log_likelihood(
                values.select_draws(block), own_factors, mean_effects, is_exact, rng
            )
            result[:, block] = estimate.T
        yield selected, result


def _find_owned_groupings(rows: Rows, units: Array, values: ParameterValues) -> dict[int, Array]:
    """For each grouping that is nested in the units, return each level's unit, or -1 if unused."""
    level_units = {}
    for g, levels in enumerate(rows.levels):
        owners = np.full(values.effects[g].shape[2], -1)
        owners[levels] = units
        if (owners[levels] == units).all():
            level_units[g] = owners
    return level_units


def _create_layout(
    rows: Rows, row_units: Array, level_units: dict[int, Array], dimension: int
) -> tuple[_Layout, Rows]:
    """Assign positions to the effects, and renumber the levels of `rows` within the batch."""
    unit_count, codes = row_units.max() + 1, list(rows.levels)
    next_position = np.arange(unit_count) * dimension
    levels, positions, row_positions = {}, {}, []
    for g, owners in level_units.items():
        levels[g], codes[g] = np.unique(rows.levels[g], return_inverse=True)
        positions[g] = np.empty((rows.group_designs[g].shape[1], len(levels[g])), int)
        for level, unit in enumerate(owners[levels[g]]):
            positions[g][:, level] = next_position[unit] + np.arange(len(positions[g]))
            next_position[unit] += len(positions[g])
        row_positions += list(positions[g][:, codes[g]])
    layout = _Layout((unit_count, dimension), levels, positions, row_positions, row_units)
    return layout, replace(rows, levels=tuple(codes))


class _UnitIntegral:
    """The integral of a batch of units' likelihoods over their standard normal effects."""

    def __init__(self, layout: _Layout, function: RowFunction) -> None:
        self.layout, self.function = layout, function
        unit_count, dimension = layout.shape
        positions = layout.row_positions
        self.sum_by_unit = _create_scatter_sum(layout.row_units, unit_count)
        self.sum_by_position = [_create_scatter_sum(p, unit_count * dimension) for p in positions]
        self.sum_by_pair = {
            (i, j): _create_scatter_sum(p * dimension + q % dimension, unit_count * dimension**2)
            for i, p in enumerate(positions)
            for j, q in enumerate(positions)
        }

    def estimate_log_likelihood(
        self,
        values: ParameterValues,
        factors: dict[int, Array],
        mean_effects: dict[int, Array],
        is_exact: bool,
        rng: np.random.Generator,
    ) -> Array:
        """Estimate the log likelihood by draw and unit. If `is_exact`, the proposal is exact."""
        if not factors:
            return self.sum_by_unit(self.function(values))
        layout = self.layout

        def compute_rows(point: Array) -> Array:
            flat, effects = point.reshape(len(values), -1), list(values.effects)
            for g, factor in factors.items():
                effects[g] = factor @ flat[:, layout.positions[g]]
            return self.function(replace(values, effects=effects))

        def whiten_effects(effects: dict[int, Array]) -> Array:
            flat = np.zeros((len(values), np.prod(layout.shape)))
            for g, factor in factors.items():
                flat[:, layout.positions[g]] = (
                    np.linalg.inv(factor) @ effects[g][..., layout.levels[g]]
                )
            return flat.reshape(-1, *layout.shape)

        def compute_log_joint(point: Array, by_row: Array) -> Array:
            return self.sum_by_unit(by_row) - np.square(point).sum(axis=2) / 2

        # The proposal must not depend on the draw of the effects, so start from their mean.
        mode = whiten_effects(mean_effects)
        by_row = compute_rows(mode)
        for _ in range(1 if is_exact else _NEWTON_STEP_COUNT):
            gradient, precision = self._compute_derivatives(compute_rows, mode, by_row)
            axes, sds = _decompose_precision(precision)
            candidate = mode + np.matvec(axes, sds**2 * np.vecmat(gradient - mode, axes))
            candidate_rows = compute_rows(candidate)
            is_better = compute_log_joint(candidate, candidate_rows) > compute_log_joint(
                mode, by_row
            )
            mode = np.where(is_better[..., None], candidate, mode)
            by_row = np.where(is_better[:, layout.row_units], candidate_rows, by_row)
        if is_exact:
            return compute_log_joint(mode, by_row) + np.log(sds).sum(axis=2)
        posterior_draw = whiten_effects({g: values.effects[g] for g in factors})
        noise = rng.standard_normal((_PARTICLE_COUNT, *mode.shape))
        # Padding dimensions have no posterior draw, but their weight is 1 wherever they are.
        noise[0] = np.vecmat(posterior_draw - mode, axes) / sds
        log_weights = [
            compute_log_joint(point, compute_rows(point)) + np.square(z).sum(axis=2) / 2
            for z, point in zip(noise, mode + np.matvec(axes, sds * noise))
        ]
        total = np.logaddexp.reduce(np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf))
        return total - np.log(_PARTICLE_COUNT) + np.log(sds).sum(axis=2)

    def _compute_derivatives(
        self, compute_rows: Callable[[Array], Array], point: Array, centre: Array
    ) -> tuple[Array, Array]:
        """Return the likelihood's gradient and the posterior precision, by central differences.

        A row reads one level of each grouping, so one effect is moved in all levels at once.
        """
        steps = np.zeros((len(self.layout.row_positions), np.prod(self.layout.shape)))
        for step, positions in zip(steps, self.layout.row_positions):
            step[positions] = _DIFFERENCE_STEP
        steps = steps.reshape(-1, *self.layout.shape)
        gradient, hessian, curvatures = np.zeros(()), np.zeros(()), []
        for i, step in enumerate(steps):
            forward, backward = compute_rows(point + step), compute_rows(point - step)
            curvatures.append(forward + backward - 2 * centre)
            gradient = gradient + self.sum_by_position[i](forward - backward)
            hessian = hessian + self.sum_by_pair[i, i](curvatures[i])
        for i, j in combinations(range(len(steps)), 2):
            step = steps[i] + steps[j]
            joint = compute_rows(point + step) + compute_rows(point - step) - 2 * centre
            mixed = (joint - curvatures[i] - curvatures[j]) / 2
            hessian = hessian + self.sum_by_pair[i, j](mixed) + self.sum_by_pair[j, i](mixed)
        dimension = point.shape[2]
        hessian = np.nan_to_num(hessian.reshape(*point.shape, dimension), posinf=0, neginf=0)
        precision = np.eye(dimension) - hessian / _DIFFERENCE_STEP**2
        return gradient.reshape(point.shape) / (2 * _DIFFERENCE_STEP), precision


def _create_scatter_sum(index: Array, size: int) -> Callable[[Array], Array]:
    """Create a function that sums the columns of a (draw, row) array into the bins `index`."""
    count = len(index)
    matrix = sparse.csr_array((np.ones(count), (index, np.arange(count))), (size, count))
    return lambda by_row: (matrix @ by_row.T).T


def _decompose_precision(precision: Array) -> tuple[Array, Array]:
    """Return the principal axes and their sds, which may not exceed those of the prior."""
    if precision.shape[-1] == 1:
        eigenvalues, axes = precision[..., 0], np.ones_like(precision)
    else:
        eigenvalues, axes = np.linalg.eigh(precision)
    return axes, np.maximum(eigenvalues, 1) ** -0.5
