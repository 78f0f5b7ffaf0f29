"""The families by name, each with its default link."""

from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.families.categories import Categorical, Ordinal
from pymc_reparam.families.continuous import Beta, Gamma, Gaussian, LogNormal, StudentT
from pymc_reparam.families.discrete import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    NegativeBinomial,
    Poisson,
)
from pymc_reparam.families.family import Family
from pymc_reparam.families.links import IDENTITY, LOG, LOGIT, WIDE_LOG
from pymc_reparam.families.survival import LOG_TIME, Cox, Exponential, LogNormalTime, Weibull
from pymc_reparam.families.zero_modified import CountHurdle, Hurdle, ZeroInflated

_POISSON = Poisson("poisson", LOG)
_NEGATIVE_BINOMIAL = NegativeBinomial("negative_binomial", LOG)
_GAMMA = Gamma("gamma", WIDE_LOG)
_LOGNORMAL = LogNormal("lognormal", WIDE_LOG)

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        Gaussian("gaussian", IDENTITY),
        StudentT("student_t", IDENTITY),
        Bernoulli("bernoulli", LOGIT),
        Binomial("binomial", LOGIT),
        _POISSON,
        _NEGATIVE_BINOMIAL,
        Ordinal("ordinal", LOGIT),
        Categorical("categorical", LOGIT),
        _GAMMA,
        Beta("beta", LOGIT),
        BetaBinomial("beta_binomial", LOGIT),
        ZeroInflated("zero_inflated_poisson", LOG, base=_POISSON),
        ZeroInflated("zero_inflated_negative_binomial", LOG, base=_NEGATIVE_BINOMIAL),
        CountHurdle("hurdle_poisson", LOG, base=_POISSON),
        CountHurdle("hurdle_negative_binomial", LOG, base=_NEGATIVE_BINOMIAL),
        Hurdle("hurdle_gamma", WIDE_LOG, base=_GAMMA),
        Hurdle("hurdle_lognormal", WIDE_LOG, base=_LOGNORMAL),
        Cox("cox", WIDE_LOG),
        Weibull("weibull", LOG_TIME),
        Exponential("exponential", LOG_TIME),
        LogNormalTime("lognormal", LOG_TIME),
    )
}

_SYNONYMS = {
    "gaussian": ("normal", "linear"),
    "student_t": ("t", "student"),
    "bernoulli": ("binary", "logistic", "logit", "probit"),
    "negative_binomial": ("nb", "negbin", "nbinom", "nbinom2", "negbinomial"),
    "ordinal": ("cumulative", "ordered", "polr", "proportional_odds"),
    "categorical": ("multinomial", "nominal", "softmax"),
    "zero_inflated_poisson": ("zip",),
    "zero_inflated_negative_binomial": ("zinb",),
    "cox": ("coxph", "survival"),
}
"""The names in other packages, which string similarity would not match."""


def get_family(name: str) -> Family:
    """Get a family with its default link, or raise a ValueError that suggests a name."""
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    for known, synonyms in _SYNONYMS.items():
        if str(name).casefold() in synonyms:
            raise ValueError(f"unknown family {name!r}. Did you mean {known!r}?")
    raise create_unknown_name_error("family", name, FAMILIES)
