"""The nested factorization equals dense linear algebra."""

import numpy as np
import pytensor.tensor as pt
import pytest
from mixed_models import describe_model
from scipy.linalg import block_diag

from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.linalg.nested import factorize_nested, invert_triangular
from pymc_reparam.linalg.sparse_product import add_sparse_product
from pymc_reparam.samplers.mixed.blocks import BlockLayout

BATCH_SIZE = 3


@pytest.mark.parametrize("effect_counts", [(1, 1, 1, 1), (2, 3, 1, 2)])
def test_factor_matches_dense_algebra(effect_counts):
    rng, row_count = np.random.default_rng(0), 60
    finest = rng.integers(22, size=row_count)
    indices = [finest, finest // 3, finest // 12, rng.integers(2, size=row_count)]
    groupings = [
        (index, count, rng.normal(size=(row_count, size)))
        for index, count, size in zip(indices, (24, 8, 3, 2), effect_counts)
    ]
    model = describe_model("gaussian", rng.normal(size=(row_count, 2)), groupings, finest)
    layout = BlockLayout(model, 0)
    assert (layout.dense_groupings, layout.nests) == ([3], [[0, 1, 2]])
    pattern, size = layout.patterns[0], layout.dense_size + layout.nest_designs[0].size
    design = layout.multiply_design(0, np.eye(size)).T
    weights = rng.uniform(0.5, 2, (BATCH_SIZE, row_count))
    np.testing.assert_allclose(layout.multiply_transposed(0, weights), weights @ design)

    factors = [rng.normal(size=(BATCH_SIZE, n, n + 2)) for n in (layout.dense_size, *effect_counts)]
    dense_prior, *tier_priors = [factor @ factor.mT for factor in factors[:-1]]
    gram, expected_gram = (
        layout.create_gram_function(0)(weights),
        design.T * weights[:, None] @ design,
    )
    precision = expected_gram.copy()
    for b in range(BATCH_SIZE):
        tiers = [np.kron(x[b], np.eye(n)) for x, (_, n) in zip(tier_priors, pattern.shapes)]
        precision[b] += block_diag(dense_prior[b], *tiers)
    factor = factorize_nested(pattern, gram, dense_prior, tier_priors)
    vector = rng.normal(size=(BATCH_SIZE, size))
    solution = factor.solve_transposed(factor.solve_lower(vector))
    np.testing.assert_allclose(np.matvec(precision, solution), vector, atol=1e-9)
    np.testing.assert_allclose(factor.multiply_transposed(factor.solve_transposed(vector)), vector)
    np.testing.assert_allclose(2 * factor.log_determinant, np.linalg.slogdet(precision)[1])
    expected_form = np.vecdot(vector, np.matvec(expected_gram, vector))
    np.testing.assert_allclose(gram.evaluate_form(pattern, vector), expected_form)


@pytest.mark.parametrize("size", [3, 12])
def test_singular_triangle_does_not_affect_its_batch(size):
    factors = np.tril(np.random.default_rng(0).uniform(1, 2, (2, size, size)))
    factors[0, 1, 1] = 0
    inverses = invert_triangular(factors)
    assert np.isnan(inverses[0]).all()
    np.testing.assert_allclose(inverses[1] @ factors[1], np.eye(size), atol=1e-12)


def test_sparse_product_sums_duplicate_entries():
    rng, vector = np.random.default_rng(0), pt.vector()
    rows, columns, values = rng.integers(3, size=20), rng.integers(4, size=20), rng.normal(size=20)
    matrix, points = np.zeros((3, 4)), rng.normal(size=(5, 4))
    np.add.at(matrix, (rows, columns), values)
    result = add_sparse_product(*map(pt.constant, (np.ones(3), rows, columns, values)), vector)
    product, gradient = BatchedFunction([vector], [result, pt.grad(result[0], vector)])(points)
    np.testing.assert_allclose(product, 1 + points @ matrix.T)
    np.testing.assert_allclose(gradient[0], matrix[0])
