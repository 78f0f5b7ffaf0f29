"""A table of posterior summaries."""

import re
from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.diagnostics import convergence
from pymc_reparam.errors import create_unknown_name_error

_MAD_TO_SD = 1.4826


def summary(
    idata: xr.DataTree,
    var_names: str | Sequence[str] | None = None,
    *,
    prob: float = 0.9,
    readable: bool = False,
) -> pd.DataFrame:
    """Summarize each parameter, unrounded, with the definitions of R's posterior package.

    Parameters
    ----------
    idata
        From :func:`sample`, ``pm.sample`` or ``pm.sample_prior_predictive``.
    var_names
        By default the reported variables, without free variables and group effects.
    prob
        The probability of the equal-tailed interval. Its columns are named after its percentiles,
        such as ``q2.5`` and ``q97.5`` for 0.95.
    readable
        Label the coefficients for a reader, as ``arm: drug`` in place of ``beta[arm[T.drug]]``.

    Returns
    -------
    pandas.DataFrame
        One row for each parameter: ``mean median sd mad q5 q95 r_hat ess_bulk ess_tail``.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5}, rows=400, random_seed=1)
    >>> idata = pr.sample(pr.factorial(trial, outcome="Y", factors=["A"]), random_seed=1)
    >>> list(pr.summary(idata).index)
    ['beta[Intercept]', 'beta[A]', 'lor[A]']
    >>> pr.summary(idata, prob=0.95, readable=True).loc["A", ["q2.5", "q97.5"]].size
    2
    """
    validate_probability(prob)
    posterior = get_draws(idata)
    variables = select_variables(posterior, var_names)
    if readable and names.TERM in posterior.coords:
        terms = [format_term(str(term)) for term in posterior[names.TERM].values]
        posterior = posterior.assign_coords({names.TERM: terms})
    labels, draws = convergence.flatten_variables(posterior, variables)
    if readable:
        short = [re.sub(rf"^{names.BETA}\[(.*)\]$", r"\1", label, flags=re.S) for label in labels]
        # A predictor may have the name of a parameter, such as sigma.
        taken = set(labels)
        labels = [label if new in taken else new for label, new in zip(labels, short)]
    return pd.DataFrame(summarize_draws(draws, prob), pd.Index(labels, name="variable"))


def get_draws(idata: xr.DataTree | xr.Dataset, group: str | None = None) -> xr.Dataset:
    """Return `group`: by default the posterior or, if there is none, the prior."""
    if isinstance(idata, xr.Dataset):
        return idata
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"idata must be the draws, as a DataTree, got a {type(idata).__name__}.")
    if "chain" in idata.dims:
        return idata.to_dataset()
    groups = idata.children
    group = group or ("prior" if "posterior" not in groups and "prior" in groups else "posterior")
    if group not in groups:
        raise create_unknown_name_error("group of draws", group, groups)
    return groups[group].to_dataset()


def select_variables(posterior: xr.Dataset, var_names: str | Sequence[str] | None) -> list[str]:
    present = [str(name) for name in posterior.data_vars]
    if var_names is None:
        reported = names.select_reported([name for name in present if not name.endswith("__")])
        return sorted(reported, key=lambda name: name != names.BETA)
    selected = [var_names] if isinstance(var_names, str) else list(var_names)
    for name in selected:
        if name not in present:
            raise create_unknown_name_error("variable", name, present)
    return selected


def summarize_draws(draws: Array, prob: float = 0.9) -> dict[str, Array]:
    """Compute the columns of `summary` from draws by parameter, chain and draw."""
    pooled, tail = draws.reshape(len(draws), -1), round((1 - prob) / 2, 12)
    lower, median, upper = convergence.compute_quantiles(draws, [tail, 0.5, 1 - tail])
    r_hat, ess_bulk = convergence.compute_r_hat_and_ess(draws)
    [mad] = convergence.compute_quantiles(np.abs(pooled - median[:, None]), [0.5])
    return {
        "mean": pooled.mean(axis=1),
        "median": median,
        "sd": pooled.std(axis=1, ddof=1),
        "mad": _MAD_TO_SD * mad,
        f"q{100 * tail:.10g}": lower,
        f"q{100 * (1 - tail):.10g}": upper,
        "r_hat": r_hat,
        "ess_bulk": ess_bulk,
        "ess_tail": convergence.compute_tail_ess(draws),
    }


def validate_probability(prob: float) -> None:
    if not isinstance(prob, Real) or not 0 < prob < 1:
        raise ValueError(f"prob must be between 0 and 1, such as 0.95, got {prob!r}.")


def format_term(term: str) -> str:
    """Rewrite a design column's name for a reader: `C(g)[T.b]:x` becomes `g: b × x`."""
    factors, depth = [""], 0
    for character in term:
        depth += (character in "([") - (character in ")]")
        if character == ":" and depth == 0:
            factors.append("")
        else:
            factors[-1] += character
    pattern = r"(?:C\(([^,()]*)(?:,.*)?\)|([^\[(]*))\[(?:T\.)?(.*)\]"
    matches = [(factor, re.fullmatch(pattern, factor, re.S)) for factor in factors]
    return " × ".join(f"{m[1] or m[2]}: {m[3]}" if m else factor for factor, m in matches)
