"""What each weight format costs in accuracy and in memory: `python -m bench.cpu.formats OUTPUT`.

The text is the model's own sampled answers to prompts that nothing was tuned on. llama-perplexity cuts it
into chunks, and scores the second half of each. Each side is compared with its own float32 logits at those
positions, and runs its own kernels, so both include the rounding of inputs and of the cache. We also run
llama.cpp's files. Our way of rounding was tuned on this model. The peak while loading leaves out the
libraries' own memory.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from poebridge_fast import backends, fast_generate, load_draft_model, load_target, presets, toy
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.decoder.cache import Room
from poebridge_fast.models.decoder.native_decoder import decoder_for
from poebridge_fast.models.families import borrowing
from poebridge_kernels.layout import WindowLayout

from ..prompts import MEASURED, TOPICS
from .llama_cpp import FOLDER, LlamaCpp

DRAFTER, TARGET = presets.SMOL
CONTEXT = 256  # tokens in a chunk
THEIRS = ("Q8_0", "Q4_0", "Q4_K_M")


def _text(name: str, tokens: int) -> str:
    (model, tokenizer), draft = load_with_tokenizer(name, "cpu"), load_draft_model(DRAFTER, "cpu")
    answers: list[str] = []
    for prompt in MEASURED[: 2 * len(TOPICS)]:
        inputs = tokenizer(prompt.text(tokenizer), return_tensors="pt")
        ids = fast_generate(model, **inputs, draft_model=draft, do_sample=True, seed=0, max_new_tokens=tokens)
        answers += prompt.question, tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], True)
    return "\n\n".join(answers)


@torch.no_grad()
def _log_probabilities(model: Any, chunks: Tensor) -> Tensor:
    """On the native decoder, at the positions that llama-perplexity scores."""
    rows, backend, zero = [], backends.native, torch.zeros(1, dtype=torch.int64)
    decoder = decoder_for(borrowing.borrow(model), backend, Room(1, CONTEXT + 1))
    layout = WindowLayout(CONTEXT, zero, zero, zero + CONTEXT, CONTEXT, CONTEXT)
    for ids in chunks:
        hidden = decoder.hidden(ids[None], layout, backend.attend)
        rows.append(decoder.logits(hidden[0, CONTEXT // 2 : -1]).log_softmax(-1))
    return torch.cat(rows)


def _loading(name: str, quantize: str | None) -> dict[str, float]:
    """In a new process, on Linux. Loading a toy first leaves out what the libraries take."""
    autoregressive_generate(
        load_target(toy.TARGET, "cpu", quantize=quantize), torch.tensor([[5]]), max_new_tokens=2
    )
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    began = time.perf_counter()
    model = load_target(name, "cpu", quantize=quantize)
    seconds, status = time.perf_counter() - began, Path("/proc/self/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0]) - pages * resource.getpagesize()
    return {"bytes": sum(p.nbytes for p in model.parameters()), "peak_bytes": peak, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--tokens", type=int, default=96, help="of each answer (default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for llama.cpp and its weights")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    peer, text = LlamaCpp(args.folder, torch.get_num_threads(), False), _text(args.target, args.tokens)
    chunks = torch.from_numpy(peer.save_logits(peer.weights(args.target, "F32"), text, CONTEXT)).long()
    model = load_target(args.target, "cpu", "float32")
    exact, rows = _log_probabilities(model, chunks), list[dict[str, Any]]()
    record = {"target": args.target, "positions": len(exact), "environment": environment(model), "rows": rows}
    del model

    def add(label: str, row: dict[str, float]) -> None:
        rows.append({"weights": label, **row})
        print(rows[-1], flush=True)
        write_json(args.output, record)

    def divergence(model: Any) -> dict[str, float]:
        found = _log_probabilities(model, chunks)
        return {
            "mean_kl": float((exact.exp() * (exact - found)).sum(-1).mean()),
            "same_top": float((exact.argmax(-1) == found.argmax(-1)).float().mean()),
        }

    add("bfloat16", divergence(load_target(args.target, "cpu", "bfloat16")))
    for kind in ("int8", "int4"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            loading = pool.submit(_loading, args.target, kind).result()
        add(kind, divergence(load_target(args.target, "cpu", quantize=kind)) | loading)
    for kind in THEIRS:
        weights = peer.weights(args.target, kind)
        add(kind, peer.divergence(weights, CONTEXT) | {"bytes": weights.stat().st_size})
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            loading = pool.submit(_loading, str(weights), None).result()
        add(f"{kind}, on our kernels", divergence(load_target(weights, "cpu")) | loading)


if __name__ == "__main__":
    main()
