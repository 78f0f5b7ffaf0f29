"""Copy a model, with some free variables replaced by functions of one whitened vector.

A replaced variable is a Deterministic, so three mechanisms keep forward sampling correct:

- A prior draw can lie outside the range of the transform (an unsorted draw of an ordered vector,
  a Gamma draw that underflows). The whitened vector's node therefore also outputs the original
  draws, and a rewrite substitutes them wherever the vector is drawn.
- `pm.do` on a variable cannot change the prior of another, so each checks its parents' values.
- `sample_vars` would recompute a variable instead of drawing it, so the model refuses that.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import deepcopy_shared_variable
from pymc.pytensorf import find_rng_nodes
from pymc.util import UNSET
from pytensor.compile import SharedVariable, optdb
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.basic import clone_get_equiv
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from pymc_reparam import names
from pymc_reparam._compat.pymc import set_dimensions
from pymc_reparam._typing import Tensor
from pymc_reparam.errors import format_values
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.selection import (
    find_data_inputs,
    find_parents,
    find_variable_inputs,
    unconstrain_variable,
)
from pymc_reparam.graph.variables import Values, create_defined_rv, substitute_variables
from pymc_reparam.transforms.approximation import Approximation


class ReplacedVariable(ViewOp):
    """An identity that marks the value of the original model's variable `variable_name`."""

    __props__ = ("variable_name",)

    def __init__(self, variable_name: str) -> None:
        self.variable_name = variable_name


def _get_original_draws(var: Tensor) -> dict[str, Tensor]:
    """Return the draws by name that a whitened vector's node outputs beside it."""
    variable_names = getattr(var.owner.op, "replaced_names", ()) if var.owner else ()
    return dict(zip(variable_names, var.owner.outputs[1:])) if variable_names else {}


