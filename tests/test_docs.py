"""The README's and the API page's examples run, and links between pages hold."""

import re
import shlex
from pathlib import Path

import pytest

from poebridge_fast import toy
from poebridge_fast.cli.main import main

ROOT = Path(__file__).parents[1]
STAND_INS = {
    "z-lab/Qwen3-8B-DFlash-b16": toy.BLOCK_DRAFT,
    "Qwen/Qwen3-8B": toy.TARGET,
    "How many primes lie below 100?": toy.EXAMPLE,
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


def test_command_examples(capsys):
    commands = [shlex.split(line) for block in blocks("README.md", "sh") for line in block.splitlines()]
    ours = [command[1:] for command in commands if command[0] == "poebridge"]
    assert [main(arguments) for arguments in ours] == [0, 0, 0]
    assert "\\boxed{8}" in capsys.readouterr().out
    assert all(
        f"\n{command[1]}:" in (ROOT / "Makefile").read_text() for command in commands if command[0] == "make"
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
