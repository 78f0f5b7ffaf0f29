"""Sample any PyMC model: without compiling where that can be verified, and otherwise by NUTS."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
import pymc as pm
import xarray as xr

from pymc_reparam._typing import Tensor
from pymc_reparam.diagnostics.checks import check_convergence
from pymc_reparam.errors import ApproximationError, format_values
from pymc_reparam.graph.density import LogDensity, compute_initial_values
from pymc_reparam.graph.overhead import limit_blas_threads, reduce_overhead
from pymc_reparam.graph.selection import validate_model
from pymc_reparam.samplers import nuts
from pymc_reparam.samplers.base import SamplerConfig, show_progress
from pymc_reparam.samplers.graph_targets import (
    LOG_JAC_DET,
    GraphAnalysis,
    MultimodalityError,
)
from pymc_reparam.samplers.options import drop_unused_coords
from pymc_reparam.samplers.output import SamplerResult, create_datatree
from pymc_reparam.samplers.plain import InitialValues, sample_with_pymc
from pymc_reparam.samplers.selection import get_sampler, select_sampler
from pymc_reparam.samplers.target import Target
from pymc_reparam.transforms.approximation import NO_GRADIENT
from pymc_reparam.transforms.rebuild import validate_interventions

BATCHED_SAMPLERS = ("independence", "blockwise", "mode_jumping")
_MAX_LOW_RANK_SIZE = 150
"""With more coordinates, nutpie's low-rank adaptation can cost more than it saves."""
_VERIFIED_DRAW_COUNT = 8


