"""The history of a model's tables, so that draws can be matched to their fitted rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from weakref import WeakKeyDictionary

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table
from pymc_reparam.model.reparam_model import ReparamModel, get_parts, get_small_glm, get_spec
from pymc_reparam.model.spec import ModelSpec, find_unidentified_directions

type Checksums = Mapping[str, Sequence[float]]
"""The length, norm and a fixed projection of each `pm.Data` array, by name."""

MAX_HISTORY_BYTES = 2**28
MAX_HISTORY_LENGTH = 100

_training_data: WeakKeyDictionary[ReparamModel, FittedData] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class FittedData:
    """One state of the model's `pm.Data`, with the table that it was encoded from."""

    spec: ModelSpec
    table: Table | None
    """None if the predictors were replaced through `pm.set_data`, which bypasses the table."""
    rows: Rows
    arrays: dict[str, Array]
    """The values of the `pm.Data`, by name."""
    has_outcome: bool = True

    @cached_property
    def checksums(self) -> Checksums:
        return compute_checksums(self.arrays)

    @cached_property
    def identification(self) -> tuple[Array, Sequence[str]]:
        """The coefficient directions that only the prior bounds, and a note on each cause."""
        spec = self.spec
        if self.rows is spec.rows:
            return spec.unidentified_directions, spec.notes
        return find_unidentified_directions(spec, self.table, self.rows)

    def list_new_notes(self) -> list[str]:
        """List the identification problems that the training table did not have."""
        try:
            return [note for note in self.identification[1] if note not in self.spec.notes]
        except ValueError as error:
            # The rows may be meant for prediction alone, so only `sample` raises this.
            return [str(error)]

    def get_table(self) -> Table:
        if self.table is None:
            raise ValueError(
                "the draws were fitted to predictors given to pm.set_data, whose original values "
                "are unknown. Pass the table to pymc_reparam.set_data instead."
            )
        return self.table

    def matches_checksums(self, checksums: Checksums) -> bool:
        """Compare the arrays that both sides have, up to rounding error."""
        pairs = [
            (own, checksums[name]) for name, own in self.checksums.items() if name in checksums
        ]
        return all(
            own[0] == other[0] and abs(own[2] - other[2]) <= 1e-10 * own[1] for own, other in pairs
        )


def compute_checksums(arrays: Mapping[str, Array]) -> Checksums:
    """A projection tolerates the rounding differences between machines, which a hash would not."""
    checksums = {}
    for name, array in arrays.items():
        matrix = np.asarray(array, float).reshape(len(array), -1)
        inner = _create_weights(max(1024, matrix.shape[1]))
        outer = np.cos(np.arange(len(matrix) // len(inner) + 1) ** 2)
        row_weights = np.outer(outer, inner).ravel()[: len(matrix)]
        projection = row_weights @ matrix @ inner[: matrix.shape[1]]
        checksums[name] = np.nan_to_num([len(matrix), np.linalg.norm(matrix), projection]).tolist()
    return checksums


@cache
def _create_weights(count: int) -> Array:
    return np.sin(np.arange(1, count + 1) ** 2)


def get_current_arrays(model: ReparamModel) -> dict[str, Array]:
    variables = get_parts(model).data.list_arrays()
    return {variable.name: variable.get_value(borrow=True) for variable in variables}


def get_training_data(model: ReparamModel) -> FittedData:
    if model not in _training_data:
        spec, glm = get_spec(model), get_small_glm(model)
        arrays = (
            glm.data
            if glm
            else dict(zip(get_current_arrays(model), get_parts(model).training_arrays))
        )
        _training_data[model] = FittedData(spec, spec.table, spec.rows, arrays)
    return _training_data[model]


def find_current_data(model: ReparamModel) -> FittedData:
    """Return the data that the model's `pm.Data` hold now."""
    if get_small_glm(model):
        return get_training_data(model)
    parts, arrays = get_parts(model), get_current_arrays(model)
    known = [*reversed(model.data_history), get_training_data(model)]
    for data in known:
        if all(data.arrays[name] is array for name, array in arrays.items()):
            return data
    # The arrays were set directly. A known table still applies if it has the same predictors.
    rows = parts.data.map_arrays(lambda variable: arrays[variable.name])
    if parts.column_scales is not None:
        rows = replace(rows, design=rows.design / parts.column_scales)
    predictors = replace(parts.data, outcome=None, trials=None, weights=None).list_arrays()
    checksums = compute_checksums({x.name: arrays[x.name] for x in predictors})
    table = next((data.table for data in known if data.matches_checksums(checksums)), None)
    is_fittable = len({len(array) for array in arrays.values()}) == 1
    is_fittable &= not (np.isnan(rows.outcome).any() or (rows.outcome == -1).all())
    return FittedData(parts.spec, table, rows, arrays, is_fittable)


def check_current_data(model: ReparamModel) -> None:
    """Raise a ValueError if the rows given to `set_data` leave no proper posterior."""
    if model.parts is not None and (data := find_current_data(model)).has_outcome:
        _ = data.identification


def list_known_data(model: ReparamModel) -> list[FittedData]:
    """Return the current data, then earlier data from the newest to the training table."""
    earlier = [*reversed(model.data_history), get_training_data(model)]
    return list(dict.fromkeys([find_current_data(model), *earlier]))


def record_data(model: ReparamModel, data: FittedData) -> None:
    """Append `data` to the history, and evict the oldest entries beyond its limits."""
    history, size = [data], 0
    for earlier in reversed(model.data_history):
        if earlier.has_outcome:
            size += sum(array.nbytes for array in earlier.arrays.values())
            if len(history) > 1 and (size > MAX_HISTORY_BYTES or len(history) > MAX_HISTORY_LENGTH):
                break
            history.append(earlier)
    model.data_history = tuple(reversed(history))
