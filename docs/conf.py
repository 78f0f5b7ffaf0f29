"""The manual. The build runs every tutorial and example, and by default uses no network."""

import os
import warnings
from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx.util.logging import getLogger

import pymc_reparam

project = "pymc_reparam"
copyright = "the pymc_reparam contributors"
version = release = installed_version("pymc-reparam")

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.intersphinx",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
default_role = "code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
# Some file systems cannot tell the page of this class from that of the function.
autosummary_filename_map = {"pymc_reparam.Contrasts": "pymc_reparam.Contrasts-class"}

# Sphinx warns of an inventory that it cannot fetch, which would fail an offline build.
if os.environ.get("DOCS_ONLINE") or os.environ.get("READTHEDOCS"):
    intersphinx_timeout = 10
    intersphinx_mapping = {
        "arviz": ("https://python.arviz.org/en/stable/", None),
        "matplotlib": ("https://matplotlib.org/stable/", None),
        "numpy": ("https://numpy.org/doc/stable/", None),
        "pandas": ("https://pandas.pydata.org/docs/", None),
        "pymc": ("https://www.pymc.io/projects/docs/en/stable/", None),
        "python": ("https://docs.python.org/3/", None),
        "xarray": ("https://docs.xarray.dev/en/stable/", None),
    }

sphinx_gallery_conf = {
    "examples_dirs": ["../examples/tutorials", "../examples/gallery"],
    "gallery_dirs": ["tutorials", "gallery"],
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "download_all_examples": False,
    "remove_config_comments": True,
    "write_computation_times": False,
}

html_theme = "pymc_sphinx_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_sourcelink = False
html_context = {"default_mode": "light"}
html_sidebars = {page.stem: [] for page in Path(__file__).parent.glob("*.md")}
# The theme's defaults would send visits and searches to PyMC's own accounts.
html_theme_options = {
    "google_analytics_id": "",
    "use_search_override": False,
    "navbar_end": [],
    "secondary_sidebar_items": {"*": ["page-toc"], "*/**": []},
    "header_links_before_dropdown": 4,
    "show_prev_next": True,
}


def setup(app):
    strict = warnings.catch_warnings(action="error")

    def forbid_warnings(app):
        strict.__enter__()
        # In search of names to link, the gallery itself touches deprecated ones.
        warnings.filterwarnings("ignore", module="sphinx_gallery.backreferences")
        # Bambi's `predict` reads an attribute that xarray has deprecated.
        warnings.filterwarnings("ignore", category=FutureWarning, module="bambi")

    # The gallery runs its scripts at this event, with priority 500.
    app.connect("builder-inited", forbid_warnings, priority=499)
    app.connect("builder-inited", lambda app: strict.__exit__(None, None, None), priority=501)

    listed = Path(app.srcdir, "api.md").read_text(encoding="utf-8").split()
    for name in pymc_reparam.__all__:
        if name not in listed and not name.startswith("_"):
            getLogger(__name__).warning("api.md does not list the public name %s", name)
