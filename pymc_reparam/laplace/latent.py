"""The one description of a posterior that the Laplace approximation works on.

`model.latent.SpecLatentModel` builds it from a specification, whose structure is known.
`laplace.from_graph.GraphLatentModel` builds it from any PyMC graph, whose structure it detects.
"""

from typing import Protocol

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.linalg.factor import BlockSizes, Conditioning, Precision


class LatentModel(Protocol):
    """A density over a few hyperparameters, and latent variables nearly Gaussian given those.

    A point is a flat, unconstrained vector, in which group effects are standard normal deviations.
    """

    start: Array
    hyperparameter_indices: Array
    latent_indices: Array
    """In the order of `block_sizes`. The levels of a grouping are conditionally independent."""
    block_sizes: BlockSizes

    def evaluate_logp(self, points: Array) -> Array:
        """The joint log density of each point, or -inf."""

    def evaluate_surrogate(self, points: Array) -> Array:
        """The log density that `compute_precision` expands, which may have lighter tails."""

    def compute_precision(self, point: Array, is_final: bool = False) -> Precision:
        """The quadratic expansion in the latent variables. A final one may cost more."""

    def build_conditioning_graph(self) -> tuple[Tensor, Conditioning]:
        """A symbolic vector of hyperparameters, and the precision's dependence on it."""
