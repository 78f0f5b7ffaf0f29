"""Where outliers and heavy-tailed priors can create further modes in a builder's model."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from scipy.linalg import null_space

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.laplace.mode import Mode
from pymc_reparam.laplace.multimodal import Line, ModeCandidates
from pymc_reparam.model.reparam_model import ModelParts
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.model.whitened import WhitenedCoordinates

_LOG_CONCAVE_PRIORS = {
    *("Flat", "Normal", "Laplace", "AsymmetricLaplace", "Logistic", "SkewNormal", "Gumbel"),
    *("HalfFlat", "HalfNormal", "Exponential", "TruncatedNormal", "Uniform"),
}
_DIFFERENCE_STEP = 1e-2
_MIN_SCREENED_ROWS = 128
_MIN_SIMILAR_COSINE = 0.5
_MAX_GRAM_OPERATIONS = 1e9
_MAX_ANCHORS = 8
_SCREENING_FRACTIONS = np.array([0.5, 0.75, 0.92])
_MAX_LOG_DENSITY_DROP = 30.0
_MIN_PARALLEL_COSINE = 0.99


def _find_conflict_terms(spec: ModelSpec) -> list[int]:
    """The terms whose priors can conflict with the data, rather than compromise with them."""
    return [
        j
        for block in spec.coefficients.blocks
        if block.prior.name not in _LOG_CONCAVE_PRIORS
        or (spec.family.is_heavy_tailed and block.key is not None and not block.prior.is_flat)
        for j in block.indices
    ]


def is_unimodal(spec: ModelSpec) -> bool:
    """Whether the coefficients' posterior is log-concave and no scale can absorb a conflict."""
    if not spec.family.is_log_concave or spec.coefficients.get_prior_mask("nested").any():
        return False
    is_vague = all(b.key is None or b.prior.is_flat for b in spec.coefficients.blocks)
    return not _find_conflict_terms(spec) and (is_vague or not spec.family.has_outcome_units)


def propose_modes(
    parts: ModelParts, rows: Rows, density: LogDensity, has_additions: bool, main: Mode
) -> ModeCandidates:
    """`rows` are the distinct rows that are fitted. After `has_additions` any term can conflict."""
    spec, parameters, factor = parts.spec, parts.parameters, main.covariance_factor
    outputs = [parameters.theta, parameters.coefficients]
    (theta, theta_slopes), (coefficients, slopes) = _linearize_outputs(
        density, outputs, main.point, factor
    )

    is_latent = np.zeros(density.size, bool)
    is_latent[density.slices[parts.free.name]] = True
    # Lines through the coefficients keep the hyperparameters fixed, since they can be long.
    basis = null_space(factor[~is_latent])
    lines, projection = [], basis @ basis.T
    # The modes of the prior, of the likelihood, and of the likelihood of part of the rows.
    fits = [spec.prior_centre] + [spec.least_squares] * spec.family.has_outcome_units
    if spec.family.is_heavy_tailed:
        constants = rows.map_arrays(create_data_constant)
        eta = constants.compute_predictor(parameters.coefficients, parts.effects)
        constrained = replace(
            main, covariance_factor=_fix_level_effects(parts, density, main) @ projection
        )
        [(fitted, row_slopes)] = _linearize_outputs(
            density, [eta], main.point, constrained.covariance_factor
        )
        residuals = rows.outcome - fitted
        for line in _find_row_lines(density, constrained, row_slopes, residuals, rows.counts):
            level_steps = constrained.covariance_factor[main.omitted_indices] @ line.direction
            direction = np.append(line.direction, level_steps)
            length = np.linalg.norm(direction)
            lines.append(Line(direction / length, line.anchors * length))
        fits += [] if spec.group_priors else _fit_row_subsets(rows, residuals, coefficients)
    terms = np.arange(len(theta)) if has_additions else np.array(_find_conflict_terms(spec), int)
    distances = (spec.coefficients.support_point - theta)[terms]
    lines += map(_create_line, theta_slopes[terms] @ projection, distances[:, None])
    lines += map(_create_line, factor[~is_latent])

    differences = np.array([fit[: len(coefficients)] for fit in fits]) - coefficients
    steps = differences @ np.linalg.pinv(slopes.T)
    distinct = np.unique(np.round(steps), axis=0, return_index=True)[1]
    starts = main.point + is_latent * (steps[distinct] @ factor.T)
    if spec.family.is_heavy_tailed:
        starts = np.array([_optimize_scales(density, start, ~is_latent) for start in starts])
    return ModeCandidates(starts, _merge_parallel_lines(lines))


