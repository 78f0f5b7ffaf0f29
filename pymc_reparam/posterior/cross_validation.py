"""Leave-one-out cross-validation, by row or by group."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.aggregation import find_unique_rows
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table
from pymc_reparam.diagnostics.convergence import compute_bulk_ess
from pymc_reparam.diagnostics.psis import MIN_DRAW_COUNT, compute_pointwise_loo
from pymc_reparam.errors import SamplingWarning, create_unknown_name_error, format_values
from pymc_reparam.families.family import Arguments, Family
from pymc_reparam.formula.groups import factorize_groups
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.evaluation import (
    ParameterValues,
    RowFunction,
    create_row_function,
    iterate_blocks,
)
from pymc_reparam.posterior.unit_likelihood import iterate_unit_likelihoods

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLOO


@limit_blas_threads()
def loo(
    model: ReparamModel, idata: xr.DataTree, *, unit: str | Sequence[str] | None = None
) -> ELPDDataLOO:
    """Estimate the expected log predictive density by Pareto-smoothed importance sampling.

    The log likelihood is computed in blocks, so memory does not grow with draws × rows.

    Parameters
    ----------
    model, idata
        A model and its posterior draws.
    unit
        A grouping, or one or more columns of the model, whose groups are left out whole. The
        effects of every grouping nested in the unit are integrated out, so that the result
        measures the prediction of a new group. By default one row is left out at a time.

    Returns
    -------
    arviz_stats.utils.ELPDDataLOO
        As from ``az.loo``, with ``elpd``, ``se``, ``p``, ``elpd_i`` and ``pareto_k`` but without
        ``log_weights``. ``az.compare`` takes a dict of these.

    Warns
    -----
    SamplingWarning
        If a unit's Pareto k is too large for its estimate to be reliable.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5}, rows=400, random_seed=1)
    >>> model = pr.factorial(trial, outcome="Y", factors=["A"])
    >>> round(pr.loo(model, pr.sample(model, random_seed=1)).p)
    2
    """
    from arviz_stats.utils import ELPDDataLOO

    draws = Draws.from_datatree(model, idata, "posterior")
    if len(draws) < MIN_DRAW_COUNT:
        raise ValueError(f"loo needs at least {MIN_DRAW_COUNT} draws, got {len(draws)}.")
    data, values = draws.get_data(), ParameterValues.from_draws(draws)
    create_function = partial(create_row_function, values, quantity=_compute_log_likelihood)
    blocks: Iterator[tuple[slice | Array, Array]]
    if unit is None:
        index, codes = find_unique_rows(data.rows.list_arrays())
        dim, labels = names.ROW, np.arange(len(codes))
        blocks = _iterate_row_likelihoods(values, data.rows, index, create_function)
    else:
        dim, labels, units = _factorize_units(model, data.get_table(), unit)
        index = codes = np.arange(len(labels))
        blocks = iterate_unit_likelihoods(draws, values, data.rows, units, create_function)
    results, relative_ess = np.empty((3, len(index))), _compute_relative_ess(draws, values)
    with np.errstate(all="ignore"):
        for selected, log_likelihood in blocks:
            results[:, selected] = compute_pointwise_loo(log_likelihood, relative_ess)
    elpd, lpd, pareto_k = results[:, codes]
    threshold = min(1 - 1 / np.log10(len(draws)), 0.7)
    if (is_unreliable := pareto_k > threshold).any():
        warnings.warn(
            f"Pareto k exceeds {threshold:.2f} for {is_unreliable.sum():,} of {len(codes):,} "
            f"units ({dim} {format_values(np.asarray(labels)[is_unreliable], 5)}), so their elpd "
            f"is unreliable. They are influential: refit without them to evaluate them.",
            SamplingWarning,
            stacklevel=3,
        )
    return ELPDDataLOO(
        elpd=float(elpd.sum()),
        se=float(np.sqrt(len(elpd) * elpd.var(ddof=min(len(elpd) - 1, 1)))),
        p=float((lpd - elpd).sum()),
        n_samples=len(draws),
        n_data_points=len(elpd),
        scale="log",
        warning=bool(is_unreliable.any()),
        good_k=threshold,
        elpd_i=xr.DataArray(elpd, {dim: labels}, dim, "elpd_i"),
        pareto_k=xr.DataArray(pareto_k, {dim: labels}, dim, "pareto_k"),
    )


def _compute_log_likelihood(
    family: Family, eta: Tensor, arguments: Arguments, rows: Rows
) -> Tensor:
    logp = family.compute_logp(rows.outcome, eta, arguments)
    return logp if rows.weights is None else pt.switch(rows.weights > 0, logp * rows.weights, 0)


def _iterate_row_likelihoods(
    values: ParameterValues,
    rows: Rows,
    index: Array,
    create_function: Callable[[Rows], RowFunction],
) -> Iterator[tuple[slice, Array]]:
    for block in iterate_blocks(len(index), len(values), 2**20):
        function = create_function(rows.take_rows(index[block]))
        yield block, np.ascontiguousarray(function(values).T)


def _factorize_units(
    model: ReparamModel, table: Table, unit: str | Sequence[str]
) -> tuple[str, Any, Array]:
    """Return the name of the unit, its labels, and each row's index among them."""
    groupings = {":".join(grouping.by): grouping.by for grouping in model.encoder.groupings}
    columns = groupings.get(unit, (unit,)) if isinstance(unit, str) else tuple(unit)
    for name in columns or [unit]:
        if name not in list(table.columns):
            known = dict.fromkeys([*groupings, *model.encoder.list_columns()])
            raise create_unknown_name_error("grouping or column of the model in unit=", name, known)
    labels, codes = factorize_groups(columns, table)
    if len(labels) < 2:
        raise ValueError(f"unit={unit!r} has the single level {labels[0]!r}; loo needs two.")
    return ":".join(columns), labels, codes.astype(np.int64)


def _compute_relative_ess(draws: Draws, values: ParameterValues) -> float:
    """Average the ESS per draw over the coefficients; it only sets the length of the tail."""
    chain_count = draws.dataset.sizes["chain"]
    if chain_count == 1:
        return 1.0
    coefficients = values.coefficients[:, :20].T
    ess = compute_bulk_ess(coefficients.reshape(len(coefficients), chain_count, -1))
    return float(np.nan_to_num(np.mean(ess) / len(draws), nan=1))
