"""Convert the plain data that defines a model to JSON and arrays, and back.

JSON scalars and lists are stored unchanged. Every other value is an object whose key ``type`` names
a container or one of `STORED_TYPES`. No other class is ever instantiated from a file.

The names and fields of `STORED_TYPES` are the file format. A new field needs a default that means
what earlier files meant; a renamed or removed field needs a new format and a migration.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_reparam._typing import Array
from pymc_reparam.data.table import Table, factorize_column
from pymc_reparam.formula.design import Design, DesignColumn
from pymc_reparam.formula.encoding import Encoding
from pymc_reparam.formula.factors import Factors
from pymc_reparam.formula.groups import Grouping
from pymc_reparam.formula.parser import GroupTerm, ParsedFormula, Variable
from pymc_reparam.formula.smooth import Smooth, SplineBasis
from pymc_reparam.model.encoder import Encoder, PrefixedGrouping
from pymc_reparam.model.request import Request
from pymc_reparam.model.response import Response
from pymc_reparam.posterior.reference import ReferenceGrid
from pymc_reparam.priors.coefficients import Affine, Block, CoefficientPrior, OutcomeScale
from pymc_reparam.priors.hyperparameters import GroupPrior, Hyperparameter
from pymc_reparam.priors.prior import Prior

STORED_TYPES: tuple[type, ...] = (
    Affine,
    Block,
    CoefficientPrior,
    Design,
    DesignColumn,
    Encoder,
    Encoding,
    Factors,
    Grouping,
    GroupPrior,
    GroupTerm,
    Hyperparameter,
    OutcomeScale,
    ParsedFormula,
    PrefixedGrouping,
    Prior,
    ReferenceGrid,
    Request,
    Response,
    Smooth,
    SplineBasis,
    Table,
    Variable,
)
MAX_INLINE_SIZE = 64
"""Larger arrays are netCDF variables, each of which costs about a kilobyte and a millisecond."""

_TYPES_BY_NAME = {stored_type.__name__: stored_type for stored_type in STORED_TYPES}


def get_fields(instance: Any) -> dict[str, Any]:
    """Return the keyword arguments that construct `instance`, one of `STORED_TYPES`."""
    if isinstance(instance, Prior):
        return {"name": instance.name, "on": instance.on} | instance.parameters
    if is_dataclass(instance):
        return {f.name: getattr(instance, f.name) for f in fields(instance) if f.init}
    return instance._asdict()


def find_instances[T](value: Any, instance_type: type[T]) -> Iterator[T]:
    """Yield every instance of `instance_type` in `value`, at any depth."""
    if isinstance(value, instance_type):
        yield value
    if isinstance(value, STORED_TYPES):
        value = get_fields(value)
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            if not isinstance(item, str | int | float):
                yield from find_instances(item, instance_type)


def encode_value(value: Any) -> tuple[Any, xr.Dataset]:
    """Return `value` as a JSON document and the large arrays to which the document refers.

    The labels of a table's rows can identify people, so only their count is encoded.
    """
    arrays: dict[str, tuple[list[str], Array]] = {}
    # The instance is kept beside its number so that its id() is not reused.
    visited: dict[int, tuple[int, Any]] = {}

    def encode_array(array: Array) -> dict[str, Any]:
        if array.size <= MAX_INLINE_SIZE:
            values = array.ravel().tolist()
            return {"dtype": array.dtype.name, "shape": array.shape, "values": values}
        name = f"array_{len(arrays)}"
        arrays[name] = ([f"{name}_dim_{axis}" for axis in range(array.ndim)], array)
        return {"variable": name}

    def encode_item(item: Any) -> Any:
        if type(item) in STORED_TYPES:
            if id(item) in visited:
                return {"type": "reference", "id": visited[id(item)][0]}
            number = len(visited)
            visited[id(item)] = number, item
            encoded = {name: encode_item(field) for name, field in get_fields(item).items()}
            return {"type": type(item).__name__, "id": number, "fields": encoded}
        match item:
            case np.generic():
                return encode_item(item.item())
            case None | bool() | int() | float() | str():
                return item
            case list():
                return [encode_item(element) for element in item]
            case tuple() if type(item) is tuple:
                return {"type": "tuple", "items": encode_item(list(item))}
            case frozenset():
                return {"type": "frozenset", "items": encode_item(sorted(item))}
            case Mapping():
                return {"type": "dict", "items": encode_item([list(pair) for pair in item.items()])}
            case np.ndarray() if item.dtype.kind in "biuf":
                return {"type": "array"} | encode_array(item)
            case pd.Categorical():
                levels, codes = factorize_column(item)
                return {
                    "type": "categorical",
                    "levels": levels,
                    "codes": encode_item(codes),
                    "ordered": bool(item.ordered),
                }
            case pd.Index():
                return {"type": "index", "length": len(item)}
        raise TypeError(f"a file cannot hold a {type(item).__name__}: it is not in STORED_TYPES.")

    return encode_item(value), xr.Dataset(arrays)


def decode_value(document: Any, arrays: xr.Dataset) -> Any:
    """Return the value that `encode_value` converted to `document` and `arrays`."""
    instances: dict[int, Any] = {}

    def decode_item(item: Any) -> Any:
        match item:
            case list():
                return [decode_item(element) for element in item]
            case None | bool() | int() | float() | str():
                return item
            case {"type": "tuple", "items": items}:
                return tuple(decode_item(items))
            case {"type": "frozenset", "items": items}:
                return frozenset(decode_item(items))
            case {"type": "dict", "items": items}:
                return dict(decode_item(items))
            case {"type": "array", "variable": name}:
                return arrays[name].values
            case {"type": "array", "dtype": dtype, "shape": shape, "values": values}:
                return np.array(values, dtype).reshape(shape)
            case {"type": "categorical", "levels": levels, "codes": codes, "ordered": ordered}:
                return pd.Categorical.from_codes(decode_item(codes), levels, ordered)
            case {"type": "index", "length": length}:
                return pd.RangeIndex(length)
            case {"type": "reference", "id": number}:
                return instances[number]
            case {"type": name, "id": number, "fields": encoded} if name in _TYPES_BY_NAME:
                arguments = {key: decode_item(field) for key, field in encoded.items()}
                instances[number] = _TYPES_BY_NAME[name](**arguments)
                return instances[number]
        raise ValueError(
            f"it holds a value of the unknown type {item.get('type')!r}. Upgrade pymc_reparam."
        )

    return decode_item(document)
