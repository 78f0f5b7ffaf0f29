"""nutpie's undocumented interface for a log density given as a Python function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pymc_reparam._typing import Array


def create_nutpie_model(function: Callable[..., Any], data: Sequence[Array], starts: Array) -> Any:
    """A model whose one variable, "point", starts at a row of `starts` that the seed selects.

    `function(*data, point)` returns the log density and its gradient. nutpie's wrapper for PyMC
    models is never cached, and takes 10 to 30 s to compile.
    """
    from nutpie.compiled_pyfunc import from_pyfunc

    size = starts.shape[1]
    return from_pyfunc(
        size,
        make_logp_fn=lambda: partial(function, *data),
        make_expand_fn=lambda *seeds: lambda point: {"point": point},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[(size,)],
        expanded_names=["point"],
        make_initial_point_fn=lambda seed: starts[seed % len(starts)].copy(),
    )
