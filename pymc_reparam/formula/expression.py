"""Parse and evaluate the Python code in a formula, such as `log(x)` or `I(x > x.median())`.

A prediction must not depend on the other rows of its table. The syntax tree is therefore divided
into elementwise operations and the rest. A remaining subexpression that reduces the rows, such as
`x.median()`, is evaluated once on the training table and stored. One that returns a value for
each row, such as `x.rank()`, marks the expression as not row-wise.
"""

import ast
import builtins
import keyword
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sized
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from pymc_reparam._compat.formulaic import is_stateful_transform
from pymc_reparam.errors import create_unknown_name_error, format_values

QUOTED_TEXT = re.compile(
    r"""(?P<string>(?:\b[rR])?(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'))|`(?P<name>[^`]*)`"""
)
"""A string literal, or a column name in backticks."""

# formulaic's exp10 computes x**10.
_NAMESPACE: dict[str, Any] = {
    name: value
    for name, value in (vars(builtins) | TRANSFORMS).items()
    if name != "exp10" and not name.startswith("_")
}
SMOOTH_FUNCTION = "s"
"""It is not evaluated as code: `fit_smooths` reads its arguments."""
_MODULES = ("np", "contr")

_ALTERNATIVE_SPELLINGS = {
    "offset": "pass offset='column', or exposure='t' in place of offset(log(t))",
    "cbind": "write the events as the outcome, and pass trials='column'",
    "Surv": "write the time as the outcome, and pass status='column'",
    "censored": "write the time as the outcome, and pass status='column' or upper='column'",
    "strata": "pass strata='column'",
    **dict.fromkeys(["frailty", "cluster"], "write the group term (1 | g)"),
    "relevel": "write C(g, Treatment('reference'))",
    "interaction": "write a:b",
    "ifelse": "write np.where(condition, a, b)",
    "cut": "add a column computed with pd.cut",
    "exp10": "write I(10**x)",
    **dict.fromkeys(["te", "ti", "t2"], "write s(x) + s(z), or s(x, by=g)"),
    "ln": "write log(x)",
    **dict.fromkeys(["factor", "as.factor", "as_factor", "ordered", "c"], "write C(g)"),
    **dict.fromkeys(["ns", "rcs"], "write cr(x, df=4, constraints='center')"),
}
"""For functions of other formula languages, the equivalent here."""

_ELEMENTWISE_FUNCTIONS = {"abs", "round", "pow", "np.where", "np.clip", "np.isclose", "np.sinc"}
_STACKING_FUNCTIONS = {"np.select", "np.column_stack"}
_FIRST_ARGUMENT_FUNCTIONS = {
    *("I", "C", "hashed", "center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc"),
    *("np.round", "np.around", "np.isin", "np.digitize", "np.interp", "np.nan_to_num"),
    *("np.array", "np.asarray", "np.float64", "np.int64"),
}
"""Row-wise in their first argument; the other arguments are parameters."""
_ELEMENTWISE_METHODS = {
    *("abs", "round", "clip", "between", "where", "mask", "add", "sub", "mul", "div", "pow"),
    *("truediv", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge", "isna", "notna", "fillna"),
}
_RECEIVER_METHODS = {"astype", "isin", "map", "replace", "to_numpy"}
"""Row-wise in the object that they are called on; the arguments are parameters."""
_ORDER_ATTRIBUTES = {"cat", "between", "lt", "le", "gt", "ge", "min", "max"}


class Variable(NamedTuple):
    """The name of a column, or Python code that computes one or more columns."""

    text: str
    is_code: bool = False

    def parse_code(self, reserved: Collection[Any] = ()) -> tuple[ast.Expression, dict[str, str]]:
        """Return the syntax tree, and the column name of each identifier that replaces one.

        Identifiers are distinct from each other and from the column names in `reserved`.
        """
        quoted_names = [x["name"] for x in QUOTED_TEXT.finditer(self.text) if not x["string"]]
        identifiers = _create_identifiers([*reserved, *quoted_names]) if quoted_names else {}
        source = QUOTED_TEXT.sub(lambda x: x["string"] or f" {identifiers[x['name']]} ", self.text)
        aliases = {identifiers[name]: name for name in quoted_names}
        return ast.parse(source.strip(), mode="eval"), aliases

    def list_columns(self, available: Collection[Any]) -> list[str]:
        """Return the names of the columns that the variable reads, whether available or not."""
        if not self.is_code:
            return [self.text]
        return list(dict.fromkeys(compile_code(self, frozenset(available)).columns.values()))


class CompiledCode(NamedTuple):
    """The executable form of a `Variable`."""

    code: CodeType
    columns: dict[str, str]
    """The column name of each identifier."""
    categorical_columns: frozenset[str]
    """The columns whose level order matters: operands of `<` and first arguments of `C`."""
    factor_column: str | None
    """The column `g`, if the whole expression is `C(g, ...)`."""
    is_plain_factor: bool
    """Whether the whole expression is `C(g)`, without other arguments."""


def _create_identifiers(names: Collection[Any]) -> dict[str, str]:
    texts = sorted({name for name in names if isinstance(name, str)})
    candidates = {}
    for name in texts:
        characters = unicodedata.normalize("NFKC", name)
        candidate = "".join(c if f"_{c}".isidentifier() else "_" for c in characters)
        is_valid = candidate.isidentifier() and not keyword.iskeyword(candidate)
        candidates[name] = candidate if is_valid else f"_{candidate}"
    identifiers = {name: name for name in texts if candidates[name] == name}
    used = set(identifiers)
    for name in texts:
        if name not in identifiers:
            identifier = candidates[name]
            while identifier in used:
                identifier += "_"
            identifiers[name] = identifier
            used.add(identifier)
    return identifiers


@lru_cache(maxsize=1024)
def compile_code(variable: Variable, available: frozenset[Any]) -> CompiledCode:
    """Compile the code of `variable` for a table with the columns `available`."""
    try:
        tree, aliases = variable.parse_code(available)
        return _Compiler(variable.text, aliases, available).compile_tree(tree)
    except SyntaxError as error:
        raise ValueError(f"cannot read {variable.text!r} in the formula: {error.msg}.") from None


def _create_call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), list(arguments))


