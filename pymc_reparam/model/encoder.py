"""What was learned from the training table, so that any other table is encoded the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table
from pymc_reparam.errors import format_values
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.factors import Factors
from pymc_reparam.formula.groups import Grouping
from pymc_reparam.formula.parser import MAX_COLUMNS, GroupTerm
from pymc_reparam.model.cells import Cells
from pymc_reparam.model.request import Request
from pymc_reparam.model.response import Response
from pymc_reparam.priors.hyperparameters import GroupPrior


@dataclass(frozen=True, kw_only=True)
class PrefixedGrouping(Grouping):
    """A grouping in the predictor of a parameter or of one category, and named after it."""

    parameter: str | None
    prefix: str

    @property
    def name(self) -> str:
        return names.sanitize_name(f"{self.prefix}_{super().name}")


@dataclass(frozen=True)
class Encoder:
    """Converts a table to `Rows`."""

    response: Response
    factors: Factors
    design: Design
    groupings: tuple[Grouping, ...]
    parameter_designs: Mapping[str, Design] = field(default_factory=dict)
    """The design of each parameter in ``formulas=``."""

    def get_design(self, parameter: str | None) -> Design:
        """Get the design of a predictor. One without its own formula shares the main design."""
        return self.parameter_designs.get(parameter or "", self.design)

    @property
    def group_parameters(self) -> tuple[str | None, ...]:
        """For each grouping, the parameter whose predictor it enters; None is the main one."""
        return tuple(getattr(grouping, "parameter", None) for grouping in self.groupings)

    @property
    def reported_terms(self) -> slice:
        """The columns of the main design whose coefficients are in ``beta``."""
        start = int(self.response.family.intercept_parameter is not None)
        return slice(start, -self.design.penalized_count or None)

    @cached_property
    def coefficient_slices(self) -> dict[str | None, slice]:
        """The parts of the coefficient vector: each predictor, then each vector parameter."""
        family, slices, start = self.response.family, {}, 0
        sizes = {name: len(self.get_design(name).names) for name in (None, *family.predictor_links)}
        sizes |= {name: vector.size for name, vector in family.vector_parameters.items()}
        for name, size in sizes.items():
            slices[name], start = slice(start, start + size), start + size
        return slices

    def list_columns(self, groupings: bool = True) -> list[str]:
        """List the columns that the linear predictors read, apart from offsets."""
        designs = (self.design, *self.parameter_designs.values())
        used = [name for design in designs for name in design.encoding.columns]
        for grouping in self.groupings * groupings:
            used += [*grouping.by, *grouping.design.encoding.columns]
        return list(dict.fromkeys(used))

    def build_fixed_design(self, table: Table, parameter: str | None = None) -> Array:
        """Build the standardized design matrix of a predictor."""
        return self.get_design(parameter).build_design(self.factors.recode_factors(table))

    def encode_rows(
        self, table: Table, response: Response, groupings: bool = True
    ) -> tuple[Rows, list[list[Any]]]:
        """Encode `table` as rows without an outcome, and list each grouping's new levels."""
        used = self.groupings * groupings
        encoded = [grouping.encode_levels(table) for grouping in used]
        rows = replace(
            response.read_row_metadata(table),
            design=self.build_fixed_design(table),
            levels=tuple(codes for codes, _ in encoded),
            group_designs=tuple(grouping.build_design(table) for grouping in used),
            parameter_designs={
                n: self.build_fixed_design(table, n) for n in self.parameter_designs
            },
            group_parameters=self.group_parameters * groupings,
        )
        return rows, [new_levels for _, new_levels in encoded]

    def encode_training_rows(self, table: Table) -> Rows:
        """Encode the table that was learned from, for which terms may read whole columns."""
        encoder = replace(
            self,
            design=replace(self.design, row_wise=True),
            groupings=tuple(
                replace(g, design=replace(g.design, row_wise=True)) for g in self.groupings
            ),
            parameter_designs={
                n: replace(design, row_wise=True) for n, design in self.parameter_designs.items()
            },
        )
        return self.response.attach_outcome(table, encoder.encode_rows(table, self.response)[0])

    @property
    def contrast_name(self) -> str | None:
        """The name of a factorial's contrasts against control; None for a regression."""
        return self.response.family.contrast_name if self.factors.levels else None

    def get_level_dim(self, grouping: Grouping) -> str:
        """Get the dimension of the levels: the grouping's name, unless that name is in use."""
        family = self.response.family
        used = {names.BETA, names.TERM, names.ARM, names.ROW, names.AXIS, family.contrast_name}
        used |= {"chain", "draw", "sample", *names.DATA.values(), *names.DESIGNS.values()}
        used |= {*family.parameters, *[names.CATEGORY] * bool(family.categories)}
        for name in family.formula_parameters:
            used |= {names.get_coefficients_name(name), names.get_term_dim(name)}
        for name, vector in family.vector_parameters.items():
            used |= {name, *vector.coords}
        return f"{grouping.name}_level" if grouping.name in used else grouping.name


