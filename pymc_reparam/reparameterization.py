"""`reparameterize`: the same posterior in whitened coordinates."""

import warnings
from dataclasses import replace

import pymc as pm

from pymc_reparam.errors import ApproximationError
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.graph.selection import (
    get_transformable_variables,
    validate_model,
    validate_precision,
)
from pymc_reparam.model.build import assemble_model
from pymc_reparam.model.compressed import has_training_rows
from pymc_reparam.model.latent import fit_whitening
from pymc_reparam.model.reparam_model import ReparamModel, get_parts
from pymc_reparam.transforms.approximation import approximate_posterior
from pymc_reparam.transforms.rebuild import rebuild_model


class ReshapeWarning(UserWarning):
    """`reparameterize` found no better coordinates and returned a copy in the model's own.

    Examples
    --------
    >>> import warnings
    >>> with pm.Model() as model:
    ...     x = pm.Normal("x", 100, 0.01)
    >>> with warnings.catch_warnings(action="error", category=pr.ReshapeWarning):
    ...     better = pr.reparameterize(model)
    """


def reparameterize(model: pm.Model) -> pm.Model:
    """Give any PyMC model coordinates in which its posterior is close to a standard normal.

    Offsets, scales and correlations are removed, and location-scale hierarchies are whitened
    given their scales. The map is a bijection with its Jacobian, so the posterior is the same
    however good the approximation is.

    Parameters
    ----------
    model
        It is not modified. A builder's model is built again with ``coordinates="whitened"``,
        unless it has been added to or given other data.

    Returns
    -------
    pymc.Model
        One free vector, ``<name>_whitened``, replaces the continuous variables, and each of
        them is a Deterministic with its own name, dims and units. Discrete variables, and those
        whose priors depend on them, are left as they are. The model has its own copy of each
        ``pm.Data``.

    Warns
    -----
    ReshapeWarning
        If no usable approximation is found. The result is then a plain copy.

    Examples
    --------
    >>> year = np.arange(2000, 2020)
    >>> with pm.Model() as model:
    ...     a, b = pm.Normal("a", 0, 1000), pm.Normal("b", 0, 10)
    ...     y = pm.Normal("y", a + b * year, 1, observed=0.3 * (year - 2000))
    >>> better = pr.reparameterize(model)
    >>> better.free_RVs, better.deterministics
    ([a_whitened], [a, b])
    """
    validate_model(model, "reparameterize")
    with limit_blas_threads():
        if isinstance(model, ReparamModel):
            parts = get_parts(model)
            if parts.builder_names == set(model.named_vars) and has_training_rows(parts):
                request = replace(parts.spec.request, coordinates="whitened")
                spec = replace(parts.spec, request=request)
                return assemble_model(spec, *fit_whitening(spec))
        variables = get_transformable_variables(model)
        try:
            validate_precision(model)
            if not variables:
                raise ApproximationError(
                    "none of its free variables can change coordinates",
                    "sum discrete variables out, and write bounds as numbers, not as pm.Data",
                )
            return rebuild_model(model, approximate_posterior(model, variables))
        except ApproximationError as error:
            message = f"The model keeps its own coordinates: {error}"
        # A user's Op can raise anything at the points that the search evaluates.
        except Exception as error:
            message = f"The model keeps its own coordinates: evaluating it raised {error!r}."
        warnings.warn(message, ReshapeWarning, stacklevel=2)
        return rebuild_model(model, None)
