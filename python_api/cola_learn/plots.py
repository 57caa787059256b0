"""Figures. They need matplotlib, which is imported on first use."""

from pathlib import Path
from typing import Any


def new_figure(path: Path, panels: int, rows: int = 1) -> tuple[Any, Any]:
    """A figure and its axes, `panels` to a row. Raises now whatever would keep it from being saved as `path` later."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise ModuleNotFoundError('plots need matplotlib: pip install "cola-kernels[learn]"') from None
    figure = Figure(figsize=(4.5 * panels, 3.4 * rows), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"cannot draw {path}: expected a name that ends in .png, .svg or .pdf")
    axes = figure.subplots(rows, panels, squeeze=False).ravel()
    for each in axes:
        each.grid(alpha=0.3)
    return figure, axes


class LearningCurve:
    """The training loss, and the held-out score, against epochs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.figure, self.axes = new_figure(path, 2)

    def draw(self, title: str, label: str, losses: list[list[float]], scores: list[list[float]]) -> None:
        """Each point is [epoch, value]."""
        for axes, name, points in zip(self.axes, ("training loss", label), (losses, scores), strict=True):
            if not points:
                continue
            epochs, values = zip(*points, strict=True)
            axes.plot(epochs, values, marker="." if len(points) < 50 else None)
            axes.set(xlabel="epoch", ylabel=name, yscale="log" if max(values) > 20 * min(values) > 0 else "linear")
        self.figure.suptitle(title)
        self.figure.savefig(self.path)
