"""The prior of the coefficients: which key covers each term, and on what scale."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.linalg import block_diag, rq

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.formula.design import Design, DesignColumn
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.priors.prior import Prior, get_nested_name

_NUMBER_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven")
ORDERS = ("main", *(f"{count}_way" for count in _NUMBER_WORDS))
_GROUP_KEYS = {*ORDERS, "interactions", "coefficients", "Intercept"}
_UNIT_NORMAL = Prior("Normal", mu=0, sigma=1, on="standardized")


@dataclass(frozen=True)
class Affine:
    """The map x -> matrix @ x + shift."""

    matrix: Array
    shift: Array

    def __call__(self, x: Array) -> Array:
        return self.matrix @ x + self.shift

    @classmethod
    def stack_maps(cls, maps: Sequence[Affine]) -> Affine:
        """Combine `maps` into one map of the concatenated vectors."""
        if len(maps) == 1:
            return maps[0]
        matrix = block_diag(*(part.matrix for part in maps))
        return cls(matrix, np.concatenate([part.shift for part in maps]))


@dataclass(frozen=True)
class OutcomeScale:
    """The centre and unit that standardize a predictor; 0 and 1 unless it has outcome units."""

    centre: float
    unit: float
    baseline: Array
    """Standardized coefficients that predict the mean outcome for every row, where any do."""


@dataclass(frozen=True, eq=False)
class Block:
    """Terms with independent priors of one kind. The default priors have no key."""

    key: str | None
    prior: Prior
    indices: Array
    is_smooth: bool = False
    """Whether the terms are the basis of a smooth. The key then names its sd."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and self._get_fields() == other._get_fields()

    def __hash__(self) -> int:
        return hash(self._get_fields())

    def _get_fields(self) -> tuple[object, ...]:
        """Blocks are compared by value, so that they can be the key of a cached graph."""
        return self.key, self.prior, tuple(self.indices.tolist()), self.is_smooth

    @property
    def name(self) -> str:
        return names.sanitize_name(self.key or "")

    def get_parameter_name(self, parameter: str) -> str:
        """Get the name of the hyperparameter that is the nested `parameter` of the prior."""
        if self.is_smooth and parameter == "sigma":
            return self.name
        return get_nested_name(self.name, parameter)

    def build_distribution(self, values: Mapping[str, Tensor], is_vector: bool = True) -> Tensor:
        """Create the prior distribution, given the values of the hyperparameters."""
        nested = {
            get_nested_name(self.name, parameter): values[self.get_parameter_name(parameter)]
            for parameter in self.prior.nested
        }
        return self.prior.build_distribution(
            self.name, nested, size=len(self.indices) if is_vector else None
        )