class _Compiler(ast.NodeTransformer):
    """Resolves names, and inserts the calls that store and reuse the training state."""

    def __init__(self, text: str, aliases: Mapping[str, str], available: Collection[Any]) -> None:
        self.text, self.available = text, available
        # Python normalizes identifiers, so the column "µg" is parsed as the identifier "μg".
        self.aliases = {
            unicodedata.normalize("NFKC", name): name
            for name in available
            if isinstance(name, str) and unicodedata.normalize("NFKC", name) not in available
        } | dict(aliases)
        self.columns: dict[str, str] = {}
        self.column_nodes: dict[ast.AST, str] = {}
        self.source: dict[ast.AST, str] = {}

    def compile_tree(self, tree: ast.Expression) -> CompiledCode:
        self.source = {x: ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.expr)}
        self._find_columns(tree)
        categorical_columns = frozenset(self._find_categorical_columns(tree))
        factor_column, is_plain_factor = None, False
        match tree.body:
            case ast.Call(ast.Name("C"), [first, *others], keywords):
                factor_column = self.column_nodes.get(first)
                is_plain_factor = factor_column is not None and not others and not keywords
        body = self.visit(self._isolate_state(tree.body))
        code = compile(ast.fix_missing_locations(ast.Expression(body)), "<formula>", "eval")
        return CompiledCode(code, self.columns, categorical_columns, factor_column, is_plain_factor)

    def _find_columns(self, tree: ast.Expression) -> None:
        nodes = list(ast.walk(tree))
        local_names = {x.arg for x in nodes if isinstance(x, ast.arg)}
        local_names |= {
            x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
        }
        function_nodes: set[ast.AST] = set()
        for node in nodes:
            match node:
                case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                    function_nodes.add(node.func)
                    self.column_nodes[node] = name
                case ast.Call(ast.Name(name)) if name not in local_names:
                    if name != SMOOTH_FUNCTION or node is not tree.body:
                        check_function_name(name, self.text)
                    function_nodes.add(node.func)
                case ast.Attribute(ast.Name(name), attribute):
                    dotted = f"{name}.{attribute}"
                    if dotted in self.available and name not in self.available:
                        self.column_nodes[node] = dotted
                        function_nodes.add(node.value)
                    elif name in _MODULES and hasattr(_NAMESPACE[name], attribute):
                        function_nodes.add(node.value)
                case ast.Name(name) if node not in function_nodes and name not in local_names:
                    column = self.aliases.get(name, name)
                    if column in self.available or name not in _NAMESPACE:
                        self.column_nodes[node] = column
        names = dict.fromkeys(self.column_nodes.values())
        self.columns = {f"_column_{i}": name for i, name in enumerate(names)}

    def _find_categorical_columns(self, tree: ast.AST) -> list[str]:
        operands: list[ast.AST] = []
        for node in ast.walk(tree):
            match node:
                case ast.Compare(left, operators, right) if not all(
                    isinstance(x, ast.Eq | ast.NotEq) for x in operators
                ):
                    operands += [left, *right]
                case ast.Attribute(value, attribute) if attribute in _ORDER_ATTRIBUTES:
                    operands.append(value)
                case ast.Call(ast.Name("C" | "I"), [value, *_]):
                    operands.append(value)
        return [self.column_nodes[node] for node in operands if node in self.column_nodes]

    def _reads_columns(self, node: ast.AST) -> bool:
        return any(child in self.column_nodes for child in ast.walk(node))

    def _isolate_state(self, node: ast.expr) -> ast.expr:
        """Return a row-valued `node` with every subexpression that is not elementwise wrapped."""
        isolate = self._isolate_state
        if node in self.column_nodes or isinstance(node, ast.Constant):
            return node
        if not self._reads_columns(node):
            return _create_call("_check_constant", node)
        match node:
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                node.left, node.right = isolate(left), isolate(right)
            case ast.UnaryOp(_, operand):
                node.operand = isolate(operand)
            case ast.Compare(left, [operator], [right]) if not isinstance(
                operator, ast.In | ast.NotIn
            ):
                node.left, node.comparators = isolate(left), [isolate(right)]
            case ast.Attribute(value, "values"):
                node.value = isolate(value)
            case ast.Attribute(ast.Attribute(value, "cat"), "codes") if value in self.column_nodes:
                pass
            case ast.Subscript(ast.Attribute(value, "str") as accessor, index):
                accessor.value, node.slice = isolate(value), self._isolate_parameter(index)
            case ast.Subscript(value, index) if self._selects_columns(value, index):
                node.value = isolate(value)
            case ast.Call() if self._isolate_call(node):
                pass
            case _:
                return self._isolate_parameter(node)
        return node

    def _selects_columns(self, value: ast.expr, index: ast.expr) -> bool:
        """Return whether `value[index]` keeps all rows of a matrix or of a spline basis."""
        if self._reads_columns(index):
            return False
        match value, index:
            case _, ast.Tuple([ast.Slice(None, None, None), _]):
                return True
            case ast.Call(ast.Name("bs" | "cr" | "cs" | "cc")), _:
                return True
        return False

    def _isolate_call(self, node: ast.Call) -> bool:
        """Wrap the arguments of `node` and return True, if the function is row-wise."""
        name, function = self.source[node.func], node.func
        isolate_first = isolate_other = self._isolate_parameter
        resolved = getattr(np, name[3:], None) if name.startswith("np.") else _NAMESPACE.get(name)
        if name in _ELEMENTWISE_FUNCTIONS or (
            isinstance(resolved, np.ufunc) and resolved.signature is None
        ):
            isolate_first = isolate_other = self._isolate_state
        elif name in _STACKING_FUNCTIONS:
            isolate_first = isolate_other = self._isolate_elements
        elif name in _FIRST_ARGUMENT_FUNCTIONS:
            isolate_first = self._isolate_state
        else:
            match function:
                case ast.Attribute(ast.Attribute(value, "str") as accessor, method):
                    if method in ("cat", "get_dummies"):
                        return False
                    accessor.value = self._isolate_state(value)
                case ast.Attribute(value, method) if self._reads_columns(value):
                    if method in _ELEMENTWISE_METHODS:
                        isolate_first = isolate_other = self._isolate_state
                    elif method not in _RECEIVER_METHODS and not (
                        method == "apply" and [type(x) for x in node.args] == [ast.Lambda]
                    ):
                        return False
                    function.value = self._isolate_state(value)
                case _:
                    return False
        node.args = [*map(isolate_first, node.args[:1]), *map(isolate_other, node.args[1:])]
        for argument in node.keywords:
            argument.value = isolate_other(argument.value)
        return True

    def _isolate_elements(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.List | ast.Tuple):
            node.elts = [self._isolate_state(element) for element in node.elts]
            return node
        return self._isolate_state(node)

    def _isolate_parameter(self, node: ast.expr) -> ast.expr:
        """Wrap `node` so that it is evaluated on the training table only."""
        if not self._reads_columns(node):
            return node
        key = ast.Constant(self.source[node])
        return _create_call("_get_stored", key, ast.Lambda(ast.arguments(), node))

    def visit(self, node: ast.AST) -> Any:
        if node in self.column_nodes:
            names = list(self.columns.values())
            return ast.Name(f"_column_{names.index(self.column_nodes[node])}")
        function = _NAMESPACE.get(self.source.get(getattr(node, "func", node), ""))
        node = self.generic_visit(node)
        match node:
            case ast.Call() if is_stateful_transform(function):
                state = _create_call("_get_state", ast.Constant(self.source[node]))
                node.keywords.append(ast.keyword("_state", state))
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() | ast.BitXor(), right):
                node.left, node.right = (_create_call("_to_boolean", x) for x in (left, right))
            case ast.UnaryOp(ast.Invert(), operand):
                node.operand = _create_call("_to_boolean", operand)
            case ast.Constant(str(text)) if node in self.source and not text.isascii():
                return _create_call("_normalize_text", node)
        return node


