"""A grouping: its levels, and the effects that vary between them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.data.labels import (
    check_labels,
    get_similarity_key,
    match_levels,
    normalize_labels,
)
from pymc_reparam.data.table import Table, factorize_column
from pymc_reparam.errors import format_values
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.encoding import Encoding
from pymc_reparam.formula.parser import GroupTerm
from pymc_reparam.names import sanitize_name

MAX_EFFECTS = 10


@dataclass(frozen=True)
class Grouping:
    """All group terms that share the columns `by`."""

    by: tuple[str, ...]
    levels: list[Any]
    design: Design
    """The columns whose coefficients vary between the levels."""
    blocks: tuple[int, ...]
    """The covariance block of each effect. Effects in different blocks are independent."""

    @classmethod
    def fit_terms(
        cls, terms: Sequence[GroupTerm], table: Table, counts: Array, centre: bool
    ) -> tuple[Grouping, Array, Array]:
        """Estimate the levels and the design of group terms with the same `by`.

        Parameters
        ----------
        terms, table, counts
            The group terms, the training table, and the number of individuals in each row.
        centre
            Whether the priors of correlated effects refer to centred variables.

        Returns
        -------
        grouping : Grouping
        codes : ndarray
            The level index of each row.
        matrix : ndarray
            The standardized design of the effects.
        """
        by, name = terms[0].by, ":".join(terms[0].by)
        for column in by:
            table.validate_labels(column)
        levels, codes = factorize_groups(by, table)
        if len(levels) < 2:
            raise ValueError(
                f"grouping {name!r} has the single level {levels[0]!r}, so there is no variation "
                f"between groups to estimate; remove the group term."
            )
        effect_counts = Counter(frozenset(effect) for term in terms for effect in term.terms)
        if max(effect_counts.values()) > 1:
            raise ValueError(
                f"grouping {name!r} is given the same effect twice. Write a second term without "
                f"its intercept, as in (1 | g) + (0 + x | g)."
            )
        design, matrix, term_indices = _fit_design(name, terms, table, counts, centre)
        blocks = tuple(i if terms[i].correlated else -1 - j for j, i in enumerate(term_indices))
        return cls(by, levels, design, blocks), codes.astype(np.int64), matrix

    @property
    def name(self) -> str:
        """The name used in variables and dimensions."""
        return sanitize_name(":".join(self.by))

    @property
    def names(self) -> list[str]:
        """The label of each effect."""
        return self.design.names

    @property
    def size(self) -> int:
        """The number of effects of each level."""
        return len(self.blocks)

    @property
    def is_scalar(self) -> bool:
        """Whether this is a plain (1 | g), whose results have no dimension of effects."""
        return self.size == 1 and self.design.has_intercept

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pairs of effects whose correlation is a parameter."""
        all_pairs = combinations(range(self.size), 2)
        return [(i, j) for i, j in all_pairs if self.blocks[i] == self.blocks[j]]

    def build_design(self, table: Table) -> Array:
        """Build the standardized columns that multiply the effects of each row's level."""
        return self.design.build_design(table)

    def build_prior_precision(self, design_factor: Array) -> Array:
        """Build the precision factor of one level's effects, at unit sds and no correlation."""
        return np.eye(self.size)

    def encode_levels(self, table: Table) -> tuple[Array, list[Any]]:
        """Return each row's level index, and the new levels, indexed after the known ones."""
        levels, codes = factorize_groups(self.by, table)
        indices = np.array(match_levels(levels, self.levels))
        is_new = indices < 0
        new_labels = normalize_labels([levels[i] for i in np.flatnonzero(is_new)])
        new_levels = list(dict.fromkeys(new_labels))
        if new_levels:
            self._validate_new_levels(
                new_levels, table.take_rows(is_new[codes]).merge_equivalent_labels()
            )
            indices[is_new] = len(self.levels) + np.array(match_levels(new_labels, new_levels))
        return indices[codes], new_levels

    def _validate_new_levels(self, new_levels: list[Any], new_rows: Table) -> None:
        """Refuse missing-value markers, and other spellings or types of a known level."""
        is_declared = all(name in new_rows.declared for name in self.by)
        known = {self._get_similarity_key(level): level for level in self.levels}
        for level in new_levels:
            similar = known.get(self._get_similarity_key(level))
            if similar is not None and not (is_declared and _differ_in_case(level, similar)):
                raise ValueError(
                    f"grouping {self.name!r} has the level {level!r}, but the training table has "
                    f"{similar!r}. Use the same spelling and type, or a distinct label for a new "
                    f"group."
                )
        for name in self.by:
            column = new_rows.columns[name]
            if isinstance(column, pd.Categorical) and name not in new_rows.declared:
                check_labels(name, column.remove_unused_categories().categories.tolist())

    def _get_similarity_key(self, level: Any) -> tuple[Any, ...]:
        keys: list[Any] = [get_similarity_key(part) for part in str(level).split(":")]
        for index, key in enumerate(keys):
            # The identifier "007" becomes 7 when a file is read without dtype=.
            with suppress(ValueError):
                keys[index] = int(key.removesuffix(".0"))
        return tuple(keys)


