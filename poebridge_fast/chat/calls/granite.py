"""Granite 3's format, which is Mistral's with another tag. Its template describes it, but writes no calls.

<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]

Granite 3.1 leaves out the bars, though its template asks for them.
"""

from .mistral import TaggedList

GRANITE = TaggedList(
    "<|tool_call|>",
    "<tool_call>",
    sign=r"<\|tool_call\|> followed by a JSON list",
    result_role="tool_response",
)
