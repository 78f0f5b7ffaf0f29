"""Simulation-based calibration of the blockwise kernels (Talts and others, 2018)."""

import numpy as np
import pytest
from helpers import compute_rank_p_value
from mixed_models import describe_model, simulate_from_prior

from pymc_reparam.samplers.mixed import blocks, saturated
from pymc_reparam.samplers.mixed.chains import MixedChains

pytestmark = pytest.mark.slow
REPLICATES, WALKERS, WARM_UP_SWEEPS = 1000, 31, 24
FALSE_POSITIVE_RATE = 1e-3


def create_structure(family, rng):
    """Sixteen levels nested in four, and except for the binary outcome three that cross them."""
    row_count = 64
    design = np.column_stack([np.ones(row_count), rng.normal(size=row_count)])
    inner, ones = np.arange(row_count) % 16, design[:, :1]
    groupings = [(inner, 16, ones), (inner // 4, 4, design if family == "gaussian" else ones)]
    return design, groupings + [(np.arange(row_count) % 3, 3, ones)] * (family != "bernoulli")


def run_replicates(family, rng):
    """Return the truths, and one draw from each of `WALKERS` walkers, by replicate."""
    design, groupings = create_structure(family, rng)
    truths, draws = [], []
    for _ in range(REPLICATES):
        outcome, truth = simulate_from_prior(family, design, groupings, rng)
        chains = MixedChains(describe_model(family, design, groupings, outcome), WALKERS, 3, rng)
        chains.run_warm_up(WARM_UP_SWEEPS)
        state = chains.sample_draws().state
        values = [state.hyperparameters, state.coefficients, state.effects[0][:, 0, :1]]
        truths.append(truth)
        draws.append(np.hstack(values)[2::3])
    return np.array(truths), np.array(draws)


@pytest.mark.parametrize("family", ["gaussian", "student_t", "bernoulli", "saturated"])
def test_ranks_are_uniform_and_reveal_a_ten_percent_error(family, monkeypatch):
    if family == "saturated":
        family = "bernoulli"
        monkeypatch.setattr(saturated, "_MIN_LEAPFROG_STEPS", 0)
        monkeypatch.setattr(saturated, "_MIN_RELATIVE_SD", 0)
        monkeypatch.setattr(saturated, "_LEAPFROG_STEPS_PER_ROUND", 1)
    if family == "gaussian":
        # The crossed grouping gets its own block, as a large one would.
        monkeypatch.setattr(blocks, "_MAX_DENSE_SIZE", 0)
    truths, draws = run_replicates(family, np.random.default_rng(1))
    assert compute_rank_p_value(truths, draws) > FALSE_POSITIVE_RATE
    means = draws.mean(axis=1, keepdims=True)
    for factor in (0.9, 1.1):
        with_wrong_group_sd = draws + np.log(factor) * np.eye(draws.shape[2])[0]
        assert compute_rank_p_value(truths, with_wrong_group_sd) < FALSE_POSITIVE_RATE
        with_wrong_posterior_sds = means + factor * (draws - means)
        assert compute_rank_p_value(truths, with_wrong_posterior_sds) < FALSE_POSITIVE_RATE
