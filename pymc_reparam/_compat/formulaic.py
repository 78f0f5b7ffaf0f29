"""Every use of formulaic's internals: its syntax tree, rank reduction and factor metadata."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import FormulaSyntaxError
from formulaic.materializers import FormulaMaterializer
from formulaic.materializers.types import EvaluatedFactor, FactorValues
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import Factor, Token
from formulaic.utils.cast import as_columns

from pymc_reparam._typing import Array

type ScopedTerm = tuple[tuple[int, bool], ...]
"""For each factor of a product, its index and whether it is coded with reduced rank."""

_PARSER = DefaultFormulaParser()


class SyntaxNode(NamedTuple):
    """A node of a formula's syntax tree."""

    kind: str
    """One of "operator", "name", "python" and "value"."""
    text: str
    operands: Sequence[Any] = ()
    """Subtrees, to be read with `read_syntax_node`."""


def parse_syntax_tree(text: str) -> Any:
    """Parse one side of a formula, with the implicit intercept added and 0 rewritten as -1."""
    try:
        return _PARSER.get_ast(text)
    except AttributeError:
        # formulaic treats an unclosed bracket on its operator stack as an operator.
        raise FormulaSyntaxError("The brackets do not match.") from None


def read_syntax_node(tree: Any) -> SyntaxNode:
    """Return the root node of a tree from `parse_syntax_tree`."""
    if isinstance(tree, Token):
        assert tree.kind is not None
        return SyntaxNode(tree.kind.value, tree.token)
    return SyntaxNode("operator", tree.operator.symbol, list(tree.args))


@lru_cache(maxsize=256)
def reduce_term_ranks(
    terms: tuple[tuple[int, ...], ...], spanning: frozenset[int]
) -> list[list[ScopedTerm]]:
    """Choose the products that code each term so that the design has structurally full rank.

    Parameters
    ----------
    terms
        The factor indices of each term.
    spanning
        The indices of the factors whose columns span the intercept.
    """
    if not spanning:
        return [[tuple((index, False) for index in term)] for term in terms]
    factors = {
        index: EvaluatedFactor(
            Factor(str(index)), FactorValues((), spans_intercept=index in spanning)
        )
        for term in terms
        for index in term
    }
    covered: set[Any] = set()
    result = []
    for term in terms:
        evaluated = [factors[index] for index in term]
        span = FormulaMaterializer._get_scoped_terms_spanned_by_evaled_factors(evaluated) - covered
        covered.update(span)
        result.append(
            [
                tuple((int(factor.factor.expr), factor.reduced) for factor in scoped.factors)
                for scoped in FormulaMaterializer._simplify_scoped_terms(span)
            ]
        )
    return result


def is_stateful_transform(function: Any) -> bool:
    """Return whether `function` stores what it estimates in a `_state` keyword argument."""
    return getattr(function, "__is_stateful_transform__", False) is True


def unwrap_values(values: Any) -> Any:
    """Return the result of a transform without formulaic's metadata."""
    return values.__wrapped__ if isinstance(values, FactorValues) else values


def has_contrasts(values: Any) -> bool:
    """Return whether `values` come from a transform that codes levels, such as `C`."""
    return isinstance(values, FactorValues) and values.__formulaic_metadata__.encoder is not None


def spans_intercept(values: Any) -> bool:
    """Return whether the columns that code a transform's result sum to a constant."""
    return isinstance(values, FactorValues) and values.__formulaic_metadata__.spans_intercept


def get_contrast_levels(values: Any, observed_levels: list[Any]) -> list[Any]:
    """Return the levels that `values` are coded with: their `levels=`, or `observed_levels`."""
    state = {"categories": observed_levels}
    _call_encoder(values, [], False, state)
    return state["categories"]


def build_contrast_columns(
    name: str, values: Any, levels: list[Any], reduced_rank: bool
) -> dict[str, Array]:
    """Return the named columns of the coding matrix of `values`, with one row for each level."""
    encoded = _call_encoder(values, levels, reduced_rank, {"categories": levels})
    return split_columns(name, encoded, reduced_rank)


def _call_encoder(values: Any, rows: list[Any], reduced_rank: bool, state: dict[str, Any]) -> Any:
    return values.__formulaic_metadata__.encoder(
        pd.Series(rows, dtype=object),
        reduced_rank=reduced_rank,
        drop_rows=[],
        encoder_state=state,
        model_spec=ModelSpec(formula=[], output="numpy"),
    )


def split_columns(name: str, values: Any, reduced_rank: bool = False) -> dict[str, Array]:
    """Split a transform's result into float columns, named as in formulaic's model matrix."""
    columns = as_columns(values)
    if not isinstance(columns, dict):
        return {name: np.asarray(unwrap_values(columns), float)}
    metadata = FactorValues(columns).__formulaic_metadata__
    fields: dict[Hashable, Any] = dict(columns)
    if reduced_rank and metadata.spans_intercept:
        del fields[metadata.drop_field]
        metadata = metadata.replace(reduced=True)
    result: dict[str, Array] = {}
    for field, column in fields.items():
        if not str(field).startswith("__"):
            result |= split_columns(metadata.get_format().format(name=name, field=field), column)
    return result
