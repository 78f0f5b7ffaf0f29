"""Read checkpoints of format 1, whose replicates carry no signature of their table or model.

Their manifest identifies the models by log densities in that version's coordinates, which cannot
be recomputed. So a sample of the replicates is refitted and compared with the stored summaries.
"""

from hashlib import sha256
from inspect import getclosurevars
from itertools import groupby
from types import FunctionType, ModuleType
from typing import Any

import joblib
import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.studies import columns
from pymc_reparam.studies.fingerprint import Normalizer
from pymc_reparam.studies.replicate import FitSummary, ReplicateKey, Study, capture_problems

_HASHED_TABLE_COUNT = 3
_REFIT_COUNT = 50
"""For each scenario."""
_MAX_Z_SCORE = 7
"""Thousands of means are compared, each with a standard error that is itself an estimate."""


class _Format1Normalizer(Normalizer):
    """Reproduce the digests in a manifest of format 1."""

    def normalize_array(self, values: Array) -> Any:
        if values.dtype.kind not in "fiub":
            return super().normalize_array(values)
        return [values.shape, sha256(values.astype(np.float32).tobytes()).hexdigest()]

    def describe_function(self, function: FunctionType) -> Any:
        outermost = next(item for item in self.ancestors if isinstance(item, FunctionType))
        if outermost.__module__ != function.__module__ and not function.__closure__:
            return [function.__module__, function.__qualname__]
        variables = getclosurevars(function)
        values = dict(sorted({**variables.globals, **variables.nonlocals}.items()))
        return [function.__code__, function.__defaults__, function.__kwdefaults__, values]

    def describe_object(self, value: Any) -> Any:
        if isinstance(value, ModuleType | type):
            return value.__name__
        if hasattr(value, "columns"):
            arrays = {name: np.asarray(value[name]) for name in value.columns}
            return [arrays, getattr(value, "attrs", None)]
        if callable(value) and hasattr(value, "__name__"):
            return value.__name__
        if isinstance(method := type(value).__call__, FunctionType):
            return [method, vars(value)]
        return joblib.hash(value)


def convert_manifest(manifest: dict[str, Any], study: Study) -> dict[str, Any]:
    """Return the entries that a manifest of format 1 has if it belongs to `study`."""
    normalizer, tables = _Format1Normalizer(), []
    for scenario in range(len(study.scenarios)):
        for replicate in range(_HASHED_TABLE_COUNT):
            with capture_problems() as problems:
                tables.append(
                    normalizer.compute_digest(study.simulate_table((scenario, replicate)))
                )
            if problems.error:
                tables.append("fails")
    shared = {
        part: value for part, value in manifest.items() if part not in ("format", "statistics")
    }
    scenarios = normalizer.compute_digest(study.scenarios)
    return shared | {"scenarios": scenarios, "simulated tables": tables}


def upgrade_replicates(
    study: Study,
    manifest: dict[str, Any],
    stored: dict[ReplicateKey, list[dict[str, Any]]],
    job_count: int,
) -> dict[ReplicateKey, list[FitSummary]] | None:
    """Add signatures to the stored replicates. Return None if `study` gives other results."""
    if _Format1Normalizer().compute_digest(study.statistics) != manifest["statistics"]:
        return None
    tasks = [
        joblib.delayed(_upgrade_replicate)(study, key, stored[key], index < _REFIT_COUNT)
        for _, keys in groupby(sorted(stored), lambda key: key[0])
        for index, key in enumerate(keys)
    ]
    upgraded = dict(zip(sorted(stored), joblib.Parallel(job_count)(tasks)))
    return upgraded if all(upgraded.values()) else None


def _upgrade_replicate(
    study: Study, key: ReplicateKey, records: list[dict[str, Any]], refit: bool
) -> list[FitSummary]:
    """Return no fits if the refit disagrees with `records`."""
    fits = [
        FitSummary.from_record(record | {"model": name})
        for name, record in zip(study.models, records)
    ]
    if refit and not all(map(_are_summaries_close, fits, study.run_replicate(key))):
        return []
    return fits if study.add_signatures(key, fits) is None else []


def _are_summaries_close(stored: FitSummary, refitted: FitSummary) -> bool:
    """Compare the posterior means of the reported variables, within their Monte Carlo errors."""
    if refitted.error or stored.variables != refitted.variables:
        return False
    old, new = (dict(zip(fit.columns, fit.values)) for fit in (stored, refitted))
    # An ESS that was estimated from few draws can be far too large.
    variance = sum(fit["sd"] ** 2 / np.minimum(fit["ess_bulk"], 2000) for fit in (old, new))
    differs = np.abs(old["mean"] - new["mean"]) > _MAX_Z_SCORE * np.sqrt(variance)
    return not (differs & (old.get(columns.FREE, 0) == 0)).any()
