"""A builder's arguments as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pymc_reparam.formula.parser import FormulaTerm, GroupTerm, ParsedFormula
from pymc_reparam.model.response import Response
from pymc_reparam.priors.prior import CORRELATION, Prior


@dataclass(frozen=True)
class Request:
    title: str
    """The model in one line, for `describe`."""
    response: Response
    terms: tuple[FormulaTerm, ...]
    groups: tuple[GroupTerm, ...]
    priors: dict[str, Prior]
    coordinates: str
    missing: str
    factors: tuple[str, ...] = ()
    control: Any = None
    max_order: int | None = None
    presets: dict[str, Prior] = field(default_factory=dict)
    """The builder's own priors, which any of the user's override."""
    robust: bool = False
    """Use the defaults of `robust_regression`, which depend on the data."""
    presets_in_outcome_sds: bool = False
    """Whether `mu` and `sigma` in `presets` are multiples of a continuous outcome's sd."""
    formulas: dict[str, ParsedFormula] = field(default_factory=dict)
    """The predictor of each parameter that has one."""

    def list_terms(self) -> list[FormulaTerm]:
        """List the outcome and the fixed and varying terms of every predictor."""
        fixed = [term for formula in self.formulas.values() for term in formula.terms]
        varying = [term for group in self.list_groups() for term in group.terms]
        return [(self.response.outcome,), *self.terms, *fixed, *varying]

    def list_groups(self) -> list[GroupTerm]:
        """List the group terms of every predictor."""
        return [*self.groups, *(g for formula in self.formulas.values() for g in formula.groups)]


def validate_priors(priors: Mapping[str, Prior] | None) -> dict[str, Prior]:
    """Check the types of ``priors=``, and return it as a new dict."""
    if not isinstance(priors, Mapping | None):
        raise TypeError(f"priors must be a dict such as {{'coefficients': ...}}, not {priors!r}.")
    for key, prior in (priors or {}).items():
        if not isinstance(key, str) or not isinstance(prior, Prior):
            raise TypeError(f"priors[{key!r}] must be a pymc_reparam.Prior, not {prior!r}.")
        if prior.name == CORRELATION and not key.startswith("corr_"):
            raise ValueError(f"{CORRELATION} is a prior for corr_<group>, not for {key!r}.")
    return dict(priors or {})
