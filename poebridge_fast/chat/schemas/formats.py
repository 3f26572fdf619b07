"""The string formats for which llguidance allows texts that a parser rejects, such as 2023-02-29.

Each pattern keeps to what both the format's RFC and Pydantic take. llguidance's own `uuid`, `ipv4` and `ipv6`
need no help. These forms are left out:

- `date`, `time`, `date-time`: the year 0, leap seconds, a lower-case `t` or `z`, and more than nine decimals.
- `duration`: numbers of more than six digits, or eight for seconds.
- `hostname`: Punycode, such as `xn--`.
- `email`: Punycode, a quoted name, and a domain that has no dot or is an address.
- `uri`: a scheme in capitals, and a web address without a valid host or port.
- `ipv6`: an address that ends in an IPv4 one.
"""

from typing import Any


def _any(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


_FOURTH = _any("0[48]", "[2468][048]", "[13579][26]")  # 04 to 96
_YEAR = _any("[1-9][0-9]{3}", "0[1-9][0-9]{2}", "00[1-9][0-9]", "000[1-9]")
_DAY = _any(
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])", "(?:0[13-9]|1[0-2])-(?:29|30)", "(?:0[13578]|1[02])-31"
)
_DATE = _any(f"{_YEAR}-{_DAY}", f"(?:[0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29")
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"

# With more digits, their sum could overflow.
_Y, _M, _W, _D, _H, _S = (f"[0-9]{{1,{8 if unit == 'S' else 6}}}{unit}" for unit in "YMWDHS")
_HOURS = "T" + _any(f"{_H}(?:{_M}(?:{_S})?)?", f"{_M}(?:{_S})?", _S)
_DAYS = _any(f"{_Y}(?:{_M}(?:{_D})?)?", f"{_M}(?:{_D})?", _D)


def _label(first: str = "[A-Za-z0-9]", last: str = "[A-Za-z0-9]") -> str:
    """Of a domain. Hyphens in its third and fourth places would promise Punycode, which no pattern checks."""
    inner = "[A-Za-z0-9-]"
    middle = _any(f"{inner}{{0,2}}", f"{inner}(?:[A-Za-z0-9]{inner}|-[A-Za-z0-9]){inner}{{0,58}}")
    return f"{first}(?:{middle}{last})?"


_LABELS = rf"(?:{_label()}\.)"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"


def _groups(most: int) -> str:
    """Of an IPv6 address, on one side of its gap."""
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


def _scheme_besides(words: list[str], allowed: str = "abcdefghijklmnopqrstuvwxyz") -> str:
    """In lower case. It calls itself for what may follow each of the words' first letters."""
    later, firsts = "abcdefghijklmnopqrstuvwxyz0123456789+.-", sorted({word[0] for word in words if word})
    found = [f"[{''.join(x for x in allowed if x not in firsts)}][a-z0-9+.-]*"]
    for first in firsts:
        rests = [word[1:] for word in words if word.startswith(first)]
        found.append(first + _scheme_besides(rests, later) + "?" * ("" not in rests))
    return _any(*found)


def _escaped(more: str) -> str:
    """One character of a URI."""
    return _any(f"[{more}A-Za-z0-9._~!$&'()*+,;=-]", "%[0-9A-Fa-f]{2}")


_GROUP, _BYTE = "[0-9A-Fa-f]{1,4}", _any("[1-9]?[0-9]", "1[0-9]{2}", "2[0-4][0-9]", "25[0-5]")
_IPV6 = _any(f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)))
# A name that ends in a number would be read as an address.
_HOST = _any(f"{_LABELS}*{_label(first='[A-Za-z]')}", rf"{_BYTE}(?:\.{_BYTE}){{3}}", rf"\[{_IPV6}\]")
_PORT = _any("[0-9]{1,4}", "[1-5][0-9]{4}", "6[0-4][0-9]{3}", "65[0-4][0-9]{2}", "655[0-2][0-9]", "6553[0-5]")
_USER, _PATH = f"(?:{_escaped(':')}+@)?", f"(?:/{_escaped(':@/')}*)?"
_WEB = ["http", "https", "ws", "wss", "ftp"]  # these must have a host
_OTHER = _any(
    rf"//(?:{_USER}(?:{_escaped('')}+|\[{_IPV6}\])(?::{_PORT})?)?{_PATH}", f"/?(?:{_escaped(':@')}+{_PATH})?"
)
_URI = _any(
    f"{_any(*_WEB)}://{_USER}{_HOST}(?::{_PORT})?{_PATH}",
    f"file://{_HOST}?{_PATH}",
    f"{_scheme_besides([*_WEB, 'file'])}:{_OTHER}",
)


def _whole(pattern: str) -> dict[str, Any]:
    return {"pattern": f"^{pattern}$"}


_SCHEMAS = {
    "date": [_whole(_DATE)],
    "time": [_whole(_TIME)],
    "date-time": [_whole(f"{_DATE}T{_TIME}")],
    "duration": [_whole("P" + _any(f"{_DAYS}(?:{_HOURS})?", _HOURS, _W))],
    "hostname": [_whole(_LABELS + "*" + _label()), {"maxLength": 253}],
    "email": [
        _whole(rf"{_ATOM}(?:\.{_ATOM})*@{_LABELS}+{_label(last='[A-Za-z]', first='[A-Za-z]')}"),
        _whole("[!-?A-~]{1,64}@[!-~]{1,189}"),  # 254 characters in all
    ],
    "uri": [_whole(rf"{_URI}(?:\?{_escaped(':@/?')}*)?(?:#{_escaped(':@/?')}*)?")],
}


def spelt_out(schema: dict[str, Any]) -> dict[str, Any]:
    """With patterns in place of its `format`, if that is one of these. Its own limits hold beside them."""
    if schema.get("format") not in _SCHEMAS:
        return schema
    rest = {key: value for key, value in schema.items() if key != "format"}
    return rest | {"allOf": [*schema.get("allOf", ()), *_SCHEMAS[schema["format"]]]}
