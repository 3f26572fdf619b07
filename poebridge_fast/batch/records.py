"""A prompt file as records, from JSON Lines, a JSON array, a table or plain text.

The format is recognised in this order:

- A name that ends in .csv or .tsv is a table, and one that ends in .jsonl, .ndjson or .json is JSON.
- Any other file is JSON if it opens as JSON, if half of its lines are objects, or if one line has "prompt" or
  "messages".
- It is a table if --prompt-field is given. A header such as `id,question` also makes it one, unless the name
  ends in .txt.
- Anything else is plain text, with one prompt on each line, stripped of the spaces around it.

A name that ends in .gz is unpacked. Other archives, Parquet, YAML and workbooks are refused. UTF-8, UTF-16, a
BOM, CRLF and blank lines all read the same, but legacy encodings such as Windows-1252 are refused.

A table's separator is the comma, semicolon, tab or | in its header, which is the first row below any title. A
cell that holds the separator or a line break needs double quotes. The header `Max Tokens` means `max_tokens`,
and numbers may be written as .5, 0,5, 95% or 1,000.

Once the records are read:

- A prompt keeps its whitespace. Several --prompt-field values are joined with a blank line. An Alpaca
  instruction without its input is refused.
- A chat written as JSON is read as a chat if it is in a cell, in "messages", or in a field that
  --prompt-field names. A chat needs a chat template. A message's text parts are joined with newlines, and
  images and audio are refused.
- An OpenAI batch record gives `body.messages`, with the settings in `body`.
- answering/fields.py lists the fields that are settings. One warning names all those that are not used.
"""

import csv
import gzip
import json
import re
import sys
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .cells import Cell, parsed

STANDARD_STREAM = "-"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
PACKED_SUFFIXES = (
    ".zip",
    ".bz2",
    ".xz",
    ".zst",
    ".7z",
    ".tar",
    ".tgz",
    ".parquet",
    ".arrow",
    ".xlsx",
    ".xls",
)
SEPARATORS = ",;\t|"
# What public sets call these fields, the likeliest first.
PROMPT_NAMES = ("prompt", "messages", "conversations", "turns", "question", "instruction", "problem", "text")
ID_NAMES = ("id", "custom_id", "task_id", "question_id", "prompt_id", "unique_id")

Record = tuple[str, dict[str, Any]]  # how an error names it, and its fields

_LINE_END = re.compile(r"\r*\n|\r")  # not splitlines(): U+2028 and its like may stand inside a prompt
_BLANK = re.compile(r"[\s\ufeff]*")
_OBJECT_LINE = re.compile(r"""\[?\{\s*["'].*\}[],]?""")
_JSON_OPENING = re.compile(  # first lines that no plain prompt has
    r"""  \[$ | \{$                # a bracket alone
        | \[\s*\{\s*("|$)          # the start of an array of objects
        | \[\s*".*"\s*\]$          # an array of strings
        | \{\s*".*[,\[{]$          # an object that goes on below
    """,
    re.VERBOSE,
)
_JSON = json.JSONDecoder(
    parse_constant=lambda x: None if x == "NaN" else float(x)
)  # pandas leaves NaN where a value is missing


def read_records(source: str, fields: Sequence[str]) -> list[Record]:
    """`fields` are those that the user named. With any, the file cannot be plain text."""
    name = "standard input" if source == STANDARD_STREAM else source
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    if suffix in PACKED_SUFFIXES:
        raise ValueError(f"{name} is compressed or binary: unpack it, or export it as JSON Lines or CSV")
    if suffix in (".yaml", ".yml"):
        raise ValueError(f"{name} is YAML: export it as JSON Lines or CSV")
    lines = _split(_read_bytes(source), name)
    filled = {number: text for number, line in enumerate(lines, 1) if (text := line.strip())}
    if not filled:
        return []
    if suffix in TABLE_SUFFIXES:
        return list(_table(lines, name, fields))
    first = next(iter(filled.values()))
    objects = [number for number, text in filled.items() if _OBJECT_LINE.fullmatch(text)]
    if (
        suffix in JSON_SUFFIXES
        or _JSON_OPENING.match(first)
        or (objects and (fields or 2 * len(objects) >= len(filled)))
        or any(_has_prompt(filled[number]) for number in objects)
    ):
        return list(_json("\n".join(lines), name))
    is_headed = first.lower() == "prompt" or _is_header(first)
    is_titled = any(map(_is_header, list(filled.values())[1:5]))
    if fields or ((is_headed or is_titled) and suffix != ".txt"):
        return list(_table(lines, name, fields))
    if objects:
        warnings.warn(f"{name} is read as plain text, though line {objects[0]} looks like JSON", stacklevel=1)
    elif is_headed:
        warnings.warn(
            f"{name} is read as plain text, a prompt a line, though it begins like a table: "
            "if it is one, name a column with --prompt-field",
            stacklevel=1,
        )
    return [(f"{name} line {number}", {"prompt": text}) for number, text in filled.items()]


