"""Read a model's standardized parameters from draws, after checking that they belong to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.errors import format_values
from pymc_reparam.families.registry import FAMILIES
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.model.fingerprint import (
    FINGERPRINT,
    compute_checksum,
    find_mismatch,
    read_fingerprint,
)
from pymc_reparam.model.fitted_data import (
    Checksums,
    FittedData,
    compute_checksums,
    get_training_data,
    list_known_data,
)
from pymc_reparam.model.reparam_model import ModelParts, ReparamModel, get_encoder, get_parts
from pymc_reparam.posterior.reference import ReferenceGrid
from pymc_reparam.posterior.rowless import COEFFICIENTS, RowlessModel
from pymc_reparam.posterior.summary import get_draws

SAMPLE_DIMS = ("chain", "draw")
_CHECKED_DRAW_COUNT = 16
_MAX_INVERTED_TERMS = 64
_MAX_ERROR_AMPLIFICATION = 1000


@dataclass(frozen=True)
class Draws:
    """A model and its draws. Every array has one leading axis for chains and draws together."""

    model: ReparamModel
    dataset: xr.Dataset
    data: FittedData | None = field(default=None, repr=False)
    """The data that the draws were fitted to, if the model holds them."""
    has_matching_fingerprint: bool = False
    """If so, `beta` is used directly, and the free variables are checked only when read."""
    uses_sample_proportions: bool = False
    """Whether a model without rows weights each factor's levels by their sample proportions."""

    @classmethod
    def from_datatree(cls, model: Any, idata: Any, group: str | None = None) -> Draws:
        """Select a group of `idata`, and raise a ValueError if it is from another model."""
        get_encoder(model)
        draws = cls(model, get_draws(idata, group))
        if not all(draws.dataset.sizes.get(dim) for dim in SAMPLE_DIMS):
            raise ValueError(
                "the draws need the dimensions chain and draw. Keep them when you select, "
                "as in idata.sel(chain=[0])."
            )
        if isinstance(model, RowlessModel):
            beta = draws.get_flat_values(COEFFICIENTS) @ model.to_original.T
            stored = draws.get_flat_values(names.BETA, (names.TERM,))
            # With several categories, the main predictor is that of the first.
            stored = stored[..., 0] if stored.ndim == 3 else stored
            _check_close(names.BETA, beta[:, model.encoder.reported_terms], stored)
            return draws
        if fingerprint := read_fingerprint(draws.dataset):
            if mismatch := find_mismatch(model, fingerprint):
                raise _create_mismatch_error(mismatch)
            if data := _match_data(model, fingerprint["rows"]):
                return replace(draws, data=data, has_matching_fingerprint=True)
        _check_variables(draws)
        if fingerprint:
            return draws
        groups = getattr(idata, "children", {})
        data = _match_data(model, _read_checksums(get_parts(model), groups))
        checksum = groups.get("constant_data", {}).get(names.CHECKSUM)
        if checksum is not None and checksum != compute_checksum(get_parts(model).spec):
            raise _create_mismatch_error("their family, link or priors differ from the model's")
        if group in (None, "posterior") and "posterior" in groups and "sample_stats" in groups:
            data = _match_log_density(draws, groups["sample_stats"].to_dataset(), data)
        return replace(draws, data=data)

    def __len__(self) -> int:
        return self.dataset.sizes["chain"] * self.dataset.sizes["draw"]

    @cached_property
    def omits_effects(self) -> bool:
        """Whether `sample` left out the group effects, and the free variables that hold them."""
        effects = [names.get_effects_name(g.name) for g in self.model.encoder.groupings]
        return FINGERPRINT in self.dataset.attrs and any(x not in self.dataset for x in effects)

    @cached_property
    def sample_coords(self) -> dict[str, Array]:
        return {dim: self._get_labels(dim) for dim in SAMPLE_DIMS}

    def find_data(self) -> FittedData | None:
        return self.data

    def get_data(self) -> FittedData:
        if self.data is None:
            get_parts(self.model)
            raise ValueError(
                "this needs the rows that the draws were fitted to, and the model does not hold "
                "them. Pass that table to set_data again, and pass the whole DataTree as idata."
            )
        return self.data

    @cached_property
    def reference(self) -> ReferenceGrid:
        if isinstance(self.model, RowlessModel):
            reference = self.model.reference
            return (
                reference.weight_levels(self.model.encoder)
                if self.uses_sample_proportions
                else reference
            )
        data = self.get_data()
        # Without the table, the levels are still known. `check_reference_means` guards the means.
        data = data if data.table is not None else get_training_data(self.model)
        return ReferenceGrid.from_data(self.model.encoder, data.get_table(), data.rows.counts)

    def get_flat_values(self, name: str, dims: Sequence[str] = ()) -> Array:
        if name not in self.dataset.variables:
            raise _create_mismatch_error(f"they have no {name!r}")
        variable = self.dataset.variables[name]
        if variable.dims == SAMPLE_DIMS and not dims:
            return variable.values.ravel()
        dims = dims or self.model.named_vars_to_dims.get(name, ())
        for dim in dims:
            labels = self.model.coords.get(dim)
            if labels is not None and not (dim in variable.dims and self._has_labels(dim, labels)):
                raise _create_mismatch_error(
                    f"their {name!r} is not indexed by {dim} = {format_values(labels, 4)}"
                )
        ordered = variable.transpose(*SAMPLE_DIMS, *[d for d in dims if d in variable.dims], ...)
        return ordered.values.reshape(len(self), *ordered.shape[2:])

    def _has_labels(self, dim: str, labels: Sequence[Any]) -> bool:
        return list(map(str, self._get_labels(dim))) == list(map(str, labels))

    def _get_labels(self, dim: str) -> Array:
        variables = self.dataset.variables
        return variables[dim].values if dim in variables else np.arange(self.dataset.sizes[dim])

    @cached_property
    def _checked(self) -> Draws:
        """A copy whose free variables are known to reproduce the reported ones."""
        draws = replace(self, has_matching_fingerprint=False)
        _check_variables(draws)
        return draws

    def list_inputs(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """List the free variables that `outputs` depend on."""
        required = set(ancestors(outputs, blockers=self.model.free_RVs))
        return [rv for rv in self.model.free_RVs if rv in required]

    def evaluate_outputs(self, outputs: Sequence[Tensor], index: Any = slice(None)) -> list[Array]:
        """Evaluate expressions in the model's free variables at the draws `index`."""
        if not outputs:
            return []
        if self.has_matching_fingerprint:
            return self._checked.evaluate_outputs(outputs, index)
        inputs = self.list_inputs(outputs)
        if self.omits_effects and any(rv.name not in self.dataset for rv in inputs):
            raise ValueError(
                "this needs the group effects, which the draws lack. Sample with group_effects="
                "True, or with group_effects=10 and pass idata.thinned_posterior. Conditional "
                "contrasts and predict(population=True) need no effects."
            )
        values = [
            self.get_flat_values(rv.name)[index].astype(rv.dtype, copy=False) for rv in inputs
        ]
        return BatchedFunction(inputs, outputs)(*values)

    def compute_coefficients(self) -> Array:
        """Compute those of the standardized design, which are better conditioned than `beta`."""
        if isinstance(self.model, RowlessModel):
            return np.ascontiguousarray(self.get_flat_values(COEFFICIENTS)[:, self.model.term_mask])
        if (coefficients := self._standardize_coefficients(None)) is not None:
            return coefficients
        [coefficients] = self.evaluate_outputs([get_parts(self.model).parameters.coefficients])
        return np.ascontiguousarray(coefficients)

    def compute_family_values(self) -> dict[str, Array]:
        """Compute the values from which `get_family_arguments` derives the family's arguments."""
        required = self.model.encoder.response.family.value_names
        values = {name: self.get_flat_values(name) for name in required if name in self.dataset}
        missing = [name for name in required if name not in values]
        if isinstance(self.model, RowlessModel):
            return values | {name: self.get_flat_values(f"{name}__") for name in missing}
        for parameter in self.model.encoder.parameter_designs:
            if (coefficients := self._standardize_coefficients(parameter)) is not None:
                values[names.get_standardized_coefficients_name(parameter)] = coefficients
        missing = [name for name in missing if name not in values]
        outputs = [get_parts(self.model).values[name] for name in missing]
        return values | dict(zip(missing, self.evaluate_outputs(outputs)))

    def _standardize_coefficients(self, parameter: str | None) -> Array | None:
        """Map a predictor's reported coefficients to its standardized design, without a graph.

        Return None if they are incomplete, or if the free variables would be more accurate.
        """
        encoder = self.model.encoder
        design = encoder.get_design(parameter)
        terms = encoder.reported_terms if parameter is None else slice(None)
        name, dim = names.BETA, names.TERM
        if parameter is not None:
            name, dim = names.get_coefficients_name(parameter), names.get_term_dim(parameter)
        variable = self.dataset.variables.get(name)
        is_cheap = self.has_matching_fingerprint and len(design.names) <= _MAX_INVERTED_TERMS
        if not (is_cheap or self.omits_effects) or design.smooths or variable is None:
            return None
        if variable.dims != (*SAMPLE_DIMS, dim) or not self._has_labels(dim, design.names[terms]):
            return None
        from_original = np.linalg.inv(design.to_original)
        amplification = (np.abs(from_original) @ np.abs(design.to_original)).max()
        if amplification > _MAX_ERROR_AMPLIFICATION and not self.omits_effects:
            return None
        return variable.values.reshape(len(self), variable.shape[2]) @ from_original[:, terms].T

    def compute_effects(self) -> list[Array]:
        """Compute each grouping's standardized effects, by draw, effect and level."""
        return self.evaluate_outputs(
            [pt.stack(columns) for columns in get_parts(self.model).effects]
        )

    def compute_covariance_factors(self) -> list[Array]:
        """Compute the Cholesky factor of the covariance of each grouping's standardized effects."""
        matrices = []
        for factor in get_parts(self.model).hyperparameters.covariance_factors:
            matrix = np.zeros((len(self), len(factor), len(factor)))
            for i, row in enumerate(factor):
                matrix[:, i, list(row)] = np.transpose(self.evaluate_outputs(list(row.values())))
            matrices.append(matrix)
        return matrices

    def to_dataarray(
        self, values: Array, coords: Mapping[str, Any], name: str | None = None
    ) -> xr.DataArray:
        """Label `values` with these chains and draws, followed by the dimensions in `coords`."""
        reshaped = values.reshape(*map(len, self.sample_coords.values()), *values.shape[1:])
        return xr.DataArray(
            reshaped, self.sample_coords | dict(coords), (*SAMPLE_DIMS, *coords), name
        )


def was_given_data(parts: ModelParts) -> bool:
    """Whether the model's `pm.Data` were ever replaced, even by equal values."""
    current = (shared.get_value(borrow=True) for shared in parts.data.list_arrays())
    return any(array is not training for array, training in zip(current, parts.training_arrays))


def _create_mismatch_error(reason: str) -> ValueError:
    return ValueError(
        f"these draws are not from this model: {reason}. Pass the model that was sampled, and "
        f"keep all its variables in the draws."
    )


def _get_checked_index(draws: Draws) -> Array:
    return np.unique(np.linspace(0, len(draws) - 1, _CHECKED_DRAW_COUNT).astype(int))


def _check_close(name: str, computed: Array, stored: Array) -> None:
    if computed.shape != stored.shape:
        raise _create_mismatch_error(
            f"their {name!r} has the shape {stored.shape[1:]}, not {computed.shape[1:]}"
        )
    with np.errstate(invalid="ignore"):
        error = np.abs(computed - stored) - 1e-8 * np.abs(stored)
        if not (error > 0).any():
            return
        if (error > 1e-4 * np.median(np.abs(stored - np.median(stored, axis=0)), axis=0)).any():
            raise _create_mismatch_error(f"the model does not reproduce their {name!r}")


def _check_variables(draws: Draws) -> None:
    """The model must have the draws' parameters, and reproduce the derived ones."""
    model, parts = draws.model, get_parts(draws.model)
    present = [str(name) for name in draws.dataset.data_vars]
    structural = set(present) - set(names.select_reported(present))
    structural |= {name for family in FAMILIES.values() for name in family.parameters}
    if extra := [name for name in present if name in structural and name not in model.named_vars]:
        raise _create_mismatch_error(f"the model has no {format_values(extra)}")
    derived = [
        variable
        for variable in model.deterministics
        if variable.name in parts.builder_names and variable.name in (*present, names.BETA)
    ]
    if draws.omits_effects:
        derived = [x for x in derived if all(rv.name in present for rv in draws.list_inputs([x]))]
    index = _get_checked_index(draws)
    stored = [draws.get_flat_values(variable.name)[index] for variable in derived]
    for variable, computed, values in zip(derived, draws.evaluate_outputs(derived, index), stored):
        _check_close(variable.name, computed, values)


def _read_checksums(parts: ModelParts, groups: Mapping[str, Any]) -> Checksums:
    """Compute the checksums of the data that PyMC stores with its draws."""
    constant, observed = (groups.get(name, {}) for name in ("constant_data", "observed_data"))
    if "observed_data" in groups and parts.outcome.name not in observed:
        raise _create_mismatch_error(f"their outcome is not {parts.outcome.name!r}")
    arrays = {
        x.name: constant[x.name].values for x in parts.data.list_arrays() if x.name in constant
    }
    if parts.outcome.name in observed:
        arrays[parts.data.outcome.name] = observed[parts.outcome.name].values
    return compute_checksums(arrays)


def _match_data(model: ReparamModel, checksums: Checksums) -> FittedData | None:
    """Find the data with `checksums` among those that the model has held."""
    known = list_known_data(model)
    fittable = [data for data in known if data.has_outcome]
    if checksums:
        if matches := [data for data in fittable if data.matches_checksums(checksums)]:
            return matches[0]
        # Whitened draws reproduce `beta` only under the same training rows, so these come from
        # a later table. In other coordinates, nothing else shows that the model is the same.
        parts = get_parts(model)
        if parts.spec.request.coordinates != "whitened" and not was_given_data(parts):
            raise _create_mismatch_error("they were fitted to other rows")
        # PyMC's predictive calls can overwrite the stored data with rows that have no outcome.
        if not any(data.matches_checksums(checksums) for data in known):
            return None
    is_unique = all(data.matches_checksums(fittable[0].checksums) for data in fittable)
    return fittable[0] if is_unique else None


def _match_log_density(
    draws: Draws, stats: xr.Dataset, expected: FittedData | None
) -> FittedData | None:
    """Find the data under which the model reproduces the log density stored by `pm.sample`.

    This detects a different potential, or a different prior in draws that have no checksum.
    """
    model, stored = draws.model, _get_stored_log_density(draws, stats)
    if stored is None:
        return expected
    index, logp = _get_checked_index(draws), model.logp()
    values = [draws.get_flat_values(rv.name)[index] for rv in model.free_RVs]
    substitutions = {}
    for rv in model.free_RVs:
        transform = model.rvs_to_transforms[rv]
        unconstrained = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        substitutions[model.rvs_to_values[rv]] = unconstrained
    for data in dict.fromkeys([expected, *list_known_data(model)]):
        if data is None or not data.has_outcome:
            continue
        constants = {model[name]: pt.constant(array) for name, array in data.arrays.items()}
        [computed] = BatchedFunction(model.free_RVs, [logp], constants | substitutions)(*values)
        error = computed - stored[index]
        if np.median(np.abs(error - np.median(error))) < 1e-6 + 1e-11 * np.abs(stored).max():
            return data
    if expected is None:
        return None
    raise _create_mismatch_error(
        "the model does not reproduce their log density, so a prior or a potential differs"
    )


def _get_stored_log_density(draws: Draws, stats: xr.Dataset) -> Array | None:
    """Return the log density of each draw, if NUTS alone sampled exactly this model's variables."""
    model, dataset = draws.model, draws.dataset
    stored = stats.get("lp", stats.get("logp"))
    is_comparable = (
        stored is not None
        and stored.dims == SAMPLE_DIMS
        and stats.attrs.get("inference_library") in ("pymc", "nutpie")
        and ("tree_depth" in stats or "depth" in stats)
        and not {"accept", "accepted", "nstep_in"} & set(stats.data_vars)
        and not model.discrete_value_vars
        # The user's own pm.Data may have been replaced since the fit.
        and all(variable.name in get_parts(model).builder_names for variable in model.data_vars)
        and {rv.name for rv in model.free_RVs} <= set(dataset.data_vars)
        and all(name in model.named_vars or str(name).endswith("__") for name in dataset.data_vars)
        and all(np.array_equal(stats[dim], dataset[dim]) for dim in SAMPLE_DIMS)
    )
    return stored.values.ravel() if stored is not None and is_comparable else None