def _linearize_outputs(
    density: LogDensity, outputs: list[Tensor], point: Array, axes: Array
) -> list[tuple[Array, Array]]:
    """The value of each output at `point`, and its derivatives along the columns of `axes`."""
    points = np.vstack([point, point + _DIFFERENCE_STEP * axes.T])
    values = density.create_evaluator(outputs)(*density.unravel_points(points).values())
    return [(x[0], (x[1:] - x[0]).T / _DIFFERENCE_STEP) for x in values]


def _fix_level_effects(parts: ModelParts, density: LogDensity, main: Mode) -> Array:
    """The axes of `main`, changed so that the effects of large groupings stay constant along them.

    The whitening moves those effects to compensate for rows that the other mode treats as outliers.
    """
    factor, coordinates = main.covariance_factor.copy(), parts.coordinates
    if not isinstance(coordinates, WhitenedCoordinates) or not coordinates.level_slices:
        return factor
    deviations, values = dict(parts.parameters.deviations), density.unravel_points(main.point)
    for g in coordinates.level_slices:
        columns = density.create_evaluator(deviations[g]).evaluate_point(*values.values())
        deviations[g] = [pt.constant(column) for column in columns]
    transform = coordinates.create_transform(parts.hyperparameters)
    z = transform.forward(replace(parts.parameters, deviations=deviations))
    [(_, slopes)] = _linearize_outputs(density, [z], main.point, factor)
    first = coordinates.dense_slice.stop
    factor[density.slices[parts.free.name]][first:] = slopes[first:]
    return factor


def _create_line(slopes: Array, distances: Array | None = None) -> Line:
    """The line along which a linear function, with these slopes, changes by `distances`."""
    sd = np.linalg.norm(slopes)
    return Line(slopes / sd) if distances is None else Line(slopes / sd, distances / sd)


def _compute_cosine(line: Line, other: Line) -> float:
    size = min(len(line.direction), len(other.direction))
    return float(line.direction[:size] @ other.direction[:size])


def _merge_parallel_lines(lines: list[Line]) -> list[Line]:
    merged: list[Line] = []
    for line in lines:
        cosines = np.array([_compute_cosine(line, other) for other in merged] + [1.0])
        index = int(np.argmax(np.abs(cosines) > _MIN_PARALLEL_COSINE))
        if index == len(merged):
            merged.append(line)
        elif len(merged[index].anchors) < _MAX_ANCHORS:
            anchors = np.append(merged[index].anchors, line.anchors / cosines[index])
            merged[index] = Line(merged[index].direction, anchors)
    return merged


