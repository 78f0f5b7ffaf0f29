"""The sampler for mixed models, which compiles nothing. Its algorithms are in `samplers.mixed`."""

from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
import xarray as xr

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mixed import MixedModel, MixedState
from pymc_reparam.samplers.base import SamplerConfig, show_progress
from pymc_reparam.samplers.mixed.chains import MixedChains, MixedDraws
from pymc_reparam.samplers.mixed.kernel import UnsupportedModelError
from pymc_reparam.samplers.output import (
    SamplerResult,
    check_posterior,
    create_dataset,
    create_result,
)
from pymc_reparam.samplers.target import Target

MAX_HYPERPARAMETERS = 60
MAX_COEFFICIENTS = 300
"""The dense block is factorized several times in each sweep."""
_MAX_AUTOCORRELATION_TIME = 45.0
"""In sweeps. Above this NUTS is expected to be faster, despite its compilation."""
_CHUNK_SIZE = 2**20


def supports_target(target: Target) -> bool:
    model = target.mixed_model
    return (
        model is not None
        and len(model.initial_hyperparameters) <= MAX_HYPERPARAMETERS
        and model.design.shape[1] <= MAX_COEFFICIENTS
    )


def sample_chains(target: Target, config: SamplerConfig) -> SamplerResult | None:
    if (model := target.mixed_model) is None:
        raise ValueError(
            "sampler='blockwise' and group_effects= need a model with group terms in its main "
            "predictor only, coordinates='whitened', and no added variables or potentials."
        )
    with show_progress("Sampling", 1, config.progressbar) as advance:
        try:
            chains = MixedChains(
                model, config.chains, config.draws, config.rng, config.effect_thinning, advance
            )
            chains.run_warm_up(config.tune)
        except UnsupportedModelError as error:
            if config.is_automatic:
                return None
            raise ValueError(
                f"sampler='blockwise' cannot be used, since {error}. Use sampler='auto'."
            ) from error
        target.get_warm_points = partial(_compute_points, target, model, chains.copy_state())
        if config.is_automatic and chains.autocorrelation_time > _MAX_AUTOCORRELATION_TIME:
            return None
        draws = chains.sample_draws()
    attrs = {"sampler": "blockwise", "thinning": draws.thinning}
    shape = (config.chains, config.draws)
    if model.compute_variables is None:
        points = _compute_points(target, model, draws.state)
        stats = {"lp": target.density(points, config.cores).reshape(shape)}
        return create_result(target, points.reshape(*shape, -1), stats, attrs)
    return _create_named_result(target, model, draws, config, attrs)


def _compute_points(target: Target, model: MixedModel, state: MixedState) -> Array:
    if model.compute_points is not None:
        return model.compute_points(state)
    assert model.compute_variables is not None
    return target.compute_points(model.compute_variables(state)[0])


def _create_named_result(
    target: Target,
    model: MixedModel,
    draws: MixedDraws,
    config: SamplerConfig,
    attrs: dict[str, object],
) -> SamplerResult:
    state, stride = draws.state, config.effect_thinning
    stats, thinned = {}, None
    if stride == 1:
        posterior, log_prior = _compute_posterior(target, model, state, config.chains)
        stats["lp"] = (draws.log_likelihood + log_prior).reshape(config.chains, -1)
    else:
        posterior, _ = _compute_posterior(target, model, replace(state, effects=[]), config.chains)
    if stride is not None and stride > 1:
        kept = np.arange(config.chains * config.draws) % config.draws % stride == 0
        state = MixedState(state.hyperparameters[kept], state.coefficients[kept], state.effects)
        thinned, _ = _compute_posterior(target, model, state, config.chains)
        thinned = thinned.assign_coords(draw=np.arange(0, config.draws, stride))
    result = check_posterior(target, posterior, stats, attrs)
    return replace(result, thinned_posterior=thinned)


def _compute_posterior(
    target: Target, model: MixedModel, state: MixedState, chain_count: int
) -> tuple[xr.Dataset, Array]:
    """Return the model's variables and their log prior. This overwrites `state.effects`."""
    assert model.compute_variables is not None
    count = len(state.coefficients)
    buffers = [effects.reshape(count, -1) for effects in state.effects]
    chunk_length = ceil(_CHUNK_SIZE / (1 + sum(buffer.shape[1] for buffer in buffers)))
    arrays: dict[str, Array] = {}
    log_prior = np.zeros(count)
    for start in range(0, count, chunk_length):
        rows = slice(start, start + chunk_length)
        effects = [x[rows].copy() for x in state.effects]
        chunk = MixedState(state.hyperparameters[rows], state.coefficients[rows], effects)
        variables, log_prior[rows] = model.compute_variables(chunk)
        for name, values in variables.items():
            if name not in arrays:
                # Reusing the effects' memory lowers peak memory by a third.
                sizes = [buffer.shape[1] for buffer in buffers]
                shape = (count, *values.shape[1:])
                is_reused = values.dtype == float and values[0].size in sizes
                arrays[name] = (
                    buffers.pop(sizes.index(values[0].size)).reshape(shape)
                    if is_reused
                    else np.empty(shape, values.dtype)
                )
            arrays[name][rows] = values
    by_chain = {name: x.reshape(chain_count, -1, *x.shape[1:]) for name, x in arrays.items()}
    return create_dataset(target.model, by_chain, ("chain", "draw")), log_prior
