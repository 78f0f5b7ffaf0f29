"""Format the recorded runs as Markdown. A ratio uses only runs that finished."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from contenders import BASELINE, OURS
from markdown_table import format_number, format_table
from posteriors import CHAINS, DRAWS, are_posteriors_close
from r_peers import RSTANARM
from records import EMPTY, FILLING, NO_COMPILER, WARM

PEERS_WITH_OTHER_PRIORS = ("bambi", *RSTANARM)

_LEGEND = """\
Effective draws per CPU second, as the median of the seeds counted in brackets. Costs are CPU
seconds / peak MB / most divergences. Marks: \\* the run also filled the compile cache; ✗ its
posterior disagrees, so it does not count; "1 chain": four timed out; † a peer that timed out might
be faster than the best one that finished."""


def add_agreement(runs: pd.DataFrame) -> pd.DataFrame:
    """Compare each run with the peer run of the highest ESS, preferring a peer with our priors."""
    peers = runs[(runs["status"] == "done") & ~runs["contender"].isin([OURS, BASELINE])]
    if peers.empty:
        return runs.assign(agrees=True)
    exact = peers[~peers["contender"].isin(PEERS_WITH_OTHER_PRIORS) & (peers["ess"] > 100)]
    reference = peers.loc[(peers if exact.empty else exact)["ess"].idxmax()]

    def check_run(run: pd.Series) -> bool:
        same_priors = {run.contender, reference.contender}.isdisjoint(PEERS_WITH_OTHER_PRIORS)
        return run.status != "done" or are_posteriors_close(
            run.posterior, reference.posterior, same_priors
        )

    return runs.assign(agrees=runs.apply(check_run, axis=1))


def could_exceed(runs: pd.DataFrame, rate: float) -> bool:
    """Test whether no run finished, and independent draws at the timeout would exceed `rate`."""
    timed_out = runs[runs["status"] == "timeout"]
    if timed_out.empty or (runs["status"] == "done").any():
        return False
    return not (timed_out["chains"] * DRAWS / timed_out["timeout"]).min() <= rate


@dataclass(frozen=True)
class Score:
    """One contender's runs of one case, in one state of the cache."""

    runs: pd.DataFrame

    @classmethod
    def select_runs(cls, runs: pd.DataFrame, contender: str, *caches: str) -> Score:
        """Select the runs of the first of `caches` that has a finished run, or else all."""
        runs = runs[(runs["contender"] == contender) & runs["cache"].isin(caches)]
        subsets = (runs[runs["cache"] == cache] for cache in caches)
        return cls(next((subset for subset in subsets if subset["rate"].notna().any()), runs))

    @property
    def rate(self) -> float:
        return self.runs["rate"].where(self.runs["agrees"].astype(bool)).median()

    def __str__(self) -> str:
        runs, finished = self.runs, self.runs[self.runs["status"] == "done"]
        if finished.empty:
            timeouts = runs["timeout"][runs["status"] == "timeout"]
            return f"> {timeouts.max():.0f} s" if len(timeouts) else "failed" if len(runs) else "–"
        rate = finished["rate"].median() if np.isnan(self.rate) else self.rate
        marks = "\\*" if (finished["cache"] == FILLING).any() else ""
        if (finished["chains"] < CHAINS).any():
            marks += ", 1 chain"
        runs = runs[runs["chains"] == finished["chains"].min()]
        problems = {"✗": ~runs["agrees"].astype(bool)}
        problems |= {status: runs["status"] == status for status in ("failed", "timeout")}
        marks += "".join(f", {mask.sum()} {mark}" for mark, mask in problems.items() if mask.any())
        return f"{format_number(rate)} ({len(runs)}{marks})"

    def format_costs(self) -> str:
        finished = self.runs[self.runs["status"] == "done"]
        if finished.empty:
            return "–"
        seconds, megabytes = finished["seconds"].median(), finished["megabytes"].max()
        return f"{format_number(seconds)} / {megabytes:,.0f} / {finished['divergences'].max():.0f}"


def _format_ratio(ours: Score, other: Score) -> str:
    ratio = ours.rate / other.rate
    return f"{format_number(ratio)}×" if np.isfinite(ratio) else "–"


def _create_row(case: str, ours: Score, peers: dict[str, Score]) -> dict:
    row = {"Case": case, "Ratio": "–", "Ours": ours, **peers, "Our costs": ours.format_costs()}
    finished = [peer for peer in peers.values() if np.isfinite(peer.rate)]
    if not finished:
        return row | {"Best peer's costs": "–"}
    best = max(finished, key=lambda peer: peer.rate)
    is_uncertain = any(could_exceed(peer.runs, best.rate) for peer in peers.values())
    row["Ratio"] = f"**{_format_ratio(ours, best)}**" + " †" * is_uncertain
    return row | {"Best peer's costs": best.format_costs()}


def format_report(runs_by_case: dict[str, pd.DataFrame], cacheless: Iterable[str]) -> str:
    """The `cacheless` peers compile nothing, so their warm runs apply to an empty cache too."""
    runs_by_case = {case: add_agreement(runs) for case, runs in runs_by_case.items() if len(runs)}
    contenders = {name for runs in runs_by_case.values() for name in runs["contender"]}
    peers = sorted(contenders - {OURS, BASELINE})
    warm_rows, cold_rows = [], []
    for case, runs in runs_by_case.items():
        ours = Score.select_runs(runs, OURS, WARM, FILLING)
        scores = {peer: Score.select_runs(runs, peer, WARM, FILLING) for peer in peers}
        is_nuts = (ours.runs["sampler"] == "nuts").any()
        row = _create_row(case + " (NUTS)" * int(is_nuts), ours, scores)
        if BASELINE in contenders:
            baseline = Score.select_runs(runs, BASELINE, WARM, FILLING)
            row |= {"Baseline": baseline, "Ours / baseline": _format_ratio(ours, baseline)}
        warm_rows.append(row)
        if len((ours := Score.select_runs(runs, OURS, EMPTY)).runs):
            scores = {
                p: Score.select_runs(runs, p, WARM if p in cacheless else EMPTY) for p in peers
            }
            no_compiler = {"Ours, no C compiler": Score.select_runs(runs, OURS, NO_COMPILER)}
            cold_rows.append(_create_row(case, ours, scores) | no_compiler)
    sections = {"Warm compile cache": warm_rows, "Empty compile cache": cold_rows}
    parts = [f"**{title}**\n\n{format_table(rows)}" for title, rows in sections.items() if rows]
    return "\n\n".join([*parts, _LEGEND])
