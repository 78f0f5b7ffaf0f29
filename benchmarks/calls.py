"""The calls that functions.py times. Each is prepared from a size and a seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pymc as pm
import tables

import pymc_reparam as pr

FAMILIES = ("gaussian", "student_t", "bernoulli", "binomial", "poisson", "negative_binomial")
SIMULATED_FAMILIES = {
    "ordinal": {"cutpoints": [0, 1, 2]},
    "categorical": {},
    "gamma": {"shape": 2},
    "beta": {"precision": 8},
    "beta_binomial": {"precision": 8, "trials": 10},
    "zero_inflated_poisson": {"zero_probability": 0.3},
    "zero_inflated_negative_binomial": {"zero_probability": 0.3, "alpha": 3},
    "hurdle_poisson": {"zero_probability": 0.3},
    "hurdle_negative_binomial": {"zero_probability": 0.3, "alpha": 3},
    "hurdle_gamma": {"zero_probability": 0.3, "shape": 2},
    "hurdle_lognormal": {"zero_probability": 0.3, "sigma": 1},
    "cox": {"dropout": 1},
    "weibull": {"dropout": 0.1, "shape": 2},
    "exponential": {"dropout": 0.1},
    "lognormal": {"dropout": 0.1, "sigma": 1},
}
COORDINATES = ("raw", "centered", "standardized", "qr", "whitened")
COMPILED_SAMPLERS = ("nuts", "gibbs", "metropolis", "slice")
SAMPLER_NAMES = ("auto", "independence", "hmc", "mode_jumping", *COMPILED_SAMPLERS)
SAMPLER_OPTIONS = {"cores": 1, "progressbar": False}
EFFECTS = {"A": 0.4, "B": -0.3, "C": 0.2}
FORMULA = "y ~ x1 + x2 + x3"


@dataclass(frozen=True)
class Call:
    unit: str
    size: int
    prepare_task: Callable[[int, int], Callable[[], object]]
    is_first_use: bool = False
    """The call is timed without an earlier one, so that its time includes the compilation."""


def _build_factorial(table, **options):
    return pr.factorial(table, outcome="y", factors=list(EFFECTS), **options)


def _simulate_trial(rows, seed):
    return tables.simulate_two_level(rows, "".join(EFFECTS), seed)


def _prepare_regression(family, rows, seed, **options):
    table = tables.simulate_correlated(family, rows, 3, seed=seed)
    trials = "n" if "n" in table else None
    return partial(pr.regression, FORMULA, table, family=family, trials=trials, **options)


def _prepare_robust_regression(rows, seed):
    return partial(
        pr.robust_regression, FORMULA, tables.simulate_correlated("student_t", rows, 3, seed=seed)
    )


def _prepare_mixed_model(groups, seed):
    table = tables.simulate_grouped("gaussian", 20 * groups, {"g": groups}, seed)
    return partial(pr.regression, "y ~ x + (1 | g)", table)


def _prepare_hex_factor(clusters, seed):
    table = pr.simulate_cluster_trial(EFFECTS, clusters=clusters, random_seed=seed)
    return partial(pr.hex_factor, table, outcome="Y", factors=list(EFFECTS), cluster="cluster")


def _sample_posterior(model, seed, **options):
    return pr.sample(model, random_seed=seed, **SAMPLER_OPTIONS, **options)


def _add_sampling(builder):
    def prepare_task(size, seed):
        build = builder(size, seed)
        return lambda: _sample_posterior(build(), seed)

    return prepare_task


def _prepare_factorial(rows, seed):
    return partial(_build_factorial, _simulate_trial(rows, seed))


prepare_default_fit = _add_sampling(_prepare_factorial)


def _create_sampler_preparer(sample, **options):
    def prepare_task(rows, seed):
        model = _prepare_regression("bernoulli", rows, seed)()
        return partial(
            sample, model=model, chains=4, random_seed=seed, **SAMPLER_OPTIONS, **options
        )

    return prepare_task


def _create_posterior_call(function, unit="rows"):
    """`function` takes the model, its draws and its table."""

    def prepare_task(size, seed):
        rows, draws = (size, 1000) if unit == "rows" else (2000, size)
        table = _simulate_trial(rows, seed).assign(x=np.random.default_rng(seed).normal(size=rows))
        model = _build_factorial(table, covariates=["x"])
        # A small model is assembled on first use, and the sampler caches small draws' R-hat.
        assert model.free_RVs
        idata = _sample_posterior(model, seed, draws=draws)
        pr.summary(idata.sel(draw=slice(20)))
        return partial(function, model, idata, table)

    return Call(unit, 1000, prepare_task)


def _prepare_group_loo(groups, seed):
    model = _prepare_mixed_model(groups, seed)()
    return partial(pr.loo, model, _sample_posterior(model, seed), unit="g")


def _create_storage_call(is_load):
    def prepare_task(rows, seed):
        model, directory = _build_factorial(_simulate_trial(rows, seed)), TemporaryDirectory()
        path, idata = Path(directory.name, "fit.nc"), _sample_posterior(model, seed)
        if is_load:
            pr.save(path, model, idata)

        def run_task():
            with directory:
                return pr.load(path) if is_load else pr.save(path, model, idata)

        return run_task

    return Call("rows", 2000, prepare_task)


def _create_naive_model_call(function):
    def prepare_task(groups, seed):
        table = tables.simulate_grouped("gaussian", 5 * groups, {"g": groups}, seed)
        with pm.Model() as model:
            mean, group_sd = pm.Normal("mean", 0, 100), pm.HalfNormal("group_sd", 2)
            levels = pm.Normal("levels", mean, group_sd, shape=groups)
            eta = levels[table["g"].to_numpy()] + pm.Normal("slope") * (table["x"].to_numpy() + 20)
            pm.Normal("y", eta, pm.HalfNormal("sigma", 2), observed=table["y"])
        return partial(function, model)

    return Call("groups", 20, prepare_task)


_CODINGS = {name: partial(_build_factorial, coordinates=name) for name in ("raw", "whitened")}


def _prepare_comparison(draws, seed):
    models = {name: build(_simulate_trial(2000, seed)) for name, build in _CODINGS.items()}
    settings = {"samplers": "independence", "draws": draws, "random_seed": seed}
    return partial(pr.compare_mixing, models, **settings, **SAMPLER_OPTIONS)


def _prepare_study(replicates, seed):
    return partial(
        pr.run_study,
        lambda rng, rows: _simulate_trial(rows, rng),
        _CODINGS,
        replicates=replicates,
        scenarios={"rows": [500]},
        random_seed=seed,
        **SAMPLER_OPTIONS,
    )


def _add_rendering(plot):
    return lambda result: plot(result).canvas.draw()


def _create_comparison_call(plot):
    return Call(
        "draws", 1000, lambda *job: partial(_add_rendering(plot), _prepare_comparison(*job)())
    )


def _create_study_call(function, summarized=False):
    def prepare_task(replicates, seed):
        # Copies of two replicates, since only the table's size matters here.
        study = _prepare_study(2, seed)().assign(truth=0.0)
        copies = study.loc[np.tile(study.index, replicates // 2)].reset_index(drop=True)
        copies["replicate"] += 2 * (copies.index // len(study))
        return partial(function, pr.summarize_study(copies) if summarized else copies)

    return Call("replicates", 500, prepare_task)


def _prepare_contrasts_plot(draws, seed):
    model = _build_factorial(_simulate_trial(2000, seed))
    return partial(
        _add_rendering(pr.plot_contrasts),
        pr.contrasts(model, _sample_posterior(model, seed, draws=draws)),
    )


def _create_simulator_call(simulate, unit, size):
    return Call(
        unit, size, lambda n, seed: partial(simulate, EFFECTS, random_seed=seed, **{unit: n})
    )


def _prepare_censoring(rows, seed):
    table = pr.simulate_factorial(EFFECTS, rows=rows, family="cox", accrual=2, random_seed=seed)
    return partial(pr.censor_trial, table, events=rows // 2)


def _simulate_two_arms(rng, rows=300):
    return pr.simulate_factorial({"A": 0.6}, rows=rows, random_seed=rng)


def _build_two_arms(table):
    return pr.factorial(table, outcome="Y", factors=["A"])


def _is_positive(rows):
    return rows["q5"] > 0


def _prepare_sample_size(replicates, seed):
    options = {"var_names": "lor", "replicates": replicates, "random_seed": seed} | SAMPLER_OPTIONS
    search = partial(pr.find_sample_size, _simulate_two_arms, _build_two_arms)
    return partial(search, success=_is_positive, **options)


def _prepare_stopping_plot(replicates, seed):
    options = {"var_names": "lor", "replicates": replicates, "random_seed": seed} | SAMPLER_OPTIONS
    options |= {"looks": [100, 200, 300], "stop": {"efficacy": _is_positive}}
    study = pr.run_study(_simulate_two_arms, {"model": _build_two_arms}, **options)
    return partial(_add_rendering(pr.plot_stopping), study)


def _prepare_family(family, rows, seed):
    parameters = SIMULATED_FAMILIES[family]
    coefficients = {"Intercept": 1.0} | EFFECTS
    if family == "categorical":
        coefficients = {name: [value, -value] for name, value in EFFECTS.items()}
    table = pr.simulate_factorial(
        coefficients, rows=rows, family=family, random_seed=seed, **parameters
    )
    table["x"] = np.random.default_rng(seed).normal(size=rows)
    roles = {name: name for name in ("trials", "status") if name in table}
    return partial(pr.regression, "Y ~ A + B + x", table, family=family, **roles)


_BUILDERS = {
    "regression": Call("rows", 2000, partial(_prepare_regression, "gaussian")),
    "regression (1 \\| g)": Call("groups", 100, _prepare_mixed_model),
    "robust_regression": Call("rows", 300, _prepare_robust_regression),
    "factorial": Call("rows", 2000, _prepare_factorial),
    "hex_factor": Call("clusters", 40, _prepare_hex_factor),
}
_VARIANTS = {f"family={name}": partial(_prepare_regression, name) for name in FAMILIES} | {
    f"coordinates={name}": partial(_prepare_regression, "bernoulli", coordinates=name)
    for name in COORDINATES
}
_VARIANTS |= {f"family={name}": partial(_prepare_family, name) for name in SIMULATED_FAMILIES}
_RATIO = {"model": "whitened", "baseline": "raw"}

CALLS = {
    **_BUILDERS,
    **{
        f"{name} + sample": Call(call.unit, call.size, _add_sampling(call.prepare_task))
        for name, call in _BUILDERS.items()
        if name != "regression"
    },
    **{
        f"regression({variant}) + sample": Call("rows", 1000, _add_sampling(builder))
        for variant, builder in _VARIANTS.items()
    },
    **{
        f"sample(sampler={name})": Call(
            "rows",
            200,
            _create_sampler_preparer(pr.sample, sampler=name),
            name in COMPILED_SAMPLERS,
        )
        for name in SAMPLER_NAMES
    },
    "pm.sample": Call("rows", 200, _create_sampler_preparer(pm.sample), True),
    "summary": _create_posterior_call(lambda model, idata, table: pr.summary(idata), "draws"),
    "describe": _create_posterior_call(lambda model, idata, table: pr.describe(model)),
    "predict": _create_posterior_call(pr.predict),
    "predict(kind=response)": _create_posterior_call(partial(pr.predict, kind="response")),
    "set_data": _create_posterior_call(lambda model, idata, table: pr.set_data(model, table)),
    "contrasts": _create_posterior_call(
        lambda model, idata, table: pr.contrasts(model, idata), "draws"
    ),
    "contrasts(marginal=True)": _create_posterior_call(
        lambda model, idata, table: pr.contrasts(model, idata, scale="odds_ratio", marginal=True)
    ),
    "contrasts(subgroups=)": _create_posterior_call(
        lambda model, idata, table: pr.contrasts(model, idata, "A", subgroups=["B", "C"])
    ),
    "report": _create_posterior_call(lambda model, idata, table: pr.report(model, idata).to_html()),
    "loo": _create_posterior_call(lambda model, idata, table: pr.loo(model, idata)),
    "loo(unit=)": Call("groups", 50, _prepare_group_loo),
    "plot_predictions": _create_posterior_call(
        lambda model, idata, table: pr.plot_predictions(model, idata, "x", by="A").canvas.draw()
    ),
    "compute_log_prior": _create_posterior_call(
        lambda model, idata, table: pr.compute_log_prior(model, idata), "draws"
    ),
    "save": _create_storage_call(is_load=False),
    "load": _create_storage_call(is_load=True),
    "reparameterize": _create_naive_model_call(pr.reparameterize),
    "diagnose": _create_naive_model_call(pr.diagnose),
    "compare_mixing": Call("draws", 1000, _prepare_comparison),
    "simulate_factorial": _create_simulator_call(pr.simulate_factorial, "rows", 2000),
    "simulate_cluster_trial": _create_simulator_call(pr.simulate_cluster_trial, "clusters", 80),
    "simulate_stepped_wedge": Call(
        "clusters",
        24,
        lambda clusters, seed: partial(
            pr.simulate_stepped_wedge, {"A": 0.4}, clusters=clusters, periods=5, random_seed=seed
        ),
    ),
    "censor_trial": Call("rows", 2000, _prepare_censoring),
    "find_sample_size": Call("replicates", 50, _prepare_sample_size),
    "plot_stopping": Call("replicates", 10, _prepare_stopping_plot),
    "run_study": Call("replicates", 2, _prepare_study),
    "summarize_study": _create_study_call(pr.summarize_study),
    "ess_ratios": _create_study_call(partial(pr.ess_ratios, **_RATIO)),
    "plot_contrasts": Call("draws", 1000, _prepare_contrasts_plot),
    "plot_ess": _create_comparison_call(pr.plot_ess),
    "plot_pairs": _create_comparison_call(pr.plot_pairs),
    "plot_traces": _create_comparison_call(pr.plot_traces),
    "plot_ess_ratios": _create_study_call(_add_rendering(partial(pr.plot_ess_ratios, **_RATIO))),
    "plot_r_hat": _create_study_call(_add_rendering(pr.plot_r_hat)),
    "plot_power": _create_study_call(
        _add_rendering(partial(pr.plot_power, x="rows", variables="lor[A]")), summarized=True
    ),
}
