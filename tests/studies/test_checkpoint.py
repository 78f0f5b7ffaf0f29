import importlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import FIXTURE_DIRECTORY
from pandas.testing import assert_frame_equal
from study_cases import (
    assert_identical,
    build_logistic,
    run_sequential_study,
    run_small_study,
    simulate_trial,
)

import pymc_reparam as pr
from pymc_reparam.studies.fingerprint import (
    are_signatures_equal,
    compute_digest,
    compute_model_signature,
    compute_table_signature,
)

FORMAT_1_DIRECTORY = FIXTURE_DIRECTORY / "checkpoint_format_1"
KILL_AFTER_TWO_REPLICATES = """
import os, pathlib, signal, sys
from study_cases import run_small_study

def kill_process():
    if len(list(pathlib.Path(sys.argv[1]).glob("scenario*"))) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

run_small_study(before_build=kill_process, checkpoint=sys.argv[1])
"""


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("scenario*")}


def test_killed_study_resumes(small_study, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILL_AFTER_TWO_REPLICATES, tmp_path]
    assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
    written = get_modification_times(tmp_path)
    assert len(written) == 2
    (tmp_path / "scenario-1-replicate-0.json").write_text('{"fi')
    run_small_study(checkpoint=tmp_path, replicates=1, random_seed=None)
    assert_identical(run_small_study(checkpoint=tmp_path), small_study)
    assert written.items() <= get_modification_times(tmp_path).items()


def test_directory_of_another_study_is_refused(tmp_path):
    run_small_study(checkpoint=tmp_path / "study", replicates=1)
    changes = {
        "random_seed": {"random_seed": 2},
        "draws": {"draws": 100},
        "scenarios": {"scenarios": {"rows": [60, 201]}},
        "simulated tables": {"effect": 0.501},
        "models": {"prior_sd": 1.01},
        "statistics": {"threshold": 0.1},
        "contrasts": {"contrasts": {"risk": {"scale": "risk_ratio"}}},
        "looks": {"looks": [30, 60]},
    }
    for part, change in changes.items():
        with pytest.raises(ValueError, match=f"different study, which differs in its {part}"):
            run_small_study(checkpoint=tmp_path / "study", **change)
    with pytest.raises(ValueError, match="holds other files"):
        run_small_study(checkpoint=tmp_path)


def run_with_rare_branch(checkpoint, shift=0.0, prior_sd=1.0, look_shift=0):
    """Only replicate 4 takes the branches that read `shift`, `prior_sd` and `look_shift`."""

    def simulate_table(rng):
        is_rare = rng.bit_generator.seed_seq.spawn_key[1] == 4
        return simulate_trial(rng, 60, 0.5 + shift if is_rare else 0.5).assign(rare=is_rare)

    def build_trial_model(trial):
        sigma = prior_sd if trial["rare"].any() else 1.0
        return build_logistic(trial, priors={"A": pr.Prior("Normal", mu=0, sigma=sigma)})

    looks = [lambda trial: trial[look_shift:] if trial["rare"].any() else trial]
    options = {
        "models": {"m": build_trial_model},
        "scenarios": None,
        "replicates": 6,
        "looks": looks,
    }
    return run_small_study(simulate=simulate_table, checkpoint=checkpoint, **options)


def test_edit_in_a_rare_branch_is_detected(tmp_path):
    original = run_with_rare_branch(tmp_path)
    for part, change in [
        ("simulated tables", {"shift": 0.01}),
        ("simulated tables", {"look_shift": 1}),
        ("models", {"prior_sd": 2.0}),
    ]:
        with pytest.raises(ValueError, match=f"{part}, first at replicate 4"):
            run_with_rare_branch(tmp_path, **change)
    assert_identical(run_with_rare_branch(tmp_path), original)


def test_signature_of_any_model_follows_its_density():
    def build_by_hand(sd):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mean", 0, sd), observed=[0.3, 1.2])
        return model

    def build_extended(sd):
        with build_logistic(simulate_trial(1)) as model:
            pm.Potential("penalty", -((model["beta"] / sd) ** 2).sum())
        return model

    def build_clustered(sd):
        table = pr.simulate_cluster_trial({"A": 0}, clusters=6, random_seed=1)
        priors = {"sd_cluster": pr.Prior("HalfNormal", sigma=sd)}
        return build_logistic(table, cluster="cluster", priors=priors)

    for build in (build_by_hand, build_extended, build_clustered):
        first, same, other = (compute_model_signature(build(sd)) for sd in (1, 1, 1.01))
        assert are_signatures_equal(first, same) and not are_signatures_equal(first, other)


def test_edit_that_changes_no_model_resumes(small_study, tmp_path):
    calls = []
    run_small_study(checkpoint=tmp_path, before_build=lambda: calls.append(1))
    written = get_modification_times(tmp_path)
    assert_identical(run_small_study(checkpoint=tmp_path), small_study)
    assert written == get_modification_times(tmp_path)


