import gc
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytensor
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from pymc_reparam.graph.overhead import limit_blas_threads, reduce_overhead


def get_settings():
    blas_threads = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    return blas_threads, gc.isenabled(), pytensor.config.traceback__limit


@pytest.fixture
def two_blas_threads():
    """Inside a `with threadpool_limits` block, only the main thread could change the limit."""
    limiter = threadpool_limits(2, "blas")
    with threadpool_limits():
        pass
    yield
    with limiter:
        pass


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("second_context", [reduce_overhead, limit_blas_threads])
def test_overlapping_threads_restore_the_settings(second_context):
    entered, released = Event(), Event()

    def hold_context():
        with second_context():
            entered.set()
            assert released.wait(timeout=30)
            return get_settings()[0]

    with ThreadPoolExecutor(1) as pool:
        expected = get_settings()
        with reduce_overhead():
            assert get_settings() == ({1}, False, 0)
            future = pool.submit(hold_context)
            assert entered.wait(timeout=30)
        released.set()
        assert future.result() == {1}
        assert get_settings() == expected


def test_exception_restores_the_settings():
    expected = get_settings()
    with pytest.raises(ZeroDivisionError), reduce_overhead():
        raise ZeroDivisionError
    assert get_settings() == expected


def test_interleaved_flag_changes_of_pytensor_are_undone():
    expected = pytensor.config.optdb__max_use_ratio
    first, second = (pytensor.config.change_flags(optdb__max_use_ratio=99) for _ in range(2))
    with limit_blas_threads():
        first.__enter__()
        second.__enter__()
        first.__exit__()
        second.__exit__()
        assert pytensor.config.optdb__max_use_ratio == 99
    assert pytensor.config.optdb__max_use_ratio == expected
