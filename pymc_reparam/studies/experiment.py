"""The outcome model of a simulated trial: its factors, its family and its true values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.pytensorf import find_rng_nodes

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.errors import create_unknown_name_error, format_values, validate_count
from pymc_reparam.families.categories import CUTPOINTS, Categorical, Ordinal
from pymc_reparam.families.family import Family
from pymc_reparam.families.links import CLOGLOG, LOGIT, PROBIT, BoundedProbabilityLink
from pymc_reparam.families.registry import FAMILIES, get_family
from pymc_reparam.families.survival import SurvivalFamily
from pymc_reparam.graph.batched import create_point_function
from pymc_reparam.model.response import get_link
from pymc_reparam.studies.columns import CLUSTER, ENROLLED, OUTCOME, STATUS, TRIALS, TRUTH
from pymc_reparam.studies.follow_up import FollowUp

type Coefficients = Mapping[str, float | Sequence[float]]

_INTERCEPT = "Intercept"
_RESERVED_COLUMNS = (OUTCOME, CLUSTER, TRIALS)
_MAX_FACTORS = 12
_LATENT_VARIANCES = {LOGIT.name: np.pi**2 / 3, PROBIT.name: 1.0, CLOGLOG.name: np.pi**2 / 6}
_VARIANCE_DRAW_COUNT = 20_000


class Experiment:
    """A family and its linear predictor in each arm of a two-level factorial design.

    An arm or a term is an integer whose bit k is set if it has factor k. `beta` and `eta` have a
    row for each, and a column for each predictor: one, or one for each category after the first.
    """

    def __init__(
        self, coefficients: Coefficients, family: str, link: str | None, parameters: dict[str, Any]
    ) -> None:
        default = get_family(family)
        self.family = replace(default, link=get_link(default, link))
        self.parameters, self.follow_up = dict(parameters), None
        if isinstance(self.family, SurvivalFamily):
            given = [name for name in FollowUp.__annotations__ if name in parameters]
            self.follow_up = FollowUp(**{name: self.parameters.pop(name) for name in given})
        if self.family.predicts_hazard:
            self.parameters.setdefault("shape", 1.0)
        _validate_parameters(self.family, self.parameters)

        terms = _parse_terms(coefficients, self.family)
        self.factors = list(dict.fromkeys(name for term in terms for name in term))
        if not 0 < len(self.factors) <= _MAX_FACTORS:
            raise ValueError(
                f"coefficients names {len(self.factors)} factors, and 1 to {_MAX_FACTORS} can be "
                f"simulated. Write a factor without an effect as {{'A': 0}}."
            )
        self.arm_count = 2 ** len(self.factors)
        self.predictor_count = max(map(len, terms.values()))
        arms = np.arange(self.arm_count)
        self.beta, self.eta = np.zeros((2, self.arm_count, self.predictor_count))
        for term, value in terms.items():
            mask = self._get_bit_mask(term)
            self.beta[mask] = value
            self.eta[arms & mask == mask] += value
        if isinstance(self.family, Ordinal | Categorical):
            count = 1 + np.size(self.parameters.get(CUTPOINTS, self.beta[0]))
            state = {"categories": list(range(count)), "anchor": 0}
            self.family = replace(self.family, state=state)

    def simulate_table(
        self,
        arms: Array,
        rng: np.random.Generator,
        effects: Array | float = 0.0,
        leading_columns: Mapping[str, Array] | None = None,
        order_enrolment: Callable[[Array], Array] = np.asarray,
    ) -> pd.DataFrame:
        """Draw one row for each of `arms`, with `effects` added to its linear predictors.

        `order_enrolment` maps independent uniform draws to each row's fraction of the accrual.
        """
        table = dict(leading_columns or {})
        table |= {name: arms >> bit & 1 for bit, name in enumerate(self.factors)}
        if self.family.has_trials:
            table[TRIALS] = np.full(len(arms), self.parameters[TRIALS])
        table[OUTCOME] = self._draw_outcomes(self.eta[arms] + effects, rng)
        if self.follow_up is not None:
            fractions = order_enrolment(rng.random(len(arms)))
            table |= self.follow_up.censor_times(table[OUTCOME], fractions, rng)
        frame = pd.DataFrame(table, copy=False)
        frame.attrs[TRUTH] = self.compute_truth()
        return frame

    def compute_residual_variance(self) -> float:
        """Compute the variance of one outcome in the control arm, on the scale of the link."""
        family, eta = self.family, self.eta[0, 0]
        if family.predicts_hazard:
            return _LATENT_VARIANCES[CLOGLOG.name]
        if isinstance(family.link, BoundedProbabilityLink):
            self._validate_predictor(eta)
            return float(np.expm1(-eta) if family.link.name == "log" else eta * (1 - eta))
        if family.has_outcome_units:
            return self.parameters["sigma"] ** 2
        if family.is_continuous:
            predictors = np.full((_VARIANCE_DRAW_COUNT, 1), eta)
            draws = self._draw_outcomes(predictors, np.random.default_rng(0))
            return float(family.link.forward(draws[draws > 0]).var())
        if family.link.name in _LATENT_VARIANCES:
            return _LATENT_VARIANCES[family.link.name]
        return float(np.log1p(np.exp(-eta) + 1 / self.parameters.get("alpha", np.inf)))

    def compute_truth(self, intercept_shift: float = 0.0) -> dict[str, float]:
        """List the true values under the labels that `summary` gives them."""
        family, truth = self.family, {}
        suffixes = [f", {label}" for label in family.category_predictors.values()] or [""]

        def add_values(variable: str, label: str, values: Array) -> None:
            truth.update({f"{variable}[{label}{s}]": v for s, v in zip(suffixes, values.tolist())})

        intercepts = self.beta[0] + intercept_shift
        if family.intercept_parameter:
            labels = family.vector_parameters[CUTPOINTS].coords["cutpoint"]
            for label, cutpoint in zip(labels, self.parameters[CUTPOINTS]):
                add_values(CUTPOINTS, label, cutpoint - intercepts)
        elif not family.predicts_hazard:  # A Cox intercept depends on the fitted baseline.
            add_values(names.BETA, _INTERCEPT, intercepts)
        for order in range(1, len(self.factors) + 1):
            for term in combinations(self.factors, order):
                mask = self._get_bit_mask(term)
                add_values(names.BETA, ":".join(term), self.beta[mask])
                add_values(family.contrast_name, "+".join(term), self.eta[mask] - self.eta[0])
        return truth | {name: float(self.parameters[name]) for name in family.parameters}

    def _get_bit_mask(self, term: Sequence[str]) -> int:
        return sum(1 << self.factors.index(name) for name in term)

    def _validate_predictor(self, eta: Any) -> None:
        link = self.family.link
        if isinstance(link, BoundedProbabilityLink) and (
            np.min(eta) <= link.lower or np.max(eta) >= link.upper
        ):
            raise ValueError(
                f"link={link.name!r} needs a linear predictor between {link.lower} and "
                f"{link.upper}, but it ranges from {np.min(eta):.3g} to {np.max(eta):.3g}. Change "
                f"the coefficients or the icc."
            )

    def _draw_outcomes(self, eta: Array, rng: np.random.Generator) -> Array:
        self._validate_predictor(eta)
        family, values = self.family, dict(self.parameters)
        if family.predicts_hazard:
            family, eta = FAMILIES["weibull"], -eta / values["shape"]
        values |= zip(family.predictor_links, eta.T[1:])
        arguments = {name: np.asarray(value, float) for name, value in values.items()}
        key = (family.name, family.link, len(family.categories or ()), *arguments)
        if key not in _samplers:
            _samplers[key] = _OutcomeSampler(family, arguments)
        return _samplers[key].draw_outcomes(eta[:, 0], arguments, int(rng.integers(2**63)))


class _OutcomeSampler:
    """A family's random variable as a function, since building it costs more than drawing."""

    def __init__(self, family: Family, examples: dict[str, Array]) -> None:
        eta = pt.vector("eta")
        arguments = {name: pt.tensor(shape=(None,) * x.ndim) for name, x in examples.items()}
        outcome = family.build_distribution(eta, arguments)
        rngs = find_rng_nodes([outcome])
        self._rng_count = len(rngs)
        self._function = create_point_function([eta, *arguments.values(), *rngs], [outcome])

    @np.errstate(all="ignore")
    def draw_outcomes(self, eta: Array, arguments: dict[str, Array], seed: int) -> Array:
        rngs = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(self._rng_count))
        return np.asarray(self._function([eta, *arguments.values(), *rngs])[0])


