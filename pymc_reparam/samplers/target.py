"""The density that samplers draw from, and what is known of its geometry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction, evaluate_constants
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.laplace.mixed import MixedModel
from pymc_reparam.laplace.mode import Mode, find_mode
from pymc_reparam.laplace.multimodal import (
    LineProfile,
    ModeCandidates,
    scan_line,
    search_modes,
    select_modes,
)

COSTLY_WIDTH = 5_000
"""From this many array elements for each point, the density outweighs the fixed cost of a fit."""
MAX_SEARCH_SIZE = 100
"""The most coordinates whose curvature is estimated by finite differences."""
_MIN_LOG_MASS, _MIN_EXPANDED_LOG_MASS = -12.0, -8.0


@dataclass(frozen=True)
class LevelDensity:
    """The density split by the levels of one grouping with a single effect."""

    indices: Array
    """The whitened coordinate of each level."""
    row_levels: Array
    """The level of each row."""
    evaluate_terms: BatchedFunction
    """From the value variables, at which `indices` are zero, and values of those coordinates (by
    node and level) to: the terms without the grouping, each row's weighted log density by node,
    and the standard normal deviations by node."""


@dataclass(frozen=True)
class Geometry:
    """Known properties of the posterior. The defaults assume none."""

    whitened: Array = field(default_factory=lambda: np.zeros(0, int))
    """The coordinates that are nearly standard normal given the others."""
    dense: Array = field(default_factory=lambda: np.zeros(0, int))
    """Those among them that belong to no large grouping."""
    is_analysed: bool = False
    """The posterior has one mode unless `propose_modes` is given."""
    is_hierarchical: bool = False
    is_gaussian: bool = False
    """The likelihood is Gaussian in the whitened coordinates."""
    is_separated: bool = False
    """Some direction is bounded by the prior alone."""
    requires_mode_search: bool = False
    """Further modes are too likely for a sampler to ignore where they cannot be searched for."""
    has_multimodal_levels: bool = False
    propose_modes: Callable[[Mode], ModeCandidates] | None = None
    compute_coefficients: Callable[[Array], Array] | None = None
    """From points to the model's coefficients, along each of which the density can be skewed."""
    create_whitened_target: Callable[[], Target] | None = None
    """The same posterior, for a mode search that these coordinates do not allow."""
    create_level_density: Callable[[], LevelDensity] | None = None
    create_mixed_model: Callable[[], MixedModel | None] | None = None


