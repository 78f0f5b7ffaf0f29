"""Process-wide settings that reduce the fixed cost of a fit, shared between threads."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Lock

import pytensor
import scipy.linalg  # noqa: F401 - the controller detects only a BLAS that is already loaded
from threadpoolctl import ThreadpoolController

from pymc_reparam._garbage_collection import disable_garbage_collection


class _SharedContext:
    """A reference-counted context: the first thread enters it and the last one exits it.

    Saving and restoring a global setting per thread would restore another thread's change.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager]) -> None:
        self._create_context = create_context
        self._lock, self._stack, self._user_count = Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._stack.enter_context(self._create_context())
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._stack.close()


def _find_blas_pools() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the BLAS libraries with a process-wide thread limit, and those with a local one."""
    pools = ThreadpoolController().select(user_api="blas")
    shared = pools.select(threading_layer="pthreads")
    shared_paths = {pool["filepath"] for pool in shared.info()}
    local_paths = {pool["filepath"] for pool in pools.info()} - shared_paths
    return shared, pools.select(filepath=list(local_paths))


@contextmanager
def _limit_shared_blas_pools() -> Iterator[None]:
    pools = _SHARED_BLAS_POOLS

    def release_control() -> None:
        # threadpoolctl ignores other threads until the one that set a limit leaves a `with` block.
        with pools.limit():
            pass

    limiter = pools.limit(limits=1)
    release_control()
    try:
        yield
    finally:
        limiter.restore_original_limits()
        release_control()


def _preserve_pytensor_flags() -> AbstractContextManager:
    """PyTensor changes these flags temporarily, so concurrent threads can leave them changed."""
    names = ("cxx", "mode", "optdb__max_use_ratio", "traceback__limit", "warn_float64")
    return pytensor.config.change_flags(**{name: getattr(pytensor.config, name) for name in names})


_SHARED_BLAS_POOLS, _LOCAL_BLAS_POOLS = _find_blas_pools()
_SINGLE_BLAS_THREAD = _SharedContext(_limit_shared_blas_pools)
_PRESERVED_FLAGS = _SharedContext(_preserve_pytensor_flags)
_NO_GARBAGE_COLLECTION = _SharedContext(disable_garbage_collection)
_NO_STACK_TRACES = _SharedContext(lambda: pytensor.config.change_flags(traceback__limit=0))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread: more busy-wait on small products and change the rounding."""
    with _PRESERVED_FLAGS, _SINGLE_BLAS_THREAD, _LOCAL_BLAS_POOLS.limit(limits=1):
        yield


@contextmanager
def reduce_overhead() -> Iterator[None]:
    """Also disable garbage collection and the stack trace that each graph node records."""
    with limit_blas_threads(), _NO_GARBAGE_COLLECTION, _NO_STACK_TRACES:
        yield
