"""Run peers.R, in a new process for each fit."""

import json
import math
import shutil
import subprocess
import tempfile
from pathlib import Path

import isolation
import numpy as np
from cases import CASES
from posteriors import DRAWS, WARM_UP, summarize_draws

RSTANARM = ("rstanarm", "rstanarm_rows")
"""On aggregated rows, and on the table as it is."""
R_PEERS = (*RSTANARM, "jags")
_START_UP_SECONDS = 3


def find_unavailable() -> set[str]:
    """Return the peers whose R packages are not installed."""

    def is_installed(package: str) -> bool:
        command = ["Rscript", "-e", f"sapply(c('jsonlite', '{package}'), find.package)"]
        has_r = shutil.which("Rscript") is not None
        return has_r and subprocess.run(command, capture_output=True).returncode == 0

    required = {"rjags": ["jags"], "rstanarm": RSTANARM}
    return {peer for name, peers in required.items() if not is_installed(name) for peer in peers}


def measure_run(case_name: str, contender: str, seed: int, timeout: float, chains: int) -> dict:
    case = CASES[case_name]
    job = {key: value for key, value in vars(case).items() if key != "loader"}
    job |= {"terms": case.terms, "variables": case.variables, "contender": contender}
    job |= {"seed": seed, "chains": chains, "draws": DRAWS, "warm_up": WARM_UP}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "job.json").write_text(json.dumps(job))
        # In a fork, so that the table does not add to the memory that later forks inherit.
        isolation.run_in_fork(
            lambda: case.load_table().to_csv(directory / "table.csv", index=False) or {}
        )
        limit = f"--cpu={math.ceil(timeout + _START_UP_SECONDS)}:"
        command = ["prlimit", limit, "Rscript", Path(__file__).with_name("peers.R")]
        result = isolation.run_in_interpreter(command, directory)
        if result["status"] != "done":
            return result
        draws = np.fromfile(directory / "draws.bin").reshape(-1, chains, DRAWS)
        return summarize_draws(result.pop("labels"), draws) | result
