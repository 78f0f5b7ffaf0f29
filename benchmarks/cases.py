"""The models that are timed, stated so that every contender can build them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
import tables


@dataclass(frozen=True)
class Case:
    loader: Callable[[], pd.DataFrame]
    outcome: str
    predictors: str
    family: str = "gaussian"
    groups: dict[str, str | None] = field(default_factory=dict)
    """Each grouping, and the column whose slope varies with it, if any."""
    trials: str | None = None
    exposure: str | None = None
    builder: str = "regression"
    """The package's builder, whose default priors are the case's priors."""

    @property
    def terms(self) -> str:
        varying = [f"({slope or 1} | {group})" for group, slope in self.groups.items()]
        return " + ".join([self.predictors, *varying])

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\w+", self.predictors)))

    def load_table(self) -> pd.DataFrame:
        columns = [self.outcome, *self.variables, *self.groups, self.trials, self.exposure]
        return self.loader()[[column for column in columns if column]].copy()


def _create_rdataset_case(
    name: str, *model, derived: dict[str, str] | None = None, **options
) -> dict[str, Case]:
    return {
        name.split("/")[1]: Case(
            partial(tables.load_rdataset, name, derived or {}), *model, **options
        )
    }


def _create_correlated_case(family: str, rows: int, columns: int, **shape) -> Case:
    loader = partial(tables.simulate_correlated, family, rows, columns, **shape)
    return Case(loader, "y", " + ".join(tables.list_column_names(columns)), family)


def _create_factorial_case(rows: int, factors: str) -> Case:
    loader = partial(tables.simulate_two_level, rows, factors)
    return Case(loader, "y", "*".join(factors), "bernoulli", builder="factorial")


def _create_grouped_case(family: str, rows: int, **levels: int) -> Case:
    loader = partial(tables.simulate_grouped, family, rows, levels)
    return Case(loader, "y", "x", family, dict.fromkeys(levels))


HEADLINE = {
    "logistic_2x2": Case(
        partial(tables.read_fixture, "seed_factorial"), "Y", "A*B", "bernoulli", builder="factorial"
    ),
    "student_t_line": Case(
        partial(tables.read_fixture, "robust_regression"),
        "weight",
        "height",
        "student_t",
        builder="robust_regression",
    ),
    "diamonds": Case(
        partial(pd.read_csv, tables.DIAMONDS), "y", " + ".join(tables.list_column_names(24))
    ),
    "logistic_tall": _create_correlated_case(
        "bernoulli", 50_000, 20, correlation=0.9, scales=(0.01, 1000)
    ),
    "hex": Case(
        tables.load_hex_trial, "y", "A*B*C", "bernoulli", {"site": None}, builder="hex_factor"
    ),
}

GROUPED = {
    **_create_rdataset_case("datasets/npk", "harvest", "N*P*K", groups={"block": None}),
    **_create_rdataset_case(
        "aod/orob2",
        "y",
        "seed*root",
        "binomial",
        trials="n",
        derived={"seed": "seed == 'O75'", "root": "root != 'BEAN'"},
    ),
    **_create_rdataset_case(
        "openintro/resume",
        "received_callback",
        "race*gender",
        "bernoulli",
        {"job_ad_id": None},
        derived={"race": "race == 'white'", "gender": "gender == 'm'"},
    ),
    **_create_rdataset_case(
        "medicaldata/indo_rct",
        "outcome",
        "rx",
        "bernoulli",
        {"site": None},
        derived={"outcome": "outcome == '1_yes'"},
    ),
    **_create_rdataset_case("lme4/sleepstudy", "Reaction", "Days", groups={"Subject": "Days"}),
    **_create_rdataset_case("nlme/Oxboys", "height", "age", groups={"Subject": "age"}),
    **_create_rdataset_case("MASS/cement", "y", "x1 + x2 + x3 + x4"),
    "snails": Case(
        tables.load_snails, "Deaths", "Species + Exposure + Rel_Hum + Temp", "binomial", trials="N"
    ),
    **_create_rdataset_case(
        "MASS/bacteria", "y", "trt + week", "bernoulli", {"ID": None}, derived={"y": "y == 'y'"}
    ),
    **_create_rdataset_case(
        "lme4/cbpp", "incidence", "period", "binomial", {"herd": None}, trials="size"
    ),
    **_create_rdataset_case(
        "MASS/epil", "y", "lbase + trt + lage + V4", "poisson", {"subject": None}
    ),
}

UNSEEN = {
    **_create_rdataset_case(
        "MASS/Boston", "medv", "crim + zn + indus + nox + rm + age + dis + rad + tax + lstat"
    ),
    **_create_rdataset_case("nlme/Orthodont", "distance", "age + Sex", groups={"Subject": "age"}),
    **_create_rdataset_case(
        "datasets/OrchardSprays", "decrease", "treatment", groups={"rowpos": None, "colpos": None}
    ),
    **_create_rdataset_case(
        "datasets/stackloss", "stack_loss", "Air_Flow + Water_Temp + Acid_Conc", "student_t"
    ),
    **_create_rdataset_case(
        "carData/Prestige", "prestige", "education + income + women", "student_t"
    ),
    **_create_rdataset_case(
        "carData/Mroz",
        "lfp",
        "k5 + k618 + age + wc + hc + lwg + inc",
        "bernoulli",
        derived={"lfp": "lfp == 'yes'"},
    ),
    **_create_rdataset_case(
        "MASS/Insurance", "Claims", "District + Group", "poisson", exposure="Holders"
    ),
    **_create_rdataset_case("MASS/quine", "Days", "Eth + Sex + Age + Lrn", "negative_binomial"),
    **_create_rdataset_case(
        "AER/NMES1988", "visits", "hospital + health + chronic + school", "negative_binomial"
    ),
    **_create_rdataset_case(
        "AER/CPS1985", "wage", "education + experience + age + gender + occupation"
    ),
    **_create_rdataset_case(
        "nlme/MathAchieve", "MathAch", "SES + MEANSES + Sex", groups={"School": "SES"}
    ),
    **_create_rdataset_case(
        "carData/Cowles",
        "volunteer",
        "neuroticism*extraversion + sex",
        "bernoulli",
        derived={"volunteer": "volunteer == 'yes'"},
    ),
    **_create_rdataset_case(
        "AER/DoctorVisits", "visits", "age + income + illness + reduced + health", "poisson"
    ),
}

HARD = {
    **_create_rdataset_case(
        "mlmRev/Chem97", "score", "gcsecnt", groups={"lea": None, "school": None}
    ),
    **_create_rdataset_case(
        "lme4/grouseticks",
        "TICKS",
        "HEIGHT + YEAR",
        "poisson",
        dict.fromkeys(["LOCATION", "BROOD", "INDEX"]),
    ),
    **_create_rdataset_case(
        "datasets/ChickWeight", "weight", "Time", "student_t", {"Chick": "Time"}
    ),
}

LARGE = {
    "columns_200": _create_correlated_case("bernoulli", 4_000, 200),
    "columns_1000": _create_correlated_case("gaussian", 5_000, 1_000),
    "factorial_2^6": _create_factorial_case(6_400, "ABCDEF"),
    "factorial_2k_rows": _create_factorial_case(2_000, "ABC"),
    "factorial_1m_rows": _create_factorial_case(1_000_000, "ABC"),
    "gaussian_1k_groups": _create_grouped_case("gaussian", 20_000, g=1_000),
    "gaussian_10k_groups": _create_grouped_case("gaussian", 200_000, g=10_000),
    "bernoulli_1k_groups": _create_grouped_case("bernoulli", 20_000, g=1_000),
    "bernoulli_10k_groups": _create_grouped_case("bernoulli", 200_000, g=10_000),
    "gaussian_crossed": _create_grouped_case("gaussian", 5_000, g=100, h=40),
    "bernoulli_crossed": _create_grouped_case("bernoulli", 5_000, g=100, h=40),
}

SUITES = {"headline": HEADLINE, "grouped": GROUPED, "unseen": UNSEEN, "hard": HARD, "large": LARGE}
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}
