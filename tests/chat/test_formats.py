"""Each string format that is enforced, beside a parser that knows nothing of its pattern."""

import calendar
import copy
import datetime
import ipaddress
import json
import random
import re
import uuid
from email.headerregistry import Address

import idna
import pytest
from pydantic import AnyUrl, TypeAdapter

from poebridge_fast.chat.schemas import formats

from . import test_schemas
from .test_schemas import array, closed

writer = test_schemas.writer


def pydantic(kind):
    return TypeAdapter(kind).validate_python


def email(text):
    address = Address(addr_spec=text)
    assert len(address.username) <= 64 and len(text) <= 254 and b"." in idna.encode(address.domain)


LONG = ".".join(["a" * 63] * 4)
# A format's parsers, texts that it must allow, and texts that it must not.
FORMATS = {
    "date": (
        [pydantic(datetime.date), datetime.date.fromisoformat],
        "2024-02-29 2000-02-29 0001-01-01 9999-12-31",
        "2023-02-29 1900-02-29 0000-01-01 0000-02-29 2023-04-31",
    ),
    "time": (
        [pydantic(datetime.time), datetime.time.fromisoformat],
        "10:00:59Z 23:59:00.125-05:30",
        "10:00:60Z 24:00:00Z 10:00:00 10:00:00z",
    ),
    "date-time": (
        [pydantic(datetime.datetime), datetime.datetime.fromisoformat],
        "2024-02-29T10:00:00Z 1999-12-31T23:59:59.5+01:00",
        "2023-02-29T10:00:00Z 2024-01-01T10:00:60Z 0000-01-01T00:00:00Z",
    ),
    "duration": (
        [pydantic(datetime.timedelta)],
        "P3D PT1H30M P2W P999999Y999999M999999DT999999H999999M99999999S",
        "P PT P9999999Y PT9999999H",
    ),
    "uuid": ([pydantic(uuid.UUID)], str(uuid.UUID(int=7)), "7"),
    "ipv4": ([ipaddress.IPv4Address], "0.0.0.0 10.1.255.9", "01.1.1.1 256.1.1.1"),
    "ipv6": ([ipaddress.IPv6Address], ":: ::1 2001:db8::8a2e:7334", "1::2::3 1:2"),
    "hostname": ([idna.encode], f"localhost a-b.example.com {LONG[2:]}", f"-a a..b xn--a.com {LONG[1:]}"),
    "email": (
        [email],
        f"a.b+c@example.co.uk {'a' * 64}@b.de",
        f"a@b a..b@c.de a@b.1 a@[1.1.1.1] {'a' * 65}@b.de a@{'b' * 64}.de a@{LONG[2:]}",
    ),
    "uri": (
        [pydantic(AnyUrl)],
        "https://a.example/b%20c?d=e#f http://u:p@[::1]:65535 http://10.0.0.1/ urn:isbn:1 mailto:a@b.de "
        "file:///a s3://my_bucket/a sqlite:///a h:a httpx:a",
        "http: http:// https:%20 http://a:65536 http://a%20b http://1.2.3.256 http://[v1.a] a://:80 /a",
    ),
}


def of(name, **limits):
    return {"type": "string", "format": name, **limits}


def allowed(writer, schema, texts, is_strict=True):
    return [*map(json.loads, writer.allowed(schema, map(json.dumps, texts), is_strict))]


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_format_allows(writer, name):
    parsers, good, bad = FORMATS[name]
    for is_strict in (True, False):
        assert allowed(writer, of(name), f"{good} {bad}".split(), is_strict) == good.split()
    for text in good.split():
        for parse in parsers:
            parse(text)


@pytest.mark.parametrize("name", FORMATS)
def test_every_finished_string_is_read_by_its_formats_parsers(writer, name):
    draw, fresh, finished = random.Random(0), writer.matcher(of(name)), 0
    for liked in ["", "0", "9", "0269", "a-.@", "htps:/", "f:/[]1.", "ws:/@%0x."] * 12:
        text = writer.answer(constraint := copy.copy(fresh), draw, tuple(liked))
        assert constraint.error is None
        for parse in FORMATS[name][0] if text else ():
            parse(json.loads(text))
        finished += text is not None
    assert finished > 20


def test_just_the_leap_years_have_a_leap_day():
    (part,) = formats.spelt_out(of("date"))["allOf"]
    years = [year for year in range(10_000) if re.match(part["pattern"], f"{year:04}-02-29")]
    assert years == [year for year in range(1, 10_000) if calendar.isleap(year)]


def test_a_format_holds_beside_other_limits_and_in_any_place(writer):
    dates = ["2024-02-29", "2023-02-29", "2024-03-01", "2024-02-30"]
    for schema in (of("date", pattern="-02-"), {"allOf": [of("date"), {"pattern": "-02-"}]}):
        assert allowed(writer, schema, dates) == dates[:1]
    emails = ["ab@cd.de", "a@b.de", "abc@def.de", "ab@cdefg"]
    assert allowed(writer, of("email", minLength=7, maxLength=9), emails) == emails[:1]
    assert allowed(writer, of("date", enum=dates), dates) == dates[::2]
    linked = closed(format=array({"anyOf": [{"$ref": "#/$defs/a"}]})) | {"$defs": {"a": of("date")}}
    assert allowed(writer, linked, [{"format": [x]} for x in dates[:2]]) == [{"format": dates[:1]}]
    assert allowed(writer, {"const": {"format": "date"}}, [{"format": "date"}]) == [{"format": "date"}]
