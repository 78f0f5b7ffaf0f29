"""Models that `sample` may leave to NUTS, where its analysis is time lost against nutpie."""

import numpy as np
import pymc as pm
from user_models import collect_builders, read_table, standardize_columns


def build_two_parameter_item_response():
    table = read_table("lme4", "VerbAgg")
    answers = table.pivot(index="id", columns="item", values="r2") == "Y"
    with pm.Model(coords={"person": answers.index, "item": answers.columns}) as model:
        ability = pm.Normal("ability", dims="person")
        difficulty = pm.Normal("difficulty", 0, 2, dims="item")
        discrimination = pm.LogNormal("discrimination", 0, pm.HalfNormal("sd", 0.5), dims="item")
        logit = discrimination * (ability[:, None] - difficulty)
        pm.Bernoulli("correct", logit_p=logit, observed=answers.values.astype(int))
    return model


def build_wide_horseshoe():
    table = read_table("ISLR", "Caravan").iloc[:500]
    design = standardize_columns(table.loc[:, "MOSTYPE":"MSKD"])
    with pm.Model(coords={"term": design.columns}) as model:
        scales = pm.HalfStudentT("tau", 3, 0.1) * pm.HalfCauchy("local", 1, dims="term")
        mu = pm.Normal("intercept", 0, 10) + design.values @ (scales * pm.Normal("z", dims="term"))
        pm.Normal("income", mu, pm.HalfNormal("sigma", 2), observed=table.MINKGEM)
    return model


def build_beta_hierarchy():
    districts = read_table("mlmRev", "Contraception").groupby("district")["use"]
    counts, users = districts.size(), districts.agg(lambda use: np.sum(use == "Y"))
    with pm.Model(coords={"district": counts.index}) as model:
        mean, precision = pm.Beta("mean", 1, 1), pm.LogNormal("precision", 3, 1.5)
        rate = pm.Beta("rate", mean * precision, (1 - mean) * precision, dims="district")
        pm.Binomial("users", counts.values, rate, observed=users.values)
    return model


FALLBACK_MODELS = collect_builders(globals())
