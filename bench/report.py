"""Tables and plots, as the performance page shows them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#1f6feb", "#9aa4af"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |".replace("|  ", "| "))
    print(flush=True)


def save(figure: Figure, path: Path) -> None:
    """With text as text, and nothing that differs between two runs of the same figures."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradwire"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )


@dataclass(frozen=True)
class Bar:
    panel: str
    label: str
    value: float
    is_ours: bool


def plot_bars(bars: Sequence[Bar], unit: str, path: Path) -> None:
    panels: dict[str, list[Bar]] = {}
    for bar in bars:
        panels.setdefault(bar.panel, []).append(bar)
    heights = [len(panel) for panel in panels.values()]
    figure = Figure((7, 0.2 * sum(heights) + 0.36 * len(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, panel) in zip(grid, panels.items(), strict=True):
        colours = [OURS if bar.is_ours else THEIRS for bar in panel]
        drawn = axes.barh([bar.label for bar in panel], [bar.value for bar in panel], color=colours)
        axes.bar_label(drawn, fmt=lambda value: f"{value:.{2 * (value < 20)}f}", padding=3, size=8)
        axes.set_title(title, loc="left", size=9, weight="bold", pad=2)
        axes.invert_yaxis()
        axes.margins(x=0.08)
        axes.set_xticks([])
        axes.tick_params(labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    figure.supxlabel(unit, size=9)
    save(figure, path)


def plot_spans(lanes: dict[str, list[tuple[float, float]]], unit: str, path: Path) -> None:
    """Each span is a start and a length."""
    figure = Figure((7, 0.22 * len(lanes) + 0.6), layout="constrained")
    axes = figure.subplots()
    for row, spans in enumerate(lanes.values()):
        axes.broken_barh(spans, (row - 0.35, 0.7), color=OURS, linewidth=0.3)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.invert_yaxis()
    axes.set_xlabel(unit, size=9)
    axes.tick_params(labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    save(figure, path)


@dataclass(frozen=True)
class Curve:
    panel: str
    label: str
    points: Sequence[tuple[float, float]]
    is_ours: bool


def plot_curves(curves: Sequence[Curve], x_unit: str, y_unit: str, path: Path) -> None:
    titles = list(dict.fromkeys(curve.panel for curve in curves))
    figure = Figure((7, 2.8), layout="constrained")
    (row,) = figure.subplots(1, len(titles), squeeze=False, sharex=True, sharey=True)
    for axes, title in zip(row, titles, strict=True):
        styles = itertools.cycle([":", "-", "--"])
        for curve in (each for each in curves if each.panel == title):
            xs, ys = [x for x, _ in curve.points], [y for _, y in curve.points]
            style, colour = (next(styles), OURS) if curve.is_ours else ("-", THEIRS)
            axes.plot(xs, ys, style, color=colour, label=curve.label)
        axes.set_title(title, loc="left", size=9, weight="bold", pad=2)
        axes.set_xlabel(x_unit, size=9)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel(y_unit, size=9)
    row[0].legend(fontsize=8, frameon=False)
    save(figure, path)
