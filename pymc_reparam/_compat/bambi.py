"""Private interfaces of Bambi, an optional dependency that this module does not import."""

import sys
import warnings
from collections.abc import Collection
from typing import Any

import pymc as pm
import xarray as xr

from pymc_reparam._typing import Tensor


def is_bambi_model(model: Any) -> bool:
    """Return whether `model` is a `bambi.Model`, which implies that Bambi is imported."""
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def get_pymc_model(model: Any) -> pm.Model:
    """Return the PyMC model behind a Bambi model, after building it if necessary."""
    if not model.built:
        model.build()
    return model.backend.model


def select_deterministics(model: Any, requested: Collection[str]) -> list[Tensor]:
    """Select those that `fit` keeps, which omit the likelihood's parameters unless `requested`."""
    omitted = set(model.family.likelihood.params).difference(requested)
    return [x for x in model.backend.model.deterministics if x.name not in omitted]


def convert_results(model: Any, idata: xr.DataTree) -> xr.DataTree:
    """Convert draws of `model.backend.model` to what `bambi.Model.fit` returns.

    This drops the offsets of non-centred terms and undoes the centring of the predictors.
    """
    model.backend.fit = True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DataTree.ds is deprecated", FutureWarning)
        return model.backend._clean_results(idata, omit_offsets=True, include_response_params=False)
