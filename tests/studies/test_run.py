import gc
import sys
from functools import partial

import joblib
import numpy as np
import pymc as pm
import pytest
from study_cases import assert_identical, build_logistic, run_sequential_study, run_small_study

import pymc_reparam as pr
from pymc_reparam.graph import compilation


def test_columns_and_rows(small_study):
    summary = "mean median sd mad q5 q95 r_hat ess_bulk ess_tail"
    assert (
        " ".join(small_study)
        == f"replicate model variable rows {summary} truth truth_rank p warnings error"
    )
    assert (
        len(small_study) == 18
        and small_study["mean"].nunique() >= 12
        and small_study["error"].isna().all()
    )
    assert (small_study["p"].notna() == (small_study["variable"] == "lor[A]")).all()
    assert (
        (small_study["truth_rank"] > 0.5) == (small_study["truth"] > small_study["median"])
    ).all()


def test_two_workers_give_the_same_table(small_study, sequential_study):
    assert_identical(run_small_study(cores=2), small_study)
    assert_identical(run_sequential_study(cores=2), sequential_study)
    joblib.externals.loky.get_reusable_executor().shutdown()


def test_a_dask_cluster_gives_the_same_table(small_study, sequential_study, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **local,
        ) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config("dask"),
    ):
        assert_identical(run_small_study(cores=None), small_study)
        for _ in range(2):
            assert_identical(
                run_sequential_study(cores=None, checkpoint=tmp_path), sequential_study
            )
        assert all(client.run(lambda: "pymc_reparam" in sys.modules).values())


def test_failures_and_warnings_are_recorded():
    def simulate_table(rng, rows):
        return {"A": np.arange(200 // rows) % 2, "Y": np.arange(200 // rows) % 2}

    with pytest.warns(pr.SamplingWarning, match="2 of 3 fits failed"):
        table = run_small_study(
            simulate=simulate_table, scenarios={"rows": [0, 200, 10]}, replicates=1
        )
    assert table["error"][0].startswith("in simulate, ZeroDivisionError")
    assert "ValueError" in table["error"][1] and "ModelWarning" in table["warnings"][2]
    counts = pr.summarize_study(table).groupby("rows")[["fits", "failures", "warned"]].max()
    assert counts.to_numpy().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    "sampler",
    ["gibbs", *(pytest.param(name, marks=pytest.mark.slow) for name in ("slice", "nuts"))],
)
def test_each_structure_compiles_once(sampler, monkeypatch):
    compiled = []

    class CountingCache(type(compilation._cache)):
        def __setitem__(self, key, value):
            compiled.append(key)
            super().__setitem__(key, value)

    monkeypatch.setattr(compilation, "_cache", CountingCache())
    models = {name: partial(build_logistic, coordinates=name) for name in ("raw", "qr", "whitened")}
    options = {"models": models, "sampler": sampler, "tune": 100, "chains": 2}
    run_small_study(replicates=1, scenarios={"rows": [100]}, **options)
    first_count = len(compiled)
    table = run_small_study(**options)
    assert 0 < first_count == len(compiled) <= len(models)
    # The shared compiled code must receive each table's own data.
    means = table.query("variable == 'lor[A]'").groupby(["rows", "replicate"])
    assert means["mean"].mean().std() > 3 * means["mean"].std().mean()


def test_invalid_arguments_are_refused():
    with pytest.raises(ValueError, match="'sd' twice"):
        run_small_study(scenarios={"sd": [1]})
    with pytest.raises(TypeError, match="names to functions"):
        run_small_study(models={"m": "Y ~ A"})
    with pytest.raises(TypeError, match="dicts of arguments"):
        run_small_study(contrasts={"scale": "risk_difference"})
    with pytest.raises(ValueError, match="Did you mean 'scale'"):
        run_small_study(contrasts={"risk": {"scales": "risk_difference"}})


def test_contrast_rows_equal_those_of_contrasts():
    arguments = {"scale": "risk_ratio", "pairs": True, "threshold": 1.1, "prob": 0.8}
    models, results = [], []

    def build_trial_model(trial):
        models.append(pr.factorial(trial, outcome="Y", factors=["A", "B"]))
        return models[-1]

    def record_contrasts(idata):
        results.append(pr.contrasts(models[-1], idata, **arguments).table)
        return 0

    study = run_small_study(
        simulate=lambda rng: pr.simulate_factorial({"A": 1, "B": 0}, rows=99, random_seed=rng),
        models={"m": build_trial_model},
        replicates=1,
        scenarios=None,
        statistics={"zero": record_contrasts},
        contrasts={"ratio": arguments},
        var_names="beta",
    ).set_index("variable")
    expected = results[0].rename("ratio[{}]".format)
    shared = ["mean", "median", "sd", "lower", "upper", "threshold", "p_below", "p_above"]
    assert list(study.index[4:]) == list(expected.index)
    np.testing.assert_allclose(study[shared][4:], expected[shared].astype(float))
    assert study["p_above"][:4].isna().all()


def test_contrast_name_is_the_default_predictor_of_a_regression():
    models = {"m": partial(pr.regression, "Y ~ A", family="bernoulli")}
    study = run_small_study(models=models, statistics=None, contrasts={"A": {}}, replicates=1)
    means = study.groupby("variable")["mean"].apply(list)
    assert means["A"] == pytest.approx(means["beta[A]"])


@pytest.mark.slow
def test_memory_does_not_grow_with_replicates():
    psutil, rss_bytes = pytest.importorskip("psutil"), []

    def build_trial_model(trial):
        if len(rss_bytes) % 500 == 0:
            gc.collect()
        rss_bytes.append(psutil.Process().memory_info().rss)
        if len(rss_bytes) % 5 == 0:
            return pr.factorial(trial, outcome="Y", factors=["A"], coordinates="centered")
        with pm.Model() as small_model:
            pm.Normal("rate", pm.Data("observed_rate", trial["Y"].mean()))
        return small_model

    options = {"sampler": "gibbs", "draws": 40, "tune": 20, "chains": 2, "statistics": None}
    table = run_small_study(
        models={"m": build_trial_model}, replicates=5000, scenarios={"rows": [60]}, **options
    )
    print(
        f"MB at replicates 500 and 4,500: {rss_bytes[500] / 1e6:.0f}, {rss_bytes[4500] / 1e6:.0f}"
    )
    assert table["replicate"].nunique() == 5000
    # The results themselves take about 2 kB a replicate, and a leaked model hundreds.
    assert rss_bytes[4500] - rss_bytes[500] < 4000 * 5000
