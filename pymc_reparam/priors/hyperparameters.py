"""The parameters besides coefficients and effects: sds, correlations, shapes, pooled priors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.formula.groups import Grouping
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.linalg.triangular import TriangularMatrix
from pymc_reparam.priors.prior import CORRELATION, SCALE_PRIOR, Prior, get_nested_name


@dataclass(frozen=True)
class Hyperparameter:
    """The parameter `name` is `floor + unit * x`, where x is the free variable with `prior`."""

    name: str
    prior: Prior
    unit: float = 1.0
    floor: float = 0.0

    @property
    def free_name(self) -> str:
        """The name of the free variable x."""
        if self.unit != 1:
            return names.get_free_name(self.name, "standardized")
        return names.get_free_name(self.name, names.EXCESS) if self.floor else self.name


def list_nested_hyperparameters(key: str, prior: Prior) -> list[Hyperparameter]:
    """List the priors nested in `prior`, each after those that it depends on."""
    hyperparameters = []
    for parameter, inner in prior.nested.items():
        name = get_nested_name(key, parameter)
        inner.validate_size(name, 0)
        hyperparameters += [*list_nested_hyperparameters(name, inner), Hyperparameter(name, inner)]
    return hyperparameters


def validate_positive_prior(key: str, prior: Prior) -> None:
    """Check that the prior of the positive parameter `key` excludes negative values."""
    if prior.lower_bound < 0:
        raise ValueError(
            f"{key} is positive, but its prior {prior} allows negative values. "
            f"Use one such as HalfNormal, Exponential or LogNormal."
        )


@dataclass(frozen=True)
class GroupPrior:
    """Effects are independent between levels, and Normal with these sds and correlations."""

    grouping: Grouping
    sd: Prior
    eta: float
    to_standardized: Array
    """From effects on the scale of the priors to those of the standardized design."""

    @staticmethod
    def is_centred(name: str, priors: Mapping[str, Prior]) -> bool:
        """Whether the priors of this grouping apply to centred variables."""
        scales = {
            key: priors[key].on
            for key in (names.get_sd_name(name), names.get_corr_name(name))
            if key in priors
        }
        if len({on == "original" for on in scales.values()}) > 1:
            raise ValueError(
                f"the priors of one grouping must both be centred or both not, but their scales "
                f"are {scales}."
            )
        return "original" not in scales.values()

    @classmethod
    def from_priors(
        cls, grouping: Grouping, priors: Mapping[str, Prior], unit: float
    ) -> GroupPrior:
        """Resolve the prior of `grouping`; `unit` is the outcome unit of its predictor."""
        key = names.get_sd_name(grouping.name)
        sd, corr = priors.get(key, SCALE_PRIOR), priors.get(names.get_corr_name(grouping.name))
        validate_positive_prior(key, sd)
        sd.validate_size(key, grouping.size)
        if sd.is_flat and len(grouping.levels) < 3:
            raise ValueError(f"with two groups, a flat prior on {key} leaves no proper posterior.")
        if corr is not None and corr.name != CORRELATION:
            raise ValueError(
                f"{names.get_corr_name(grouping.name)} takes Prior({CORRELATION!r}, eta=...), "
                f"not {corr}."
            )
        scales = grouping.design.scales
        if sd.on == "standardized":
            scales = unit / np.diag(grouping.build_prior_precision(np.eye(grouping.size)))
        return cls(grouping, sd, 2.0 if corr is None else corr.parameters["eta"], scales)

    @property
    def partial_shapes(self) -> Array:
        """Under LKJ the partial correlations of a C-vine are symmetric Betas with these shapes.

        Lewandowski, Kurowicka and Joe (2009), section 2.4.
        """
        blocks = self.grouping.blocks
        later_counts = [blocks[i + 1 :].count(blocks[i]) for i, _ in self.grouping.pairs]
        return self.eta + (np.array(later_counts) - 1) / 2

    def build_covariance_factor(self, sds: Tensor, partials: Tensor | None) -> TriangularMatrix:
        """Build the Cholesky factor of the covariance of the standardized design's effects."""
        factor: TriangularMatrix = []
        for row in range(self.grouping.size):
            sd = sds if sds.ndim == 0 else sds[row]
            remaining, entries = sd * create_data_constant(self.to_standardized[row]), {}
            for k, (column, other) in enumerate(self.grouping.pairs):
                if other == row and partials is not None:
                    fraction = partials[k]
                    entries[column] = remaining * (2 * fraction - 1)
                    remaining = remaining * 2 * pt.sqrt(fraction * (1 - fraction))
            factor.append(entries | {row: remaining})
        return factor
