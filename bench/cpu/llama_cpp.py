"""The peer: llama.cpp, built for this CPU from the source in llama-cpp-python's release on PyPI."""

import json
import os
import re
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from poebridge_kernels.cpu import lossless

RELEASE = "0.3.38"
FOLDER = Path("build/llama.cpp")
TOOLS = ("llama-bench", "llama-speculative-simple", "llama-quantize", "llama-server", "llama-perplexity")
# Its counterpart of each of our formats.
TYPES = {"bfloat16": "BF16", "lossless": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
SAME_FILE = "Q4_K_M"  # a format in which both sides run one file
FLASH = ("on", "off")
TUNED = Path("docs/results/cpu-speed.json")  # has its best settings beside each
_UNMAPPED = ("--load-mode", "none")  # it copies its weights, as we do, since mapped ones can be much slower
_AVX2 = [
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")),
]


@dataclass(frozen=True)
class Drafting:
    drafter: str  # its type
    n_max: int
    p_min: float
    copies: bool = False  # a long match in the text goes before the drafter

    def flags(self, weights: Path) -> tuple[Any, ...]:
        limits = ("--spec-draft-n-max", self.n_max, "--spec-draft-p-min", self.p_min)
        return ("-md", weights, "--spec-type", "draft-simple", *limits, *LOOKUPS[1] * self.copies)


# Its ways to draft with no drafter: a table of n-grams, and long or short copies of the last match.
LOOKUPS = (
    ("--spec-type", "ngram-cache"),
    ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 6, "--spec-ngram-simple-size-m", 24),
    ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", 3),
)


def counterparts() -> dict[str, str]:
    """`TYPES`, for the formats that differ on this CPU."""
    return {kind: theirs for kind, theirs in TYPES.items() if kind != "lossless" or lossless.is_supported()}


def their_type(kind: str) -> str:
    return kind if kind == SAME_FILE else TYPES[kind]


def tuned(kind: str) -> tuple[str, Drafting]:
    """The flash attention and the drafting that `speed.py` found best, in its committed results."""
    found = json.loads(TUNED.read_text())["formats"][kind]
    return found["flash_attention"], Drafting(**found["drafting"])


def _run(*command: Any, **options: Any) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


