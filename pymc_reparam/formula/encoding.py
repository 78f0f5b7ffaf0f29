"""Evaluate the variables of a formula, and list the products that form its design columns."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_reparam._compat import formulaic
from pymc_reparam._typing import Array
from pymc_reparam.data.labels import (
    check_labels,
    check_text_is_not_numeric,
    match_levels,
    normalize_labels,
    normalize_level,
)
from pymc_reparam.data.table import (
    Column,
    Table,
    factorize_column,
    get_level_codes,
)
from pymc_reparam.errors import format_values
from pymc_reparam.formula.expression import CompiledCode, Variable, compile_code, evaluate_code
from pymc_reparam.formula.parser import (
    MAX_COLUMNS,
    FormulaTerm,
    create_column_limit_error,
    get_used_columns,
)

MAX_CELLS = 250_000_000


class Atom(NamedTuple):
    """One column of a variable: a number, an indicator, or one function of a basis."""

    values: Array
    """One value for each row or, if `codes` is given, for each level."""
    codes: Array | None = None
    """The level index of each row."""

    def expand_to_rows(self, values: Array | None = None) -> Array:
        """Return `values`, by default the atom's own, with one element for each row."""
        values = self.values if values is None else values
        return values if self.codes is None else values.take(self.codes)


type Product = tuple[FormulaTerm, tuple[str, ...]]
"""A design column: its term, and the names of the atoms that it multiplies."""

type ColumnCountCheck = Callable[[int], None]


class _EncodedVariable(NamedTuple):
    atoms: dict[str, Atom]
    reduced_atoms: dict[str, Atom] | None = None
    """The coding with one column fewer, if `atoms` span the intercept."""

    def get_atoms(self, reduced_rank: bool) -> dict[str, Atom]:
        return (self.reduced_atoms or {}) if reduced_rank else self.atoms


@dataclass(frozen=True)
class Encoding:
    """Terms, with the levels and transform states estimated from the training table."""

    terms: tuple[FormulaTerm, ...]
    numeric: tuple[str, ...]
    """The columns that held numbers or booleans."""
    textual: tuple[str, ...]
    """The columns that held labels."""
    categories: dict[str, list[Any]]
    """The levels of each categorical variable."""
    transform_state: dict[str, Any]
    """The states of transforms and the values of aggregates, by source text."""
    column_levels: dict[str, list[Any]] = field(default_factory=dict)
    """The levels of the textual columns that are operands in code."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that the terms read."""
        return self.numeric + self.textual

    @classmethod
    def fit_terms(
        cls,
        terms: Sequence[FormulaTerm],
        table: Table,
        counts: Array,
        check_column_count: ColumnCountCheck | None = None,
    ) -> FittedEncoding:
        """Estimate the encoding of `terms`, counting each row of `table` `counts` times.

        `check_column_count` is called with the number of design columns before any is allocated.
        """
        names = get_used_columns(terms, table.columns)
        textual = tuple(name for name in names if isinstance(table.columns[name], pd.Categorical))
        numeric = tuple(name for name in names if name not in textual)
        encoding = cls(tuple(terms), numeric, textual, {}, {})
        evaluator = _Evaluator(encoding, table, check_column_count)
        evaluator.validate_training_columns()
        variables = evaluator.encode_variables()
        if encoding.transform_state and (counts != 1).any():
            # Knots, scales and aggregates must not depend on how the rows were aggregated.
            check_design_size(counts.sum(), sum(len(x.atoms) for x in variables.values()))
            encoding = replace(encoding, transform_state={})
            copies = np.repeat(np.arange(len(table)), counts.astype(int))
            _Evaluator(replace(encoding, categories={}), table.take_rows(copies)).encode_variables()
            encoding.categories.clear()
            variables = _Evaluator(encoding, table).encode_variables()
        products, atoms = _list_products(terms, variables, len(table), check_column_count)
        return FittedEncoding(encoding, atoms, products, evaluator.is_row_wise)

    @classmethod
    def merge_encodings(cls, encodings: Sequence[Encoding]) -> Encoding:
        """Combine encodings that were fitted to the same table."""

        def merge_field(name: str) -> Any:
            values = [getattr(encoding, name) for encoding in encodings]
            if isinstance(values[0], dict):
                return dict(chain.from_iterable(value.items() for value in values))
            return tuple(dict.fromkeys(chain.from_iterable(values)))

        return cls(*map(merge_field, cls.__dataclass_fields__))

    def compute_atoms(self, table: Table, variables: FormulaTerm | None = None) -> dict[str, Atom]:
        """Evaluate the atoms of `variables`, by default all, with the training levels and state."""
        copy = replace(
            self,
            terms=self.terms if variables is None else (variables,),
            categories=dict(self.categories),
            transform_state=deepcopy(self.transform_state),
        )
        atoms: dict[str, Atom] = {}
        for variable in _Evaluator(copy, table).encode_variables().values():
            atoms |= variable.atoms | variable.get_atoms(reduced_rank=True)
        return atoms


