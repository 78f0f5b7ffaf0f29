"""A factorial's distinct rows of predictors, so that a tall table is encoded once for each."""

from dataclasses import dataclass

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.aggregation import find_unique_rows
from pymc_reparam.data.table import Table
from pymc_reparam.formula.encoding import check_design_size
from pymc_reparam.formula.parser import get_used_columns
from pymc_reparam.model.request import Request


@dataclass(frozen=True)
class Cells:
    """One representative row for each distinct combination of the predictors."""

    table: Table
    counts: Array
    """The number of individuals in each cell."""
    codes: Array | None = None
    """The cell index of each row; None if each row is a cell."""

    @classmethod
    def from_table(cls, request: Request, table: Table, counts: Array) -> Cells:
        """Merge the rows of a factorial. Those of a regression are rarely duplicated."""
        # Code such as x.rank() depends on all rows, so they must not be merged.
        if not request.factors or any(x.is_code for term in request.terms for x in term):
            return cls(table, counts)
        columns = [table.columns[name] for name in get_used_columns(request.terms, table.columns)]
        rows, codes = find_unique_rows([getattr(column, "codes", column) for column in columns])
        return cls(table.take_rows(rows), np.bincount(codes, counts), codes)

    def expand_to_rows(self, matrix: Array) -> Array:
        """Repeat the rows of `matrix`, one for each cell, to give one for each original row."""
        if self.codes is None:
            return matrix
        check_design_size(len(self.codes), matrix.shape[1])
        return np.ascontiguousarray(matrix).take(self.codes, axis=0)
