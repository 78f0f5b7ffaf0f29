"""`compare_mixing`: every sampler on every model, and one row of diagnostics for each pair."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array, Seed
from pymc_reparam.diagnostics import convergence
from pymc_reparam.errors import SamplingWarning, create_unknown_name_error, validate_count
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.samplers.selection import SAMPLER_NAMES
from pymc_reparam.samplers.steps import STEP_CLASSES
from pymc_reparam.sampling import sample

_CORRELATION_BLOCK_SIZE = 512


@dataclass(frozen=True, eq=False)
class MixingComparison:
    """The result of :func:`compare_mixing`. It prints as its table.

    Attributes
    ----------
    table
        One row for each model and sampler.
    draws
        Each fit's DataTree, by the names of its model and sampler.
    free
        The names of each model's free variables.

    Examples
    --------
    >>> model = pr.regression("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]})
    >>> result = pr.compare_mixing({"line": model}, samplers="independence", random_seed=1)
    >>> result.draws["line", "independence"].posterior["beta"].shape
    (4, 1000, 2)
    """

    table: pd.DataFrame
    draws: dict[tuple[str, str], xr.DataTree]
    free: dict[str, list[str]]

    def __repr__(self) -> str:
        return self._format_table().to_string(index=False)

    def _repr_html_(self) -> str:
        return self._format_table().to_html(index=False)

    def _format_table(self) -> pd.DataFrame:
        ess_columns = [name for name in self.table.columns if name.startswith("ess")]
        texts = {name: self.table[name].map("{:,.0f}".format) for name in ess_columns}
        return self.table.assign(**texts).round({"r_hat": 3, "seconds": 2, "max_correlation": 2})


def compare_mixing(
    models: Mapping[str, pm.Model],
    *,
    samplers: str | Sequence[str] = ("metropolis", "slice", "nuts"),
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> MixingComparison:
    """Run each sampler on each model, and tabulate how well the chains mix.

    Poor mixing is reported in the table, and raises no warning.

    Parameters
    ----------
    models
        Any PyMC models, by name.
    samplers
        Names that :func:`sample` takes.
    draws, tune, chains, cores, random_seed, progressbar
        As in :func:`sample`. A row does not depend on what else is compared.

    Returns
    -------
    MixingComparison
        In its ``table``, ``ess_bulk``, ``ess_tail``, ``r_hat`` and ``max_correlation`` are the
        worst over the free variables, which the sampler moves in, and ``ess_bulk_reported`` is
        the worst over those that :func:`summary` shows. ``seconds`` excludes compilation.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5, "B": 0.9}, rows=400, random_seed=1)
    >>> models = {
    ...     name: pr.factorial(trial, outcome="Y", factors=["A", "B"], coordinates=name)
    ...     for name in ["raw", "centered"]
    ... }
    >>> result = pr.compare_mixing(models, samplers=["gibbs"], random_seed=1)
    >>> raw, centered = result.table["ess_bulk"]
    >>> centered > 4 * raw
    True
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"models must be a dict of models by name, got a {type(models).__name__}.")
    samplers = list(dict.fromkeys([samplers] if isinstance(samplers, str) else samplers))
    if not models or not samplers:
        raise ValueError("compare_mixing needs at least one model and one sampler.")
    for name, model in models.items():
        if not isinstance(model, pm.Model):
            raise TypeError(f"model {name!r} is a {type(model).__name__}, not a pm.Model.")
    for sampler in set(samplers) - set(SAMPLER_NAMES):
        raise create_unknown_name_error("sampler", sampler, SAMPLER_NAMES)
    validate_count("draws", draws, minimum=10)
    seed = int(np.random.default_rng(random_seed).integers(2**63))

    fits, rows = {}, []
    for name, model in models.items():
        for sampler in samplers:
            run_sampler = partial(sample, model, sampler=sampler, random_seed=seed)
            with warnings.catch_warnings(action="ignore", category=SamplingWarning):
                if _caches_compiled_code(model, sampler):
                    # Compile first, or the first model's time would include the shared code.
                    run_sampler(draws=10, tune=10, chains=1, cores=1, progressbar=False)
                fits[name, sampler] = idata = run_sampler(
                    draws=draws, tune=tune, chains=chains, cores=cores, progressbar=progressbar
                )
            rows.append({"model": name, "sampler": sampler} | _compute_diagnostics(model, idata))
    free = {name: [rv.name for rv in model.free_RVs] for name, model in models.items()}
    return MixingComparison(pd.DataFrame(rows), fits, free)


def _caches_compiled_code(model: pm.Model, sampler: str) -> bool:
    is_built = isinstance(model, ReparamModel) and not model.discrete_value_vars
    return sampler == "gibbs" or (is_built and sampler in ("nuts", *STEP_CLASSES))


def _compute_diagnostics(model: pm.Model, idata: xr.DataTree) -> dict[str, Any]:
    posterior, stats = idata.posterior.to_dataset(), idata.sample_stats
    free = _select_varying_draws(model, posterior, [rv.name for rv in model.free_RVs])
    reported = _select_varying_draws(
        model, posterior, names.select_reported([str(name) for name in posterior])
    )
    ess, seconds = (
        _get_min_ess(convergence.compute_bulk_ess(free)),
        posterior.attrs["sampling_time"],
    )
    return {
        "ess_bulk": ess,
        "ess_tail": _get_min_ess(convergence.compute_tail_ess(free)),
        "r_hat": float(convergence.compute_r_hat(free).max()),
        "seconds": seconds,
        "ess_per_second": ess / seconds,
        "divergences": int(stats["diverging"].sum()) if "diverging" in stats else 0,
        "max_correlation": _compute_max_correlation(free),
        "ess_bulk_reported": _get_min_ess(convergence.compute_bulk_ess(reported)),
    }


def _get_min_ess(ess: Array) -> float:
    return float(np.nan_to_num(ess).min())


def _select_varying_draws(model: pm.Model, posterior: xr.Dataset, variables: list[str]) -> Array:
    """Drop elements that are constant by design, such as a correlation matrix's diagonal.

    A constant unconstrained free variable indicates a chain that never moved, so it is kept.
    """
    unconstrained = {var.name for var in model.continuous_value_vars}
    blocks = [convergence.flatten_variables(posterior, [name])[1] for name in variables]
    masks = [
        (np.ptp(x, axis=(1, 2)) > 1e-14 * np.abs(x[:, 0, 0])) | (name in unconstrained)
        for name, x in zip(variables, blocks)
    ]
    draws, is_varying = np.concatenate(blocks), np.concatenate(masks)
    return draws[is_varying] if is_varying.any() else draws


def _compute_max_correlation(draws: Array) -> float:
    pooled = draws.reshape(len(draws), -1)
    pooled = pooled[np.ptp(pooled, axis=1) > 0]
    normalized = pooled - pooled.mean(axis=1, keepdims=True)
    normalized /= np.linalg.norm(normalized, axis=1, keepdims=True)
    # In blocks, since the whole matrix of a large model does not fit in memory.
    blocks = (
        normalized[i : i + _CORRELATION_BLOCK_SIZE] @ normalized[i:].T
        for i in range(0, len(normalized), _CORRELATION_BLOCK_SIZE)
    )
    return max((float(np.abs(np.triu(block, 1)).max()) for block in blocks), default=0.0)
