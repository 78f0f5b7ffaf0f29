"""`pm.sample`, for discrete variables and for models that no batched sampler supports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.initial_point import make_initial_point_fn

from pymc_reparam.samplers.base import SamplerConfig
from pymc_reparam.samplers.steps import STEP_CLASSES, map_in_processes

type InitialValues = Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None


def sample_with_pymc(
    model: pm.Model,
    sampler: str,
    config: SamplerConfig,
    initvals: InitialValues = None,
    **options: Any,
) -> xr.DataTree:
    """Run `pm.sample` with NUTS or a step method; `options` are further arguments of it."""
    options |= {"draws": config.draws, "tune": config.tune}
    is_per_chain = isinstance(initvals, Sequence)
    starts = list(initvals) if isinstance(initvals, Sequence) else [initvals] * config.chains
    if sampler in STEP_CLASSES and initvals is None:
        # Given a step, pm.sample starts all chains at one point, which biases R-hat downwards.
        jittered = {model.values_to_rvs[var] for var in model.continuous_value_vars}
        draw_start = make_initial_point_fn(model=model, jitter_rvs=jittered)
        points, logp = [draw_start(config.draw_seed()) for _ in starts], model.compile_logp()
        starts = [point if logp(point) > -np.inf else None for point in points]
    if sampler == "nuts" and config.target_accept and model.continuous_value_vars:
        options["target_accept"] = config.target_accept
    if is_per_chain:
        # nutpie takes only one set of initial values.
        options["nuts_sampler"] = "pymc"
    uses_nutpie = sampler == "nuts" and not model.discrete_value_vars and not is_per_chain
    workers, seed = min(config.cores, config.chains), config.draw_seed()
    if uses_nutpie or workers == 1:
        options |= {"cores": workers, "progressbar": config.progressbar}
        idata = _sample_chains(model, sampler, options, starts, np.random.SeedSequence(seed))
    else:
        # pm.sample spawns each chain's generator from the seed, so these give the same draws.
        seeds = [np.random.SeedSequence(seed, n_children_spawned=i) for i in range(config.chains)]
        options |= {"cores": 1, "progressbar": False}
        jobs = [(model, sampler, options, [start], seed) for start, seed in zip(starts, seeds)]
        chains = list(map_in_processes(_sample_chains, jobs, workers))
        idata = chains[0]
        for group in ("posterior", "sample_stats"):
            merged = xr.concat([chain[group].to_dataset() for chain in chains], "chain")
            idata[group] = merged.assign_coords(chain=np.arange(config.chains))
    if "lp" not in idata.sample_stats and "logp" in idata.sample_stats:
        idata.sample_stats["lp"] = idata.sample_stats["logp"]
    idata.posterior.attrs["sampler"] = sampler
    return idata


def _sample_chains(
    model: pm.Model,
    sampler: str,
    options: dict[str, Any],
    starts: list[Any],
    seed: np.random.SeedSequence,
) -> xr.DataTree:
    if sampler in STEP_CLASSES:
        continuous = model.continuous_value_vars
        step = STEP_CLASSES[sampler](continuous, model=model) if continuous else None
        options = options | {"step": step}
    idata = pm.sample(
        chains=len(starts),
        initvals=starts[0] if all(start is starts[0] for start in starts) else starts,
        random_seed=np.random.default_rng(seed),
        quiet=not options["progressbar"],
        compute_convergence_checks=False,
        model=model,
        **options,
    )
    # pm.sample returns unfinished chains after Ctrl-C.
    sizes = idata.posterior.sizes
    if (sizes["chain"], sizes["draw"]) != (len(starts), options["draws"]):
        raise KeyboardInterrupt
    return idata