def test_sequential_study_resumes_and_checks_its_rules(sequential_study, tmp_path):
    run_sequential_study(checkpoint=tmp_path, replicates=4)
    assert_identical(run_sequential_study(checkpoint=tmp_path), sequential_study)
    with pytest.raises(ValueError, match="stop rules"):
        run_sequential_study(checkpoint=tmp_path, stop={"efficacy": lambda rows: False})


def test_directory_without_results_is_reused(tmp_path):
    options = {"checkpoint": tmp_path, "replicates": 1}
    with pytest.warns(pr.SamplingWarning, match="2 of 2 fits failed"):
        run_small_study(statistics={"p": lambda idata: idata.misspelt}, **options)
    assert run_small_study(**options)["error"].isna().all()


@pytest.mark.parametrize(
    "source",
    [
        "def function(x): return [y > LIMIT for y in map(lambda z: z + LIMIT, x)]",
        "def function(x): return lambda: LIMIT",
        "def function(x): return helper.compute(x)",
        "def function(x): return compute(x)",
        "def function(x): return Rule().apply(x)",
        "function = Rule().apply",
        "import functools; function = functools.cache(compute)",
        "def function(x):\n import edited_helper\n return edited_helper.compute(x)",
    ],
)
def test_digest_follows_the_code_that_a_function_calls(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = []
    for limit in (1, 1, 22):
        (tmp_path / "edited_helper.py").write_text(
            f"LIMIT = {limit}\ndef compute(x): return x > LIMIT\n"
            f"class Rule:\n def apply(self, x): return x > {limit}\n"
        )
        importlib.invalidate_caches()
        namespace = {}
        exec("import edited_helper as helper\nfrom edited_helper import *\n" + source, namespace)
        digests.append(compute_digest(namespace["function"]))
        del sys.modules["edited_helper"]
    assert digests[0] == digests[1] != digests[2]


def test_digest_accepts_objects_that_cannot_be_pickled():
    def create_function(lock, limit):
        return lambda x: lock and x > limit

    digests = [compute_digest(create_function(threading.Lock(), limit)) for limit in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]


def test_table_signature_ignores_rounding_and_nothing_else():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": 1e8 + rng.normal(size=50), "id": 2**30 + np.arange(50)})
    table["arm"] = pd.Categorical(rng.choice(["a", "b"], 50))
    signature = json.loads(json.dumps(compute_table_signature(table)))
    rounded = table.assign(x=np.nextafter(table["x"], np.inf))
    assert are_signatures_equal(signature, compute_table_signature(rounded))
    for changed in [
        table.assign(x=table["x"] + 0.01),
        table.assign(x=table["x"].to_numpy()[::-1]),
        table.assign(x=table["x"].mask(table.index == 3)),
        table.assign(id=table["id"] + 1),
        table.assign(arm=table["arm"].cat.reorder_categories(["b", "a"])),
    ]:
        assert not are_signatures_equal(signature, compute_table_signature(changed))


@pytest.fixture
def format_1(tmp_path):
    """The script that wrote a checkpoint of format 1, and a copy of that checkpoint."""
    script = runpy.run_path(str(FORMAT_1_DIRECTORY / "make.py"))
    return script, shutil.copytree(FORMAT_1_DIRECTORY / "checkpoint", tmp_path / "checkpoint")


def test_format_1_returns_its_stored_results_and_extends(format_1):
    script, directory = format_1
    text_columns = {"warnings": "str", "error": "str"}
    expected = pd.read_csv(FORMAT_1_DIRECTORY / "study.csv", dtype=text_columns)
    assert_frame_equal(script["run_study"](directory, random_seed=None), expected, rtol=1e-12)
    extended = script["run_study"](directory, replicates=5)
    assert_frame_equal(extended.query("replicate < 4"), expected, rtol=1e-12)
    with pytest.raises(ValueError, match="draws"):
        script["run_study"](directory, draws=100)


def test_format_1_of_another_study_is_refused(format_1):
    script, directory = format_1
    with pytest.raises(ValueError, match="simulated tables"):
        script["run_study"](directory, lambda rng, sites: script["simulate"](rng, sites + 4))


def test_format_1_with_stale_results_runs_again(format_1):
    script, directory = format_1

    def simulate_table(rng, sites):
        table = script["simulate"](rng, sites)
        is_edited = rng.bit_generator.seed_seq.spawn_key[1] == 3
        return table.assign(Y=1 - table["Y"]) if is_edited else table

    with pytest.warns(pr.ModelWarning, match="does not reproduce"):
        actual = script["run_study"](directory, simulate_table)
    assert_identical(actual, script["run_study"](None, simulate_table))
    assert len(list((directory / "format-1").iterdir())) == 5
