"""The CSV file of runs, which several processes share."""

import fcntl
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

KEY = ["case", "contender", "cache", "seed", "chains"]
COLUMNS = [*KEY, "timeout", "status", "seconds", "compile_seconds", "ess", "slowest", "megabytes"]
COLUMNS += ["divergences", "sampler", "note", "posterior"]

WARM, FILLING, EMPTY, NO_COMPILER = "warm", "filling", "empty", "empty, no C compiler"
"""States of the compile cache. A first run that had to add to it is `FILLING`."""


class Records:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.exists():
            path.write_text(",".join(COLUMNS) + "\n")
        if list(pd.read_csv(path, nrows=0)) != COLUMNS:
            raise SystemExit(f"{path} has other columns. Delete it, or pass another --csv.")

    @contextmanager
    def _open_locked(self, mode: str):
        with self._path.open(mode) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def append_run(self, run: dict) -> None:
        with self._open_locked("a") as file:
            pd.DataFrame([run], columns=COLUMNS).to_csv(file, header=False, index=False)

    def delete_runs(self, contenders: list[str], cases: list[str]) -> None:
        runs = pd.read_csv(self._path)
        is_selected = runs["contender"].isin(contenders) & runs["case"].isin(cases)
        runs[~is_selected].to_csv(self._path, index=False)

    def read_case(self, case: str) -> pd.DataFrame:
        """Read a case's runs, with `rate` in effective draws a second if the run finished."""
        with self._open_locked("r") as file:
            runs = pd.read_csv(file)
        runs = runs[runs["case"] == case]
        return runs.assign(rate=(runs["ess"] / runs["seconds"]).astype(float))
