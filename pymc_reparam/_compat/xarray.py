"""The private API of xarray that is in use."""

import xarray as xr

from pymc_reparam._typing import Array


def create_unaligned_dataset(
    arrays: dict[str, tuple[tuple[str, ...], Array]], coords: xr.Coordinates
) -> xr.Dataset:
    """Create `xr.Dataset(arrays, coords)` without its merge step. The sizes are still checked."""
    if any(name in coords for name in arrays):
        return xr.Dataset(arrays, coords)
    variables = {name: xr.Variable(*array, fastpath=True) for name, array in arrays.items()}
    labels = {name: variable.copy(deep=False) for name, variable in coords.variables.items()}
    return xr.Dataset._construct_direct(
        variables | labels, set(labels), indexes=dict(coords.xindexes)
    )


def create_flat_tree(groups: dict[str, xr.Dataset]) -> xr.DataTree:
    """Create the tree of `DataTree.from_dict(groups)`, for names without a slash.

    That method copies each group and aligns it with the root, which takes longer than sampling a
    small model. An empty root needs neither, and the tree takes ownership of the datasets.
    """
    root = _create_node(xr.Dataset._construct_direct({}, set()), None, None)
    root._children = {name: _create_node(dataset, name, root) for name, dataset in groups.items()}
    return root


def _create_node(dataset: xr.Dataset, name: str | None, parent: xr.DataTree | None) -> xr.DataTree:
    node = xr.DataTree.__new__(xr.DataTree)
    node._set_node_data(dataset)
    node._name, node._parent, node._children = name, parent, {}
    return node
