import numpy as np
import pytest
from scipy import stats

from pymc_reparam.laplace.mode import Mode
from pymc_reparam.samplers.coverage import MAX_UNCOVERED_DRAWS, count_uncovered_draws
from pymc_reparam.samplers.marginal_maps import MarginalMaps
from pymc_reparam.samplers.proposal import Proposal


def test_logpdf_equals_that_of_the_draws():
    mode = Mode(np.arange(5.0), np.array([[1, 0], [0.5, 2], *np.zeros((3, 2))]), 0.0)
    maps = MarginalMaps({0: (np.array([-1.0, 0, 1]), np.array([-3.0, 0, 0.5]))})
    proposal = Proposal.from_modes([mode], np.arange(2), 2, 0.1, maps)
    points, expected = proposal.draw_points(np.random.default_rng(0), 50)
    np.testing.assert_allclose(proposal.compute_logpdf(points), expected)


@pytest.mark.parametrize(("degrees_of_freedom", "is_covered"), [(5, True), (0.5, False)])
def test_tail_beyond_the_proposal_is_detected(degrees_of_freedom, is_covered):
    def compute_logp(points):
        return stats.t.logpdf(points[:, 0], degrees_of_freedom)

    rng = np.random.default_rng(0)
    proposal = Proposal.from_modes([Mode(np.zeros(1), np.eye(1), 0.0)], np.arange(1), 1, 0.06)
    points, logq = proposal.draw_points(rng, 8000)
    weights = np.exp(compute_logp(points) - logq)
    draws = rng.choice(points, 4000, p=weights / weights.sum())
    count = count_uncovered_draws(
        compute_logp, proposal, draws, compute_logp(draws), np.log(weights.mean()), 2, rng
    )
    assert (count <= MAX_UNCOVERED_DRAWS) == is_covered