def _find_row_lines(
    density: LogDensity, main: Mode, slopes: Array, residuals: Array, counts: Array
) -> list[Line]:
    """The lines towards the outliers that the model could fit instead of the rows beside them.

    That takes leverage, which a row has in a small level or cell, or at an extreme predictor value.
    `slopes` are the derivatives of each row's predictor along the axes of `main`.
    """
    sds, errors = np.linalg.norm(slopes, axis=1), np.abs(residuals)
    # A further mode fits a row that the main mode does not.
    is_outlier = errors >= np.quantile(errors, 0.5 if len(sds) > 4 * slopes.shape[1] else 0)
    rows = np.flatnonzero(is_outlier & (sds > 0) & (errors > 0.5 * sds))
    max_count = max(_MIN_SCREENED_ROWS, 4 * slopes.shape[1])
    rows = rows[np.argsort(-errors[rows] * sds[rows] ** 2)[:max_count]]
    if not len(rows):
        return []
    weights = counts / (np.median(errors[rows]) ** 2 * 1e-4 + np.median(errors) ** 2 + errors**2)
    # Each row gets two directions: the regression line, and the one that ignores similar rows.
    directions = np.array([slopes[rows], _compute_free_directions(slopes, weights, rows)])
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    distances = residuals[rows] / np.vecdot(directions, slopes[rows])
    steps = (directions * distances[..., None]) @ main.covariance_factor.T
    end_values = density(main.point + steps.reshape(-1, density.size)).reshape(2, -1)
    best = end_values.argmax(axis=0), np.arange(len(rows))
    directions, distances, steps, end_values = (
        array[best] for array in (directions, distances, steps, end_values)
    )
    order = np.argsort(-end_values)
    order = order[end_values[order] > main.log_density - _MAX_LOG_DENSITY_DROP]
    if not len(order):
        return []
    points = main.point + _SCREENING_FRACTIONS[:, None, None] * steps[order]
    minima = density(points.reshape(-1, density.size)).reshape(len(points), -1).min(axis=0)
    is_local_mode = end_values[order] > np.minimum(minima, main.log_density)
    return [Line(directions[i], distances[[i]]) for i in order[is_local_mode]]


def _compute_free_directions(slopes: Array, weights: Array, rows: Array) -> Array:
    """For each of `rows`, the direction that moves it most and the dissimilar rows least.

    The rows whose predictors correlate with its own become the outliers of the other mode. If they
    kept their weight, a distant mode would lie many sds away from the line.
    """
    weighted, size = slopes * np.sqrt(weights)[:, None], slopes.shape[1]
    gram, norms = weighted.T @ weighted, np.linalg.norm(slopes, axis=1)
    gram += 1e-9 * np.trace(gram) * np.eye(size)
    directions, operation_count = slopes[rows], 0
    for direction, row in zip(directions, rows):
        similar = weighted[np.abs(slopes @ direction) > _MIN_SIMILAR_COSINE * norms * norms[row]]
        direction[:] = np.linalg.solve(gram - similar.T @ similar, direction)
        if (operation_count := operation_count + similar.size * size) > _MAX_GRAM_OPERATIONS:
            break
    return directions


def _optimize_scales(density: LogDensity, point: Array, is_scale: Array) -> Array:
    """Random search: a close fit to part of the rows is a mode only with a small sigma and nu."""
    trials = np.tile(point, (48, 1))
    trials[1:, is_scale] += np.random.default_rng(0).uniform(-5, 1.5, (47, is_scale.sum()))
    return trials[density(trials).argmax()]


def _fit_row_subsets(
    rows: Rows, residuals: Array, coefficients: Array, start_count: int = 40
) -> list[Array]:
    """Fit a few random rows, then reweight towards those that agree, like least trimmed squares."""
    rng, size = np.random.default_rng(0), len(coefficients)
    kept = rng.permutation(len(rows))[: 500 + 20 * size]
    to_basis = np.linalg.pinv(np.linalg.qr(rows.design[kept], mode="r"))
    basis, counts, residuals = rows.design[kept] @ to_basis, rows.counts[kept], residuals[kept]
    weights = (rng.random((start_count, len(kept))).argsort(axis=1) < size).astype(float)
    rank, min_scale = min(size + len(kept) // 3, len(kept) - 1), 1e-12 * np.abs(residuals).max()
    for _ in range(12):
        weighted = basis.T * (weights / weights.max(axis=1, keepdims=True))[:, None]
        gram = weighted @ basis + 1e-10 * np.eye(basis.shape[1])
        steps = np.linalg.solve(gram, (weighted @ residuals)[..., None])[..., 0]
        errors = np.abs(residuals - steps @ basis.T)
        scale = np.partition(errors, rank, axis=1)[:, [rank]] + min_scale
        weights = counts / (1 + (errors / scale) ** 2)
    return list(coefficients + steps @ to_basis.T)
