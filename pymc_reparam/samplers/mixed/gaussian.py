"""Collapsed Gibbs sampling for a Gaussian likelihood, on sufficient statistics.

A sweep reads no row: it costs one sparse product for each crossed block.
"""

import numpy as np
from scipy import sparse

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.laplace.mixed import MixedModel
from pymc_reparam.samplers.mixed.blocks import WalkerState
from pymc_reparam.samplers.mixed.kernel import BlockKernel, LikelihoodQuadratic
from pymc_reparam.samplers.mixed.priors import HyperparameterFunctions

_MAX_SEARCH_ROUNDS = 6


def compute_row_precisions(model: MixedModel) -> Array:
    """Return the precision of each row at a residual scale of 1."""
    assert model.location_scale is not None
    scales = model.location_scale.row_scales
    return np.ones(len(model.weights)) if scales is None else scales**-2.0


class GaussianKernel(BlockKernel):
    def __init__(self, model: MixedModel, functions: HyperparameterFunctions) -> None:
        super().__init__(model, functions, np.zeros_like(functions.row_dependencies))
        assert model.location_scale is not None
        layout, row_count = self.layout, len(model.design)
        weights = model.weights * compute_row_precisions(model)
        outcome = model.location_scale.outcome - model.offset
        blocks = range(len(layout.nests))
        self._quadratics = [
            LikelihoodQuadratic(
                layout.create_gram_function(block)(weights[None]),
                layout.multiply_transposed(block, (weights * outcome)[None]),
                np.array([-0.5 * weights @ outcome**2]),
            )
            for block in blocks
        ]
        # The block that updates the residual scale also needs the other blocks' sum of squares.
        self._needs_constant = [
            block == 0 or functions.row_dependencies[indices].any()
            for block, indices in enumerate(self.hyperparameter_indices)
        ]
        self._evaluate_scale = BatchedFunction(
            [model.hyperparameters], [model.location_scale.scale]
        )
        self._normalizing_constant: float | None = None
        self._cross_grams = []
        if len(blocks) > 1:
            designs = [design.to_sparse(row_count) for design in layout.nest_designs]
            dense = [sparse.csr_array(model.design), layout.dense_design.to_sparse(row_count)]
            for block in blocks:
                others = sparse.hstack(designs[:block] + designs[block + 1 :], format="csr")
                columns = [*dense, designs[block], *[others] * int(self._needs_constant[block])]
                weighted = sparse.diags_array(weights) @ others
                self._cross_grams.append((sparse.hstack(columns, "csr").T @ weighted).tocsr())

    @property
    def is_collapsed(self) -> bool:
        return len(self.layout.nests) == 1 and self.prior.is_normal

    def compute_quadratic(self, block: int, state: WalkerState) -> LikelihoodQuadratic:
        gram, information, constant = self._quadratics[block]
        if not self._cross_grams:
            return self._quadratics[block]
        others = np.concatenate(state.nests[:block] + state.nests[block + 1 :], axis=1)
        product, size = (self._cross_grams[block] @ others.T).T, information.shape[1]
        if self._needs_constant[block]:
            linear = [
                quadratic.information[0, self.layout.dense_size :]
                for other, quadratic in enumerate(self._quadratics)
                if other != block
            ]
            constant = constant + np.vecdot(others, np.concatenate(linear) - product[:, size:] / 2)
        information = np.subtract(information, product[:, :size], order="C")
        return LikelihoodQuadratic(gram, information, constant)

    def compute_log_likelihood(self, state: WalkerState) -> Array:
        # Block 0 was updated last, so its quadratic is current.
        assert self._previous is not None
        (gram, information, constant), values = self._previous[0], state.get_block(0)
        form = gram.evaluate_form(self.layout.patterns[0], values)
        [scale] = self._evaluate_scale(state.hyperparameters)
        logp = (constant + np.vecdot(information, values) - form / 2) / scale**2
        logp -= self._total_weight * np.log(scale)
        if self._normalizing_constant is None:
            self._normalizing_constant = np.mean(super().compute_log_likelihood(state) - logp)
        return logp + self._normalizing_constant

    def initialize_walkers(self, count: int, rng: np.random.Generator) -> WalkerState:
        state, blocks = self.create_initial_state(), range(len(self.layout.nests))
        for _ in range(_MAX_SEARCH_ROUNDS):
            gain = 0.0
            for block in blocks:
                gain = max(gain, self.search_block(block, state))
                self.draw_block(block, state, rng)
            self.expand_prior(state)
            if gain < 3:
                break
        state = state.select_walkers(np.zeros(count, int))
        for block in blocks:
            self.draw_block(block, state, rng)
        return state
