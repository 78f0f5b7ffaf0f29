"""Neither the coordinates nor the compression of rows changes the posterior density."""

import numpy as np
import pymc as pm
import pytest
from helpers import COORDINATES
from random_models import FAMILIES, FURTHER_FAMILIES, create_random_case, create_random_table
from scipy import stats
from scipy.special import expit

import pymc_reparam as pr
from pymc_reparam.families.registry import get_family
from pymc_reparam.graph.batched import evaluate_constants
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.model.target import create_target

CASES = [(seed, False) for seed in range(24)] + [(seed, True) for seed in range(18)]


class ReportedDensity:
    """A model's density over its reported variables, with a Jacobian from finite differences."""

    def __init__(self, model):
        self.density = LogDensity(model, model.parts.start, is_stable=True)
        reported = [
            name
            for name in model.named_vars
            if name.startswith("u_") or name.endswith(("beta", "_mu", "cutpoints"))
            if not name.endswith(("_raw", "_standardized"))
        ]
        self.evaluator = self.density.create_evaluator([model[name] for name in reported])
        names = [variable.name for variable in model.value_vars]
        latent = [name for name in names if name.startswith(("beta_", "u_")) or "_mu" in name]
        self.hyperparameter_names = [name for name in names if name not in latent]
        indices = np.arange(self.density.size)
        self.latent_indices = np.concatenate([indices[self.density.slices[n]] for n in latent])

    def compute_values(self, points):
        parts = self.evaluator(*self.density.unravel_points(points).values())
        return np.hstack([part.reshape(len(points), -1) for part in parts])

    def compute_jacobian(self, point):
        steps = 1e-4 * np.eye(len(point))[self.latent_indices]
        return (self.compute_values(point + steps) - self.compute_values(point - steps)).T / 2e-4

    def find_point(self, values, hyperparameters):
        """Invert `compute_values` by a damped Newton iteration."""
        start = self.density.unravel_points(self.density.start)
        point, step_sizes = self.density.ravel_values(start | hyperparameters), 0.5 ** np.arange(12)
        for _ in range(100):
            residual = values - self.compute_values(point[None])[0]
            step = np.linalg.solve(self.compute_jacobian(point), residual)
            trials = np.tile(point, (len(step_sizes), 1))
            trials[:, self.latent_indices] += np.outer(step_sizes, step)
            errors = np.abs(self.compute_values(trials) - values).sum(axis=1)
            point = trials[np.nanargmin(errors)]
            if np.nanmin(errors) < 1e-10:
                return point
        raise AssertionError("no point of these coordinates has the values")

    def compute_logp(self, point):
        return self.density(point[None])[0] - np.linalg.slogdet(self.compute_jacobian(point))[1]


def draw_points_near_start(density, seed, count=1):
    return density.start + 0.7 * np.random.default_rng(seed).normal(size=(count, density.size))


@pytest.mark.parametrize(("seed", "hierarchical"), CASES)
def test_all_coordinates_have_one_density(seed, hierarchical):
    assert_one_density(create_random_case(seed, hierarchical), seed)


def assert_one_density(case, seed):
    *others, whitened = (ReportedDensity(pr.regression(**case, coordinates=c)) for c in COORDINATES)
    [point] = draw_points_near_start(whitened.density, seed)
    expected, values = whitened.compute_logp(point), whitened.compute_values(point[None])[0]
    hyperparameters = {
        name: whitened.density.unravel_points(point)[name] for name in whitened.hyperparameter_names
    }
    assert np.isfinite(expected)
    for other in others:
        assert other.compute_logp(other.find_point(values, hyperparameters)) == pytest.approx(
            expected, abs=1e-5
        )


POOLED = {"coefficients": pr.Prior("Normal", mu=pr.Prior("Normal"), sigma=pr.Prior("HalfNormal"))}
JOINT_CASES = [
    *((family, "x + f", {"weights": "w"}) for family in FURTHER_FAMILIES),
    ("ordinal", "x + (x | g)", {"link": "probit", "offset": "o"}),
    ("ordinal", "x * z", {"priors": POOLED | {"x": pr.Prior("HalfNormal")}, "link": "cloglog"}),
    ("categorical", "x + z + (1 | many) + (1 | h)", {"priors": POOLED}),
    ("gaussian", "x + (1 | many)", {"formulas": {"sigma": "~ z + (1 | more)"}}),
    ("gaussian", "0 + f", {"formulas": {"sigma": "~ 0 + f"}, "link": "log"}),
    ("gaussian", "x + (1 | g)", {"standard_error": "n"}),
    ("student_t", "x", {"formulas": {"sigma": "~ z", "nu": "~ a"}}),
    ("hurdle_negative_binomial", "x", {"formulas": {"alpha": "~ a", "zero_probability": "~ z"}}),
]


