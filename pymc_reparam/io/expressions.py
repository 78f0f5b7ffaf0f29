"""The allowlist of formula expressions in a file. Formulaic evaluates them as Python."""

import ast
from collections.abc import Collection, Iterable
from typing import Any

from pymc_reparam.errors import format_values
from pymc_reparam.formula.encoding import Encoding
from pymc_reparam.formula.parser import Variable
from pymc_reparam.io.codec import find_instances

SPLINES = ("bs", "cr", "cs", "cc")
MOMENT_TRANSFORMS = ("center", "scale", "standardize", "poly")
ORDER_STATISTICS = ("median", "quantile", "min", "max")
AGGREGATES = ("mean", "std", *ORDER_STATISTICS)
"""Allowed as methods of a column and as functions of NumPy."""

_NUMPY = "log log1p log2 log10 exp expm1 sqrt cbrt square power abs sign floor ceil round sin cos"
_NUMPY += " tan tanh arcsin arcsinh arctan minimum maximum clip where isin"
_CODINGS = ["Treatment", "Sum", "Helmert", "Diff", "Poly"]
_CODINGS += [f"contr.{name.lower()}" for name in _CODINGS]
FUNCTIONS = (
    *("I", "C", "Q", "s", "log", "log2", "log10", "exp", "exp2", "abs"),
    *MOMENT_TRANSFORMS,
    *SPLINES,
    *_CODINGS,
    *(f"np.{name}" for name in (*_NUMPY.split(), *AGGREGATES)),
)
_CONSTANTS = ("np.pi", "np.e", *_CODINGS)
_COMPOUND_NODES = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple)
_OPERATOR_NODES = (ast.operator, ast.unaryop, ast.cmpop, ast.Load)


def find_expressions(value: Any) -> list[Variable]:
    """Return the distinct variables in `value`, at any depth, that are Python code."""
    return list(dict.fromkeys(v for v in find_instances(value, Variable) if v.is_code))


def validate_expressions(value: Any, columns: Collection[str]) -> None:
    """Raise ValueError unless all code in `value` is allowlisted and reads only `columns`.

    An `Encoding` evaluates its terms with its own columns alone, and any other name would resolve
    to a builtin. Its terms are therefore also validated against those columns.
    """
    scopes = [(e.terms, e.columns) for e in find_instances(value, Encoding)]
    for scope, names in [(value, columns), *scopes]:
        for variable in find_expressions(scope):
            tree, aliases = variable.parse_code()
            readable = {*names, *(alias for alias, name in aliases.items() if name in names)}
            if (node := _find_unlisted_node(tree.body, readable)) is not None:
                raise ValueError(
                    f"a file cannot hold the expression {variable.text!r}, because of "
                    f"{ast.unparse(node)!r}: loading must run no code. Compute the column in the "
                    f"table, or use arithmetic and {format_values(FUNCTIONS, len(FUNCTIONS))}."
                )


def _find_unlisted_node(node: ast.AST, columns: Collection[str]) -> ast.AST | None:
    children: Iterable[ast.AST]
    match node:
        case ast.Call(function, arguments, keywords) if ast.unparse(function) in FUNCTIONS:
            children = [*arguments, *keywords]
        case ast.Call(ast.Attribute(receiver, method), arguments, []) if method in AGGREGATES:
            children = [receiver, *arguments]
        case ast.Call(function):
            return function
        case ast.keyword(str(name), value) if not name.startswith("_"):
            children = [value]
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _CONSTANTS:
            return None
        case ast.Name(name) if name in columns and not name.startswith("__"):
            return None
        # Formulaic interpolates a transform's call into source code without escaping quotes.
        case ast.Constant(str(text)) if set(text).isdisjoint("\"'`\\"):
            return None
        case ast.Constant(int() | float() | None):
            return None
        case _ if isinstance(node, _COMPOUND_NODES + _OPERATOR_NODES):
            children = ast.iter_child_nodes(node)
        case _:
            return node
    return next(filter(None, (_find_unlisted_node(child, columns) for child in children)), None)


def learns_data_values(variable: Variable) -> bool:
    """Return whether the state of `variable` has order statistics, such as a spline's knots."""
    for node in ast.walk(variable.parse_code()[0]):
        if isinstance(node, ast.Attribute) and node.attr in ORDER_STATISTICS:
            return True
        if isinstance(node, ast.Call) and ast.unparse(node.func) in SPLINES:
            given = {k.arg for k in node.keywords if ast.unparse(k.value) != "None"}
            is_stated = given >= {"knots", "lower_bound", "upper_bound"} and len(node.args) == 1
            if not is_stated or "constraints" in given:
                return True
    return False
