"""Seeded random tables, formulas, families and priors."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import pymc_reparam as pr

FAMILIES = ["gaussian", "student_t", "bernoulli", "binomial", "poisson", "negative_binomial"]
FURTHER_FAMILIES = [
    "ordinal",
    "categorical",
    "gamma",
    "beta",
    "beta_binomial",
    "zero_inflated_poisson",
    "zero_inflated_negative_binomial",
    "hurdle_poisson",
    "hurdle_negative_binomial",
    "hurdle_gamma",
    "hurdle_lognormal",
]
FORMULAS = ["x", "x * z", "x + I(x**2) + f", "x:z", "0 + x + z", "f * x", "0 + f + x", "a * x + z"]
GROUPS = [
    "(1 | g)",
    "(x | g)",
    "(x || g)",
    "(x + z | h)",
    "(1 | h/g)",
    "(1 | g) + (x | h)",
    "(1 | many) + (x | more) + (1 | h)",
    "(1 | g) + (0 + x | g)",
]
SCALES = ["original", "centered", "standardized"]
PRIORS = [
    ("Normal", {"mu": 0.3, "sigma": 0.7}, stats.norm(0.3, 0.7)),
    ("StudentT", {"nu": 4, "mu": -0.2, "sigma": 0.5}, stats.t(4, -0.2, 0.5)),
    ("Laplace", {"mu": 0.1, "b": 0.4}, stats.laplace(0.1, 0.4)),
    ("Gumbel", {"mu": -0.1, "beta": 0.3}, stats.gumbel_r(-0.1, 0.3)),
    ("HalfNormal", {"sigma": 0.6}, stats.halfnorm(0, 0.6)),
    ("LogNormal", {"mu": -1, "sigma": 0.5}, stats.lognorm(0.5, 0, np.exp(-1))),
    ("Uniform", {"lower": -0.5, "upper": 0.8}, stats.uniform(-0.5, 1.3)),
]
POOLED = [
    (
        "Normal",
        {"mu": pr.Prior("Normal", mu=0.2, sigma=0.4), "sigma": pr.Prior("HalfNormal", sigma=0.5)},
    ),
    ("StudentT", {"nu": 5, "mu": 0.1, "sigma": pr.Prior("Exponential", lam=3)}),
    ("Laplace", {"mu": pr.Prior("HalfNormal", sigma=0.3), "b": 0.3}),
    ("HalfNormal", {"sigma": pr.Prior("Gamma", alpha=3, beta=6)}),
]


def create_random_table(rng, family, rows=160):
    """Create predictors, groupings and an outcome `y` of `family`."""
    table = pd.DataFrame(
        {
            "x": rng.normal(1.5, 0.8, rows).round(1),
            "z": rng.choice([-1.0, 0.5, 2.0], rows),
            "a": rng.integers(0, 2, rows),
            "f": rng.choice(list("pqr"), rows),
            "g": rng.integers(0, 6, rows),
            "h": rng.choice(list("stuv"), rows),
            "many": np.arange(rows) % 70,
            "more": rng.permutation(rows) % 34,
            "w": rng.integers(1, 4, rows),
            "n": rng.integers(1, 9, rows),
            "o": rng.choice([0.0, 0.3], rows),
        }
    )
    eta = 0.3 * table.x - 0.2 * table.z + rng.normal(0, 0.4, 6)[table.g]
    table["y"] = {
        "gaussian": lambda: 5 + 2 * (eta + rng.normal(size=rows)),
        "student_t": lambda: 5 + 2 * (eta + rng.standard_t(4, rows)),
        "bernoulli": lambda: rng.binomial(1, expit(eta)),
        "binomial": lambda: rng.binomial(table.n, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negative_binomial": lambda: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        "ordinal": lambda: np.digitize(eta + rng.logistic(size=rows), [-1, 0.2, 1.5]),
        "categorical": lambda: np.array(list("klm"))[
            (np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(rows, 3))).argmax(axis=1)
        ],
        "gamma": lambda: rng.gamma(3, np.exp(eta) / 3),
        "lognormal": lambda: rng.lognormal(eta, 0.6),
        "beta": lambda: rng.beta(8 * expit(eta), 8 * expit(-eta)),
        "beta_binomial": lambda: rng.binomial(table.n, rng.beta(4 * expit(eta), 4 * expit(-eta))),
    }[family.removeprefix("zero_inflated_").removeprefix("hurdle_")]()
    if family.startswith(("zero_inflated", "hurdle")):
        table["y"] = (table.y + 1) * (rng.random(rows) < 0.7)
    return table


def create_random_case(seed, hierarchical=False):
    """Create the arguments of `regression`, all but the coordinates."""
    rng, family = np.random.default_rng(seed), FAMILIES[seed % 6]
    formula = f"y ~ {FORMULAS[rng.integers(len(FORMULAS))]}"
    options = {"family": family, "trials": "n" if family == "binomial" else None}
    options |= {
        role: name for role, name in [("weights", "w"), ("offset", "o")] if rng.random() < 0.5
    }
    table = create_random_table(rng, family)
    terms = pr.regression(formula, table, coordinates="raw", **options).coords["term"]
    priors = {}
    for term in terms:
        if rng.random() < (0.3 if hierarchical else 0.7):
            name, parameters, _ = PRIORS[rng.integers(len(PRIORS))]
            priors[term] = pr.Prior(name, str(rng.choice(SCALES)), **parameters)
    if hierarchical:
        if seed % 9 < 8:
            formula += f" + {GROUPS[seed % 9]}"
        if seed % 9 == 8 or rng.random() < 0.6:
            name, parameters = POOLED[rng.integers(len(POOLED))]
            priors["coefficients"] = pr.Prior(name, str(rng.choice(SCALES)), **parameters)
        if "| g)" in formula and rng.random() < 0.6:
            priors["sd_g"] = pr.Prior("HalfNormal", str(rng.choice(SCALES)), sigma=0.8)
    return {"formula": formula, "data": table, "priors": priors} | options