def is_smooth(variable: Variable) -> bool:
    """Return whether `variable` is a call of `s`, a penalized spline."""
    if not variable.is_code or not variable.text.startswith(f"{SMOOTH_FUNCTION}("):
        return False
    match variable.parse_code()[0].body:
        case ast.Call(ast.Name()):
            return True
    return False


def check_function_name(name: str, text: str) -> None:
    """Raise a ValueError that gives the supported spelling, if function `name` does not exist."""
    if name in _NAMESPACE:
        return
    if name == SMOOTH_FUNCTION:
        raise ValueError(f"in {text!r}, s(...) must be a term of its own, not part of other code.")
    alternative = _ALTERNATIVE_SPELLINGS.get(name)
    if alternative is None and callable(getattr(np, name, None)):
        alternative = f"write np.{name}(...)"
    if alternative is not None:
        raise ValueError(f"{text!r} calls {name}(), which formulas do not have; {alternative}.")
    functions = [name for name in TRANSFORMS if callable(_NAMESPACE.get(name))]
    raise create_unknown_name_error(f"function in {text!r}:", name, functions)


def _to_boolean(values: Any) -> Any:
    """Convert an operand of `&`, `|`, `^` or `~`; boolean columns are stored as floats."""
    array = np.asarray(values)
    if array.dtype != bool and (is_invalid := ~np.isin(array, (0, 1))).any():
        raise ValueError(
            f"the operands of &, |, ^ and ~ must be true or false, but one has the values "
            f"{format_values(pd.unique(array[is_invalid]), 3)}. Put each comparison in "
            f"parentheses, as in (x > 0) & (z > 0). A power is written x**2"
        )
    return values.astype(bool) if isinstance(values, pd.Series) else array.astype(bool)


