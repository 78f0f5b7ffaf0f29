"""Tables, models and comparisons for the tests of tables and formulas."""

import numpy as np
import pandas as pd

import pymc_reparam as pr
from pymc_reparam.data.table import get_column_names, read_table
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.parser import get_used_columns, parse_formula
from pymc_reparam.model.target import create_target

FLAT_PRIORS = dict.fromkeys(["Intercept", "coefficients"], pr.Prior("Flat"))


def create_mixed_table(row_count=80, seed=0):
    rng = np.random.default_rng(seed)

    def draw_balanced(levels):
        return rng.permutation(np.resize(levels, row_count))

    return pd.DataFrame(
        {
            "y": rng.normal(size=row_count),
            "x": rng.uniform(1, 4, row_count),
            "z": rng.uniform(0.5, 2, row_count),
            "k": draw_balanced([1, 2, 3]),
            "p": draw_balanced([False, True]),
            "q": draw_balanced([False, True]),
            "f": draw_balanced(["hi", "lo", "mid"]),
            "h": draw_balanced(["a", "b"]),
            "o": pd.Categorical(draw_balanced(["c", "a", "b"]), ["c", "a", "b"], ordered=True),
            "g": draw_balanced(np.arange(8)),
            "body mass": rng.uniform(50, 90, row_count),
        }
    )


def fit_design(formula, data, counts=None):
    """Return the design of the fixed terms of `formula`, and its matrix in the original units."""
    columns = get_column_names(data)
    terms = parse_formula(formula, columns).terms
    table = read_table(data, get_used_columns(terms, columns)).merge_equivalent_labels()
    design, matrix = Design.fit_terms(
        terms, table, np.ones(len(table)) if counts is None else counts
    )
    return design, convert_to_original_units(design, matrix)


def apply_design(design, data):
    matrix = design.build_design(read_table(data, design.encoding.columns))
    return convert_to_original_units(design, matrix)


def convert_to_original_units(design, matrix):
    return pd.DataFrame(matrix @ np.linalg.inv(design.to_original), columns=design.names)


def build_factorial(data, **options):
    return pr.factorial(data, **{"outcome": "Y", "factors": ["A", "B"]} | options)


def evaluate_posterior(model):
    """Log density differences and coefficients at fixed points, which define the posterior."""
    density = create_target(model).density
    points = np.random.default_rng(0).normal(size=(6, density.size))
    reported = [model[name] for name in ("beta", model.encoder.contrast_name) if name]
    values = density.create_evaluator(reported)(*density.unravel_points(points).values())
    return np.concatenate([np.diff(density(points)), *map(np.ravel, values)])


def assert_same_posterior(build, data, other, **options):
    expected = evaluate_posterior(build(data, coordinates="standardized"))
    actual = evaluate_posterior(build(other, coordinates="standardized", **options))
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


def build_mixed_model(data, **options):
    return pr.regression("y ~ x + A + f + I(k**2) + (1 | g)", data, **options)


def replace_value(table, column, value, dtype=object):
    return table.assign(**{column: table[column].astype(dtype).where(table.index != 7, value)})


def build_count_model(data, **options):
    return pr.regression("k ~ x", data, **{"family": "poisson"} | options)