@dataclass(frozen=True)
class CoefficientPrior:
    """Independent priors on `theta = to_theta(c)`, an upper triangular map of the coefficients.

    Element j of theta is term j on the scale of its prior. The joint default is folded into the
    map, so that its terms are standard normal.
    """

    blocks: tuple[Block, ...]
    to_theta: Affine

    @classmethod
    def stack_priors(cls, priors: Sequence[CoefficientPrior]) -> CoefficientPrior:
        """Combine independent `priors` into the prior of the concatenated vectors."""
        blocks, start = [], 0
        for prior in priors:
            blocks += [replace(block, indices=block.indices + start) for block in prior.blocks]
            start += len(prior.to_theta.shift)
        return cls(tuple(blocks), Affine.stack_maps([prior.to_theta for prior in priors]))

    def select_part(self, part: slice) -> CoefficientPrior:
        """Get one of the priors that were stacked, by its slice of the vector."""
        blocks = [
            replace(block, indices=block.indices - part.start)
            for block in self.blocks
            if part.start <= block.indices[0] < part.stop
        ]
        to_theta = Affine(self.to_theta.matrix[part, part], self.to_theta.shift[part])
        return CoefficientPrior(tuple(blocks), to_theta)

    def compute_centre(self) -> Array:
        """Compute the coefficients at which every prior is at its support point."""
        return np.linalg.solve(self.to_theta.matrix, self.support_point - self.to_theta.shift)

    def compute_logp(self, theta: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Compute the log density of each element of `theta`."""
        is_single = len(self.blocks) == 1
        return self.concatenate_blocks(
            [
                pm.logp(
                    block.build_distribution(values, is_vector=False),
                    theta if is_single else theta[block.indices],
                )
                for block in self.blocks
            ]
        )

    def concatenate_blocks(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate one vector for each block into one in the order of the terms."""
        if len(parts) == 1:
            return parts[0]
        return pt.concatenate(parts)[np.argsort(np.concatenate([b.indices for b in self.blocks]))]

    @property
    def support_point(self) -> Array:
        """The support point of each element of theta."""
        theta = np.zeros(len(self.to_theta.shift))
        for block in self.blocks:
            theta[block.indices] = block.prior.support_point
        return theta

    def get_prior_mask(self, attribute: str) -> Array:
        """Test, for each term, whether this attribute of its `Prior` is true."""
        mask = np.zeros(len(self.to_theta.shift), bool)
        for block in self.blocks:
            mask[block.indices] = bool(getattr(block.prior, attribute))
        return mask


def create_scale_map(scale: str, design: Design, outcome: OutcomeScale) -> Affine:
    """Create the map from the standardized design's coefficients, in outcome units, to `scale`."""
    size = len(design.names)
    if scale == "standardized":
        return Affine(np.eye(size) / outcome.unit, -np.eye(size)[0] * outcome.centre / outcome.unit)
    matrix = design.to_original if scale == "original" else np.diag(1 / design.scales)
    return Affine(matrix, np.zeros(size))


def list_term_keys(
    column: DesignColumn, factors: Collection[str], reserved: Collection[str]
) -> list[str]:
    """List the keys of `priors` that cover this column, the most specific first."""
    if not column.atoms:
        return ["Intercept"]
    variables = [variable.text for variable in column.term]
    specific_keys = [column.name, ":".join(variables)]
    # A column may be named like a general key. The key keeps its meaning; backticks name the term.
    keys = [f"`{key}`" if key in _GROUP_KEYS or key in reserved else key for key in specific_keys]
    if not factors or set(variables) <= set(factors):
        keys += [
            *ORDERS[len(variables) - 1 : len(variables)],
            *["interactions"] * (len(variables) > 1),
        ]
    return [*keys, "coefficients"]


def normalize_key(key: str) -> tuple[str, ...]:
    """Normalize a key, so that A:B equals B:A and I(x**2) equals I(x ** 2)."""
    return tuple(sorted((key.replace(" ", "") if "(" in key else key).split(":")))


def create_coefficient_prior(
    design: Design,
    keys: Sequence[Sequence[str]],
    layers: Sequence[Mapping[str, Prior]],
    design_qr: DesignQR,
    outcome: OutcomeScale,
    default_sd: float,
    intercept_sd: float,
    smooth_sds: Mapping[str, Prior],
) -> CoefficientPrior:
    """Give each fixed effect the prior of the first of `layers` that has one of its `keys`.

    `smooth_sds` holds the prior of each smooth's sd, by the name of that hyperparameter.
    """
    indexed = [
        {normalize_key(key): (key, prior) for key, prior in layer.items()} for layer in layers
    ]
    members: dict[tuple[str | None, Prior], list[int]] = {}
    for j, term_keys in enumerate(keys):
        matches = (
            layer[k] for layer in indexed for k in map(normalize_key, term_keys) if k in layer
        )
        members.setdefault(next(matches, (None, _UNIT_NORMAL)), []).append(j)
    blocks = tuple(Block(key, prior, np.array(js)) for (key, prior), js in members.items())

    size = len(design.names)
    matrix, shift = np.zeros((size, size)), np.zeros(size)
    precision_factor = design.build_prior_precision(
        design_qr.compute_invertible_factor(design.has_intercept, design.fixed_count)
    )
    for block in blocks:
        rows = block.indices
        if block.key is None:
            matrix[rows] = _compute_default_rows(rows, design, precision_factor)
            sds = np.where(rows < design.has_intercept, intercept_sd, default_sd)
            matrix[rows] /= sds[:, None] * outcome.unit
            shift[rows] = -matrix[rows] @ outcome.baseline
        else:
            block.prior.validate_size(block.key, len(rows))
            scale = create_scale_map(block.prior.on, design, outcome)
            matrix[rows], shift[rows] = scale.matrix[rows], scale.shift[rows]
    for (name, sd), (_, part) in zip(smooth_sds.items(), design.penalized_terms, strict=True):
        matrix[part] = precision_factor[part]
        indices = np.arange(part.start, part.stop)
        blocks += (Block(name, Prior("Normal", sd.on, mu=0, sigma=sd), indices, is_smooth=True),)
    return CoefficientPrior(blocks, Affine(matrix, shift))


def _compute_default_rows(terms: Array, design: Design, precision_factor: Array) -> Array:
    """Compute the rows that whiten `terms` under their marginal of the unit-scale default."""
    rows, start = precision_factor[terms], int(design.has_intercept)
    is_slope, slopes = terms >= start, slice(start, design.fixed_count)
    if 0 < is_slope.sum() < design.fixed_count - start:
        covariance_factor = np.linalg.inv(precision_factor[slopes, slopes])
        triangle = rq(covariance_factor[terms[is_slope] - start], mode="economic")[0]
        rows[is_slope] = 0
        rows[np.ix_(is_slope, terms[is_slope])] = np.linalg.inv(
            triangle * np.sign(np.diag(triangle))
        )
    return rows
