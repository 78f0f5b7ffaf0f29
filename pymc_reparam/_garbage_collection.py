"""Imports and graph building create many objects and no garbage, so collections only cost time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
