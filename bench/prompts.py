"""The speed benchmarks' prompts: one set to tune on, and another to measure on."""

import itertools
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

_FILE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
# As text, since not every chat template takes tools.
_TOOLS = """You can call these tools. Reply only with a call, as
<tool_call>{"name": ..., "arguments": {...}}</tool_call>

find_trains(origin: str, destination: str, date: str, earliest: str, passengers: int)
add_event(title: str, date: str, time: str, minutes: int, place: str)
send_email(to: str, subject: str, body: str)
set_timer(label: str, minutes: int)"""


class Prompt(NamedTuple):
    topic: str
    question: str

    def text(self, tokenizer: Any) -> str:
        """In the model's chat template."""
        before = _FILE["texts"]["article"] + "\n" if self.topic == "summary" else ""
        chat = [{"role": "system", "content": _TOOLS}] if self.topic == "tools" else []
        chat.append({"role": "user", "content": before + self.question})
        return tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )


def _topics_in_turn(name: str) -> list[Prompt]:
    topics = ([Prompt(topic, each) for each in questions] for topic, questions in _FILE[name].items())
    return list(itertools.chain.from_iterable(zip(*topics, strict=True)))


TUNING, MEASURED = _topics_in_turn("tuning"), _topics_in_turn("measured")
CODE_EDITS = [Prompt("edit", each) for each in _FILE["texts"]["code_edits"]]  # longer ones, to measure on
TOPICS = tuple(_FILE["measured"])
