"""Formats of tool calls. Each has one file, with its parser and its grammar."""

from .gemma4 import GEMMA4
from .granite import GRANITE
from .hermes import HERMES
from .llama3 import LLAMA3
from .mistral import MISTRAL
from .qwen3_coder import QWEN3_CODER

# A template's format is the first whose sign it shows.
FORMATS = (GEMMA4, QWEN3_CODER, HERMES, MISTRAL, GRANITE, LLAMA3)