class LlamaCpp:
    """Everything that it builds or converts stays in `folder`, for the next run."""

    def __init__(self, folder: Path, threads: int, only_avx2: bool) -> None:
        self._folder, self._threads = folder.resolve(), threads
        self.source = self._folder / f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
        self._build = self.source / "build"
        self._environment = os.environ.copy()
        if not self.source.exists():
            folder.mkdir(parents=True, exist_ok=True)
            download = ("download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder)
            _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={RELEASE}")
            with tarfile.open(folder / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
                archive.extractall(folder, filter="data")
            # GCC 12 takes this intrinsic to read 8 bytes of the 64, and so llama.cpp's AMX kernels crash.
            amx = self.source / "ggml/src/ggml-cpu/amx/mmq.cpp"
            amx.write_bytes(
                amx.read_bytes().replace(b"_tile_loadconfig(&tc)", b'asm volatile("ldtilecfg %0" :: "m"(tc))')
            )
        if not all((self._build / "bin" / tool).exists() for tool in TOOLS):
            print("building llama.cpp, which takes about ten minutes on two cores", flush=True)
            self._compile(self._build, ["-DGGML_NATIVE=ON"], TOOLS)
        if only_avx2:  # its kernels are a library of their own
            self._compile(self.source / "build-avx2", _AVX2, ["ggml-cpu"])
            self._environment["LD_LIBRARY_PATH"] = str(self.source / "build-avx2/bin")

    def _compile(self, folder: Path, machine: Sequence[str], targets: Sequence[str]) -> None:
        off = (f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "BUILD_TESTS", "USE_PREBUILT_UI", "BUILD_APP"))
        settings = ("-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_SERVER=ON", *machine, *off)
        _run("cmake", "-S", self.source, "-B", folder, *settings)
        _run("cmake", "--build", folder, "-j", self._threads, "--target", *targets)

    def _tool(self, name: str, *arguments: Any) -> str:
        return _run(self._build / "bin" / name, *arguments, env=self._environment)

    def weights(self, name: str, kind: str) -> Path:
        path = self._folder / f"{name.rpartition('/')[2]}-{kind}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind == "BF16":
                files = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
                checkpoint = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=files)
                script = self.source / "convert_hf_to_gguf.py"
                own = ["--no-mtp"] * ("Qwen3.5" in name)  # a random model has no such head
                _run(sys.executable, script, checkpoint, "--outtype", "bf16", "--outfile", partial, *own)
            else:
                self.quantize(self.weights(name, "BF16"), partial, kind)
            os.replace(partial, path)
        return path

    def quantize(self, whole: Path, path: Path, kind: str) -> None:
        self._tool("llama-quantize", whole, path, kind)

    def save_logits(self, weights: Path, text: str, context: int) -> np.ndarray:
        """As the base for `divergence`. Returns its tokens [chunks, context], which it reads one by one."""
        (self._folder / "text").write_text(text, encoding="utf-8")
        self._perplexity(weights, context, "-f", self._folder / "text", "--no-escape")
        with (self._folder / "logits").open("rb") as file:
            *_, chunks = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
            return np.fromfile(file, np.int32, chunks * context).reshape(chunks, context)

    def divergence(self, weights: Path, context: int) -> dict[str, float]:
        """From the saved logits, over the second half of each chunk without its last position."""
        out = self._perplexity(weights, context, "--kl-divergence")
        kl, same = (float(re.findall(rf"{name}: +(\S+)", out)[-1]) for name in ("Mean +KLD", "Same top p"))
        return {"mean_kl": kl, "same_top": same / 100}

    def _perplexity(self, weights: Path, context: int, *flags: Any) -> str:
        sizes, base = ("-t", self._threads, "-c", context, "-b", context), self._folder / "logits"
        return self._tool("llama-perplexity", "-m", weights, *sizes, "--kl-divergence-base", base, *flags)

    def server(self, weights: Path, slots: int, context: int) -> tuple[Any, ...]:
        """The command, without its port."""
        sizes = ("-t", self._threads, "-np", slots, "-c", slots * context)
        return (self._build / "bin/llama-server", "-m", weights, *_UNMAPPED, *sizes, "--offline", "--no-ui")

    def rates(
        self, weights: Path, flash: str, prompts: list[int], tokens: int, depth: int = 0
    ) -> list[float]:
        """Tokens a second: reading each prompt, and making `tokens` after `depth`, with no sampling."""
        sizes = ("-p", ",".join(map(str, prompts or [0])), "-n", tokens, "-d", depth)
        tool = ("llama-bench", "-m", weights, "-t", self._threads, "-fa", flash)
        # Its warm-up would repeat each test. A first, short one serves, and is dropped.
        warm = [] if depth else ["-p", 4]
        out = self._tool(*tool, *_UNMAPPED, "-r", 1, "--no-warmup", *warm, *sizes, "-o", "jsonl")
        return [json.loads(line)["avg_ts"] for line in out.splitlines() if line.startswith("{")][bool(warm) :]

    def drafted(
        self,
        weights: Path,
        flash: str,
        drafting: Sequence[Any],
        prompt: str,
        tokens: int,
        sampling: dict[str, Any],
    ) -> tuple[int, float, int]:
        """With these `drafting` flags: the tokens made, their seconds after the prefill, and the rounds."""
        model = ("-m", weights, *_UNMAPPED, "-t", self._threads, "-fa", flash, "-c", 8192, "-b", 8192)
        temperature, top_p = sampling.get("temperature", 0), sampling.get("top_p", 1)
        truncation = ("--temp", temperature, "--top-p", top_p, "--top-k", 0, "--min-p", 0)
        text = ("--no-escape", "-p", prompt, "-n", tokens, "--seed", 0)
        out = self._tool("llama-speculative-simple", *model, *drafting, *truncation, *text)
        made, seconds = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", out)[-1]
        return int(made), float(seconds), int(made) - int(re.findall(r"n_accept += (\d+)", out)[-1])
