"""Every kernel, as 7B and 8B pairs launch it, compiles well for A100 and H100. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SWEEPS = {"draft_sweep_kernel", "bridge_sweep_kernel", "residual_kernel", "walk_sweep_kernel"}
STREAMING = {"rms_norm_kernel", "swiglu_kernel", "keep_path_kernel", "attention_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "tensor_cores"), [(80, "mma.sync"), (90, "wgmma")])
def test_kernels_compile_with_wide_loads_and_no_spills(capability, tensor_cores):
    pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "kernels")]))
    done = subprocess.run(
        [sys.executable, "-m", "tests.offline_compile", str(capability)],
        cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path}, capture_output=True,
        text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    sources = "".join(path.read_text() for path in ROOT.glob("kernels/poebridge_kernels/*/*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", sources))
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= 99 * 1024, kernel  # all that a 24 GB consumer card has
        if kernel["name"] in SWEEPS | STREAMING:
            assert kernel["wide_loads"] > 0 and kernel["two_byte_loads"] == 0, kernel
    assert tensor_cores in {
        kernel["tensor_cores"] for kernel in kernels if kernel["name"] == "attention_kernel"
    }
