"""Write and read the netCDF file: ArviZ's groups, and one group for the model."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xarray as xr

FORMAT_VERSION = 2
MODEL_GROUP = "pymc_reparam"

type Groups = dict[str, xr.Dataset]


def write_file(path: Path, document: Any, arrays: xr.Dataset, groups: Groups) -> None:
    """Write atomically: an existing file at `path` is replaced only by a complete one."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {str(path)!r}: its directory does not exist.")
    model_group = arrays.assign_attrs(format=FORMAT_VERSION, specification=json.dumps(document))
    groups = groups | {MODEL_GROUP: model_group}
    tree = xr.DataTree.from_dict({name: _convert_group(group) for name, group in groups.items()})
    with TemporaryDirectory(dir=path.parent, prefix=".saving-") as directory:
        temporary_path = Path(directory) / path.name
        tree.to_netcdf(temporary_path, engine="h5netcdf")
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


def _convert_group(group: xr.Dataset) -> xr.Dataset:
    """Convert object arrays and attributes to types that netCDF accepts."""
    group = group.drop_encoding()
    for name, variable in group.variables.items():
        if variable.dtype.kind == "O":
            group = group.assign({name: (variable.dims, variable.values.astype(str))})
    group.attrs = {name: _convert_attribute(value) for name, value in group.attrs.items()}
    return group


def _convert_attribute(value: Any) -> Any:
    """Keep text, numbers and flat lists of either, and convert anything else to JSON."""
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    is_number = [isinstance(x, int | float | np.number) and type(x) is not bool for x in items]
    if all(is_number) or all(isinstance(x, str) for x in items):
        return value
    return json.dumps(value, default=str)


def read_file(path: Path) -> tuple[xr.Dataset, Groups]:
    """Return the model's group, whose format is supported, and the other groups by name."""
    # A missing or unreadable file raises its own OSError here, not the ValueError below.
    path.open("rb").close()
    try:
        with xr.open_datatree(path, engine="h5netcdf", phony_dims="sort") as tree:
            groups = {
                name.lstrip("/"): group.load().drop_encoding()
                for name, group in tree.to_dict().items()
            }
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(
            f"{str(path)!r} is not a complete netCDF-4 file: it is truncated, corrupt or of "
            f"another type. Copy or save it again."
        ) from error
    model_group = groups.pop(MODEL_GROUP, xr.Dataset())
    version = model_group.attrs.get("format")
    if not isinstance(version, int | np.integer):
        raise ValueError(
            f"{str(path)!r} was not written by pymc_reparam.save, so it holds no model. For draws "
            f"alone, use arviz.from_netcdf."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{str(path)!r} has format {version}, and this version of pymc_reparam reads formats "
            f"up to {FORMAT_VERSION}. Upgrade pymc_reparam."
        )
    return model_group, groups
