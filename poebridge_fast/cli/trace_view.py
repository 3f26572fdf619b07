"""The trace on stdout: a block for each round, a line for each candidate.

Colour only repeats what the characters say. Tokens enter as `Text`, so they are never read as markup.

- A round's heading gives the tokens that it added, and the effective sample size of its weights. That runs
  from 1, if one candidate has all the weight, to K, if all are equal. It is 0 if none has any weight.
- `temp`, `weight` and `kept` are a candidate's temperature, its share of the weight, and its accepted tokens.
- Kept tokens are green, and the discarded rest of a draft is grey. A terminal cuts that rest to fit the line,
  whereas a pipe gets all of it.
- Brackets hold the first rejected token and its correction. On a tree they hold only the walk's last draw.
- `>` marks the winner. It is drawn in proportion to the weights, so it need not be the heaviest.

Colour is off in a pipe and under NO_COLOR.
"""

from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..results import Candidate, Round
from .terminal import printable

# Text and background are both set, so they read on light and dark terminals. Two greens tell tokens apart.
KEPT = ("#005f00 on #d7ffd7", "#005f00 on #afffaf")
REJECTED = "#875f00 on #ffffd7"
CORRECTION = "bold #870000 on #ffd7af"
DISCARDED = "#8a8a8a"
WINNER = "bold #00005f on #afd7ff"
_LABELS = "  temp  weight  kept  "
_CONTEXT = 8  # earlier tokens that can change how one decodes


class TraceView:
    """Pass one as `trace=`."""

    def __init__(self, tokenizer: Any, prompt: list[int], console: Console | None = None) -> None:
        self._tokenizer, self._ids = tokenizer, list(prompt)
        self._console = console or Console()
        self._arrow = "->" if self._console.options.ascii_only else "→"

    def __call__(self, record: Round) -> None:
        if record.index == 0:
            self._show(self._legend(record))
        self._show(Text())
        self._show(
            Text.assemble(
                (f"round {record.index + 1}", "bold"),
                f": {record.delivered} new tokens ({record.position + record.delivered} in all), "
                f"effective sample size {record.effective_sample_size:.2f} of {len(record.candidates)}",
            )
        )
        for k, candidate in enumerate(record.candidates):
            self._show_candidate(candidate, k == record.winner)
        winner = record.candidates[record.winner]
        chunk = winner.draft[: winner.kept] + ([] if winner.correction is None else [winner.correction])
        self._ids += chunk[: record.delivered]

    def _legend(self, first: Round) -> Text:
        # A walk on a tree rejects nothing: it ends on a draw that no node holds.
        on_tree = all(c.correction is not None and c.kept == len(c.draft) for c in first.candidates)
        ending = [
            ("[rejected", REJECTED),
            (f"{self._arrow}correction]", CORRECTION),
            ("discarded", DISCARDED),
        ]
        if on_tree:
            ending = [(f"[{self._arrow}last draw]", CORRECTION)]
        return Text.assemble(_LABELS, ("kept", KEPT[0]), *ending, "   ", ("> winner", WINNER))

    def _show_candidate(self, candidate: Candidate, won: bool) -> None:
        kept = candidate.kept
        figures = f"{'>' if won else ' '} {candidate.temperature:4.2f}  {candidate.weight:6.3f}  {kept:4}"
        label = Text.assemble((figures, WINNER if won else ""), "  ")
        pieces = self._pieces(candidate.draft)
        line = Text.assemble(*((piece, KEPT[i % 2]) for i, piece in enumerate(pieces[:kept])))
        rest = pieces[kept:]
        if candidate.correction is not None:
            correction = self._pieces([*candidate.draft[:kept], candidate.correction])[-1]
            opening = (f"[{rest.pop(0)}", REJECTED) if rest else ("[", CORRECTION)
            line.append(*opening).append(f"{self._arrow}{correction}]", CORRECTION)
        discarded = Text("".join(rest), DISCARDED)
        if not self._console.is_terminal:  # a file gets the whole draft, on one line
            self._show(label + line + discarded)
            return
        # On a screen a long chunk folds, and the discarded tail gets what is left of the line.
        room = self._console.width - label.cell_len - line.cell_len
        if discarded.cell_len > room:
            discarded.truncate(max(room - 3, 0))
            discarded.append("...")
        grid = Table.grid()
        grid.add_column(width=label.cell_len, no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(label, line + discarded)
        self._show(grid)

    def _pieces(self, ids: list[int]) -> list[str]:
        """The text of each token. A character that spans tokens goes to the last of them."""
        context = self._ids[-_CONTEXT:]
        shown, pieces = len(self._decode(context).rstrip("\ufffd")), []
        for end in range(1, len(ids) + 1):
            text = self._decode(context + ids[:end])
            text = text if end == len(ids) else text.rstrip("\ufffd")
            piece = printable(text[shown:], self._console.encoding)
            pieces.append(piece.replace("\n", "\\n").replace("\t", "\\t"))
            shown = max(shown, len(text))
        return pieces

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _show(self, content: RenderableType) -> None:
        # Written here, since rich answers a closed pipe by ending the process.
        with self._console.capture() as captured:
            self._console.print(content, soft_wrap=not self._console.is_terminal)
        print(captured.get(), end="", file=self._console.file, flush=True)