def create_joint_case(family, terms, options):
    table = create_random_table(np.random.default_rng(0), family)
    trials = "n" if family == "beta_binomial" else None
    return {"formula": f"y ~ {terms}", "data": table, "family": family, "trials": trials} | options


@pytest.mark.parametrize(("family", "terms", "options"), JOINT_CASES)
def test_further_families_have_one_density(family, terms, options):
    case = create_joint_case(family, terms, options)
    assert_one_density(case, 0)
    model = pr.regression(**case, coordinates="centered")
    by_row = LogDensity(model, model.parts.start, is_stable=True)
    points = draw_points_near_start(by_row, 0, 3)
    np.testing.assert_allclose(create_target(model).density(points), by_row(points), rtol=1e-9)


@pytest.mark.parametrize(
    ("family", "terms", "options"), [("negative_binomial", "x", {}), *JOINT_CASES]
)
def test_tiles_of_a_tall_table_have_the_same_density(family, terms, options):
    case = create_joint_case(family, terms, options)
    table = case["data"].sample(4500, replace=True, random_state=0)
    case["data"] = table.assign(x=table.x + np.linspace(0, 0.01, len(table)))
    model = pr.regression(**case, coordinates="standardized")
    by_row = LogDensity(model, model.parts.start, is_stable=True)
    points = draw_points_near_start(by_row, 0, 2)
    np.testing.assert_allclose(create_target(model).density(points), by_row(points), rtol=1e-9)


@pytest.mark.parametrize(
    ("family", "terms", "options", "tolerance"),
    [
        ("ordinal", "x * z", {}, 0.02),
        ("categorical", "x + f", {}, 0.02),
        ("gaussian", "x", {"formulas": {"sigma": "~ x"}}, 0.02),
        ("zero_inflated_poisson", "x", {"formulas": {"zero_probability": "~ x"}}, 0.05),
        ("categorical", "x + (1 | many)", {}, 0.02),
        # The coupling of each level with the cutpoints is approximate.
        ("ordinal", "x + (1 | many)", {}, 0.3),
    ],
)
def test_predictors_and_vector_parameters_are_whitened_jointly(family, terms, options, tolerance):
    target = create_target(pr.regression(**create_joint_case(family, terms, options)))
    directions = np.random.default_rng(0).normal(size=(40, target.density.size))
    directions[:, target.unwhitened] = 0
    steps = 0.01 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    centre, above, below = (target.density(target.density.start + k * steps) for k in (0, 1, -1))
    np.testing.assert_allclose((2 * centre - above - below) / 0.01**2, 1, atol=tolerance)
    np.testing.assert_allclose((above - below) / 0.02, 0, atol=0.1)


NESTED_GROUPS = {
    "(1 | h/g)": (2, 0),
    "(x | h) + (x + z || h:g) + (1 | h:g:a)": (3, 0),
    "(x | h/g) + (1 | f)": (2, 1),
}
"""The number of nested and of crossed groupings in each formula."""


@pytest.fixture
def no_dense_groupings(monkeypatch):
    monkeypatch.setattr("pymc_reparam.model.layout._MAX_DENSE_OPERATIONS", 0)


def create_nested_case(groups, family):
    table = create_random_table(np.random.default_rng(0), family)
    return {"formula": f"y ~ x + {groups}", "data": table, "family": family}


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("groups", NESTED_GROUPS)
def test_large_nested_groupings_have_one_density_and_an_inverse(groups, family, no_dense_groupings):
    assert_one_density(create_nested_case(groups, family), 0)
    model = pr.regression(**create_nested_case(groups, family))
    parts, density = model.parts, create_target(model).density
    assert (
        len(parts.coordinates.layout.nested),
        len(parts.coordinates.layout.crossed),
    ) == NESTED_GROUPS[groups]
    values = density.unravel_points(draw_points_near_start(density, 0, 3))
    [z] = density.create_evaluator(
        [parts.coordinates.create_transform(parts.hyperparameters).forward(parts.parameters)]
    )(*values.values())
    np.testing.assert_allclose(z, values["beta_whitened"], atol=1e-8)


