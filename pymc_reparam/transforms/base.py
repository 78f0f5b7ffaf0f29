"""The interface of every bijection between sampling coordinates and parameters."""

from dataclasses import dataclass
from typing import Protocol

from pymc_reparam._typing import Tensor


@dataclass(frozen=True)
class TransformResult[Value]:
    """The value and the log Jacobian share most of their graph, so they are built together."""

    value: Value
    log_jac_det: Tensor
    """The log of the absolute Jacobian determinant of `backward`."""


class Transform[Value](Protocol):
    """A bijection with PyMC's directions: `forward` maps a value to sampling coordinates."""

    def forward(self, value: Value) -> Tensor: ...

    def backward(self, z: Tensor) -> TransformResult[Value]: ...
