"""A text description of a model."""

from collections.abc import Iterable, Sequence

import numpy as np

from pymc_reparam import names
from pymc_reparam.errors import format_values
from pymc_reparam.families.censoring import Censored, describe_censoring
from pymc_reparam.model.compressed import has_training_rows
from pymc_reparam.model.fitted_data import find_current_data
from pymc_reparam.model.reparam_model import ReparamModel, get_encoder, get_parts
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.prior import CORRELATION, Prior, get_nested_name


class Description(str):
    """A string that is displayed without quotes, at a prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def describe(model: ReparamModel) -> str:
    """Describe the model: its rows, event and control levels, priors and coordinates.

    Parameters
    ----------
    model
        From a builder, or from :func:`load`.

    Returns
    -------
    str
        Several lines of text, which a prompt or a notebook displays without quotes.

    Examples
    --------
    >>> cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "y": [14, 22, 26, 29], "n": [50] * 4}
    >>> model = pr.factorial(cells, outcome="y", trials="n", factors=["A", "B"])
    >>> pr.describe(model).splitlines()[:3]
    ['y ~ A * B', 'Family: binomial, logit link', 'Rows: 4 used, standing for 200 individuals']
    """
    get_encoder(model)
    if model.description is not None:
        return Description(model.description)
    parts = get_parts(model)
    notes = list(parts.spec.notes)
    if not has_training_rows(parts):
        notes.append(
            f"The data were replaced by {len(parts.data.design.get_value(borrow=True)):,} other "
            f"rows. Centres, scales, priors and all of the above come from the first table."
        )
        if (data := find_current_data(model)).has_outcome:
            notes += [f"In a fit to the new table: {note}" for note in data.list_new_notes()]
    return Description("\n".join([*format_model_lines(model), *_format_section("Notes", notes)]))


def format_model_lines(model: ReparamModel) -> list[str]:
    """Format the lines that contain no statistics of the data but totals, means and sds."""
    parts = get_parts(model)
    spec = parts.spec
    added = [name for name in model.named_vars if name not in parts.builder_names]
    return [
        spec.request.title,
        f"Family: {spec.family.name}, {spec.family.link.name} link",
        *_describe_data(spec),
        f"Coordinates: {spec.request.coordinates} (they never change the posterior)",
        *[f"Your additions: {format_values(added, len(added))}"] * bool(added),
        *_format_section(
            "Priors",
            _align_columns([*_describe_coefficient_priors(spec), *_describe_hyperpriors(spec)]),
        ),
        *_describe_implied_defaults(spec),
    ]


def _format_section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", f"{title}:", *(f"  {line}" for line in lines)] if lines else []


def _align_columns(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = min(max((len(name) for name, _ in rows), default=0), 32)
    return [f"{name:<{width}}  {text}" for name, text in rows]


def _describe_data(spec: ModelSpec) -> Iterable[str]:
    response, table = spec.encoder.response, spec.table
    line = f"Rows: {len(table):,} used"
    if spec.design_qr.total_count != len(table):
        line += f", standing for {spec.design_qr.total_count:,.0f} individuals"
    yield line + f"; {table.dropped:,} dropped as incomplete" * bool(table.dropped)
    if response.event is not None:
        yield f"Event: {response.status or response.outcome.text} = {response.event!r}"
    if isinstance(spec.family, Censored):
        yield f"Outcomes: {describe_censoring(spec.rows)}"
    for role, column in response.role_columns.items():
        yield f"{role.replace('_', ' ').capitalize()}: {column}"
    if spec.family.categories is not None:
        yield f"Categories: {format_values(spec.family.categories, 20)}"
    for name, design in spec.encoder.parameter_designs.items():
        link = spec.family.predictor_links[name].name
        yield f"Terms of {name}, {link} link: {format_values(design.fixed_effects.names)}"
    for name, levels in spec.encoder.factors.levels.items():
        yield f"Factor {name}: control {levels[0]!r}, against {format_values(levels[1:])}"
    for name, levels in spec.design.encoding.categories.items():
        if name not in spec.encoder.factors.levels:
            yield f"Levels of {name}: {format_values(levels)}"
    for parameter in (None, *spec.encoder.parameter_designs):
        for smooth in spec.encoder.get_design(parameter).smooths:
            label = smooth.name if parameter is None else f"{smooth.name} of {parameter}"
            yield f"Smooth {label}: {len(smooth.names)} penalized basis functions and a line"
    for grouping in spec.encoder.groupings:
        effects = format_values(grouping.design.names, grouping.size)
        yield f"Grouping {grouping.name}: {len(grouping.levels):,} groups, which vary in {effects}"


def _describe_prior(key: str, prior: Prior, on: str, remark: str = "") -> Iterable[tuple[str, str]]:
    """Yield the line of a prior, and those of its nested priors."""
    nested = {name: get_nested_name(names.sanitize_name(key), name) for name in prior.nested}
    arguments = [
        f"{name}={nested.get(name) or _format_number(value)}"
        for name, value in prior.parameters.items()
    ]
    yield key, f"{prior.name}({', '.join(arguments)}) on the {on} scale{remark}"
    for name, inner in prior.nested.items():
        yield from _describe_prior(nested[name], inner, on)


def _format_number(value: float | tuple[float, ...]) -> str:
    return (
        f"[{', '.join(map(_format_number, value))}]" if isinstance(value, tuple) else f"{value:.6g}"
    )


def _get_default_remark(spec: ModelSpec, key: str) -> str:
    return "" if key in spec.request.priors else " (default)"


def _describe_coefficient_priors(spec: ModelSpec) -> Iterable[tuple[str, str]]:
    labels = spec.coefficient_labels
    for block in spec.coefficients.blocks:
        terms = [labels[j] for j in block.indices]
        covered = f", for {format_values(terms, 12)}"
        if block.key is None:
            yield "default", f"jointly Normal on the centred, orthonormal design{covered}"
        elif not block.is_smooth:
            remark = covered * (terms != [block.key]) + _get_default_remark(spec, block.key)
            yield from _describe_prior(block.key, block.prior, block.prior.on, remark)


def _describe_hyperpriors(spec: ModelSpec) -> Iterable[tuple[str, str]]:
    smooth_sds = {block.name for block in spec.coefficients.blocks if block.is_smooth}
    for scale in spec.hyperparameters:
        if scale.name in {*spec.family.parameters, *smooth_sds}:
            remark = f", in units of {scale.unit:.4g}" * (scale.unit != 1)
            remark += f", plus {scale.floor:.4g}" * bool(scale.floor)
            if scale.prior not in spec.request.priors.values() or scale.name not in smooth_sds:
                remark += _get_default_remark(spec, scale.name)
            yield from _describe_prior(scale.name, scale.prior, scale.prior.on, remark)
    for prior in spec.group_priors:
        sd, corr = names.get_sd_name(prior.grouping.name), names.get_corr_name(prior.grouping.name)
        yield names.get_effects_name(prior.grouping.name), f"Normal(mu=0, sigma={sd})"
        yield from _describe_prior(sd, prior.sd, prior.sd.on, _get_default_remark(spec, sd))
        if prior.grouping.pairs:
            lkj = Prior(CORRELATION, eta=prior.eta)
            yield from _describe_prior(corr, lkj, prior.sd.on, _get_default_remark(spec, corr))


def _describe_implied_defaults(spec: ModelSpec) -> list[str]:
    prior, design = spec.get_predictor_prior(), spec.design
    terms = [j for block in prior.blocks if block.key is None for j in block.indices]
    if not terms:
        return []
    from_theta = design.to_original @ np.linalg.inv(prior.to_theta.matrix)
    means, sds = (
        design.to_original @ prior.compute_centre(),
        np.linalg.norm(from_theta[:, terms], axis=1),
    )
    # Remove the rounding error of the inverse.
    means[np.abs(means) < 1e-10 * sds] = 0
    reported = design.names[spec.encoder.reported_terms]
    rows = [
        (design.names[j], f"mean {means[j]:.4g}, sd {sds[j]:.4g}")
        for j in terms
        if design.names[j] in reported
    ]
    if spec.family.category_predictors:
        given = f", for the category {spec.family.category_predictors[None]!r}"
    else:
        given = ""
    given += ", given the other terms" * (len(terms) < len(design.names))
    return _format_section(f"The default implies, in your units{given}", _align_columns(rows))
