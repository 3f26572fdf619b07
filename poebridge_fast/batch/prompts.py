"""Prompts, and finding them in a file's records."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..answering import fields as table
from ..answering.prompt import Prompt, check_unicode
from ..answering.settings import Settings
from ..chat import chats
from .cells import Cell, parsed, typed
from .records import ID_NAMES, PROMPT_NAMES, read_records

if TYPE_CHECKING:  # a bad file is refused before torch is imported
    from ..answering.encoder import Encoded, Encoder

_CHAT_FIELDS = ("messages", "conversations", "turns")  # these are lists, and are read without a flag
_INSTRUCTION_INPUTS = ("input", "context")  # what an "instruction" is about, in Alpaca and Dolly
# Data sets have columns of text under these names too. Such text is no setting.
_ALSO_DATA = (
    "seed",
    "reasoning",
    "thinking",
    "think",
    "format",
    "output_format",
    "raw",
    "template",
    "selection",
)


@dataclass(frozen=True)
class FilePrompt(Prompt):
    id: Any = None
    later_turns: Sequence[str] = ()  # the user's, each sent once the one before is answered
    unused: Sequence[str] = ()  # fields of its record that change nothing
    overridden: Sequence[str] = ()  # those that a flag took the place of
    refusal: str | None = None  # why its fields keep it from being answered
    unread: Sequence[str] = ()  # the settings for which it has a bad value

    def __post_init__(self) -> None:
        super().__post_init__()
        check_unicode(self.origin, [self.id, self.later_turns])

    @property
    def key(self) -> str:
        """Its field in JSON Lines."""
        return "prompt" if isinstance(self.content, str) else "messages"

    def next_turn(self, answer: str) -> "FilePrompt":
        added = [{"role": "assistant", "content": answer}, {"role": "user", "content": self.later_turns[0]}]
        return replace(self, content=self.messages + added, later_turns=self.later_turns[1:])

    def encoded(self, encoder: "Encoder") -> "Encoded":
        """Its fields are refused only here, so that a record that has its answer stops no resume."""
        if self.refusal:
            raise ValueError(self.refusal)
        if self.later_turns and not encoder.chats:
            raise ValueError(f"{self.origin} has several turns, but no chat template is in use: give one")
        return encoder(self)


def read_prompts(
    source: str | Path,
    fields: Sequence[str] = (),
    last_assistant: str | None = None,
    flags: Settings | None = None,
    is_resumed: bool = False,
) -> list[FilePrompt]:
    """`fields` are those of --prompt-field, and `flags` the settings that the command was given.

    If it `is_resumed`, a bad setting is refused only once its record is encoded. An earlier release may have
    passed over that field, and answered the record.
    """
    records = [(origin, _unwrapped(record)) for origin, record in read_records(str(source), fields)]
    if not records:
        raise ValueError(f"--input {source} holds no prompts")
    for name in fields:  # a record may lack one of several, so only the whole file shows a typo
        if not any(name in record for _, record in records):
            raise ValueError(_missing([name], *records[0]))
    return [
        _prompt(origin, record, fields, last_assistant, flags or Settings(), is_resumed)
        for origin, record in records
    ]


def _unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's batch files keep each request in a "body"."""
    if not isinstance(record.get("body"), dict) or "prompt" in record or "messages" in record:
        return record
    return {name: x for name, x in record.items() if name not in ("body", "method", "url")} | record["body"]


def _prompt(
    origin: str,
    record: dict[str, Any],
    fields: Sequence[str],
    last_assistant: str | None,
    flags: Settings,
    is_resumed: bool,
) -> FilePrompt:
    names = fields or [_default_field(origin, record)]
    # An empty cell is a missing value. JSON's own "" and [] are values.
    present = ((name, x) for name, x in record.items() if x is not None and (x != "" or type(x) is not Cell))
    rest = {name: x for name, x in present if name not in names}
    if "instruction" in names and (inputs := [name for name in _INSTRUCTION_INPUTS if rest.get(name)]):
        raise ValueError(
            f'{origin} has "{inputs[0]}" beside its "instruction": pass {_as_flags([*names, *inputs])}'
        )
    content, later_turns = _content(origin, record, names, named=bool(fields))
    system = None
    if not isinstance(content, str):
        content = chats.read_messages(content, origin, last_assistant)
        system = chats.own_system(content)
    rest = {name: typed(name, value) for name, value in table.flattened(rest).items()}
    asked = {name: rest.pop(name) for name in list(rest) if _is_setting(name, rest[name])}
    faults = _faults(asked, flags, origin) if is_resumed else {}
    own, overridden = _settings({name: x for name, x in asked.items() if name not in faults}, flags, origin)
    if system is not None and (own | flags).system_prompt not in (None, system):
        if flags.system_prompt is None:
            raise ValueError(f'{origin} has both a "system" field and another system message: keep one')
        overridden.append("system")
    rest = {name: value for name, value in rest.items() if value not in ("", [])}
    ids = (name for known in ID_NAMES for name in rest if name.lower() == known)
    own_id = rest.pop(next(ids, "id"), None)
    refusals = [*faults.values(), *(_unsupported(origin, name) for name in table.refused(asked))]
    refusal, unread = next(iter(refusals), None), [str(table.FIELDS[name].setting) for name in faults]
    return FilePrompt(
        content, origin, own, own_id, later_turns, tuple(rest), tuple(overridden), refusal, unread
    )


