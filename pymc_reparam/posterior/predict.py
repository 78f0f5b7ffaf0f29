"""Predictions for new rows."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pytensor
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pymc.pytensorf import find_rng_nodes
from pytensor.graph import vectorize_graph

from pymc_reparam import names
from pymc_reparam._typing import Array, Seed, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import read_table
from pymc_reparam.errors import create_unknown_name_error, format_values
from pymc_reparam.families.family import BINARY, Arguments, Family
from pymc_reparam.families.links import CumulativeLink
from pymc_reparam.families.survival import SurvivalFamily
from pymc_reparam.graph.batched import evaluate_constants
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.model.log_density import get_row_arguments
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.evaluation import (
    ParameterValues,
    Quantity,
    RowFunction,
    create_row_function,
    iterate_blocks,
)
from pymc_reparam.posterior.rowless import RowlessModel, check_knots
from pymc_reparam.posterior.scales import (
    compute_predictors,
    compute_survival,
    create_outcome_scale,
    repeat_at_times,
)

KINDS = ("linear", "mean", "response", "probability", "survival")
TIME = "time"
_CGROUP_MEMORY_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@limit_blas_threads()
def predict(
    model: ReparamModel,
    idata: xr.DataTree,
    data: Any,
    *,
    kind: str = "mean",
    times: ArrayLike | None = None,
    population: bool = False,
    random_seed: Seed = None,
    group: str | None = None,
) -> xr.DataArray:
    """Predict the rows of a table at every draw. The model is not changed.

    Parameters
    ----------
    model, idata
        A model and its draws.
    data
        A table in the user's units, with the model's exposure, offset and trials. A group that
        the model has not seen gets one new effect for each draw, which its rows share.
    kind
        ``"linear"``, the linear predictor; ``"mean"``, the expected outcome, which for a binomial
        is trials times risk; ``"response"``, a draw of the outcome; ``"probability"``, that of
        each category of an ordinal or categorical outcome; or ``"survival"``, the probability of
        no event up to each of `times`.
    times
        For ``kind="survival"``, in the units of the outcome.
    population
        Set all group effects to zero. The table then needs no group columns.
    random_seed
        For responses and new groups.
    group
        ``"prior"`` uses the prior draws where there is also a posterior.

    Returns
    -------
    xarray.DataArray
        With the dimensions ``chain``, ``draw`` and ``row``, labelled by the table's index.
        Results by category or time have the further dimension ``category`` or ``time``.

    Examples
    --------
    >>> model = pr.regression("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]})
    >>> pr.predict(model, pr.sample(model, random_seed=1), {"x": [0, 10]}).shape
    (4, 1000, 2)
    """
    if kind not in KINDS:
        raise create_unknown_name_error("kind", kind, KINDS)
    draws, rng = Draws.from_datatree(model, idata, group), np.random.default_rng(random_seed)
    check_knots(model)
    if isinstance(model, RowlessModel) and model.groupings and not population:
        raise ValueError(
            f"this model was saved without its rows, and so without the effects of "
            f"{format_values(model.groupings)}. Pass population=True."
        )
    encoder, family = model.encoder, model.encoder.response.family
    roles = ["exposure", "offset", *["trials"] * (kind != "linear")]
    response = encoder.response.select_roles(*roles, *["standard_error"] * (kind == "response"))
    table = read_table(data, encoder.list_columns(not population) + response.columns)
    quantity, coords = _select_quantity(family, kind, times)
    width = prod(map(len, coords.values()))
    check_result_size(len(draws), len(table), width)
    rows, new_levels = encoder.encode_rows(table, response, not population)
    values = ParameterValues.from_draws(draws, include_groups=not population)
    factors = draws.compute_covariance_factors() if any(new_levels) else []
    evaluated_rows = repeat_at_times(rows, coords[TIME]) if TIME in coords else rows
    if kind == "response":
        function = _create_outcome_sampler(values, rows, rng)
    else:
        function = create_row_function(values, evaluated_rows, quantity)
    result = None
    for block in iterate_blocks(len(draws), len(rows) * width):
        selected = values.select_draws(block)
        effects = [
            _append_new_effects(known, factor[block], len(new), rng)
            for known, factor, new in zip(selected.effects, factors, new_levels)
        ]
        predicted = function(replace(selected, effects=effects or selected.effects))
        if result is None:
            result = np.empty((len(draws), *predicted.shape[1:]), predicted.dtype)
        result[block] = predicted
    assert result is not None
    result = result.reshape(len(draws), len(rows), *map(len, coords.values()))
    return draws.to_dataarray(
        result, {names.ROW: table.labels.to_flat_index().values} | coords, kind
    )


def _select_quantity(
    family: Family, kind: str, times: ArrayLike | None
) -> tuple[Quantity, dict[str, Any]]:
    """Return what `kind` evaluates for each row, and the labels of any further dimension."""
    if kind == "survival":
        return compute_survival, {TIME: _validate_times(family, times)}
    if times is not None:
        raise ValueError(f"times= is for kind='survival', not {kind!r}.")
    if kind == "linear":
        categories = list(family.category_predictors.values())
        return compute_predictors, {names.CATEGORY: categories} if categories else {}
    if kind == "probability" and family.support is not BINARY:
        if family.categories is None:
            raise ValueError(
                f"kind='probability' needs a bernoulli, ordinal or categorical outcome, got "
                f"family={family.name!r}. Use kind='mean'."
            )
        return create_outcome_scale(family).quantity, {names.CATEGORY: family.categories}
    return _compute_expected_outcome, {}


def _validate_times(family: Family, times: ArrayLike | None) -> Array:
    if not isinstance(family, SurvivalFamily):
        raise ValueError(f"kind='survival' needs a time to event, got family={family.name!r}.")
    values = np.atleast_1d(np.asarray(times))
    is_numeric = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    if not is_numeric or not ((values >= 0) & np.isfinite(values)).all():
        raise ValueError(
            f"kind='survival' needs times=, finite numbers of 0 or more in the units of the "
            f"outcome; got {times!r}."
        )
    return values.astype(float)


def _compute_expected_outcome(
    family: Family, eta: Tensor, arguments: Arguments, rows: Rows
) -> Tensor:
    mean = family.compute_mean(eta, arguments)
    return mean if rows.trials is None else mean * rows.trials


def _stack_row_parameters(family: Family, eta: Tensor, arguments: Arguments, rows: Rows) -> Tensor:
    return pt.stack([eta, *(arguments[name] for name in family.predictor_links)])


def check_result_size(draw_count: int, row_count: int, width: int = 1) -> None:
    """Raise if the predictions would not fit in memory, before anything is allocated."""
    size, limit = 8 * draw_count * row_count * width, _get_memory_limit()
    if size > limit:
        raise ValueError(
            f"{draw_count:,} draws of {row_count * width:,} predictions need {size / 1e9:.1f} GB; "
            f"the limit is {limit / 1e9:.1f} GB, 80% of the available memory. Predict at most "
            f"{limit // (8 * draw_count * width):,} rows per call, or thin the draws, as in "
            f"idata.sel(draw=slice(None, None, 100))."
        )


def _get_memory_limit() -> int:
    """Return 80% of the memory available to the machine, the container or the process."""
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_MEMORY_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(0.8 * min(limit for limit in limits if limit > 0))


def _append_new_effects(
    effects: Array, factor: Array, count: int, rng: np.random.Generator
) -> Array:
    """Append the effects of `count` new groups, drawn with the covariance factor `factor`."""
    new_effects = factor @ rng.standard_normal((*effects.shape[:2], count))
    return np.concatenate([effects, new_effects], axis=2)


def _create_outcome_sampler(
    values: ParameterValues, rows: Rows, rng: np.random.Generator
) -> RowFunction:
    """Create a function that draws each row's outcome from the family, for a block of draws."""
    family = values.family
    if family.support is BINARY and isinstance(family.link, CumulativeLink):
        # PyTensor draws these through SciPy, which takes ten times as long.
        evaluate_risks = create_row_function(values, rows, _compute_expected_outcome)
        return lambda block: (rng.random((len(block), len(rows))) < evaluate_risks(block)).astype(
            np.int64
        )
    row_wise = {name: pt.vector() for name in ("", *family.predictor_links)}
    shared_by_rows = {
        name: pt.tensor(shape=values.family_values[name].shape[1:])
        for name in (*family.scalar_parameters, *family.vector_parameters)
    }
    inputs = row_wise | shared_by_rows
    batched = {x: pytensor.shared(np.empty((0,) * (x.ndim + 1))) for x in inputs.values()}
    arguments = inputs | get_row_arguments(rows.map_arrays(pt.constant))
    outcome = vectorize_graph(family.build_distribution(inputs[""], arguments), batched)
    generators = find_rng_nodes([outcome])
    evaluate_predictors = create_row_function(values, rows, _stack_row_parameters)

    def sample_outcomes(block: ParameterValues) -> Array:
        arrays = block.family_values | dict(
            zip(row_wise, evaluate_predictors(block).swapaxes(0, 1))
        )
        for name, variable in inputs.items():
            batched[variable].set_value(arrays[name], borrow=True)
        for generator in generators:
            generator.set_value(np.random.default_rng(rng.integers(2**63)), borrow=True)
        [outcomes] = evaluate_constants(outcome)
        if family.categories is not None:
            return pd.Index(family.categories).to_numpy()[outcomes]
        return outcomes.astype(float if family.is_continuous else np.int64, copy=False)

    return sample_outcomes
