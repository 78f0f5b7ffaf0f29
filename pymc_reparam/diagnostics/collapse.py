"""Detect a Student-t fit whose sigma has collapsed onto its lower bound."""

import numpy as np
import xarray as xr

from pymc_reparam.model.spec import ModelSpec


def describe_sigma_collapse(spec: ModelSpec, posterior: xr.Dataset) -> str | None:
    """The text of a warning, or None if sigma is away from its bound."""
    if not spec.family.is_heavy_tailed or "sigma" not in posterior:
        return None
    [sigma] = [h for h in spec.hyperparameters if h.name == "sigma"]
    bound = max(sigma.floor + sigma.unit * sigma.prior.lower_bound, 1e-13 * spec.outcome_scale.unit)
    # A larger bound is the user's own statement of the outcome's resolution.
    if (
        bound > 2e-3 * spec.outcome_scale.unit
        or np.mean(posterior["sigma"].values < 2 * bound) < 0.1
    ):
        return None
    values, codes = np.unique(spec.merged_rows.outcome, return_inverse=True)
    counts = np.bincount(codes, spec.merged_rows.counts)
    fraction = counts.max() / counts.sum()
    if counts.max() == 1 or fraction < 0.1:
        return (
            f"sigma has collapsed onto its lower bound, {bound:.3g}: many residuals are ties at "
            f"zero, or tiny beside the outliers. Give sigma a prior in the outcome's units."
        )
    cause = f"{fraction:.0%} of the outcomes are tied at {values[counts.argmax()]:.6g}"
    return (
        f"sigma has collapsed onto its lower bound, and ties are the cause: {cause}, so the "
        f"Student-t fits those rows exactly and treats the rest as outliers. Use "
        f"family='gaussian', or a prior on sigma that is bounded by the outcome's rounding."
    )
