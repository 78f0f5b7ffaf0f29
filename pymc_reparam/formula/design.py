"""The standardized design matrix, and the triangular maps to the other scales."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import prod

import numpy as np
from scipy.linalg import block_diag

from pymc_reparam._typing import Array
from pymc_reparam.data.table import Table
from pymc_reparam.errors import format_values
from pymc_reparam.formula.encoding import (
    Atom,
    ColumnCountCheck,
    Encoding,
    check_design_size,
    create_row_dependence_error,
)
from pymc_reparam.formula.parser import FormulaTerm
from pymc_reparam.formula.smooth import Smooth, fit_smooths
from pymc_reparam.formula.term import Term

ROUNDING = 16 * np.finfo(float).eps


@dataclass(frozen=True)
class DesignColumn:
    """The product over `atoms` of (atom - centre), minus `shift`, divided by `scale`."""

    term: FormulaTerm
    atoms: tuple[str, ...]
    centres: tuple[float, ...]
    shift: float
    scale: float

    @property
    def name(self) -> str:
        """The label of the column's coefficient."""
        return ":".join(self.atoms) or "Intercept"


@dataclass(frozen=True)
class Design:
    """An encoding, with the centres and scales that standardize each design column.

    The fixed effects come first, followed by the penalized columns of each smooth.
    """

    encoding: Encoding
    columns: tuple[DesignColumn, ...]
    row_wise: bool = True
    """Whether the encoding can be applied to other rows than the training rows."""
    smooths: tuple[Smooth, ...] = ()

    def __post_init__(self) -> None:
        if duplicates := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(
                f"two terms share the name {format_values(duplicates)}; rename the column."
            )

    @classmethod
    def fit_terms(
        cls,
        terms: Sequence[FormulaTerm],
        table: Table,
        counts: Array,
        *,
        balanced: Collection[str] = (),
        centre: bool = True,
        check_column_count: ColumnCountCheck | None = None,
    ) -> tuple[Design, Array]:
        """Estimate the encoding, centres and scales of `terms`.

        Parameters
        ----------
        terms, table
            The terms, and the training table.
        counts
            The number of individuals that each row represents.
        balanced
            The 0/1 columns whose centre and scale are 0.5 regardless of the data.
        centre
            Whether to centre the atoms. Without an intercept they are never centred.
        check_column_count
            Called with the number of columns before the matrix is allocated.

        Returns
        -------
        design : Design
        matrix : ndarray
            The standardized design matrix of `table`.
        """
        terms, smooths = fit_smooths(terms, table, counts)
        encoding, atoms, products, is_row_wise = Encoding.fit_terms(
            terms, table, counts, check_column_count
        )
        has_intercept = () in terms
        centre = centre and has_intercept
        moments = _compute_atom_moments(atoms, counts, balanced, centre, has_intercept)
        present = {frozenset(names) for _, names in products}
        columns = []
        for term, names in products:
            centres = tuple(moments[name][0] for name in names)
            shift, scale = 0.0, prod(moments[name][1] for name in names)
            # Centring the atoms of a product adds its lower-order terms, so all must be present.
            if centre and not present.issuperset(map(frozenset, _list_subsets(names))):
                values = np.asarray(prod(atoms[name].expand_to_rows() for name in names))
                centres = (0.0,) * len(names)
                shift, sd = compute_location_scale(values, counts)
                scale = scale if is_constant(values, counts) else sd
            columns.append(DesignColumn(term, names, centres, shift, scale))
        for smooth in smooths:
            columns += [DesignColumn(smooth.term, (x,), (0.0,), 0.0, 1.0) for x in smooth.names]
        check_design_size(len(table), len(columns))
        design = cls(encoding, tuple(columns), is_row_wise, smooths)
        return design, design._build_matrix(atoms, table)

    @property
    def penalized_count(self) -> int:
        """The number of columns of all smooths."""
        return sum(len(smooth.names) for smooth in self.smooths)

    @cached_property
    def fixed_count(self) -> int:
        """The number of columns that are not penalized."""
        return len(self.columns) - self.penalized_count

    @cached_property
    def fixed_effects(self) -> Design:
        """The design without its penalized columns."""
        if not self.smooths:
            return self
        return replace(self, columns=self.columns[: self.fixed_count], smooths=())

    @cached_property
    def penalized_terms(self) -> list[tuple[Term, slice]]:
        """Each term that follows the fixed effects, with its columns."""
        stops = self.fixed_count + np.cumsum([0, *(len(term.names) for term in self.smooths)])
        return list(zip(self.smooths, map(slice, stops.tolist(), stops[1:].tolist())))

    @cached_property
    def names(self) -> list[str]:
        """The label of each column."""
        return [column.name for column in self.columns]

    @cached_property
    def scales(self) -> Array:
        """The scale of each column."""
        return np.array([column.scale for column in self.columns])

    @property
    def has_intercept(self) -> bool:
        """Whether the first column is the intercept."""
        return not self.columns[0].atoms

    def build_design(self, table: Table) -> Array:
        """Build the design matrix of `table`, with the training centres and scales."""
        if not self.row_wise:
            raise create_row_dependence_error()
        return self._build_matrix(self.encoding.compute_atoms(table), table)

    def build_prior_precision(self, design_factor: Array) -> Array:
        """Build the triangular factor of the default prior precision, at unit scales.

        For the fixed effects it is that of the design, so that their prior is independent in any
        orthonormal basis. See `Term.build_prior_precision`.
        """
        blocks = [design_factor[: self.fixed_count, : self.fixed_count]]
        for term, part in self.penalized_terms:
            blocks.append(term.build_prior_precision(design_factor[part, part]))
        return block_diag(*blocks) if self.smooths else blocks[0]

    def _build_matrix(self, atoms: Mapping[str, Atom], table: Table) -> Array:
        matrix = np.empty((len(table), len(self.columns)), order="F")
        for term, part in self.penalized_terms:
            matrix[:, part] = term.build_design(table)
        for values, column in zip(matrix.T, self.fixed_effects.columns):
            factors = zip((atoms[name] for name in column.atoms), column.centres)
            if not column.atoms:
                values[:] = 1 / column.scale
            for index, (atom, centre) in enumerate(factors):
                centred = atom.values - centre
                if index:
                    values *= atom.expand_to_rows(centred)
                elif atom.codes is None:
                    np.multiply(centred, 1 / column.scale, out=values)
                else:
                    (centred * (1 / column.scale)).take(atom.codes, out=values, mode="clip")
            if column.shift:
                values -= column.shift / column.scale
        return matrix

    @cached_property
    def to_original(self) -> Array:
        """The upper triangular map from standardized coefficients to the original units."""
        index = {frozenset(column.atoms): j for j, column in enumerate(self.columns)}
        matrix = np.zeros((len(self.columns),) * 2)
        for j, column in enumerate(self.columns):
            centres = {a: centre for a, centre in zip(column.atoms, column.centres) if centre}
            for absorbed in _list_subsets(tuple(centres)):
                remaining = frozenset(column.atoms).difference(absorbed)
                matrix[index[remaining], j] += prod(-centres[atom] for atom in absorbed)
            matrix[0, j] -= column.shift
        return matrix / self.scales

    @cached_property
    def rounding_error(self) -> Array:
        """The bound on each standardized column's error from rounding in the input data."""
        return ROUNDING * np.array(
            [1 + abs(c.shift) / c.scale + self._get_max_relative_centre(c) for c in self.columns]
        )

    def _get_max_relative_centre(self, column: DesignColumn) -> float:
        scales = self._atom_scales
        pairs = zip(column.atoms, column.centres)
        return max((abs(centre) / scales[atom] for atom, centre in pairs if centre), default=0)

    @cached_property
    def _atom_scales(self) -> dict[str, float]:
        return {c.atoms[0]: c.scale for c in self.columns if len(c.atoms) == 1}


