"""The tables and the chart for a record of `speed.py`."""

from statistics import mean, median
from typing import Any

from matplotlib.figure import Figure

from poebridge_fast.evaluation.report import markdown

from ..prompts import TOPICS
from .llama_cpp import their_type

Record = dict[str, Any]


def _rows(record: Record, kind: str, test: str, topic: str | None = None) -> list[Record]:
    rows = (row for row in record["rows"] if (row["format"], row["test"]) == (kind, test))
    return [row for row in rows if topic in (None, row.get("topic"))]


def _rate(rows: list[Record], key: str) -> float:
    return sum(row[key][0] for row in rows) / sum(row[key][1] for row in rows)


def _their_best(rows: list[Record]) -> float:
    """With its drafter or without, whichever is faster on each prompt."""
    seconds = (
        row["ours_drafted"][0] / max(_rate([row], f"theirs_{way}") for way in ("plain", "drafted"))
        for row in rows
    )
    return sum(row["ours_drafted"][0] for row in rows) / sum(seconds)


def _against(ours: float, theirs: float) -> str:
    return f"{ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}x"


def _column(record: Record, kind: str) -> dict[str, str]:
    def drafted(rows: list[Record]) -> str:
        return _against(_rate(rows, "ours_drafted"), _their_best(rows)) if rows else ""

    def alone(rows: list[Record], way: str) -> str:
        return _against(_rate(rows, f"ours_{way}"), _rate(rows, f"theirs_{way}")) if rows else ""

    greedy, long, about = _rows(record, kind, "greedy"), _rows(record, kind, "long"), record["formats"][kind]
    bandwidth, sides = mean(row["bandwidth"] for row in greedy), ("ours", "theirs")
    shares = (_rate(greedy, f"{side}_plain") * about[f"{side}_bytes"] / bandwidth for side in sides)
    tokens, rounds = sum(r["ours_drafted"][0] for r in greedy), sum(r["rounds"] for r in greedy)
    ratios = sorted(_rate([row], "ours_drafted") / _their_best([row]) for row in greedy)
    return {
        "with the drafter" if record["has_drafter"] else "with the lookup": drafted(greedy),
        "... least, median and greatest ratio": f"{ratios[0]:.2f}, {median(ratios):.2f}, {ratios[-1]:.2f}",
        **{f"... on {topic}": drafted(_rows(record, kind, "greedy", topic)) for topic in TOPICS},
        "... at temperature 0.7, top-p 0.95": drafted(_rows(record, kind, "sampled")),
        "... after 4,000 tokens": drafted(long),
        "plain decoding": alone(greedy, "plain"),
        "... after 4,000 tokens, plain": alone(long, "plain"),
        "prefill of 256 tokens": alone(_rows(record, kind, "prefill"), "prefill"),
        "plain decoding's share of the bandwidth": " / ".join(f"{share:.0%}" for share in shares),
        "the bandwidth, GB/s": f"{bandwidth / 1e9:.0f}",
        "our tokens a round": f"{tokens / rounds:.2f}",
    }


def tables(record: Record) -> str:
    columns = {f"{kind} / {their_type(kind)}": _column(record, kind) for kind in record["formats"]}
    labels = {"tokens a second: ours / llama.cpp's": list(next(iter(columns.values())))}
    return markdown(labels | {heading: list(column.values()) for heading, column in columns.items()})


def chart(record: Record) -> Figure:
    groups = {kind: _rows(record, kind, "greedy") for kind in record["formats"]}
    bars = {
        "llama.cpp, plain": ("#c9c9c9", [_rate(rows, "theirs_plain") for rows in groups.values()]),
        "llama.cpp, at its best": ("#8a8a8a", [_their_best(rows) for rows in groups.values()]),
        "poebridge_fast, plain": ("#8fc1e3", [_rate(rows, "ours_plain") for rows in groups.values()]),
        "poebridge_fast, with the drafter": (
            "#1b6ca8",
            [_rate(rows, "ours_drafted") for rows in groups.values()],
        ),
    }
    figure = Figure(figsize=(8, 3.6), dpi=110, layout="constrained")
    axes, machine = figure.subplots(), record["environment"]
    for place, (label, (colour, rates)) in enumerate(bars.items()):
        places = [group + (place - 1.5) / 5 for group in range(len(groups))]
        axes.bar_label(axes.bar(places, rates, 0.19, color=colour, label=label), fmt="%.1f")
    axes.set_xticks(range(len(groups)), [f"{kind} / {their_type(kind)}" for kind in groups])
    cpu = f"{machine['device']}, {record['instruction_set']}, {machine['threads']} threads"
    title = f"SmolLM2-1.7B, greedy ({cpu})"
    axes.set(ylabel="tokens a second after the prefill", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    return figure