def fit_encoder(request: Request, table: Table) -> tuple[Encoder, Rows, Cells]:
    """Learn the encoder from the training table, and encode that table."""
    rows = request.response.read_row_metadata(table)
    counts = rows.counts
    if not counts.any():
        columns = request.response.select_roles("trials", "weights").columns
        raise ValueError(f"every row has zero {format_values(columns)}.")
    response, rows = request.response.fit_outcome(table, rows)
    if response.family.intercept_parameter and "Intercept" in request.priors:
        # A stated prior must refer to an element that does not depend on the outcomes.
        response = replace(response, state={**response.state, "anchor": 0})
    family = response.family
    cells = Cells.from_table(request, table, counts)
    factors = Factors.fit_levels(request.factors, cells.table, request.control, request.max_order)
    design, matrix = Design.fit_terms(
        request.terms,
        factors.recode_factors(cells.table),
        cells.counts,
        balanced=factors.two_level_names,
    )
    if family.intercept_parameter and not design.has_intercept:
        raise ValueError(
            f"family={family.name!r} has {family.intercept_parameter} in place of an intercept, "
            f"so the formula cannot remove it. Delete '0 +' or '- 1'."
        )
    if family.predicts_hazard and not design.has_intercept:
        raise ValueError(
            f"the intercept of family={family.name!r} is the level of the baseline hazard, so the "
            f"formula cannot remove it. Delete '0 +' or '- 1'."
        )
    if len(family.category_predictors) * len(design.names) > MAX_COLUMNS:
        raise ValueError(
            f"{len(design.names):,} terms for each of {len(family.category_predictors)} categories "
            f"exceed the limit of {MAX_COLUMNS:,} coefficients. Merge categories or drop terms."
        )
    designs, matrices = {}, {}
    for name, formula in request.formulas.items():
        designs[name], matrices[name] = Design.fit_terms(
            formula.terms, factors.recode_factors(table), counts, balanced=factors.two_level_names
        )

    fitted = []
    for parameter, prefix in (family.category_predictors or {None: None}).items():
        fitted += _fit_groupings(request, request.groups, table, counts, parameter, prefix)
    for name, formula in request.formulas.items():
        fitted += _fit_groupings(request, formula.groups, table, counts, name, name)
    groupings, levels, group_designs = zip(*fitted) if fitted else ((), (), ())
    grouping_names = [grouping.name for grouping in groupings]
    if repeated := {name for name in grouping_names if grouping_names.count(name) > 1}:
        raise ValueError(f"two groupings are named {format_values(repeated)}; rename a column.")
    encoder = Encoder(response, factors, design, groupings, designs)
    rows = replace(
        rows,
        design=cells.expand_to_rows(matrix),
        levels=levels,
        group_designs=group_designs,
        parameter_designs=matrices,
        group_parameters=encoder.group_parameters,
    )
    return encoder, rows, cells


def _fit_groupings(
    request: Request,
    group_terms: Sequence[GroupTerm],
    table: Table,
    counts: Array,
    parameter: str | None,
    prefix: Any,
) -> list[tuple[Grouping, Array, Array]]:
    """Fit the groupings of one predictor, each with its level indices and its design."""
    terms_by_columns: dict[frozenset[str], list[GroupTerm]] = {}
    for term in group_terms:
        terms_by_columns.setdefault(frozenset(term.by), []).append(term)
    fitted = []
    for terms in terms_by_columns.values():
        name = names.sanitize_name(":".join(terms[0].by))
        keys = [name] * (parameter not in request.formulas)
        keys += [names.sanitize_name(f"{prefix}_{name}")] * (prefix is not None)
        is_centred = all(GroupPrior.is_centred(key, request.priors) for key in keys)
        grouping, levels, matrix = Grouping.fit_terms(terms, table, counts, is_centred)
        if prefix is not None:
            values = {item.name: getattr(grouping, item.name) for item in fields(grouping)}
            grouping = PrefixedGrouping(**values, parameter=parameter, prefix=str(prefix))
        fitted.append((grouping, levels, matrix))
    return fitted
