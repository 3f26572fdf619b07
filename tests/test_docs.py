"""The README's and the API page's examples run, and links between pages hold."""

import re
import shlex
from pathlib import Path

import pytest

from poebridge_fast import presets, toy
from poebridge_fast.cli.main import main

from . import hub

ROOT = Path(__file__).parents[1]
STAND_INS = {
    presets.SMOL[0]: toy.BLOCK_DRAFT,
    presets.SMOL[1]: toy.TARGET,
    "What is the capital of France?": toy.EXAMPLE,
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_python_examples(capsys):
    names = {}
    (example,) = blocks("README.md", "python")
    for theirs, ours in STAND_INS.items():
        example = example.replace(f'"{theirs}"', repr(ours))
    exec(example, names)
    assert "\\boxed{8}" in capsys.readouterr().out
    for example in blocks("docs/api.md", "python"):
        exec(example, names)
    assert names["rounds"] and names["verdict"].lengths.min() >= 1


@pytest.mark.slow
@pytest.mark.download
def test_the_readmes_example_as_it_stands(capsys):
    for name in presets.SMOL:
        hub.require(name)
    exec(blocks("README.md", "python")[0], {})
    assert "Paris" in capsys.readouterr().out


def test_command_examples(capsys):
    commands = [shlex.split(line) for block in blocks("README.md", "sh") for line in block.splitlines()]
    ours = [command[1:] for command in commands if command[0] == "poebridge"]
    assert [main(arguments) for arguments in ours] == [0, 0, 0]
    assert "\\boxed{8}" in capsys.readouterr().out
    assert all(
        f"\n{command[1]}:" in (ROOT / "Makefile").read_text() for command in commands if command[0] == "make"
    )


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
