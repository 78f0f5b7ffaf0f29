"""The outcome, its family and the columns that accompany it, and how they are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Column, Table, get_level_codes
from pymc_reparam.errors import create_unknown_name_error, format_values
from pymc_reparam.families.censoring import CENSORING_ROLES, Censored, add_censoring
from pymc_reparam.families.family import BINARY, Family
from pymc_reparam.families.links import Link
from pymc_reparam.families.registry import FAMILIES, get_family
from pymc_reparam.families.survival import STRATUM, learn_strata
from pymc_reparam.formula.encoding import Encoding, check_row_wise, evaluate_variable, fit_variable
from pymc_reparam.formula.parser import Variable
from pymc_reparam.model.censored_outcome import read_censoring, resolve_status_event
from pymc_reparam.model.outcome import encode_events

ROLES = ("trials", "weights", "exposure", "offset", "standard_error", *CENSORING_ROLES, "strata")
"""The builder arguments that name a column."""


@dataclass(frozen=True)
class Response:
    """The left side of a model, as plain data."""

    outcome: Variable
    family_name: str
    event: Any = None
    trials: str | None = None
    weights: str | None = None
    exposure: str | None = None
    offset: str | None = None
    standard_error: str | None = None
    status: str | None = None
    upper: str | None = None
    entry: str | None = None
    strata: str | None = None
    link_name: str | None = None
    """None is the family's default."""
    formula_parameters: tuple[str, ...] = ()
    family_roles: tuple[str, ...] = ()
    """The roles that the model was built with, which `select_roles` does not change."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """What the family learned from the training table."""
    outcome_encoding: Encoding | None = None
    """The learned state of a computed outcome, such as ``scale(y)``."""

    @cached_property
    def family(self) -> Family:
        family = FAMILIES[self.family_name]
        configured = replace(
            family,
            link=get_link(family, self.link_name),
            roles=self.family_roles,
            formula_parameters=self.formula_parameters,
            state=self.state,
        )
        return add_censoring(configured)

    @property
    def categories(self) -> list[Any] | None:
        return self.family.categories

    @property
    def role_columns(self) -> dict[str, str]:
        """The column of each role that has one."""
        return {role: name for role in ROLES if (name := getattr(self, role)) is not None}

    @property
    def columns(self) -> list[str]:
        return list(self.role_columns.values())

    @property
    def bound_columns(self) -> list[str]:
        """The columns of an interval's two ends, in which infinite values have a meaning."""
        return [] if self.upper is None else [self.outcome.text, self.upper]

    def select_roles(self, *roles: str) -> Response:
        """Return a copy that reads only the columns of `roles`."""
        unused: Any = dict.fromkeys(set(ROLES) - set(roles))
        return replace(self, **unused)

    def read_row_metadata(self, table: Table) -> Rows:
        """Read the rows without their design and outcome."""
        offset = None if self.offset is None else table.get_numbers(self.offset)
        if self.exposure is not None:
            log_exposure = np.log(read_positive_column(table, "exposure", self.exposure))
            offset = log_exposure if offset is None else log_exposure + offset
        trials, weights = (
            None if name is None else table.get_counts(name) for name in (self.trials, self.weights)
        )
        auxiliary = self._read_strata(table)
        if (name := self.standard_error) is not None:
            auxiliary["standard_error"] = read_positive_column(table, "standard_error", name)
        return Rows(np.empty((len(table), 0)), None, trials, weights, offset, auxiliary=auxiliary)

    def _read_strata(self, table: Table) -> dict[str, Array]:
        # The column is named in the state, because predictions need it after `select_roles`.
        if (name := self.state.get("strata_column")) is None:
            return {}
        return {STRATUM: get_level_codes(name, table.columns[name], self.state["strata"])}

    def fit_outcome(self, table: Table, rows: Rows) -> tuple[Response, Rows]:
        """Learn the event or the family's state from the training table, and attach the outcome."""
        encoding = fit_variable(self.outcome, table, rows.counts)
        name, column = self.outcome.text, evaluate_variable(self.outcome, table, encoding)
        fitted = replace(self, outcome_encoding=encoding)
        if self.family.support is BINARY:
            outcome, event = encode_events(name, column, self.event)
            return replace(fitted, event=event), replace(rows, outcome=outcome)
        if self.status is not None:
            fitted = replace(fitted, event=resolve_status_event(table, self.status, self.event))
        if "strata" in self.family.accepted_roles:
            # The knots of a baseline hazard depend on the censoring and on the strata.
            rows = fitted._attach_column(column, table, rows)
            if self.strata is not None:
                levels = learn_strata(table, self.strata, rows)
                fitted = replace(fitted, state={"strata_column": self.strata, "strata": levels})
                rows = replace(rows, auxiliary={**rows.auxiliary, **fitted._read_strata(table)})
        with_outcome = replace(table, columns=table.columns | {name: column})
        state = self.family.learn_state(name, with_outcome, rows)
        fitted = replace(fitted, state={**fitted.state, **state})
        return fitted, fitted._attach_column(column, table, rows)

    def attach_outcome(self, table: Table, rows: Rows) -> Rows:
        """Return `rows` with the outcome of `table`, encoded as that of the training table."""
        check_row_wise(self.outcome_encoding, table)
        column = evaluate_variable(self.outcome, table, self.outcome_encoding)
        return self._attach_column(column, table, rows)

    def _attach_column(self, column: Column, table: Table, rows: Rows) -> Rows:
        name = self.outcome.text
        if self.family.support is BINARY:
            return replace(rows, outcome=encode_events(name, column, self.event)[0])
        if isinstance(self.family, Censored):
            outcome, auxiliary = read_censoring(
                name, column, table, self.role_columns, self.event, self.family
            )
            return replace(rows, outcome=outcome, auxiliary={**rows.auxiliary, **auxiliary})
        outcome = self.family.encode_outcome(name, column, table)
        if rows.trials is not None and (outcome > rows.trials).any():
            raise ValueError(
                f"outcome {name!r} is above the trials {self.trials!r} in "
                f"{table.format_rows(outcome > rows.trials)}."
            )
        return replace(rows, outcome=outcome)


