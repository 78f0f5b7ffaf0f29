"""The internals of formulaic on which `_compat.formulaic` relies."""

import numpy as np
from formulaic.transforms import TRANSFORMS, C

from pymc_reparam._compat import formulaic


def format_tree(tree):
    kind, text, operands = formulaic.read_syntax_node(tree)
    return (text, *map(format_tree, operands)) if kind == "operator" else f"{kind} {text}"


def test_syntax_tree_has_an_explicit_intercept():
    actual = format_tree(formulaic.parse_syntax_tree("a:log( b ) + 0"))
    assert actual == ("-", ("+", "value 1", (":", "name a", "python log(b)")), "value 1")


def test_rank_reduction_depends_on_the_preceding_terms():
    spanning = frozenset([0])
    assert formulaic.reduce_term_ranks(((), (0,)), spanning) == [[()], [((0, True),)]]
    assert formulaic.reduce_term_ranks(((0, 1),), spanning) == [[((0, False), (1, False))]]


def test_stateful_transforms_are_recognized_and_reuse_their_state():
    assert formulaic.is_stateful_transform(TRANSFORMS["center"])
    assert not formulaic.is_stateful_transform(TRANSFORMS["log"])
    state = {}
    TRANSFORMS["center"](np.array([1.0, 3.0]), _state=state)
    assert TRANSFORMS["center"](np.array([5.0]), _state=state) == [3]


def test_contrasts_are_evaluated_on_the_levels():
    values = C(["b", "a"], TRANSFORMS["Sum"], levels=["b", "a", "c"])
    assert formulaic.has_contrasts(values) and formulaic.spans_intercept(values)
    assert formulaic.unwrap_values(values) == ["b", "a"]
    levels = formulaic.get_contrast_levels(values, ["a", "b"])
    actual = formulaic.build_contrast_columns("f", values, levels, reduced_rank=True)
    np.testing.assert_equal(actual, {"f[S.b]": [1, 0, -1], "f[S.a]": [0, 1, -1]})


def test_a_basis_that_spans_the_intercept_loses_its_first_column():
    basis = TRANSFORMS["bs"](np.linspace(0, 1, 9), df=4, include_intercept=True)
    assert formulaic.spans_intercept(basis) and not formulaic.has_contrasts(basis)
    assert list(formulaic.split_columns("b", basis)) == ["b[0]", "b[1]", "b[2]", "b[3]"]
    assert list(formulaic.split_columns("b", basis, reduced_rank=True)) == ["b[1]", "b[2]", "b[3]"]
