import io
from functools import partial

import numpy as np
import pytest
from matplotlib import pyplot
from scipy.stats import binomtest, norm
from study_cases import QUICK, build_logistic, simulate_trial

import pymc_reparam as pr

pyplot.switch_backend("agg")
INVALID_MATHTEXT = r"_$\costs{$"
BUILDERS = {INVALID_MATHTEXT: partial(build_logistic, coordinates="raw"), "centred": build_logistic}


def render_figure(figure):
    figure.savefig(io.BytesIO(), dpi=60)
    pyplot.close(figure)
    return figure.axes


@pytest.fixture(scope="module")
def result():
    models = {name: builder(simulate_trial(1)) for name, builder in BUILDERS.items()}
    return pr.compare_mixing(models, samplers="auto", **QUICK)


@pytest.fixture(scope="module")
def study():
    options = {"replicates": 2, "scenarios": {"rows": [200, 80]}, "include_free": True}
    return pr.run_study(simulate_trial, BUILDERS, **options, **QUICK)


def test_traces(result):
    line = render_figure(pr.plot_traces(result))[2].lines[1]
    expected = result.draws[INVALID_MATHTEXT, "auto"].posterior["beta_raw"][1, :, 1]
    np.testing.assert_array_equal(line.get_ydata(), expected)
    with pytest.raises(ValueError, match="unknown sampler"):
        pr.plot_traces(result, "slice")


def test_pairs(result):
    label = render_figure(pr.plot_pairs(result))[1].texts[0].get_text()
    assert label == f"{-result.table.max_correlation[0]:.2f}"


def test_ess(result):
    [panel] = render_figure(pr.plot_ess(result))
    assert [bar.get_width() for bar in panel.patches] == list(result.table.ess_bulk)


def test_study_distributions(study):
    assert len(render_figure(pr.plot_r_hat(study))[0].get_yticklabels()) == 4
    assert (
        len(
            render_figure(pr.plot_ess_ratios(study, "centred", INVALID_MATHTEXT))[
                0
            ].get_yticklabels()
        )
        == 2
    )
    free = study[study["free"]].groupby("model")["ess_bulk"].apply(np.array)
    ratios = pr.ess_ratios(study, "centred", INVALID_MATHTEXT)["ratio"]
    np.testing.assert_array_equal(ratios, free["centred"] / free[INVALID_MATHTEXT])


def test_power(study):
    performance = pr.summarize_study(study)
    [panel] = render_figure(
        pr.plot_power(performance, "rows", measure="mean_sd", variables="lor[A]")
    )
    expected = performance[
        (performance.variable == "lor[A]") & (performance.model == INVALID_MATHTEXT)
    ]
    assert list(panel.lines[0].get_ydata()) == list(expected["mean_sd"])[::-1]
    with pytest.raises(TypeError, match="summarize_study"):
        pr.plot_power(study, "rows")


def get_error_bars(axes):
    """Return the bars' end points, by series, bar, end and coordinate."""
    return np.array([collection.get_segments() for collection in axes.collections])


def test_power_intervals_are_wilsons_and_do_not_overlap(study):
    performance = pr.summarize_study(study).query("variable == 'lor[A]'")
    performance = performance.assign(fits=10, power=[1.0, 0.9, 0.0, 0.1]).set_axis([0, 1, 0, 1])
    [axes] = render_figure(pr.plot_power(performance, "rows"))
    bars = get_error_bars(axes)
    assert len(np.unique(bars[..., 0])) == 4
    level = norm.cdf(2) - norm.cdf(-2)
    expected = [binomtest(count, 10).proportion_ci(level, "wilson") for count in (0, 10, 1, 9)]
    np.testing.assert_allclose(bars[..., 1].reshape(4, 2), expected, atol=1e-12)


def test_stopping_curves_end_at_the_total_probability(sequential_study, study):
    performance = pr.summarize_study(sequential_study)
    for axes, row in zip(
        render_figure(pr.plot_stopping(sequential_study)), performance.itertuples()
    ):
        totals = [container.lines[0].get_ydata()[-1] for container in axes.containers]
        assert totals == pytest.approx([row.stop_efficacy, row.stop_futility])
        assert f"expected size {row.expected_size:.1f}" in axes.get_title()
    with pytest.raises(ValueError, match="no stop rules"):
        pr.plot_stopping(study)