def _differ_in_case(first: Any, second: Any) -> bool:
    return isinstance(first, str) and isinstance(second, str) and first.lower() == second.lower()


def _fit_design(
    name: str, terms: Sequence[GroupTerm], table: Table, counts: Array, centre: bool
) -> tuple[Design, Array, list[int]]:
    """Return the design of all effects, its matrix, and the index of each column's group term.

    Each term is coded separately, so (0 + f | g) has one effect for each level of f. Only
    correlated effects are centred, because centring would correlate independent ones.
    """

    def check_effect_count(count: int) -> None:
        if count > MAX_EFFECTS:
            effects = [":".join(x.text for x in e) for term in terms for e in term.terms if e]
            raise ValueError(
                f"grouping {name!r} has at least {count:,} effects, from "
                f"{format_values(effects, 3)}; the limit is {MAX_EFFECTS}. For a factor f, write "
                f"(1 | g/f) in place of (f | g)."
            )

    term_index = {effect: i for i, term in enumerate(terms) for effect in term.terms}
    designs, matrices = [], []
    for term in terms:
        is_centred = centre and term.correlated
        design, matrix = Design.fit_terms(
            term.terms, table, counts, centre=is_centred, check_column_count=check_effect_count
        )
        designs.append(design)
        matrices.append(matrix)
    if len(designs) > 1:
        columns = [column for design in designs for column in design.columns]
        check_effect_count(len(columns))
        order = sorted(range(len(columns)), key=lambda j: len(columns[j].atoms))
        design = Design(
            Encoding.merge_encodings([design.encoding for design in designs]),
            tuple(columns[j] for j in order),
            all(design.row_wise for design in designs),
        )
        matrix = np.asfortranarray(np.hstack(matrices)[:, order])
    return design, matrix, [term_index[column.term] for column in design.columns]


def factorize_groups(by: Sequence[str], table: Table) -> tuple[list[Any], Array]:
    """Return the labels of the combinations of the columns `by`, and each row's index."""
    labels, codes = factorize_column(table.columns[by[0]])
    if len(by) > 1:
        labels = [_escape_label(label) for label in labels]
    for name in by[1:]:
        inner_labels, inner_codes = factorize_column(table.columns[name])
        inner_labels, count = [_escape_label(label) for label in inner_labels], len(inner_labels)
        codes, cells = pd.factorize(codes.astype(np.int64) * count + inner_codes, sort=True)
        labels = [f"{labels[x // count]}:{inner_labels[x % count]}" for x in cells.tolist()]
    return labels, codes


def _escape_label(level: Any) -> str:
    """Add parentheses that distinguish the combinations ("a:b", "c") and ("a", "b:c")."""
    return f"({level})" if ":" in str(level) else str(level)
