"""With no GPU: every kernel, as models of the true shapes launch it, compiles for each GPU and fits it.

`python -m tests.offline_compile 90` prints each kernel's registers, shared memory and load widths. For
sm_80 and sm_90, the tests also require no spills, and 16-byte loads in the sweeps, attention, RMSNorm and
SwiGLU.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from poebridge_kernels.packed import PACKINGS

ROOT = Path(__file__).parents[2]
SWEEPS = {"draft_sweep_kernel", "bridge_sweep_kernel", "residual_kernel", "walk_sweep_kernel"}
STREAMING = {"rms_norm_kernel", "swiglu_kernel", "keep_path_kernel", "attention_kernel"}
MATMULS = {"matmul_packed_kernel", "sum_parts_kernel", "expert_matmul_kernel", "mix_kernel"}
DELTA_RULE = {"delta_systems_kernel", "delta_scan_kernel"}
FP8 = {"quantize_kernel", "swiglu_fp8_kernel"}
# The shared memory that a program may have, in KB, and attention's instruction. Triton gives a T4 none.
OTHER_CARDS = {
    "75": (64, None),
    "86": (99, "mma.sync"),
    "89": (99, "mma.sync"),
    "100": (227, "tcgen05"),
    "120": (99, "mma.sync"),
    "gfx942": (64, "mfma"),
}


def compiled(arch, *flags):
    pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "kernels")]))
    done = subprocess.run(
        [sys.executable, "-m", "tests.offline_compile", arch, *flags],
        cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path}, capture_output=True,
        text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    if "--packed" in flags:
        return kernels

    sources = "".join(path.read_text() for path in ROOT.glob("kernels/poebridge_kernels/*/*.py"))
    lacking = set() if arch in ("89", "90", "100", "120") else FP8
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", sources)) - lacking
    return kernels


def attention_instructions(kernels):
    return {kernel["tensor_cores"] for kernel in kernels if kernel["name"] == "attention_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "tensor_cores"), [("80", "mma.sync"), ("90", "wgmma")])
def test_kernels_compile_with_wide_loads_and_no_spills(arch, tensor_cores):
    kernels = compiled(arch)
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= 99 * 1024, kernel
        if kernel["name"] in SWEEPS | STREAMING | MATMULS | FP8:
            is_short = kernel["row_size"] == 128  # a delta rule's head: 8 bytes for each thread of a warp
            scalars = kernel["name"] == "rms_norm_kernel"  # Gemma 4's factor of the residual
            assert (kernel["wide_loads"] > 0 or is_short) and kernel["two_byte_loads"] <= scalars, kernel
        if kernel["name"] in DELTA_RULE:
            assert kernel["wide_loads"] > 0 and kernel["tensor_cores"] is not None, kernel
    assert tensor_cores in attention_instructions(kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "tensor_cores"), [("80", "mma.sync"), ("89", "mma.sync"), ("90", "wgmma")])
def test_packed_weights_stream_from_wide_loads_through_registers_to_the_tensor_cores(arch, tensor_cores):
    kernels = compiled(arch, "--packed")
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0 and kernel["shared_bytes"] <= 99 * 1024, kernel
    in_16_bits = [kernel for kernel in kernels if kernel["tensor_cores"] == tensor_cores]
    tallest = len(PACKINGS) - 1 if arch == "90" else 0  # tiles of 128 rows, which Q6_K lacks
    assert len(in_16_bits) == 5 * len(PACKINGS) + tallest + 2 * 7  # seven formats are compiled in float16 too
    for kernel in in_16_bits:
        assert kernel["wide_loads"] > 0, kernel
        assert kernel["two_byte_loads"] == kernel["shared_stores_in_loop"] == 0, kernel


@pytest.mark.slow
@pytest.mark.parametrize("arch", OTHER_CARDS)
def test_kernels_compile_for_other_cards_and_fit_their_shared_memory(arch):
    kernels, (kilobytes, tensor_cores) = compiled(arch, "--brief"), OTHER_CARDS[arch]
    assert max(kernel["shared_bytes"] for kernel in kernels) <= kilobytes * 1024
    assert tensor_cores in attention_instructions(kernels)