class Target:
    def __init__(
        self,
        model: pm.Model,
        density: LogDensity | None = None,
        geometry: Geometry | None = None,
        checked_names: Sequence[str] | None = None,
        effect_names: Sequence[str] = (),
    ) -> None:
        """`density` has the value variables of `model`, whose variables the result reports.

        Convergence is checked on `checked_names`, by default the free variables, and on the group
        effects `effect_names`.
        """
        self.model, self.density = model, density or LogDensity(model)
        self.labels: Any = model
        """Has the `named_vars_to_dims` and the `coords` of the results."""
        self.geometry = geometry or Geometry()
        self.checked_names = checked_names or [rv.name for rv in model.free_RVs]
        self.effect_names = effect_names
        self.whitened, self.dense = self.geometry.whitened, self.geometry.dense
        self.unwhitened = np.delete(np.arange(self.density.size), self.whitened)
        self.get_warm_points: Callable[[], Array] | None = None
        """Set by a sampler whose warm-up has reached the posterior, for the next one's starts."""

    @cached_property
    def mixed_model(self) -> MixedModel | None:
        create = self.geometry.create_mixed_model
        return create() if create else None

    @property
    def state_size(self) -> int:
        return self.density.size

    def evaluate_states(self, points: Array, threads: int) -> tuple[Array, Array]:
        """The log density of each point, and the state of the model that it represents."""
        return self.density(points, threads), points

    def compute_variables(self, points: Array) -> dict[str, Array]:
        """Compute the model's free variables and deterministics at each point."""
        variables = self.model.free_RVs + self.model.deterministics
        values = self.density.unravel_points(points)
        # A free variable without a transform is a view of the points, which can be large.
        derived = [var for var in variables if var.name not in values]
        results = self.density.create_evaluator(derived)(*values.values())
        values |= {var.name: result for var, result in zip(derived, results)}
        return {var.name: values[var.name] for var in variables}

    def compute_points(self, variables: Mapping[str, Array]) -> Array:
        """Invert `compute_variables`."""
        rvs, transforms = self.model.free_RVs, self.model.rvs_to_transforms
        values = [
            rv if transforms[rv] is None else transforms[rv].forward(rv, *rv.owner.inputs)
            for rv in rvs
        ]
        arrays = BatchedFunction(rvs, values)(*(variables[rv.name] for rv in rvs))
        return np.hstack([array.reshape(len(array), -1) for array in arrays])

    def get_data(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Get the model's observed and constant data by name, without copying them."""
        model = self.model
        observed = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
        inputs, values = set(ancestors(model.basic_RVs)), set(model.rvs_to_values.values())
        constants = {x.name: x for x in model.data_vars if x in inputs or x not in values}
        return (
            dict(zip(observed, evaluate_constants(*observed.values()))),
            dict(zip(constants, evaluate_constants(*constants.values()))),
        )

    def create_axes(self, indices: Array) -> Array:
        axes = np.zeros((self.density.size, len(indices)))
        axes[indices, np.arange(len(indices))] = 1
        return axes

    @property
    def has_usable_mode(self) -> bool:
        """False if the model is too large, or a hierarchy's joint mode would be at sd = 0."""
        has_funnel = self.geometry.is_hierarchical and not len(self.whitened)
        return len(self.unwhitened) <= MAX_SEARCH_SIZE and not has_funnel

    @cached_property
    def marginal_mode(self) -> Mode:
        """The mode over the unwhitened coordinates."""
        return find_mode(self.density, self.density.start, self.create_axes(self.unwhitened))

    @cached_property
    def main_mode(self) -> Mode:
        """`marginal_mode`, with axes for the dense block too."""
        mode = self.marginal_mode
        axes = np.hstack([mode.covariance_factor, self.create_axes(self.dense)])
        return Mode(mode.point, axes, mode.log_density)

    @cached_property
    def joint_mode(self) -> Mode:
        """`main_mode`, with the correlation of coefficients and scalars that whitening ignores."""
        mode = self.main_mode
        if not len(self.unwhitened) or not len(self.dense):
            return mode
        return find_mode(self.density, mode.point, mode.covariance_factor, max_iterations=10)

    @cached_property
    def _candidates(self) -> ModeCandidates | None:
        propose_modes = self.geometry.propose_modes
        if propose_modes is None or not self.has_usable_mode:
            return None
        return propose_modes(self.main_mode) if np.isfinite(self.main_mode.log_density) else None

    @property
    def can_search_modes(self) -> bool:
        size = len(self.unwhitened) + len(self.dense)
        return size <= MAX_SEARCH_SIZE and self._candidates is not None

    @cached_property
    def _profiles(self) -> list[LineProfile]:
        lines = self._candidates.lines if self._candidates else ()
        return [scan_line(self.density, self.main_mode, line) for line in lines]

    @cached_property
    def multimodal_profiles(self) -> list[LineProfile]:
        """The lines through the main mode that cross another. With k, there may be 2**k modes."""
        return [profile for profile in self._profiles if profile.is_multimodal]

    @cached_property
    def modes(self) -> list[Mode]:
        """The modes found, in decreasing order of mass. Not all, if several lines cross modes."""
        main = self.main_mode
        if not self._candidates or not self.can_search_modes:
            return [main]
        profiles = self._profiles if len(self.multimodal_profiles) < 2 else []
        modes = self._add_modes([main], main, profiles, self._candidates.starts)
        # A narrow mode, which fits only part of the rows, has outliers and neighbours of its own.
        assert self.geometry.propose_modes is not None
        others = [mode for mode in modes if mode.log_volume < main.log_volume - 1]
        for mode in select_modes([main, *others], _MIN_EXPANDED_LOG_MASS)[:3]:
            if mode is not main:
                lines = self.geometry.propose_modes(mode).lines
                profiles = [scan_line(self.density, mode, line) for line in lines]
                modes = self._add_modes(modes, mode, profiles)
        return modes

    def _add_modes(
        self, modes: list[Mode], origin: Mode, profiles: list[LineProfile], *starts: Array
    ) -> list[Mode]:
        """Optimize from `starts`, and from the local maxima of lines through `origin`."""
        factor, blocks = origin.covariance_factor, [origin.point[None][:0], *starts]
        for profile in profiles:
            positions = profile.local_maxima[np.abs(profile.local_maxima) > 0.3]
            blocks.append(
                origin.point + np.outer(positions, origin.compute_step(profile.direction))
            )
        if not len(points := np.vstack(blocks)):
            return modes
        log_densities = self.density(points)
        modes = search_modes(
            self.density,
            points[np.argsort(-log_densities)[: np.isfinite(log_densities).sum()]],
            partial(find_mode, self.density, axes=factor, max_iterations=40),
            modes,
            min_barrier=0.1,
            max_optimizations=8,
        )
        return select_modes(modes, _MIN_LOG_MASS)

    @property
    def has_several_modes(self) -> bool:
        return self.can_search_modes and len(self.modes) > 1

    @cached_property
    def is_multimodal(self) -> bool:
        if self.geometry.create_whitened_target and not self.has_usable_mode:
            return self.geometry.create_whitened_target().is_multimodal
        return bool(self.multimodal_profiles) or self.has_several_modes

    def create_starts(self, count: int, rng: np.random.Generator) -> Array:
        """Dispersed points, some in each mode, so that R-hat can detect chains that differ."""
        jitter = rng.uniform(-1, 1, (count, self.density.size))
        centres = np.tile(self.density.start, (count, 1))
        if self.has_several_modes:
            for index in range(count):
                mode = self.modes[index % len(self.modes)]
                centres[index], factor = mode.point, mode.covariance_factor
                jitter[index] = factor @ jitter[index, : factor.shape[1]]
        elif self.get_warm_points is not None:
            points = self.get_warm_points()
            centres, jitter = points[np.arange(count) % len(points)], jitter / 100
        elif len(self.whitened) and self.has_usable_mode:
            centres[:], indices = self.marginal_mode.point, self.unwhitened
            factor = self.marginal_mode.covariance_factor[indices]
            jitter[:, indices] = jitter[:, indices] @ factor.T
        for _ in range(12):
            is_invalid = np.isinf(self.density(centres + jitter))
            if not is_invalid.any():
                return centres + jitter
            jitter[is_invalid] /= 10
        raise ValueError(
            "the log density is not finite where sampling starts; model.debug() shows which term."
        )
