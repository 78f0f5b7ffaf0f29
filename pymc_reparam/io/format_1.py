"""Migrate a file of format 1 to the content of the current format.

Format 1 holds the builder's arguments and presets, the table, and the centres and scales of every
design column. The terms are rebuilt from those stored columns, under the rules of that format, and
the table is not validated again: it was accepted when the model was fitted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_reparam._typing import Array
from pymc_reparam.data.table import Table, factorize_column
from pymc_reparam.formula.design import Design, DesignColumn
from pymc_reparam.formula.encoding import Encoding
from pymc_reparam.formula.factors import Factors
from pymc_reparam.formula.groups import Grouping, factorize_groups
from pymc_reparam.formula.parser import FormulaTerm, GroupTerm, Variable
from pymc_reparam.io.expressions import validate_expressions
from pymc_reparam.model.encoder import Encoder
from pymc_reparam.model.request import Request, validate_priors
from pymc_reparam.model.response import Response, validate_response
from pymc_reparam.posterior.reference import ReferenceGrid
from pymc_reparam.priors.prior import Prior

type Record = dict[str, Any]


def migrate_record(record: Record, arrays: xr.Dataset) -> dict[str, Any]:
    """Return the content that `save` currently writes for the model in a format-1 file."""
    if record["rows"]:
        return {"rows": True} | _migrate_with_rows(record, arrays)
    return {"rows": False} | _migrate_without_rows(record)


def _migrate_with_rows(record: Record, arrays: xr.Dataset) -> dict[str, Any]:
    def list_arrays(prefix: str) -> list[Array]:
        keys = takewhile(arrays.__contains__, (f"{prefix}_{index}" for index in count()))
        return [arrays[key].values for key in keys]

    request = _read_request(record["request"])
    table = _read_table(record["columns"], list_arrays("column"), record["dropped"])
    validate_expressions(request, table.columns)
    encoder = _create_encoder(request, table, record["designs"])
    return {
        "spec": {"request": request, "table": table, "encoder": encoder},
        "replaced_tables": [],
        "replaced_arrays": list_arrays("held"),
        "standardized_draws": {group: list_arrays(group) for group in record["drawn"]},
    }


def _migrate_without_rows(record: Record) -> dict[str, Any]:
    encoding = Encoding(
        _read_terms(record["terms"]),
        tuple(record["numeric"]),
        tuple(record["textual"]),
        record["categories"],
        _read_transform_state(record["moments"]),
    )
    response = _read_response(record["response"])
    encoder = Encoder(
        response=replace(response, outcome=Variable(response.outcome.text)),
        factors=Factors(record["factors"], record["max_order"]),
        design=Design(encoding, _read_columns(record["design"]), record["row_wise"]),
        groupings=(),
    )
    return {
        "description": record["description"],
        "encoder": encoder,
        "reference": ReferenceGrid(record["means"], record["levels"]),
        "groupings": record["groupings"],
        "withheld": record["withheld"],
        "unidentified_terms": np.array(record["loose_terms"]),
    }


def _create_encoder(request: Request, table: Table, designs: list[list[Record]]) -> Encoder:
    counts = request.response.read_row_metadata(table).counts
    levels = {
        name: [control, *(x for x in factorize_column(table.columns[name])[0] if x != control)]
        for name, control in request.control.items()
    }
    factors = Factors(levels, request.max_order)
    design = _create_design(request.terms, factors.recode_factors(table), counts, designs[0])
    terms_by_grouping: dict[frozenset[str], list[GroupTerm]] = {}
    for term in request.groups:
        terms_by_grouping.setdefault(frozenset(term.by), []).append(term)
    groupings = tuple(
        _create_grouping(terms, table, counts, columns)
        for terms, columns in zip(terms_by_grouping.values(), designs[1:], strict=True)
    )
    return Encoder(request.response, factors, design, groupings)


def _create_grouping(
    terms: Sequence[GroupTerm], table: Table, counts: Array, columns: list[Record]
) -> Grouping:
    """In format 1 the terms of a grouping are coded jointly, and centred even if independent."""
    term_index = {effect: index for index, term in enumerate(terms) for effect in term.terms}
    design = _create_design(list(term_index), table, counts, columns)
    blocks = tuple(
        term_index[column.term] if terms[term_index[column.term]].correlated else -1 - index
        for index, column in enumerate(design.columns)
    )
    return Grouping(terms[0].by, factorize_groups(terms[0].by, table)[0], design, blocks)


def _create_design(
    terms: Sequence[FormulaTerm], table: Table, counts: Array, records: list[Record]
) -> Design:
    encoding, _, products, is_row_wise = Encoding.fit_terms(terms, table, counts)
    columns = _read_columns(records)
    if [column.atoms for column in columns] != [atoms for _, atoms in products]:
        raise ValueError("its rows do not give the terms that it holds.")
    return Design(encoding, columns, is_row_wise)


def _read_table(records: list[Record], arrays: list[Array], dropped_count: int) -> Table:
    columns = {
        record["name"]: pd.Categorical.from_codes(values, record["levels"], record["ordered"])
        if "levels" in record
        else values
        for record, values in zip(records, arrays, strict=True)
    }
    # Levels of a declared categorical are taken as they are spelt.
    declared = frozenset(record["name"] for record in records if "levels" in record)
    return Table(columns, pd.RangeIndex(len(arrays[0])), dropped_count, declared)


def _read_request(record: Record) -> Request:
    priors, presets = (
        validate_priors({key: _read_prior(prior) for key, prior in record[layer].items()})
        for layer in ("priors", "presets")
    )
    return Request(
        title=record["title"],
        response=_read_response(record["response"]),
        terms=_read_terms(record["terms"]),
        groups=tuple(
            GroupTerm(tuple(by), _read_terms(terms), correlated)
            for by, terms, correlated in record["groups"]
        ),
        priors=priors,
        presets=presets,
        coordinates=record["coordinates"],
        missing=record["missing"],
        factors=tuple(record["control"]),
        control=record["control"],
        max_order=record["max_order"],
        robust=record["robust"],
    )


def _read_response(record: Record) -> Response:
    [[outcome]] = _read_terms([[record["outcome"]]])
    roles = {role: record[role] for role in ("trials", "weights", "exposure", "offset")}
    return validate_response(Response(outcome, record["family"], event=record["event"], **roles))


def _read_prior(record: Record) -> Prior:
    parameters = {
        name: _read_prior(value) if isinstance(value, dict) else value
        for name, value in record["parameters"].items()
    }
    return Prior(record["name"], record["on"], **parameters)


def _read_terms(terms: Iterable[Any]) -> tuple[FormulaTerm, ...]:
    return tuple(tuple(Variable(str(text), bool(code)) for text, code in term) for term in terms)


def _read_columns(records: Iterable[Record]) -> tuple[DesignColumn, ...]:
    return tuple(
        DesignColumn(
            _read_terms([record["term"]])[0],
            tuple(record["atoms"]),
            tuple(record["centres"]),
            record["shift"],
            record["scale"],
        )
        for record in records
    )


def _read_transform_state(record: Any) -> Any:
    if isinstance(record, dict):
        return {key: _read_transform_state(value) for key, value in record["items"]}
    return np.array(record) if isinstance(record, list) else record