_samplers: dict[tuple[Any, ...], _OutcomeSampler] = {}


def _validate_parameters(family: Family, parameters: dict[str, Any]) -> None:
    examples: dict[str, Any] = {
        name: min(2, parameter.upper_bound / 4) for name, parameter in family.parameters.items()
    }
    if family.has_trials:
        examples[TRIALS] = 10
    if isinstance(family, Ordinal):
        examples[CUTPOINTS] = [-1, 0, 1]
    if family.predicts_hazard:
        examples["shape"] = 1
    for name, value in parameters.items():
        if name not in examples:
            known = [
                *examples,
                *(FollowUp.__annotations__ if isinstance(family, SurvivalFamily) else ()),
            ]
            kind = f"argument for family={family.name!r},"
            raise TypeError(str(create_unknown_name_error(kind, name, known)))
        if name == TRIALS:
            validate_count(name, value)
        elif name == CUTPOINTS:
            is_list = np.ndim(value) == 1 and len(value) and np.isfinite(value).all()
            if not (is_list and (np.diff(value) > 0).all()):
                raise ValueError(f"cutpoints must be a list of increasing numbers, got {value!r}.")
        else:
            bound = family.parameters[name].upper_bound if name in family.parameters else np.inf
            if np.ndim(value) or not 0 < value < bound:
                raise ValueError(f"{name} must be a number between 0 and {bound}, got {value!r}.")
    if missing := [name for name in examples if name not in parameters]:
        raise TypeError(
            f"family={family.name!r} needs {format_values(missing)}, as in "
            f"{missing[0]}={examples[missing[0]]}."
        )