@pytest.mark.parametrize("groups", list(NESTED_GROUPS)[:2])
def test_nested_gaussian_effects_are_standard_normal_given_the_hyperparameters(
    groups, no_dense_groupings
):
    target = create_target(pr.regression(**create_nested_case(groups, "gaussian")))
    points = draw_points_near_start(target.density, 0, 5)
    points[:, target.unwhitened] = points[0, target.unwhitened]
    assert np.ptp(target.density(points) + (points[:, target.whitened] ** 2).sum(axis=1) / 2) < 1e-6


@pytest.mark.parametrize("nu", [1.0, 4.0, 60.0])
def test_the_effective_sd_of_a_student_t_gives_its_fisher_information(nu):
    distribution, step = stats.t(nu, scale=3), 1e-4
    squared_score = distribution.expect(
        lambda y: (
            ((distribution.logpdf(y + step) - distribution.logpdf(y - step)) / (2 * step)) ** 2
        )
    )
    [sd] = evaluate_constants(
        get_family("student_t").compute_effective_sd({"sigma": 3.0, "nu": np.array(nu)})
    )
    assert sd**-2 == pytest.approx(squared_score, rel=1e-6)


@pytest.mark.parametrize(("seed", "hierarchical"), CASES)
def test_compressed_rows_have_the_same_density(seed, hierarchical):
    model = pr.regression(
        **create_random_case(seed, hierarchical), coordinates=COORDINATES[seed % 5]
    )
    by_row, compressed = (
        LogDensity(model, model.parts.start, is_stable=True),
        create_target(model).density,
    )
    points = draw_points_near_start(by_row, seed, 5)
    np.testing.assert_allclose(compressed(points), by_row(points), rtol=1e-9)


@pytest.mark.parametrize(
    ("formula", "family", "row_count"),
    [
        ("y ~ a + z", "bernoulli", 2 * 3 * 2),
        ("y ~ a", "ordinal", 2 * 4),
        # A triangle of the design and the outcome, and one row that carries the count.
        ("y ~ x + z", "gaussian", 4 + 1),
        ("y ~ x + z + (x | g)", "gaussian", 6 * 2 + 4 + 1),
    ],
)
def test_compression_leaves_the_minimal_number_of_rows(formula, family, row_count):
    table = create_random_table(np.random.default_rng(0), family)
    rows = pr.regression(formula, table, family=family).parts.spec.compressed_rows
    assert len(rows) == row_count and rows.weights.sum() == pytest.approx(len(table))


