"""Each model in the page that translates R calls is accepted by `regression`."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pymc_reparam as pr

PAGE = (Path(__file__).parents[1] / "docs" / "from-r.md").read_text(encoding="utf-8")
CALLS = [call.replace(r"\|", "|") for call in re.findall(r'\| `("\w+ ~.*)` \|$', PAGE, re.M)]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", CALLS)
def test_translated_call_builds_a_model(arguments):
    rng, size = np.random.default_rng(0), 150
    table = pd.DataFrame(rng.normal(size=(size, 3)), columns=["x", "y", "z"])
    for name, count in {"g": 8, "b": 3, "grade": 4, "k": 5, "event": 2}.items():
        table[name] = rng.integers(count, size=size)
    table = table.assign(a=rng.choice(list("uvw"), size), n=rng.integers(5, 8, size))
    table = table.assign(t=rng.gamma(3, size=size), p=rng.random(size), code=table["event"] + 1)
    table["start"] = table["t"] * table["p"]
    model = eval(f"pr.regression({arguments}, data=table)", {"pr": pr, "table": table})
    assert "beta" in model.named_vars
