"""The limit on the draws of group effects that `sample` keeps in memory."""

from math import ceil

import numpy as np
import pymc as pm

from pymc_reparam.model.reparam_model import ReparamModel, get_spec

MAX_STORED_EFFECTS = 400_000_000
"""Chains times draws times group effects. Each takes 16 bytes, with its sampling coordinate."""


def resolve_effect_thinning(
    model: pm.Model, group_effects: bool | int, chains: int, draws: int
) -> int | None:
    """Return the interval between the draws whose effects are kept, or None to keep none."""
    is_flag = isinstance(group_effects, bool | np.bool_)
    if not is_flag and not (isinstance(group_effects, int | np.integer) and group_effects > 0):
        raise ValueError(
            f"group_effects must be True, False or a positive integer, got {group_effects!r}."
        )
    if not isinstance(model, ReparamModel):
        return int(group_effects) or None
    count = sum(g.size * len(g.levels) for g in get_spec(model).encoder.groupings)
    if not count:
        return 1
    if not group_effects:
        return None
    kept = chains * ceil(draws / group_effects)
    if kept * count > MAX_STORED_EFFECTS:
        interval = ceil(draws / max(MAX_STORED_EFFECTS // (count * chains), 1))
        raise ValueError(
            f"{kept:,} draws of {count:,} group effects are {kept * count:,} values "
            f"({16e-9 * kept * count:.1f} GB), and the limit is {MAX_STORED_EFFECTS:,}. Pass "
            f"group_effects={interval} to keep the effects of one draw in {interval}, "
            f"group_effects=False to leave them out, or fewer draws."
        )
    return int(group_effects)
