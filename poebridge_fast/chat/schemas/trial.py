"""Compiling a grammar in another process, where a crash or a long computation harms nobody.

The processes are kept for later trials. There is one for each thread that has had a trial at the same time.
"""

import atexit
import contextlib
import hashlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

TOO_COSTLY = "it takes too much time or memory to compile"
TOO_COMPLEX = "it is too complex to follow"
_MOST_KNOWN = 2**14
# A process raises these itself, as when its stack overflows. Any other signal was sent from outside.
_CRASHES = {-each for each in signal.Signals if each.name in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL")}
_known: dict[bytes, tuple[str | None, float]] = {}  # an agent sends the same tools in every turn
_idle: list["subprocess.Popen[bytes]"] = []


def run(grammar: str, seconds: float, fuel: int = 0) -> tuple[str | None, float]:
    """Why llguidance refuses the grammar, if it does, and the CPU time that it took to find out.

    With `fuel`, it also walks along a random text, and each mask may burn so much in the lexer.
    """
    request = json.dumps([grammar, seconds, fuel]).encode() + b"\n"
    if (found := _known.get(key := hashlib.sha256(request).digest())) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        error, spent = _verdict(request, seconds)
        found = _known[key] = cause(error) if error else None, spent
    return found


def cause(error: str) -> str:
    """One of llguidance's errors, in a line that quotes no text."""
    said = re.search(r"^error: (.*)", error, re.MULTILINE) if "regex parse error" in error else None
    line = said[1] if said else error.partition("\n")[0]
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)
    if re.match("(?i)lexer (error|precomputation)|parser error", line):
        return TOO_COMPLEX
    if line.startswith("oneOf"):
        return 'the choices of a "oneOf" may overlap: use "anyOf"'
    return "no text can go on to satisfy it" if line.startswith("NoExtension") else line[:300]


def _verdict(request: bytes, seconds: float) -> list[Any]:
    """A kill from outside, such as the OOM killer's, says nothing of the grammar. So it gets a second try."""
    for _ in range(2):
        line, status = _answer(request)
        if line:
            return list(json.loads(line))
        if status > 0 or status in _CRASHES:
            return [TOO_COSTLY, seconds]
    raise RuntimeError(f"the process that compiles schemas was killed twice, last by signal {-status}")


def _answer(request: bytes) -> tuple[bytes, int]:
    """The process's line, or else its exit status."""
    process, line = _borrow(), b""
    assert process.stdin and process.stdout
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
            line = process.stdout.readline()
        return line, 0 if line else process.wait()
    finally:
        (_idle.append if line else _end)(process)


def _borrow() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        while (process := _idle.pop()).poll() is not None:
            _end(process)
        return process
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial_process.py"))]
    # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    if not (process.stdout and process.stdout.readline()):
        _end(process)
        raise RuntimeError("the process that compiles schemas did not start")
    return process


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())
