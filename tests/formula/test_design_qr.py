"""The decomposition of a design agrees with NumPy, whether or not its columns are collinear."""

import numpy as np
import pytest

from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import read_table
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.formula.parser import parse_formula


@pytest.mark.parametrize("row_count", [30, 70_000])
@pytest.mark.parametrize("difference", [1, 1e-2, 1e-7, 0])
@pytest.mark.parametrize("noise_sd", [1, 1e-8])
def test_rank_and_residuals_match_least_squares(row_count, difference, noise_sd):
    rng = np.random.default_rng(0)
    x, z, w, noise = rng.normal(size=(4, row_count))
    weights, outcome = rng.integers(1, 4, row_count) * 1.0, x + w + noise_sd * noise
    table = read_table({"x": x, "z": x + difference * z, "w": w}, "xzw")
    design, matrix = Design.fit_terms(parse_formula("y ~ x + z + w").terms, table, weights)
    actual = DesignQR.from_rows(design, Rows(matrix, outcome, weights=weights), 0.0)

    scaled = np.column_stack([matrix, outcome]) * np.sqrt(weights)[:, None]
    coefficients, _, rank, _ = np.linalg.lstsq(scaled[:, :-1], scaled[:, -1], rcond=1e-12)
    residual_norm = np.linalg.norm(scaled @ np.append(coefficients, -1))
    assert actual.rank == rank == 4 - (difference == 0)
    assert actual.residual_sd == pytest.approx(residual_norm / np.sqrt(weights.sum() - rank), 1e-6)
    np.testing.assert_allclose(
        matrix @ actual.solve_coefficients(actual.projection), matrix @ coefficients, atol=1e-7
    )
