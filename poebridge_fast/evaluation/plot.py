"""Accuracy against speed, with the baselines marked."""

import itertools
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .report import Result

SPEEDS = {"tokens_per_round": "tokens per round", "tokens_per_second": "tokens per second"}
COLOURS = [
    colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2)) if i not in (14, 15)
]  # no grey
MARKERS = "os^Dv<>ph"
BASELINE_MARKERS = {"target": "*", "drafter": "X", "speculative": "P"}
AXES = {"w": "mixture weight w", "K": "candidates K", "W": "window W", "tree": "tree size; 0 is windows"}

Line = list[tuple[str, Result]]  # each result with its value of the setting that runs along the line


def figure(results: Sequence[Result], title: str) -> Figure:
    """Accuracy against the setting with the most values, and against each measure of speed.

    That setting runs along each line and picks the marker. The other settings pick the colour. Nothing is
    written beside a point, since good settings crowd together.
    """
    first_of_name = {result.method.name: result for result in reversed(results)}
    baselines = [first_of_name[name] for name in BASELINE_MARKERS if name in first_of_name]
    running, values, lines = _arrange([result for result in results if result not in baselines])
    markers = dict(zip(values, itertools.cycle(MARKERS)))
    scale = 100 if all(result.right_or_wrong for result in results) else 1

    canvas = Figure(figsize=(12.5, 4.2), dpi=110, layout="constrained")
    panels = canvas.subplots(1, 3, sharey=True)
    for number, (colour, line) in enumerate(zip(itertools.cycle(COLOURS), lines.values())):
        apart = 0.3 * ((number + 0.5) / len(lines) - 0.5)  # keeps the lines' intervals from hiding each other
        places = [values.index(value) + apart for value, _ in line]
        speeds = ([getattr(result, speed) for _, result in line] for speed in SPEEDS)
        for panel, xs in zip(panels, (places, *speeds), strict=True):
            panel.plot(xs, [scale * result.accuracy for _, result in line], color=colour, linewidth=1.2)
            for x, (value, result) in zip(xs, line, strict=True):
                _point(panel, x, result, scale, color=colour, marker=markers[value], markersize=6)
    for panel, speed in zip(panels[1:], SPEEDS, strict=True):
        for baseline in baselines:
            marker = BASELINE_MARKERS[baseline.method.name]
            _point(
                panel, getattr(baseline, speed), baseline, scale, color="black", marker=marker, markersize=10
            )

    panels[0].set_xticks(range(len(values)), [value.partition("=")[2] for value in values])
    panels[0].set_ylabel(f"{'accuracy in %' if scale == 100 else results[0].metric}, with 95% interval")
    for panel, label in zip(panels, (AXES[running], *SPEEDS.values()), strict=True):
        if target := first_of_name.get("target"):
            panel.axhline(scale * target.accuracy, color="black", linestyle=":", linewidth=1, zorder=1)
        panel.set_xlabel(label)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)

    keys = [_key(b.method.label, "black", BASELINE_MARKERS[b.method.name], size=9) for b in baselines]
    keys += [
        Line2D([], [], label=label, color=colour) for colour, label in zip(itertools.cycle(COLOURS), lines)
    ]
    keys += [_key(value, "grey", marker, size=6) for value, marker in markers.items()]
    canvas.legend(handles=keys, loc="outside right center", frameon=False, ncols=1 + len(keys) // 18)
    canvas.suptitle(title, x=0.01, horizontalalignment="left", parse_math=False)
    return canvas


def _arrange(points: Sequence[Result]) -> tuple[str, list[str], dict[str, Line]]:
    """The setting that runs along the lines, its values, and the lines by label."""
    windows = {"tree": "tree=0"} if any(point.method.options.tree_size for point in points) else {}
    each = [(windows | point.method.settings, point) for point in points]
    values: dict[str, dict[str, None]] = {name: {} for name in AXES}
    for settings, _ in each:
        for name, value in settings.items():
            values.setdefault(name, {})[value] = None
    running = max(AXES, key=lambda name: len(values[name]))
    shown = [name for name in values if name != running and (name in AXES or len(values[name]) > 1)]

    def label(settings: dict[str, str]) -> str:
        return " ".join(settings[name] for name in shown if name in settings)

    lines: dict[str, Line] = {}
    for settings, point in each:
        lines.setdefault(label(settings), []).append((settings[running], point))
    # One candidate has no ladder or selection, so the lines that differ in those all begin at its point.
    for shared in list(lines):
        branches = [other for other in lines if other.startswith(f"{shared} ")]
        for branch in branches:
            lines[branch] = lines[shared] + lines[branch]
        if branches:
            del lines[shared]
    return running, list(values[running]), lines


def _point(panel: Axes, x: float, result: Result, scale: int, **style: Any) -> None:
    if result.interval is not None:
        low, high = result.interval
        panel.vlines(x, scale * low, scale * high, color=style["color"], linewidth=1, alpha=0.45)
    panel.plot(x, scale * result.accuracy, markeredgecolor="white", markeredgewidth=0.4, zorder=3, **style)


def _key(label: str, colour: str, marker: str, size: int) -> Line2D:
    return Line2D([], [], label=label, color=colour, marker=marker, markersize=size, linestyle="none")
