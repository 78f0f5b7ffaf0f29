"""The No-U-Turn sampler, by nutpie."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._compat.nutpie import create_nutpie_model
from pymc_reparam._compat.pytensor import release_gil
from pymc_reparam._typing import Tensor
from pymc_reparam.graph.compilation import compile_cached, compile_numba_function
from pymc_reparam.graph.density import stabilize_graph
from pymc_reparam.samplers.base import SamplerConfig, show_progress
from pymc_reparam.samplers.output import SamplerResult, create_result
from pymc_reparam.samplers.target import Target

_NUTPIE_STATS = {
    "lp": "logp",
    "acceptance_rate": "mean_tree_accept",
    "tree_depth": "depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "energy": "energy",
}
_TARGET_ACCEPTS = (0.8, 0.95, 0.99, 0.999)
_DEFAULT_TUNE = 400
_MIN_THREADED_WIDTH = 1_000
"""With fewer array elements for each point, threads only contend for the interpreter lock."""


def supports_target(target: Target) -> bool:
    return True


def sample_chains(target: Target, config: SamplerConfig) -> SamplerResult:
    """In whitened coordinates, retries with smaller steps after divergences, and then thins."""
    first = config.target_accept or _TARGET_ACCEPTS[0]
    target_accepts = [first, *(value for value in _TARGET_ACCEPTS if value > first)]
    with show_progress("Compiling", None, config.progressbar):
        model = _create_model(target, config)
    thinning, result = 1, _run_chains(model, target, config, target_accepts.pop(0), 1)
    while len(target.whitened) and not target.is_multimodal:
        is_slow = result.problems or (config.is_automatic and not result.is_efficient)
        target_accept = result.attrs["target_accept"]
        if result.stats["diverging"].any():
            if not target_accepts:
                break
            target_accept = target_accepts.pop(0)
        elif is_slow and thinning == 1 and result.efficiency > 0.02:
            thinning = result.estimate_thinning()
        else:
            break
        result = _run_chains(model, target, config, target_accept, thinning)
    return result


def _compile_gradient(point: Tensor, logp: Tensor, data: list[Tensor]) -> Any:
    logp = stabilize_graph(logp)
    outputs = [pt.scalar_from_tensor(logp), pt.grad(logp, point)]
    return release_gil(compile_numba_function(point, outputs, data))


def _create_model(target: Target, config: SamplerConfig) -> Any:
    function, data = compile_cached(_compile_gradient, *target.density.build_flat_graph())
    # nutpie requests starts by seed, in no fixed order, so each seed indexes a large pool.
    count = max(config.chains, min(64, 2**18 // target.density.size))
    starts = target.create_starts(count, config.rng)
    # numba compiles at the first call, which Ctrl-C can interrupt only in this thread.
    function(*data, starts[0])
    return create_nutpie_model(function, data, starts)


def _run_chains(
    model: Any, target: Target, config: SamplerConfig, target_accept: float, thinning: int
) -> SamplerResult:
    import nutpie  # It imports matplotlib, and most fits need neither.

    # tune=0 is valid for the samplers that "auto" tries first, but NUTS needs adaptation.
    tune, draws, finished = config.tune or _DEFAULT_TUNE, config.draws * thinning, 0
    with show_progress("Sampling", config.chains * (tune + draws), config.progressbar) as advance:

        def report_progress(chains: list[Any]) -> None:
            nonlocal finished
            previous, finished = finished, sum(chain.finished_draws for chain in chains)
            advance(finished - previous)

        sampler: Any = nutpie.sample(
            model,
            draws=draws,
            tune=tune,
            chains=config.chains,
            cores=config.cores if target.density.width >= _MIN_THREADED_WIDTH else 1,
            seed=config.draw_seed(),
            target_accept=target_accept,
            save_warmup=False,
            progress_bar=False,
            progress_callback=report_progress,
            blocking=False,
        )
        try:
            trace = sampler.wait()
        except KeyboardInterrupt:
            # By default nutpie returns unfinished chains after Ctrl-C.
            sampler.cancel()
            raise
    kept = np.s_[:, thinning - 1 :: thinning]
    stats = {name: trace.sample_stats[key].values[kept] for name, key in _NUTPIE_STATS.items()}
    diverging = trace.sample_stats["diverging"].values
    stats["diverging"] = diverging.reshape(config.chains, config.draws, thinning).any(axis=2)
    attrs = {"sampler": "nuts", "target_accept": target_accept, "thinning": thinning}
    return create_result(target, trace.posterior["point"].values[kept], stats, attrs)
