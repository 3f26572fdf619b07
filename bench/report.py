"""One table and one plot from the JSON results: `python -m bench.report`."""

import json
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .records import RESULTS
from .workloads import PAIRS, TOKENS_A_ROUND

Rows = list[dict[str, Any]]
IMPLEMENTATIONS = {"poebridge_fast": "#1b6ca8", "torch.compile": "#e69f00", "eager PyTorch": "#999999"}
PARTS = {
    "drafter_ms": ("drafter", "#1b6ca8"),
    "target_ms": ("target", "#e69f00"),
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
    method = f"tree of {row['tree_size']}" if row.get("tree_size") else "windows"
    if row.get("busy"):
        return f"{row['pair']}: {row['busy']} of {row['batch']} slots busy"
    words = [row.get("peer") or ("plain decoding" if row["plain"] else method)]
    words += ["the lookup in its place"] * row.get("lookup", False)
    words += [f"{row.get('quantize')} target"] * bool(row.get("quantize"))
    words += ["FP8 drafter"] * row.get("fp8", False)
    words += [f"prefix {row['prefix']:,}"] * (row["prefix"] != 400)
    words += [f"batch {row.get('batch')}"] * (row.get("batch", 1) > 1)
    if row.get("kv_window") is not None:
        words += [f"kv_window {row['kv_window']}, lookahead {row['lookahead']}"]
    return f"{row['pair']}: {', '.join(words)}"


def counts_table(rows: Rows) -> str:
    launches = {"graph_launches": "graph launches", "host_reads": "host reads", "matmuls": "matmuls"}
    launches |= {"triton_kernels": "Triton kernels", "other_operators": "other operators"}
    moved = {"matmul_bytes": "matmuls, MB", "attention_bytes": "attention, MB"}
    moved |= {"state_bytes": "states, MB", "sweep_bytes": "sweeps, MB"}
    lines = [
        [_setting(r), "yes" if r["queued_early"] else "no", *(str(r[key]) for key in launches)]
        + [f"{r.get(key, 0) / 1e6:,.0f}" for key in moved]
        for r in rows
    ]
    return _table(["round", "queued early", *launches.values(), *moved.values()], lines)


def tune_table(rows: Rows) -> str:
    lines = [[r["choice"], str(r["present"]), str(r["winner"]), listed(r["microseconds"])] for r in rows]
    return _table(["choice", "value in this run", "winner", "us"], lines)


def listed(microseconds: dict[Any, float | None]) -> str:
    return ", ".join(f"{v}: {'too large' if us is None else f'{us:,.1f}'}" for v, us in microseconds.items())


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


def matmuls_table(rows: Rows) -> str:
    lines = [
        [
            r["weight"],
            r["format"],
            str(r["rows"]),
            f"{r['microseconds']:,.1f}",
            f"{r['cublas_microseconds']:,.1f}",
            f"{r['share_of_copy_bandwidth']:.0%}",
        ]
        for r in rows
    ]
    header = ["Qwen3-8B's weight", "format", "rows", "us", "cuBLAS on floats, us", "share of copy bandwidth"]
    return _table(header, lines)


def rounds_table(rows: Rows) -> str:
    columns = {"round_ms": "round", "floor_ms": "floor"} | {key: label for key, (label, _) in PARTS.items()}
    timed = [row for row in rows if "round_ms" in row]
    lines = [[_setting(row), *(f"{row[key]:.2f}" if key in row else "-" for key in columns)] for row in timed]
    text = [
        f"{row['pair']}, tree_size {row['tree_size']}: {row['tokens_per_round']:.1f} tokens a round, "
        f"{row['tokens_per_second']:.0f} tokens a second."
        for row in rows
        if "tokens_per_round" in row
    ]
    text += [
        f"A projection, at the {TOKENS_A_ROUND[128]} tokens a round that CAST publishes for GSM8K: "
        f"{1e3 * TOKENS_A_ROUND[128] / row['round_ms']:,.0f} tokens a second for {_setting(row)}."
        for row in timed
        if row["pair"] == PAIRS["block"] and row.get("tree_size") == 128
    ]
    return "\n\n".join([_table(["ms a round", *columns.values()], lines), *text])


def memory_table(rows: Rows) -> str:
    sizes = {"batch": "batch", "prompt": "prompt", "caches_mb": "caches, MB"}
    sizes |= {"beyond_mb": "peak beyond weights and caches, MB", "peak_mb": "peak in all, MB"}
    lines = [[r["pair"], *(f"{r[key]:,.0f}" for key in sizes)] for r in rows if "prompt" in r]
    text = [_table(["pair", *sizes.values()], lines)] if lines else []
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
    rows = [row for row in rows if "floor_ms" in row and row["batch"] == 1][:7]
    names, left = [_setting(row).replace(": ", "\n") for row in rows], [0.0] * len(rows)
    for key, (label, colour) in PARTS.items():
        sizes = [max(row[key], 0) for row in rows]
        drawn = axes.barh(names, sizes, 0.6, left=left, color=colour, label=label)
        left = [a + b for a, b in zip(left, sizes, strict=True)]
    axes.bar_label(drawn, [f"{row['round_ms']:.1f}" for row in rows], padding=3, fontsize=8)
    axes.scatter([row["floor_ms"] for row in rows], names, 500, "black", marker="|", label="floor", zorder=3)
    axes.set(title="a whole round, batch 1", xlabel="milliseconds")


def _about(found: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items() if version)
    speed, flops = found["copy_bytes_per_second"] / 1e9, found["flops"] / 1e12
    text = f"{versions}. Measured: {speed:,.0f} GB/s copying, {flops:.3g} TFLOP/s."
    text += " **At toy size, whatever the rows are called.**" * found.get("toy", False)
    if mhz := [row["clocks"]["sm_mhz"] for row in found["rows"] if row.get("clocks", {}).get("sm_mhz")]:
        text += f" SM clock: {min(mhz):,} to {max(mhz):,} MHz."
    return text + " **This GPU was throttled, so its timings say nothing of the code.**" * bool(
        found.get("throttled")
    )


def _skipped(row: dict[str, Any]) -> str:
    what = (
        _setting(row)
        if "prefix" in row
        else ", ".join(f"{k} {v}" for k, v in row.items() if k not in ("skipped", "clocks"))
    )
    return f"Skipped, since {row['skipped']}: {what}."


def main() -> None:
    tables = {"rounds": rounds_table, "sampling": sampling_table, "layers": layers_table}
    tables |= {"matmuls": matmuls_table, "memory": memory_table, "tune": tune_table}
    sections = [
        "# Benchmark results\n\nWritten by `python -m bench.report` from the JSON files here.",
        "![The main figures below](speed.png)",
    ]
    plotted: dict[str, Any] = {}
    for kind, table in tables.items():
        for path in sorted(
            RESULTS.glob(f"{kind}-*.json"), key=lambda p: (p.stem.endswith("-cpu"), "-more-" in p.stem, p)
        ):
            found = json.loads(path.read_text())
            skipped, rows = (
                [_skipped(row) for row in found["rows"] if "skipped" in row],
                [row for row in found["rows"] if "skipped" not in row],
            )
            sections += [
                f"## {kind.capitalize()}{', more' * ('-more-' in path.stem)}: {found['device']}",
                _about(found),
                table(rows),
                *skipped,
            ]
            if rows and not found.get("throttled") and "checkpoints" not in path.name:
                plotted.setdefault(kind, found | {"rows": rows})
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
    print(f"Wrote README.md and speed.png in {RESULTS}, from the JSON files there")


if __name__ == "__main__":
    main()
