"""Encode a binary outcome."""

from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.labels import (
    describe_near_duplicates,
    find_affirmative_levels,
    normalize_level,
)
from pymc_reparam.data.table import Column, factorize_column
from pymc_reparam.errors import format_values


def encode_events(name: str, column: Column, event: Any = None) -> tuple[Array, Any]:
    """Encode a binary column as 0 and 1, and return the value that is encoded as 1."""
    levels, codes = factorize_column(column)
    count = f"{len(levels):,} value{'s' * (len(levels) > 1)}"
    found = f"outcome {name!r} has {count} ({format_values(levels)})"
    near_duplicates = describe_near_duplicates(levels)
    if len(levels) > 2 or near_duplicates:
        remedy = (
            near_duplicates or "For counts of events pass trials=; for other outcomes, family=."
        )
        raise ValueError(f"{found}; a bernoulli outcome needs 2. {remedy}")
    if event is None:
        affirmative = find_affirmative_levels(levels)
        if affirmative is None:
            raise ValueError(f"{found}; say which is the event, such as event={levels[-1]!r}.")
        event = affirmative[0] if affirmative else None
    elif (event := normalize_level(event)) not in levels and (
        len(levels) == 2
        or describe_near_duplicates([*levels, event])
        or str(event) == str(levels[0])
    ):
        raise ValueError(f"{found}, and event={event!r} is not among them.")
    return np.array([float(level == event) for level in levels])[codes], event
