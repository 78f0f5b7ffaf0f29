"""Search for further modes, from starting points and along lines through the main mode.

Importance weights cannot reveal a mode that is never proposed, and a sampler with local steps
cannot estimate the relative mass of separated modes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import LogDensityFunction, Mode

_SEGMENT_FRACTIONS = np.unique([0.02, 0.98, *np.linspace(0, 1, 17)])[:, None]
_DISTANCES = np.geomspace(0.25, 1e5, 44)
_LINE_GRID = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
_OFFSETS = np.geomspace(1e-4, 8, 16)
_ANCHOR_GRID = np.concatenate([-_OFFSETS, [0], _OFFSETS])
_MIN_BARRIER = 1.0
"""The drop in log density between two local maxima of a line that makes them separate modes."""
_MIN_LINE_MASS = 1e-4
"""A mode with a smaller fraction of a line's mass is ignored."""


@dataclass(frozen=True)
class Line:
    """A line through the main mode, in the coordinates that its covariance factor whitens."""

    direction: Array
    """A unit vector, as `Mode.compute_step` reads it."""
    anchors: Array = field(default_factory=lambda: np.zeros(0))
    """Positions where a narrow mode is plausible, so the grid is refined there."""


@dataclass(frozen=True)
class ModeCandidates:
    """Where a model's front end expects further modes."""

    starts: Array
    lines: Sequence[Line] = ()


@dataclass(frozen=True)
class LineProfile:
    direction: Array
    positions: Array
    log_densities: Array

    @property
    def masses(self) -> Array:
        """The fraction of the line's mass between each two positions."""
        return integrate_intervals(self.positions, self.log_densities)

    @property
    def local_maxima(self) -> Array:
        values = self.log_densities
        return self.positions[1:-1][(values[1:-1] > values[:-2]) & (values[1:-1] > values[2:])]

    @property
    def is_multimodal(self) -> bool:
        values, mass_below = self.log_densities, np.append(0, self.masses.cumsum())
        left, right = np.maximum.accumulate(values), np.maximum.accumulate(values[::-1])[::-1]
        is_barrier = values < np.minimum(left, right) - _MIN_BARRIER
        return bool((is_barrier & (np.minimum(mass_below, 1 - mass_below) > _MIN_LINE_MASS)).any())


def integrate_intervals(positions: Array, log_densities: Array) -> Array:
    """The normalized mass of each interval, exact where the log density is linear in it."""
    values = np.maximum(log_densities - log_densities.max(), -100)
    drop = np.abs(np.diff(values)) + 1e-9
    masses = np.diff(positions) * np.exp(np.maximum(values[1:], values[:-1]))
    masses *= -np.expm1(-drop) / drop
    return masses / masses.sum()


def scan_line(logp: LogDensityFunction, mode: Mode, line: Line) -> LineProfile:
    positions = np.union1d(_LINE_GRID, np.add.outer(line.anchors, _ANCHOR_GRID))
    points = mode.point + np.outer(positions, mode.compute_step(line.direction))
    return LineProfile(line.direction, positions, logp(points))


def search_modes(
    logp: LogDensityFunction,
    starts: Iterable[Array],
    optimize: Callable[[Array], Mode | None],
    known: Sequence[Mode] = (),
    *,
    min_barrier: float,
    max_optimizations: int,
    is_periodic: Array | bool = False,
) -> list[Mode]:
    """The distinct modes among `known` and those that `optimize` reaches from `starts`.

    Two points are in one mode unless the log density between them drops by `min_barrier`. A start
    below a `known` mode and connected to any mode is skipped. `optimize` returns None on failure.
    """

    def is_connected(point: Array, mode: Mode) -> bool:
        difference = mode.point - point
        difference = np.where(is_periodic, (difference + np.pi) % (2 * np.pi) - np.pi, difference)
        values = logp(point + _SEGMENT_FRACTIONS * difference)
        return not values.min() < min(values[0], values[-1]) - min_barrier

    modes, remaining = list(known), max_optimizations
    for start in starts:
        if not remaining:
            break
        if known:
            [value] = logp(start[None])
            if any(value < m.log_density + min_barrier and is_connected(start, m) for m in modes):
                continue
        remaining -= 1
        if (found := optimize(start)) is None:
            continue
        connected = [mode for mode in modes if is_connected(found.point, mode)]
        if all(found.log_density > mode.log_density for mode in connected):
            modes = [mode for mode in modes if all(mode is not other for other in connected)]
            modes.append(found)
    return modes


def select_modes(
    modes: Sequence[Mode], min_log_mass: float, max_log_volume: float = np.inf
) -> list[Mode]:
    """The modes within `min_log_mass` of the largest mass, in decreasing order of mass.

    A mode's log volume counts as at most `max_log_volume` above that of the highest mode.
    """
    if len(modes) == 1:
        return list(modes)
    limit = max(modes, key=lambda mode: mode.log_density).log_volume + max_log_volume
    masses = np.array([mode.log_density + min(mode.log_volume, limit) for mode in modes])
    return [modes[i] for i in np.argsort(-masses) if masses[i] >= masses.max() + min_log_mass]