def evaluate_code(
    compiled: CompiledCode,
    columns: Mapping[str, pd.Series],
    row_count: int,
    state: dict[str, Any],
    normalize_text: Callable[[str], str],
) -> tuple[Any, bool]:
    """Evaluate compiled code.

    Parameters
    ----------
    compiled
        The result of `compile_code`.
    columns
        The columns that the code reads, each of length `row_count`.
    state
        Stored subexpressions and transform states by source text. Missing entries are added.
    normalize_text
        Maps a string literal to the Unicode form that the columns use.

    Returns
    -------
    values
        The value of the expression.
    is_row_wise : bool
        Whether, given `state`, the value for each row depends on that row alone.
    """
    is_row_wise = True

    def check_constant(value: Any) -> Any:
        nonlocal is_row_wise
        is_row_wise &= not _has_length(value, row_count)
        return value

    def get_stored(key: str, compute: Callable[[], Any]) -> Any:
        nonlocal is_row_wise
        if key not in state:
            value = compute()
            if _has_length(value, row_count) or callable(value):
                is_row_wise = False
                return value
            state[key] = value
        return state[key]

    namespace = _NAMESPACE | {
        "_to_boolean": _to_boolean,
        "_check_constant": check_constant,
        "_get_stored": get_stored,
        "_get_state": lambda key: state.setdefault(key, {}),
        "_normalize_text": normalize_text,
    }
    namespace |= {identifier: columns[name] for identifier, name in compiled.columns.items()}
    with np.errstate(all="ignore"):
        values = eval(compiled.code, namespace)
    return values, is_row_wise


def _has_length(value: Any, length: int) -> bool:
    if isinstance(value, Mapping):
        return any(_has_length(column, length) for column in value.values())
    if isinstance(value, str) or not isinstance(value, Sized) or getattr(value, "ndim", 1) == 0:
        return False
    return length in getattr(value, "shape", [len(value)])
