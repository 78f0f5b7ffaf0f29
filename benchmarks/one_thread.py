"""Import this before NumPy: the libraries read their thread counts once, as they load."""

import os

for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON"):
    os.environ[f"{library}_NUM_THREADS"] = "1"
