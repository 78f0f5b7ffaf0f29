"""A fit without its rows: the fixed terms, and the draws of population-level parameters."""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.errors import format_values
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.encoding import Encoding
from pymc_reparam.formula.parser import FormulaTerm, Variable, get_used_columns
from pymc_reparam.formula.smooth import Smooth
from pymc_reparam.io.codec import find_instances
from pymc_reparam.io.expressions import (
    find_expressions,
    learns_data_values,
    validate_expressions,
)
from pymc_reparam.model.fitted_data import get_training_data
from pymc_reparam.model.identification import depends_on_directions
from pymc_reparam.model.reparam_model import get_parts
from pymc_reparam.posterior.describe import format_model_lines
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.reference import ReferenceGrid
from pymc_reparam.posterior.rowless import COEFFICIENTS, RowlessModel


def extract_content(draws: Draws) -> dict[str, Any]:
    """Return the plain data for `restore_model`, which holds no value of a single row."""
    model, encoder = draws.model, draws.model.encoder
    data = draws.find_data()
    if data is None or data.table is None:
        data = get_training_data(model)
    reference = ReferenceGrid.from_data(encoder, data.get_table(), data.rows.counts)
    group_columns = [name for grouping in encoder.groupings for name in grouping.by]
    if disclosed := [n for n in group_columns if n in reference.levels.keys() - reference.means]:
        raise ValueError(
            f"{format_values(disclosed)} is both a grouping and a fixed factor, so the terms would "
            f"disclose the group labels. Use a recoded copy of the column as the fixed factor."
        )
    # The outcome is never evaluated without rows, so its expression is stored as a label.
    outcome = Variable(encoder.response.outcome.text)
    designs = encoder.design, *encoder.parameter_designs.values()
    stored_encoder = replace(
        encoder,
        response=replace(encoder.response, outcome=outcome, outcome_encoding=None),
        design=_remove_data_values(encoder.design),
        groupings=(),
        parameter_designs={
            name: _remove_withheld_terms(_remove_data_values(design))
            for name, design in encoder.parameter_designs.items()
        },
    )
    # The directions themselves are computed from single rows, so only their terms are stored.
    unidentified = depends_on_directions(encoder.design.to_original, data.identification[0])
    content = {
        "description": "\n".join([*format_model_lines(model), "", "Saved without its rows."]),
        "encoder": stored_encoder,
        "reference": reference,
        "groupings": [grouping.name for grouping in encoder.groupings],
        "withheld": [v.text for v in find_expressions(designs) if learns_data_values(v)],
        "unidentified_terms": unidentified,
    }
    _validate_content(content)
    return content


def _remove_data_values(design: Design) -> Design:
    """Keep only the transform states that are moments of the data or stated in the formula."""
    moments = {
        source: state
        for source, state in design.encoding.transform_state.items()
        if not learns_data_values(Variable(source, is_code=True))
    }
    return replace(design, encoding=replace(design.encoding, transform_state=moments))


def _is_withheld(term: FormulaTerm) -> bool:
    return any(map(learns_data_values, find_expressions(term)))


def _find_kept_columns(design: Design) -> Array:
    withheld = {term for term in design.encoding.terms if _is_withheld(term)}
    return np.array([column.term not in withheld for column in design.columns])


def _remove_withheld_terms(design: Design) -> Design:
    terms = tuple(term for term in design.encoding.terms if not _is_withheld(term))
    columns = tuple(compress(design.columns, _find_kept_columns(design)))
    return replace(design, encoding=replace(design.encoding, terms=terms), columns=columns)


def _validate_content(content: dict[str, Any]) -> None:
    columns = [name for encoding in find_instances(content, Encoding) for name in encoding.columns]
    validate_expressions(content, columns)


def describe_content(content: dict[str, Any]) -> list[str]:
    """Return one line for each kind of statistic of the data in `content`."""
    reference = content["reference"]
    lines = ["the formula, the priors, the numbers of rows and groups, and each term's mean and sd"]
    if reference.means:
        lines.append(f"the means of {format_values(reference.means, 100)}")
    if reference.sample_proportions:
        lines.append(f"the level proportions of {format_values(reference.sample_proportions, 100)}")
    if reference.mean_exposure is not None:
        lines.append("the mean exposure")
    if calls := [call for e in find_instances(content, Encoding) for call in e.transform_state]:
        lines.append(f"the moments behind {format_values(calls, 100)}")
    if smooths := dict.fromkeys(x.shared_name for x in find_instances(content, Smooth)):
        lines.append(f"the knots of {format_values(smooths, 100)}, rounded to a grid")
    state = content["encoder"].response.state
    if categories := state.get("categories"):
        lines.append(f"the categories of the outcome: {format_values(categories)}")
    if knots := state.get("knots"):
        lines.append("the knots of the baseline hazard, which are means of several times")
        lines += ["the earliest entry time"] * any(stratum[0] for stratum in knots)
    return lines + [f"the levels of {n!r}: {format_values(x)}" for n, x in reference.levels.items()]


def select_population_draws(draws: Draws) -> xr.Dataset:
    """Copy the reported parameters and the standardized coefficients, without their attributes."""
    model, parts = draws.model, get_parts(draws.model)
    allowed = [names.BETA, model.encoder.contrast_name]
    allowed += [hyperparameter.name for hyperparameter in parts.spec.hyperparameters]
    allowed += [*parts.spec.family.vector_parameters]
    allowed += map(names.get_coefficients_name, model.encoder.parameter_designs)
    for grouping in model.encoder.groupings:
        allowed += [names.get_sd_name(grouping.name), names.get_corr_name(grouping.name)]
    variables = {}
    for name in allowed:
        if name is not None and name in parts.builder_names and name in draws.dataset:
            coords = {d: list(model.coords[d]) for d in model.named_vars_to_dims.get(name, ())}
            variables[name] = draws.to_dataarray(draws.get_flat_values(name), coords)
    family_values = draws.compute_family_values()
    for name, design in model.encoder.parameter_designs.items():
        key = names.get_standardized_coefficients_name(name)
        family_values[key] = family_values[key][:, _find_kept_columns(design)]
    unreported = {f"{name}__": x for name, x in family_values.items() if name not in variables}
    for name, values in (unreported | {COEFFICIENTS: draws.compute_coefficients()}).items():
        labels = {f"{name}dim": np.arange(values.shape[1])}
        if name == COEFFICIENTS and values.shape[1] == len(model.coords[names.TERM]):
            labels = {names.TERM: np.array(model.coords[names.TERM])}
        variables[name] = draws.to_dataarray(values, labels)
    return xr.Dataset(variables)


def restore_model(content: dict[str, Any]) -> RowlessModel:
    """Build a model whose encoder has every fixed term that needs no withheld state."""
    _validate_content(content)
    encoder = content["encoder"]
    design, encoding = encoder.design, encoder.design.encoding
    model = RowlessModel(coords={names.TERM: design.names[encoder.reported_terms]}, model=None)
    model.encoder = replace(encoder, design=_remove_withheld_terms(design))
    model.description, model.groupings = content["description"], content["groupings"]
    model.reference, model.withheld = content["reference"], content["withheld"]
    model.to_original, model.term_mask = design.to_original, _find_kept_columns(design)
    directions = np.linalg.inv(design.to_original)[model.term_mask][
        :, content["unidentified_terms"]
    ]
    model.unidentified_directions = directions[:, directions.any(axis=0)]
    model.withheld_columns = get_used_columns(
        filter(_is_withheld, encoding.terms), encoding.columns
    )
    return model
