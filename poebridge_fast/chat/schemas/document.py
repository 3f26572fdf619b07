"""Where the parts of a schema lie, and what its links point to. No link leads outside the schema."""

from typing import Any
from urllib.parse import unquote, urljoin

from .limits import MOST_DEPTH, LimitError


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self._named: dict[tuple[str, str], Any] = {("", ""): root}  # by `$id` and `$anchor`
        self._found: dict[int, tuple[str, str]] = {}  # each object's place and `$id`, by its identity
        self._scan(root, "#", "", 1)

    def place(self, schema: dict[str, Any]) -> str:
        """As a JSON pointer."""
        return self._found[id(schema)][0]

    def target(self, schema: dict[str, Any]) -> dict[str, Any] | bool:
        """Of the schema's `$ref`."""
        address, _, fragment = str(schema["$ref"]).partition("#")
        anchor, *steps = unquote(fragment).split("/")
        found = self._named.get((_joined(self._found[id(schema)][1], address), anchor))
        for step in steps:
            if isinstance(found, list) and step.isdecimal() and int(step) < len(found):
                found = found[int(step)]
            else:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, dict | bool):
            raise ValueError('a "$ref" must point to a part of its own schema')
        return found

    def _scan(self, value: dict[str, Any] | list[Any], place: str, base: str, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise LimitError(f"{MOST_DEPTH} levels", place)
        if isinstance(value, dict):
            if isinstance(name := value.get("$id"), str):
                address, _, anchor = name.partition("#")
                base = _joined(base, address)
                self._named.setdefault((base, anchor), value)
            if isinstance(anchor_name := value.get("$anchor"), str):
                self._named.setdefault((base, anchor_name), value)
            self._found[id(value)] = place, base
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, dict | list):
                step = str(key)[:60].replace("~", "~0").replace("/", "~1")
                self._scan(each, f"{place}/{step}", base, depth + 1)


def _joined(base: str, address: str) -> str:
    """Only its end is kept, so that a long `$id` costs no more for each link."""
    return urljoin(base, address)[-500:] if address else base
