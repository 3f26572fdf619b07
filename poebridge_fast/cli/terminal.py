"""What reaches the terminal: text that cannot act as a control code, one-line notes, and no chatter."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator

# C0 and C1 controls but for tab and newline, the overrides that reorder a line, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, encoding: str | None = None) -> str:
    """`text`, with control characters, and any that `encoding` lacks, spelt out as in `\\x1b`."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text


def note(message: str) -> None:
    """One line on stderr."""
    line = re.sub(r"\s*\n\s*", " ", message.strip())
    print(f"poebridge: {printable(line)}", file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: " * (record.levelno > logging.INFO) + record.getMessage())


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Show the package's log and all warnings as notes."""
    log, handler = logging.getLogger("poebridge_fast"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False  # lm-eval gives the root a handler of its own
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            yield
    finally:
        log.removeHandler(handler)


def quiet_libraries() -> None:
    """Leave only the download bars of transformers and the hub. This imports both."""
    import huggingface_hub.utils as hub
    import transformers

    transformers.logging.set_verbosity_error()
    hub.logging.set_verbosity_error()
    downloads_shown = not hub.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # it objects if HF_HUB_DISABLE_PROGRESS_BARS is set
        transformers.logging.disable_progress_bar()  # and the hub's with it
    if downloads_shown:
        hub.enable_progress_bars()
