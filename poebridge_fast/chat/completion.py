"""New tokens as text. A stream, a stop string and an answers file all read through it, so they agree."""

from collections.abc import Sequence
from typing import Any

from .scanner import begun


class Completion:
    """One sequence's new text, up to its end token or its first stop string.

    `context` holds the ids of a text that this one continues. A token's text can depend on what comes before
    it: SentencePiece drops the space of a first word. Special tokens have no text, except for the `tags`.

    The tokenizers library's `DecodeStream` cannot serve: it raises when a stray byte follows a newline.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_ids: Sequence[int],
        stops: Sequence[str] = (),
        context: Sequence[int] = (),
        tags: Sequence[str] = (),
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Special tokens never reach the text, so a stop string that names one is an end token.
        added = tokenizer.get_added_vocab() if stops or tags else {}
        self._stop_tokens = {added[stop]: stop for stop in stops if stop in added}
        self.end_ids = {*end_ids, *self._stop_tokens}
        # One that holds more is looked for in `_spelt`, which is the text with those tokens written out.
        longer = [stop for stop in stops if stop not in added]
        joined = "\0".join(longer)
        self._spellings = {token: spelling for spelling, token in added.items() if spelling in joined}
        self._spelt_stops = [stop for stop in longer if any(x in stop for x in self._spellings.values())]
        self._spelt = ""  # only the end that may begin such a stop string
        self._places: list[int] = []  # in `text`, for each character of `_spelt`
        self._tags = {added[tag]: tag for tag in tags if tag in added}
        self._context = list(context)
        self._pending: list[int] = []  # tokens that have not yet made a whole character
        self.text, self.tokens, self.stopped = "", 0, False
        self.stop: str | None = None  # the stop string that has ended it

    def add(self, token: int) -> None:
        if self.stopped:  # the rest is padding
            return
        self.tokens, self.stop = self.tokens + 1, self._stop_tokens.get(token)
        if token in self._spellings and token not in self._tags and not self._decode([token]):
            self.close()
            self._spell(spelling := self._spellings[token], [len(self.text)] * len(spelling))
            self.stopped |= token in self.end_ids
        elif token in self.end_ids:
            self.close()
            self.stopped = True
        elif token in self._tags:
            self.close()
            if not self.stopped:
                self._append(self._tags[token])
        else:
            self._pending.append(token)
            if (piece := self._piece()) and not piece.endswith("\ufffd"):
                self._append(piece)

    def close(self) -> None:
        """No more tokens will come, so half a character stays as it is."""
        if self._pending:
            self._append(self._piece())

    def settled(self) -> int:
        """How much of `text` no later token can turn into a stop string."""
        return min([len(self.text) - begun(self.text, self._stops), *self._places[:1]])

    def _append(self, piece: str) -> None:
        searched = len(self.text)
        self.text += piece
        self._context, self._pending = self._pending, []
        places = ((self.text.find(stop, max(searched - len(stop), 0)), stop) for stop in self._stops)
        if found := [each for each in places if each[0] >= 0]:
            self._stop(*min(found))
        self._spell(piece, range(searched, searched + len(piece)))

    def _spell(self, piece: str, places: Sequence[int]) -> None:
        spelt, places = self._spelt + piece, [*self._places, *places]
        if found := [(places[spelt.find(stop)], stop) for stop in self._spelt_stops if stop in spelt]:
            self._stop(*min(found))
        start = len(spelt) - begun(spelt, self._spelt_stops)
        self._spelt, self._places = spelt[start:], places[start:]

    def _stop(self, place: int, stop: str) -> None:
        self.text, self.stopped, self.stop = self.text[:place], True, stop

    def _piece(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # Under byte fallback, one stray byte spoils the whole characters before it too.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
