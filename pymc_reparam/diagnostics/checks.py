"""Check the convergence of a finished run, and name the parameter that fails."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.special import chdtri

from pymc_reparam._typing import Array
from pymc_reparam.diagnostics.convergence import compute_r_hat_and_ess

_MIN_CHECKED_DRAWS = 50
_MAX_EXACT_ELEMENTS = 24
"""A variable with more elements is screened first, since ranks cost more than the draws do."""
_BATCHES_PER_CHAIN = 10


@dataclass(frozen=True)
class ConvergenceReport:
    problems: list[str]
    efficiency: float
    """The smallest bulk ESS outside the group effects, as a fraction of the draws."""


def check_convergence(
    posterior: xr.Dataset,
    variables: Sequence[str],
    diverging: Array | None = None,
    effects: Sequence[str] = (),
) -> ConvergenceReport:
    """Check `variables` and the group effects `effects`, whose first axes are chain and draw."""
    problems = []
    if diverging is not None and diverging.any():
        problems.append(f"{int(diverging.sum())} transitions diverged")
    chain_count, length = posterior.sizes["chain"], posterior.sizes["draw"]
    elements, columns = [], []
    for name in [*variables, *effects] if length >= _MIN_CHECKED_DRAWS else []:
        values = posterior.variables[name].values.reshape(chain_count, length, -1)
        indices = _select_elements(values)
        elements += [(name, index, values.shape[2]) for index in indices.tolist()]
        columns.append(values[..., indices].transpose(2, 0, 1))
    if not elements:
        return ConvergenceReport(problems, 1.0)
    r_hat, ess = compute_r_hat_and_ess(np.concatenate(columns, dtype=float))
    ess = np.nan_to_num(ess)
    tolerances = _compute_r_hat_tolerance(np.array([e[2] for e in elements]), chain_count, length)
    worst = int(np.nan_to_num((r_hat - 1) / tolerances, nan=np.inf).argmax())
    if not r_hat[worst] < 1 + tolerances[worst]:
        label = _format_element(posterior, *elements[worst][:2])
        problems.append(f"R-hat is {r_hat[worst]:.3f} for {label}")
    if ess.min() < min(400, chain_count * length / 10):
        label = _format_element(posterior, *elements[ess.argmin()][:2])
        problems.append(f"the bulk ESS is {ess.min():.0f} for {label}")
    is_reported = np.array([name not in effects for name, _, _ in elements])
    efficiency = ess.min(where=is_reported, initial=np.inf) / (chain_count * length)
    return ConvergenceReport(problems, float(efficiency))


def _compute_r_hat_tolerance(element_counts: Array, chain_count: int, length: int) -> Array:
    """0.01, or more where converged chains would exceed that by chance.

    That happens in short chains, and in the maximum over hundreds of elements, since R-hat - 1 is
    proportional to a chi-squared variable.
    """
    tolerance = max(0.01, (10 if chain_count > 1 else 20) / length)
    multiplicity, freedom = np.maximum(element_counts / _MAX_EXACT_ELEMENTS, 1), 2 * chain_count - 1
    return tolerance * chdtri(freedom, 0.01 / multiplicity) / chdtri(freedom, 0.01)


def _select_elements(values: Array) -> Array:
    """The indices, along the last axis, of the elements that get the rank-normalized diagnostics.

    Elements that are constant up to rounding, such as a correlation matrix's diagonal, are skipped
    unless all are. Of many elements, those with the worst unranked statistics are selected.
    """
    chain_count, length, size = values.shape
    if size <= 1:
        return np.arange(size)
    first, last = values[0, 0], values[-1, -1]
    if size <= _MAX_EXACT_ELEMENTS and not np.isclose(first, last, rtol=1e-4, atol=0).any():
        return np.arange(size)
    batch_size = length // _BATCHES_PER_CHAIN
    batches = values[:, : batch_size * _BATCHES_PER_CHAIN].reshape(
        chain_count, -1, batch_size, size
    )
    means, variances = np.empty((2, chain_count, _BATCHES_PER_CHAIN, size))
    with np.errstate(all="ignore"):
        for index in np.ndindex(chain_count, _BATCHES_PER_CHAIN):
            means[index] = batches[index].mean(axis=0)
            centred = batches[index] - means[index]
            variances[index] = np.einsum("de,de->e", centred, centred) / batch_size
        between = means.var(axis=(0, 1))
        total = between + variances.mean(axis=(0, 1))
        resolution = 16 * np.finfo(np.result_type(values, np.float32)).eps * np.abs(means[0, 0])
        varying = np.flatnonzero(~(total <= resolution**2))
        if len(varying) <= _MAX_EXACT_ELEMENTS:
            return varying if len(varying) else np.arange(1)
        halves = (2 * chain_count, -1, size)
        scores = [
            between,
            means.reshape(halves).mean(axis=1).var(axis=0),
            np.sqrt(variances.reshape(halves).mean(axis=1)).var(axis=0),
        ]
        order = np.argsort(np.array(scores)[:, varying] / total[varying], axis=1)
    return varying[np.unique(order[:, -_MAX_EXACT_ELEMENTS // len(scores) :])]


def _format_element(posterior: xr.Dataset, name: str, index: int) -> str:
    variable = posterior.variables[name]
    labels = [
        str(posterior.variables[dim].values.tolist()[i] if dim in posterior.variables else i)
        for dim, i in zip(variable.dims[2:], np.unravel_index(index, variable.shape[2:]))
    ]
    return f"{name}[{', '.join(labels)}]" if labels else name