@pytest.mark.parametrize("options", [{}, {"exposure": "t"}, {"exposure": "t", "weights": "w"}])
@pytest.mark.parametrize(("formula", "cell_count"), [("y ~ a", 2), ("y ~ a + (a | g)", 12)])
def test_poisson_counts_are_summed_within_cells(formula, cell_count, options):
    rng = np.random.default_rng(0)
    table = {"a": np.arange(240) % 2, "g": np.arange(240) // 40, "w": rng.integers(1, 4, 240)}
    table["t"] = rng.lognormal(0, 2, 240)
    table["y"] = rng.poisson(table["t"] * (table["g"] > 0))
    model = pr.regression(formula, table, family="poisson", **options)
    assert len(model.parts.spec.compressed_rows) == cell_count + 1
    by_row = LogDensity(model, model.parts.start, is_stable=True)
    points = draw_points_near_start(by_row, 0, 5)
    np.testing.assert_allclose(create_target(model).density(points), by_row(points), rtol=1e-9)


@pytest.mark.parametrize(("seed", "hierarchical"), [(0, False), (5, False), (1, True), (6, True)])
def test_batches_agree_with_pytensor(seed, hierarchical):
    model = pr.regression(**create_random_case(seed, hierarchical))
    density, logp = create_target(model).density, model.compile_logp(mode="FAST_COMPILE")
    points = draw_points_near_start(density, seed, 3)
    np.testing.assert_allclose(
        density(points), [logp(density.unravel_points(p)) for p in points], rtol=1e-9
    )


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("family", FAMILIES)
def test_density_agrees_with_scipy(family, coordinates):
    table = create_random_table(np.random.default_rng(1), family)
    parameter_names = {
        "gaussian": ["sigma"],
        "student_t": ["sigma", "nu"],
        "negative_binomial": ["alpha"],
    }
    parameter_names = parameter_names.get(family, [])
    priors = {
        "Intercept": pr.Prior("StudentT", nu=3, mu=1, sigma=2, on="centered"),
        "x": pr.Prior("LogNormal", mu=-1, sigma=1),
        "z": pr.Prior("Laplace", mu=0.2, b=0.5, on="standardized"),
    } | dict.fromkeys(parameter_names, pr.Prior("Gamma", alpha=3, beta=1))
    trials = "n" if family == "binomial" else None
    options = {"family": family, "trials": trials, "weights": "w", "offset": "o", "priors": priors}
    reported = ReportedDensity(
        pr.regression("y ~ x + z", table, coordinates=coordinates, **options)
    )
    [point] = draw_points_near_start(reported.density, 0)
    intercept, x, z = reported.compute_values(point[None])[0]
    scalar = {
        name: np.exp(reported.density.unravel_points(point)[f"{name}_log__"])
        for name in parameter_names
    }

    eta = intercept + x * table.x + z * table.z + table.o
    likelihood = {
        "gaussian": lambda sigma: stats.norm.logpdf(table.y, eta, sigma),
        "student_t": lambda sigma, nu: stats.t.logpdf(table.y, nu, eta, sigma),
        "bernoulli": lambda: stats.bernoulli.logpmf(table.y, expit(eta)),
        "binomial": lambda: stats.binom.logpmf(table.y, table.n, expit(eta)),
        "poisson": lambda: stats.poisson.logpmf(table.y, np.exp(eta)),
        "negative_binomial": lambda alpha: stats.nbinom.logpmf(
            table.y, alpha, alpha / (alpha + np.exp(eta))
        ),
    }[family](**scalar)
    copies = table.loc[table.index.repeat(table.w * (table.n if trials else 1))]
    unit = copies.z.std() / ((copies.y - copies.o).std() if "sigma" in parameter_names else 1)
    expected = (
        table.w @ likelihood
        + stats.t.logpdf(intercept + x * copies.x.mean() + z * copies.z.mean(), 3, 1, 2)
        + stats.lognorm.logpdf(x, 1, 0, np.exp(-1))
        + stats.laplace.logpdf(z, 0.2 / unit, 0.5 / unit)
        + sum(stats.gamma.logpdf(value, 3) + np.log(value) for value in scalar.values())
    )
    assert reported.compute_logp(point) == pytest.approx(expected, abs=1e-5)


def test_added_terms_are_evaluated_on_uncompressed_rows():
    model = pr.regression(
        "y ~ a", create_random_table(np.random.default_rng(0), "poisson"), family="poisson"
    )
    with model:
        shift = pm.HalfNormal("shift", initval=2.0)
        pm.Potential(
            "penalty", -((model["X_standardized"] @ model["beta"] - shift) ** 2).sum() / 50
        )
        pm.Poisson("other", shift, observed=[1, 4])
    by_row, compressed = LogDensity(model), create_target(model).density
    points = draw_points_near_start(by_row, 0, 5)
    np.testing.assert_allclose(compressed(points), by_row(points), rtol=1e-10)


def test_a_potential_on_the_outcome_is_kept():
    model = pr.regression("y ~ a", create_random_table(np.random.default_rng(0), "gaussian"))
    with model:
        pm.Potential("penalty", -((model["y"].mean() - model["beta"][0]) ** 2))
    points = draw_points_near_start(LogDensity(model), 0, 5)
    np.testing.assert_allclose(
        create_target(model).density(points), LogDensity(model)(points), rtol=1e-10
    )


def test_compression_reads_the_current_data():
    table = create_random_table(np.random.default_rng(0), "bernoulli")
    model = pr.regression("y ~ a", table, family="bernoulli", coordinates="centered")
    points = draw_points_near_start(LogDensity(model), 0, 5)
    before = create_target(model).density(points)
    pm.set_data({"y_original": 1.0 - table.y.to_numpy()}, model=model)
    np.testing.assert_allclose(
        create_target(model).density(points), LogDensity(model)(points), rtol=1e-10
    )
    assert not np.allclose(create_target(model).density(points), before)
