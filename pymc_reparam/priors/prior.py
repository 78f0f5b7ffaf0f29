"""A prior as plain data: a PyMC distribution's name, its parameters, and their scale."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point

from pymc_reparam._compat.pymc import get_default_transform
from pymc_reparam._typing import Tensor
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.graph.batched import evaluate_constants

SCALES = ("original", "centered", "standardized")
CORRELATION = "LKJCorr"

# VonMises is circular, unlike any coefficient, and PolyaGamma needs another package.
_NAMES = sorted({*pm.distributions.continuous.__all__, CORRELATION} - {"VonMises", "PolyaGamma"})
_LOCATION_SCALE = {
    "Normal": ("mu", "sigma"),
    "StudentT": ("mu", "sigma"),
    "Laplace": ("mu", "b"),
    "Logistic": ("mu", "s"),
    "Cauchy": ("alpha", "beta"),
    "Gumbel": ("mu", "beta"),
    "SkewNormal": ("mu", "sigma"),
    "Moyal": ("mu", "sigma"),
}


@dataclass(frozen=True, init=False, repr=False)
class Prior:
    """A prior for one parameter, or for all the terms under one key of ``priors``.

    Parameters
    ----------
    name
        A univariate continuous PyMC distribution, such as ``"Normal"`` or ``"HalfFlat"``.
        Correlations take ``"LKJCorr"``, with ``eta``.
    on
        The scale of the parameters that the prior applies to: ``"original"``,
        ``"centered"`` or ``"standardized"``.
    **parameters
        The distribution's parameters. Each is a number, a sequence with one number for each
        term, or a ``Prior``, which the terms then share.

    Examples
    --------
    >>> pr.Prior("Normal", mu=0, sigma=pr.Prior("HalfNormal", sigma=0.5), on="centered")
    Prior('Normal', on='centered', mu=0, sigma=Prior('HalfNormal', sigma=0.5))
    """

    name: str
    on: str
    _items: tuple[tuple[str, Any], ...]

    def __init__(self, name: str, on: str = "original", **parameters: Any) -> None:
        if name not in _NAMES:
            raise create_unknown_name_error("distribution", name, _NAMES)
        if on not in SCALES:
            raise create_unknown_name_error("scale", on, SCALES)
        accepted = ["eta"] if name == CORRELATION else _list_parameter_names(name)
        for key, value in parameters.items():
            if key not in accepted:
                raise create_unknown_name_error(f"{name} parameter", key, accepted)
            if isinstance(value, Prior) and value.on not in ("original", on):
                raise ValueError(
                    f"the prior of {key!r} is on the {value.on} scale, inside a prior on the "
                    f"{on} scale. Give on= to the outer prior; the inner one shares it."
                )
        items = tuple((key, _convert_parameter(key, value)) for key, value in parameters.items())
        for field, value in (("name", name), ("on", on), ("_items", items)):
            object.__setattr__(self, field, value)
        _compute_support(self)

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self._items)

    @property
    def nested(self) -> dict[str, Prior]:
        return {key: value for key, value in self._items if isinstance(value, Prior)}

    @property
    def is_flat(self) -> bool:
        return self.name in ("Flat", "HalfFlat")

    @property
    def is_bounded(self) -> bool:
        return _compute_support(self).is_bounded

    @property
    def lower_bound(self) -> float:
        """The lower end of the support."""
        return _compute_support(self).lower_bound

    @property
    def upper_bound(self) -> float:
        """The upper end of the support."""
        return _compute_support(self).upper_bound

    @property
    def support_point(self) -> Any:
        """PyMC's support point: the mean, or a central value where there is none."""
        return _compute_support(self).support_point

    @property
    def location_and_scale(self) -> tuple[str, str] | None:
        """The names of the location and scale parameters of a location-scale distribution."""
        return _LOCATION_SCALE.get(self.name)

    def build_distribution(self, key: str, values: Mapping[str, Tensor], **options: Any) -> Tensor:
        """Build the PyMC distribution; `values` holds each nested prior's variable, by its name."""
        parameters = {
            name: values[get_nested_name(key, name)]
            if name in self.nested
            else np.array(value, float)
            for name, value in self._items
        }
        return getattr(pm, self.name).dist(**parameters, **options)

    def validate_size(self, key: str, size: int) -> None:
        """Check that each parameter given as a sequence has `size` values."""
        for name, value in self._items:
            if isinstance(value, tuple) and len(value) != size and self.name != "Interpolated":
                raise ValueError(
                    f"the prior {key!r} has {len(value)} values of {name} for {size} parameter(s)."
                )

    def __repr__(self) -> str:
        scale = [f"on={self.on!r}"] * (self.on != "original")
        arguments = [repr(self.name), *scale, *(f"{k}={v!r}" for k, v in self._items)]
        return f"Prior({', '.join(arguments)})"

    def __str__(self) -> str:
        arguments = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in self._items)
        return f"{self.name}({', '.join(arguments)})"


def get_nested_name(key: str, parameter: str) -> str:
    return f"{key}_{parameter}"


def _list_parameter_names(name: str) -> list[str]:
    signature = inspect.signature(getattr(pm, name).dist).parameters.values()
    return [p.name for p in signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _convert_parameter(key: str, value: Any) -> Any:
    if isinstance(value, Prior):
        return value
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "iuf" or numbers.ndim > 1 or np.isnan(numbers).any():
        raise ValueError(f"prior parameter {key} must be a number or a Prior, not {value!r}.")
    return tuple(numbers.tolist()) if numbers.ndim else numbers.item()


@dataclass(frozen=True)
class _Support:
    is_bounded: bool
    lower_bound: float
    upper_bound: float
    support_point: Any


@lru_cache(maxsize=256)
def _compute_support(prior: Prior) -> _Support:
    """Evaluate the support with PyMC, and refuse parameters that are out of range."""
    if prior.name == CORRELATION:
        eta = prior.parameters.get("eta")
        if not isinstance(eta, int | float) or not 0 < eta < np.inf:
            raise ValueError(f"{CORRELATION} needs a positive number eta, not {eta!r}.")
        return _Support(True, -1.0, 1.0, 0.0)
    inner = {get_nested_name("", k): pt.constant(p.support_point) for k, p in prior.nested.items()}
    try:
        dist = prior.build_distribution("", inner)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{prior!r} is incomplete: {error}") from None
    centre, transform = support_point(dist), get_default_transform(dist)
    limits = [pt.full_like(centre, limit) for limit in (-np.inf, np.inf)]
    if transform is not None:
        limits = [transform.backward(limit, *dist.owner.inputs) for limit in limits]
    logp = pm.logp(dist, centre)
    for key, nested in prior.nested.items():
        if nested.lower_bound < 0:
            negative_dist = prior.build_distribution(
                "", inner | {get_nested_name("", key): pt.constant(np.float64(-1))}
            )
            logp += pm.logp(negative_dist, support_point(negative_dist))
    point, logp, *bounds = evaluate_constants(centre, logp, *limits)
    if not np.isfinite(logp).all():
        raise ValueError(
            f"{prior!r} has a parameter out of range. A scale must be positive, and so needs a "
            f"prior such as HalfNormal if it has one."
        )
    lower_bound, upper_bound = float(np.min(bounds)), float(np.max(bounds))
    return _Support(transform is not None, lower_bound, upper_bound, point.astype(float))


SCALE_PRIOR = Prior("Exponential", lam=1, on="standardized")
"""The default prior of a residual or group sd."""
