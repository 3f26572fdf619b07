"""The output file: a line of JSON for each answered prompt, only ever appended to.

Every later release must resume from these files: docs/prompt-files.md gives the format.

One process writes an answer once all before it are written, or when an error or Ctrl-C ends the run.
`--output -` writes to standard output, where nothing can be resumed.
"""

import codecs
import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ..checks import naming
from .cells import parsed
from .prompts import FilePrompt
from .records import STANDARD_STREAM

# JSON allows these raw, but terminals obey some, and some readers end a line at others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class Answers:
    """The answers that an output holds. One that is no file, such as a pipe, starts with none."""

    def __init__(self, file: BinaryIO, name: str, prompts: list[FilePrompt], is_file: bool = True) -> None:
        self._file, self.name, self._prompts, self.is_file = file, name, prompts, is_file
        self.done: set[int] = set()
        self.made_by: dict[int, dict[str, Any]] = {}  # what made each earlier answer
        # What a crash left at the end. Only an added answer mends it, so a refusal changes nothing.
        self._torn_at: int | None = None
        self._lacks_newline = False
        if is_file:
            self._resume()

    def add(self, answers: Mapping[int, Mapping[str, Any]]) -> None:
        """Store each answer's fields, by its prompt's index."""
        lines = b"".join(self._line(index, fields) for index, fields in answers.items())
        with naming(self.name):
            if self._torn_at is not None:
                self._file.truncate(self._torn_at)
            self._file.write(b"\n" * self._lacks_newline + lines)
            self._torn_at, self._lacks_newline = None, False
            self._file.flush()
            if self.is_file:
                os.fsync(self._file.fileno())
        self.done.update(answers)

    def _head(self, index: int) -> dict[str, Any]:
        """Every release begins a line with these, in this order: that is how a torn one is known."""
        prompt = self._prompts[index]
        return {"index": index, prompt.key: prompt.content, "completion": ""}

    def _line(self, index: int, fields: Mapping[str, Any]) -> bytes:
        own_id = self._prompts[index].id
        return _encode({**self._head(index), **({} if own_id is None else {"id": own_id}), **fields})

    def _resume(self) -> None:
        """Every line must be an answer to these prompts."""
        self._file.seek(0)
        line, shared = b"\n", functools.cache(json.loads)  # most answers were made alike
        for number, line in enumerate(self._file, 1):
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                record = json.loads(text.decode())
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and self._is_torn(text):
                    self._torn_at = self._file.tell() - len(line)
                    return
                record = None
            self.done.add(index := self._index_of(record, number))
            made_by = {
                name: x
                for name in ("models", "settings", "flags", "digests")
                if isinstance(x := record.get(name), dict)
            }
            if "models" in made_by and "settings" in made_by:
                made_by["format"] = record.get("format")
                self.made_by[index] = shared(json.dumps(made_by))
        self._lacks_newline = not line.endswith(b"\n")

    def _is_torn(self, text: bytes) -> bool:
        """Whether `text` is the start of a line that a run on these prompts could have been writing."""
        heads = (_encode(self._head(index)).removesuffix(b'"}\n') for index in range(len(self._prompts)))
        return any(head.startswith(text) or text.startswith(head) for head in heads)

    def _index_of(self, record: object, number: int) -> int:
        fields = record if isinstance(record, dict) else {}
        index = fields.get("index")
        if type(index) is not int or not isinstance(fields.get("completion"), str):
            problem = "is not an answer from poebridge generate"
        elif not 0 <= index < len(self._prompts):
            problem = (
                f"belongs to other input: it answers prompt {index}, and the last is {len(self._prompts) - 1}"
            )
        elif not _is_answer_to(self._prompts[index], fields):
            problem = f"belongs to other input: its prompt is not that of {self._prompts[index].origin}"
        elif "models" in fields and fields.get("id") not in (None, self._prompts[index].id):
            problem = f"belongs to other input: its id is not that of {self._prompts[index].origin}"
        else:
            return index
        raise ValueError(f"{self.name} line {number} {problem}. The file is unchanged; name another --output")


def _encode(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def _is_answer_to(prompt: FilePrompt, fields: dict[str, Any]) -> bool:
    later = fields.get("later_turns")
    asked = (
        [turn.get("prompt") for turn in later if isinstance(turn, dict)] if isinstance(later, list) else []
    )
    # Releases differ on whether a string of JSON that holds a chat is that chat, or a text.
    stored = fields.get("prompt", fields.get("messages"))
    return parsed(prompt.content) == parsed(stored) and asked == list(prompt.later_turns)


@contextlib.contextmanager
def open_answers(name: str | Path, prompts: list[FilePrompt]) -> Iterator[Answers]:
    if name == STANDARD_STREAM:
        yield Answers(sys.stdout.buffer, "standard output", prompts, is_file=False)
        return
    path = Path(name)
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {path} is not a regular file; for standard output, pass --output -")
    with path.open("a+b") as file, contextlib.ExitStack() as last:
        last.callback(naming(str(path))(file.close))  # after a failed write, it fails too
        _lock(file, path)
        yield Answers(file, str(path), prompts)


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ValueError(f"another run is writing to {path}") from error
        except OSError:
            pass  # some network file systems have no locks
