"""Families of outcomes with several categories, ordered or not. Both are coded 0, 1, 2, ..."""

from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.labels import normalize_level
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import (
    Column,
    Table,
    factorize_column,
    get_level_codes,
)
from pymc_reparam.errors import format_values
from pymc_reparam.families.family import (
    COUNT,
    Arguments,
    Family,
    PredictorBounds,
    VectorParameter,
)
from pymc_reparam.families.links import CUMULATIVE_LINKS, LOGIT, CumulativeLink
from pymc_reparam.priors.prior import Prior

CUTPOINTS = "cutpoints"
_OUTER_CUTPOINT = 1e10
"""Replaces the infinite cutpoints at both ends, whose gradients would be NaN."""


class CategoryFamily(Family):
    """What the ordinal and the categorical family share."""

    support = COUNT
    max_categories: ClassVar[int]

    @property
    def category_count(self) -> int:
        return len(self.categories or ())

    def count_categories(self, rows: Rows) -> Array:
        """Count the individuals in each category."""
        return np.bincount(rows.outcome.astype(int), rows.counts, self.category_count)

    def list_categories(self, name: str, table: Table) -> list[Any]:
        """List the categories of the outcome column `name`, in their order."""
        table.validate_labels(name)
        return factorize_column(table.columns[name])[0]

    def learn_state(self, name: str, table: Table, rows: Rows) -> dict[str, Any]:
        categories = self.list_categories(name, table)
        if len(categories) < 2:
            raise ValueError(
                f"outcome {name!r} is constant at {categories[0]!r}; family={self.name!r} needs "
                f"at least two categories."
            )
        if len(categories) > self.max_categories:
            raise ValueError(
                f"outcome {name!r} has {len(categories):,} categories, and the limit of "
                f"family={self.name!r} is {self.max_categories}. Merge categories, or use a "
                f"continuous family for a measurement."
            )
        return {"categories": categories}

    def encode_outcome(self, name: str, column: Column, table: Table) -> Array:
        return get_level_codes(name, column, self.categories or ()).astype(float)

    def compute_support_mask(self, outcome: Any, arguments: Arguments) -> Any:
        return (outcome >= 0) & (outcome < self.category_count)

    def build_distribution(self, eta: Tensor, arguments: Arguments) -> Tensor:
        cumulative = self.compute_probabilities(eta, arguments).cumsum(axis=-1)
        uniform = pm.Uniform.dist(0, pt.ones_like(eta))
        return (cumulative[..., :-1] < uniform[..., None]).sum(axis=-1, dtype="int64")

    def list_notes(self, rows: Rows) -> list[str]:
        empty = [c for c, n in zip(self.categories or (), self.count_categories(rows)) if not n]
        if not empty:
            return []
        return [
            f"No rows are in the categories {format_values(empty)}, so the data bound their "
            f"probabilities only from above; how near they are to 0 rests on the prior."
        ]


