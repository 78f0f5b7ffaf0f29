import numba
import numpy as np
import nutpie

from pymc_reparam._compat.numba_arrays import borrow_arrays
from pymc_reparam._compat.nutpie import create_nutpie_model


def test_borrowed_arrays_share_their_memory():
    @numba.njit
    def copy_first_element(source, destination):
        views = borrow_arrays((source, destination))
        views[1][0] = views[0][0]

    destination = np.zeros(2)
    copy_first_element(np.full(1, 3.0), destination)
    assert destination.tolist() == [3, 0]


def test_nutpie_samples_a_python_function_with_its_data():
    def compute_logp_and_gradient(mean, point):
        return -((point - mean) ** 2).sum() / 2, mean - point

    model = create_nutpie_model(
        compute_logp_and_gradient, [np.array([50.0, -50])], np.zeros((1, 2))
    )
    trace = nutpie.sample(model, draws=50, tune=100, chains=1, seed=1, progress_bar=False)
    assert np.abs(trace.posterior["point"].values - [50, -50]).max() < 6
