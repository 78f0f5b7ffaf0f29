"""Formulas give formulaic's design, or a ValueError that names the cause."""

import random
import re

import formulaic
import numpy as np
import pytest
from formula_helpers import apply_design, create_mixed_table, fit_design

import pymc_reparam as pr
from pymc_reparam.formula.parser import GroupTerm, Variable, parse_formula, parse_predictors

TABLE = create_mixed_table()
OPERANDS = [
    *("x", "z", "k", "p", "f", "h", "o", "`body mass`", "C(k)", "C(f, Sum)", "C(x > 2)"),
    *("C(f, Treatment('lo'))", "C(o, contr.poly)", "log(exp(x) - 1 + z)", "I((x) - 1)"),
    *("I(x**2)", "{z ** 3}", "I(p & q)", "I(~p)", "I(p | (x > 2))", "I(o > 'a')"),
    *("I(f == 'lo')", "scale(x)", "poly(z, 2)", "bs(x, df=4)", "np.sqrt(`body mass`)"),
    *("I(x - x.mean())", "np.where(p, x, z)", "Q('body mass')", "h.isin(['a', '+ (1 | g) ~'])"),
]
GROUP_TERMS = {"(1 | g)": 1, "(x|g)": 1, "( 0 + z || g )": 1, "(1 | g/h)": 2, "((1 | k:h))": 1}
CAUSES = r"do not compute a power|which it does not contain|no fixed terms"


def generate_expression(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(OPERANDS)
    operator = rng.choice(["+", "+", "+", "-", "*", ":", "/", "**", "^", "%in%"])
    left, space = generate_expression(rng, depth - 1), rng.choice(["", " "])
    if operator in ("**", "^"):
        return f"(({left}){space}{operator}{space}{rng.randint(1, 3)})"
    text = f"{left}{space}{operator}{space}{generate_expression(rng, depth - 1)}"
    return f"({text})" if rng.random() < 0.5 else text


def generate_formulas(rng):
    """Return a formula with group terms, the same without them, and the number of groupings."""
    summands = [f"+ {generate_expression(rng, 2)}" for _ in range(rng.randint(1, 2))]
    summands += rng.sample(["- 1", "+ 0", "+ 1", "-1"], rng.choice([0, 0, 1, 2]))
    rng.shuffle(summands)
    fixed_only = f"y ~ {' '.join(summands)}"
    groups = rng.sample(sorted(GROUP_TERMS), rng.randint(0, 2))
    for group in groups:
        # Before a summand that begins with a minus sign is the position that needs care.
        summands.insert(rng.randint(0, len(summands)), f"+ {group}")
    formula = f"y ~ {' '.join(summands).removeprefix('+')}"
    return formula, fixed_only, sum(GROUP_TERMS[group] for group in groups)


@pytest.mark.parametrize("seed", range(4))
def test_generated_formulas_give_the_design_of_formulaic(seed):
    rng, compared_count = random.Random(seed), 0
    for _ in range(40):
        formula, fixed_only, group_count = generate_formulas(rng)
        try:
            design, actual = fit_design(formula, TABLE)
        except ValueError as error:
            assert re.search(CAUSES, str(error)), formula
            continue
        expected = formulaic.model_matrix(fixed_only, TABLE, context={}).rhs
        assert sorted(actual) == sorted(expected), formula
        expected = expected[list(actual)].to_numpy(float)
        tolerance = 1e-9 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=formula)
        subset = apply_design(design, TABLE[5:8])
        np.testing.assert_allclose(subset, expected[5:8], atol=tolerance, err_msg=formula)
        assert len(parse_formula(formula).groups) == group_count, formula
        compared_count += 1
    assert compared_count >= 15


def test_corrupted_formulas_raise_nothing_but_value_errors():
    rng, error_count = random.Random(0), 0
    for _ in range(400):
        formula = generate_formulas(rng)[0]
        index = rng.randrange(len(formula))
        replacement = rng.choice(["", *"()[]{}|~+-*:/^`'.,0 2%\\#"])
        try:
            fit_design(formula[:index] + replacement + formula[index + 1 :], TABLE)
        except ValueError:
            error_count += 1
    assert error_count > 200


