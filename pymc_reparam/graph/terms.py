"""The terms of a model's log density, specialized to its data."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.dist_math import check_parameters, log_diff_normal_cdf, normal_lcdf
from pytensor.conditional.op import IfElse
from pytensor.graph import Constant, graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.selection import find_parents
from pymc_reparam.graph.simplification import Simplifier, unpack_node
from pymc_reparam.graph.summation import build_sum


class LogpTerms:
    """The log density of each variable and Potential, as a graph in the value variables.

    Parameters
    ----------
    model
        Its current data become constants.
    start
        A value for each value variable by name, which gives the shapes.
    """

    def __init__(self, model: pm.Model, start: Mapping[str, Array]) -> None:
        self.model = model
        self._point = {var: np.asarray(start[var.name], var.dtype) for var in model.value_vars}
        self._placeholders = {rv: rv.type() for rv in model.basic_RVs}
        self.replacements: dict[Tensor, Tensor] = {}
        """Expresses each random variable in its value variable and earlier keys."""
        for rv, expression in build_rv_expressions(model).items():
            self.replacements |= {rv: expression, self._placeholders[rv]: rv}
        self.original = {rv: self._build_logp(rv, rv) for rv in model.basic_RVs}
        """PyMC's own graph of each term, with the log Jacobian, in the keys of `replacements`."""
        self.original |= {potential: potential for potential in model.potentials}
        self._evaluate_original = BatchedFunction(
            model.value_vars, [x.sum() for x in self.original.values()], self.replacements
        )

    def _build_logp(self, rv: Tensor, conditional: Tensor) -> Tensor:
        """Build `model.logp(rv)` without inference on the whole model.

        `conditional` is `rv`, or a copy with other parameters.
        """
        model, op = self.model, rv.owner.op
        if sum(other.owner is rv.owner for other in model.basic_RVs) > 1:
            return model.logp(rv, sum=False)[0]
        value_var, transform = model.rvs_to_values[rv], model.rvs_to_transforms[rv]
        value = value_var if transform is None else self._placeholders[rv]
        if not isinstance(op, RandomVariable) or isinstance(op, CustomDistRV):
            # Inference copies the graph, so the parents must not be recognized by identity.
            parents = {x: self._placeholders[x] for x in find_parents(model, conditional)}
            conditional = graph_replace(conditional, parents) if parents else conditional
        logp = pm.logp(conditional, value, warn_rvs=False)
        if transform is None:
            return logp
        log_jac_det = transform.log_jac_det(value_var, *rv.owner.inputs)
        if log_jac_det.ndim > logp.ndim:
            return model.logp(rv, sum=False)[0]
        if log_jac_det.ndim < logp.ndim:
            logp = logp.sum(tuple(range(log_jac_det.ndim, logp.ndim)))
        return logp + log_jac_det

    def evaluate_original(self, *values: Array) -> Array:
        """Evaluate the joint log density from PyMC's graphs, without any rewrite."""
        return np.sum(self._evaluate_original(*values), axis=0)

    @cached_property
    def simplifier(self) -> Simplifier:
        """The simplifier that holds the graphs of `elementwise` and `sums`."""
        simplifier = Simplifier(self._point)
        for var, expression in self.replacements.items():
            simplifier.replace_variable(var, expression)
        return simplifier

    @cached_property
    def has_static_shapes(self) -> bool:
        """Whether no shape can depend on the values, which the simplification requires."""
        ops = [var.owner.op for var in ancestors(self.original.values()) if var.owner]
        return self._evaluate_original.is_vectorized and not any(
            isinstance(op, IfElse) for op in ops
        )

    @cached_property
    def elementwise(self) -> dict[Tensor, Tensor]:
        """The simplified log density of each element of each term."""
        return {x: self._simplify_term(x, x, logp) for x, logp in self.original.items()}

    def build_conditional_logp(self, rv: Tensor, parameter: Tensor, value: Tensor) -> Tensor:
        """Build the simplified density of `rv`, with `value` for its ancestor `parameter`."""
        conditional = graph_replace(rv, {parameter: value})
        return self._simplify_term(rv, conditional, self._build_logp(rv, conditional))

    def _simplify_term(self, term: Tensor, conditional: Tensor, logp: Tensor) -> Tensor:
        ordinal = self._build_ordinal_logp(term, conditional)
        return self.simplifier.simplify_graph(logp if ordinal is None else ordinal)

    @cached_property
    def sums(self) -> dict[Tensor, Tensor]:
        """The simplified total log density of each term."""
        return {term: build_sum(self.simplifier, x) for term, x in self.elementwise.items()}

    def _build_ordinal_logp(self, rv: Tensor, conditional: Tensor) -> Tensor | None:
        """Build an ordered logistic or probit density from each row's own two cutpoints."""
        is_observed = rv in self.model.observed_RVs
        if not (is_observed and isinstance(rv.owner.op, pm.Categorical) and rv.ndim == 1):
            return None
        simplify, get_shape = self.simplifier.simplify_graph, self.simplifier.get_shape
        p, outcome = simplify(conditional.owner.inputs[-1]), simplify(rv)
        if p.ndim != 2 or not isinstance(outcome, Constant) or get_shape(p)[0] != outcome.data.size:
            return None
        (row_count, category_count), y = get_shape(p), outcome.data
        if min(row_count, category_count - 1) < 2 or not np.isin(y, range(category_count)).all():
            return None
        for var in ancestors([p]):
            op, *inputs = unpack_node(var)
            operands = {get_shape(x): x for x in inputs} if isinstance(op, ps.Sub) else {}
            if operands.keys() == {(row_count, 1), (1, category_count - 1)}:
                eta, cutpoints = (
                    simplify(operands[key].squeeze()) for key in sorted(operands)[::-1]
                )
                break
        else:
            return None
        gaps = cutpoints[1:] - cutpoints[:-1]
        upper = cutpoints[np.minimum(y, category_count - 2)] - eta
        lower = cutpoints[np.maximum(y - 1, 0)] - eta
        is_first, is_last = y == 0, y == category_count - 1
        if simplify(pm.OrderedLogistic.compute_p(eta, cutpoints)) is p:
            logp = pt.concatenate([[0.0], pt.log1mexp(-gaps), [0.0]])[y]
            logp -= pt.switch(is_last, 0.0, pt.softplus(-upper))
            logp -= pt.switch(is_first, 0.0, pt.softplus(lower))
        elif simplify(pm.OrderedProbit.compute_p(eta, cutpoints, 1)) is p:
            logp = pt.switch(is_first, normal_lcdf(0, 1, upper), normal_lcdf(0, 1, -lower))
            logp = pt.switch(is_first | is_last, logp, log_diff_normal_cdf(0, 1, upper, lower))
        else:
            return None
        return check_parameters(logp, gaps >= 0, msg="the cutpoints are sorted")


def build_rv_expressions(model: pm.Model) -> dict[Tensor, Tensor]:
    """Express each random variable in its value variable and earlier random variables."""
    expressions = {}
    for rv in model.observed_RVs + model.free_RVs:
        value, transform = model.rvs_to_values[rv], model.rvs_to_transforms[rv]
        expressions[rv] = (
            value if transform is None else transform.backward(value, *rv.owner.inputs)
        )
    return expressions
