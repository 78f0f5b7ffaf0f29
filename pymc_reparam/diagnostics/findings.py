"""One function for each kind of `Finding`, computed from unconstrained draws."""

from collections.abc import Collection, Iterator

import numpy as np
from scipy.stats import iqr, norm, rankdata

from pymc_reparam._typing import Tensor
from pymc_reparam.diagnostics.geometry_draws import GeometryDraws
from pymc_reparam.diagnostics.report import Finding
from pymc_reparam.errors import format_values
from pymc_reparam.graph.selection import find_parents

_WHITEN_REMEDY = "pr.reparameterize(model)"
_CENTRE_REMEDY = "centre the predictors if these are coefficients"
_MIN_CORRELATION = 0.8
_MIN_RIDGE_RATIO = 5
_MIN_SD_RATIO = 100
_MIN_FUNNEL_RATIO = 3
_MIN_DATA_FRACTION = 0.05
_MAX_LISTED = 5


def find_stuck_coordinates(draws: GeometryDraws) -> Iterator[Finding]:
    """Find the coordinates that have the same value in every draw."""
    if labels := np.delete(draws.labels, draws.varying).tolist():
        yield Finding(
            "stuck",
            tuple(labels),
            f"{format_values(labels)} never moved.",
            "diagnose(model) without draws, which needs no working sampler.",
        )


def find_correlations(draws: GeometryDraws) -> Iterator[Finding]:
    """Find the most correlated pair of coordinates for each pair of variables."""
    if len(selected := draws.select_coordinates(1000)) < 2:
        return
    points = draws.points[:, selected]
    matrix, rank_matrix = (np.corrcoef(x, rowvar=False) for x in (points, rankdata(points, axis=0)))
    # In a funnel, one extreme draw can cause a linear correlation but not a rank correlation.
    is_strong = (np.abs(matrix) >= _MIN_CORRELATION) & (np.abs(rank_matrix) > 0.5)
    rows, columns = np.nonzero(np.triu(is_strong, 1))
    order = np.argsort(-np.abs(matrix[rows, columns]))
    rows, columns = rows[order], columns[order]
    pairs = draws.variable_indices[selected[[rows, columns]]]
    _, first_indices, counts = np.unique(pairs, axis=1, return_index=True, return_counts=True)
    for first, count in sorted(zip(first_indices, counts))[:_MAX_LISTED]:
        i, j = rows[first], columns[first]
        a, b = draws.labels[selected[i]], draws.labels[selected[j]]
        digits = int(np.clip(1 - np.log10(1 - abs(matrix[i, j]) + 1e-9), 2, 6))
        suffix = f" {count - 1:,} more pairs of these variables exceed {_MIN_CORRELATION}." * int(
            count > 1
        )
        hierarchies = [
            draws.hierarchies.get(draws.variables[variable_index])
            for variable_index in pairs[:, first]
        ]
        standardized = [x.rv.name for x in hierarchies if x and x.location is None]
        remedy = (
            f"write {standardized[0]!r} centred, since the data determine its levels precisely"
            if standardized
            else _CENTRE_REMEDY
        )
        yield Finding(
            "correlation",
            (a, b),
            f"{a!r} and {b!r} have a correlation of {matrix[i, j]:.{digits}f}, so neither can "
            f"move far without the other.{suffix}",
            f"{_WHITEN_REMEDY}, or {remedy}.",
        )


def find_scale_ratio(draws: GeometryDraws) -> Iterator[Finding]:
    """Find the coordinates with the smallest and the largest sd, if those are far apart."""
    if not len(draws.varying):
        return
    narrow, wide = draws.varying[np.argsort(draws.sds[draws.varying])[[0, -1]]]
    if (ratio := draws.sds[wide] / draws.sds[narrow]) >= _MIN_SD_RATIO:
        a, b = draws.labels[wide], draws.labels[narrow]
        yield Finding(
            "scales",
            (a, b),
            f"{a!r} (sd {draws.sds[wide]:.2g}) is {float(f'{ratio:.2g}'):,.0f} times as wide as "
            f"{b!r} (sd {draws.sds[narrow]:.2g}) once bounds are removed, which a sampler must "
            "learn in its warm-up.",
            f"{_WHITEN_REMEDY}, or standardize the predictors and the outcome.",
        )


