"""`sample`: select a sampler, run it, and warn if its draws fail a check."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import process_cpu_count
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_reparam._compat.bambi import (
    convert_results,
    get_pymc_model,
    is_bambi_model,
    select_deterministics,
)
from pymc_reparam._typing import Seed
from pymc_reparam.diagnostics.collapse import describe_sigma_collapse
from pymc_reparam.errors import (
    ModelWarning,
    SamplingWarning,
    create_unknown_name_error,
    format_values,
    validate_count,
)
from pymc_reparam.graph.overhead import reduce_overhead
from pymc_reparam.model.effect_storage import resolve_effect_thinning
from pymc_reparam.model.fingerprint import stamp_fingerprint
from pymc_reparam.model.glm_target import GlmTarget
from pymc_reparam.model.reparam_model import ReparamModel, get_small_glm, get_spec
from pymc_reparam.model.target import create_target
from pymc_reparam.samplers.base import SamplerConfig
from pymc_reparam.samplers.options import apply_idata_kwargs, select_variables, validate_options
from pymc_reparam.samplers.output import create_datatree
from pymc_reparam.samplers.plain import InitialValues
from pymc_reparam.samplers.selection import SAMPLER_NAMES, get_sampler, sample_automatically

_CONTINUOUS_SAMPLERS = ("gibbs", "independence", "blockwise", "hmc", "mode_jumping")
"""The samplers that `pm.sample` does not have."""


def sample(
    model: Any = None,
    *,
    sampler: str = "auto",
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    group_effects: bool | int = True,
    var_names: Sequence[str] | None = None,
    initvals: InitialValues = None,
    target_accept: float | None = None,
    idata_kwargs: Mapping[str, Any] | None = None,
) -> xr.DataTree:
    """Draw from the posterior, and warn if the draws fail a check.

    Parameters
    ----------
    model
        From a builder, or any PyMC or Bambi model; by default that of the ``with`` block.
    sampler
        ``"auto"``, ``"nuts"``, ``"metropolis"``, ``"slice"``, ``"gibbs"``, ``"independence"``,
        ``"blockwise"``, ``"hmc"`` or ``"mode_jumping"``. ``"auto"`` tries the samplers that compile
        nothing, and then NUTS.
    draws, tune, chains
        Draws kept and warm-up steps, for each chain. Each sampler has its own default `tune`.
    cores
        By default all available cores. The draws do not depend on it.
    random_seed
        The same seed gives the same draws.
    progressbar
        Show a bar once sampling has taken a second.
    group_effects
        False leaves the group effects out of the posterior, to save memory. An integer n does too,
        and adds the group ``thinned_posterior``, which has all variables at every n-th draw.
    var_names
        The free variables and Deterministics to keep in the posterior; by default all.
    initvals
        Initial values by variable, or a list of them with one entry for each chain, as in
        ``pm.sample``. The search for the mode starts there. A builder's model takes none.
    target_accept
        The acceptance rate that NUTS tunes its step size for, if NUTS is used.
    idata_kwargs
        ``log_likelihood``, ``log_prior``, ``include_transformed``, ``coords`` and ``dims``, as in
        ``pm.sample``.

    Returns
    -------
    xarray.DataTree
        As from ``pm.sample``, or from ``fit`` for a Bambi model.
        ``idata.posterior.attrs["sampler"]`` names the sampler used, and
        ``attrs["sampler_reason"]`` says why.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5, "B": 0.9}, rows=400, random_seed=1)
    >>> model = pr.factorial(trial, outcome="Y", factors=["A", "B"])
    >>> pr.sample(model, random_seed=1).posterior["lor"].shape
    (4, 1000, 3)
    >>> with pm.Model():
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=[4.1, 5.3, 4.8])
    ...     idata = pr.sample(random_seed=1)
    >>> idata.posterior.attrs["sampler"]
    'independence'
    """
    if sampler not in SAMPLER_NAMES:
        raise create_unknown_name_error("sampler", sampler, SAMPLER_NAMES)
    bambi_model = model if is_bambi_model(model) else None
    model = pm.modelcontext(model) if bambi_model is None else get_pymc_model(bambi_model)
    if not isinstance(model, pm.Model):
        raise TypeError(f"sample takes a pm.Model or a bambi.Model, not a {type(model).__name__}.")
    if not isinstance(model, ReparamModel) and not model.free_RVs:
        raise ValueError("the model has no free variables to sample.")
    var_names = [var_names] if isinstance(var_names, str) else var_names
    validate_options(model, chains, var_names, initvals, target_accept, idata_kwargs or {})
    cores = (process_cpu_count() or 1) if cores is None else cores
    for name, value in {"draws": draws, "chains": chains, "cores": cores}.items():
        validate_count(name, value)
    validate_count("tune", tune or 0, minimum=0)
    if tune == 0 and sampler == "nuts":
        raise ValueError("tune must be positive for sampler='nuts', which adapts in it; got 0.")
    rng = np.random.default_rng(random_seed)
    config = SamplerConfig(draws, tune, chains, cores, rng, progressbar, target_accept)
    effect_thinning = resolve_effect_thinning(model, group_effects, chains, draws)
    if effect_thinning != 1:
        if sampler not in ("auto", "blockwise") or not isinstance(model, ReparamModel):
            raise ValueError(
                f"group_effects={group_effects!r} needs a model from a builder and "
                f"sampler='blockwise' or 'auto', got sampler={sampler!r}."
            )
        sampler, config = "blockwise", replace(config, effect_thinning=effect_thinning)
    discrete = [] if get_small_glm(model) else [var.name for var in model.discrete_value_vars]
    if discrete and sampler in _CONTINUOUS_SAMPLERS:
        raise ValueError(f"sampler {sampler!r} cannot move the discrete {format_values(discrete)}.")

    if isinstance(model, ReparamModel) and not discrete:
        if initvals is not None:
            raise ValueError(
                "initvals cannot be used with a builder's model, whose chains start from its "
                "Laplace approximation. Omit initvals."
            )
        idata, problems = _sample_target(model, sampler, config)
    else:
        # A builder's model needs no graph analysis, so the package's import leaves it out.
        from pymc_reparam.samplers.any_model import sample_any_model

        deterministics = [x for x in model.deterministics if x.name in (var_names or [x.name])]
        if bambi_model is not None:
            deterministics = select_deterministics(bambi_model, var_names or ())
        idata, problems = sample_any_model(model, sampler, config, deterministics, initvals)
    apply_idata_kwargs(model, idata, idata_kwargs or {})
    if bambi_model is not None:
        idata = convert_results(bambi_model, idata)
    if var_names is not None:
        idata["posterior"] = select_variables(model, idata.posterior.to_dataset(), var_names)
    if problems:
        message = f"Do not rely on these draws from {idata.posterior.attrs['sampler']!r}: "
        warnings.warn(message + "; ".join(problems) + ".", SamplingWarning, stacklevel=2)
    return idata


@reduce_overhead()
def _sample_target(
    model: ReparamModel, sampler: str, config: SamplerConfig
) -> tuple[xr.DataTree, list[str]]:
    start_time = perf_counter()
    glm = get_small_glm(model) if sampler in ("auto", "independence") else None
    target = GlmTarget(model, glm) if glm else create_target(model)
    if sampler == "auto":
        result = sample_automatically(target, config)
    else:
        requested = get_sampler(sampler).sample_chains(target, config)
        assert requested is not None
        result = replace(requested, attrs=requested.attrs | {"sampler_reason": "Requested."})
    stamp_fingerprint(model, result.posterior)
    if message := describe_sigma_collapse(get_spec(model), result.posterior):
        warnings.warn(message, ModelWarning, stacklevel=4)
    return create_datatree(target, result, perf_counter() - start_time), result.problems
