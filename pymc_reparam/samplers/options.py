"""The arguments that `sample` shares with `pm.sample`, whichever sampler is used."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import constant_fold

from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.graph.batched import BatchedFunction, evaluate_constants
from pymc_reparam.graph.selection import unconstrain_variable
from pymc_reparam.samplers.output import create_dataset
from pymc_reparam.samplers.plain import InitialValues

_IDATA_KEYS = ("log_likelihood", "log_prior", "include_transformed", "coords", "dims")


def validate_options(
    model: pm.Model,
    chains: int,
    var_names: Sequence[str] | None,
    initvals: InitialValues,
    target_accept: float | None,
    idata_kwargs: Mapping[str, Any],
) -> None:
    """Raise `ValueError` for an invalid argument, before any time is spent on sampling."""
    if target_accept is not None and not (
        isinstance(target_accept, Real) and 0 < target_accept < 1
    ):
        raise ValueError(f"target_accept must be between 0 and 1, got {target_accept!r}.")
    for key in idata_kwargs:
        if key not in _IDATA_KEYS:
            raise create_unknown_name_error("key of idata_kwargs", key, _IDATA_KEYS)
    if var_names is not None:
        known = [x.name for x in model.free_RVs + model.deterministics]
        if not len(var_names):
            raise ValueError("var_names must name at least one variable, got none.")
        for name in var_names:
            if name not in known:
                raise create_unknown_name_error("variable in var_names", name, known)
    if isinstance(initvals, Sequence) and len(initvals) != chains:
        raise ValueError(
            f"initvals must have {chains} entries, one per chain, got {len(initvals)}."
        )
    for values in initvals if isinstance(initvals, Sequence) else [initvals]:
        for key, value in (values or {}).items():
            _validate_initial_value(model, key if isinstance(key, str) else key.name, value)


def _validate_initial_value(model: pm.Model, name: str, value: Any) -> None:
    variables = {x.name: x for x in model.value_vars + model.free_RVs}
    if (var := variables.get(name, variables.get(model.name_for(name)))) is None:
        known = [rv.name for rv in model.free_RVs]
        raise create_unknown_name_error("free variable in initvals", name, known)
    if var in model.free_RVs and not isinstance(value, str):
        [shape] = evaluate_constants(
            pt.as_tensor(*constant_fold([var.shape], raise_not_constant=False))
        )
        if np.shape(value) != tuple(shape):
            raise ValueError(
                f"initvals[{name!r}] must have the shape {tuple(shape.tolist())}, "
                f"got {np.shape(value)}."
            )


def apply_idata_kwargs(model: pm.Model, idata: xr.DataTree, options: Mapping[str, Any]) -> None:
    """Add the groups, variables and labels that `options` ask for to `idata`."""
    for key, compute in (
        ("log_likelihood", pm.compute_log_likelihood),
        ("log_prior", pm.stats.compute_log_prior),
    ):
        if names := options.get(key):
            compute(
                idata, var_names=None if names is True else names, model=model, progressbar=False
            )
    if options.get("include_transformed"):
        idata["posterior"] = _add_transformed(model, idata.posterior.to_dataset())
    if "dims" in options or "coords" in options:
        for name, group in list(idata.children.items()):
            idata[name] = _assign_labels(group.to_dataset(), options)


def _add_transformed(model: pm.Model, posterior: xr.Dataset) -> xr.Dataset:
    transformed = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
    observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    graphs = [unconstrain_variable(model, rv) for rv in transformed]
    draws = [posterior[rv.name].values for rv in model.free_RVs]
    values = BatchedFunction(model.free_RVs, graphs, observed)(
        *(x.reshape(-1, *x.shape[2:]) for x in draws)
    )
    arrays = {
        model.rvs_to_values[rv].name: x.reshape(*draws[0].shape[:2], *x.shape[1:])
        for rv, x in zip(transformed, values)
    }
    return posterior.assign(create_dataset(model, arrays, ("chain", "draw")))


def _assign_labels(dataset: xr.Dataset, options: Mapping[str, Any]) -> xr.Dataset:
    for name, dims in options.get("dims", {}).items():
        if name in dataset:
            variable = dataset.variables[name]
            leading = variable.dims[: variable.ndim - len(dims)]
            dataset = dataset.assign({name: ((*leading, *dims), variable.values)})
    coords = {dim: list(x) for dim, x in options.get("coords", {}).items() if dim in dataset.dims}
    return drop_unused_coords(dataset.assign_coords(coords))


def select_variables(model: pm.Model, posterior: xr.Dataset, names: Sequence[str]) -> xr.Dataset:
    """Drop the model's variables that are not among `names`."""
    dropped = [x for x in posterior.data_vars if x in model.named_vars and x not in names]
    return drop_unused_coords(posterior.drop_vars(dropped))


def drop_unused_coords(dataset: xr.Dataset) -> xr.Dataset:
    """Drop the coordinates of dimensions that no variable has."""
    used = {dim for name in dataset.data_vars for dim in dataset.variables[name].dims}
    return dataset.drop_vars(set(dataset.coords) - used)
