"""Helpers shared by the plots. Matplotlib is imported only when a figure is created."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def create_panel_grid(
    rows: int, columns: int, size: tuple[float, float], **sharing: Any
) -> tuple[Figure, Any]:
    """Create a figure with a two-dimensional array of axes, each about `size` inches."""
    from matplotlib import pyplot

    inches = (size[0] * columns + 0.8, size[1] * rows + 0.6)
    return pyplot.subplots(
        rows, columns, figsize=inches, squeeze=False, layout="constrained", **sharing
    )


def escape_text(value: Any) -> str:
    """Escape dollar signs, between which matplotlib would typeset mathematics."""
    return str(value).replace("$", r"\$")
