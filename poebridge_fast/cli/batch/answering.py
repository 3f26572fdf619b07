"""Answering a prompt file's records on the scheduler: a slot takes the next one as soon as it is free."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...engine.scheduler import Scheduler
from ...engine.sequence import Sequence, Workload
from ...hf import call, engine_cache, planning
from ...hf.decode import BrokenLogitsError
from ...models.route import Route
from ..completion import Completion
from ..encoder import Encoded, Encoder, TooLongError
from ..loaded_pair import LoadedPair, Tally
from ..prompts import Prompt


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
    prompt: Prompt  # with the answers so far
    turns: list[dict[str, Any]] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


class _Turn(NamedTuple):
    chat: Chat
    encoded: Encoded
    completion: Completion


class Answerer:
    """Each record draws from a stream of its own, so its neighbours change nothing."""

    def __init__(self, pair: LoadedPair, encoder: Encoder, deliver: Callable[[Outcome], None]) -> None:
        self._pair, self._encoder, self._deliver = pair, encoder, deliver
        self._held: dict[int, Chat] = {}  # all that have been taken, until they are delivered
        self._ready: deque[Chat] = deque()  # those whose next turn waits for a slot

    def answer(self, chats: Iterator[Chat], workload: Workload) -> None:
        """Those that run out of memory are tried again in half the slots, so a long one costs only itself."""
        while True:
            try:
                with call.explaining_memory(self._pair.model, workload):
                    return self._run(chats, workload)
            except torch.OutOfMemoryError as error:
                failure = str(error)  # go on outside this block, whose traceback holds the memory
            held, self._held, self._ready = list(self._held.values()), {}, deque()
            if workload.slots > 1:
                warnings.warn(
                    "a batch ran out of memory and was split; a lower --batch-size avoids that", stacklevel=1
                )
                fewer = replace(workload, slots=workload.slots // 2)
                self.answer(iter(held), fewer)
                workload = workload if held else fewer  # with none held, the slots themselves do not fit
            elif not held:
                raise torch.OutOfMemoryError(failure)
            else:
                self._fail(held[0], failure)

    def _run(self, chats: Iterator[Chat], workload: Workload) -> None:
        pair, running = self._pair, dict[Sequence, _Turn]()
        with (
            engine_cache.opened(pair.model, pair.draft, pair.tokenizer, workload) as cache,
            cache.lend(planning.plan(cache.pair, pair.draft, workload)) as engine,
        ):
            route = cache.pair.target_route
            scheduler = Scheduler(engine, reuses_slots=not route.switches)
            while True:
                while scheduler.room > 0 and (
                    chat := self._ready.popleft() if self._ready else next(chats, None)
                ):
                    self._held[chat.number] = chat
                    self._begin(chat, route, scheduler, running)
                if not scheduler.busy:
                    return
                with cache.devices():
                    deltas = scheduler.step(run_ahead=True).deltas()
                for sequence, tokens, finished, error in deltas:
                    chat, encoded, completion = running[sequence]
                    chat.tally += Tally(0, bool(tokens))
                    for token in tokens:
                        completion.add(token)
                    if finished or completion.stopped:
                        scheduler.abort(sequence)
                        del running[sequence]
                        if error is None:
                            self._end_turn(chat, encoded, completion)
                        else:
                            self._fail(chat, error)

    def _begin(self, chat: Chat, route: Route, scheduler: Scheduler, running: dict[Sequence, _Turn]) -> None:
        try:
            encoded = self._encoder(chat.prompt)
        except TooLongError as error:
            self._held.pop(chat.number)
            return self._deliver(Outcome(chat.number, {}, failure=f"in turn {len(chat.turns) + 1}, {error}"))
        inputs = self._pair.read(encoded, stream=chat.number + (len(chat.turns) << 32))
        if not (inputs.workload.processors or inputs.criteria or planning.why_stepped(route, inputs)):
            running[inputs.sequences[0]] = _Turn(chat, encoded, self._pair.completion(encoded))
            return scheduler.submit(inputs.sequences[0])
        try:  # the target or its generation config needs generate()'s own calls
            completion, tally = self._pair.answer_alone(encoded, inputs)
        except BrokenLogitsError as error:
            return self._fail(chat, str(error))
        chat.tally += Tally(0, tally.rounds)
        self._end_turn(chat, encoded, completion)

    def _end_turn(self, chat: Chat, encoded: Encoded, completion: Completion) -> None:
        completion.close()
        cut_off = not completion.stopped and completion.tokens == encoded.settings["max_new_tokens"]
        asked = {"prompt": chat.prompt.messages[-1]["content"]} if chat.turns else {}
        sizes = {"prompt_tokens": len(encoded.ids), "completion_tokens": completion.tokens}
        chat.turns.append(
            asked | {"completion": completion.text, "finish_reason": "length" if cut_off else "stop"} | sizes
        )
        chat.tally += Tally(completion.tokens)
        if chat.prompt.later_turns:
            chat.prompt = chat.prompt.next_turn(completion.text)
            self._ready.append(chat)
        else:
            first, *later = self._held.pop(chat.number).turns
            answer = first | ({"later_turns": later} if later else {})
            self._deliver(Outcome(chat.number, answer, chat.tally.tokens, chat.tally.rounds))

    def _fail(self, chat: Chat, cause: str) -> None:
        self._held.pop(chat.number, None)
        self._deliver(Outcome(chat.number, {}, failure=f"{chat.prompt.origin}: {cause}"))
