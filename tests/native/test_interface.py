"""A native library that was built for another interface is never called."""

import importlib.util
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from poebridge_kernels.cpu import program

pytestmark = pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")


@pytest.mark.parametrize(
    "source",
    ["", f"int poebridge_interface(void) {{ return {program.INTERFACE + 1}; }}"],
    ids=["none", "other"],
)
def test_a_stale_library_is_not_used(source, tmp_path, monkeypatch):
    (tmp_path / "stale.c").write_text(source + "int poebridge_instruction_set(void) { return 0; }")
    built = str(tmp_path / "stale.so")
    subprocess.run(["gcc", "-shared", "-fPIC", tmp_path / "stale.c", "-o", built], check=True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: SimpleNamespace(origin=built))
    with pytest.warns(UserWarning, match="stale.so was built from another .* install this package again"):
        assert program._load() is None
