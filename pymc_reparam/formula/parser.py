"""Parse a formula into its outcome, fixed terms and group terms, as plain data."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from formulaic.errors import FormulaicError

from pymc_reparam._compat.formulaic import parse_syntax_tree, read_syntax_node
from pymc_reparam.formula.expression import QUOTED_TEXT, Variable, check_function_name, is_smooth

MAX_COLUMNS = 2048
_MAX_EXPANDED_TERMS = 4 * MAX_COLUMNS
"""Expansion stops here. It exceeds `MAX_COLUMNS` because terms may still be subtracted."""

type FormulaTerm = tuple[Variable, ...]
"""A product of variables. The empty product is the intercept."""


@dataclass(frozen=True)
class GroupTerm:
    """The effects `terms`, varying between the levels of the interaction of the columns `by`."""

    by: tuple[str, ...]
    terms: tuple[FormulaTerm, ...]
    correlated: bool = True


@dataclass(frozen=True)
class ParsedFormula:
    """The three parts of a formula."""

    outcome: Variable
    terms: tuple[FormulaTerm, ...]
    groups: tuple[GroupTerm, ...] = ()


def get_used_columns(terms: Iterable[FormulaTerm], available: Collection[Any]) -> list[str]:
    """Return the names of the columns that `terms` read, in order of first use."""
    variables = dict.fromkeys(chain.from_iterable(terms))
    return list(dict.fromkeys(name for x in variables for name in x.list_columns(available)))


def parse_formula(formula: str, columns: Iterable[Any] = ()) -> ParsedFormula:
    """Parse ``outcome ~ predictors``.

    Parameters
    ----------
    formula
        In formulaic's language, with lme4's group terms.
    columns
        The columns that ``.`` expands to, apart from the outcome and the groupings.

    Returns
    -------
    ParsedFormula
        Its terms are sorted by the number of variables.
    """
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x', not {type(formula).__name__}.")
    return _parse_formula(formula, tuple(columns) if "." in formula else ())


@lru_cache(maxsize=256)
def _parse_formula(formula: str, columns: tuple[Any, ...]) -> ParsedFormula:
    parser = _Parser(formula)
    sides = _split_top_level(parser.text, "~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise ValueError(f"formula {formula!r} must have the form 'outcome ~ predictors'.")
    outcome = parser.parse_outcome(sides[0])
    outcome_columns = outcome.list_columns(columns) if columns else []
    terms, groups = parser.parse_predictors(
        sides[1], [name for name in columns if name not in outcome_columns]
    )
    if any(outcome in term for term in chain(terms, *(group.terms for group in groups))):
        raise ValueError(f"{outcome.text!r} is both the outcome and a predictor.")
    return ParsedFormula(outcome, terms, groups)


def parse_predictors(
    formula: str, columns: Iterable[Any] = ()
) -> tuple[tuple[FormulaTerm, ...], tuple[GroupTerm, ...]]:
    """Parse ``~ predictors`` into its fixed terms and its group terms; the tilde is optional."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as '~ x', not {type(formula).__name__}.")
    parser = _Parser(formula)
    *left, right = _split_top_level(parser.text, "~")
    if len(left) > 1 or "".join(left).strip() or not right.strip():
        raise ValueError(f"formula {formula!r} must have the form '~ predictors'.")
    return parser.parse_predictors(right, list(columns))


def create_column_limit_error(cause: str) -> ValueError:
    """Create the error for a design with more than `MAX_COLUMNS` columns."""
    return ValueError(
        f"{cause}; the limit is {MAX_COLUMNS:,} columns. Keep the lower orders with max_order= "
        f"or (a + b + c)**2, and give a factor with many levels a group term, (1 | g)."
    )


