"""Random variables defined by a draw and a log density, and data-dependent constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.sparse  # noqa: F401 - PyMC loads it when the first variable is observed
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.pytensorf import collect_default_updates
from pytensor.graph import graph_replace

from pymc_reparam._compat.pymc import register_logprob, register_support_point, set_print_name
from pymc_reparam._compat.pytensor import clear_shape_inference_cache
from pymc_reparam._typing import Tensor

type Values = dict[Tensor, Tensor]
"""An expression for each of the model's value variables."""

DATA_CONSTANT_NAME = "data_constant"


def substitute_variables(graphs: Sequence[Tensor], values: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Copy `graphs` with each key of `values` replaced by its value, cast to the same type."""
    typed = {old: old.type.filter_variable(new.astype(old.dtype)) for old, new in values.items()}
    return graph_replace(list(graphs), typed, strict=False)


def create_data_constant(value: Any) -> Tensor:
    """Create a constant that differs between data sets; compiled code takes it as an argument.

    A shared variable would make PyMC treat the free variable as volatile in predictive sampling.
    """
    return pt.constant(np.array(value, order="C"), name=DATA_CONSTANT_NAME)


class DefinedRV(SymbolicRandomVariable):
    """A replacement for `pm.CustomDist`, which registers a new class for every model.

    Those classes are never freed, and they slow down dispatch for each later model of a study.
    """

    default_output = 0
    placeholders: list[Tensor]
    density: Tensor
    start: Tensor

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        # Equal draws do not imply equal densities: the weights enter only the second.
        return self is other

    def replace_placeholders(self, graph: Tensor, values: Sequence[Tensor]) -> Tensor:
        """Copy `graph` with the placeholders replaced by `values`."""
        changed = {old: new for old, new in zip(self.placeholders, values) if old is not new}
        return graph_replace(graph, changed, strict=False)


@register_logprob(DefinedRV)
def _build_defined_logp(
    op: DefinedRV, values: Sequence[Tensor], *inputs: Tensor, **_: Any
) -> Tensor:
    return op.replace_placeholders(op.density, [*values, *inputs])


@register_support_point(DefinedRV)
def _build_defined_support_point(op: DefinedRV, rv: Tensor, *inputs: Tensor) -> Tensor:
    return op.replace_placeholders(op.start, [rv, *inputs])


def create_defined_rv(
    label: str,
    *,
    parents: Sequence[Tensor],
    draw: Tensor,
    value: Tensor,
    logp: Tensor,
    start: Tensor,
    auxiliary_draws: Sequence[Tensor] = (),
) -> Tensor:
    """Create a variable drawn as `draw`, with density `logp` at `value`; both may use `parents`.

    `auxiliary_draws` become the outputs that follow the variable on its node.
    """
    clear_shape_inference_cache()
    draws = [draw, *auxiliary_draws]
    updates = collect_default_updates(inputs=parents, outputs=draws)
    inputs = [*parents, *updates]
    op = DefinedRV(
        inputs=inputs, outputs=[*draws, *updates.values()], ndim_supp=value.ndim - logp.ndim
    )
    op.name = label
    set_print_name(op, label)
    op.placeholders, op.density, op.start = [value, *parents], logp, start
    return op(*inputs)
