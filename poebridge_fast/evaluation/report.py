"""The result of one method on one task, and how results are shown and saved.

- Accuracy is the task's first metric, or what --metric names: a metric, a filter, or "metric,filter".
- Its 95% interval is Wilson's if each problem is right or wrong, and otherwise 1.96 standard errors each way.
- Tokens a round are those of one sequence. For the drafter alone, a round is one pass.
- Tokens a second include the prefills, and are for one process with its whole batch. On a GPU each method
  first decodes one batch off the clock, but a graph that is first needed later is captured on the clock.

The JSON file is rewritten after each method or point, so Ctrl-C loses only the one in progress. The files of
an earlier run are never overwritten.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..checks import naming
from .methods import Method

Z = 1.959964  # of a two-sided 95% interval


@dataclass(frozen=True)
class Result:
    method: Method
    problems: int
    metric: str
    right_or_wrong: bool  # every problem scored 0 or 1, so the score is a share of problems
    accuracy: float
    stderr: float | None
    tokens_per_round: float
    tokens_per_second: float  # of one process
    new_tokens: int
    scores: dict[str, Any]  # every figure that lm-eval gave

    @property
    def interval(self) -> tuple[float, float] | None:
        """95%. For a share it is Wilson's, which unlike the standard error does not vanish at 0 and 1."""
        if not self.right_or_wrong:
            error = self.stderr
            return None if error is None else (self.accuracy - Z * error, self.accuracy + Z * error)
        share, n = self.accuracy, self.problems
        centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
        half = Z * math.sqrt(share * (1 - share) / n + (Z / (2 * n)) ** 2) / (1 + Z**2 / n)
        return max(0.0, min(centre - half, share)), min(1.0, max(centre + half, share))


def table(results: Sequence[Result]) -> str:
    shares = all(result.right_or_wrong for result in results)
    target = next((result.accuracy for result in results if result.method.name == "target"), None)

    def score(value: float) -> str:
        return f"{100 * value:.1f}" if shares else f"{value:.4g}"

    columns = {
        "method": [r.method.label for r in results],
        "accuracy %" if shares else results[0].metric: [score(r.accuracy) for r in results],
        "95% interval": [" to ".join(map(score, r.interval or ())) for r in results],
        **({"% of target": [f"{100 * r.accuracy / target:.1f}" for r in results]} if target else {}),
        "tokens/round": [f"{r.tokens_per_round:.2f}" for r in results],
        "tokens/s": [f"{r.tokens_per_second:.0f}" for r in results],
    }
    return markdown(columns)


def markdown(columns: Mapping[str, Sequence[str]]) -> str:
    """Padded, so that it also reads well in a terminal. All columns but the first hold numbers."""
    padded: list[list[str]] = []
    for heading, cells in columns.items():
        width = max(map(len, (heading, *cells)))
        pad, rule = (str.rjust, ":".rjust(width, "-")) if padded else (str.ljust, "-" * width)
        padded.append([pad(heading, width), rule, *(pad(cell, width) for cell in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def save(path: Path, run: Mapping[str, Any], results: Sequence[Result]) -> None:
    rows = [{"label": r.method.label, **asdict(r), "interval": r.interval} for r in results]
    write_json(path, {**run, "results": rows})


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace `path` in one step, so that an interrupted run leaves whole results."""
    unfinished = path.with_name(f".{path.name}.partial")
    with naming(path):
        unfinished.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    unfinished.replace(path)
