import subprocess
import sys


def test_a_fit_imports_no_heavy_library_that_pymc_does_not():
    script = """
import sys, pymc
before = set(sys.modules)
import pymc_reparam as pr
pr.summary(pr.sample(pr.regression("y ~ x", {"x": [1, 2, 3, 5, 8], "y": [2, 1, 4, 4, 9]})))
print(*set(sys.modules) - before)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    heavy = {"joblib", "matplotlib", "numba", "nutpie", "scipy.interpolate", "scipy.stats"}
    assert not heavy.intersection(process.stdout.decode().split())
