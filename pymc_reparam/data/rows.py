"""The arrays that the likelihood reads from a table, and the linear predictors on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from pymc_reparam._typing import Array, Tensor

FIXED_ROWS_NAME = "fixed_rows"
"""The name of a shared variable of rows whose value is never replaced."""


@dataclass(frozen=True)
class Rows:
    """Arrays, or tensors in their place, whose first axis is the row. None means absent."""

    design: Any
    outcome: Any
    trials: Any = None
    weights: Any = None
    offset: Any = None
    levels: tuple[Any, ...] = ()
    """For each grouping, the level index of each row."""
    group_designs: tuple[Any, ...] = ()
    parameter_designs: Mapping[str, Any] = field(default_factory=dict)
    """The design of each parameter in ``formulas=``."""
    auxiliary: Mapping[str, Any] = field(default_factory=dict)
    """Further vectors or matrices, which the family receives among its arguments."""
    group_parameters: tuple[str | None, ...] = ()
    """For each grouping, the parameter whose predictor it enters. None is the main predictor."""

    def __len__(self) -> int:
        return len(self.design)

    def map_arrays(self, function: Callable[[Any], Any]) -> Rows:
        """Apply `function` to every array."""
        optional = (self.outcome, self.trials, self.weights, self.offset)
        outcome, trials, weights, offset = (None if x is None else function(x) for x in optional)
        return Rows(
            function(self.design),
            outcome,
            trials,
            weights,
            offset,
            tuple(map(function, self.levels)),
            tuple(map(function, self.group_designs)),
            {name: function(values) for name, values in self.parameter_designs.items()},
            {name: function(values) for name, values in self.auxiliary.items()},
            self.group_parameters,
        )

    def take_rows(self, index: Array) -> Rows:
        """Select rows by position or by mask."""
        return self.map_arrays(lambda values: values[index])

    def list_arrays(self) -> list[Any]:
        """List the arrays that are present, in an order that depends only on their names."""
        arrays = [self.design, self.outcome, self.trials, self.weights, self.offset]
        arrays += [*self.levels, *self.group_designs]
        for named in (self.parameter_designs, self.auxiliary):
            arrays += [named[name] for name in sorted(named)]
        return [values for values in arrays if values is not None]

    def get_or_default(self, name: str) -> Array:
        """Get the trials, weights or offset, or the neutral value where that field is absent."""
        values = getattr(self, name)
        return np.broadcast_to(float(name != "offset"), len(self)) if values is None else values

    def get_design(self, parameter: str | None) -> Any:
        """Get the design of a predictor. One without its own formula shares the main design."""
        return self.parameter_designs.get(parameter or "", self.design)

    @property
    def counts(self) -> Array:
        """The number of individuals in each row."""
        return self.get_or_default("weights") * self.get_or_default("trials")

    def compute_predictor(
        self,
        coefficients: Tensor,
        effects: Sequence[Sequence[Tensor]],
        parameter: str | None = None,
    ) -> Tensor:
        """Compute the linear predictor of `parameter`, or the main one with its offset.

        `effects` holds, for each grouping and each of its columns, a vector over the levels.
        """
        eta = self.get_design(parameter) @ coefficients
        groupings = zip(self.levels, self.group_designs, effects)
        for grouping, target in zip_longest(groupings, self.group_parameters):
            if grouping is not None and target == parameter:
                levels, design, columns = grouping
                for k, column in enumerate(columns):
                    eta = eta + column[levels] * design[:, k]
        return eta if self.offset is None or parameter is not None else eta + self.offset
