"""The output file: a line of JSON for each answered prompt, only ever appended to.

Every later release must resume from these files: docs/cli.md gives the format.
"""

import codecs
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ..prompts import Prompt

# JSON allows these raw, but terminals obey some, and some readers end a line at others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class Answers:
    def __init__(self, file: BinaryIO, path: Path, prompts: list[Prompt]) -> None:
        self._file, self._path, self._prompts = file, path, prompts
        self.done: set[int] = set()
        self._resume()

    def add(self, completions: Mapping[int, str]) -> None:
        """Store completions, by their prompts' indices."""
        self._file.write(b"".join(self._line(index, text) for index, text in completions.items()))
        self._file.flush()
        os.fsync(self._file.fileno())
        self.done.update(completions)

    def _line(self, index: int, completion: str) -> bytes:
        prompt = self._prompts[index]
        text = json.dumps(
            {"index": index, prompt.key: prompt.content, "completion": completion}, ensure_ascii=False
        )
        return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"

    def _resume(self) -> None:
        """Nothing is changed until every line has proved to be an answer to these prompts."""
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                record = json.loads(text.decode())
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and self._is_torn(text):
                    self._file.truncate(self._file.tell() - len(line))
                    return
                record = None
            self.done.add(self._index_of(record, number))
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _is_torn(self, text: bytes) -> bool:
        """Whether `text` is the start of a line that a run on these prompts could have been writing."""
        heads = (self._line(index, "").removesuffix(b'"}\n') for index in range(len(self._prompts)))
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
        elif fields.get(self._prompts[index].key) != self._prompts[index].content:
            problem = f"belongs to other input: its prompt is not that of {self._prompts[index].origin}"
        else:
            return index
        raise ValueError(
            f"{self._path} line {number} {problem}. The file is unchanged; name another --output"
        )


@contextlib.contextmanager
def open_answers(path: Path, prompts: list[Prompt]) -> Iterator[Answers]:
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {path} is not a regular file")
    with path.open("a+b") as file:
        _lock(file, path)
        yield Answers(file, path, prompts)


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ValueError(f"another run is writing to {path}") from error
        except OSError:
            pass  # some network file systems have no locks