def find_funnels(draws: GeometryDraws) -> Iterator[Finding]:
    """Find conditional sds, estimated as inverse gradients, that vary with another coordinate."""
    points, gradients, _ = draws.gradients
    tail_count, candidates, sizes = (
        len(points) // 10,
        draws.select_coordinates(100),
        np.abs(gradients),
    )
    if not tail_count or not len(candidates):
        return
    # The standard error of the log ratio of two medians of absolute normals.
    error = 1.65 / np.sqrt(tail_count)
    log_ratio_matrix = np.zeros((len(candidates), len(draws.variable_indices)))
    for row, scale in zip(log_ratio_matrix, candidates):
        order = np.argsort(points[:, scale])
        low, high = (
            np.median(sizes[end], axis=0) for end in (order[:tail_count], order[-tail_count:])
        )
        row[:] = np.log(np.divide(low, high, out=np.ones(len(row)), where=low * high > 0))
        row[scale] = 0
    by_scale: dict[int, dict[Tensor, float]] = {}
    for variable_index, rv in enumerate(draws.variables):
        if not (columns := log_ratio_matrix[:, draws.variable_indices == variable_index]).size:
            continue
        # A scale shared by all elements affects their mean, and a separate one their extreme.
        extreme = np.take_along_axis(columns, np.abs(columns).argmax(axis=1)[:, None], 1)[:, 0]
        for logs, margin in ((columns.mean(axis=1), 2 * error), (extreme, 4 * error)):
            index = np.abs(logs).argmax()
            if abs(logs[index]) - margin > np.log(_MIN_FUNNEL_RATIO):
                by_scale.setdefault(candidates[index], {})[rv] = logs[index]
                break
    for scale, log_ratios in by_scale.items():
        yield _describe_funnel(draws, draws.labels[scale], log_ratios)


def _describe_funnel(draws: GeometryDraws, scale: str, log_ratios: dict[Tensor, float]) -> Finding:
    names, log_ratio = [rv.name for rv in log_ratios], max(log_ratios.values(), key=abs)
    remedy = f"a prior that keeps {scale!r} away from its extreme values"
    # A hierarchy's mean narrows with its levels, but the remedy applies to the levels.
    scaled = {
        *log_ratios,
        *(h for h in draws.hierarchies if find_parents(draws.model, h) & {*log_ratios}),
    }
    for rv, hierarchy in draws.hierarchies.items():
        if rv in scaled:
            form = "centred" if hierarchy.location is None else "non-centred"
            remedy = f"{_WHITEN_REMEDY}, or write {rv.name!r} {form}"
    ends = ("lowest", "highest") if log_ratio > 0 else ("highest", "lowest")
    return Finding(
        "funnel",
        (scale, *names),
        f"the conditional sd of {format_values(names)} is up to {np.exp(abs(log_ratio)):,.0f} "
        f"times smaller in the {ends[0]} tenth of {scale!r} than in the {ends[1]}. No single step "
        "size suits both, so NUTS can diverge and miss the narrow region.",
        f"{remedy}.",
    )


def find_ridges(draws: GeometryDraws, reported: Collection[str]) -> Iterator[Finding]:
    """Find a coordinate whose conditional sd is far below its marginal sd, unless `reported`."""
    gradients = draws.gradients[1]
    if not len(gradients):
        return
    sds = iqr(draws.points, axis=0, scale="normal")
    sd_ratios = sds * np.median(np.abs(gradients), axis=0) / norm.ppf(0.75)
    sd_ratios[
        np.isin(
            draws.variable_indices, draws.variable_indices[np.isin(draws.labels, list(reported))]
        )
    ] = 0
    if sd_ratios[worst := sd_ratios.argmax()] < _MIN_RIDGE_RATIO:
        return
    sizes = np.linalg.norm(gradients, axis=0) + 1e-300
    partial = np.abs(gradients[:, worst] @ gradients) / sizes
    partial[worst] = 0
    nearest = np.argsort(-partial)[:_MAX_LISTED]
    others = [draws.labels[i] for i in nearest if partial[i] > partial.max() / 2]
    yield Finding(
        "correlation",
        (draws.labels[worst], *others),
        f"the conditional sd of {draws.labels[worst]!r} is 1/{sd_ratios[worst]:,.0f} of its "
        f"marginal sd, chiefly given {format_values(others)}: they lie along a narrow ridge.",
        f"{_WHITEN_REMEDY}, or {_CENTRE_REMEDY}.",
    )


def find_prior_directions(draws: GeometryDraws) -> Iterator[Finding]:
    """Find the directions along which the root priors make up nearly all of the gradient."""
    points, gradients, priors = draws.gradients
    if not len(selected := draws.select_coordinates(min(300, len(np.unique(points, axis=0)) // 5))):
        return
    total, likelihood = (
        x[:, selected] * draws.sds[selected] for x in (gradients, gradients - priors)
    )
    _, lengths, axes = np.linalg.svd(total, full_matrices=False)
    kept = lengths > 1e-10 * lengths[0]
    basis = axes[kept].T / lengths[kept]
    _, fractions, directions = np.linalg.svd(likelihood @ basis, full_matrices=False)
    if not (count := int((fractions < _MIN_DATA_FRACTION).sum())):
        return
    weights = (np.linalg.qr(basis @ directions[-count:].T)[0] ** 2).sum(axis=1)
    labels = [draws.labels[i] for i in selected[weights > 0.1 * weights.max()]]
    subject = "" if count == len(labels) else f"{count} combination{'s' * (count > 1)} of "
    yield Finding(
        "prior only",
        tuple(labels),
        f"the data contain almost no information on {subject}{format_values(labels)}, so the "
        "posterior there equals the prior.",
        "drop or constrain what is redundant (pm.ZeroSumNormal for levels beside an intercept), "
        "or make sure that the prior is one you believe. New coordinates add no information.",
    )
