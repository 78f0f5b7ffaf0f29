"""The model behind a file that was saved without its rows."""

from collections.abc import Collection

from pymc_reparam._typing import Array
from pymc_reparam.errors import format_values
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.posterior.reference import ReferenceGrid

COEFFICIENTS = "standardized_coefficients__"
"""The variable that replaces the free variables, which can contain group effects."""


class RowlessModel(ReparamModel):
    """A model without variables, whose encoder lacks the groupings and the withheld terms."""

    reference: ReferenceGrid
    to_original: Array
    term_mask: Array
    """The mask of the terms that the encoder has."""
    unidentified_directions: Array
    groupings: list[str]
    withheld: list[str]
    """The splines whose knots were left out."""
    withheld_columns: list[str]
    """The columns that share a term with such a spline."""


def check_knots(model: ReparamModel, changed: Collection[str] | None = None) -> None:
    """Raise if a result needs withheld knots. A difference in `changed` alone may not."""
    if not isinstance(model, RowlessModel) or not model.withheld:
        return
    if changed is None or not set(changed).isdisjoint(model.withheld_columns):
        raise ValueError(
            f"this needs the knots of {format_values(model.withheld)}, which are values of the "
            f"data and were not saved. Give knots=, lower_bound= and upper_bound= in the formula, "
            f"then fit and save again."
        )
