"""The four builders. Each converts its arguments to a `Request` and passes it to `build_model`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from pymc_reparam import names
from pymc_reparam.data.table import get_column_names
from pymc_reparam.errors import create_unknown_name_error, format_values
from pymc_reparam.formula.factors import create_factorial_terms
from pymc_reparam.formula.parser import (
    GroupTerm,
    ParsedFormula,
    Variable,
    parse_formula,
    parse_predictors,
)
from pymc_reparam.model.build import build_model
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.model.request import Request, validate_priors
from pymc_reparam.model.response import ROLES, Response, validate_response
from pymc_reparam.model.strata import add_strata_terms
from pymc_reparam.priors.prior import Prior

_ARGUMENT_SYNONYMS = {
    **dict.fromkeys(["se", "sei", "sd", "sigma", "stderr", "std_error"], "standard_error"),
    **dict.fromkeys(["n", "size", "total"], "trials"),
    **dict.fromkeys(["freq", "frequency", "counts"], "weights"),
    **dict.fromkeys(["zi", "ziformula", "dispformula"], "formulas"),
    **dict.fromkeys(["dist", "distribution", "likelihood"], "family"),
    **dict.fromkeys(["cens", "censor", "censored", "censoring", "event_col", "observed"], "status"),
    **dict.fromkeys(["start", "tstart", "truncation", "entry_col"], "entry"),
    **dict.fromkeys(["time2", "right", "lod"], "upper"),
}
"""The names that other packages use, which string similarity would not match."""


class Options(TypedDict, total=False):
    """The keyword arguments of every builder, which `regression` documents."""

    priors: Mapping[str, Prior] | None
    coordinates: str
    trials: str | None
    exposure: str | None
    offset: str | None
    weights: str | None
    standard_error: str | None
    status: str | None
    upper: str | None
    entry: str | None
    strata: str | None
    link: str | None
    formulas: Mapping[str, str] | None
    event: Any
    missing: str


def regression(
    formula: str, data: Any, *, family: str = "gaussian", **options: Unpack[Options]
) -> ReparamModel:
    """Build a generalized linear model, with or without group terms and smooths.

    Parameters
    ----------
    formula
        In formulaic's language, plus ``(1 | g)``, ``(x | g)``, ``(x || g)``, ``(1 | a/b)`` and
        ``s(x)``.
    data
        A pandas or polars DataFrame, or a dict of arrays. It is never changed.
    family
        ``"gaussian"``, ``"student_t"``, ``"bernoulli"``, ``"binomial"``, ``"beta_binomial"``,
        ``"poisson"``, ``"negative_binomial"``, ``"ordinal"``, ``"categorical"``, ``"gamma"``,
        ``"beta"``, ``"zero_inflated_poisson"``, ``"zero_inflated_negative_binomial"``,
        ``"hurdle_poisson"``, ``"hurdle_negative_binomial"``, ``"hurdle_gamma"``,
        ``"hurdle_lognormal"``, ``"cox"``, ``"weibull"``, ``"exponential"`` or ``"lognormal"``.
    link : str, optional
        ``"logit"``, ``"probit"``, ``"cloglog"``, ``"log"`` or ``"identity"``, as the family allows.
    formulas : dict of str, optional
        A linear predictor for another parameter of the family, as in ``{"sigma": "~ arm"}``. Its
        coefficients are reported as ``<parameter>_beta``, on the log or logit scale.
    priors : dict of Prior, optional
        By term, order, ``"interactions"``, ``"coefficients"``, a parameter of the family such as
        ``"sigma"``, ``"<parameter>_beta"``, ``"sd_<group>"`` or ``"corr_<group>"``.
    coordinates : str, default "whitened"
        Or ``"raw"``, ``"centered"``, ``"standardized"`` or ``"qr"``. They change how fast the
        samplers mix, and never the posterior.
    trials, exposure, offset, weights : str, optional
        Columns: binomial sizes, time at risk, a term with coefficient 1, and frequencies.
    standard_error : str, optional
        A column of known residual sds, for meta-analysis. The model then has no ``sigma``.
    status, upper, entry, strata : str, optional
        Columns: whether the event was observed or the time is right-censored; the upper end of an
        interval that starts at the outcome; the time of delayed entry; and the levels that each
        have their own baseline hazard.
    event : optional
        The value of a binary outcome, or of `status`, that counts as the event. It is needed unless
        the values are 0 and 1, booleans, or yes and no.
    missing : str, default "error"
        ``"drop"`` leaves out incomplete rows.

    Returns
    -------
    pymc.Model
        Its ``beta`` holds the coefficients in the units of the table.

    Examples
    --------
    >>> table = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]}
    >>> model = pr.regression("y ~ x", table)
    >>> list(model.coords["term"])
    ['Intercept', 'x']
    """
    parsed = _parse_model_formula(formula, data, options)
    return build_model(_create_request(formula, parsed, family, options), data)


def robust_regression(formula: str, data: Any, **options: Unpack[Options]) -> ReparamModel:
    """Build a Student-t regression with vague priors on the standardized scale.

    The intercept and a single slope are Normal(0, 10), sigma is Uniform(0.001, 1000), and nu is
    Exponential with mean 30.

    Parameters
    ----------
    formula, data, **options
        As in :func:`regression`.

    Returns
    -------
    pymc.Model
        With the results ``beta``, ``sigma`` and ``nu``.

    Examples
    --------
    >>> table = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 1.9, 3.4, 3.9, 5.2, 40.0]}
    >>> model = pr.robust_regression("y ~ x", table)
    >>> "nu" in model.named_vars
    True
    """
    presets = {
        "Intercept": Prior("Normal", "standardized", mu=0, sigma=10),
        "nu": Prior("Exponential", lam=1 / 30),
    }
    parsed = _parse_model_formula(formula, data, options)
    return build_model(
        _create_request(formula, parsed, "student_t", options, presets=presets, robust=True), data
    )


def factorial(
    data: Any,
    *,
    outcome: str,
    factors: Sequence[str],
    family: str = "bernoulli",
    covariates: Sequence[str] = (),
    cluster: str | Sequence[str] | None = None,
    control: Any = None,
    max_order: int | None = None,
    **options: Unpack[Options],
) -> ReparamModel:
    """Build the model of a factorial experiment, with each arm's contrast against control.

    Parameters
    ----------
    outcome, factors, covariates
        Column names. Covariates enter without interactions.
    cluster
        A column whose levels each get an intercept, or a list of such columns.
    control
        Each factor's control level, as a dict or as one value for all. Numbers, booleans, yes/no
        and ordered categoricals need none.
    max_order
        The highest order of interaction; 1 keeps the main effects only.
    data, family, **options
        As in :func:`regression`.

    Returns
    -------
    pymc.Model
        The contrasts are over the dimension ``arm`` and named after the link, such as ``lor``.

    Examples
    --------
    >>> cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "y": [14, 22, 26, 29], "n": [50] * 4}
    >>> model = pr.factorial(cells, outcome="y", trials="n", factors=["A", "B"])
    >>> list(model.coords["arm"])
    ['A', 'B', 'A+B']
    """
    design = (outcome, factors, covariates, cluster, control, max_order)
    return build_model(_create_factorial_request(*design, family, options, {}), data)


def hex_factor(
    data: Any,
    *,
    outcome: str,
    factors: Sequence[str],
    family: str = "bernoulli",
    covariates: Sequence[str] = (),
    cluster: str | Sequence[str] | None = None,
    control: Any = None,
    max_order: int | None = None,
    **options: Unpack[Options],
) -> ReparamModel:
    """Build a :func:`factorial` model with the exchangeable priors of Goldfeld's ED-LEAD study.

    The main effects share a Normal whose mean and sd are estimated, and so do the two-way
    interactions. Their scales are in log odds or log rates, and in outcome sds for a Gaussian or
    Student-t outcome. The intercept has the default prior of :func:`regression`.

    Parameters
    ----------
    data, outcome, factors, family, covariates, cluster, control, max_order, **options
        As in :func:`factorial`.

    Returns
    -------
    pymc.Model
        It also reports ``main_mu``, ``main_sigma``, ``two_way_mu`` and ``two_way_sigma``.

    Examples
    --------
    >>> trial = pr.simulate_cluster_trial({"A": -0.2, "B": -0.1}, clusters=16, random_seed=1)
    >>> model = pr.hex_factor(trial, outcome="Y", factors=["A", "B"], cluster="cluster")
    >>> "main_sigma" in model.named_vars
    True
    """
    exchangeable = Prior(
        "Normal", mu=Prior("Normal", mu=0, sigma=0.4), sigma=Prior("HalfStudentT", nu=3, sigma=0.3)
    )
    presets = {
        "main": exchangeable,
        "two_way": exchangeable,
        "interactions": Prior("Normal", mu=0, sigma=0.3),
    }
    for name in _list_column_names(cluster):
        presets[names.get_sd_name(names.sanitize_name(name))] = Prior(
            "HalfStudentT", nu=3, sigma=0.5
        )
    design = (outcome, factors, covariates, cluster, control, max_order)
    request = _create_factorial_request(*design, family, options, presets)
    return build_model(replace(request, presets_in_outcome_sds=True), data)


def _list_column_names(value: str | Sequence[str] | None) -> list[str]:
    columns = [value] if isinstance(value, str) else list(() if value is None else value)
    if not all(isinstance(name, str) for name in columns):
        raise TypeError(f"column names must be text, got {format_values(columns)}.")
    return columns


def _create_factorial_request(
    outcome: str,
    factors: Sequence[str],
    covariates: Sequence[str],
    cluster: str | Sequence[str] | None,
    control: Any,
    max_order: int | None,
    family: str,
    options: Options,
    presets: dict[str, Prior],
) -> Request:
    factors, covariates, clusters = map(_list_column_names, (factors, covariates, cluster))
    if not factors:
        raise ValueError("factors= needs at least one column; without any, use regression.")
    roles = [*_list_column_names([outcome]), *factors, *covariates, *clusters]
    if repeated := sorted({name for name in roles if roles.count(name) > 1}):
        raise ValueError(
            f"each column takes one role, but {format_values(repeated)} is given twice."
        )
    parsed = ParsedFormula(
        Variable(outcome),
        create_factorial_terms(factors, max_order)
        + tuple((Variable(name),) for name in covariates),
        tuple(GroupTerm((name,), ((),)) for name in clusters),
    )
    factor_terms = (
        " * ".join(factors) if max_order is None else f"({' + '.join(factors)})**{max_order}"
    )
    title = (
        f"{outcome} ~ {' + '.join([factor_terms, *covariates, *(f'(1 | {c})' for c in clusters)])}"
    )
    design = {"factors": tuple(factors), "control": control, "max_order": max_order}
    return _create_request(title, parsed, family, options, presets=presets, **design)


def _parse_model_formula(formula: str, data: Any, options: Options) -> ParsedFormula:
    """Parse `formula`, in which a dot is every column that has no other role."""
    assigned = {name for role in ROLES if isinstance(name := options.get(role), str)}
    columns = get_column_names(data, index=False)
    return parse_formula(formula, [name for name in columns if name not in assigned])


def _parse_parameter_formulas(formulas: Mapping[str, str] | None) -> dict[str, ParsedFormula]:
    if not isinstance(formulas, Mapping | None):
        raise TypeError(f"formulas must be a dict such as {{'sigma': '~ arm'}}, got {formulas!r}.")
    parsed = {}
    for name, formula in (formulas or {}).items():
        if not isinstance(formula, str):
            raise TypeError(f"formulas[{name!r}] must be text such as '~ arm', got {formula!r}.")
        left, separator, right = formula.partition("~")
        if not separator or left.strip() not in ("", name):
            raise ValueError(f"formulas[{name!r}] must have the form '~ arm', got {formula!r}.")
        parsed[name] = ParsedFormula(Variable(name), *parse_predictors(f"~{right}"))
    return parsed


def _validate_option_names(options: Options) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        if synonym := _ARGUMENT_SYNONYMS.get(name):
            raise TypeError(f"unknown argument {name!r}. Did you mean {synonym!r}?")
        raise TypeError(str(create_unknown_name_error("argument", name, Options.__annotations__)))


def _create_request(
    title: str, parsed: ParsedFormula, family: str, options: Options, **fields: Any
) -> Request:
    _validate_option_names(options)
    columns: Any = {role: options.get(role) for role in ROLES}
    formulas = _parse_parameter_formulas(options.get("formulas"))
    for name, formula in formulas.items():
        terms = [*formula.terms, *(term for group in formula.groups for term in group.terms)]
        if any(parsed.outcome in term for term in terms):
            raise ValueError(
                f"{parsed.outcome.text!r} is both the outcome and a predictor of {name}."
            )
    response = Response(
        parsed.outcome,
        family,
        options.get("event"),
        link_name=options.get("link"),
        formula_parameters=tuple(formulas),
        **columns,
    )
    request = Request(
        title=title,
        response=validate_response(response),
        formulas=formulas,
        terms=parsed.terms,
        groups=parsed.groups,
        priors=validate_priors(options.get("priors")),
        coordinates=options.get("coordinates", "whitened"),
        missing=options.get("missing", "error"),
        **fields,
    )
    return add_strata_terms(request)
