"""From flat chains to checked draws, and to the DataTree that `pm.sample` would return."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_reparam._compat.xarray import create_flat_tree, create_unaligned_dataset
from pymc_reparam._typing import Array
from pymc_reparam.diagnostics.checks import check_convergence
from pymc_reparam.samplers.target import Target

MIN_EFFICIENCY = 0.3
"""With a smaller bulk ESS for each draw, `sampler="auto"` thins more or tries the next sampler."""


@dataclass(frozen=True)
class SamplerResult:
    posterior: xr.Dataset
    stats: dict[str, Array]
    """Under ArviZ's names, and only those that the sampler computed: always `lp`, then
    `acceptance_rate`, `diverging`, `tree_depth`, `n_steps`, `step_size` and `energy`."""
    attrs: dict[str, Any]
    problems: list[str]
    efficiency: float
    thinned_posterior: xr.Dataset | None = None
    """All variables at some of the draws, if `posterior` leaves the group effects out."""

    @property
    def is_efficient(self) -> bool:
        return not self.problems and self.efficiency >= MIN_EFFICIENCY

    def estimate_thinning(self) -> int:
        """Estimate the thinning with which a repeat of this unthinned run would be efficient."""
        return int(np.clip(np.ceil(0.6 / self.efficiency), 2, 8))


def create_dataset(
    model: pm.Model, arrays: dict[str, Array], leading_dims: tuple[str, ...] = ()
) -> xr.Dataset:
    """Arrays with the model's dimensions and coordinates, after the `leading_dims`."""
    variables = {}
    axes: dict[str, Any] = {}
    for name, values in arrays.items():
        named = model.named_vars_to_dims.get(name) or [None] * (values.ndim - len(leading_dims))
        dims = (*leading_dims, *(dim or f"{name}_dim_{i}" for i, dim in enumerate(named)))
        variables[name] = (dims, values)
        for dim, size in zip(dims, values.shape):
            labels = model.coords.get(dim)
            axes[dim] = range(size) if labels is None else tuple((type(x), x) for x in labels)
    return create_unaligned_dataset(variables, _create_coordinates(tuple(axes.items())))


@lru_cache(maxsize=16)
def _create_coordinates(axes: tuple[tuple[str, Any], ...]) -> xr.Coordinates:
    """Indexes cost more than the rest of a dataset. Labels come with their types, as 1 == True."""
    return xr.Coordinates(
        {
            dim: np.arange(len(axis)) if isinstance(axis, range) else [label for _, label in axis]
            for dim, axis in axes
        }
    )


def create_result(
    target: Target,
    points: Array,
    stats: dict[str, Array],
    attrs: dict[str, Any],
    problems: Sequence[str] = (),
    *,
    weighs_modes: bool = False,
) -> SamplerResult:
    """Check `points`, which are flat and unconstrained, with the axes chain, draw and coordinate.

    `problems` are the sampler's own. Unless it `weighs_modes`, a multimodal target is one too.
    """
    posterior = _create_posterior(target, points)
    return check_posterior(target, posterior, stats, attrs, problems, weighs_modes=weighs_modes)


def check_posterior(
    target: Target,
    posterior: xr.Dataset,
    stats: dict[str, Array],
    attrs: dict[str, Any],
    problems: Sequence[str] = (),
    *,
    weighs_modes: bool = False,
) -> SamplerResult:
    """Like `create_result`, for draws that are already the model's variables."""
    checked, effects = (
        [name for name in group if name in posterior]
        for group in (target.checked_names, target.effect_names)
    )
    report = check_convergence(posterior, checked, stats.get("diverging"), effects)
    problems = [*problems, *report.problems]
    if not weighs_modes and target.is_multimodal:
        count = max(len(target.modes), 2)
        problems.append(
            f"the posterior has at least {count} modes, whose relative mass this sampler cannot "
            "estimate"
        )
    return SamplerResult(posterior, stats, attrs, problems, report.efficiency)


def _create_posterior(target: Target, points: Array) -> xr.Dataset:
    values = target.compute_variables(points.reshape(-1, target.density.size))
    arrays = {name: x.reshape(*points.shape[:2], *x.shape[1:]) for name, x in values.items()}
    return create_dataset(target.labels, arrays, ("chain", "draw"))


def _get_read_only_view(values: Array) -> Array:
    """The model's own array can be too large to copy, and must not be written to."""
    view = values.view()
    view.flags.writeable = False
    return view


def create_data_groups(target: Target) -> dict[str, xr.Dataset]:
    observed, constants = target.get_data()
    groups = {
        "observed_data": {name: values.copy() for name, values in observed.items()},
        "constant_data": {name: _get_read_only_view(x) for name, x in constants.items()},
    }
    return {
        name: create_dataset(target.labels, arrays) for name, arrays in groups.items() if arrays
    }


def create_datatree(target: Target, result: SamplerResult, seconds: float) -> xr.DataTree:
    attrs: dict[str, Any] = {
        "created_at": datetime.now(UTC).isoformat(),
        "inference_library": "pymc_reparam",
        "sampling_time": seconds,
        "sample_dims": ["chain", "draw"],
        **result.attrs,
    }
    dims = ("chain", "draw")
    stats = create_unaligned_dataset(
        {name: (dims, values) for name, values in result.stats.items()},
        _create_coordinates(tuple((dim, range(result.posterior.sizes[dim])) for dim in dims)),
    )
    stats.attrs.update(attrs)
    result.posterior.attrs.update(attrs)
    groups = {"posterior": result.posterior, "sample_stats": stats}
    if result.thinned_posterior is not None:
        groups["thinned_posterior"] = result.thinned_posterior.assign_attrs(result.posterior.attrs)
    return create_flat_tree(groups | create_data_groups(target))
