"""The effects of group terms, and the levels of groupings."""

import tracemalloc
import unicodedata

import numpy as np
import pandas as pd
import pytest
from formula_helpers import convert_to_original_units, create_mixed_table
from helpers import sample_posterior

import pymc_reparam as pr
from pymc_reparam.data.table import read_table
from pymc_reparam.formula.groups import Grouping
from pymc_reparam.formula.parser import parse_formula

TABLE = create_mixed_table()


def fit_grouping(terms, data=TABLE):
    table = read_table(data, list(data)).merge_equivalent_labels()
    groups = parse_formula(f"y ~ {terms}").groups
    return Grouping.fit_terms(groups, table, np.ones(len(table)), centre=True)


@pytest.mark.parametrize(
    ("terms", "expected_names", "expected_pairs"),
    [
        ("(1 | g) + (0 + h | g)", ["Intercept", "h[a]", "h[b]"], [(1, 2)]),
        ("(0 + h | g) + (1 | g)", ["Intercept", "h[a]", "h[b]"], [(1, 2)]),
        ("(1 | g) + (h - 1 || g)", ["Intercept", "h[a]", "h[b]"], []),
        ("(0 + h | g) + (0 + C(p) || g)", ["h[a]", "h[b]", "C(p)[0]", "C(p)[1]"], [(0, 1)]),
        ("(x | g) + (0 + x:h || g)", ["Intercept", "x", "x:h[a]", "x:h[b]"], [(0, 1)]),
        ("(h | g)", ["Intercept", "h[T.b]"], [(0, 1)]),
    ],
)
def test_each_group_term_is_coded_separately(terms, expected_names, expected_pairs):
    grouping, _, matrix = fit_grouping(terms)
    assert (grouping.design.names, grouping.pairs) == (expected_names, expected_pairs)
    new_matrix = grouping.design.build_design(read_table(TABLE[:3], list(TABLE)))
    np.testing.assert_allclose(new_matrix, matrix[:3])
    effects = convert_to_original_units(grouping.design, matrix)
    if "h[a]" in effects:
        np.testing.assert_allclose(effects["h[a]"], TABLE.h == "a", atol=1e-12)


@pytest.mark.parametrize(
    "terms", ["(f || g)", "(x * h || g)", "(1 | g) + (0 + x | g)", "(x | g) + (0 + z | g)"]
)
def test_independent_effects_are_independent_in_the_original_units(terms):
    grouping = fit_grouping(terms)[0]
    is_same_block = np.equal.outer(grouping.blocks, grouping.blocks)
    covariance = np.eye(grouping.size) + 0.5 * is_same_block
    original = grouping.design.to_original @ covariance @ grouping.design.to_original.T
    assert not original[~is_same_block].any()


def test_the_effect_of_the_first_level_varies_between_groups():
    rng = np.random.default_rng(0)
    group, is_first = np.arange(800) // 20, np.arange(800) % 2 == 0
    effects = rng.normal(0, 2, 40)
    outcome = effects[group] * is_first + rng.normal(0, 0.5, 800)
    data = {"y": outcome, "f": np.where(is_first, "a", "b"), "g": group}
    model = pr.regression("y ~ f + (1 | g) + (0 + f || g)", data)
    summary = pr.summary(sample_posterior(model, draws=250))
    assert summary.q5["sd_g[f[a]]"] < effects.std() < summary.q95["sd_g[f[a]]"]
    assert summary.q95[["sd_g[Intercept]", "sd_g[f[b]]"]].max() < 0.3


def test_double_bar_recovers_the_sd_of_the_reference_level():
    rng = np.random.default_rng(0)
    group, is_treated = np.arange(2400) // 40, np.arange(2400) % 2
    intercepts, slopes = rng.normal(0, 0.3, 60), rng.normal(0, 2, 60)
    outcome = intercepts[group] + slopes[group] * is_treated + rng.normal(0, 0.5, 2400)
    data = {"y": outcome, "f": np.array(["a", "b"])[is_treated], "g": group}
    summary = pr.summary(sample_posterior(pr.regression("y ~ f + (f || g)", data), draws=250))
    for label, effects in {"sd_g[Intercept]": intercepts, "sd_g[f[T.b]]": slopes}.items():
        assert summary.q5[label] < effects.std() < summary.q95[label]


@pytest.mark.parametrize("effects", ["C(w)", "0 + C(w)", "C(w, Sum)", "C(w):x", "C(w) * f"])
def test_too_many_effects_are_refused_before_allocation(effects):
    rows = np.arange(50_000)
    data = {"w": rows % 500, "g": rows % 7, "x": rows * 1.0, "f": np.resize(["a", "b"], 50_000)}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"limit is 10.*\(1 \| g/f\)"):
            fit_grouping(f"({effects} | g)", data)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50_000 * 500 * 8 / 10


def encode_levels(training, new, terms="(1 | g)"):
    grouping = fit_grouping(terms, {"g": training, "k": [1] * len(training)})[0]
    codes, new_levels = grouping.encode_levels(read_table({"g": new, "k": [1] * len(new)}, "gk"))
    return list(codes), new_levels


@pytest.mark.parametrize("terms", ["(1 | g)", "(1 | g:k)"])
@pytest.mark.parametrize("label", ["north", "NORTH", "North.", "North ", "Nor\u200bth"])
def test_other_spellings_of_a_level_are_refused(terms, label):
    with pytest.raises(ValueError, match="differ only in"):
        encode_levels(["North", "South", label], ["South"], terms)
    with pytest.raises(ValueError, match="training table has 'North"):
        encode_levels(["North", "South"], [label], terms)


@pytest.mark.parametrize(("training", "new"), [([7, 8], "7"), (["007", "008"], 7), ([7, 8], "7.0")])
def test_other_types_of_a_level_are_refused(training, new):
    with pytest.raises(ValueError, match="same spelling and type"):
        encode_levels(training, [new])


def test_a_missing_marker_is_not_a_new_group():
    with pytest.raises(ValueError, match="'NA'.*missing value"):
        encode_levels(["a", "b"], ["NA"])
    assert encode_levels(pd.Categorical(["NA", "ZA"]), ["NA", "FR"]) == ([0, 2], ["FR"])


def test_a_categorical_dtype_makes_case_significant():
    training, new = pd.Categorical(["ab", "aB"]), pd.Categorical(["AB", "ab"])
    assert encode_levels(training, new) == ([2, 1], ["AB"])


@pytest.mark.parametrize("terms", ["(1 | g)", "(1 | g:k)"])
def test_unicode_forms_are_one_group(terms):
    known, new = (unicodedata.normalize("NFD", label) for label in ("traité", "été"))
    codes, new_levels = encode_levels(["A", "traité", known], [known, "Ａ", new, "été"], terms)
    assert (codes, len(new_levels)) == ([1, 0, 2, 2], 1)


def test_dates_are_group_labels_in_any_representation():
    days = pd.to_datetime(["2024-03-01", "2024-02-01"])
    for training in (days, pd.Categorical(days), days.date, days.tz_localize("UTC")):
        for new in (days, days.date, days.as_unit("s"), ["2024-03-01", "2024-02-01"]):
            assert encode_levels(training, new) == ([1, 0], [])
    instants = days.tz_localize("Europe/Paris")
    assert encode_levels(instants, instants.tz_convert("Asia/Tokyo")) == ([1, 0], [])
