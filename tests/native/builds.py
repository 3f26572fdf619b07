"""Other builds of the native library. `replay.c` runs them in a process of their own."""

import contextlib
import platform
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from poebridge_kernels.cpu import program

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels/poebridge_kernels/cpu/src"
FLAGS = ["-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
# SIMDe takes minutes to compile, so a CPU that has AVX-512 uses its own. The sanitiser cannot see real AMX.
NEEDS_SIMDE = "avx512_bf16" not in program.INSTRUCTION_SETS
SIMDE = ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-include", HERE / "emulated_avx512.h"]
EMULATING = [*(SIMDE if NEEDS_SIMDE else ["-include", "immintrin.h"]), "-include", HERE / "emulated_amx.h"]


class Build(NamedTuple):
    compiler: str
    flags: tuple[str, ...]
    instruction_sets: tuple[str, ...]
    runner: tuple[str, ...] = ()


BUILDS = {
    # With emulation, any x86 machine checks every x86 kernel.
    "sanitised": Build(
        "gcc",
        ("-O1", "-fsanitize=address", "-DEMULATES_AVX512"),
        ("amx", "avx512_bf16", "avx512", "avx2", "portable"),
    ),
    "arm": Build(
        "aarch64-linux-gnu-gcc", ("-O3",), ("portable",), ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    ),
}


def compiled(build, folder):
    if missing := [tool for tool in (build.compiler, *build.runner[:1]) if shutil.which(tool) is None]:
        pytest.skip(f"needs {missing[0]}")
    emulates = "-DEMULATES_AVX512" in build.flags
    if (
        emulates
        and NEEDS_SIMDE
        and not (platform.machine() == "x86_64" and Path("/usr/include/simde").exists())
    ):
        pytest.skip("needs SIMDe, on x86")

    def compile_one(source):
        own = EMULATING if emulates and source.stem.startswith(("avx512", "amx")) else []
        command = [
            build.compiler,
            *FLAGS,
            *build.flags,
            *own,
            "-c",
            source,
            "-o",
            folder / f"{source.stem}.o",
        ]
        subprocess.run(command, check=True)
        return command[-1]

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, [*sorted(SOURCES.glob("*.c")), HERE / "replay.c"]))
    subprocess.run(
        [build.compiler, *FLAGS, *build.flags, *objects, "-lm", "-o", folder / "replay"], check=True
    )
    return [*build.runner, folder / "replay"]


@contextlib.contextmanager
def replaying(command):
    """Meanwhile, every pass runs in that process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process, pytest.MonkeyPatch.context() as patch:

        def execute(described, tensors):
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
            views = [torch.empty(0, dtype=torch.uint8).set_(each).numpy() for each in storages.values()]
            blocks = [described.steps, described.rows, described.tensors, *(v.tobytes() for v in views)]
            process.stdin.write(_numbers(*described[3:], len(blocks)))
            for block in blocks:
                process.stdin.write(_numbers(len(block)) + block)
            for tensor in tensors:
                base = tensor.untyped_storage().data_ptr()
                process.stdin.write(_numbers(list(storages).index(base), tensor.data_ptr() - base))
            process.stdin.flush()
            for view in views:
                result = process.stdout.read(len(view))
                assert len(result) == len(view), "the replay has stopped; see its stderr"
                if result != view.tobytes():  # a mapped file may be read-only
                    view.data[:] = result

        patch.setattr(program, "execute", execute)
        yield
    assert process.returncode == 0


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)