def _unsupported(origin: str, name: str) -> str:
    return f'{origin} has "{name}", which is not implemented for prompt files: {table.remedy(name)}'


def _faults(asked: dict[str, Any], flags: Settings, origin: str) -> dict[str, str]:
    """What is wrong with each field that cannot be read."""
    found = {}
    for name, value in asked.items():
        try:
            check_unicode(origin, _settings({name: value}, flags, origin)[0].given)
        except ValueError as error:
            found[name] = str(error)
    return found


def _is_setting(name: str, value: Any) -> bool:
    if name in ("tools", "documents"):
        return isinstance(value, list) and all(isinstance(each, dict) for each in value)
    return name in table.FIELDS and not (name in _ALSO_DATA and isinstance(value, str))


def _settings(asked: dict[str, Any], flags: Settings, origin: str) -> tuple[Settings, list[str]]:
    """A record's own, and the fields that flags override. Those are not checked."""
    given, template = flags.given, flags.chat_template_kwargs or {}
    unread = [name for name in asked if table.FIELDS[name].setting in given.keys() - {table.TEMPLATE}]
    own = table.read({name: value for name, value in asked.items() if name not in unread}, origin)
    overridden = [name for name in unread if asked[name] != given[str(table.FIELDS[name].setting)]]
    arguments = own.chat_template_kwargs or {}
    return own, overridden + [name for name, x in template.items() if arguments.get(name, x) != x]


def _default_field(origin: str, record: dict[str, Any]) -> str:
    found = [name for name in ("prompt", *_CHAT_FIELDS) if record.get(name) is not None]
    if not found:
        raise ValueError(_missing(["prompt", "messages"], origin, record))
    if found[:2] == ["prompt", "messages"]:
        raise ValueError(f'{origin} has both "prompt" and "messages": choose one with --prompt-field')
    return found[0]


def _content(
    origin: str, record: dict[str, Any], names: Sequence[str], named: bool
) -> tuple[str | list[Any], Sequence[str]]:
    """A text or a chat, and any later turns."""
    values = {name: record[name] for name in names if record.get(name) is not None}
    if not values:
        raise ValueError(_missing(names, origin, record))
    if len(names) > 1:
        if others := [name for name, value in values.items() if not isinstance(value, str)]:
            raise ValueError(f'{origin}: "{others[0]}" must be a string, to be joined with other fields')
        return "\n\n".join(value for value in values.values() if value.strip()), ()
    ((name, value),) = values.items()
    if name in _CHAT_FIELDS or ((named or isinstance(value, Cell)) and chats.is_chat(parsed(value))):
        value = parsed(value)
    elif isinstance(value, str):
        if not value.strip():
            raise ValueError(f'{origin}: "{name}" is empty')
        return value, ()
    if not isinstance(value, list) or not value:
        kinds = "a list" if name in _CHAT_FIELDS else "a string, or a list"
        raise ValueError(f'{origin}: "{name}" must be {kinds} of at least one message')
    if not all(isinstance(turn, str) for turn in value):
        return value, ()
    if name != "turns" and not named:  # they could as well be prompts of their own
        raise ValueError(
            f'{origin}: "{name}" is a list of strings: if they are a user\'s turns in one chat, pass '
            f"{_as_flags(names)}; if not, give each its own record"
        )
    if not all(turn.strip() for turn in value):
        raise ValueError(f"{origin} has an empty turn")
    return value[0], value[1:]


def _missing(names: Sequence[str], origin: str, record: dict[str, Any]) -> str:
    likely = [name for known in PROMPT_NAMES for name in record if name.lower() == known and record[name]][:1]
    if likely == ["instruction"]:
        likely += [name for name in _INSTRUCTION_INPUTS if name in record]
    remedy = f"pass {_as_flags(likely)}"
    if not likely:
        remedy = "name one with --prompt-field (a table's first row must be its header)"
    wanted, present = " or ".join(f'"{name}"' for name in names), json.dumps(list(record), ensure_ascii=False)
    return f"{origin} has no {wanted} set; its fields are {present[:500]}: {remedy}"


def _as_flags(names: Sequence[str]) -> str:
    return " ".join(f"--prompt-field {shlex.quote(name)}" for name in names)