@node_rewriter([ReplacedVariable])
def _substitute_original_draw(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    for var in ancestors(node.inputs):
        if (draw := _get_original_draws(var).get(node.op.variable_name)) is not None:
            return [node.outputs[0].type.filter_variable(draw)]
    return node.inputs


optdb.register(
    "pymc_reparam_original_draws",
    dfs_rewriter(_substitute_original_draw),
    "fast_run",
    "fast_compile",
    position=-1,
    overwrite_existing=True,
)


class WhitenedModel(pm.Model):
    """A model whose continuous variables are functions of one whitened vector."""

    def compile_fn(self, outs: Any, *, inputs: Any = None, **kwargs: Any) -> Any:
        """Compile as `pm.Model` does, but refuse to resample a replaced variable."""
        # Of PyMC's callers, only forward sampling passes a seed.
        if "random_seed" in kwargs and any(map(_get_original_draws, inputs or ())):
            graphs = outs if isinstance(outs, Sequence) else [outs]
            ops = [var.owner.op for var in ancestors(graphs, blockers=inputs) if var.owner]
            if resampled := {op.variable_name for op in ops if isinstance(op, ReplacedVariable)}:
                raise ValueError(
                    f"a reparameterized model cannot resample {format_values(sorted(resampled))}. "
                    "Use the original model with the same draws."
                )
        return super().compile_fn(outs, inputs=inputs, **kwargs)


def validate_interventions(model: pm.Model) -> None:
    """Raise the error of a parent that `pm.do` replaced, which a compiled sampler would hide."""
    if vectors := [rv for rv in model.free_RVs if _get_original_draws(rv)]:
        variables = [
            x for x in model.deterministics if find_variable_inputs(model, [x]) <= {*vectors}
        ]
        # Every check is then a constant, and is evaluated as the function is created.
        BatchedFunction([], variables, {rv: pt.zeros(rv.type.shape) for rv in vectors})


def rebuild_model(model: pm.Model, approximation: Approximation | None) -> pm.Model:
    """Copy `model` in the coordinates of `approximation`, or unchanged if that is None.

    PyMC's `clone_model` refuses a model with an `initval`.
    """
    named = list(model.named_vars.values())
    lengths = list(model.dim_lengths.values())
    own_data = [x for x in named + lengths if isinstance(x, SharedVariable)]
    data = {x: deepcopy_shared_variable(x) for x in own_data}
    model_type = pm.Model if approximation is None else WhitenedModel
    new = model_type(model=None, check_bounds=model.check_bounds)
    set_dimensions(new, model.coords, {})
    replaced = (
        {} if approximation is None else _add_whitened_vector(new, model, approximation, data)
    )

    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    copies = _copy_graphs(named + lengths + observed, data | replaced)
    set_dimensions(new, {}, {dim: copies[length] for dim, length in model.dim_lengths.items()})
    for name, old in model.named_vars.items():
        if old in replaced:
            continue
        var = copies[old]
        var.name = name
        new.add_named_variable(var, model.named_vars_to_dims.get(name))
        if old in model.rvs_to_values:
            new.create_value_var(
                var,
                transform=model.rvs_to_transforms[old] or UNSET,
                default_transform=None,
                value_var=copies[model.rvs_to_values[old]] if old in model.observed_RVs else None,
            )
        if old in model.free_RVs:
            new.set_initval(var, model.rvs_to_initial_values[old])
    for kind in ("free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars"):
        getattr(new, kind).extend(
            copies[old] for old in getattr(model, kind) if old not in replaced
        )
    new.name = model.name
    return new


def _copy_graphs(graphs: Sequence[Tensor], replacements: Values) -> Values:
    """Copy every variable in `graphs`, with new random generators."""
    memo = {rng: deepcopy_shared_variable(rng) for rng in find_rng_nodes(graphs)} | replacements
    return clone_get_equiv(list(memo), graphs, copy_inputs=False, copy_orphans=False, memo=memo)


def _add_whitened_vector(
    new: pm.Model, model: pm.Model, approximation: Approximation, data: Values
) -> Values:
    """Add the whitened vector to `new`, and each variable that it replaces."""
    variables, size = approximation.variables, approximation.size
    z = pt.vector(shape=(size,))
    result = approximation.backward(z)
    values, log_jacobian = result.value, result.log_jac_det
    [prior] = substitute_variables([model.logp(variables)], values | data)

    draws = {model.rvs_to_values[rv]: unconstrain_variable(model, rv) for rv in variables}
    original_draws = {rv.name: rv for rv in variables}
    for rv in variables:
        original_draws |= _get_original_draws(rv)
    copies = _copy_graphs([*draws.values(), *original_draws.values()], data)
    # NaN propagates silently, where arithmetic on infinities would make NumPy warn.
    draw = approximation.forward(
        {var: pt.switch(pt.isinf(copies[x]), np.nan, copies[x]) for var, x in draws.items()}
    )
    rv = create_defined_rv(
        "MappedPrior",
        parents=find_data_inputs([prior, draw]),
        draw=pt.specify_shape(draw, (size,)),
        value=z,
        logp=prior + log_jacobian,
        start=pt.constant(np.zeros(size)),
        auxiliary_draws=[copies[x] for x in original_draws.values()],
    )
    rv.owner.op.replaced_names = tuple(original_draws)
    free = new.register_rv(rv, _find_unused_name(model, variables))
    # The prior's own copy of the map is reused, so that a compiler can merge the two.
    originals = substitute_variables(
        substitute_variables(model.replace_rvs_by_values(variables), values), {z: free}
    )
    computed = {old: ReplacedVariable(old.name)(x) for old, x in zip(variables, originals)}
    named: Values = {}
    for old, value in computed.items():
        for parent in sorted(find_parents(model, old), key=variables.index):
            difference = abs(named[parent] - computed[parent])
            is_changed = (difference > 1e-6 * (1 + abs(computed[parent]))).any()
            message = (
                f"{parent.name!r} was replaced in a reparameterized model, where {old.name!r} "
                "cannot follow it. Apply pm.do to the original model."
            )
            value = CheckAndRaise(ValueError, message)(value, ~is_changed)
        dims = model.named_vars_to_dims.get(old.name)
        named[old] = pm.Deterministic(old.name, value, model=new, dims=dims)
    return named


def _find_unused_name(model: pm.Model, variables: Sequence[Tensor]) -> str:
    """Find a free name for the whitened vector that `names.select_reported` hides."""
    used_names, candidates = {*model.named_vars, *model.coords}, [rv.name for rv in variables]
    for i in count():
        if (name := names.get_free_name(candidates[i], "whitened")) not in used_names:
            break
        candidates.append(name)
    return name
