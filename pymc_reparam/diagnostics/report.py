"""What `diagnose` returns, as plain text and as HTML."""

from dataclasses import dataclass
from html import escape
from textwrap import fill


@dataclass(frozen=True)
class Finding:
    """One problem in the geometry, the parameters that have it, and what would help.

    Parameters
    ----------
    kind
        funnel, correlation, scales, prior only, divergences, stuck or shape.
    parameters
        The labels of the coordinates or variables concerned.
    problem, remedy
        One or two sentences each.

    Examples
    --------
    >>> line = {"x": [101, 102, 103, 104, 105], "y": [1.2, 1.9, 3.4, 3.9, 5.2]}
    >>> findings = pr.diagnose(pr.regression("y ~ x", line, coordinates="raw")).findings
    >>> "correlation" in [finding.kind for finding in findings]
    True
    """

    kind: str
    parameters: tuple[str, ...]
    problem: str
    remedy: str


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The problems in a posterior's geometry. `findings` is empty if none was found.

    Parameters
    ----------
    source
        What the findings were computed from: draws, or the curvature.
    findings
        One `Finding` for each problem.
    notes
        What was not checked.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     x = pm.Normal("x")
    ...     y = pm.Normal("y", x, 1, observed=[0.3, -0.1, 0.8])
    >>> pr.diagnose(model).findings
    ()
    """

    source: str
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    @property
    def _headline(self) -> str:
        count = len(self.findings)
        summary = f"{count} finding{'s' * (count > 1)}" if count else "no findings"
        return f"Geometry of the posterior, from {self.source}: {summary}."

    def __repr__(self) -> str:
        paragraphs = [fill(self._headline, 88)]
        for number, finding in enumerate(self.findings, 1):
            problem = f"{number}. {finding.kind.capitalize()}: {finding.problem}"
            remedy = fill(finding.remedy, 88, initial_indent="   Try: ", subsequent_indent="   ")
            paragraphs.append(f"{fill(problem, 88, subsequent_indent='   ')}\n{remedy}")
        return "\n\n".join([*paragraphs, *(fill(note, 88) for note in self.notes)])

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><p><b>{escape(finding.kind.capitalize())}:</b> {escape(finding.problem)}<br>"
            f"<i>Try:</i> {escape(finding.remedy)}</p></li>"
            for finding in self.findings
        )
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<div><p>{escape(self._headline)}</p><ol>{items}</ol>{notes}</div>"
