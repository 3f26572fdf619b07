"""JSON schemas as parts of a grammar."""

import json
from typing import Any

# With one way to space the JSON, its punctuation and keys are forced, and no answer can loop on whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MOST_BYTES = 2**18


class Budget:
    """What the schemas of one reply may cost together. Make one for each grammar."""

    def __init__(self) -> None:
        self.bytes = 0


def expression(schema: dict[str, Any], is_strict: bool, budget: Budget) -> str:
    """The right side of a Lark rule. Unless it `is_strict`, what cannot be enforced is passed over."""
    text = "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not is_strict}})
    budget.bytes += len(text)
    if budget.bytes > MOST_BYTES:
        raise ValueError(f"the schemas to enforce pass the limit of {MOST_BYTES} bytes")
    return text
