"""The interface of the additive parts of a linear predictor."""

from typing import Protocol

from pymc_reparam._typing import Array
from pymc_reparam.data.table import Table


class Term(Protocol):
    """Design columns whose coefficients have a joint Normal prior up to one or more scales.

    `Design` holds the fixed effects, `Grouping` the effects of one group, and `Smooth` a
    penalized spline. A term is plain data, estimated once from the training table.
    """

    @property
    def names(self) -> list[str]:
        """The label of each column."""

    def build_design(self, table: Table) -> Array:
        """Build the standardized design matrix of `table`, with one column for each name."""

    def build_prior_precision(self, design_factor: Array) -> Array:
        """Build the prior precision of the coefficients at unit scale, as a triangular factor.

        Parameters
        ----------
        design_factor
            An upper triangular R with ``R.T @ R`` the mean of ``x x'`` over the
            training rows, for priors that depend on the design. The part that belongs to the
            fixed effects is invertible.

        Returns
        -------
        ndarray
            An upper triangular U with ``U.T @ U`` the precision. Forming the product would
            square the condition number.
        """
