"""One replicate of a study: a simulated table, and each model's fit to it at each look."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from threading import RLock
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_reparam._typing import Array
from pymc_reparam.diagnostics import convergence
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.model.reparam_model import get_encoder
from pymc_reparam.posterior.contrasts import Contrasts, contrasts
from pymc_reparam.posterior.summary import select_variables, summarize_draws
from pymc_reparam.sampling import sample
from pymc_reparam.studies import columns
from pymc_reparam.studies.fingerprint import compute_model_signature, compute_table_signature
from pymc_reparam.studies.looks import Look, count_rows, find_stop, select_look

type ReplicateKey = tuple[int, int]
"""The indices of a scenario and of a replicate."""

# Warning filters and PyTensor's compiler are global to a process, and a Dask worker has threads.
_process_lock = RLock()


@dataclass(slots=True)
class FitSummary:
    """The result rows of one fit. It holds no draws, since a study keeps thousands of these."""

    model: str
    look_index: int = 0
    look_rows: int | None = None
    stopped: str | None = None
    variables: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    values: Array = field(default_factory=lambda: np.empty((0, 0)))
    """One row for each of `columns`, and one column for each of `variables`."""
    warnings: str | None = None
    error: str | None = None
    table_signature: Any = None
    model_signature: Any = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> FitSummary:
        return replace(cls(**record), values=np.array(record["values"]))

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"values": self.values.tolist()}


@dataclass(frozen=True)
class Study:
    """The validated arguments of `run_study`, which determine every replicate."""

    simulate: Callable[..., Any]
    models: dict[str, Callable[[Any], pm.Model]]
    scenarios: list[dict[str, Any]]
    statistics: dict[str, Callable[[xr.DataTree], Any]]
    contrasts: dict[str, dict[str, Any]]
    looks: dict[Any, Look]
    """By label. Empty if each model is fitted once, to the whole table."""
    stop_rules: dict[str, Callable[[pd.DataFrame], Any]]
    var_names: list[str] | None
    include_free: bool
    sampling: dict[str, Any]
    seed: int = 0

    def simulate_table(self, key: ReplicateKey) -> Any:
        return self.simulate(self._create_rng(*key), **self.scenarios[key[0]])

    def run_replicate(self, key: ReplicateKey, with_signatures: bool = False) -> list[FitSummary]:
        """Fit each model at each look, until a rule stops its trial or a fit fails."""
        with _process_lock, limit_blas_threads():
            with capture_problems() as simulation:
                table = self.simulate_table(key)
            if simulation.error:
                error = f"in simulate, {simulation.error}"
                return [FitSummary(name, error=error) for name in self.models]
            fits = []
            for name in self.models:
                # A stream for each name, so that adding a model changes no other model's draws.
                rng = self._create_rng(*key, crc32(name.encode()))
                for look_index in range(len(self.looks) or 1):
                    fits.append(fit := FitSummary(name, look_index))
                    with capture_problems() as problems:
                        self._fit_look(fit, table, rng, with_signatures)
                        if self.stop_rules:
                            fit.stopped = find_stop(
                                self.stop_rules, self.tabulate_results({key: [fit]})
                            )
                    if problems.error:
                        fit.variables, fit.columns, fit.error = [], [], problems.error
                    messages = dict.fromkeys(simulation.warnings + problems.warnings)
                    fit.warnings = "\n".join(messages) or None
                    if fit.error or fit.stopped is not None:
                        break
            return fits

    def add_signatures(
        self, key: ReplicateKey, fits: list[FitSummary], build_models: bool = True
    ) -> str | None:
        """Set the signatures of `fits` without sampling. Return the error, if there is one."""
        with _process_lock, limit_blas_threads(), capture_problems() as problems:
            table = self.simulate_table(key)
            for fit in fits:
                analysed = self._select_table(table, fit.look_index)
                fit.table_signature = compute_table_signature(analysed)
                if build_models:
                    fit.model_signature = compute_model_signature(self.models[fit.model](analysed))
        return problems.error

    def tabulate_results(self, results: Mapping[ReplicateKey, list[FitSummary]]) -> pd.DataFrame:
        """Build the table that `run_study` returns."""
        fits = [fit for replicate in results.values() for fit in replicate]
        row_counts = [len(fit.variables) or 1 for fit in fits]
        keys = [key for key, replicate in results.items() for _ in replicate]
        scenario, replicate = np.repeat(keys, row_counts, axis=0).T

        def collect_text(attribute: str) -> Any:
            values = np.array([getattr(fit, attribute) for fit in fits], object)
            return pd.array(values.repeat(row_counts), dtype="str")

        def collect_numbers(name: str) -> Array:
            return np.concatenate(
                [
                    fit.values[fit.columns.index(name)] if name in fit.columns else [np.nan] * count
                    for fit, count in zip(fits, row_counts)
                ]
            )

        numeric = list(columns.SUMMARY)
        if any(columns.TRUTH in fit.columns for fit in fits):
            numeric += [columns.TRUTH, columns.TRUTH_RANK]
        if self.contrasts:
            numeric += columns.CONTRAST
        missing: list[Any] = [None]
        labels = [label for fit in fits for label in fit.variables or missing]
        table = {
            "replicate": replicate,
            "model": collect_text("model"),
            "variable": pd.array(labels, dtype="str"),
            **{
                name: pd.Series([values[name] for values in self.scenarios]).array[scenario]
                for name in self.scenarios[0]
            },
            **{name: collect_numbers(name) for name in numeric},
        }
        if self.include_free:
            table[columns.FREE] = collect_numbers(columns.FREE) == 1
        table |= {name: collect_numbers(name) for name in self.statistics}
        if self.looks:
            look_index = np.repeat([fit.look_index for fit in fits], row_counts)
            table[columns.LOOK] = pd.Series(list(self.looks)).array[look_index]
            sizes = np.array([fit.look_rows for fit in fits], float)
            table[columns.LOOK_ROWS] = sizes.repeat(row_counts)
            table[columns.STOPPED] = collect_text("stopped")
        table |= {name: collect_text(name) for name in ("warnings", "error")}
        frame = pd.DataFrame(table)
        if self.stop_rules:
            frame.attrs[columns.STOP_RULES] = list(self.stop_rules)
        return frame

    def _create_rng(self, *spawn_key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=spawn_key))

    def _select_table(self, table: Any, look_index: int) -> Any:
        """Copy the part of `table` that a look sees, since the user's functions may modify it."""
        table = deepcopy(table)
        return select_look(table, list(self.looks.values())[look_index]) if self.looks else table

    def _fit_look(
        self, fit: FitSummary, table: Any, rng: np.random.Generator, with_signatures: bool
    ) -> None:
        """Fill in `fit` with the summaries of its model at its look."""
        analysed = self._select_table(table, fit.look_index)
        truth = _get_truth(analysed) or _get_truth(table)
        if self.looks:
            fit.look_rows = count_rows(analysed)
        if with_signatures:
            fit.table_signature = compute_table_signature(analysed)
        model = self.models[fit.model](analysed)
        idata = sample(model, **self.sampling, cores=1, random_seed=rng, progressbar=False)
        if with_signatures:
            fit.model_signature = compute_model_signature(model)
        fit.variables, values = self._summarize_fit(model, idata, truth)
        fit.columns, fit.values = list(values), np.array(list(values.values()), float)

    def _summarize_fit(
        self, model: pm.Model, idata: xr.DataTree, truth: Mapping[str, float]
    ) -> tuple[list[str], dict[str, Array]]:
        posterior = idata.children["posterior"].to_dataset(inherit=False)
        free = [rv.name for rv in model.free_RVs] if self.include_free else []
        variables = list(dict.fromkeys(select_variables(posterior, self.var_names) + free))
        blocks = [convergence.flatten_variables(posterior, variables)] if variables else []
        contrast_tables = []
        for name, arguments in self.contrasts.items():
            contrast_labels, result = _compute_contrast(name, arguments, model, idata)
            blocks.append((contrast_labels, np.moveaxis(result.values, -1, 0)))
            contrast_tables.append(result.columns)
        labels = [label for block_labels, _ in blocks for label in block_labels]
        draws = np.concatenate([block_draws for _, block_draws in blocks])
        values = summarize_draws(draws)
        if truth:
            true_values = np.array([truth.get(label, np.nan) for label in labels], float)
            rank = (draws < true_values[:, None, None]).mean(axis=(1, 2))
            values[columns.TRUTH] = true_values
            values[columns.TRUTH_RANK] = np.where(np.isnan(true_values), np.nan, rank)
        for name in columns.CONTRAST if contrast_tables else ():
            column = np.concatenate([table[name] for table in contrast_tables], dtype=float)
            values[name] = np.concatenate([np.full(len(labels) - len(column), np.nan), column])
        if free:
            values[columns.FREE] = np.isin(
                labels, convergence.flatten_variables(posterior, free)[0]
            )
        for name, statistic in self.statistics.items():
            values[name] = _align_statistic(name, statistic(idata), labels)
        return labels, values


