"""Which sampler `sampler="auto"` tries, in what order, and why."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.samplers import blockwise, hmc, independence, mode_jumping, nuts
from pymc_reparam.samplers.adaptation import create_ridge_proposal
from pymc_reparam.samplers.base import Sampler, SamplerConfig, show_progress
from pymc_reparam.samplers.integrated import can_integrate
from pymc_reparam.samplers.output import SamplerResult
from pymc_reparam.samplers.steps import STEP_CLASSES, StepSampler
from pymc_reparam.samplers.target import COSTLY_WIDTH, Target

SAMPLER_NAMES = (
    "auto",
    "nuts",
    "independence",
    "blockwise",
    "hmc",
    "mode_jumping",
    "gibbs",
    *STEP_CLASSES,
)
MAX_INDEPENDENT_EFFECTS = 300
"""Above this count a PyMC graph goes to the blockwise sampler before any whitening is fitted."""
_MIN_BLOCKWISE_EFFECTS, _MAX_PILOTED_EFFECTS = 30, 1000
"""Below the first count a failed independence warm-up costs little. Above the second, blockwise
sweeps are at least as fast as a good proposal."""
_MAX_LOG_WEIGHT_SD = 1.0
"""Independence proposals need a thinning of about exp(sd**2); a sweep costs about ten proposals."""
_MIN_HMC_LOG_WEIGHT_SD = 0.6
"""At this sd the two samplers are equally fast, as measured with 60 to 100 coefficients."""
_MAX_ROUNDING_SD = 1e-3
_PILOT_SIZE = 48
_MAX_SWEPT_SIZE = 12
"""Up to this many coordinates, sweeps along lines take less time than compiling NUTS."""


def get_sampler(name: str) -> Sampler:
    """Modules are imported on demand, since the Gibbs sampler's imports numba."""
    return StepSampler(name) if name in STEP_CLASSES else import_module(f"{__package__}.{name}")


@dataclass(frozen=True)
class Rule:
    sampler: Sampler
    reason: str
    """Completes the sentence in `attrs["sampler_reason"]`."""
    condition: Callable[[Target], bool] = lambda target: True
    """Required in addition to the sampler's `supports_target`."""
    is_final: bool = False
    """The result is kept even if it fails a check, since no later sampler would do better."""


def _estimate_log_weight_sd(target: Target) -> float:
    """Estimate how far the whitened coordinates are from a standard normal, in a small batch."""
    z = np.random.default_rng(0).standard_normal((_PILOT_SIZE, len(target.whitened)))
    points = np.tile(target.density.start, (_PILOT_SIZE, 1))
    points[:, target.whitened] += z
    return _estimate_robust_sd(target.density(points) + 0.5 * np.vecdot(z, z))


def _estimate_robust_sd(log_weights: Array) -> float:
    lower, upper = np.sort(log_weights)[[_PILOT_SIZE // 6, -1 - _PILOT_SIZE // 6]]
    return float(upper - lower) / 2 if np.isfinite(lower) else np.inf


def _is_blockwise_cheaper(target: Target) -> bool:
    """Predict whether blockwise sweeps give effective draws sooner than independence proposals."""
    effect_count = len(target.whitened) - len(target.dense)
    if effect_count < _MIN_BLOCKWISE_EFFECTS or (model := target.mixed_model) is None:
        return False
    if target.is_multimodal:
        return False
    # Quadrature integrates a single grouping out, and leaves the proposal only a few coordinates.
    # It evaluates each row at six nodes or more, so a sweep is cheaper on a large table.
    is_integrable = len(model.groupings) == 1 and can_integrate(target)
    if is_integrable and len(model.design) < COSTLY_WIDTH:
        return False
    if is_integrable or effect_count <= _MAX_PILOTED_EFFECTS:
        return _estimate_log_weight_sd(target) > _MAX_LOG_WEIGHT_SD
    # Nested Gaussian groupings of any size are whitened exactly, which the pilot confirms.
    return not target.geometry.is_gaussian or _estimate_log_weight_sd(target) > _MAX_ROUNDING_SD


def _is_hmc_cheaper(target: Target) -> bool:
    """Predict whether the skew of many coefficients adds up to a poor independence proposal."""
    is_skewed = not target.geometry.is_gaussian and hmc.supports_target(target)
    if not is_skewed or (plain_sd := _estimate_log_weight_sd(target)) <= _MIN_HMC_LOG_WEIGHT_SD:
        return False
    # Skew that belongs to single coefficients, such as sparse cutpoints, can be mapped away.
    if (proposal := create_ridge_proposal(target)) is None:
        return True
    points, logq = proposal.draw_points(np.random.default_rng(0), _PILOT_SIZE)
    mapped_sd = _estimate_robust_sd(target.density(points) - logq)
    return mapped_sd > min(plain_sd / 2, _MAX_LOG_WEIGHT_SD)


def _is_small_with_heavy_priors(target: Target) -> bool:
    geometry = target.geometry
    is_complex = geometry.is_hierarchical or geometry.requires_mode_search
    is_small = target.density.size <= _MAX_SWEPT_SIZE and target.density.width < COSTLY_WIDTH
    return geometry.propose_modes is not None and is_small and not is_complex


RULES = [
    Rule(blockwise, "there are too many group effects for one proposal", _is_blockwise_cheaper),
    Rule(hmc, "there are too many skewed coefficients for one proposal", _is_hmc_cheaper),
    Rule(independence, "a fitted proposal matches the posterior, so nothing is compiled"),
    Rule(
        mode_jumping,
        "the posterior has several modes, whose relative mass NUTS cannot estimate",
        lambda target: target.is_multimodal,
        is_final=True,
    ),
    Rule(blockwise, "the group effects are conditionally independent, so nothing is compiled"),
    Rule(mode_jumping, "updates along lines reach the heavy tails", _is_small_with_heavy_priors),
    Rule(hmc, "the whitened coefficients are nearly Gaussian, so nothing is compiled"),
    Rule(nuts, "no sampler without compilation suits the posterior", is_final=True),
]


def select_sampler(target: Target) -> Iterator[Rule]:
    """The rules that apply, in order. Conditions can be costly, so they are evaluated lazily."""
    tried: list[Sampler] = []
    for rule in RULES:
        if rule.sampler in tried:
            continue
        if rule.condition(target) and rule.sampler.supports_target(target):
            tried.append(rule.sampler)
            # NUTS cannot estimate the relative mass of modes either, so it is no better a fallback.
            is_last_fallback = rule.sampler is blockwise and target.is_multimodal
            yield replace(rule, is_final=True) if is_last_fallback else rule


def sample_automatically(target: Target, config: SamplerConfig) -> SamplerResult:
    """The first result that passes its checks. Samplers share the modes that `target` caches."""
    rules, config, failures = select_sampler(target), replace(config, is_automatic=True), ""
    while True:
        with show_progress("Warm-up", None, config.progressbar):
            rule = next(rules)
        try:
            result = rule.sampler.sample_chains(target, config)
        except np.linalg.LinAlgError:
            # A degenerate proposal is one more failed warm-up.
            if rule.is_final:
                raise
            result = None
        if result and (result.is_efficient or rule.is_final):
            reason = f"Selected because {rule.reason}{failures}."
            return replace(result, attrs=result.attrs | {"sampler_reason": reason})
        if result:
            cause = (result.problems or ["its draws were too autocorrelated"])[0]
            failures += f"; {result.attrs['sampler']!r} was tried, but {cause}"
