"""Private interfaces of PyMC. Each is covered by tests/compat/test_pymc_internals.py."""

from collections.abc import Mapping
from typing import Any

import pymc as pm
from pymc.distributions.distribution import _support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob

from pymc_reparam._typing import Tensor

register_logprob = _logprob.register
"""Decorator that registers the log density of a random variable Op."""

register_support_point = _support_point.register
"""Decorator that registers the default initial value of a random variable Op."""


def get_default_transform(dist: Tensor) -> Any:
    """Get PyMC's default transform of `dist`; None if its support is the real line."""
    return _default_transform(dist.owner.op, dist)


def set_print_name(op: Any, label: str) -> None:
    """Set the distribution name that PyMC prints for the variables of `op`, as text and LaTeX."""
    op._print_name = (label, rf"\operatorname{{{label}}}")


def set_dimensions(
    model: pm.Model, coords: Mapping[str, tuple | None], lengths: Mapping[str, Tensor]
) -> None:
    """Set the coordinates and symbolic lengths; `add_coord` would create new length variables."""
    model._coords.update(coords)
    model._dim_lengths.update(lengths)
