"""Warning classes, and helpers that format error messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np


class ModelWarning(UserWarning):
    """The model fits, but some estimates are determined by the prior and not by the data.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=pr.ModelWarning):
    ...     model = pr.regression("y ~ 1", {"y": [0, 0, 0]}, family="bernoulli")
    """


class SamplingWarning(UserWarning):
    """The draws failed a check and may not represent the posterior.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=pr.SamplingWarning):
    ...     idata = pr.sample(pr.regression("y ~ 1", {"y": [2.1, 3.4, 2.8, 3.0]}), random_seed=1)
    """


class ApproximationError(Exception):
    """The search for a posterior approximation failed; `variables` names those involved."""

    def __init__(self, problem: str, remedy: str, variables: Sequence[str] = ()) -> None:
        super().__init__(f"{problem}. Try: {remedy}.")
        self.problem, self.remedy, self.variables = problem, remedy, tuple(variables)


def format_values(values: Iterable[Any], max_count: int = 8) -> str:
    """Format the first `max_count` values, followed by the number of the others."""
    scalars = [value.item() if isinstance(value, np.generic) else value for value in values]
    text = ", ".join(map(repr, scalars[:max_count]))
    return text if len(scalars) <= max_count else f"{text} and {len(scalars) - max_count:,} more"


def create_unknown_name_error(kind: str, name: Any, known: Iterable[Any]) -> ValueError:
    """Create the error for an unknown `name`, which suggests the most similar known one."""
    known = list(dict.fromkeys(known))
    options = {str(option).casefold(): option for option in reversed(known)}
    nearest = get_close_matches(str(name).casefold(), options, n=1, cutoff=0.5)
    hint = f" Did you mean {options[nearest[0]]!r}?" if nearest else ""
    choices = format_values(known, 12 if nearest else 30) or "none"
    return ValueError(f"unknown {kind} {name!r}.{hint} The choices are {choices}.")


def validate_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise a ValueError unless the argument `name` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
