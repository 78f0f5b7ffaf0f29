"""The names of variables and dimensions in models and results."""

from collections.abc import Collection

BETA = "beta"
TERM, ARM, ROW, AXIS, CATEGORY = "term", "arm", "row", "axis", "category"
COORDINATES = ("raw", "centered", "standardized", "qr", "whitened")
DATA = {
    "outcome": "y_original",
    "trials": "trials_count",
    "weights": "weights_count",
    "offset": "offset_linear",
}
DESIGNS = {"centered": "X_centered", "standardized": "X_standardized"}
CHECKSUM = "prior_checksum"
EXCESS, PARTIAL = "excess", "partial"


def sanitize_name(text: str) -> str:
    """Convert a user's text to a name that PyMC and netCDF accept."""
    return text.replace("/", "_").replace("::", "_").strip(": ") or "_"


def get_sd_name(group: str) -> str:
    return f"sd_{group}"


def get_corr_name(group: str) -> str:
    return f"corr_{group}"


def get_effects_name(group: str) -> str:
    return f"u_{group}"


def get_coefficients_name(parameter: str) -> str:
    """Get the name of the coefficients of a parameter in ``formulas=``."""
    return f"{parameter}_{BETA}"


def get_standardized_coefficients_name(parameter: str) -> str:
    return get_free_name(get_coefficients_name(parameter), "standardized")


def get_term_dim(parameter: str) -> str:
    return f"{parameter}_{TERM}"


def get_free_name(name: str, suffix: str) -> str:
    """Get the name of the free variable from which the result `name` is computed."""
    return f"{name}_{suffix}"


def select_reported(variables: Collection[str]) -> list[str]:
    """Remove the free variables and the group effects from `variables`.

    Draws from plain `pm.sample` have no metadata, so this function alone parses names.
    """
    hidden = {
        get_free_name(name, suffix)
        for name in variables
        for suffix in (*COORDINATES, EXCESS, PARTIAL)
    }
    if BETA in variables:
        hidden |= {
            get_effects_name(name.removeprefix(get_sd_name("")))
            for name in variables
            if name.startswith(get_sd_name(""))
        }
    return [name for name in variables if name not in hidden]
