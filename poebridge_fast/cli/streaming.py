"""New text on stdout, as it comes."""

import sys
from typing import Any

from ..chat.completion import Completion
from ..checks import naming
from .terminal import printable


class PlainStreamer:
    """Pass one as `streamer=`."""

    def __init__(self, completion: Completion) -> None:
        self._completion, self._shown = completion, 0

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt comes first, as [1, length]
            self._completion.add(int(ids))
            self._show(self._completion.settled())

    def end(self) -> None:
        self._completion.close()
        text = self._completion.text
        self._show(len(text))
        if text and not text.endswith("\n"):
            print(flush=True)

    def _show(self, end: int) -> None:
        if end > self._shown:
            with naming("standard output"):
                print(
                    printable(self._completion.text[self._shown : end], sys.stdout.encoding),
                    end="",
                    flush=True,
                )
            self._shown = end