def _parse_terms(coefficients: Coefficients, family: Family) -> dict[tuple[str, ...], Array]:
    """Return each term's factors, and its coefficient in each linear predictor."""
    if not isinstance(coefficients, Mapping):
        raise TypeError(f"coefficients must be a dict such as {{'A': 0.5}}, got {coefficients!r}.")
    reserved = _RESERVED_COLUMNS + (STATUS, ENROLLED) * isinstance(family, SurvivalFamily)
    terms: dict[tuple[str, ...], Array] = {}
    for key, value in coefficients.items():
        term = () if key == _INTERCEPT else tuple(name.strip() for name in str(key).split(":"))
        if not all(name.isidentifier() for name in term) or len(set(term)) < len(term):
            raise ValueError(f"{key!r} is not a valid term; write 'Intercept', 'A' or 'A:B'.")
        if conflicts := [name for name in term if name in reserved or name.title() == _INTERCEPT]:
            raise ValueError(
                f"a factor cannot be named {conflicts[0]!r}. The columns {format_values(reserved)} "
                f"are reserved, and the intercept is written 'Intercept'."
            )
        if set(term) in map(set, terms):
            raise ValueError(f"the term {key!r} is given twice; keep one.")
        values = np.asarray(value)
        is_list = isinstance(family, Categorical)
        is_numeric = values.dtype.kind in "fiub" and values.ndim == is_list and values.size
        if not (is_numeric and np.isfinite(values).all()) or any(
            len(other) != values.size for other in terms.values()
        ):
            expected = "a finite number"
            if is_list:
                expected = "a list with a finite number for each category after the first"
            raise ValueError(f"the coefficient of {key!r} must be {expected}, got {value!r}.")
        terms[term] = values.astype(float).ravel()
    return terms
