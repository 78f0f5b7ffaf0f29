"""Find the coefficients that only the prior bounds, and refuse an improper posterior.

There are two causes: a design of deficient rank, and separation, where the likelihood increases
monotonically along some direction.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space
from scipy.special import expit

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.errors import format_values
from pymc_reparam.families.family import PredictorBounds
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.linalg.gram import compute_gram_factor
from pymc_reparam.model.encoder import Encoder
from pymc_reparam.priors.coefficients import CoefficientPrior

_MIN_WIDE_COLUMNS = 64


def depends_on_directions(contrasts: Array, directions: Array) -> Array:
    """Test which rows of `contrasts` change, beyond rounding, along any column of `directions`."""
    directions = directions / np.abs(directions).max(axis=0, initial=0)
    directions = np.where(np.abs(directions) > 1e-7, directions, 0)
    tolerance = 1e-6 * np.abs(contrasts) @ np.abs(directions)
    return (np.abs(contrasts @ directions) > tolerance).any(axis=1)


def check_identification(
    encoder: Encoder, prior: CoefficientPrior, rows: Rows, design_qr: DesignQR
) -> tuple[Array, list[str]]:
    """Find the unbounded directions of the main design, as columns, and describe each cause."""
    family = encoder.response.family
    informative = family.select_informative_rows(rows)
    if informative is not None:
        # A design of zeros, unlike no rows, keeps the decomposition defined.
        masked = replace(rows, design=rows.design * informative[:, None])
        design_qr = DesignQR.from_rows(encoder.design, masked, 0.0)
    checks = {}
    for name in (None, *family.predictor_links):
        design, matrix = encoder.get_design(name), rows.get_design(name)
        own_qr, label = design_qr, ""
        if name in family.formula_parameters:
            own_qr, label = (
                DesignQR.from_rows(design, replace(rows, design=matrix), 0.0),
                f" of {name}",
            )
        # A penalty bounds the other columns by design.
        size, start = design.fixed_count, encoder.coefficient_slices[name].start
        checks[name] = _PredictorCheck(
            design.fixed_effects,
            matrix[:, :size],
            own_qr.select_leading(size),
            prior.select_part(slice(start, start + size)),
            label,
        )

    directions = [checks[None].design_qr.null_space]
    notes = [note for check in checks.values() if (note := check.check_rank())]
    for bounds in family.find_predictor_bounds(rows):
        if bounds.parameter in checks and (found := checks[bounds.parameter].check_bounds(bounds)):
            notes.append(found[1])
            directions += [found[0]] * (bounds.parameter not in family.formula_parameters)
    stacked = np.pad(np.column_stack(directions), ((0, encoder.design.penalized_count), (0, 0)))
    return stacked, list(dict.fromkeys(notes + family.list_notes(rows)))


@dataclass(frozen=True)
class _PredictorCheck:
    design: Design
    matrix: Array
    design_qr: DesignQR
    prior: CoefficientPrior
    label: str

    def _format_terms(self, directions: Array) -> str:
        is_affected = depends_on_directions(self.design.to_original, directions)
        return format_values(np.array(self.design.names)[is_affected], 12) + self.label

    def _get_proper_rows(self) -> Array:
        """Get the linear combinations of the coefficients that have a proper prior."""
        combinations = self.prior.to_theta.matrix[~self.prior.get_prior_mask("is_flat")]
        return combinations / np.linalg.norm(combinations, axis=1, keepdims=True)

    def _orthonormalize_directions(self, directions: Array) -> Array:
        """Combine `directions` so that their fitted values are orthonormal."""
        _, lengths, right = np.linalg.svd(self.design_qr.factor @ directions, full_matrices=False)
        kept = slice(self.design_qr.rank)
        return directions @ right[kept].T / lengths[kept]

    def check_rank(self) -> str | None:
        """Describe the terms that the design cannot distinguish, if there are any."""
        null = self.design_qr.null_space
        if not null.size:
            return None
        _, lengths, right = np.linalg.svd(self._get_proper_rows() @ null)
        improper = null @ right[np.count_nonzero(lengths > 1e-9) :].T
        if improper.size:
            raise ValueError(
                f"the data cannot separate the terms {self._format_terms(improper)}, and their "
                f"priors are flat, so there is no proper posterior. Leave a term out, or give "
                f"them proper priors."
            )
        return f"The data cannot separate the terms {self._format_terms(null)}; the prior decides."

    def _is_fixed_by_two_sided_rows(self, bounds: PredictorBounds) -> bool:
        """Test whether every direction changes a row that is bounded on both sides."""
        is_two_sided = bounds.below & bounds.above
        if bounds.intervals is not None or is_two_sided.sum() < self.matrix.shape[1]:
            return False
        factor = compute_gram_factor([self.matrix], is_two_sided / is_two_sided.sum())
        return replace(self.design_qr, factor=factor).rank == self.matrix.shape[1]

    def check_bounds(self, bounds: PredictorBounds) -> tuple[Array, str] | None:
        """Find a direction of separation and describe it, if there is one."""
        # The general search costs several dense products, each cubic in a wide design's size.
        if self.matrix.shape[1] >= _MIN_WIDE_COLUMNS and self._is_fixed_by_two_sided_rows(bounds):
            return None
        basis = self._orthonormalize_directions(np.eye(len(self.design.names)))
        direction = find_separating_direction(self.matrix, bounds, basis)
        if direction is None:
            return None
        if self.prior.get_prior_mask("is_flat").any():
            flat_basis = self._orthonormalize_directions(null_space(self._get_proper_rows()))
            # The distances between thresholds always have a proper prior.
            fixed_bounds = replace(bounds, intervals=None)
            improper = find_separating_direction(self.matrix, fixed_bounds, flat_basis)
            if improper is not None:
                raise ValueError(
                    f"separation: the terms {self._format_terms(improper[:, None])} predict some "
                    f"outcomes perfectly. Under flat priors there is then no proper posterior; "
                    f"give them proper ones."
                )
        return direction, (
            f"Separation: the terms {self._format_terms(direction[:, None])} predict some outcomes "
            f"perfectly, so only the prior bounds them."
        )


def find_separating_direction(matrix: Array, bounds: PredictorBounds, basis: Array) -> Array | None:
    """Find a combination of `basis` that raises the density of some rows and lowers none."""
    if not basis.size or (bounds.below == bounds.above).all():
        return None
    # If a subset of the rows is not separated in any direction, neither is the whole table.
    intervals = bounds.intervals
    threshold_count = 0 if intervals is None else intervals.max()
    stride = len(matrix) // (50 * (basis.shape[1] + threshold_count) + 500)
    for step in [stride, 1] if stride > 1 else [1]:
        design = matrix[::step] @ basis
        below, above = bounds.below[::step], bounds.above[::step]
        signed = np.vstack([design[below], -design[above]])
        if intervals is not None:
            # The intercept represents the first threshold, and each other one gets a column.
            indicators, index = np.eye(threshold_count)[:, 1:], intervals[::step]
            columns = np.vstack([-indicators[index[below] - 1], indicators[index[above]]])
            signed = np.hstack([signed, columns])
        has_overlap, direction = _minimize_softplus(signed)
        if has_overlap:
            return None
    if not (signed @ direction > 0).all():
        from scipy.optimize import linprog

        total = signed.sum(axis=0)
        direction = linprog(-total, -signed, np.zeros(len(signed)), bounds=(-1, 1)).x
        if direction is None or total @ direction < 1e-6:
            return None
    return basis @ direction[: basis.shape[1]]


def _minimize_softplus(signed: Array) -> tuple[bool, Array]:
    """Run Newton's method on the sum of softplus(-signed @ d), to avoid a linear programme.

    A step that changes no row by 1 implies positive weights under which the rows sum to zero. By
    Stiemke's lemma no direction then separates them, which the first result reports.
    """
    direction = np.zeros(signed.shape[1])
    for _ in range(15):
        residuals = expit(-signed @ direction)
        if (residuals < 0.5).all():
            break
        hessian = (signed.T * (residuals * (1 - residuals))) @ signed
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        if eigenvalues[0] <= 1e-12 * eigenvalues[-1]:
            break
        step = eigenvectors @ (eigenvectors.T @ (signed.T @ residuals) / eigenvalues)
        if np.abs(signed @ step).max() < 0.5:
            return True, direction
        direction = direction + step
    return False, direction
