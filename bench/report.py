"""One table and one plot from the JSON results: `python -m bench.report`."""

import json
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .records import RESULTS

Rows = list[dict[str, Any]]
IMPLEMENTATIONS = {"poebridge_fast": "#1b6ca8", "torch.compile": "#e69f00", "eager PyTorch": "#999999"}
PARTS = {
    "drafter_pass_ms": ("drafter pass", "#1b6ca8"),
    "drafter_head_ms": ("drafter head", "#8ec5ea"),
    "target_pass_ms": ("target pass", "#e69f00"),
    "sampling_ms": ("sampling", "#c0392b"),
    "host_gap_ms": ("host gap", "#999999"),
}


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _by_case(rows: Rows) -> dict[str, dict[str, dict[str, Any]]]:
    cases: dict[str, dict[str, dict[str, Any]]] = {}
    for row in rows:
        cases.setdefault(row["case"], {})[row["implementation"]] = row
    return cases


def _setting(row: dict[str, Any]) -> str:
    words = [f"{row['drafter']} drafter", f"prefix {row['prefix']:,}"]
    words += [f"tree of {row['tree_size']}"] * (row["tree_size"] > 0)
    words += [f"batch {row['batch']}"] * (row["batch"] > 1)
    words += [f"kv_window {row['kv_window']}, lookahead {row['lookahead']}"] * (row["kv_window"] is not None)
    return ", ".join(words + [row["attention"]] * (row["attention"] != "auto"))


def sampling_table(rows: Rows) -> str:
    lines = []
    for case, found in _by_case(rows).items():
        times = [f"{found[name]['microseconds']:,.0f}" if name in found else "-" for name in IMPLEMENTATIONS]
        sweep = found.get("verify's sweep alone")
        share = f"{sweep['microseconds']:.1f} us, {sweep['share_of_copy_bandwidth']:.0%}" if sweep else "-"
        lines.append([case, *times, share])
    header = ["case", *(f"{name}, us" for name in IMPLEMENTATIONS), "verify's sweep, share of copy bandwidth"]
    return _table(header, lines)


def layers_table(rows: Rows) -> str:
    lines = [[row["case"], f"{row['microseconds']:,.0f}"] for row in rows]
    return _table(["128 rows after 400 tokens, in all of Qwen2.5-7B's layers", "us"], lines)


def rounds_table(rows: Rows) -> str:
    columns = {key: label for key, (label, _) in PARTS.items()}
    columns |= {"round_ms": "round", "floor_ms": "floor", "generate_ms": "generate()", "plain_ms": "plain"}
    columns |= {"break_even_generate": "break-even: generate()", "break_even_plain": "break-even: plain"}
    lines = [[_setting(row), *(f"{row[key]:.2f}" for key in columns)] for row in rows if "prefix" in row]
    text = [
        f"{row['draft']} with {row['target']}, tree_size {row['tree_size']}: "
        f"{row['tokens_per_round']:.1f} tokens a round, "
        f"{row['tokens_per_second']:.0f} tokens a second."
        for row in rows
        if "draft" in row
    ]
    units = "Milliseconds; for generate() and plain decoding, per token. Break-even is in tokens a round."
    return "\n\n".join([units, _table(["setting", *columns.values()], lines), *text])


def memory_table(rows: Rows) -> str:
    lines = [
        [f"{r['prompt']:,}", f"{r['caches_mb']:.0f}", f"{r['beyond_mb']:.0f}"] for r in rows if "prompt" in r
    ]
    text = [_table(["prompt", "caches, MB", "peak beyond weights and caches, MB"], lines)] if lines else []
    text += [
        f"Most MB held beyond the weights in each 25 of {row['calls']} calls of mixed sizes, with "
        f"{row['layers']} layers: {', '.join(map(str, row['most_held_mb_by_25_calls']))}."
        for row in rows
        if "calls" in row
    ]
    return "\n\n".join(text)


def plot_sampling(axes: Axes, rows: Rows) -> None:
    cases = dict(list(_by_case(rows).items())[:7])
    for j, (name, colour) in enumerate(IMPLEMENTATIONS.items()):
        bars = {
            i + 0.27 * (j - 1): f[name]["microseconds"] for i, f in enumerate(cases.values()) if name in f
        }
        if not bars:
            continue
        drawn = axes.barh(list(bars), list(bars.values()), 0.25, color=colour, label=name, log=True)
        axes.bar_label(drawn, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set(title="sampling for one round", xlabel="microseconds (log scale)")


def plot_rounds(axes: Axes, rows: Rows) -> None:
    rows = [row for row in rows if row.get("batch") == 1 and row["attention"] == "auto"]
    names, left = [_setting(row).replace(", ", "\n", 1) for row in rows], [0.0] * len(rows)
    for key, (label, colour) in PARTS.items():
        sizes = [max(row[key], 0) for row in rows]
        drawn = axes.barh(names, sizes, 0.6, left=left, color=colour, label=label)
        left = [a + b for a, b in zip(left, sizes, strict=True)]
    axes.bar_label(drawn, [f"{row['round_ms']:.1f}" for row in rows], padding=3, fontsize=8)
    axes.scatter([row["floor_ms"] for row in rows], names, 500, "black", marker="|", label="floor", zorder=3)
    axes.set(title="a whole round, batch 1", xlabel="milliseconds")


def main() -> None:
    tables = {
        "sampling": sampling_table,
        "layers": layers_table,
        "rounds": rounds_table,
        "memory": memory_table,
    }
    sections = [
        "# Benchmark results\n\nWritten by `python -m bench.report` from the JSON files here.",
        "![The main figures below](speed.png)",
    ]
    plotted: dict[str, Any] = {}
    for kind, table in tables.items():
        for path in sorted(RESULTS.glob(f"{kind}-*.json"), key=lambda p: (p.stem.endswith("-cpu"), p)):
            found = json.loads(path.read_text())
            versions = ", ".join(
                f"{name} {version}" for name, version in found["versions"].items() if version
            )
            speed, flops = found["copy_bytes_per_second"] / 1e9, found["flops"] / 1e12
            ceilings = f"{speed:,.0f} GB/s copying, {flops:.3g} TFLOP/s"
            sections += [f"## {kind.capitalize()}: {found['device']}", f"{versions}. Measured: {ceilings}."]
            sections.append(table(found["rows"]))
            if "checkpoints" in path.name:
                continue
            if kind in plotted and plotted[kind]["device"] == found["device"]:  # another pair's rounds
                plotted[kind]["rows"] += found["rows"]
            elif kind not in plotted or "H100" in found["device"]:
                plotted[kind] = found
    (RESULTS / "README.md").write_text("\n\n".join(sections) + "\n")

    plots = {"sampling": plot_sampling, "rounds": plot_rounds}
    kinds = [kind for kind in plots if kind in plotted]
    figure = Figure(figsize=(6.2 * max(1, len(kinds)), 4.4), layout="constrained")
    for index, kind in enumerate(kinds, 1):
        axes = figure.add_subplot(1, len(kinds), index)
        plots[kind](axes, plotted[kind]["rows"])
        axes.set_title(f"{axes.get_title()} ({plotted[kind]['device']})", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False, markerscale=0.5)
    figure.savefig(RESULTS / "speed.png", dpi=110)
    print(f"Wrote README.md and speed.png in {RESULTS}")


if __name__ == "__main__":
    main()
