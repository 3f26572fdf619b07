"""The checks that `make demo` makes for itself, and the Triton that it installs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="needs make")


def demo(folder, start_up, *arguments):
    """Runs it in `folder`, where every Python begins with the code `start_up`."""
    (folder / "sitecustomize.py").write_text(start_up)
    path = os.pathsep.join(map(str, (folder, ROOT)))
    command = [
        "make",
        "--no-print-directory",
        "-f",
        ROOT / "Makefile",
        "demo",
        f"PYTHON={sys.executable}",
        *arguments,
    ]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


def test_an_old_python_is_refused_before_anything_is_built(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    result = demo(tmp_path, "import sys; sys.version_info = (3, 10, 12)")
    assert result.returncode != 0 and not (tmp_path / ".venv").exists()
    assert f"needs Python 3.11 or later, but {sys.executable} is 3.10" in result.stderr


def test_ci_compiles_with_the_triton_that_the_demo_installs(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    command = ["make", "--dry-run", "-f", ROOT / "Makefile", "test-pinned"]
    planned = subprocess.check_output(command, cwd=tmp_path, text=True)
    folder, triton = re.search(r"--target (\S+) triton==(\S+)", planned).groups()
    assert (re.search(r'"torch==(\S+)"', planned)[1], triton) == ("2.13.0", "3.7.1"), "move both pins at once"
    assert re.search(rf"PYTHONPATH=\S+{folder} .*test_compile.py", planned)
    assert "make test-pinned" in (ROOT / ".ci/run").read_text()


@pytest.mark.slow
def test_the_demo_begins_with_why_the_gpu_is_unused(tmp_path):
    (tmp_path / "python").write_text(f'#!/bin/sh\n[ "$1" = -m ] || exec "{sys.executable}" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    old_driver = "import pytest, tests.machines as m; m.with_failing_cuda(pytest.MonkeyPatch())"
    # This python runs no module, so the demo stops before it loads a model.
    result = demo(tmp_path, old_driver, "--old-file=.venv/.base", f"BIN={tmp_path}")
    assert result.stdout.startswith("== Device: cpu (the GPU is unused: the NVIDIA driver is too old")
