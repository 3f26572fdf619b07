"""A coding agent's conversation, the same for every server: instructions and tools, then ten turns.

It reads five files and edits each. The files and the project's notes come from Python's own library. Each
request holds the script's earlier answers, and not the server's, so that all servers get the same prompts.
"""

import argparse
import colorsys
import difflib
import fnmatch
import heapq
import inspect
import json
import logging
import re
import shutil
import statistics
import subprocess
import tempfile
import textwrap
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

INSTRUCTION_TOKENS = 4000  # with the tools
SPARE_TOKENS = 16  # in a budget, beside those of the script's answer
SIDE_TOKENS = 16
_RULES = (
    "You are a coding agent. You work in the user's repository through the tools below. Read a file before "
    "you edit it. To edit a file, call write_file with all of its new text, and change only what was asked. "
    "Answer with one call and no other words. Notes on the modules that the repository uses follow."
)
_NOTED = (argparse, logging, subprocess, tempfile, shutil, zipfile, textwrap, difflib)
# A file's name and function, and a name to replace in it.
_EDITS = (
    ("colours.py", colorsys.hsv_to_rgb, "f", "fraction"),
    ("indent.py", textwrap.indent, "prefix", "margin"),
    ("heap.py", heapq._siftdown, "parentpos", "parent_index"),  # type: ignore[attr-defined]
    ("names.py", fnmatch.filter, "pat", "pattern"),
    ("median.py", statistics.median, "data", "values"),
)
_TOOLS = {
    "read_file": ("Return the text of a file.", ["path"]),
    "write_file": ("Replace the whole text of a file.", ["path", "content"]),
    "list_files": ("List the files in a folder.", ["path"]),
    "search": ("List the lines under a folder that match a regular expression.", ["pattern", "path"]),
    "run_command": ("Run a command in the repository, and return its output.", ["command"]),
}


class Ask(NamedTuple):
    is_side: bool
    body: dict[str, Any]


def _tool(name: str, description: str, keys: list[str]) -> dict[str, Any]:
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in keys}, "required": keys}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _instructions(tokenizer: Any, tools: list[Any]) -> str:
    members = (each for module in _NOTED for name, each in vars(module).items() if name in module.__all__)
    notes = "\n\n".join(
        f"{x.__name__}: {inspect.getdoc(x)}" for x in members if inspect.isfunction(x) and x.__doc__
    )
    empty = tokenizer.apply_chat_template([{"role": "system", "content": _RULES}], tools=tools).input_ids
    kept = tokenizer.encode(notes, verbose=False)[: INSTRUCTION_TOKENS - len(empty)]
    return f"{_RULES}\n\n{tokenizer.decode(kept)}"


def conversation(tokenizer: Any) -> Iterator[Ask]:
    """`tokenizer` has the servers' chat template. A side request for a title comes between turns."""
    tools = [_tool(name, *rest) for name, rest in _TOOLS.items()]
    messages: list[dict[str, Any]] = [{"role": "system", "content": _instructions(tokenizer, tools)}]

    def turn(name: str, result: str, **arguments: str) -> Iterator[Ask]:
        if len(messages) > 2:
            about = f"Write a title of five words for step {len(messages)} of this task: {task}"
            yield Ask(True, {"messages": [{"role": "user", "content": about}], "max_tokens": SIDE_TOKENS})
        written = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        budget = len(tokenizer.encode(written)) + SPARE_TOKENS
        yield Ask(False, {"messages": [*messages], "tools": tools, "max_tokens": budget})
        call = {"id": f"call{len(messages):05}", "type": "function"}
        function = {"name": name, "arguments": json.dumps(arguments)}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call | {"function": function}]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    for path, function, old, new in _EDITS:
        task, text = f"In {path}, rename the variable {old} to {new}.", inspect.getsource(function)
        messages.append({"role": "user", "content": task})
        yield from turn("read_file", text, path=path)
        yield from turn("write_file", "Saved.", path=path, content=re.sub(rf"\b{old}\b", new, text))