class FittedEncoding(NamedTuple):
    """An `Encoding`, and its result on the training table."""

    encoding: Encoding
    atoms: dict[str, Atom]
    products: list[Product]
    """Sorted by the number of atoms, which makes every map between scales triangular."""
    is_row_wise: bool
    """Whether each row is encoded independently of the others, unlike with `x.rank()`."""


def _list_products(
    terms: Sequence[FormulaTerm],
    variables: Mapping[Variable, _EncodedVariable],
    row_count: int,
    check_column_count: ColumnCountCheck | None,
) -> tuple[list[Product], dict[str, Atom]]:
    terms, encoded = sorted(terms, key=len), list(variables.values())
    index = {variable: i for i, variable in enumerate(variables)}
    scoped_terms = formulaic.reduce_term_ranks(
        tuple(tuple(index[variable] for variable in term) for term in terms),
        frozenset(i for i, variable in enumerate(encoded) if variable.reduced_atoms is not None),
    )
    blocks = [
        (term, [encoded[i].get_atoms(reduced_rank) for i, reduced_rank in scoped_term])
        for term, scoped in zip(terms, scoped_terms)
        for scoped_term in scoped
    ]
    column_count = sum(prod(map(len, factors)) for _, factors in blocks)
    if check_column_count is not None:
        check_column_count(column_count)
    check_design_size(row_count, column_count)
    atoms: dict[str, Atom] = {}
    products: list[Product] = []
    for term, factors in blocks:
        for name, atom in chain.from_iterable(factor.items() for factor in factors):
            if atoms.setdefault(name, atom) is not atom:
                raise ValueError(f"two terms share the name {name!r}; rename the column.")
        # The first factor varies fastest, as in R and formulaic.
        products += [(term, names[::-1]) for names in product(*reversed(factors))]
    return sorted(products, key=lambda item: len(item[1])), atoms


def fit_variable(variable: Variable, table: Table, counts: Array) -> Encoding | None:
    """Estimate the state of a computed column, such as `scale(y)`; None for a plain column."""
    return Encoding.fit_terms([(variable,)], table, counts).encoding if variable.is_code else None


def evaluate_variable(variable: Variable, table: Table, encoding: Encoding | None = None) -> Column:
    """Return one variable, such as an outcome, as a column.

    `encoding` is the result of `fit_variable` on the training table, which by default is `table`.
    """
    if not variable.is_code:
        table.check_not_temporal(variable.text)
        return table.columns[variable.text]
    if encoding is None:
        encoding = Encoding.fit_terms([(variable,)], table, np.ones(len(table))).encoding
    atoms = encoding.compute_atoms(table)
    if (levels := encoding.categories.get(variable.text)) is not None:
        codes, is_ordered = next(iter(atoms.values())).codes, not isinstance(levels[0], str)
        return pd.Categorical.from_codes(codes, levels, is_ordered)
    if len(atoms) != 1:
        raise ValueError(f"{variable.text!r} must give one column of numbers, not {len(atoms)}.")
    return next(iter(atoms.values())).expand_to_rows()


def check_row_wise(encoding: Encoding | None, table: Table) -> None:
    """Raise a ValueError if a result of `fit_variable` depends on the other rows of `table`."""
    if encoding is not None:
        evaluator = _Evaluator(deepcopy(encoding), table)
        evaluator.encode_variables()
        if not evaluator.is_row_wise:
            raise create_row_dependence_error()


def create_row_dependence_error() -> ValueError:
    """Create the error for applying code that is not elementwise to another table."""
    return ValueError(
        "the formula computes each row's value from the whole table, as x.rank() and lag(x) do, "
        "so it cannot be applied to other rows. Add the computed column to the table, or use "
        "center(x) or scale(x), and fit again."
    )


def check_design_size(rows: float, columns: int) -> None:
    """Raise a ValueError if a design matrix of this shape exceeds the size limits."""
    if columns > MAX_COLUMNS:
        raise create_column_limit_error(f"the design has {columns:,} columns")
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"the design has {int(rows):,} rows of {columns:,} columns; the limit is "
            f"{MAX_CELLS:,} cells. Merge equal rows and pass their counts as weights=."
        )


