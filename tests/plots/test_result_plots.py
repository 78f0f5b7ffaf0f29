"""The forest plot and the plot of predictions."""

from itertools import combinations

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import sample_posterior
from matplotlib import pyplot

import pymc_reparam as pr

matplotlib.use("agg")
ARMS = ["Usual care", "High-dose therapy with a $5_$ to $10 co-payment"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(1), 600
    sites = [
        f"Hospital {k:02d}" + " of $the_$ university and its clinics" * (k % 3) for k in range(20)
    ]
    table = pd.DataFrame(
        {"arm": pd.Categorical(np.tile(ARMS, n // 2), ARMS), "x": rng.normal(size=n)}
    )
    table = table.assign(site=rng.choice(sites, n), sex=rng.choice(["F", "M"], n))
    y = rng.normal(table.x + (table.arm == ARMS[1]))
    return table.assign(y=y, event=y > 0, grade=np.digitize(y, [-1, 1]), time=np.exp(y))


def fit_model(formula, table, **options):
    model = pr.regression(formula, table, **options)
    return model, sample_posterior(model, draws=250)


def test_the_forest_of_subgroups_has_headings_counts_and_no_overlap(table):
    fit = fit_model("event ~ arm * sex + site", table, family="bernoulli")
    result = pr.contrasts(*fit, "arm", subgroups=["sex", "site"], scale="risk_ratio")
    figure = pr.plot_contrasts(result, labels={"sex": "Sex", "F": "Female"})
    figure.canvas.draw()
    [axes] = figure.axes
    rows = [label.get_text().strip() for label in axes.get_yticklabels()]
    assert (
        rows[:6] == ["Overall", "Sex", "Female", "M", "site *", "Hospital 00"] and len(rows) == 25
    )
    texts = [text.get_text() for text in axes.texts]
    assert sum(" vs " in text for text in texts + rows) == 1
    assert f"{table.event[table.arm == ARMS[0]].sum()} /" in texts
    np.testing.assert_allclose(axes.collections[-1].get_offsets()[:, 0], result.table["median"])
    artists = [*axes.texts, *axes.get_yticklabels(), axes.xaxis.label, axes.patch]
    boxes = [artist.get_window_extent() for artist in artists]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    medians = {f"{median:.2f}" for median in result.table["median"]}
    assert (
        len({round(x.get_window_extent().x1) for x in axes.texts if x.get_text() in medians}) == 1
    )


def test_curves_are_mean_predictions_of_each_level(table):
    fit = fit_model("y ~ arm * x + sex", table)
    figure = pr.plot_predictions(*fit, "x", by="arm")
    figure.canvas.draw()
    for line, (_, rows) in zip(figure.axes[0].lines, table.groupby("arm"), strict=True):
        x, y = line.get_xydata()[7]
        assert y == pytest.approx(pr.predict(*fit, rows.assign(x=x)).mean("row").median().item())
    assert sum(len(points.get_offsets()) for points in figure.axes[0].collections[1::2]) == len(
        table
    )
    [legend] = figure.legends
    assert legend.get_window_extent().x0 > figure.axes[0].get_window_extent().x1
    for arguments, message in [({"x": "age"}, "in x="), ({"x": "x", "by": "x"}, "different")]:
        with pytest.raises(ValueError, match=message):
            pr.plot_predictions(*fit, **arguments)


def test_categories_have_a_curve_each_and_levels_a_panel_each(table):
    fit = fit_model("grade ~ arm + x", table, family="ordinal")
    panels = pr.plot_predictions(*fit, "arm", by="x").axes
    assert [len(panel.lines) for panel in panels] == [3, 3, 3]
    lowest = table.x.nsmallest(200)
    expected = pr.predict(*fit, {"arm": ARMS, "x": [lowest.median()] * 2}, kind="probability")
    actual = [line.get_ydata() for line in panels[0].lines]
    np.testing.assert_allclose(actual, expected.median(("chain", "draw")).T)


def test_survival_curves_are_drawn_over_kaplan_meier(table):
    fit = fit_model("time ~ arm + sex", table, family="weibull")
    for arguments in ({"x": "arm"}, {"x": "time", "by": "arm"}):
        steps, curve = pr.plot_predictions(*fit, **arguments).axes[0].lines[2:]
        rows = table[table.arm == ARMS[1]]
        empirical = (rows.time.values > steps.get_xdata()[:, None]).mean(axis=1)
        np.testing.assert_allclose(steps.get_ydata(), empirical, atol=1e-12)
        expected = pr.predict(*fit, rows, kind="survival", times=curve.get_xdata()[10])
        assert curve.get_ydata()[10] == pytest.approx(expected.mean("row").median().item())


def test_censored_outcomes_are_not_drawn_as_observations(table):
    table = table.assign(limit=table.y.clip(lower=table.y.median()))
    table = table.assign(y=table.y.where(table.y == table.limit, -np.inf))
    model = pr.regression("y ~ x", table, upper="limit")
    figure = pr.plot_predictions(model, sample_posterior(model), "x")
    assert [type(x).__name__ for x in figure.axes[0].collections] == ["FillBetweenPolyCollection"]
