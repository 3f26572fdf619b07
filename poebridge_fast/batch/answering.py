"""Answering a prompt file's records on the scheduler: a slot takes the next one as soon as it is free."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..answering.encoder import Encoded, Encoder
from ..answering.loaded_pair import LoadedPair, Tally
from ..chat.events import Parts
from ..chat.reply import Reply
from ..config import Options
from ..engine.sequence import Delta, Sequence
from ..hf.call import is_out_of_memory
from ..host.batcher import Batcher, Sizes
from .prompts import FilePrompt


class Outcome(NamedTuple):
    """Of plain values, since it travels between processes as JSON."""

    number: int  # the record's index
    answer: dict[str, Any]
    tokens: int = 0
    rounds: int = 0
    failure: str | None = None  # why there is no answer


@dataclass
class Chat:
    """A record that is being answered, turn by turn."""

    number: int
    prompt: FilePrompt  # with the answers so far
    encoded: Encoded | None = None  # that prompt, if it has been encoded
    turns: list[dict[str, Any]] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


@dataclass
class _Turn:
    chat: Chat
    encoded: Encoded
    reply: Reply
    parts: Parts = field(default_factory=Parts)


class Answerer:
    """Each record draws from a stream of its own, so its neighbours change nothing."""

    def __init__(
        self, pair: LoadedPair, encoder: Encoder, options: Options, deliver: Callable[[Outcome], None]
    ) -> None:
        self._pair, self._encoder, self._options, self._deliver = pair, encoder, options, deliver
        self._held: dict[int, Chat] = {}  # all that have been taken, until they are delivered
        self._ready: deque[Chat] = deque()  # those whose next turn waits for a slot

    def answer(self, chats: Iterator[Chat], sizes: Sizes) -> None:
        """Those that run out of memory are tried again in half the slots, so a long one costs only itself."""
        while True:
            try:
                return self._run(chats, sizes)
            except torch.OutOfMemoryError as error:
                failure = str(error)  # go on outside this block, whose traceback holds the memory
            held, self._held, self._ready = list(self._held.values()), {}, deque()
            if sizes.slots > 1:
                warnings.warn(
                    "a batch ran out of memory and was split; a lower --batch-size avoids that", stacklevel=1
                )
                fewer = sizes._replace(slots=sizes.slots // 2)
                self.answer(iter(held), fewer)
                sizes = sizes if held else fewer  # with none held, the slots themselves do not fit
            elif not held:
                raise torch.OutOfMemoryError(failure)
            else:
                self._fail(held[0], f"{held[0].prompt.origin}: {failure}")

    def _run(self, chats: Iterator[Chat], sizes: Sizes) -> None:
        running: dict[Sequence, _Turn] = {}
        with self._pair.batching(self._options, sizes) as batcher:
            while True:
                while len(batcher) < sizes.slots and (
                    chat := self._ready.popleft() if self._ready else next(chats, None)
                ):
                    self._held[chat.number] = chat
                    self._begin(chat, batcher, running)
                if not batcher:
                    return
                for delta in self._step(batcher, running):
                    turn = running[delta.sequence]
                    turn.chat.tally += Tally(0, bool(delta.tokens))
                    turn.parts += turn.reply.add(delta)
                    if turn.reply.finish_reason is not None:
                        batcher.abort(delta.sequence)
                        del running[delta.sequence]
                        if delta.error is None:
                            self._end_turn(turn)
                        else:
                            self._fail(turn.chat, f"{turn.encoded.origin}: {delta.error}")

    def _step(self, batcher: Batcher, running: dict[Sequence, _Turn]) -> list[Delta]:
        """A fault fails only the records that cause it."""
        try:
            return batcher.step()
        except Exception as fault:
            if is_out_of_memory(fault):
                raise
            for turn in [running.pop(each) for each in list(running) if each not in batcher]:
                self._fail(turn.chat, f"{turn.encoded.origin}: {type(fault).__name__}: {fault}")
            return []

    def _begin(self, chat: Chat, batcher: Batcher, running: dict[Sequence, _Turn]) -> None:
        prompt, turn = chat.prompt, len(chat.turns)
        has_seed = prompt.settings.seed is not None and self._encoder.flags.seed is None
        stream = (0 if has_seed else chat.number) + (turn << 32)  # 0 is a request's, so the texts agree
        try:
            encoded = chat.encoded or prompt.encoded(self._encoder)
            sequence = self._pair.sequence(encoded, self._options, stream)
        except ValueError as error:
            return self._fail(chat, f"in turn {turn + 1}, {error}" if turn else str(error))
        running[batcher.submit(sequence, self._options)] = _Turn(chat, encoded, self._pair.reply(encoded))

    def _end_turn(self, turn: _Turn) -> None:
        chat, parts, completion = turn.chat, turn.parts, turn.reply.completion
        asked = {"prompt": chat.prompt.messages[-1]["content"]} if chat.turns else {}
        answer: dict[str, Any] = {"completion": parts.content, "finish_reason": turn.reply.finish_reason}
        sizes = {"prompt_tokens": len(turn.encoded.ids), "completion_tokens": completion.tokens}
        apart = {"reasoning": parts.reasoning, "tool_calls": [call.as_openai() for call in parts.calls]}
        chat.turns.append(asked | answer | sizes | {name: x for name, x in apart.items() if x})
        chat.tally += Tally(completion.tokens)
        if chat.prompt.later_turns:
            chat.prompt = chat.prompt.next_turn(completion.text if parts.calls else parts.content)
            chat.encoded = None
            self._ready.append(chat)
        else:
            first, *later = self._held.pop(chat.number).turns
            answer = first | ({"later_turns": later} if later else {})
            self._deliver(Outcome(chat.number, answer, chat.tally.tokens, chat.tally.rounds))

    def _fail(self, chat: Chat, failure: str) -> None:
        self._held.pop(chat.number, None)
        self._deliver(Outcome(chat.number, {}, failure=failure))
