"""`poebridge chat`: the loop of reading a message and streaming its answer."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

from ..answering.settings import OPEN_BUDGET
from . import arguments, terminal

HELP = (
    "Ctrl-C ends an answer, and Ctrl-D or /exit the chat. /clear forgets it. A line that ends in \\ goes on"
)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "chat",
        help="talk to a model in the terminal",
        usage="%(prog)s --target NAME [--draft NAME] [options]",
        description="Talk to a model in the terminal. Ctrl-C ends an answer, and Ctrl-D the chat. "
        "Without --max-new-tokens, an answer may fill the context.",
    )
    arguments.add_prompting_arguments(parser, template_is_optional=False)
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser)
    parser.set_defaults(run=run, no_chat_template=False)


def run(args: argparse.Namespace) -> int:
    arguments.check_pair_flags(args)
    from ..answering.conversation import Conversation
    from ..host.batcher import Sizes
    from .plan import plan_of
    from .streaming import Printer

    plan = plan_of(args, budget=OPEN_BUDGET)
    if not plan.encoder.chats:
        raise ValueError(
            f"{plan.target.name} has no chat template: "
            "use poebridge generate, an instruct model, or --chat-template"
        )
    pair, conversation = plan.load(), Conversation(plan.encoder)
    options = pair.options(plan.options)

    def answer(text: str) -> None:
        """A message that cannot be answered is named, and leaves the history as it was."""
        try:
            messages, encoded = conversation.asking(text)
        except ValueError as error:
            return terminal.note(f"error: {error}")
        printer = Printer(pair.reply(encoded))
        with _interrupts() as interrupted:
            sequence = batcher.submit(pair.sequence(encoded, options, len(messages) // 2 << 32), options)
            printer.follow(batcher, interrupted)
            batcher.abort(sequence)
        if printer.error is not None:
            terminal.note(f"error: {printer.error}")
        endings = {None: "interrupted; ", "length": "cut off at the budget; "}
        terminal.note(endings.get(printer.reply.finish_reason, "") + printer.summary())
        if printer.said.content:
            conversation.history = [*messages, {"role": "assistant", "content": printer.said.content}]

    # The one slot keeps the last turn's text, so each turn reads only what is new.
    sizes = Sizes(1, conversation.context, plan.settings().temperature or 0, block=1)
    with pair.batching(options, sizes) as batcher:
        terminal.note(HELP)
        for line in _messages():
            match line.strip():
                case "/exit" | "/quit" | "/bye":
                    break
                case "/clear":
                    conversation.history.clear()
                case "/help":
                    terminal.note(HELP)
                case _:
                    answer(line)
    return 0


@contextlib.contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Notes each Ctrl-C. Raising one in the middle of a round would cost the engine and its cache."""
    seen: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: seen.append(number))
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, before)


def _messages() -> Iterator[str]:
    """Until the input ends. Ctrl-C drops what has been typed."""
    prompts = (">>> ", "... ") if sys.stdin.isatty() and sys.stdout.isatty() else ("", "")
    with contextlib.suppress(ImportError):  # Windows has none
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    lines: list[str] = []
    while True:
        try:
            lines.append(input(prompts[bool(lines)]))
        except EOFError:
            return print(end="\n" if prompts[0] else "")
        except KeyboardInterrupt:
            if not prompts[0]:
                raise
            lines.clear()
            print()
        if lines and not lines[-1].endswith("\\"):
            text, lines = "\n".join(line.removesuffix("\\") for line in lines), []
            if text.strip():
                yield text