class _Evaluator:
    """Encodes variables on one table, and adds missing levels and states to the encoding."""

    def __init__(
        self, encoding: Encoding, table: Table, check_column_count: ColumnCountCheck | None = None
    ) -> None:
        self.encoding, self.table, self.check_column_count = encoding, table, check_column_count
        self.variables = list(dict.fromkeys(chain.from_iterable(encoding.terms)))
        self.available = frozenset(encoding.columns)
        self.is_row_wise = True

    def validate_training_columns(self) -> None:
        """Check the labels of the textual columns, and record those that code reads."""
        table, textual = self.table, self.encoding.textual
        for variable in self.variables:
            if variable.is_code:
                compiled = compile_code(variable, self.available)
                for name in set(compiled.columns.values()) - {compiled.factor_column}:
                    table.check_not_temporal(name)
                    if name in textual:
                        levels = table.ordered_levels.get(name)
                        levels = levels or factorize_column(table.columns[name])[0]
                        self.encoding.column_levels[name] = levels
            elif variable.text in textual:
                table.check_not_temporal(variable.text)
                if variable.text not in table.declared:
                    column = table.columns[variable.text]
                    check_text_is_not_numeric(variable.text, column, allow_labels=True)
        for name in textual:
            table.validate_labels(name)

    def encode_variables(self) -> dict[Variable, _EncodedVariable]:
        return {variable: self._encode_variable(variable) for variable in self.variables}

    def _encode_variable(self, variable: Variable) -> _EncodedVariable:
        text, table = variable.text, self.table
        if not variable.is_code:
            if text in self.encoding.textual:
                return self._encode_factor(text, table.columns[text])
            return _EncodedVariable({_format_atom_name(text): Atom(table.get_numbers(text))})
        compiled = compile_code(variable, self.available)
        if compiled.is_plain_factor:
            return self._encode_factor(text, table.columns[str(compiled.factor_column)])
        values = self._evaluate_code(text, compiled)
        unwrapped = formulaic.unwrap_values(values)
        if formulaic.has_contrasts(values):
            return self._encode_factor(text, self._convert_to_factor(text, unwrapped), values)
        if np.ndim(unwrapped) == 1 and _is_categorical(unwrapped):
            return self._encode_factor(text, self._convert_to_factor(text, unwrapped))
        atoms = self._create_numeric_atoms(formulaic.split_columns(text, values))
        if not formulaic.spans_intercept(values):
            return _EncodedVariable(atoms)
        retained = map(_format_atom_name, formulaic.split_columns(text, values, reduced_rank=True))
        return _EncodedVariable(atoms, {name: atoms[name] for name in retained})

    def _evaluate_code(self, text: str, compiled: CompiledCode) -> Any:
        names = compiled.columns.values()
        columns = {name: self._get_operand(name, compiled) for name in names}

        def normalize_text(literal: str) -> str:
            labels = [x for name in names for x in self.encoding.column_levels.get(name, ())]
            if compiled.factor_column in self.encoding.textual:
                factor = self.table.columns[compiled.factor_column]
                labels += self.encoding.categories.get(text) or factorize_column(factor)[0]
            [index] = match_levels([literal], labels)
            return literal if index < 0 else labels[index]

        state = self.encoding.transform_state
        try:
            values, is_row_wise = evaluate_code(
                compiled, columns, len(self.table), state, normalize_text
            )
        except MemoryError:
            raise
        except Exception as error:
            for name in set(names) & set(self.encoding.textual):
                column = pd.Categorical(self.table.columns[name])
                check_text_is_not_numeric(name, column, allow_labels=True)
            raise ValueError(f"cannot evaluate {text!r}: {type(error).__name__}: {error}") from None
        self.is_row_wise &= is_row_wise
        return values

    def _get_operand(self, name: str, compiled: CompiledCode) -> pd.Series:
        if name in self.encoding.numeric:
            return pd.Series(self.table.get_numbers(name), name=name)
        levels, codes = factorize_column(self.table.columns[name])
        is_categorical = name in compiled.categorical_columns
        if (known := self.encoding.column_levels.get(name)) is not None:
            if is_categorical:
                levels, codes = known, get_level_codes(name, self.table.columns[name], known)
            else:
                levels = self._match_operand_levels(name, levels, known)
        if is_categorical:
            categories = pd.Index(levels, dtype=object)
            return pd.Series(pd.Categorical.from_codes(codes, categories, ordered=True), name=name)
        return pd.Series(pd.Index(levels).take(codes), name=name)

    def _match_operand_levels(self, name: str, levels: list[Any], known: list[Any]) -> list[Any]:
        """Use the known form of each level. A new level is valid, unless it is a misspelling."""
        indices = match_levels(levels, known)
        new_levels = [level for level, index in zip(levels, indices) if index < 0]
        if new_levels and len({isinstance(x, str) for x in (*known, *new_levels)}) > 1:
            get_level_codes(name, self.table.columns[name], known)
        if new_levels and name not in self.table.declared:
            check_labels(name, [*known, *normalize_labels(new_levels)])
        return [level if index < 0 else known[index] for level, index in zip(levels, indices)]

    def _create_numeric_atoms(self, columns: Mapping[str, Array]) -> dict[str, Atom]:
        for name, values in columns.items():
            self._check_defined(name, ~np.isfinite(values))
        return {_format_atom_name(name): Atom(values) for name, values in columns.items()}

    def _check_defined(self, name: str, is_undefined: Array) -> None:
        if is_undefined.shape != (len(self.table),):
            raise ValueError(
                f"{name!r} must have one value for each of the {len(self.table):,} rows, but its "
                f"shape is {is_undefined.shape}."
            )
        if is_undefined.any():
            raise ValueError(
                f"{name!r} is undefined or infinite in {self.table.format_rows(is_undefined)}."
            )

    def _convert_to_factor(self, text: str, values: Any) -> pd.Categorical:
        if np.ndim(values) != 1:
            raise ValueError(f"{text!r} must have one value for each row.")
        column = pd.Categorical(values).remove_unused_categories()
        self._check_defined(text, np.asarray(column.isin([np.inf, -np.inf]) | column.isna()))
        return column

    def _encode_factor(self, text: str, column: Column, contrasts: Any = None) -> _EncodedVariable:
        """Code `column` with treatment contrasts, or with those of the `C` call `contrasts`."""
        if text not in self.encoding.categories:
            self.encoding.categories[text] = self._find_levels(text, column, contrasts)
        levels = self.encoding.categories[text]
        codes = get_level_codes(text, column, levels)

        def create_atoms(columns: Mapping[str, Array]) -> dict[str, Atom]:
            return {_format_atom_name(name): Atom(x, codes) for name, x in columns.items()}

        if contrasts is None:
            indicators = dict(zip(levels, np.eye(len(levels))))
            return _EncodedVariable(
                create_atoms({f"{text}[{level}]": indicators[level] for level in levels}),
                create_atoms({f"{text}[T.{level}]": indicators[level] for level in levels[1:]}),
            )
        with _report_contrast_errors(text):
            full, reduced = (
                create_atoms(formulaic.build_contrast_columns(text, contrasts, levels, is_reduced))
                for is_reduced in (False, True)
            )
        return _EncodedVariable(full, reduced if formulaic.spans_intercept(contrasts) else None)

    def _find_levels(self, text: str, column: Column, contrasts: Any) -> list[Any]:
        levels = factorize_column(column)[0]
        if self.check_column_count is not None:
            self.check_column_count(len(levels) - 1)
        if len(levels) > MAX_COLUMNS:
            raise create_column_limit_error(f"{text!r} has {len(levels):,} levels")
        if contrasts is not None:
            with _report_contrast_errors(text):
                declared = formulaic.get_contrast_levels(contrasts, levels)
            declared = [normalize_level(level) for level in declared]
            if omitted := [x for x, i in zip(levels, match_levels(levels, declared)) if i < 0]:
                raise ValueError(f"the levels= of {text!r} omit {format_values(omitted)}.")
            levels = declared
            if isinstance(column, pd.Categorical) and column.categories.dtype == bool:
                levels = [bool(level) for level in levels]
        if len(levels) < 2:
            raise ValueError(f"{text!r} has the single level {levels[0]!r}; remove the term.")
        return levels


@contextmanager
def _report_contrast_errors(text: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"cannot code the levels of {text!r}: {error}") from None


def _is_categorical(values: Any) -> bool:
    return pd.api.types.infer_dtype(values) in ("string", "categorical")


def _format_atom_name(name: str) -> str:
    """Write whole-number levels without ".0", and distinguish a column named "Intercept"."""
    if name.endswith(".0]"):
        name = re.sub(r"(?<=\d)\.0\]$", "]", name)
    return f"`{name}`" if name == "Intercept" else name
