"""A record, stored with the draws, of the family, priors and rows that define their posterior."""

import json
from collections.abc import Iterator
from typing import Any
from zlib import crc32

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.tensor.variable import TensorConstant

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.errors import format_values
from pymc_reparam.model.fitted_data import FittedData, find_current_data
from pymc_reparam.model.reparam_model import ReparamModel, get_parts, get_small_glm, get_spec
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.prior import Prior

FINGERPRINT = "model_fingerprint"
_FORMAT = 1
"""Increase this and rename `names.CHECKSUM` when `list_definitions` changes, so that saved draws
are not refused."""


def stamp_fingerprint(model: pm.Model, draws: xr.Dataset, data: FittedData | None = None) -> None:
    """Store the fingerprint in `draws.attrs`. A model that no builder made has none."""
    if not isinstance(model, ReparamModel) or not (model.small_glm or model.parts):
        return
    fingerprint = {
        "format": _FORMAT,
        "definition": dict(list_definitions(get_spec(model))),
        "additions": {term.name: _hash_graph(model, term) for term in _list_additions(model)},
        "pymc": pm.__version__,
        "rows": (data or find_current_data(model)).checksums,
    }
    draws.attrs[FINGERPRINT] = json.dumps(fingerprint)


def compute_checksum(spec: ModelSpec) -> Array:
    """Hash the family and the priors. As `pm.Data`, the hash is stored by `pm.sample` too."""
    return np.array(crc32(json.dumps([*list_definitions(spec)]).encode()) >> 1, np.int32)


def read_fingerprint(draws: xr.Dataset) -> dict[str, Any] | None:
    """Return the fingerprint of `draws`, or None if they have none in the current format."""
    fingerprint = json.loads(draws.attrs.get(FINGERPRINT, "{}"))
    return fingerprint if fingerprint.get("format") == _FORMAT else None


def find_mismatch(model: ReparamModel, fingerprint: dict[str, Any]) -> str | None:
    """Describe the first difference in the family, the priors or the user's additions."""
    stored, current = fingerprint["definition"], dict(list_definitions(get_spec(model)))
    for key in current | stored:
        if stored.get(key) != current.get(key):
            return (
                f"their {key} is {stored.get(key, 'absent')}, and the model's is "
                f"{current.get(key, 'absent')}"
            )
    additions = {term.name: term for term in _list_additions(model)}
    for name, digest in fingerprint["additions"].items():
        if name not in additions:
            return f"the model has no {name!r}"
        # The graph of a distribution can change between releases of PyMC.
        if fingerprint["pymc"] == pm.__version__ and digest != _hash_graph(model, additions[name]):
            return f"the model defines {name!r} differently"
    # A free variable added after the fit, such as a forecast, does not change the posterior.
    for name, term in additions.items():
        if name not in fingerprint["additions"] and term not in model.free_RVs:
            return f"they were sampled without {name!r}"
    return None


def _list_additions(model: ReparamModel) -> list[Tensor]:
    """List the user's additions, without assembling a deferred model."""
    return [] if get_small_glm(model) else model.additions


def list_definitions(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    yield "family", f"{spec.family.name} with the {spec.family.link.name} link"
    yield "coordinate system", spec.request.coordinates
    labels = spec.coefficient_labels
    yield "list of terms", format_values(labels)
    for block in spec.coefficients.blocks:
        terms = [labels[index] for index in block.indices]
        key = f"prior of {terms[0]!r}" + f" and {len(terms) - 1} more terms" * (len(terms) > 1)
        scale = 1 / np.linalg.norm(spec.coefficients.to_theta.matrix[block.indices])
        digest = crc32("\n".join(terms).encode())
        yield key, f"{_format_prior(block.prior)} (unit {scale:.6g}, terms {digest:08x})"
    designs = [spec.design, *spec.encoder.parameter_designs.values()]
    moments = [(x.scale, x.shift, *x.centres) for design in designs for x in design.columns]
    # A centre is added to its scale, so that rounding error around zero changes no digit.
    rounded = [f"{own[0]:.6g} {np.pi * own[0] + sum(own):.9g}" for own in moments]
    yield "digest of the predictors' centres and scales", f"{crc32(str(rounded).encode()):08x}"
    for parameter in spec.hyperparameters:
        text = f"{parameter.floor:.6g} + {parameter.unit:.6g} * {_format_prior(parameter.prior)}"
        yield f"prior of {parameter.name!r}", text.removeprefix("0 + ").removeprefix("1 * ")
    for prior in spec.group_priors:
        yield f"prior of {names.get_sd_name(prior.grouping.name)!r}", _format_prior(prior.sd)
        if prior.grouping.pairs:
            text = f"LKJCorr(eta={prior.eta:.6g}) for the pairs {prior.grouping.pairs}"
            yield f"prior of {names.get_corr_name(prior.grouping.name)!r}", text


def _format_prior(prior: Prior) -> str:
    """Round the parameters, since those derived from data vary in their last digits."""
    arguments = [
        f"{name}={_format_prior(value)}"
        if isinstance(value, Prior)
        else f"{name}={' '.join(f'{x:.9g}' for x in np.ravel(value))}"
        for name, value in sorted(prior.parameters.items())
    ]
    return f"{prior.name}({', '.join([*arguments, f'on={prior.on!r}'])})"


def _hash_graph(model: ReparamModel, term: Tensor) -> int:
    """Hash the operations and constants between `term` and the model's other variables."""
    blockers = {model[name] for name in get_parts(model).builder_names} | set(model.basic_RVs)
    blockers.discard(term)
    outputs = [term, model.rvs_to_values[term]] if term in model.observed_RVs else [term]
    digest = 0
    for variable in ancestors(outputs, blockers):
        if isinstance(variable, TensorConstant):
            with np.errstate(over="ignore"):
                digest = crc32(variable.data.astype(np.float32).tobytes(), digest)
        elif variable in blockers:
            digest = crc32(variable.name.encode(), digest)
        elif variable.owner is not None:
            op = getattr(variable.owner.op, "scalar_op", variable.owner.op)
            digest = crc32(type(op).__name__.encode(), digest)
    return digest
