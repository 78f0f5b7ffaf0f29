"""Validate a model for graph analysis, and select the variables that can be transformed."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pymc as pm
from pymc.data import MinibatchOp
from pymc.logprob.transforms import CircularTransform
from pytensor.compile import SharedVariable
from pytensor.graph import Apply
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Mul
from pytensor.tensor import TensorType
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType

from pymc_reparam._typing import Tensor
from pymc_reparam.errors import ApproximationError, format_values


def validate_model(model: Any, caller: str) -> None:
    """Raise if `model` is not a root `pm.Model` of plain tensors with a deterministic density."""
    if not isinstance(model, pm.Model):
        raise TypeError(f"{caller} takes a pm.Model, not a {type(model).__name__}.")
    if model.parent is not None:
        raise ValueError(
            f"model {model.name!r} is nested in another, so it is only a part of a posterior. "
            f"Pass model.root to {caller}."
        )
    if xtensor_names := [rv.name for rv in model.basic_RVs if not isinstance(rv.type, TensorType)]:
        raise ValueError(
            f"{caller} cannot read {format_values(xtensor_names)} from pymc.dims. "
            "Write them as plain PyMC distributions with dims=."
        )
    for term in model.basic_RVs + model.potentials:
        inputs = ancestors([term, model.rvs_to_values.get(term, term)])
        if any(var.owner and isinstance(var.owner.op, MinibatchOp) for var in inputs):
            raise ValueError(
                f"{term.name!r} uses pm.Minibatch, which makes its log density random. "
                f"Give {caller} a model of the whole data."
            )


def validate_precision(model: pm.Model) -> None:
    """Raise `ApproximationError` if rounding would dominate finite differences of the density."""
    if names := [rv.name for rv in get_continuous_variables(model) if rv.dtype != "float64"]:
        raise ApproximationError(
            f"{format_values(names)} are not float64, which finite differences require",
            "pytensor.config.floatX = 'float64'",
            names,
        )


def get_continuous_variables(model: pm.Model) -> list[Tensor]:
    """Return the free variables with a floating-point dtype."""
    return [rv for rv in model.free_RVs if rv.dtype.startswith("float")]


def find_periodic_variables(model: pm.Model, variables: Iterable[Tensor]) -> list[Tensor]:
    """Find those `variables` whose density repeats along their unconstrained values."""
    return [x for x in variables if isinstance(model.rvs_to_transforms[x], CircularTransform)]


def find_variable_inputs(model: pm.Model, graphs: Iterable[Tensor]) -> set[Tensor]:
    """Find the model's random variables that `graphs` depend on directly."""
    return set(ancestors(graphs, blockers=model.basic_RVs)) & set(model.basic_RVs)


def get_core_op(node: Apply) -> Any:
    """Get the operation that a `Blockwise` or an `Elemwise` node broadcasts, or the node's own."""
    return getattr(node.op, "core_op", getattr(node.op, "scalar_op", node.op))


def iterate_products(model: pm.Model, graphs: Iterable[Tensor]) -> Iterator[list[set[Tensor]]]:
    """Yield, for each product in `graphs`, the random variables that each operand depends on."""
    for node in toposort(graphs, model.basic_RVs):
        if isinstance(get_core_op(node), Dot | Mul):
            yield [find_variable_inputs(model, [x]) for x in node.inputs]


def find_parents(model: pm.Model, rv: Tensor) -> set[Tensor]:
    """Find the model's random variables that the parameters of `rv` depend on directly."""
    return find_variable_inputs(model, rv.owner.inputs)


def iterate_predictors(
    model: pm.Model, outcome: Tensor, variables: Collection[Tensor]
) -> Iterator[tuple[Tensor, set[Tensor]]]:
    """Yield the arrays on every path from `variables` to `outcome`, the nearest to it first.

    Each comes with the variables that `outcome` also depends on by other paths.
    """
    for node in reversed(list(toposort(outcome.owner.inputs, model.basic_RVs))):
        var = node.outputs[0]
        if getattr(var, "dtype", None) == "float64" and var.ndim == outcome.ndim:
            bypassing = set(ancestors(outcome.owner.inputs, [var, *model.basic_RVs]))
            if bypassing.isdisjoint(variables):
                yield var, bypassing


def find_data_inputs(graphs: Iterable[Tensor], blockers: Collection[Tensor] = ()) -> list[Tensor]:
    """Find the shared variables of `graphs` other than random generators."""
    shared = [var for var in ancestors(graphs, blockers) if isinstance(var, SharedVariable)]
    return [var for var in shared if not isinstance(var.type, RandomType)]


def unconstrain_variable(model: pm.Model, rv: Tensor) -> Tensor:
    """Apply the forward transform of `rv`, if it has one."""
    transform = model.rvs_to_transforms[rv]
    return rv if transform is None else transform.forward(rv, *rv.owner.inputs)


def get_transformable_variables(model: pm.Model) -> list[Tensor]:
    """Return the continuous variables that can be drawn jointly, before all other variables.

    A variable whose bounds are data is excluded: its value would change with `pm.set_data`.
    """
    transformable: list[Tensor] = []
    for rv in get_continuous_variables(model):
        bounds = find_data_inputs([unconstrain_variable(model, rv)], model.basic_RVs)
        if data_inputs := set(bounds) - set(find_data_inputs([rv])):
            raise ValueError(
                f"the transform of {rv.name!r} references the data "
                f"{format_values(map(str, data_inputs))}, which cannot be copied to a new model. "
                "Pass constants to the transform."
            )
        has_own_node = sum(other.owner is rv.owner for other in model.basic_RVs) == 1
        if has_own_node and not bounds and find_parents(model, rv) <= set(transformable):
            transformable.append(rv)
    return transformable
