"""From a request and a table to the one object that defines the posterior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.aggregation import compress_rows, merge_identical_rows
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table, get_column_names, read_table
from pymc_reparam.errors import format_values
from pymc_reparam.families.family import Family
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.formula.parser import get_used_columns
from pymc_reparam.model.cells import Cells
from pymc_reparam.model.encoder import Encoder, fit_encoder
from pymc_reparam.model.identification import check_identification, depends_on_directions
from pymc_reparam.model.predictors import Predictor, compute_outcome_moments, create_predictors
from pymc_reparam.model.prior_resolution import resolve_priors
from pymc_reparam.model.request import Request
from pymc_reparam.priors.coefficients import CoefficientPrior, OutcomeScale
from pymc_reparam.priors.hyperparameters import GroupPrior, Hyperparameter


@dataclass(frozen=True)
class ModelSpec:
    """The data, the likelihood and the resolved priors of a model.

    Its coefficient vector holds the standardized coefficients of the main predictor, those of the
    other predictors, and the unconstrained vector parameters; see `Encoder.coefficient_slices`.
    """

    request: Request
    encoder: Encoder
    table: Table
    rows: Rows
    merged_rows: Rows
    """The distinct rows, weighted by their counts."""
    compressed_rows: Rows
    """The fewest rows with the same likelihood."""
    design_qr: DesignQR
    outcome_scale: OutcomeScale
    coefficients: CoefficientPrior
    """The prior of the whole coefficient vector."""
    hyperparameters: tuple[Hyperparameter, ...]
    group_priors: tuple[GroupPrior, ...]
    arm_contrasts: Array | None
    unidentified_directions: Array
    """The directions of the main predictor, as columns, that only the prior bounds."""
    notes: tuple[str, ...]

    @property
    def family(self) -> Family:
        return self.encoder.response.family

    @property
    def design(self) -> Design:
        return self.encoder.design

    @cached_property
    def predictors(self) -> dict[str | None, Predictor]:
        """The main predictor, under the key None, and then the others."""
        if not self.family.predictor_links:
            main = Predictor(
                None, self.family.link, self.design, self.design_qr, self.outcome_scale
            )
            return {None: main}
        moments = compute_outcome_moments(self.encoder, self.merged_rows)
        return create_predictors(self.encoder, self.merged_rows, self.design_qr, *moments)

    @property
    def has_single_predictor(self) -> bool:
        """Whether the coefficient vector holds only the coefficients of the main design."""
        return len(self.encoder.coefficient_slices) == 1

    @property
    def is_hierarchical(self) -> bool:
        return bool(self.group_priors) or bool(self.coefficients.get_prior_mask("nested").any())

    @property
    def is_separated(self) -> bool:
        null_space = self.design_qr.select_leading(self.design.fixed_count).null_space
        return self.unidentified_directions.shape[1] > null_space.shape[1]

    @property
    def prior_centre(self) -> Array:
        """The coefficient vector at which every prior is at its support point."""
        return self.coefficients.compute_centre()

    @property
    def baseline(self) -> Array:
        """An initial estimate of the coefficient vector if all slopes are zero."""
        parts = [predictor.scale.baseline for predictor in self.predictors.values()]
        parts += [v.compute_start(self.merged_rows) for v in self.family.vector_parameters.values()]
        return np.concatenate(parts)

    @property
    def least_squares(self) -> Array:
        """The baseline, with the least-squares fit as the coefficients of the main predictor."""
        coefficients, main = self.baseline, self.encoder.coefficient_slices[None]
        coefficients[main] = self.design_qr.solve_coefficients(self.design_qr.projection)
        coefficients[0] += self.outcome_scale.centre
        return coefficients

    @property
    def coefficient_labels(self) -> list[str]:
        """A label for each element of the coefficient vector."""
        family, labels = self.family, []
        for name, part in self.encoder.coefficient_slices.items():
            terms = self.encoder.get_design(name).names
            if name in family.vector_parameters:
                key = family.vector_parameters[name].prior_key
                terms = [f"{key}[{index}]" for index in range(part.stop - part.start)]
            elif name in family.category_predictors:
                terms = [f"{term}, {family.category_predictors[name]}" for term in terms]
            elif name is not None:
                terms = [f"{names.get_coefficients_name(name)}[{term}]" for term in terms]
            labels += terms
        return labels

    def get_predictor_prior(self, parameter: str | None = None) -> CoefficientPrior:
        """Get the prior of the coefficients of one predictor, by default the main one."""
        return self.coefficients.select_part(self.encoder.coefficient_slices[parameter])

    def split_coefficients(self, vector: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Split the coefficient vector into the main coefficients and the family's values."""
        if self.has_single_predictor:
            return vector, {}
        slices = self.encoder.coefficient_slices
        values = {
            names.get_standardized_coefficients_name(name): vector[slices[name]]
            for name in self.family.predictor_links
        }
        for name, parameter in self.family.vector_parameters.items():
            values[name] = parameter.constrain(vector[slices[name]])
        return vector[slices[None]], values


