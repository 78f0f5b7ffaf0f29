"""Penalized splines, `s(x)`, in their representation as a mixed model.

The basis is the thin plate regression spline of Wood (2003, JRSS B 65, 95-114), whose penalty is
the integrated squared second derivative. The null space of that penalty, a straight line, enters
the model as fixed effects. The other basis functions have coefficients with a Normal prior, whose
precision is the penalty divided by the square of a smoothing sd.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_reparam._typing import Array
from pymc_reparam.data.table import Table
from pymc_reparam.formula.encoding import Encoding, check_design_size
from pymc_reparam.formula.expression import Variable, is_smooth
from pymc_reparam.formula.parser import FormulaTerm

DEFAULT_BASIS_DIMENSION = 10
MAX_BASIS_DIMENSION = 100
_KNOTS_PER_BASIS_FUNCTION = 6
_MIN_GRID_INTERVALS = 64


@dataclass(frozen=True)
class SplineBasis:
    """Natural cubic splines, orthonormal over the training rows and orthogonal to a line."""

    centre: float
    scale: float
    knots: Array
    """In standardized units. They lie on a regular grid, so none is a value of the data."""
    values: Array
    """The value of each basis function, in columns, at each knot."""
    prior_sds: Array
    """The prior sd of each coefficient if the smoothing sd is 1. Their squares sum to 1."""

    @classmethod
    def fit_values(cls, distinct_values: Array, counts: Array, dimension: int) -> SplineBasis:
        """Fit `dimension` - 2 basis functions to sorted `distinct_values` with row `counts`."""
        weights = counts / counts.sum()
        centre = float(distinct_values[0] + weights @ (distinct_values - distinct_values[0]))
        scale = float(np.sqrt(weights @ (distinct_values - centre) ** 2))
        points = (distinct_values - centre) / scale
        knots, multiplicities = _snap_to_grid(points, _KNOTS_PER_BASIS_FUNCTION * dimension)
        values = _compute_thin_plate_basis(knots, multiplicities, dimension)

        # Both the penalty and the Gram matrix of the rows are diagonal in the resulting basis.
        design = _evaluate_natural_splines(knots, values, points)
        line = np.column_stack([np.ones(len(points)), points])
        trend = (line.T * weights) @ design
        residual = (design - line @ trend) * np.sqrt(weights)[:, None]
        _, sds, rotation = np.linalg.svd(np.linalg.qr(residual, mode="r"))
        is_resolved = sds > 1e-7 * sds[0]
        sds, rotation = sds[is_resolved], rotation[is_resolved]
        values = (values - trend[0] - np.outer(knots, trend[1])) @ rotation.T / sds
        values *= np.where(values[-1] < 0, -1, 1)
        return cls(centre, scale, knots, values, sds / np.linalg.norm(sds))

    def build_matrix(self, x: Array) -> Array:
        """Evaluate the basis functions, which are linear beyond the outermost knots."""
        return _evaluate_natural_splines(self.knots, self.values, (x - self.centre) / self.scale)


def _snap_to_grid(points: Array, knot_count: int) -> tuple[Array, Array]:
    """Round sorted `points` to the coarsest binary grid that leaves about `knot_count` knots."""
    spacing = 2.0 ** np.floor(np.log2((points[-1] - points[0]) / _MIN_GRID_INTERVALS))
    while True:
        knots, multiplicities = np.unique(np.round(points / spacing), return_counts=True)
        # Below this spacing the cubic kernel cannot distinguish two knots in double precision.
        if len(knots) >= min(knot_count, len(points)) or spacing < 1e-5:
            return knots * spacing, multiplicities
        spacing /= 2


def _compute_thin_plate_basis(knots: Array, multiplicities: Array, dimension: int) -> Array:
    """Return the values at `knots` of basis functions whose penalty matrix is the identity."""
    kernel, weights = np.abs(knots[:, None] - knots) ** 3, np.sqrt(multiplicities)
    eigenvalues, eigenvectors = np.linalg.eigh(kernel * np.outer(weights, weights))
    leading = np.argsort(-np.abs(eigenvalues))[:dimension]
    coefficients = eigenvectors[:, leading] * weights[:, None]
    # The spline is linear outside the knots if its coefficients are orthogonal to 1 and x.
    constraints = np.vstack([np.ones(len(knots)), knots]) @ coefficients
    feasible = np.linalg.svd(constraints)[2][2:].T
    penalties, rotation = np.linalg.eigh((feasible.T * eigenvalues[leading]) @ feasible)
    is_resolved = penalties > 1e-13 * penalties[-1]
    rotation = rotation[:, is_resolved] / np.sqrt(penalties[is_resolved])
    return kernel @ coefficients @ feasible @ rotation


def _evaluate_natural_splines(knots: Array, values: Array, points: Array) -> Array:
    spline = scipy.interpolate.CubicSpline(knots, values, bc_type="natural")
    inside = np.clip(points, knots[0], knots[-1])
    result, is_outside = spline(inside), points != inside
    result[is_outside] += (points - inside)[is_outside, None] * spline(inside[is_outside], 1)
    return result


@dataclass(frozen=True)
class Smooth:
    """The penalized part of one curve; `s(x, by=g)` has one for each level of `g`."""

    name: str
    """The label of the curve, such as ``s(x)`` or ``s(x):g[a]``."""
    shared_name: str
    """The label of all curves of the same call, such as ``s(x):g``."""
    term: FormulaTerm
    """The variable `x`, and the variable `by` if there is one."""
    encoding: Encoding
    basis: SplineBasis
    multiplier_atom: str | None = None
    """The atom of `by`. The curve is multiplied by `multiplier_line`, a line in that atom."""
    multiplier_line: tuple[float, float] = (0.0, 1.0)
    """An intercept and a slope."""

    @property
    def names(self) -> list[str]:
        """The label of each basis function."""
        return [f"{self.name}[{index}]" for index in range(len(self.basis.prior_sds))]

    def build_design(self, table: Table) -> Array:
        """Evaluate the basis functions at the rows of `table`."""
        atoms = self.encoding.compute_atoms(table, self.term[:1])
        [x] = (atom.values for atom in atoms.values())
        if self.multiplier_atom is None:
            return self.basis.build_matrix(x)
        intercept, slope = self.multiplier_line
        by = self.encoding.compute_atoms(table, self.term[1:])[self.multiplier_atom]
        multiplier = by.expand_to_rows(intercept + slope * by.values)
        design, rows = np.zeros((len(table), len(self.names))), np.flatnonzero(multiplier)
        design[rows] = self.basis.build_matrix(x[rows]) * multiplier[rows, None]
        return design

    def build_prior_precision(self, design_factor: Array) -> Array:
        """Build the square root of the penalty, scaled so that the curve has unit variance."""
        return np.diag(1 / self.basis.prior_sds)


class _SmoothCall(NamedTuple):
    text: str
    x: Variable
    by: Variable | None
    dimension: int | None


def fit_smooths(
    terms: Sequence[FormulaTerm], table: Table, counts: Array
) -> tuple[Sequence[FormulaTerm], tuple[Smooth, ...]]:
    """Replace each `s(...)` among `terms` by its unpenalized terms, and fit its penalized part.

    Parameters
    ----------
    terms, table, counts
        The terms, the training table, and the number of individuals in each row.

    Returns
    -------
    fixed_terms : sequence of FormulaTerm
    smooths : tuple of Smooth
    """
    if not any(map(is_smooth, chain.from_iterable(terms))):
        return terms, ()
    fixed_terms = {frozenset(term): term for term in terms if not any(map(is_smooth, term))}
    smooths: list[Smooth] = []
    for [variable] in (term for term in terms if any(map(is_smooth, term))):
        linear_terms, curves = _fit_call(_parse_call(variable, table), table, counts)
        for term in linear_terms:
            fixed_terms.setdefault(frozenset(term), term)
        smooths += curves
        check_design_size(len(table), sum(len(smooth.names) for smooth in smooths))
    return list(fixed_terms.values()), tuple(smooths)


def _parse_call(variable: Variable, table: Table) -> _SmoothCall:
    tree, aliases = variable.parse_code(table.columns)
    call, text = tree.body, variable.text
    assert isinstance(call, ast.Call)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if len(call.args) != 1 or not keywords.keys() <= {"k", "by"}:
        raise ValueError(
            f"{text!r} must have the form s(x), s(x, k=20) or s(x, by=g), with one predictor."
        )

    def create_variable(node: ast.expr) -> Variable:
        for name in ast.walk(node):
            if isinstance(name, ast.Name) and name.id in aliases:
                name.id = f"`{aliases[name.id]}`"
        code = Variable(ast.unparse(node), is_code=True)
        columns = code.list_columns(table.columns)
        is_column = isinstance(node, ast.Name) or columns == [code.text]
        return Variable(columns[0]) if columns and is_column else code

    dimension: Any = getattr(keywords["k"], "value", "") if "k" in keywords else None
    if "k" in keywords and not (type(dimension) is int and 3 <= dimension <= MAX_BASIS_DIMENSION):
        raise ValueError(
            f"in {text!r}, k must be a whole number from 3 to {MAX_BASIS_DIMENSION}, got "
            f"{ast.unparse(keywords['k'])}."
        )
    x, by = create_variable(call.args[0]), keywords.get("by")
    parsed = _SmoothCall(text, x, None if by is None else create_variable(by), dimension)
    if parsed.by == x:
        raise ValueError(f"in {text!r}, by= must differ from the predictor.")
    return parsed


def _fit_call(
    call: _SmoothCall, table: Table, counts: Array
) -> tuple[list[FormulaTerm], list[Smooth]]:
    x_encoding, atoms, *_ = Encoding.fit_terms([(call.x,)], table, counts)
    x_atom, *others = atoms.values()
    if others or x_atom.codes is not None:
        raise ValueError(
            f"in {call.text!r}, {call.x.text!r} must be one column of numbers. For the levels of "
            f"a factor, write (1 | g)."
        )
    basis, name = _fit_basis(call, x_atom.values, counts), f"s({call.x.text})"
    if call.by is None:
        return [(call.x,)], [Smooth(name, name, (call.x,), x_encoding, basis)]

    by_encoding, atoms, *_ = Encoding.fit_terms([(call.by,)], table, counts)
    encoding, term = Encoding.merge_encodings([x_encoding, by_encoding]), (call.x, call.by)
    (first_name, first_atom), *other_atoms = atoms.items()
    linear_terms: list[FormulaTerm] = [(call.x,), (call.by,), term]
    if first_atom.codes is not None:
        multipliers = {atom: (atom, (0.0, 1.0)) for atom in atoms}
    elif other_atoms:
        raise ValueError(f"in {call.text!r}, by= must be a factor or one column of numbers.")
    elif np.isin(first_atom.values, (0, 1)).all():
        # As a multiplier, an indicator would leave its reference level without a curve.
        multipliers = {
            f"{first_name}[0]": (first_name, (1.0, -1.0)),
            f"{first_name}[1]": (first_name, (0.0, 1.0)),
        }
    else:
        root_mean_square = np.sqrt(np.average(first_atom.values**2, weights=counts))
        multipliers = {first_name: (first_name, (0.0, float(1 / root_mean_square)))}
        linear_terms = linear_terms[1:]
    return linear_terms, [
        Smooth(f"{name}:{label}", f"{name}:{call.by.text}", term, encoding, basis, *multiplier)
        for label, multiplier in multipliers.items()
    ]


def _fit_basis(call: _SmoothCall, x: Array, counts: Array) -> SplineBasis:
    distinct_values, codes = np.unique(x[counts > 0], return_inverse=True)
    if len(distinct_values) < (call.dimension or 3):
        raise ValueError(
            f"{call.text!r} needs at least {call.dimension or 3} distinct values of "
            f"{call.x.text!r}, but it has {len(distinct_values)}. Lower k, or use the term "
            f"{call.x.text} or C({call.x.text})."
        )
    dimension = call.dimension or min(DEFAULT_BASIS_DIMENSION, len(distinct_values))
    check_design_size(len(x), dimension)
    return SplineBasis.fit_values(
        distinct_values, np.bincount(codes, counts[counts > 0]), dimension
    )
