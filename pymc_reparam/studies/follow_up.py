"""Accrual and censoring of a survival trial, in calendar time."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.errors import format_values, validate_count
from pymc_reparam.studies.columns import ENROLLED, OUTCOME, STATUS


@dataclass(frozen=True)
class FollowUp:
    """The arguments of the simulators that determine when a survival time is censored."""

    accrual: float = 0.0
    follow_up: float = np.inf
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, Real) and (
                np.isfinite(float(value)) or name == "follow_up"
            )
            if not (is_number and float(value) >= 0):
                raise ValueError(f"{name} must be a number of at least 0, got {value!r}.")
        if self.accrual + self.follow_up == 0:
            raise ValueError("accrual and follow_up are both 0, so nobody would be observed.")

    def censor_times(
        self, event_times: Array, accrual_fractions: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Return the columns of the observed time, the status and the time of enrolment."""
        enrolled = self.accrual * accrual_fractions
        limits = self.accrual + self.follow_up - enrolled
        if self.dropout:
            limits = np.minimum(limits, rng.exponential(1 / self.dropout, len(limits)))
        status = (event_times <= limits).astype(int)
        return {OUTCOME: np.minimum(event_times, limits), STATUS: status, ENROLLED: enrolled}


def censor_trial(
    table: pd.DataFrame, *, time: float | None = None, events: int | None = None
) -> pd.DataFrame:
    """Return a survival trial as it is known at a calendar time, for a look of :func:`run_study`.

    Parameters
    ----------
    table
        With the columns ``enrolled``, ``Y`` and ``status``, as from :func:`simulate_factorial`.
    time
        The calendar time of the analysis.
    events
        Analyse at the time of this event, or at the end of a trial that has fewer. If `time` is
        given too, the earlier of the two applies.

    Returns
    -------
    pandas.DataFrame
        The rows that were enrolled before then, with later events censored.

    Examples
    --------
    >>> trial = pr.simulate_factorial(
    ...     {"Intercept": -3, "A": -0.4}, rows=300, family="cox", accrual=24, follow_up=12,
    ...     random_seed=1,
    ... )
    >>> int(pr.censor_trial(trial, events=50)["status"].sum())
    50
    """
    if time is None and events is None:
        raise ValueError("censor_trial needs time= or events=.")
    if time is not None and not time > 0:
        raise ValueError(f"time must be positive, got {time!r}.")
    if missing := [name for name in (ENROLLED, OUTCOME, STATUS) if name not in table.columns]:
        raise ValueError(
            f"table has no column {format_values(missing)}; simulate it with a survival family."
        )
    cutoff = np.inf if time is None else time
    exits = table[ENROLLED] + table[OUTCOME]
    if events is not None:
        validate_count("events", events)
        event_times = np.sort(exits[table[STATUS] == 1])
        if events <= len(event_times):
            cutoff = min(cutoff, event_times[events - 1])
    has_exited = exits <= cutoff
    observed = {
        OUTCOME: table[OUTCOME].where(has_exited, cutoff - table[ENROLLED]),
        STATUS: (has_exited & (table[STATUS] == 1)).astype(int),
    }
    return table.assign(**observed)[table[ENROLLED] < cutoff]
