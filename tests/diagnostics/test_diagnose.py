import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from naive_models import SUITE, build_eight_schools, build_line
from pytensor.compile.ops import wrap_py

import pymc_reparam as pr

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 100))


def get_parameters(diagnosis, kind):
    return [set(finding.parameters) for finding in diagnosis.findings if finding.kind == kind]


def create_idata(diverging=None, **variables):
    """Create a DataTree with one chain."""

    def create_group(arrays):
        dims = {name: ["chain", "draw", f"{name}_dim"][: x.ndim + 1] for name, x in arrays.items()}
        return xr.Dataset({name: (dims[name], x[None]) for name, x in arrays.items()})

    stats = {} if diverging is None else {"sample_stats": create_group({"diverging": diverging})}
    return xr.DataTree.from_dict({"posterior": create_group(variables)} | stats)


def build_regression(x, **coords):
    """Build a line with known noise, and exact draws from its posterior."""
    design = np.column_stack([np.ones(len(x)), x])
    with pm.Model(coords=coords) as model:
        beta = pm.Normal("beta", 0, 100, shape=2, dims=list(coords) or None)
        pm.Normal("y", design @ beta, 1, observed=Y)
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 100**2)
    beta = np.random.default_rng(1).multivariate_normal(covariance @ design.T @ Y, covariance, 1000)
    return model, create_idata(beta=beta)


def test_finds_intercept_and_slope_of_an_uncentred_line():
    diagnosis = pr.diagnose(build_line())
    assert get_parameters(diagnosis, "correlation") == [{"intercept", "slope"}]
    assert get_parameters(diagnosis, "scales") == [{"intercept", "sigma"}]
    assert not get_parameters(diagnosis, "funnel") and not get_parameters(diagnosis, "prior only")


def test_draws_give_the_correlation_by_label():
    model, idata = build_regression(X + 5, term=["Intercept", "dose"])
    [finding] = pr.diagnose(model, idata).findings
    assert finding.parameters == ("beta[Intercept]", "beta[dose]")
    assert f"{np.corrcoef(idata.posterior['beta'][0].T)[0, 1]:.2f}" in finding.problem


def test_finds_funnel_in_eight_schools():
    [finding] = pr.diagnose(build_eight_schools()).findings
    assert (finding.kind, finding.parameters) == ("funnel", ("tau", "mu", "theta"))
    assert "'theta' non-centred" in finding.remedy


def test_draws_show_a_funnel_and_its_divergences():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.LogNormal("width", 0, 1.5), shape=4)
    rng = np.random.default_rng(2)
    width = rng.lognormal(0, 1.5, 1000)
    idata = create_idata(
        np.arange(1000) < 7, width=width, x=width[:, None] * rng.normal(size=(1000, 4))
    )
    diagnosis = pr.diagnose(model, idata)
    assert get_parameters(diagnosis, "funnel") == [{"width", "x"}]
    assert [finding.kind for finding in pr.diagnose(model).findings] == ["funnel"]
    assert "7 of 1,000" in diagnosis.findings[-1].problem


@pytest.mark.parametrize("name", ["centred_much_data", "non_centred_little_data", "dirichlet"])
def test_no_findings_in_a_well_conditioned_model(name):
    assert pr.diagnose(SUITE[name]()).findings == ()


def test_no_findings_in_a_centred_line_before_or_after_sampling():
    model, idata = build_regression(X)
    for diagnosis in (pr.diagnose(model), pr.diagnose(model, idata)):
        assert diagnosis.findings == () and "beta" not in str(diagnosis)


@pytest.mark.parametrize("build_model", [build_line, build_eight_schools])
def test_no_findings_after_reparameterize(build_model):
    assert pr.diagnose(pr.reparameterize(build_model())).findings == ()


def test_advises_centring_where_groups_have_many_rows():
    assert "'z' centred" in pr.diagnose(SUITE["non_centred_much_data"]()).findings[0].remedy


def test_finds_a_ridge_that_no_pair_shows():
    assert get_parameters(pr.diagnose(SUITE["logistic"]()), "correlation") == [
        {"beta[Intercept]", "beta[age]", "beta[pressure]"}
    ]


def test_finds_directions_that_only_the_prior_constrains():
    with pm.Model() as model:
        levels = pm.Normal("levels", 0, 5, shape=2)[np.arange(100) % 2]
        pm.Normal("y", pm.Normal("a", 0, 5) + levels + pm.Normal("slope") * X, observed=Y)
        pm.Gamma("unused", 20, 1)
    expected = {"a", "levels[0]", "levels[1]", "unused"}
    assert get_parameters(pr.diagnose(model), "prior only") == [expected]


def test_reports_several_modes():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("root", 0, 3) ** 2, observed=Y + 4)
    [finding] = pr.diagnose(model).findings
    assert finding.parameters == ("root",) and "several modes" in finding.problem


def test_a_stuck_parameter_and_a_discrete_one():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * X + pm.Poisson("n", 1), observed=Y)
    diagnosis = pr.diagnose(model, create_idata(a=X / 10, b=np.ones(100), n=np.arange(100) % 2))
    assert get_parameters(diagnosis, "stuck") == [{"b"}]
    assert "not checked: 'n'" in str(diagnosis)


def test_a_density_without_a_gradient():
    @wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])
    def compute_logp(beta):
        return np.array(-((Y - beta[0] - beta[1] * (X + 5)) ** 2).sum() / 2)

    with pm.Model() as model:
        pm.Potential("fit", compute_logp(pm.Normal("beta", 0, 10, shape=2)))
    diagnosis = pr.diagnose(model)
    assert get_parameters(diagnosis, "correlation") == [{"beta[0]", "beta[1]"}]
    assert "no gradient" in str(diagnosis)


def test_labels_stay_text_in_html():
    diagnosis = pr.diagnose(build_regression(X + 5, term=["<script>", "a & b"])[0])
    assert "beta[<script>]" in str(diagnosis)
    html = diagnosis._repr_html_()
    assert "<script>" not in html and "beta[&lt;script&gt;]" in html and "a &amp; b" in html


@pytest.mark.parametrize(
    ("idata", "error", "message"),
    [
        ({}, TypeError, "not a dict"),
        (xr.DataTree(), ValueError, "no posterior"),
        (create_idata(intercept=X, slope=X), ValueError, "no draws of 'sigma'"),
        (create_idata(intercept=X[:9], slope=X[:9], sigma=X[:9]), ValueError, "has 9 draws"),
        (create_idata(intercept=X, slope=X, sigma=X - 9), ValueError, "'sigma' lie outside"),
    ],
)
def test_invalid_draws_are_refused(idata, error, message):
    with pytest.raises(error, match=message):
        pr.diagnose(build_line(), idata)
