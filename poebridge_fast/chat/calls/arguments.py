"""A function's schema."""

from typing import Any

from ..key_order import Schema, keywords


class Arguments(Schema):
    def __init__(self, function: dict[str, Any]) -> None:
        root = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in root and not root.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            root = {"additionalProperties": False} | root  # a function takes no arguments but its own
        super().__init__(root, bool(function.get("strict")), f'the tool "{function.get("name")}"')

    @property
    def properties(self) -> dict[str, Any]:
        found = keywords(self.resolved(self.root)).get("properties")
        return found if isinstance(found, dict) else {}