def read_positive_column(table: Table, role: str, name: str) -> Array:
    """Read the column `name`, which was given as the argument `role` and must be positive."""
    values = table.get_numbers(name)
    if (values <= 0).any():
        raise ValueError(
            f"{role} {name!r} must be positive, but is not in {table.format_rows(values <= 0)}."
        )
    return values


def get_link(family: Family, name: str | None) -> Link:
    """Get the family's link of that name; None is its default link."""
    links = {link.name: link for link in (family.link, *family.links)}
    if name is not None and not (isinstance(name, str) and name in links):
        raise create_unknown_name_error(f"link of family={family.name!r},", name, links)
    return family.link if name is None else links[name]


def validate_response(response: Response) -> Response:
    """Check that the link, columns and formulas are valid for the family, and resolve it."""
    get_family(response.family_name)
    for role, column in response.role_columns.items():
        if not isinstance(column, str):
            raise TypeError(f"{role}= takes the name of a column; add the values to the table.")
    if response.trials is not None and response.family_name == "bernoulli":
        response = replace(response, family_name="binomial")
    response = replace(response, family_roles=tuple(response.role_columns))
    family = response.family
    if family.has_trials and response.trials is None:
        raise ValueError(
            f"a {family.name} outcome needs trials=; for 0/1 rows use family='bernoulli'."
        )
    for role in response.role_columns:
        if role not in family.accepted_roles:
            accepting = [name for name, other in FAMILIES.items() if role in other.accepted_roles]
            hint = " offset= adds a column to the linear predictor." * (role == "exposure")
            raise ValueError(
                f"{role}= needs family={format_values(accepting, len(accepting))}, not "
                f"{family.name!r}.{hint}"
            )
    if response.event is not None and family.support is not BINARY and response.status is None:
        raise ValueError(
            f"event= is for a bernoulli outcome, but {response.outcome.text!r} is {family.name}. "
            f"For a censored time, pass the column that marks the events as status=."
        )
    for role in {"upper", "entry"} & response.role_columns.keys():
        if response.outcome.is_code:
            raise ValueError(
                f"{role}= must be on the scale of the outcome, which is the expression "
                f"{response.outcome.text!r}. Compute both as columns of the table."
            )
    for name in response.formula_parameters:
        if name not in family.parameters:
            kind = f"parameter of family={family.name!r} in formulas=,"
            raise create_unknown_name_error(kind, name, family.parameters)
    return response
