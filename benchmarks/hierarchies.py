"""Effective draws per CPU second on large and sparse mixed models, against non-centred nutpie.

It takes the options of run.py, with its own suites: `targets` are the cases that the blockwise
sampler was tuned on, `untuned` are those that it was not, and `scaling` has ten times the groups.

    python benchmarks/hierarchies.py --suite targets untuned --seeds 1
    python benchmarks/hierarchies.py --case guImmun
    python benchmarks/hierarchies.py --suite scaling --peers
"""

import one_thread  # noqa: F401

# isort: split
import sys
from dataclasses import replace
from functools import partial

import cases
import pandas as pd
import tables
from cases import Case


def _load_complete_rows(name: str, columns: list[str], events: dict[str, str]) -> pd.DataFrame:
    table = tables.load_rdataset(name, {c: f"{c} == {level!r}" for c, level in events.items()})
    return table.dropna(subset=columns)


def _create_case(
    name: str,
    outcome: str,
    predictors: str,
    family: str,
    groups: dict[str, str | None],
    /,
    **events,
) -> Case:
    """`events` names the level that is coded 1 in each column with two levels."""
    columns = [outcome, *predictors.replace("*", "+").replace(" ", "").split("+")]
    loader = partial(_load_complete_rows, name, columns, events)
    return Case(loader, outcome, predictors, family, groups)


def _list_intercepts(*groupings: str) -> dict[str, str | None]:
    return dict.fromkeys(groupings)


TARGETS = {
    "InstEval": _create_case(
        "lme4/InstEval", "y", "service", "gaussian", _list_intercepts("s", "d")
    ),
    "guImmun": _create_case(
        "mlmRev/guImmun",
        "immun",
        "kid2p + rural + pcInd81",
        "bernoulli",
        _list_intercepts("mom", "comm"),
        immun="Y",
        kid2p="Y",
        rural="Y",
    ),
    "VerbAgg": _create_case(
        "lme4/VerbAgg",
        "r2",
        "Anger + Gender + btype + situ",
        "bernoulli",
        _list_intercepts("id", "item"),
        r2="Y",
        Gender="M",
        situ="self",
    ),
    "grouseticks_height": _create_case(
        "lme4/grouseticks",
        "TICKS",
        "cHEIGHT",
        "poisson",
        _list_intercepts("LOCATION", "BROOD", "INDEX"),
    ),
    "ChickWeight": cases.CASES["ChickWeight"],
    "guPrenat": _create_case(
        "mlmRev/guPrenat",
        "prenat",
        "indig + pcInd81 + ssDist",
        "bernoulli",
        _list_intercepts("mom", "cluster"),
        prenat="Modern",
    ),
}

UNTUNED = {
    "movielens": _create_case(
        "dslabs/movielens", "rating", "year", "gaussian", _list_intercepts("userId", "movieId")
    ),
    "star": _create_case(
        "mlmRev/star", "math", "yrs + cltype", "gaussian", _list_intercepts("id", "tch", "sch")
    ),
    "ScotsSec": _create_case(
        "mlmRev/ScotsSec",
        "attain",
        "verbal * sex",
        "gaussian",
        _list_intercepts("primary", "second"),
        sex="M",
    ),
    "egsingle": _create_case(
        "mlmRev/egsingle", "math", "year", "gaussian", {"childid": "year", "schoolid": "year"}
    ),
    "Contraception": _create_case(
        "mlmRev/Contraception",
        "use",
        "age + urban + livch",
        "bernoulli",
        {"district": "urban"},
        use="Y",
        urban="Y",
    ),
    "Exam": _create_case(
        "mlmRev/Exam", "normexam", "standLRT + sex", "gaussian", {"school": "standLRT"}, sex="M"
    ),
    "Mmmec": replace(
        _create_case(
            "mlmRev/Mmmec", "deaths", "uvb", "poisson", _list_intercepts("region", "nation")
        ),
        exposure="expected",
    ),
    "respiratory": _create_case(
        "HSAUR/respiratory",
        "status",
        "treatment + age",
        "bernoulli",
        _list_intercepts("subject"),
        status="good",
        treatment="treatment",
    ),
}

SCALING = {
    f"{family}_{structure}_{factor}x": Case(
        partial(
            tables.simulate_grouped,
            family,
            rows * factor,
            {name: count * factor for name, count in levels.items()},
        ),
        "y",
        "x",
        family,
        _list_intercepts(*levels),
    )
    for family, structure, rows, levels in [
        ("gaussian", "crossed", 10_000, {"g": 1_000, "h": 400}),
        ("bernoulli", "sparse", 2_000, {"g": 700}),
        ("student_t", "grouped", 2_000, {"g": 200}),
    ]
    for factor in (1, 10)
}

cases.SUITES.update(targets=TARGETS, untuned=UNTUNED, scaling=SCALING)
cases.CASES.update(TARGETS | UNTUNED | SCALING)

if __name__ == "__main__":
    import run

    # A later option overrides these defaults.
    defaults = ["--peers", "hand_diag", "--limit", "300", "--csv", "benchmark_hierarchies.csv"]
    has_selection = {"--case", "--suite"} & set(sys.argv)
    sys.argv[1:1] = defaults + ["--suite", "targets"] * (not has_selection)
    run.main()