def _iterate_with_depth(text: str) -> Iterator[tuple[int, str, int]]:
    """Yield the index, the character and the number of brackets that enclose it."""
    depth = 0
    for index, character in enumerate(text):
        depth -= character in ")]}"
        yield index, character, depth
        depth += character in "([{"


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` that is outside all brackets."""
    cuts = [i for i, x, depth in _iterate_with_depth(text) if x == separator and depth == 0]
    return [text[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(text)])]


def _format_term(term: FormulaTerm) -> str:
    return ":".join(variable.text for variable in term) or "1"


class _Parser:
    """Separates the group terms, and expands formulaic's syntax tree of each remaining part.

    Quoted names and strings are replaced by placeholders while the text is parsed, so that the
    brackets, quotes and operators inside them have no effect.
    """

    def __init__(self, formula: str) -> None:
        self.formula = formula
        self.originals: dict[str, str] = {}
        self.dot_columns: Sequence[Any] = ()
        self.text = QUOTED_TEXT.sub(self._create_placeholder, formula)

    def _create_placeholder(self, match: re.Match[str]) -> str:
        if match["string"]:
            try:
                original, quote = repr(ast.literal_eval(match["string"])), "'"
            except SyntaxError as error:
                raise ValueError(f"cannot read {match[0]} in the formula: {error}") from None
        else:
            original, quote = match[0], "`"
        placeholder = f"{quote}#{len(self.originals)}#{quote}"
        self.originals[placeholder] = original
        return placeholder

    def _restore_text(self, text: str) -> str:
        return re.sub(r"(['`])#\d+#\1", lambda x: self.originals.get(x[0], x[0]), text.strip())

    def parse_outcome(self, text: str) -> Variable:
        terms = [term for term in self._parse_terms(text) if term]
        if len(terms) != 1 or len(terms[0]) != 1 or len(_split_top_level(text, "-")) > 1:
            raise ValueError(
                f"formula {self.formula!r} must have one outcome on the left. Wrap arithmetic in "
                f"I(...), and pass the number of trials of a binomial outcome as trials=."
            )
        self._check_no_smooths(terms)
        return terms[0][0]

    def parse_predictors(
        self, text: str, columns: Sequence[Any]
    ) -> tuple[tuple[FormulaTerm, ...], tuple[GroupTerm, ...]]:
        fixed, groups = [], []
        for summand in _split_top_level(text, "+"):
            first, *subtracted = _split_top_level(summand, "-")
            if parts := self._split_group_term(first):
                groups += self._parse_group_term(first, parts)
                fixed += [f"-{'-'.join(subtracted)}"] if subtracted else []
            else:
                fixed.append(summand)
        grouping_columns = {name for group in groups for name in group.by}
        self.dot_columns = [name for name in columns if name not in grouping_columns]
        terms = self._parse_terms("+".join(fixed) or "1")
        if not terms:
            raise ValueError(
                f"formula {self.formula!r} has no fixed terms; keep at least the intercept."
            )
        products = [term for term in terms if len(term) > 1]
        self._check_no_smooths(chain(products, *(group.terms for group in groups)))
        return terms, tuple(groups)

    def _check_no_smooths(self, terms: Iterable[FormulaTerm]) -> None:
        for variable in filter(is_smooth, chain.from_iterable(terms)):
            raise ValueError(
                f"in formula {self.formula!r}, {variable.text!r} must be a predictor of its own, "
                f"outside interactions and group terms. For a curve in each level, write "
                f"s(x, by=g)."
            )

    def _split_group_term(self, text: str) -> list[str]:
        """Return the parts between the bars of `(effects | grouping)`, or [] for other text."""
        text = text.strip()
        outer = "".join(x for _, x, depth in _iterate_with_depth(text) if depth == 0)
        if outer != "()":
            return []
        parts = _split_top_level(text[1:-1], "|")
        return parts if len(parts) > 1 else self._split_group_term(text[1:-1])

    def _parse_group_term(self, text: str, parts: list[str]) -> list[GroupTerm]:
        effects = self._parse_terms(parts[0]) if parts[0].strip() else ()
        groupings = [term for term in self._parse_terms(parts[-1]) if term]
        has_code = any(variable.is_code for term in groupings for variable in term)
        if not effects or not groupings or parts[1:-1] not in ([], [""]) or has_code:
            raise ValueError(
                f"group term {self._restore_text(text)!r} must have the form (1 | g), (x | g), "
                f"(x || g) or (1 | a/b), with column names after the bar."
            )
        is_correlated = len(parts) == 2
        return [GroupTerm(tuple(x.text for x in by), effects, is_correlated) for by in groupings]

    def _parse_terms(self, text: str) -> tuple[FormulaTerm, ...]:
        self._check_syntax(text)
        try:
            tree = parse_syntax_tree(text)
        except (FormulaicError, SyntaxError) as error:
            # formulaic appends the source, which contains placeholders, after a blank line.
            reason = self._restore_text(str(error).partition("\n\n")[0])
            raise ValueError(
                f"cannot read {self._restore_text(text)!r} in the formula: {reason}"
            ) from None
        return tuple(sorted(self._expand_tree(tree), key=len))

    def _check_syntax(self, text: str) -> None:
        """Report misplaced bars, and R functions whose names Python cannot parse."""
        is_code: list[bool] = []
        for index, character in enumerate(text):
            if character in "([{":
                previous = text[index - 1 : index]
                is_code.append(character == "{" or bool(re.match(r"[\w)\]]", previous)))
            elif character in ")]}":
                del is_code[-1:]
            elif character == "|" and not any(is_code):
                _check_outcome_modifier(text[index:])
                raise ValueError(
                    f"a group term needs its own parentheses and is added with +, as in "
                    f"y ~ x + (1 | g); got {self._restore_text(text)!r}."
                )
        for name in re.findall(r"\b(as\.\w+)\(", text):
            check_function_name(name, self._restore_text(text))

    def _expand_tree(self, tree: Any) -> list[FormulaTerm]:
        """Return the distinct terms of a subtree, in formulaic's order."""
        node, summands = read_syntax_node(tree), []
        # A sum of thousands of columns would exceed the recursion limit.
        while node.kind == "operator" and node.text in ("+", "-") and len(node.operands) == 2:
            summands.append((node.text, node.operands[1]))
            node = read_syntax_node(node.operands[0])
        if node.kind == "operator":
            first = self._expand_operator(node.text, node.operands)
        else:
            first = [self._read_token(node.kind, node.text)]
        terms = {frozenset(term): term for term in first}
        for sign, summand in reversed(summands):
            operand = {frozenset(term): term for term in self._expand_tree(summand)}
            if sign == "+":
                terms |= {key: term for key, term in operand.items() if key not in terms}
            else:
                self._check_subtraction(list(operand.values()), terms)
                terms = {key: term for key, term in terms.items() if key not in operand}
        return list(terms.values())

    def _read_token(self, kind: str, text: str) -> FormulaTerm:
        if kind == "python":
            return (Variable(self._restore_text(text), is_code=True),)
        if kind == "name":
            original = self.originals.get(f"`{text}`")
            return (Variable(text if original is None else original[1:-1]),)
        if text != "1":
            raise ValueError(
                f"formula {self.formula!r} has the constant {self._restore_text(text)} outside "
                "a call. Wrap arithmetic in I(...), and put column names with symbols in backticks."
            )
        return ()

    def _expand_operator(self, symbol: str, operands: Sequence[Any]) -> list[FormulaTerm]:
        if symbol == ".":
            return self._expand_dot()
        left = self._expand_tree(operands[0])
        if symbol in ("+", "-"):
            return left if symbol == "+" else self._check_subtraction(left, ())
        if symbol in ("**", "^"):
            return self._expand_power(left, operands[1])
        if symbol not in (":", "*", "/", "in"):
            raise ValueError(f"formula {self.formula!r} has a misplaced {symbol!r}.")
        right = self._expand_tree(operands[1])
        if len(left) == len(right) == 1 and (shared := set(left[0]) & set(right[0])):
            raise self._create_power_error(min(shared).text)
        if symbol == ":":
            return self._multiply_terms(left, right)
        if symbol == "*":
            return _remove_duplicates(chain(left, right, self._multiply_terms(left, right)))
        outer, inner = (left, right) if symbol == "/" else (right, left)
        product = tuple(dict.fromkeys(chain.from_iterable(outer)))
        return _remove_duplicates(chain(outer, self._multiply_terms([product], inner)))

    def _expand_dot(self) -> list[FormulaTerm]:
        if not self.dot_columns:
            raise ValueError(f"in formula {self.formula!r}, '.' matches no column.")
        for name in self.dot_columns:
            if not isinstance(name, str):
                raise ValueError(f"'.' needs column names that are text, but one is {name!r}.")
        return [(Variable(name),) for name in self.dot_columns]

    def _expand_power(self, base: list[FormulaTerm], exponent_tree: Any) -> list[FormulaTerm]:
        exponent = read_syntax_node(exponent_tree)
        is_valid = exponent.kind == "value" and exponent.text.isdecimal() and int(exponent.text)
        if not is_valid or (len(base) == 1 and int(exponent.text) > 1):
            power = exponent.text if exponent.kind == "value" else "2"
            raise self._create_power_error(_format_term(base[0]) if base else "x", power)
        terms = base
        for _ in range(min(int(exponent.text), len(base)) - 1):
            terms = self._multiply_terms(terms, base)
        return terms

    def _multiply_terms(
        self, left: list[FormulaTerm], right: list[FormulaTerm]
    ) -> list[FormulaTerm]:
        terms: dict[frozenset[Variable], FormulaTerm] = {}
        for first in left:
            for second in right:
                term = tuple(dict.fromkeys(first + second))
                terms.setdefault(frozenset(term), term)
            if len(terms) > _MAX_EXPANDED_TERMS:
                raise create_column_limit_error(
                    f"formula {self.formula!r} has too many interactions"
                )
        return list(terms.values())

    def _create_power_error(self, base: str, exponent: str = "2") -> ValueError:
        return ValueError(
            f"in formula {self.formula!r}, the operators **, ^, * and : form interactions, so "
            f"they do not compute a power of {base!r}. Write I({base}**{exponent})."
        )

    def _check_subtraction(
        self, removed: list[FormulaTerm], present: Collection[frozenset[Variable]]
    ) -> list[FormulaTerm]:
        """Refuse `x - z` where `z` is not a term, because it was then meant as arithmetic."""
        if len(removed) == 1 and len(removed[0]) == 1 and frozenset(removed[0]) not in present:
            name = removed[0][0].text
            raise ValueError(
                f"formula {self.formula!r} removes the term {name!r}, which it does not contain. "
                f"Wrap arithmetic in I(...), as in I(x - {name})."
            )
        return []


def _remove_duplicates(terms: Iterable[FormulaTerm]) -> list[FormulaTerm]:
    distinct: dict[frozenset[Variable], FormulaTerm] = {}
    for term in terms:
        distinct.setdefault(frozenset(term), term)
    return list(distinct.values())


def _check_outcome_modifier(text: str) -> None:
    """Raise a ValueError if `text` starts with a modifier in brms syntax, such as ``| se(s)``."""
    arguments = {"cens": "status", "se": "standard_error", "trials": "trials", "weights": "weights"}
    if (call := re.match(r"\|\s*(\w+)\(", text)) and call[1] in arguments:
        raise ValueError(
            f"formulas have no '| {call[1]}()' after the outcome; "
            f"pass {arguments[call[1]]}='column'."
        )
