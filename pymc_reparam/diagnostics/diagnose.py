"""`diagnose`: find the problems in a posterior's geometry, by parameter name."""

from dataclasses import replace

import pymc as pm
import xarray as xr

from pymc_reparam.diagnostics import findings
from pymc_reparam.diagnostics.geometry_draws import (
    GeometryDraws,
    draw_from_approximation,
    unconstrain_posterior,
)
from pymc_reparam.diagnostics.report import Diagnosis, Finding
from pymc_reparam.errors import ApproximationError, format_values
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.graph.selection import get_continuous_variables, validate_model
from pymc_reparam.transforms.approximation import NO_GRADIENT


def diagnose(model: pm.Model, idata: xr.DataTree | None = None) -> Diagnosis:
    """Report what makes a model hard to sample, and which change would help.

    It looks for funnels, strong correlations, scales far apart, and directions that only the
    prior constrains, all in unconstrained coordinates. It compiles nothing.

    Parameters
    ----------
    model
        Any PyMC model.
    idata
        Draws of all its free variables. Without them the posterior is approximated from its
        curvature, as `reparameterize` does it.

    Returns
    -------
    Diagnosis
        Prints as text, and as HTML in a notebook. Each of its ``findings`` has a ``kind``, the
        ``parameters`` concerned, the ``problem`` and a ``remedy``.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     width = pm.LogNormal("width", 0, 1.5)
    ...     x = pm.Normal("x", 0, width, shape=5)
    >>> [(found.kind, found.parameters) for found in pr.diagnose(model).findings]
    [('funnel', ('width', 'x'))]
    """
    validate_model(model, "diagnose")
    if not (continuous := get_continuous_variables(model)):
        raise ValueError("diagnose needs a continuous free variable, and this model has none.")
    notes = []
    if discrete := [rv.name for rv in model.free_RVs if rv not in continuous]:
        suffix = ", and were fixed at their initial values" if idata is None else ""
        notes.append(f"Discrete variables were not checked{suffix}: {format_values(discrete)}.")
    with limit_blas_threads():
        if idata is not None:
            posterior = _get_posterior(idata)
            source = f"{posterior.sizes['chain'] * posterior.sizes['draw']:,} draws"
            diagnosis = _create_diagnosis(unconstrain_posterior(model, posterior), source, notes)
            return replace(diagnosis, findings=(*diagnosis.findings, *_find_divergences(idata)))
        try:
            # At one value of the discrete variables, an empty component appears to have no data.
            return _create_diagnosis(
                draw_from_approximation(model), "its curvature", notes, checks_priors=not discrete
            )
        except ApproximationError as error:
            shape = Finding("shape", error.variables, f"{error.problem}.", f"{error.remedy}.")
            notes.append("The other checks need an approximation. Pass draws as idata.")
            return Diagnosis("its curvature", (shape,), tuple(notes))


def _get_posterior(idata: xr.DataTree) -> xr.Dataset:
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"idata must be what pm.sample returns, not a {type(idata).__name__}.")
    if "posterior" not in idata.children:
        raise ValueError(
            f"idata has no posterior, only {format_values(idata.children) or 'nothing'}. Pass what "
            "pm.sample returns, or omit idata."
        )
    return idata["posterior"].to_dataset()


def _create_diagnosis(
    draws: GeometryDraws, source: str, notes: list[str], checks_priors: bool = True
) -> Diagnosis:
    found = [*findings.find_stuck_coordinates(draws), *findings.find_correlations(draws)]
    try:
        found = [*findings.find_funnels(draws), *found]
        found += findings.find_ridges(draws, {name for each in found for name in each.parameters})
        found += findings.find_prior_directions(draws) if checks_priors else []
    except NO_GRADIENT:
        notes = [*notes, "Only pairs and scales were checked: the log density has no gradient."]
    return Diagnosis(source, (*found, *findings.find_scale_ratio(draws)), tuple(notes))


def _find_divergences(idata: xr.DataTree) -> list[Finding]:
    if "sample_stats" not in idata.children or "diverging" not in idata["sample_stats"]:
        return []
    diverging = idata["sample_stats"].to_dataset()["diverging"].values
    if not diverging.any():
        return []
    problem = f"{diverging.sum():,} of {diverging.size:,} transitions diverged, which biases draws."
    return [Finding("divergences", (), problem, "fix any funnel first, then raise target_accept.")]
