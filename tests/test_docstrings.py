"""Every public name has an example, and it runs."""

import doctest

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_reparam as pr


# The examples keep their runs short, so their chains may not converge.
@pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")
@pytest.mark.parametrize("name", pr.__all__)
def test_example(name, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = {"pr": pr, "pm": pm, "np": np, "pd": pd}
    example = doctest.DocTestParser().get_doctest(getattr(pr, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
