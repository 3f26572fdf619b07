"""What this machine's cores can do at best: read memory, and multiply. Each call measures it anew."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

# For each instruction set and format: the instruction that multiplies, its registers, and its products.
_FLOATS, _BYTES = ("vfmadd231ps", "zmm", 16), ("vpdpbusd", "zmm", 64)
_PAIRS = ("vdpbf16ps", "zmm", 32)
_INSTRUCTIONS = {
    "avx512_bf16": {"bfloat16": _PAIRS, "lossless": _PAIRS, "int8": _BYTES, "int4": _BYTES},
    "avx512": {"bfloat16": _FLOATS, "int8": _BYTES, "int4": _BYTES},
    "avx2": {
        "bfloat16": ("vfmadd231ps", "ymm", 8),
        "int8": ("vpmaddwd", "ymm", 16),
        "int4": ("vpmaddubsw", "ymm", 32),
    },
}


def _program(name: str, folder: Path, **macros: str) -> Callable[[], float]:
    folder.mkdir(parents=True, exist_ok=True)
    source, built = Path(__file__).with_name(f"{name}.c"), folder / "-".join([name, *macros.values()])
    defined = (f'-D{macro}="{value}"' for macro, value in macros.items())
    subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", *defined, source, "-o", built], check=True)
    return lambda: float(subprocess.check_output([built, str(torch.get_num_threads())]))


def bandwidth(folder: Path) -> Callable[[], float]:
    """In bytes a second. Its program is built in `folder`."""
    return _program("bandwidth", folder)


def arithmetic(folder: Path, instruction_set: str, kind: str) -> Callable[[], float] | None:
    """In products a second, with no loads and no scaling. None if it cannot be measured, as for AMX."""
    if kind not in _INSTRUCTIONS.get(instruction_set, ()):
        return None
    instruction, registers, products = _INSTRUCTIONS[instruction_set][kind]
    rate = _program("arithmetic", folder, INSTRUCTION=instruction, KIND=registers)
    return lambda: products * rate()
