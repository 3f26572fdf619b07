"""Schemas that would crash or stall llguidance, for the soak and the tests."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]
INTEGER, LONG = {"type": "integer"}, {"const": "x" * 4000}


def array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def string(pattern: str, **more: Any) -> Schema:
    return {"type": "string", "pattern": pattern, **more}


def optional(count: int, prefix: str = "p") -> Schema:
    return {"type": "object", "properties": {f"{prefix}{i}": {} for i in range(count)}}


def late(schema: Schema) -> Schema:
    """Behind a choice, so that the first mask does not meet it."""
    named = {"a": {"type": "boolean"}, "b": schema}
    return {"type": "object", "properties": named, "required": ["a", "b"], "additionalProperties": False}


def chain(length: int, around: Callable[[Schema], Schema], last: Schema) -> Schema:
    links = {f"d{i}": around({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": last}} | late({"$ref": "#/$defs/d0"})


def nested(depth: int, around: Callable[[Schema], Schema], last: Schema) -> Schema:
    for _ in range(depth):
        last = around(last)
    return last


def _twice(schema: Schema) -> Schema:
    return {"type": "array", "prefixItems": [schema, schema], "minItems": 2, "items": False}


# Past a stated limit, and so refused whether they are strict or not.
TOO_LARGE: dict[str, Schema] = {
    "chained links": chain(1200, array, INTEGER),
    "bare links": chain(1200, dict, INTEGER),
    "many links": {
        "$defs": {f"d{i}": {"const": i} for i in range(1200)},
        "anyOf": [{"$ref": f"#/$defs/d{i}"} for i in range(1200)],
    },
    "deep arrays": nested(120, array, INTEGER),
    "a deep const": {"const": nested(120, lambda x: {"a": x}, {})},
    "optional properties": optional(9000),
    "required names": {"type": "object", "required": [f"p{i}" for i in range(9000)]},
    "a long const": {"const": "x" * 200_000},
    "a long key": optional(1, "k" * 100_000),
    "a long pattern": string("a?" * 50_000),
    "many bytes": {"enum": [f"value {i}" for i in range(40_000)]},
}
# Within the limits. Each is answered, or refused when it proves too costly.
COSTLY: dict[str, Schema] = {
    "wide objects": {"anyOf": [optional(1000, prefix) for prefix in "abcdefghijklmnop"]},
    "unions that multiply": {
        "allOf": [{"anyOf": [{"properties": {f"k{i}": {"const": j}}} for j in range(2)]} for i in range(30)]
    },
    "links that multiply": chain(22, lambda x: {"allOf": [{"type": "array"}, _twice(x)]}, optional(50)),
    "disjoint choices": {"oneOf": [{"const": f"{i}"} for i in range(12_000)]},
    "patterns for keys": {"patternProperties": {f"^k{i}[a-z]+$": INTEGER for i in range(1000)}},
    "a forced tree": chain(30, _twice, LONG),
    "a forced list": late(array(LONG, minItems=100_000)),
    "a forced list in two parts": late({"allOf": [array({}, minItems=9000), array(string("^a{3000}$"))]}),
    "no end": {"$defs": {"x": {"type": "array", "prefixItems": [LONG, {"$ref": "#/$defs/x"}], "minItems": 2}}}
    | late({"$ref": "#/$defs/x"}),
    "an endless key": {
        "$defs": {
            "x": {
                "type": "object",
                "properties": {"k" * 4000: {"$ref": "#/$defs/x"}},
                "required": ["k" * 4000],
                "additionalProperties": False,
            }
        }
    }
    | late({"$ref": "#/$defs/x"}),
    "only itself": {"$ref": "#"},
    "a huge count": late(array(INTEGER, minItems=10**7, maxItems=2**63)),
    "a huge count of objects": late(array(optional(2), maxItems=2**63)),
    "a huge length": late({"type": "string", "maxLength": 2**63}),
    "a huge multiple": late(INTEGER | {"multipleOf": 4_000_000_007}),
    "nested repeats": late(string("^((a{1000}){1000}){1000}$")),
    "deep groups": late(string("(" * 4000 + "a" + ")" * 4000)),
    "optional letters": late(string("^" + "[a-z]?" * 1300 + "$")),
    "large classes": late(string(r"\p{L}" * 1600)),
    "many states": late(string("[a-m].{100}[n-z]")),
    "ambiguous words": late(string(r"^(\w+\s?){1,500}$")),
    "many strings at once": late({"anyOf": [string(f"^[^{chr(256 + i)}]*$") for i in range(500)]}),
    "slow masks": late({"anyOf": [array({"type": "string", "maxLength": 900 + i}) for i in range(60)]}),
}
