"""Integrate out the largest grouping, where its levels have too few rows to be nearly Gaussian.

Given the other parameters the levels are independent, so each is a one-dimensional integral. A
randomly shifted lattice estimates it without bias, which keeps Metropolis-Hastings exact (Andrieu
and Roberts, 2009), and with so little variance that thousands of estimates can be multiplied. Each
level's effect is then drawn from the nodes of its lattice, by weight.
"""

from typing import NamedTuple

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import map_in_threads
from pymc_reparam.laplace.mode import Mode, find_mode
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.linalg.nested import LevelIndex
from pymc_reparam.samplers.target import COSTLY_WIDTH, MAX_SEARCH_SIZE, Target

_NODE_COUNTS = (6, 8, 11, 16, 24)


def can_integrate(target: Target) -> bool:
    is_small = len(target.unwhitened) + len(target.dense) <= MAX_SEARCH_SIZE
    return bool(target.geometry.create_level_density) and is_small and not target.is_multimodal


class _Quadrature(NamedTuple):
    logp: Array
    states: Array
    """Points of the whole model, with each level drawn from its nodes."""
    nodes: Array
    weights: Array


class IntegratedDensity:
    """A density over the other coordinates and an auxiliary one, which seeds the lattices."""

    def __init__(self, target: Target) -> None:
        assert target.geometry.create_level_density is not None
        self._joint, self._levels = target.density, target.geometry.create_level_density()
        self.kept = np.delete(np.arange(self._joint.size), self._levels.indices)
        self.size, self.start = len(self.kept) + 1, np.append(self._joint.start[self.kept], 0)
        level_count = len(self._levels.indices)
        self._means, self._sds = np.zeros(level_count), np.full(level_count, 1.3)
        self._level_index = LevelIndex(self._levels.row_levels, level_count)
        self.node_count = _NODE_COUNTS[-2]

    @property
    def width(self) -> int:
        return self.node_count * len(self._levels.row_levels)

    def _integrate_levels(self, points: Array) -> _Quadrature:
        seeds, count = np.ascontiguousarray(points[:, -1]).view(np.uint64).tolist(), self.node_count
        uniforms = [np.random.default_rng(seed).random((2, len(self._means))) for seed in seeds]
        shifts, thresholds = np.swapaxes(uniforms, 0, 1)
        states = np.zeros((len(points), self._joint.size))
        states[:, self.kept] = points[:, :-1]
        with np.errstate(all="ignore"):
            # A logit maps the uniform lattice on (0, 1) to the real line.
            lower = shifts[:, None] + np.arange(count)[:, None]
            upper, scales = count - lower, self._sds * 0.68 * np.sqrt(count)
            nodes = np.log(lower / upper) * scales + self._means
            other_terms, row_logp, deviations = self._levels.evaluate_terms(
                *self._joint.unravel_points(states).values(), nodes
            )
            level_logp = self._level_index.sum_by_level(row_logp)
            level_logp -= 0.5 * deviations**2
            maxima = np.fmax.reduce(level_logp, axis=1)
            level_logp -= maxima[:, None]
            weights = np.exp(level_logp, out=level_logp)
            weights /= lower * upper
            np.fmax(weights, 0, out=weights)
            # `cumsum` is several times slower along an axis that is not the last.
            cumulative = weights.copy()
            for node in range(1, count):
                cumulative[:, node] += cumulative[:, node - 1]
            totals = cumulative[:, -1]
            logp = other_terms + (maxima + np.log(totals * scales * count)).sum(axis=1)
            logp -= points[:, -1] ** 2 / 2
            selected = (cumulative < (totals * thresholds)[:, None]).sum(axis=1, keepdims=True)
        states[:, self._levels.indices] = np.take_along_axis(nodes, selected, 1)[:, 0]
        return _Quadrature(replace_non_finite(logp), states, nodes, weights)

    def evaluate_states(self, points: Array, threads: int = 1) -> tuple[Array, Array]:
        blocks = np.array_split(points, -(-len(points) // max(2**17 // self.width, 1)))
        results = map_in_threads(lambda block: self._integrate_levels(block)[:2], blocks, threads)
        logp, states = map(np.concatenate, zip(*results))
        return logp, states

    def __call__(self, points: Array) -> Array:
        return self.evaluate_states(points)[0]

    def adapt_lattices(self, point: Array) -> None:
        """Match each lattice to its level's conditional mean and sd at `point`."""
        _, _, [nodes], [weights] = self._integrate_levels(point[None])
        weights = weights / weights.sum(axis=0)
        self._means = (weights * nodes).sum(axis=0)
        sds = np.sqrt((weights * (nodes - self._means) ** 2).sum(axis=0))
        self._sds = np.maximum(sds, self._sds / 2)

    def select_node_count(self, point: Array) -> None:
        """Use the fewest nodes with a small variance at `point`; more, where they are cheap."""
        points = np.tile(point, (12, 1))
        points[:, -1] = 1e-6 * np.arange(12)
        for count in _NODE_COUNTS:
            self.node_count = count
            if self(points).std() < (0.3 if self.width > COSTLY_WIDTH else 0.02):
                return


class IntegratedTarget(Target):
    """The hyperparameters and the dense block of `joint` are its unwhitened coordinates."""

    def __init__(self, joint: Target) -> None:
        self.joint, self.model, self.geometry = joint, joint.model, joint.geometry
        self.density = self.integrated = density = IntegratedDensity(joint)  # type: ignore[assignment]
        self.unwhitened = np.searchsorted(density.kept, np.append(joint.unwhitened, joint.dense))
        self.whitened = np.delete(np.arange(density.size), self.unwhitened)
        self.dense, self._candidates = joint.dense[:0], None
        axes, dense_axes = np.hsplit(self.create_axes(self.unwhitened), [len(joint.unwhitened)])
        mode = Mode(density.start, axes, 0.0)
        # The hyperparameters first, since the dense block's curvature costs its size squared.
        for _ in range(2):
            mode = find_mode(density, mode.point, mode.covariance_factor, max_iterations=3)
            density.adapt_lattices(mode.point)
        density.select_node_count(mode.point)
        axes = np.hstack([mode.covariance_factor, dense_axes])
        self.marginal_mode = find_mode(density, mode.point, axes, max_iterations=30)
        density.adapt_lattices(self.marginal_mode.point)

    @property
    def state_size(self) -> int:
        return self.joint.density.size

    def evaluate_states(self, points: Array, threads: int) -> tuple[Array, Array]:
        return self.integrated.evaluate_states(points, threads)