def _get_truth(table: Any) -> Mapping[str, float]:
    return getattr(table, "attrs", {}).get(columns.TRUTH, {})


def _compute_contrast(
    name: str, arguments: dict[str, Any], model: Any, idata: xr.DataTree
) -> tuple[list[str], Contrasts]:
    """Return the study's labels of the contrasts, and the contrasts."""
    if name in idata.posterior.data_vars:
        raise ValueError(f"the contrast {name!r} has the name of a model variable; rename it.")
    if not get_encoder(model).factors.levels and "compare" not in arguments:
        arguments = arguments | {"compare": name}
    result = contrasts(model, idata, **arguments)
    labels = [name] if len(result.labels) == 1 else [f"{name}[{x}]" for x in result.labels]
    return labels, result


def _align_statistic(name: str, value: Any, labels: list[str]) -> Array:
    """Expand the result of a statistic to one number for each of `labels`."""
    if isinstance(value, xr.DataArray) and value.ndim:
        value = value.to_dataset(name=value.name or "")
    if isinstance(value, xr.Dataset):
        if "chain" in value.dims or "draw" in value.dims:
            raise ValueError(f"statistic {name!r} must reduce both 'chain' and 'draw'.")
        variables: list[Any] = list(value)
        value_labels, numbers = convergence.flatten_variables(
            value.expand_dims(["chain", "draw"]), variables
        )
        value = dict(zip(value_labels, numbers.ravel()))
    if not isinstance(value, Mapping):
        if np.ndim(value):
            raise ValueError(f"statistic {name!r} must return a number, a DataArray or a dict.")
        return np.full(len(labels), float(value))
    if value.keys().isdisjoint(labels):
        raise create_unknown_name_error(
            f"variable in statistic {name!r},", next(iter(value), None), labels
        )
    return np.array([value.get(label, np.nan) for label in labels], float)


@dataclass
class CapturedProblems:
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


@contextmanager
def capture_problems() -> Iterator[CapturedProblems]:
    """Record a block's warnings and its exception as text. KeyboardInterrupt propagates."""
    problems = CapturedProblems()
    with warnings.catch_warnings(record=True, action="always") as caught:
        # These are emitted once per process, so they would make the table depend on the workers.
        warnings.filterwarnings("ignore", module=r"(pytensor|numba|distributed)\b")
        for category in (DeprecationWarning, FutureWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", category)
        try:
            yield problems
        except Exception as error:
            problems.error = f"{type(error).__name__}: {error}"
    problems.warnings = [f"{item.category.__name__}: {item.message}" for item in caught or []]
