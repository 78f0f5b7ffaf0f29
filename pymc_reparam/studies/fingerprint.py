"""Identify tables, models and functions in a form that is the same in every process.

A digest is a hash, which is compared exactly. A signature is a list of digests and weighted sums,
which is compared with a tolerance, since floating-point rounding differs between machines.
"""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import joblib
import numpy as np
import pymc as pm

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import compute_initial_values
from pymc_reparam.model.fingerprint import list_definitions
from pymc_reparam.model.fitted_data import get_current_arrays
from pymc_reparam.model.reparam_model import ReparamModel, get_parts, get_small_glm, get_spec
from pymc_reparam.model.reporting import create_coords

_LIBRARY_DIRECTORIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_TABLE_TOLERANCE = 1e-12
_MODEL_TOLERANCE = 1e-7


class Normalizer:
    """Reduce a value to nested lists that are free of addresses, line numbers and hash order."""

    def __init__(self) -> None:
        self.ancestors: list[Any] = []

    def compute_digest(self, value: Any) -> str:
        return sha256(repr(self.normalize_value(value)).encode()).hexdigest()

    def normalize_value(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | bytes | int | float | None):
            return value
        if any(value is ancestor for ancestor in self.ancestors):
            return "itself"
        self.ancestors.append(value)
        try:
            return self._normalize_container(value)
        finally:
            self.ancestors.pop()

    def _normalize_container(self, value: Any) -> Any:
        match value:
            case Mapping():
                return [
                    [self.normalize_value(key), self.normalize_value(item)]
                    for key, item in value.items()
                ]
            case list() | tuple():
                return [self.normalize_value(item) for item in value]
            case set() | frozenset():
                return sorted(repr(self.normalize_value(item)) for item in value)
            case np.ndarray():
                return self.normalize_array(value)
            case CodeType():
                return self.normalize_value([value.co_code, value.co_consts, value.co_names])
            case partial():
                return self.normalize_value([value.func, value.args, value.keywords])
            case MethodType():
                return self.normalize_value([value.__func__, value.__self__])
            case FunctionType():
                return self.normalize_value(self.describe_function(value))
        return self.normalize_value(self.describe_object(value))

    def normalize_array(self, values: Array) -> Any:
        if values.dtype.kind not in "fiub":
            return values.astype(str).tolist()
        return [values.shape, sha256(values.astype(float).tobytes()).hexdigest()]

    def describe_function(self, function: FunctionType) -> Any:
        """List a user function's code and all that it reads. Library code is known by name."""
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                closure.append(cell.cell_contents)
        if not _is_user_file(function.__code__.co_filename):
            kinds = FunctionType | str | int | float
            return [function.__qualname__, [item for item in closure if isinstance(item, kinds)]]
        instructions = list(_iterate_instructions(function.__code__))
        used = sorted({str(step.argval) for step in instructions if step.opcode in dis.hasname})
        loaded = sorted({step.argval for step in instructions if step.opname == "LOAD_GLOBAL"})
        values = [*closure, *(function.__globals__.get(name) for name in loaded)]
        # The list grows as it is traversed, which follows `package.module.function`.
        for value in values:
            if isinstance(value, ModuleType) and _is_user_file(getattr(value, "__file__", None)):
                members = [vars(value)[name] for name in used if name in vars(value)]
                values += [item for item in members if all(item is not seen for seen in values)]
        imported = [step.argval for step in instructions if step.opname == "IMPORT_NAME"]
        sources = [_read_user_module(name) for name in imported]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, values, sources]

    def describe_object(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return [value.__name__, _list_user_members(value)]
        if isinstance(value, property):
            return value.fget
        if hasattr(value, "columns"):
            is_pandas = hasattr(value, "iloc")  # Its column names need not be unique.
            columns = list(value.items() if is_pandas else ((x, value[x]) for x in value.columns))
            return [columns, getattr(value, "attrs", None)]
        if hasattr(value, "__array__"):
            categories = getattr(getattr(value, "dtype", None), "categories", ())
            labels = value.index if hasattr(value, "iloc") else ()
            return [np.asarray(value), list(categories), np.asarray(labels)]
        if hasattr(value, "__wrapped__"):
            return value.__wrapped__
        if callable(value) and hasattr(value, "__name__"):
            return value.__name__
        if _list_user_members(type(value)):
            return [type(value), object.__getstate__(value)]
        try:
            return joblib.hash(value)
        except Exception:
            # A lock, an open file or a connection has no state that a result could depend on.
            return type(value).__name__


def _is_user_file(path: str | None) -> bool:
    return path is not None and not path.startswith(_LIBRARY_DIRECTORIES)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _read_user_module(name: str) -> bytes | None:
    """Read the source of a module that a function imports in its body."""
    with suppress(ImportError, ValueError, OSError):
        if (spec := find_spec(name)) and spec.origin and _is_user_file(spec.origin):
            return Path(spec.origin).read_bytes()
    return None


def _list_user_members(cls: type) -> list[Any]:
    """List the methods and attributes that the user's code defines on `cls` and its bases."""
    members = []
    for base in cls.__mro__:
        path: str | None = "__main__"
        if base.__module__ != "__main__":
            path = getattr(sys.modules.get(base.__module__), "__file__", None)
        if _is_user_file(path):
            members += [
                [name, member]
                for name, member in vars(base).items()
                if name in ("__init__", "__call__") or not name.startswith(("__", "_abc"))
            ]
    return members


class _TableNormalizer(Normalizer):
    """Leave floating-point arrays out of the digest, and collect their weighted sums."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: list[list[float]] = []

    def normalize_value(self, value: Any) -> Any:
        return super().normalize_value(np.array([value]) if isinstance(value, float) else value)

    def normalize_array(self, values: Array) -> Any:
        if values.dtype.kind != "f":
            return super().normalize_array(values)
        self.sums.append(_compute_weighted_sum(values, _TABLE_TOLERANCE))
        return super().normalize_array(
            np.nan_to_num(np.where(np.isfinite(values), 0, values), nan=1)
        )


def _compute_weighted_sum(values: Array, relative_tolerance: float) -> list[float]:
    """Return a sum and its absolute tolerance. Unequal weights make it detect a permutation."""
    finite = np.where(np.isfinite(values), values, 0).ravel()
    weights = 1.5 + np.sin(np.arange(finite.size) ** 2.0) / 2
    return [float(weights @ finite), relative_tolerance * float(weights @ np.abs(finite))]


def compute_digest(value: Any) -> str:
    return Normalizer().compute_digest(value)


def compute_table_signature(table: Any) -> list[Any]:
    normalizer = _TableNormalizer()
    return [normalizer.compute_digest(table), *normalizer.sums]


def compute_model_signature(model: pm.Model) -> list[Any]:
    """Identify a builder's model by its priors and rows, and any other by its log density."""
    if glm := get_small_glm(model):
        arrays = glm.data
    elif (
        isinstance(model, ReparamModel)
        and model.named_vars.keys() == get_parts(model).builder_names
    ):
        arrays = get_current_arrays(model)
    else:
        return _evaluate_model(model)
    spec = get_spec(model)
    definition = [list(list_definitions(spec)), create_coords(spec)]
    sums = [_compute_weighted_sum(values, _MODEL_TOLERANCE) for values in arrays.values()]
    return [compute_digest([definition, list(arrays)]), *sums]


def _evaluate_model(model: pm.Model) -> list[Any]:
    """Evaluate each term of the log density and each deterministic at two fixed points."""
    rng, initial_values = np.random.default_rng(0), compute_initial_values(model)
    points = [
        rng.uniform(-1, 1, (2, *initial_values[var.name].shape))
        if var in model.continuous_value_vars
        else np.stack([initial_values[var.name]] * 2)
        for var in model.value_vars
    ]
    outputs = [*model.logp(sum=False), *model.replace_rvs_by_values(model.deterministics)]
    values = BatchedFunction(model.value_vars, outputs)(*points)
    sums = [_compute_weighted_sum(value, _MODEL_TOLERANCE) for value in values]
    return [compute_digest([list(model.named_vars), model.coords]), *sums]


def are_signatures_equal(first: list[Any], second: list[Any] | None) -> bool:
    return (
        second is not None
        and len(first) == len(second)
        and first[0] == second[0]
        and all(abs(a - b) <= tolerance for (a, tolerance), (b, _) in zip(first[1:], second[1:]))
    )
