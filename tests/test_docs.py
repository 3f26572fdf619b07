"""The manual's examples run, and its links hold."""

import contextlib
import doctest
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from poebridge_fast import ops, presets, toy
from poebridge_fast.cli.main import main

from . import hub

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), ROOT / "bench/results/README.md"})
ALONE, QUESTION = "HuggingFaceTB/SmolLM2-360M-Instruct", "What is the capital of France?"
STAND_INS = {
    presets.SMOL[0]: toy.BLOCK_DRAFT,
    presets.SMOL[1]: toy.TARGET,
    ALONE: toy.TARGET,
    QUESTION: toy.EXAMPLE,
}
ADDRESS, PATIENCE = "127.0.0.1:8000", 600  # the README's server; seconds, after which a command has hung
# The shell finds this environment's `poebridge`, and curl goes straight to loopback.
SHELL = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(*programs):
    """The README's shell commands that run these programs. A command's later lines are indented."""
    found = [each for block in blocks("README.md", "sh") for each in re.split(r"\n(?=\S)", block.strip())]
    return [each for each in found if not programs or each.startswith(programs)]


def with_stand_ins(example):
    for theirs, ours in STAND_INS.items():
        example = example.replace(theirs, ours)
    return example


def shell(command):
    done = subprocess.run(
        command, shell=True, env=os.environ | SHELL, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def serving(command, log):
    """Yields the address that the server names, once it is ready."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        pytest.importorskip(module)
    with (
        log.open("w") as file,
        subprocess.Popen(f"exec {command}", shell=True, env=os.environ | SHELL, stderr=file) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not (ready := re.search(r"serving .* at http://(\S+)/v1", log.read_text())):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield ready[1]
        finally:
            server.kill()


def content(reply):
    return json.loads(reply)["choices"][0]["message"]["content"]


@pytest.mark.slow
@pytest.mark.download
def test_the_readmes_examples_as_written(tmp_path):
    for name in (*presets.SMOL, ALONE):
        hub.require(name)
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        pytest.skip(f"another program listens on {ADDRESS}")

    (example,) = blocks("README.md", "python")
    assert "Paris" in shell(shlex.join([sys.executable, "-c", example]))
    (serve, generate, *others), (ask,) = commands("poebridge"), commands("curl")
    with serving(serve, tmp_path / "log") as address:
        assert address == ADDRESS
        assert "Paris" in content(shell(ask))
        assert "Paris" in shell(shlex.join([sys.executable, "-c", *blocks("docs/serving.md", "python")]))
    assert "Paris" in shell(generate)
    for command in others:
        shell(command)


def test_python_examples_with_stand_ins(capsys):
    names = {}
    (example,) = blocks("README.md", "python")
    exec(with_stand_ins(example), names)
    assert "\\boxed{8}" in capsys.readouterr().out
    for page in ("speed-up", "bridge", "quantising"):
        for example in blocks(f"docs/{page}.md", "python"):
            exec(with_stand_ins(example), names)
    assert names["output"].stats.reused_tokens > 0


def test_commands_with_stand_ins(capsys):
    _, *others = commands("poebridge")
    assert [main(shlex.split(with_stand_ins(each))[1:]) for each in others] == [0, 0, 0]
    assert "\\boxed{8}" in capsys.readouterr().out


@pytest.mark.slow
def test_server_examples_with_stand_ins(tmp_path):
    pytest.importorskip("openai")
    (serve,), (ask,) = commands("poebridge serve"), commands("curl")
    (client,) = blocks("docs/serving.md", "python")
    assert blocks("docs/serving.md", "sh") == [f"{serve}\n"]
    with serving(f"{with_stand_ins(serve)} --port 0 --max-new-tokens 72", tmp_path / "log") as address:
        assert ADDRESS in ask and ADDRESS in client
        assert "\\boxed{8}" in content(shell(with_stand_ins(ask).replace(ADDRESS, address)))
        client = with_stand_ins(client).replace(ADDRESS, address)
        assert "\\boxed{8}" in shell(shlex.join([sys.executable, "-c", client]))


def test_the_readmes_other_commands_install_and_test():
    """Running these would change the environment. test_packaging.py tests installing."""
    assert commands("pip", "make", "poebridge", "curl") == commands()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for command in commands("pip"):
        assert re.search(r"\.\[(\w+)\]", command)[1] in extras
    for command in commands("make"):
        assert f"\n{command.split()[1]}:" in (ROOT / "Makefile").read_text()


def test_the_examples_of_the_ops():
    result = doctest.testmod(ops)
    assert result.attempted and not result.failed


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_pages_that_the_code_names_exist():
    for folder in ("poebridge_fast", "kernels", "bench"):
        for file in (ROOT / folder).rglob("*.py"):
            for name in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8")):
                assert (ROOT / name).exists(), f"{file} names {name}"


def test_the_readme_links_to_every_page():
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in prose(MANUAL[0])] == []
