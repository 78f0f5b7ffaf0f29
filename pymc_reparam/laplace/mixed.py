"""The description of a mixed model that the samplers for hierarchies work on.

With coefficients c, effects u[g] for each grouping g and unconstrained hyperparameters h, the
linear predictor and the log posterior density are::

    predictor = offset + design @ c + sum_g (g.design * u[g][:, g.level_index].T).sum(axis=1)

    weights @ row_logp(predictor, h) + hyperparameter_logp(h)
    + coefficient_logp(prior_matrix @ c + prior_shift, h).sum()
    + sum_g sum_level log Normal(u[g][:, level] | 0, F[g](h) @ F[g](h).T)

Every density is the model's own PyTensor graph. A front end only identifies the pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pymc_reparam._typing import Array, Tensor


@dataclass(frozen=True)
class GroupStructure:
    """One grouping, whose effects are independent between levels and Normal with mean zero."""

    level_index: Array
    """The level of each row. A level may have no rows."""
    level_count: int
    design: Array
    """The multiplier of each effect, with the axes row and effect."""
    covariance_factor: Tensor
    """A lower triangular factor of the effects' covariance, in `MixedModel.hyperparameters`."""

    @property
    def effect_count(self) -> int:
        return self.design.shape[1]

    @property
    def size(self) -> int:
        return self.effect_count * self.level_count


@dataclass(frozen=True)
class LocationScaleLikelihood:
    """States that `row_logp` is a Normal or Student-t density centred on the predictor."""

    outcome: Array
    scale: Tensor
    """A scalar graph in `MixedModel.hyperparameters`, or a constant."""
    degrees_of_freedom: Tensor | None = None
    """A scalar graph like `scale`; None for a Normal density."""
    row_scales: Array | None = None
    """Known multipliers of `scale`, such as the standard errors of a meta-analysis."""


@dataclass(frozen=True)
class MixedState:
    """Values of all parameters. The first axis of every array is the batch axis."""

    hyperparameters: Array
    coefficients: Array
    effects: list[Array]
    """For each grouping, an array with the axes batch, effect and level."""


@dataclass(frozen=True)
class MixedModel:
    """A posterior in the form that the module docstring gives."""

    design: Array
    """The fixed design, with the axes row and coefficient. It should be well conditioned."""
    offset: Array
    weights: Array
    """The positive frequency of each row."""
    groupings: tuple[GroupStructure, ...]

    hyperparameters: Tensor
    """A symbolic vector of every other parameter, unconstrained: sds, correlations, the
    parameters of pooled priors, and the family's own parameters."""
    hyperparameter_logp: Tensor
    """A scalar graph in `hyperparameters`, with the log Jacobians of their transforms."""
    initial_hyperparameters: Array

    prior_matrix: Array
    prior_shift: Array
    prior_coefficients: Tensor
    """A symbolic vector for `prior_matrix @ c + prior_shift`, where the priors are independent."""
    coefficient_logp: Tensor
    """An elementwise graph in `prior_coefficients`, given `hyperparameters`, with unbounded
    support. A bounded coefficient is a hyperparameter that `row_logp` adds to the predictor."""
    initial_coefficients: Array

    predictor: Tensor
    """A symbolic vector with one element for each row."""
    row_logp: Tensor
    """The unweighted log density of each row: elementwise in `predictor`, given
    `hyperparameters`."""
    location_scale: LocationScaleLikelihood | None

    compute_points: Callable[[MixedState], Array] | None = None
    """Maps states to flat, unconstrained values of the PyMC model's own free variables."""
    compute_variables: Callable[[MixedState], tuple[dict[str, Array], Array]] | None = None
    """An alternative to `compute_points` that reads no rows. It maps states to the model's free
    and deterministic variables by name, and to the log prior density of the free ones. For a state
    without effects it returns the variables that do not depend on them, and NaN."""
