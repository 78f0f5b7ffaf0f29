"""Evaluate a function of the linear predictor on any rows, for a block of draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.family import Arguments, Family
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.model.log_density import get_family_arguments
from pymc_reparam.posterior.draws import Draws

type Quantity = Callable[[Family, Tensor, Arguments, Rows], Tensor]
"""Maps the family, the linear predictor, the family's arguments and the rows to values by row."""

type RowFunction = Callable[[ParameterValues], Array]


@dataclass(frozen=True)
class ParameterValues:
    """The parameters that a row's distribution depends on. Each array's first axis is the draw."""

    family: Family
    coefficients: Array
    effects: list[Array]
    family_values: dict[str, Array]

    @classmethod
    def from_draws(cls, draws: Draws, include_groups: bool = True) -> ParameterValues:
        encoder = draws.model.encoder
        return cls(
            encoder.response.family,
            draws.compute_coefficients(),
            draws.compute_effects() if include_groups and encoder.groupings else [],
            draws.compute_family_values(),
        )

    def __len__(self) -> int:
        return len(self.coefficients)

    def list_arrays(self) -> list[Array]:
        return [self.coefficients, *self.effects, *self.family_values.values()]

    def map_arrays(self, function: Callable[[Array], Any]) -> ParameterValues:
        return ParameterValues(
            self.family,
            function(self.coefficients),
            [function(effects) for effects in self.effects],
            {name: function(values) for name, values in self.family_values.items()},
        )

    def select_draws(self, index: slice | Array) -> ParameterValues:
        return self.map_arrays(lambda values: values[index])


def create_row_function(values: ParameterValues, rows: Rows, quantity: Quantity) -> RowFunction:
    """Build `quantity` on `rows` as a function of parameters that are shaped like `values`."""
    inputs = values.map_arrays(lambda array: pt.tensor(shape=(None,) * (array.ndim - 1)))
    effects = [
        [matrix[k] for k in range(design.shape[1])]
        for matrix, design in zip(inputs.effects, rows.group_designs)
    ]
    constants = rows.map_arrays(pt.constant)
    eta = constants.compute_predictor(inputs.coefficients, effects)
    arguments = get_family_arguments(values.family, constants, inputs.family_values, effects)
    output = quantity(values.family, eta, arguments, constants)
    function = BatchedFunction(inputs.list_arrays(), [output])
    return lambda block: function(*block.list_arrays())[0]


def iterate_blocks(count: int, width: int, block_size: int = 2**19) -> Iterator[slice]:
    """Split `count` items of `width` numbers each into slices of about `block_size` numbers."""
    step = max(block_size // width, 1)
    return (slice(start, start + step) for start in range(0, count, step))