class Ordinal(CategoryFamily):
    """The cumulative link model P(Y <= k) = F(cutpoints[k] - eta) of McCullagh (1980).

    Internally the cutpoint nearest to the median (the anchor) is zero and the design keeps its
    intercept, so that a shift of all cutpoints is linear. The other cutpoints follow from the
    logs of the gaps between them. The reported cutpoints absorb the intercept.
    """

    links = CUMULATIVE_LINKS
    intercept_parameter = CUTPOINTS
    max_categories = 200

    @cached_property
    def vector_parameters(self) -> dict[str, VectorParameter]:
        if not self.categories:
            return {}
        count = self.category_count - 1
        typical_gap = 8 * self.link.coefficient_sd / LOGIT.coefficient_sd / count
        sums = np.tri(count, count - 1, -1)
        from_gaps = sums - sums[self.state["anchor"]]
        cutpoints = VectorParameter(
            coords={"cutpoint": [f"{a}|{b}" for a, b in pairwise(self.categories)]},
            size=count - 1,
            constrain=lambda free: from_gaps @ pt.exp(free) if count > 1 else pt.zeros(1),
            prior=Prior("Normal", mu=round(float(np.log(typical_gap)), 2), sigma=2),
            prior_key="cutpoint_log_gaps",
            compute_start=lambda rows: np.log(np.diff(self._estimate_cutpoints(rows))),
        )
        return {CUTPOINTS: cutpoints}

    def _estimate_cutpoints(self, rows: Rows) -> Array:
        cumulative = np.cumsum(self.count_categories(rows) + 0.5)
        return self.link.forward(cumulative[:-1] / cumulative[-1])

    def list_categories(self, name: str, table: Table) -> list[Any]:
        column, categories = table.columns[name], super().list_categories(name, table)
        if isinstance(column, pd.Categorical) and column.ordered:
            return [normalize_level(level) for level in table.ordered_levels.get(name, categories)]
        if any(isinstance(category, str) for category in categories):
            raise ValueError(
                f"outcome {name!r} holds unordered text ({format_values(categories)}), and "
                f"family='ordinal' cannot take the order from the alphabet. Convert it with "
                f"pd.Categorical(column, categories=[lowest, ..., highest], ordered=True), or "
                f"use family='categorical'."
            )
        return sorted(categories)

    def learn_state(self, name: str, table: Table, rows: Rows) -> dict[str, Any]:
        state = super().learn_state(name, table, rows)
        codes = get_level_codes(name, table.columns[name], state["categories"])
        cumulative = np.bincount(codes, rows.counts, len(state["categories"])).cumsum()
        return state | {"anchor": int(np.abs(cumulative[:-1] - cumulative[-1] / 2).argmin())}

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        assert isinstance(self.link, CumulativeLink)
        outer = np.array([_OUTER_CUTPOINT])
        edges = pt.concatenate([-outer, arguments[CUTPOINTS], outer])
        lower, upper = edges[:-1], edges[1:]
        index = pt.clip(outcome, 0, self.category_count - 1).astype("int64")
        log_gaps = pt.log1mexp(pt.maximum(lower - upper, -700.0))
        return self.link.log_interval(lower[index] - eta, upper[index] - eta, log_gaps[index])

    def compute_probabilities(self, eta: Tensor, arguments: Arguments) -> Tensor:
        cumulative = self.link.inverse(arguments[CUTPOINTS] - eta[..., None])
        first, last = cumulative[..., :1], 1 - cumulative[..., -1:]
        return pt.concatenate([first, cumulative[..., 1:] - cumulative[..., :-1], last], axis=-1)

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        """Compute the expected category if the categories are numbers, or else its index."""
        categories = self.categories or ()
        is_text = any(isinstance(category, str) for category in categories)
        scores = np.array(range(len(categories)) if is_text else categories, float)
        return (self.compute_probabilities(eta, arguments) * scores).sum(axis=-1)

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        offset = np.average(rows.get_or_default("offset"), weights=rows.counts)
        return {None: float(-self._estimate_cutpoints(rows)[self.state["anchor"]] - offset)}

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        # Empty outer categories do not bound the predictor: their cutpoints move with it.
        ranks = np.unique(rows.outcome, return_inverse=True)[1]
        return [PredictorBounds(None, ranks > 0, ranks < ranks.max(), ranks)]


class Categorical(CategoryFamily):
    """The multinomial logit model: each category has log odds against the first."""

    accepted_roles = ("weights",)
    mean_name = "probability"
    max_categories = 50

    @cached_property
    def category_predictors(self) -> dict[str | None, Any]:
        others = (self.categories or [])[1:]
        return {f"category_{k}" if k > 1 else None: label for k, label in enumerate(others, 1)}

    def _list_log_odds(self, eta: Tensor, arguments: Arguments) -> list[Tensor]:
        return [eta if name is None else arguments[name] for name in self.category_predictors]

    @staticmethod
    def _compute_log_normalizer(log_odds: list[Tensor]) -> Tensor:
        largest = reduce(pt.maximum, log_odds, 0.0)
        return largest + pt.log(pt.add(pt.exp(-largest), *(pt.exp(x - largest) for x in log_odds)))

    def compute_logp(self, outcome: Tensor, eta: Tensor, arguments: Arguments) -> Tensor:
        log_odds = self._list_log_odds(eta, arguments)
        observed = (pt.eq(outcome, k).astype("float64") * x for k, x in enumerate(log_odds, 1))
        return pt.add(-self._compute_log_normalizer(log_odds), *observed)

    def compute_probabilities(self, eta: Tensor, arguments: Arguments) -> Tensor:
        log_odds = self._list_log_odds(eta, arguments)
        normalizer = self._compute_log_normalizer(log_odds)
        return pt.stack([pt.exp(x - normalizer) for x in (0.0, *log_odds)], axis=-1)

    def compute_mean(self, eta: Tensor, arguments: Arguments) -> Tensor:
        raise ValueError("a categorical outcome has no mean; use kind='probability'.")

    def compute_baselines(self, rows: Rows) -> dict[str | None, float]:
        log_counts = np.log(np.maximum(self.count_categories(rows), 0.5))
        return dict(zip(self.category_predictors, (log_counts[1:] - log_counts[0]).tolist()))

    def find_predictor_bounds(self, rows: Rows) -> list[PredictorBounds]:
        # Raising every predictor at once lowers only the reference category.
        bounds = [PredictorBounds(None, rows.outcome != 0, rows.outcome == 0)]
        for k, name in enumerate(self.category_predictors, 1):
            bounds.append(PredictorBounds(name, rows.outcome == k, rows.outcome != k))
        return bounds