def _read_bytes(source: str) -> bytes:
    data = sys.stdin.buffer.read() if source == STANDARD_STREAM else Path(source).read_bytes()
    try:
        return gzip.decompress(data) if source.lower().endswith(".gz") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{source} is not a whole gzip file: {error}") from error


def _split(data: bytes, name: str) -> list[str]:
    remedy = "save the file as UTF-8, or unpack it if it is compressed"
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(error.object[: error.start].decode(error.encoding, "replace")))
        raise ValueError(f"{name} line {number} is not {error.encoding} text: {remedy}") from error
    lines = [line.lstrip("\ufeff") for line in _LINE_END.split(text)]  # files joined by `cat` keep their BOMs
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ValueError(f"{name} line {number} holds a NUL byte: {remedy}")
    return lines


def _has_prompt(line: str) -> bool:
    record = parsed(line)
    return isinstance(record, dict) and ("prompt" in record or "messages" in record)


def _is_header(line: str) -> bool:
    """Whether it holds only the names of several columns, and a familiar one among them."""
    names = {name.strip(' "').lower() for name in re.split(f"[{SEPARATORS}]", line, maxsplit=1000)}
    familiar = names & {*PROMPT_NAMES, *ID_NAMES}
    shape = r"[\w.-]*" if ", " in line or "; " in line else r"[\w .-]*"  # a sentence lists words too
    return len(names) > 1 and bool(familiar) and all(re.fullmatch(shape, name) for name in names)


def _json(text: str, name: str) -> Iterator[Record]:
    values = list(_json_values(text, name))
    if len(values) == 1 and isinstance(items := values[0][1], list):
        values = [
            (f"{name} item {number}", {"prompt": item} if isinstance(item, str) else item)
            for number, item in enumerate(items, 1)
        ]
    for origin, value in values:
        if not isinstance(value, dict):
            raise ValueError(f'{origin} is not an object such as {{"prompt": "Hello"}}')
        yield origin, value


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """One after another: each on its line, or spread over several as `jq` prints them."""
    number, start, end = 1, 0, 0
    while (following := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, start = number + text.count("\n", start, following), following
        try:
            value, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}: line {error.lineno}, column {error.colno}"
            raise ValueError(
                f"{name} line {number} is not JSON ({cause}): "
                'give objects such as {"prompt": "Hello"}, one on a line or all in one array'
            ) from error
        yield f"{name} line {number}", value


def _table(lines: list[str], name: str, fields: Sequence[str]) -> Iterator[Record]:
    header: list[str] = []
    for origin, cells in _rows(_untitled(lines, fields), name):
        if not header:
            header, heading, top = [_column(cell.strip(), fields) for cell in cells], origin, cells
            if twice := [column for column in header if column and header.count(column) > 1]:
                raise ValueError(f'{origin}, the header, names "{twice[0]}" twice')
        elif len(cells) != len(header):
            raise ValueError(
                f"{origin} has {len(cells)} cells, but the header ({heading}) has {len(header)}: "
                "a cell that holds a separator or a line break needs double quotes"
            )
        elif cells != top:  # tables joined by `cat` repeat it
            yield origin, {column or f"column {i + 1}": Cell(cells[i]) for i, column in enumerate(header)}


def _untitled(lines: list[str], fields: Sequence[str]) -> list[str]:
    """With what stands above the header blanked: a title that an empty row or a wider header sets apart."""
    lines = ["", *lines[1:]] if re.fullmatch("sep=.", lines[0]) else lines  # a note for Excel
    rows = [
        [name for cell in re.split(f"[{SEPARATORS}]", line) if (name := cell.strip(' "'))]
        for line in lines[:20]
    ]
    wanted = set(fields or PROMPT_NAMES)
    found = [number for number, row in enumerate(rows) if wanted & {_column(cell, fields) for cell in row}]
    if (
        len(found) > 1 and len(rows[found[0]]) == 1 and _is_header(lines[found[1]])
    ):  # a title such as "Prompt"
        del found[0]
    if found and (top := found[0]) and (not rows[top - 1] or max(map(len, rows[:top])) == 1 < len(rows[top])):
        return [""] * top + lines[top:]
    return lines


def _column(title: str, fields: Sequence[str]) -> str:
    """People type "Max Tokens" for max_tokens."""
    return title if title in fields else title.lower().replace(" ", "_")


def _rows(lines: list[str], name: str) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank. The header alone decides the separator, since prompts are full of commas."""
    header = next((line for line in lines if line.strip(f'{SEPARATORS} "')), "")
    bare = re.sub('"[^"]*"', "", header)
    separators = [separator for separator in SEPARATORS if separator in bare]
    if len(separators) > 1:
        raise ValueError(
            f"the header of {name} has both {separators[0]!r} and {separators[1]!r} in it: "
            "the first row must name the columns, with double quotes around a name that holds either"
        )
    separator = separators[0] if separators else "\x1f"  # nothing splits a single column
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in bare,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{name} line {number}", cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name} line {number} has a stray double quote: "
            "put the whole cell in quotes, and double those inside it"
        ) from error
