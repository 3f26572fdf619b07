"""The table and the chart for a record of `bridge.py`.

Intervals are 95%, by resampling the problems. Differences and ratios pair each problem with itself.
"""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from poebridge_fast.evaluation.report import markdown

Rows = dict[str, dict[str, Any]]
EXACT, DEFAULT = "exact, fixed tree", "exact, default"
LINES = {
    "bridge, K=1": ("#1b6ca8", lambda label: label == EXACT or label.endswith("K=1")),
    "bridge, K=4": ("#e69f00", lambda label: label == EXACT or label.endswith("K=4")),
    "transformers' ensemble": ("#8a8a8a", lambda label: label.startswith("transformers")),
    DEFAULT: ("#2a9d4a", lambda label: label == DEFAULT),
}


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Any, divisors: Any = None) -> "Estimate":
        """Of the mean, or of the ratio of two sums."""
        top = np.asarray(values, dtype=float)
        bottom = np.ones_like(top) if divisors is None else np.asarray(divisors)
        picks = np.random.default_rng(0).integers(len(top), size=(4000, len(top)))
        low, high = np.quantile(top[picks].sum(1) / bottom[picks].sum(1), (0.025, 0.975))
        return cls(top.sum() / bottom.sum(), low, high)

    def shown(self, form: str) -> str:
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"


def _percent(rows: Rows, label: str) -> np.ndarray:
    """An exact way that was only timed has the accuracy of the one that was scored."""
    return 100 * np.array(rows[label]["right"] or rows[EXACT]["right"])


def table(rows: Rows) -> str:
    def scored(cell: Any) -> list[str]:
        return [cell(label, row) if row["right"] else "" for label, row in rows.items()]

    exact, default = _percent(rows, EXACT), rows[DEFAULT]["seconds"]
    columns = {
        "way": list(rows),
        "accuracy, %": scored(lambda label, _: Estimate.of(_percent(rows, label)).shown(".0f")),
        "against exact": scored(
            lambda label, _: (
                "" if label == EXACT else Estimate.of(_percent(rows, label) - exact).shown("+.0f")
            )
        ),
        "tokens": scored(lambda _, row: f"{np.mean(row['tokens']):.0f}"),
        "tokens a round": scored(
            lambda _, row: f"{sum(row['tokens']) / sum(row['rounds']):.2f}" if row["rounds"] else ""
        ),
        "seconds": [f"{np.mean(row['seconds']):.2f}" for row in rows.values()],
        "speed, against the default": [
            "" if label == DEFAULT else Estimate.of(default, row["seconds"]).shown(".2f")
            for label, row in rows.items()
        ],
    }
    return markdown(columns)


def chart(rows: Rows) -> Figure:
    figure = Figure(figsize=(8, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, (colour, holds) in LINES.items():
        labels = sorted(filter(holds, rows), key=lambda label: label.partition("w=")[2])
        x = np.array([Estimate.of(rows[label]["seconds"]) for label in labels]).T
        y = np.array([Estimate.of(_percent(rows, label)) for label in labels]).T
        errors = {"xerr": abs(x[1:] - x[0]), "yerr": abs(y[1:] - y[0])}
        axes.errorbar(x[0], y[0], **errors, color=colour, marker="o", elinewidth=0.5, label=name)
        for label, place in zip(labels, zip(x[0], y[0], strict=True), strict=True):
            if weight := label.partition("w=")[2].partition(",")[0]:
                axes.annotate(weight, place, (4, 4), textcoords="offset points", color=colour, fontsize=8)
    axes.set(xlabel="seconds for an answer (log scale)", ylabel="accuracy, %", xscale="log")
    axes.set_title("SmolLM2-1.7B with SmolLM2-135M; labels are w; bars are 95% intervals")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower center")
    return figure
