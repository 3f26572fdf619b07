"""JSON schemas as parts of a grammar."""

import json
from typing import Any

# With one way to space the JSON, its punctuation and keys are forced, and no answer can loop on whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def expression(schema: dict[str, Any], is_strict: bool) -> str:
    """The right side of a Lark rule. Unless it `is_strict`, what cannot be enforced is passed over."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not is_strict}})
