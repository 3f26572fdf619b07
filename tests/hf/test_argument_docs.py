"""docs/generate-arguments.md says what the code does."""

import inspect
import re
from pathlib import Path

from transformers import GenerationMixin

from poebridge_fast import config
from poebridge_fast.hf import arguments

PAGE = (Path(__file__).parents[2] / "docs" / "generate-arguments.md").read_text(encoding="utf-8")


def listed(place):
    rows = re.findall(rf"^\| {place}[^|]*\|(.*)\|$", PAGE.split("\n## ")[0], re.MULTILINE)
    return re.findall(r"`(\w+)`", " ".join(rows))


def test_every_setting_is_in_its_row():
    for place, names in (
        ("in the graph", arguments.IN_GRAPH),
        ("uncaptured", arguments.UNCAPTURED),
        ("on the host", arguments.ON_HOST),
        ("nowhere", arguments.WITHOUT_EFFECT),
        ("(?:nowhere|in the graph: drafting)", arguments.DRAFTING),
        ("refused", arguments.REFUSED + arguments.REFUSED_ARGUMENTS),
    ):
        assert set(names) <= set(listed(place)), place


def test_every_argument_is_listed_once():
    names = listed("")
    parameters = set(inspect.signature(GenerationMixin.generate).parameters) - {"self", "kwargs"}
    assert {*parameters, *arguments.ARGUMENTS} <= set(names) and len(names) == len(set(names))


def test_the_limits():
    api = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    limits = dict(re.findall(r"^\| `(\w+)` \|.*\| ([\d,]*\d)[^|]*\|$", api, re.MULTILINE))
    assert limits["n_parallel_samples"] == f"{config.MAX_CANDIDATES:,}"
    assert limits["verify_window_size"] == f"{config.MAX_WINDOW:,}"
    assert limits["tree_size"] == f"{config.MAX_TREE_SIZE:,}"
    assert limits["max_lookahead"] == f"{config.MAX_LOOKAHEAD:,}"
    assert f"up to {config.MAX_BATCH:,} left-padded sequences" in api
