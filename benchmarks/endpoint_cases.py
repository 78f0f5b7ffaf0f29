"""One case of families.py or survival.py."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd


@dataclass(frozen=True)
class Case:
    table_name: str
    load_table: Callable[[], pd.DataFrame]
    outcome: str
    terms: tuple[str, ...]
    """The numeric predictors, whose slopes are compared between the contenders."""
    family: str
    options: dict = field(default_factory=dict)
    group: str | None = None
    smooth: str | None = None
    has_expert_model: bool = True

    @property
    def predictors(self) -> str:
        smooths, groups = [f"s({self.smooth})"], [f"(1 | {self.group})"]
        return " + ".join([*self.terms, *smooths * bool(self.smooth), *groups * bool(self.group)])

    @property
    def columns(self) -> list[str]:
        roles = [self.options.get(role) for role in ("trials", "status", "standard_error")]
        return [x for x in (self.outcome, *self.terms, self.group, self.smooth, *roles) if x]

    @property
    def is_in_bambi(self) -> bool:
        has_family = self.family not in ("cox", "lognormal")
        return has_family and not self.smooth and "standard_error" not in self.options