def _list_subsets(atoms: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [subset for size in range(len(atoms) + 1) for subset in combinations(atoms, size)]


def _compute_atom_moments(
    atoms: Mapping[str, Atom],
    counts: Array,
    balanced: Collection[str],
    centre: bool,
    has_intercept: bool,
) -> dict[str, tuple[float, float]]:
    """Return the centre and the scale of each atom; an inestimable atom is a ValueError."""
    moments, codes, level_counts = {}, None, counts
    for name, atom in atoms.items():
        if atom.codes is not codes:
            codes = atom.codes
            level_counts = counts if codes is None else np.bincount(codes, counts, len(atom.values))
        if is_constant(atom.values, level_counts):
            value = atom.values[level_counts > 0][0]
            if has_intercept or not value:
                raise ValueError(
                    f"{name!r} is constant at {value:.6g}, so its effect cannot be estimated; "
                    f"remove the term."
                )
        if name in balanced:
            moments[name] = (0.5, 0.5)
        else:
            moments[name] = compute_location_scale(atom.values, level_counts, centre)
    return moments


def is_constant(values: Array, counts: Array) -> bool:
    """Return whether the values with positive counts are equal up to rounding error."""
    counted = values if counts.all() else values[counts > 0]
    low, high = counted.min(), counted.max()
    return bool(high - low <= ROUNDING * max(-low, high))


def compute_location_scale(
    values: Array, counts: Array, centre: bool = True
) -> tuple[float, float]:
    """Return the mean and the sample sd or, without `centre`, zero and the root mean square."""
    total = counts.sum()
    if not centre:
        return 0.0, float(np.sqrt(counts @ values**2 / total))
    # Deviations from the first value avoid cancellation in a column whose mean is near 1e9.
    deviations = values - values[0]
    mean = counts @ deviations / total
    deviations -= mean
    return float(values[0] + mean), float(np.sqrt(counts @ deviations**2 / max(total - 1, 1)))
