"""A script: reads a model's answer and a problem's tests as JSON, and exits with PASSED if they pass.

It runs in a process of its own, and so imports nothing from the package.
"""

import ast
import json
import os
import re
import sys
from contextlib import suppress
from types import ModuleType

PASSED = 73  # not 0, which an answer that merely exits would give
_FENCE = re.compile(r"```(?:python3?|py\b)?", re.IGNORECASE)
_DEFINES = re.compile(r"\b(def|lambda|return)\b")


def _program(head: str, answer: str) -> ast.Module:
    """`head` and the answer's first code. The prompt opens a fence, but a model may open one of its own."""
    for piece in filter(_DEFINES.search, _FENCE.split(answer)):
        with suppress(SyntaxError):  # prose
            return ast.parse(f"{head}\n{piece}")
    raise ValueError("the answer holds no code")


def main() -> None:
    head, answer, tests = json.load(sys.stdin)
    module = sys.modules["answer"] = ModuleType("answer")  # dataclasses look their module up
    for statement in _program(head, answer).body:
        with suppress(Exception, SystemExit):  # the answer's own examples may fail: only the tests count
            exec(compile(ast.Module([statement], []), "answer", "exec"), vars(module))
    exec(compile(tests, "tests", "exec", optimize=0), vars(module))  # PYTHONOPTIMIZE would drop the asserts
    os._exit(PASSED)  # without waiting for threads that the answer left


if __name__ == "__main__":
    main()
