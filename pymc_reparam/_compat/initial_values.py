"""Detect initial values that PyMC would silently ignore.

PyMC and nutpie pass ``initvals`` to `make_initial_point_fn`, which drops every entry that is not
a free variable and offers no hook. It does read `model.rvs_to_initial_values` after converting
the entries, so a property of that name can find them in the caller's frame.
"""

import sys
from collections.abc import Mapping
from typing import Any

from pymc.initial_point import make_initial_point_fn

from pymc_reparam._typing import Tensor


def get_pending_initial_values() -> Mapping[Tensor, Any] | None:
    """Get the ``initvals`` being processed, if PyMC is reading the property that calls this."""
    frame = sys._getframe(2)
    if frame.f_code is not make_initial_point_fn.__code__:
        return None
    return frame.f_locals.get("sdict_overrides", {})
