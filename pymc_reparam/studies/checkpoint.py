"""A directory with a manifest, and one JSON file for each finished replicate."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import joblib

from pymc_reparam.errors import ModelWarning
from pymc_reparam.studies import format_1
from pymc_reparam.studies.fingerprint import are_signatures_equal, compute_digest
from pymc_reparam.studies.replicate import FitSummary, ReplicateKey, Study

type Results = dict[ReplicateKey, list[FitSummary]]

_MANIFEST = "study.json"
_FORMAT = 2
_REPLICATE_FILES = "scenario-*-replicate-*.json"
_SUPERSEDED_DIRECTORY = "format-1"


class Checkpoint:
    """Stores replicates, and returns them only to a study that would compute the same."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory)
        self._directory.mkdir(parents=True, exist_ok=True)
        self._manifest = self._read_json(_MANIFEST)
        self._code_digest = ""
        has_files = any(not path.name.startswith(".") for path in self._directory.iterdir())
        if has_files and not (isinstance(self._manifest, dict) and "random_seed" in self._manifest):
            raise ValueError(
                f"checkpoint={str(directory)!r} holds other files and no readable {_MANIFEST} of "
                f"a study. Give a new or an empty directory."
            )
        if self._manifest and self._manifest.get("format", 1) > _FORMAT:
            raise ValueError(
                f"checkpoint={str(directory)!r} has format {self._manifest['format']}, and this "
                f"version reads formats up to {_FORMAT}. Upgrade pymc-reparam."
            )

    @property
    def seed(self) -> int | None:
        return int(self._manifest["random_seed"]) if self._manifest else None

    def load_results(self, study: Study, keys: list[ReplicateKey], job_count: int) -> Results:
        """Load and verify the stored replicates among `keys`.

        Every table is simulated again and compared. The models are rebuilt and compared for the
        first replicate of each scenario, and for all replicates if the models' code has changed.
        """
        manifest, self._code_digest = _create_manifest(study), compute_digest(study.models)
        if self._manifest and any(self._directory.glob(_REPLICATE_FILES)):
            if "format" in self._manifest:
                self._check_manifest(manifest)
            else:
                self._upgrade_format_1(study, manifest, job_count)
        self._write_json(_MANIFEST, manifest)

        results, rebuilds, scenarios = {}, [], set()
        for key in keys:
            if stored := self._read_json(_get_file_name(key)):
                results[key] = [FitSummary.from_record(record) for record in stored["fits"]]
                rebuilds.append(key[0] not in scenarios or stored["code"] != self._code_digest)
                scenarios.add(key[0])
        if results:
            changes = joblib.Parallel(job_count)(
                joblib.delayed(_find_change)(study, key, fits, rebuild)
                for (key, fits), rebuild in zip(results.items(), rebuilds)
            )
            for (scenario, replicate), part in zip(results, changes):
                if part:
                    where = f"replicate {replicate} of scenario {study.scenarios[scenario]}"
                    raise self._create_mismatch_error(f"{part}, first at {where}")
        return results

    def save_replicate(self, key: ReplicateKey, fits: list[FitSummary]) -> None:
        records = [fit.to_record() for fit in fits]
        self._write_json(_get_file_name(key), {"code": self._code_digest, "fits": records})

    def _check_manifest(self, expected: dict[str, Any]) -> None:
        for part, value in expected.items():
            if value != self._manifest.get(part):
                raise self._create_mismatch_error(part)

    def _create_mismatch_error(self, part: str) -> ValueError:
        return ValueError(
            f"checkpoint={str(self._directory)!r} belongs to a different study, which differs in "
            f"its {part}. Give a new directory, or delete that one."
        )

    def _upgrade_format_1(self, study: Study, manifest: dict[str, Any], job_count: int) -> None:
        """Rewrite the replicates of format 1 with signatures, or archive them if they differ."""
        self._check_manifest(format_1.convert_manifest(manifest, study))
        stored = {}
        for path in self._directory.glob(_REPLICATE_FILES):
            _, scenario, _, replicate = path.stem.split("-")
            # A dict is a replicate that an interrupted upgrade has already rewritten.
            if isinstance(records := self._read_json(path.name), list):
                stored[int(scenario), int(replicate)] = records
        upgraded = format_1.upgrade_replicates(study, self._manifest, stored, job_count)
        if upgraded is not None:
            for key, fits in upgraded.items():
                self.save_replicate(key, fits)
            return
        destination = self._directory / _SUPERSEDED_DIRECTORY
        warnings.warn(
            f"checkpoint={str(self._directory)!r} was written by an earlier version, and this call "
            f"does not reproduce its results: the simulator, a model, a statistic or a default "
            f"prior has changed. Its files move to {str(destination)!r}, and the study runs again.",
            ModelWarning,
            stacklevel=5,
        )
        destination.mkdir(exist_ok=True)
        (self._directory / _MANIFEST).copy_into(destination)
        for path in list(self._directory.glob(_REPLICATE_FILES)):
            path.move_into(destination)

    def _read_json(self, name: str) -> Any:
        """Return None if the file is absent, or was truncated by a power failure."""
        try:
            return json.loads((self._directory / name).read_bytes())
        except FileNotFoundError, ValueError:
            return None

    def _write_json(self, name: str, content: Any) -> None:
        temporary = self._directory / f".{name}.{os.getpid()}"
        temporary.write_text(json.dumps(content))
        temporary.replace(self._directory / name)


def _find_change(
    study: Study, key: ReplicateKey, stored: list[FitSummary], build_models: bool
) -> str | None:
    """Name the part of `study` that no longer gives the signatures in `stored`."""
    current = [FitSummary(fit.model, fit.look_index) for fit in stored]
    study.add_signatures(key, current, build_models)
    for old, new in zip(stored, current):
        if not are_signatures_equal(old.table_signature, new.table_signature):
            return "simulated tables"
        if build_models and not are_signatures_equal(old.model_signature, new.model_signature):
            return "models"
    return None


def _create_manifest(study: Study) -> dict[str, Any]:
    """List the settings that all replicates share, by the names that an error message uses."""
    return {
        "format": _FORMAT,
        "random_seed": str(study.seed),
        **{name: str(value) for name, value in study.sampling.items()},
        "var_names": study.var_names,
        "include_free": study.include_free,
        "scenarios": compute_digest(study.scenarios),
        "model names": list(study.models),
        "statistics": compute_digest(study.statistics),
        "contrasts": compute_digest(study.contrasts) if study.contrasts else None,
        "looks": compute_digest(list(study.looks)) if study.looks else None,
        "stop rules": compute_digest(study.stop_rules) if study.stop_rules else None,
    }


def _get_file_name(key: ReplicateKey) -> str:
    return f"scenario-{key[0]}-replicate-{key[1]}.json"
