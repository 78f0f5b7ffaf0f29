"""`save` and `load`."""

import json
from os import PathLike
from pathlib import Path

import xarray as xr

from pymc_reparam.errors import format_values
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.io import format_1, with_rows, without_rows
from pymc_reparam.io.codec import decode_value, encode_value
from pymc_reparam.io.netcdf import read_file, write_file
from pymc_reparam.model.reparam_model import ReparamModel, get_parts
from pymc_reparam.posterior.describe import Description
from pymc_reparam.posterior.draws import Draws

_PARAMETER_GROUPS = ("posterior", "prior", "thinned_posterior")
_CORRUPTION_ERRORS = (AttributeError, LookupError, SyntaxError, TypeError, ValueError)


@limit_blas_threads()
def save(
    path: str | PathLike[str], model: ReparamModel, idata: xr.DataTree, *, rows: bool = True
) -> str:
    """Write a model and its draws to one netCDF file, which ArviZ can also open.

    The file holds the model's resolved priors and terms, so a later change of a default does not
    alter the saved model.

    Parameters
    ----------
    path : str or path-like
        An existing file is replaced only once the new one is complete.
    model : pymc.Model
        A model from one of the builders, or from :func:`load`.
    idata : xarray.DataTree
        The model's draws, with a posterior or a prior group.
    rows : bool, default True
        If false, the file holds no data, log likelihood, predictive draws, group effects, group
        labels or learned knots. It gives summaries, conditional contrasts and population-level
        predictions. This is not anonymisation: estimates and means still describe the patients.

    Returns
    -------
    str
        A description of the file's content.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> model = pr.regression("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]})
    >>> with TemporaryDirectory() as directory:
    ...     report = pr.save(f"{directory}/fit.nc", model, pr.sample(model, random_seed=1))
    >>> report.splitlines()[1]
    "  the model, and 5 rows of 'y', 'x'"
    """
    if not isinstance(path, str | PathLike):
        raise TypeError(
            f"path must be a str or a path, got a {type(path).__name__}. The order of the "
            f"arguments is save(path, model, idata)."
        )
    table = get_parts(model).spec.table
    draws_by_group = {
        group: Draws.from_datatree(model, idata, group)
        for group in _PARAMETER_GROUPS
        if group in getattr(idata, "children", ())
    }
    if not draws_by_group:
        raise ValueError("idata must be the whole DataTree, with a posterior or a prior group.")
    if rows:
        content = with_rows.extract_content(model, draws_by_group)
        groups = {name.lstrip("/"): group for name, group in idata.to_dict().items()}
        items = [f"the model, and {len(table):,} rows of {format_values(table.columns, 100)}"]
        items += [f"{len(x):,} rows given to set_data" for x in content["replaced_tables"]]
    else:
        content = without_rows.extract_content(next(iter(draws_by_group.values())))
        draws_by_group.pop("thinned_posterior", None)
        groups = {n: without_rows.select_population_draws(x) for n, x in draws_by_group.items()}
        if "diverging" in idata.children.get("sample_stats", ()):
            diverging = idata["sample_stats"]["diverging"].reset_coords(drop=True)
            groups["sample_stats"] = diverging.to_dataset().drop_attrs()
        items = without_rows.describe_content(content)
    write_file(Path(path).resolve(), *encode_value(content | {"rows": bool(rows)}), groups)

    items += [f"{name}: {format_values(x.data_vars, 100)}" for name, x in groups.items() if x]
    lines = [f"Saved to {path}:", *(f"  {item}" for item in items)]
    if withheld := content.get("withheld"):
        lines.append(
            f"The knots or quantiles of {format_values(withheld)} are values of the data and were "
            f"left out, so the file gives no predictions, and only "
            f"contrasts that do not need them."
        )
    if not rows:
        lines.append("This is not anonymisation.")
    return Description("\n".join(lines))


@limit_blas_threads()
def load(path: str | PathLike[str]) -> tuple[ReparamModel, xr.DataTree]:
    """Read a file that :func:`save` wrote, in this or any earlier version.

    No code from the file is run.

    Parameters
    ----------
    path : str or path-like
        The netCDF file.

    Returns
    -------
    model : pymc.Model
        The model, with the priors and terms that it was fitted with.
    idata : xarray.DataTree
        Its draws.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> model = pr.regression("y ~ 1", {"y": [3, 0, 2, 5]}, family="poisson")
    >>> with TemporaryDirectory() as directory:
    ...     _ = pr.save(f"{directory}/fit.nc", model, pr.sample(model, random_seed=1), rows=False)
    ...     model, idata = pr.load(f"{directory}/fit.nc")
    >>> list(pr.summary(idata).index)
    ['beta[Intercept]']
    """
    model_group, groups = read_file(Path(path))
    read_content = format_1.migrate_record if model_group.attrs["format"] == 1 else decode_value
    try:
        content = read_content(json.loads(model_group.attrs["specification"]), model_group)
        if content["rows"]:
            model = with_rows.restore_model(content, groups)
        else:
            model = without_rows.restore_model(content)
    except _CORRUPTION_ERRORS as error:
        reason = error if type(error) is ValueError else f"it is corrupt ({error!r})."
        raise ValueError(f"cannot load the model in {str(path)!r}: {reason}") from error
    return model, xr.DataTree.from_dict(groups)
