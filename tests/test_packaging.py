"""Installed copies run outside the checkout, on this environment's dependencies."""

import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from poebridge_fast import toy
from poebridge_fast.cli.main import main
from poebridge_fast.cli.terminal import printable

from .cli.test_cli import GREEDY, MINI, ROOT, greedy_answers

pytestmark = pytest.mark.slow

TOY = [toy.EXAMPLE, "--draft", "toy", "--target", "toy", "--device", "cpu", "--seed", "0"]
# Runs the installed `poebridge` script on both pairs, in one process, since importing torch is the slow part.
SCRIPT = """
import runpy, sys
site, runs, hidden = {site!r}, {runs!r}, {hidden!r}
sys.modules.update(dict.fromkeys(hidden))  # None makes an import fail
for argv in runs:
    sys.argv = ["poebridge", "generate", *argv]
    try:
        runpy.run_path(site + "/bin/poebridge", run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0, stop.code
if not hidden:
    import poebridge_kernels.sampling.verify
ours = [module.__file__ for name, module in sys.modules.items() if name.startswith("poebridge_")]
assert ours and all(file.startswith(site) for file in ours), ours
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The tracked files as they are now, in a repository of their own: a build leaves no litter here."""
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=folder)
    return folder


def pip(*arguments):
    """Offline, where this environment's setuptools can do the build."""
    recent = int(pytest.importorskip("setuptools").__version__.split(".")[0]) >= 77
    offline = ["--no-index", "--no-build-isolation"] if recent else []
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-cache-dir", *offline)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    pip("wheel", source, "--wheel-dir", folder)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_both_packages_and_nothing_else(source, wheel):
    want = {
        path.relative_to(package.parent).as_posix()
        for package in (source / "poebridge_fast", source / "kernels/poebridge_kernels")
        for path in package.rglob("*")
        if path.is_file()
    }
    assert {"poebridge_kernels/sampling/verify.py", "poebridge_fast/toy/draft/model.safetensors"} <= want
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found - {"poebridge_kernels/cpu/_native.abi3.so"} == want  # which is built where it can be


def test_it_installs_without_a_compiler(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    pip("install", f"git+{source.as_uri()}", "--target", tmp_path)
    assert (tmp_path / "poebridge_kernels/cpu/program.py").exists() and not list(tmp_path.rglob("*.so"))


@pytest.mark.parametrize(("origin", "without_triton"), [("wheel", True), ("git", False)])
def test_an_installed_copy_generates(source, wheel, tmp_path, capsys, origin, without_triton):
    site = tmp_path / "site"
    pip("install", wheel if origin == "wheel" else f"git+{source.as_uri()}", "--target", site)
    hidden = ["triton"] if without_triton or importlib.util.find_spec("triton") is None else []
    script = SCRIPT.format(site=str(site), runs=[["Hello", *MINI, *GREEDY], TOY], hidden=hidden)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    out = run(sys.executable, "-c", script, cwd=tmp_path, env=environment)
    assert main(["generate", *TOY]) == 0
    assert out == printable(greedy_answers(["Hello"])[0]) + "\n" + capsys.readouterr().out