class _Attempt:
    """One call of `sample`. `failures` collects the reasons for skipping each sampler."""

    def __init__(
        self,
        model: pm.Model,
        config: SamplerConfig,
        deterministics: list[Tensor],
        initvals: InitialValues,
    ) -> None:
        self._model, self._config = model, replace(config, checks_coverage=True)
        self._deterministics, self._initvals = deterministics, initvals
        self.density: LogDensity | None = None
        self._analysis: GraphAnalysis | None = None
        self._is_multimodal = False
        self.failures: list[str] = []

    def _analyse_graph(self) -> GraphAnalysis:
        model, initvals = self._model, self._initvals
        validate_model(model, "sample")
        first, *others = initvals if isinstance(initvals, Sequence) else [initvals]
        self.density = density = LogDensity(model, compute_initial_values(model, first))
        starts = [density.ravel_values(compute_initial_values(model, x)) for x in others]
        extra_starts = np.reshape(starts, (-1, density.size))
        return GraphAnalysis(density, self._deterministics, extra_starts, self._config.rng)

    def _finish_result(self, result: SamplerResult, reason: str) -> SamplerResult:
        """Compare the density with PyMC's own graph, and drop the unconstrained variables."""
        assert self.density is not None
        posterior, logp = result.posterior, result.stats["lp"]
        if LOG_JAC_DET in posterior:
            logp = logp - posterior.variables[LOG_JAC_DET].values
        indices = np.argsort(logp, axis=None)[
            np.linspace(0, logp.size - 1, _VERIFIED_DRAW_COUNT, dtype=int)
        ]
        chosen = np.unravel_index(indices, logp.shape)
        values = [posterior.variables[name].values[chosen] for name in self.density.shapes]
        expected = self.density.terms.evaluate_original(*values)
        # PyMC's graph is evaluated without its stabilizing rewrites, so it can overflow.
        if (np.abs(logp[chosen] - expected) > 1e-3 + 1e-9 * np.abs(expected)).any():
            raise ApproximationError("the simplified log density differs from PyMC's", "NUTS")
        hidden = [name for name in posterior.data_vars if name not in self._model.named_vars]
        return replace(
            result,
            posterior=drop_unused_coords(posterior.drop_vars(hidden)),
            stats=result.stats | {"lp": logp},
            attrs=result.attrs | {"sampler_reason": reason},
        )

    def format_reason(self, reason: str) -> str:
        """Return the sentence of `attrs["sampler_reason"]`."""
        return f"Selected because {'; '.join(filter(None, [reason, *self.failures]))}."

    def sample_automatically(self) -> SamplerResult | None:
        """Return the first result that passes its checks, or None to leave the model to PyMC."""
        try:
            return self._try_samplers(replace(self._config, is_automatic=True))
        except ApproximationError as error:
            self._is_multimodal |= isinstance(error, MultimodalityError)
            self.failures.append(error.problem)
        except np.linalg.LinAlgError:
            self.failures.append("the curvature at the mode is singular")
        # A user's Op can raise anything at the points that the search evaluates.
        except Exception as error:
            self.failures.append(f"the analysis of the graph raised {error!r}")
        return None

    def _try_samplers(self, config: SamplerConfig) -> SamplerResult | None:
        self._analysis = self._analyse_graph()
        targets = self._analysis.iterate_targets()
        while True:
            with show_progress("Analysing", None, config.progressbar):
                if (target := next(targets, None)) is None:
                    return None
            self._is_multimodal |= target.is_multimodal
            for rule in select_sampler(target):
                # A sweep of mode jumping evaluates the density once for each coordinate.
                if rule.sampler is nuts or (rule.is_final and len(target.whitened)):
                    break
                result = rule.sampler.sample_chains(target, config)
                if result and (result.is_efficient or rule.is_final):
                    return self._finish_result(result, self.format_reason(rule.reason))
                name = getattr(rule.sampler, "__name__", "").rpartition(".")[2]
                problems = [*result.problems, "it mixed slowly"] if result else ["it did not adapt"]
                self.failures.append(f"{name!r} was tried, but {problems[0]}")

    def sample_whitened(self, problem: str) -> SamplerResult | None:
        """Run NUTS in whitened coordinates, which compile slowly, after it had `problem`."""
        if self._analysis is None or self._is_multimodal:
            return None
        with suppress(ApproximationError, *NO_GRADIENT):
            if target := self._analysis.create_nuts_target():
                self.failures.append(f"in the model's own coordinates {problem}")
                reason = self.format_reason("whitening removes the funnels of the hierarchy")
                result = nuts.sample_chains(target, replace(self._config, is_automatic=True))
                return self._finish_result(result, reason)
        return None

    def sample_requested(self, sampler: str) -> SamplerResult:
        """Run `sampler`, in whitened coordinates if it evaluates batches and some are found."""
        target, problems = None, []
        if sampler in BATCHED_SAMPLERS:
            try:
                target = next(self._analyse_graph().iterate_targets(sampler))
            except ApproximationError as error:
                problems = [error.problem] if isinstance(error, MultimodalityError) else []
        result = get_sampler(sampler).sample_chains(target or Target(self._model), self._config)
        assert result is not None
        if target is None:
            attrs = result.attrs | {"sampler_reason": "Requested."}
            return replace(result, attrs=attrs, problems=result.problems + problems)
        return self._finish_result(result, "Requested.")

    def sample_with_pymc(self, sampler: str) -> tuple[xr.DataTree, list[str]]:
        """Run `pm.sample`, and return its draws with the problems that their check finds."""
        model, config = self._model, self._config
        names = [x.name for x in model.free_RVs + self._deterministics]
        run = partial(sample_with_pymc, model, initvals=self._initvals, var_names=names)
        idata, reason = None, "Requested."
        if sampler == "auto":
            sampler, config = "nuts", replace(config, tune=config.tune or None)
            reason = self.format_reason("" if self.failures else "no other sampler suits the model")
            is_small = self.density is not None and self.density.size <= _MAX_LOW_RANK_SIZE
            if is_small and not isinstance(self._initvals, Sequence):
                try:
                    idata = run(
                        sampler, config, nuts_sampler="nutpie", nuts={"adaptation": "low_rank"}
                    )
                except KeyboardInterrupt, SystemExit:
                    raise
                # nutpie needs a gradient, and this adaptation can panic, which is no Exception.
                except BaseException:
                    idata = None
        if idata is None:
            idata = run(sampler, config)
        idata.posterior.attrs["sampler_reason"] = reason
        diverging = idata.sample_stats.get("diverging")
        problems = check_convergence(
            idata.posterior.dataset,
            [model.values_to_rvs[x].name for x in model.continuous_value_vars or model.value_vars],
            None if diverging is None else diverging.values,
        ).problems
        if self._is_multimodal:
            problems.append(
                "the posterior has several modes, whose relative mass NUTS cannot estimate"
            )
        return idata, problems


def sample_any_model(
    model: pm.Model,
    sampler: str,
    config: SamplerConfig,
    deterministics: list[Tensor],
    initvals: InitialValues,
) -> tuple[xr.DataTree, list[str]]:
    """Return draws of the free variables and `deterministics`, and the problems found in them."""
    validate_interventions(model)
    start_time, attempt = perf_counter(), _Attempt(model, config, deterministics, initvals)
    result = None
    if discrete := [model.values_to_rvs[var].name for var in model.discrete_value_vars]:
        attempt.failures.append(f"{format_values(discrete)} need the discrete steps of PyMC")
    elif sampler == "auto":
        with reduce_overhead(), np.errstate(all="ignore"):
            result = attempt.sample_automatically()
    elif sampler in (*BATCHED_SAMPLERS, "gibbs", "hmc"):
        with reduce_overhead(), np.errstate(all="ignore"):
            result = attempt.sample_requested(sampler)
    if result is None:
        with limit_blas_threads():
            idata, problems = attempt.sample_with_pymc(sampler)
            result = attempt.sample_whitened(problems[0]) if problems else None
        if result is None:
            return idata, problems
    target = Target(model, attempt.density)
    return create_datatree(target, result, perf_counter() - start_time), result.problems
