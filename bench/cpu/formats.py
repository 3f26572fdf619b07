"""What each weight format costs in accuracy and in memory: `python -m bench.cpu.formats OUTPUT`.

Logits are compared with the model's own in float32, on six answers that it sampled. llama.cpp's formats are
emulated in its favour: only the weights are rounded, and the head keeps 8 bits. Ours include the rounding of
each matmul's input and of the cache. Our rounding was tuned on this model, so take the two 4-bit figures as
equal. The peak while loading leaves out the interpreter's and the libraries' own memory.
"""

import argparse
import multiprocessing
import resource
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
from poebridge_fast.models import layers
from poebridge_fast.models.loading import load_with_tokenizer
from poebridge_fast.models.native_decoder import decoder_for
from poebridge_kernels.layout import WindowLayout

from .llama_cpp import TYPES

DRAFTER, TARGET = presets.SMOL


def llama_cpps_rounding(weight: Tensor, bits: int) -> Tensor:
    """Q8_0 or Q4_0: one float16 scale for each 32 weights, set by the one of the greatest size."""
    groups = weight.unflatten(1, (-1, 32))
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scale, top = (extreme.abs() / 127, 127) if bits == 8 else (extreme / -8, 7)
    return ((groups / scale).nan_to_num(0).round().clamp(max=top) * scale.half()).flatten(1)


def _texts(name: str, tokens: int) -> list[tuple[Tensor, int]]:
    """The model's own sampled answers, with their prompts' lengths."""
    (model, tokenizer), draft, texts = load_with_tokenizer(name, "cpu"), load_draft_model(DRAFTER, "cpu"), []
    for question in presets.PROMPTS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = fast_generate(model, **inputs, draft_model=draft, do_sample=True, seed=0, max_new_tokens=tokens)
        texts.append((ids[:, :-1], inputs.input_ids.shape[1]))
    return texts


@torch.no_grad()
def _log_probabilities(model: Any, texts: list[tuple[Tensor, int]]) -> Tensor:
    """On the native decoder, at each of the answers' tokens."""
    rows, backend, zero = [], backends.native, torch.zeros(1, dtype=torch.int64)
    for ids, prompt in texts:
        size = ids.shape[1]
        decoder = decoder_for(layers.borrow(model), backend, 1, size + 1, persistent=False)
        hidden = decoder.hidden(ids, WindowLayout(size, zero, zero, zero + size, size, size), backend.attend)
        rows.append(decoder.logits(hidden[0, prompt - 1 :]).log_softmax(-1))
    return torch.cat(rows)


def _loading(name: str, quantize: str) -> dict[str, float]:
    """In a new process, on Linux. Loading a toy first leaves out what the libraries take."""
    autoregressive_generate(
        load_target(toy.TARGET, "cpu", quantize=quantize), torch.tensor([[5]]), max_new_tokens=2
    )
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    model = load_target(name, "cpu", quantize=quantize)
    status = Path("/proc/self/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0]) - pages * resource.getpagesize()
    return {"bytes": sum(p.nbytes for p in model.parameters()), "peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--tokens", type=int, default=160, help="of each answer (default: %(default)s)")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    texts = _texts(args.target, args.tokens)
    exact = _log_probabilities(load_target(args.target, "cpu", "float32"), texts)
    record: dict[str, Any] = {"target": args.target, "positions": len(exact), "rows": []}

    def add(label: str, model: Any, **more: float) -> None:
        found = _log_probabilities(model, texts)
        divergence = (exact.exp() * (exact - found)).sum(-1)
        row = {
            "mean_kl": float(divergence.mean()),
            "same_top": float((exact.argmax(-1) == found.argmax(-1)).float().mean()),
        }
        record["rows"].append({"weights": label, **row, **more})
        print(record["rows"][-1], flush=True)
        write_json(args.output, record | {"environment": environment(model)})

    add("bfloat16", load_target(args.target, "cpu", "bfloat16"))
    for kind, bits in (("int8", 8), ("int4", 4)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            loading = pool.submit(_loading, args.target, kind).result()
        add(kind, load_target(args.target, "cpu", quantize=kind), **loading)
        # To llama.cpp's advantage: its activations and cache stay in float32 here, and its head in 8 bits.
        model = load_target(args.target, "cpu", "float32")
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.data = llama_cpps_rounding(weight.data, bits if "_proj" in name else 8)
        add(f"{TYPES[kind]}'s rounding", model)
        del model


if __name__ == "__main__":
    main()
