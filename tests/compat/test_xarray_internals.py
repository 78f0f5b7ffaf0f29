import numpy as np
import pytest
import xarray as xr

from pymc_reparam._compat.xarray import create_flat_tree, create_unaligned_dataset


def test_unaligned_dataset_equals_the_constructors_and_shares_no_attributes():
    arrays, coords = {"x": (("i",), np.array([1.0, 2.0]))}, xr.Coordinates({"i": ["a", "b"]})
    dataset = create_unaligned_dataset(arrays, coords)
    xr.testing.assert_identical(dataset, xr.Dataset(arrays, coords))
    assert dataset["x"].sel(i="b") == 2
    dataset["i"].attrs["unit"] = "none"
    assert not create_unaligned_dataset(arrays, coords)["i"].attrs
    with pytest.raises(ValueError, match="conflicting sizes"):
        create_unaligned_dataset({"x": (("i",), np.zeros(3))}, coords)


def test_flat_tree_equals_from_dict():
    groups = {
        "first": xr.Dataset({"x": ("i", [1.0, 2.0])}, {"i": ["a", "b"]}, {"note": "text"}),
        "second": xr.Dataset({"y": ("i", [3.0])}),
    }
    tree, expected = create_flat_tree(groups), xr.DataTree.from_dict(groups)
    xr.testing.assert_identical(tree, expected)
    assert tree.groups == expected.groups and repr(tree) == repr(expected)
    assert tree["first"].parent is tree and tree["first/../second"] is tree["second"]
    tree["third"] = groups["first"]
    del tree["first"]
    assert list(tree.copy().children) == ["second", "third"]
