"""The model that the builders return."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock
from types import MethodType
from typing import Any

import pymc as pm
import pymc.printing  # noqa: F401 - every model needs it, and PyMC loads it inside the first one
from pytensor.graph.traversal import ancestors

from pymc_reparam import names
from pymc_reparam._compat.initial_values import get_pending_initial_values
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.errors import format_values
from pymc_reparam.model.coordinates import Coordinates, HyperparameterValues, Parameters
from pymc_reparam.model.encoder import Encoder
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.model.whitened import WhitenedCoordinates


@dataclass(frozen=True)
class ModelParts:
    """The specification, and the model's tensor for each of its parts."""

    spec: ModelSpec
    coordinates: Coordinates
    hyperparameters: HyperparameterValues
    free: Tensor
    parameters: Parameters
    """Its `coefficients` are the main predictor's; its `theta` covers the whole vector."""
    coefficient_vector: Tensor
    """The standardized coefficients of all predictors, and the vector parameters."""
    values: dict[str, Tensor]
    """The hyperparameters, and the rest of `Family.value_names`."""
    effects: list[list[Tensor]]
    data: Rows
    column_scales: Array | None
    """The factors between the standardized design and a centred design in `data`."""
    training_arrays: list[Array]
    """The arrays that `data` held when the model was built."""
    outcome: Tensor
    start: dict[str, Array]
    """Unconstrained values near the posterior, for those value variables where one is known."""
    builder_names: frozenset[str]
    """The names of the variables that the builder created."""


@dataclass(frozen=True)
class SmallGlm:
    """What sampling needs of a model for which `model.glm.is_small_glm` holds."""

    spec: ModelSpec
    coordinates: WhitenedCoordinates
    modes: dict[str, Array]
    """The unconstrained mode of each hyperparameter."""

    @property
    def data(self) -> dict[str, Array]:
        """The values that the model's `pm.Data` start with, by name."""
        rows = self.spec.rows
        arrays = {name: getattr(rows, role) for role, name in names.DATA.items()}
        present = {name: values for name, values in arrays.items() if values is not None}
        return {names.DESIGNS["standardized"]: rows.design} | present


_assembly_lock = RLock()


class ReparamModel(pm.Model):
    """A `pm.Model` with the encoder and the specification that it was built from."""

    encoder: Encoder
    parts: ModelParts | None
    """None if the model was loaded from a file that was saved without its rows."""
    description: str | None = None
    """The text of `describe` that such a file stores."""
    data_history: tuple[Any, ...] = ()
    """The `FittedData` of the tables given to `set_data`, oldest first."""
    small_glm: SmallGlm | None = None
    _assemble: Callable[[], ReparamModel] | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parts = None

    @classmethod
    def defer_assembly(cls, glm: SmallGlm, assemble: Callable[[], ReparamModel]) -> ReparamModel:
        """Create a model that becomes `assemble()` when a PyMC attribute is first read."""
        model = cls.__new__(cls)
        model.encoder, model.small_glm, model._assemble = glm.spec.encoder, glm, assemble
        return model

    def __getattr__(self, name: str) -> Any:
        with _assembly_lock:
            if self._assemble is not None and not name.startswith("__"):
                state = {
                    key: MethodType(value.__func__, self)
                    if isinstance(value, MethodType)
                    else value
                    for key, value in vars(self._assemble()).items()
                }
                # One update, so that another thread sees all of the attributes or none.
                self.__dict__.update(state | vars(self) | {"_assemble": None})
        return object.__getattribute__(self, name)

    @property
    def rvs_to_initial_values(self) -> dict[Tensor, Any]:
        """PyMC's mapping, which also refuses initial values that would have no effect."""
        if (pending := get_pending_initial_values()) is not None:
            _validate_initial_values(self, {**self._initial_values, **pending})
        return self._initial_values

    @rvs_to_initial_values.setter
    def rvs_to_initial_values(self, values: dict[Tensor, Any]) -> None:
        self._initial_values = values

    @property
    def additions(self) -> list[Tensor]:
        """The variables and potentials that the user has added to the log density."""
        terms = self.basic_RVs + self.potentials
        return [term for term in terms if term.name not in get_parts(self).builder_names]


def _validate_initial_values(model: pm.Model, values: dict[Tensor, Any]) -> None:
    """Refuse a value for a result, unless its free variables have values, as from `find_MAP`."""
    for result in model.deterministics:
        if values.get(result) is None:
            continue
        sources = set(ancestors([result], blockers=model.free_RVs))
        if unset := [rv.name for rv in model.free_RVs if rv in sources and values.get(rv) is None]:
            raise ValueError(
                f"initvals has a value for {result.name!r}, which is computed from the free "
                f"variables {format_values(unset)} and cannot be initialized itself. Give values "
                f"for those, or leave it out. With coordinates='raw', 'beta_raw' equals 'beta'."
            )


def get_encoder(model: Any) -> Encoder:
    """Get the encoder of a builder's model, or raise a TypeError for any other object."""
    if not isinstance(model, ReparamModel):
        raise TypeError(
            f"this needs a model from one of pymc_reparam's builders, or from load, not a "
            f"{type(model).__name__}. A copy made by PyMC no longer knows its formula."
        )
    return model.encoder


def get_small_glm(model: Any) -> SmallGlm | None:
    """Return the model's `SmallGlm`, unless it has none or the user has changed the model."""
    if not isinstance(model, ReparamModel) or model.small_glm is None:
        return None
    if model._assemble is not None:
        return model.small_glm
    parts = get_parts(model)
    arrays = (shared.get_value(borrow=True) for shared in parts.data.list_arrays())
    is_unchanged = (
        model.named_vars.keys() == parts.builder_names
        and len(model.basic_RVs + model.potentials) == len(parts.start) + 1
        and [var.name for var in model.value_vars] == list(parts.start)
        and all(array is training for array, training in zip(arrays, parts.training_arrays))
    )
    return model.small_glm if is_unchanged else None


def get_spec(model: Any) -> ModelSpec:
    """Get the specification, without assembling a deferred model."""
    glm = model.small_glm if isinstance(model, ReparamModel) else None
    return glm.spec if glm else get_parts(model).spec


def get_parts(model: Any) -> ModelParts:
    """Get the parts of a builder's model, or raise if it was saved without its rows."""
    get_encoder(model)
    if model.parts is None:
        raise ValueError(
            "this model was saved without its rows, so it has no likelihood. It gives summaries, "
            "conditional contrasts and population-level predictions only."
        )
    return model.parts
