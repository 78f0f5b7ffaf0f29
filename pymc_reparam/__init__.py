"""Same model, better shape: PyMC models in centred, standardized or whitened coordinates.

The public names are listed in `__init__.pyi`, and each is imported when it is first used.
"""

import lazy_loader

from pymc_reparam._garbage_collection import disable_garbage_collection

# Every program fits a model, so these are imported now and not in the middle of its first fit.
with disable_garbage_collection():
    from pymc_reparam import builders, sampling  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
