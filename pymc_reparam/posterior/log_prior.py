"""The densities of the priors as they were stated, for ArviZ's prior sensitivity."""

import pymc as pm
import xarray as xr

from pymc_reparam import names
from pymc_reparam.model.reparam_model import ReparamModel, get_parts
from pymc_reparam.posterior.draws import Draws


def compute_log_prior(model: ReparamModel, idata: xr.DataTree) -> xr.DataTree:
    """Add the group ``log_prior`` to `idata`, for ``az.psense``, and return `idata`.

    ``pm.compute_log_prior`` gives the density of the free variables, which depends on the
    coordinates. This gives that of each prior on the scale that it was stated on, which does not.
    Group effects and spline coefficients are left out: given their sds, their distribution is
    the model's structure.
    Variables and potentials that you added appear under their own names.

    Parameters
    ----------
    model, idata
        A model and its posterior draws. Draws from a model with other priors are an error.

    Returns
    -------
    xarray.DataTree
        `idata`, which is changed in place.

    Examples
    --------
    >>> model = pr.regression("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]})
    >>> idata = pr.compute_log_prior(model, pr.sample(model, random_seed=1))
    >>> list(idata.log_prior.data_vars)
    ['beta', 'sigma_standardized']
    """
    parts, draws = get_parts(model), Draws.from_datatree(model, idata, "posterior")
    latent = parts.parameters
    logps = {
        names.BETA: parts.spec.coefficients.compute_logp(
            latent.theta, parts.hyperparameters.values | latent.means
        )
    }
    for mean in parts.coordinates.means:
        logps[mean.name] = pm.logp(
            mean.prior.build_distribution(mean.name, {}), latent.means[mean.name]
        )
    effects = {
        names.get_free_name(names.get_effects_name(grouping.name), form)
        for grouping in model.encoder.groupings
        for form in names.COORDINATES
    }
    for rv in model.free_RVs:
        if rv is not parts.free and rv.name not in effects:
            logps[rv.name] = pm.logp(rv, rv, warn_rvs=False)
    logps |= {potential.name: potential for potential in model.potentials}
    densities = {}
    for name, values in zip(logps, draws.evaluate_outputs(list(logps.values()))):
        if name == names.BETA:
            blocks = [block for block in parts.spec.coefficients.blocks if not block.is_smooth]
            indices = sorted(index for block in blocks for index in block.indices)
            labels = parts.spec.coefficient_labels
            if parts.spec.has_single_predictor:
                dim, labels = names.TERM, parts.spec.design.names
            else:
                dim = "coefficient"
            coords = {dim: [labels[index] for index in indices]}
            densities[name] = draws.to_dataarray(values[:, indices], coords)
        elif name in parts.builder_names:
            dims = model.named_vars_to_dims.get(name, ())
            densities[name] = draws.to_dataarray(
                values, {dim: list(model.coords[dim]) for dim in dims}
            )
        else:
            densities[name] = draws.to_dataarray(values.reshape(len(draws), -1).sum(axis=1), {})
    idata["log_prior"] = xr.Dataset(densities)
    return idata