@pytest.mark.parametrize(
    "code",
    [
        "log(exp(x) - 1 + z)",
        "I(2 * (x + z) - 1)",
        "I(f == ') - 1 + (')",
        "I(f == 'a | b ~ `c`')",
        "log(`BMI (kg/m²)`)",
        "log(`patient's age`)",
        "I(`a b` + `a b c` * `a b`)",
    ],
)
def test_code_is_not_rewritten(code):
    parsed = parse_formula(f"y ~ {code} + (1 | g) - 1")
    assert parsed.terms == ((Variable(code, is_code=True),),)
    assert parsed.groups == (GroupTerm(("g",), ((),)),)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x^3", r"I\(x\*\*3\)"),
        ("y ~ x**0.5", r"I\(x\*\*0.5\)"),
        ("y ~ (x)**2", r"I\(x\*\*2\)"),
        ("y ~ x + x:x", r"I\(x\*\*2\)"),
        ("y ~ x*x", r"I\(x\*\*2\)"),
        ("y ~ z * log(x)^2", r"I\(log\(x\)\*\*2\)"),
        ("y ~ z + (x + x**2 | g)", r"I\(x\*\*2\)"),
        ("y**2 ~ x", r"I\(y\*\*2\)"),
        ("y ~ x - z", r"removes the term 'z'.*I\(x - z\)"),
        ("y - z ~ x", r"removes the term 'z'"),
        ("y - 1 ~ x", "one outcome"),
        ("y + z ~ x", "one outcome"),
        ("y ~ x / 100", r"constant 100.*I\(...\)"),
        ("y ~ x + 1 | g", "parentheses"),
        ("y ~ x * (1 | g)", r"added with \+"),
        ("y ~ x - (1 | g)", r"added with \+"),
        ("y ~ (1 | C(g))", "column names after the bar"),
        ("y ~ (1 | )", "column names after the bar"),
        ("y ~ x +", "cannot read"),
        ("y ~ (y | g)", "both the outcome and a predictor"),
        ("y ~ x + offset(log(z))", "offset='column', or exposure="),
        ("y ~ factor(g)", r"write C\(g\)"),
        ("y ~ as.factor(g)", r"write C\(g\)"),
        ("y ~ sqrt(x)", r"write np.sqrt\("),
        ("y ~ ns(x, 3)", r"write cr\("),
        ("y ~ ploy(x, 2)", "Did you mean 'poly'"),
        ("y ~ I(x^2)", r"A power is written x\*\*2"),
        ("y ~ I(k^2)", r"A power is written x\*\*2"),
        ("y ~ C(f, levels=['lo', 'hi'])", "omit 'mid'"),
        ("y ~ I(x.mean())", "one value for each of the 80 rows"),
    ],
)
def test_errors_name_the_cause(formula, message):
    with pytest.raises(ValueError, match=message):
        fit_design(formula, TABLE)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ .", ["x", "z", "g"]),
        ("log(y) ~ . - z", ["x", "g"]),
        ("y ~ . + (1 | g)", ["x", "z"]),
        ("y ~ (. - g)**2", ["x", "z", "x:z"]),
    ],
)
def test_dot_expands_to_the_other_columns(formula, expected):
    terms = parse_formula(formula, ["x", "y", "z", "g"]).terms
    assert [":".join(variable.text for variable in term) for term in terms[1:]] == expected


def test_dot_omits_the_index_and_columns_with_another_role():
    table = TABLE[["y", "x", "h", "k", "g"]].set_index("g")
    model = pr.regression("y ~ .", table, weights="k", coordinates="raw")
    assert model.coords["term"] == ("Intercept", "x", "h[T.b]")


def test_high_powers_and_long_sums_are_expanded_without_enumerating_products():
    names = [f"x{i}" for i in range(2000)]
    assert len(parse_formula(f"y ~ ({' + '.join(names[:8])})**20").terms) == 2**8
    assert len(parse_formula(f"y ~ {' + '.join(names)}").terms) == 2001


def test_predictors_without_an_outcome():
    parsed = parse_formula("y ~ x + (1 | g)")
    assert parse_predictors("~ x + (1 | g)") == (parsed.terms, parsed.groups)
    with pytest.raises(ValueError, match="'~ predictors'"):
        parse_predictors("y ~ x")
