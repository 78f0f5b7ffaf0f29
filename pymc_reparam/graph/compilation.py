"""Cache compiled functions by graph structure, so that new data need no compilation."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import RLock
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, graph_replace
from pytensor.graph.traversal import toposort

from pymc_reparam._compat.pytensor import get_numba_function
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.variables import DATA_CONSTANT_NAME

type Compiler[T] = Callable[[Tensor, Tensor, list[Tensor]], T]
"""Takes a point, its log density, and the shared variables that hold the data."""

_MAX_CACHE_SIZE = 32
_cache: OrderedDict[Hashable, Any] = OrderedDict()
_lock = RLock()


def compile_cached[T](compiler: Compiler[T], point: Tensor, logp: Tensor) -> tuple[T, list[Array]]:
    """Return the cached result of `compiler` for this graph structure, and this graph's data."""
    structure, data_inputs = _compute_structure_key(point, logp)
    data = [
        np.array(var.data if isinstance(var, Constant) else var.get_value(borrow=True), order="C")
        for var in data_inputs
    ]
    with _lock:
        key = (compiler, structure)
        if key not in _cache:
            slots = [
                pytensor.shared(values, f"data_{i}", shape=var.type.shape)
                for i, (var, values) in enumerate(zip(data_inputs, data))
            ]
            _cache[key] = compiler(point, graph_replace(logp, dict(zip(data_inputs, slots))), slots)
            if len(_cache) > _MAX_CACHE_SIZE:
                _cache.popitem(last=False)
        _cache.move_to_end(key)
        return _cache[key], data


def compile_numba_function(
    point: Tensor, outputs: list[Tensor], slots: list[Tensor], mode: Any = "NUMBA"
) -> Any:
    """Compile a numba function of the data and the point."""
    data = [slot.type() for slot in slots]
    outputs = graph_replace(outputs, dict(zip(slots, data)), strict=False)
    function = pm.compile([*data, point], outputs, mode=mode, on_unused_input="ignore")
    return get_numba_function(function)


def _compute_structure_key(point: Tensor, logp: Tensor) -> tuple[Hashable, list[Tensor]]:
    indices, data_inputs = {point: 0}, []
    structure: list[Hashable] = [point.type]
    for node in toposort([logp]):
        for leaf in node.inputs:
            if leaf in indices:
                continue
            indices[leaf] = len(indices)
            if isinstance(leaf, SharedVariable) or leaf.name == DATA_CONSTANT_NAME:
                data_inputs.append(leaf)
                structure.append(leaf.type)
            else:
                structure.append(leaf.signature())
        structure.append((node.op, *(indices[var] for var in node.inputs)))
        indices |= {var: len(indices) + i for i, var in enumerate(node.outputs)}
    return tuple(structure), data_inputs