def create_spec(request: Request, data: Any, encoder: Encoder | None = None) -> ModelSpec:
    """Read and encode the table, and resolve the priors.

    With an `encoder`, `data` is the `Table` that it was learned from, and is not validated.
    """
    if encoder is None:
        table = _read_used_columns(request, data)
        encoder, rows, cells = fit_encoder(request, table)
    else:
        table, rows = data, encoder.encode_training_rows(data)
        cells = Cells(table, rows.counts)
    merged = merge_identical_rows(rows, cells.codes)
    centre, outcome_unit = compute_outcome_moments(encoder, merged)
    design_qr = DesignQR.from_rows(encoder.design, merged, centre)
    predictors = create_predictors(encoder, merged, design_qr, centre, outcome_unit)
    priors = resolve_priors(request, encoder, merged, predictors, outcome_unit)
    contrasts = None
    if request.factors:
        contrasts = encoder.factors.compute_arm_contrasts(encoder.design, table)
    family = encoder.response.family
    gram_factor = design_qr.compute_gram_factor(centre) if family.is_quadratic else None
    spec = ModelSpec(
        request=request,
        encoder=encoder,
        table=table,
        rows=rows,
        merged_rows=merged,
        compressed_rows=compress_rows(merged, family, gram_factor),
        design_qr=design_qr,
        outcome_scale=predictors[None].scale,
        coefficients=priors.coefficients,
        hyperparameters=priors.hyperparameters,
        group_priors=priors.group_priors,
        arm_contrasts=contrasts,
        unidentified_directions=np.empty((0, 0)),
        notes=(),
    )
    directions, notes = _identify_rows(spec, merged, design_qr, cells)
    return replace(spec, unidentified_directions=directions, notes=tuple(notes))


def find_unidentified_directions(
    spec: ModelSpec, table: Table | None, rows: Rows
) -> tuple[Array, list[str]]:
    """Compute `unidentified_directions` and `notes` for other rows than the training rows."""
    merged = merge_identical_rows(rows)
    design_qr = DesignQR.from_rows(spec.design, merged, spec.outcome_scale.centre)
    cells = None if table is None else Cells(table, rows.counts)
    return _identify_rows(spec, merged, design_qr, cells)


def _identify_rows(
    spec: ModelSpec, merged: Rows, design_qr: DesignQR, cells: Cells | None
) -> tuple[Array, list[str]]:
    directions, notes = check_identification(spec.encoder, spec.coefficients, merged, design_qr)
    if spec.arm_contrasts is not None:
        factors = spec.encoder.factors
        if cells is not None and (empty := factors.find_empty_arms(cells.table, cells.counts)):
            notes.insert(0, f"Empty cells: no rows are in the arms {format_values(empty)}.")
        is_affected = depends_on_directions(spec.arm_contrasts, directions)
        if affected := list(np.array(list(factors.arms))[1:][is_affected]):
            notes.append(f"The contrasts of the arms {format_values(affected)} rest on the prior.")
    return directions, notes


def _read_used_columns(request: Request, data: Any) -> Table:
    used = get_used_columns(request.list_terms(), set(get_column_names(data)))
    used += request.response.columns
    used += [name for group in request.list_groups() for name in group.by]
    table = read_table(data, used, request.missing, request.response.bound_columns)
    return table.merge_equivalent_labels()
