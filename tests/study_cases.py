"""Small studies that several test modules and their subprocesses share."""

from functools import partial

from pandas.testing import assert_frame_equal

import pymc_reparam as pr

QUICK = {"draws": 200, "cores": 1, "random_seed": 1, "progressbar": False}
assert_identical = partial(assert_frame_equal, check_exact=True)
build_logistic = partial(pr.factorial, outcome="Y", factors=["A"])


def simulate_trial(rng, rows=200, effect=0.5):
    return pr.simulate_factorial({"A": effect}, rows=rows, random_seed=rng)


def run_small_study(
    effect=0.5, prior_sd=1, threshold=0, before_build=lambda: None, simulate=None, **options
):
    def build_trial_model(trial):
        before_build()
        return build_logistic(trial, priors={"A": pr.Prior("Normal", mu=0, sigma=prior_sd)})

    def compute_p_below(idata):
        return (idata.posterior["lor"] < threshold).mean(["chain", "draw"])

    defaults = {
        "models": {"logistic": build_trial_model},
        "replicates": 3,
        "scenarios": {"rows": [60, 200]},
        "statistics": {"p": compute_p_below},
    }
    simulate = simulate or partial(simulate_trial, effect=effect)
    return pr.run_study(simulate, **QUICK | defaults | options)


def run_sequential_study(**options):
    """Run a trial with three looks, whose endpoint is a risk difference."""
    defaults = {
        "replicates": 6,
        "scenarios": {"effect": [0.0, 0.7]},
        "contrasts": {"risk": {"scale": "risk_difference"}},
        "var_names": [],
        "looks": [60, 120, 200],
        "stop": {
            "efficacy": lambda rows: rows["p_above"] > 0.95,
            "futility": lambda rows: rows["p_above"].item() < 0.3,
        },
    }
    return pr.run_study(simulate_trial, {"logistic": build_logistic}, **QUICK | defaults | options)
