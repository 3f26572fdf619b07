"""Checks that this machine computes the right thing, on tiny random models. Each raises if it does not."""

import contextlib
from typing import Any

import torch
import transformers

from ..engine import graphs
from ..hf.engine_cache import kept_engines
from ..hf.generation import fast_generate
from ..models.drafters.checkpoint import DraftModel
from ..reference import Cuts
from .sampling import Disagreement, check_round

_VOCAB = 512


def sampling(device: torch.device, backend: str) -> None:
    """draft, verify and select against the float64 reference."""
    vocab, width = (151_667, 152_064) if device.type == "cuda" else (1100, 1120)
    generator = torch.Generator().manual_seed(0)
    d = 3 * torch.randn(1, 4, width, generator=generator)
    a = d[:, None] + torch.randn(1, 2, 4, width, generator=generator)
    for dtype, cuts in (
        (torch.bfloat16, Cuts()),
        (torch.bfloat16, Cuts(top_p=0.95)),
        (torch.float32, Cuts(50, 0.9, 0.01)),
    ):
        check_round(
            d.to(device, dtype)[..., :vocab],
            a.to(device, dtype)[..., :vocab],
            [0.2, 0.7],
            w=0.3,
            cuts=cuts,
            backend=backend,
        )


def _pair(device: torch.device, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    config = transformers.Qwen2Config(
        vocab_size=_VOCAB,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model, body = (transformers.Qwen2ForCausalLM(config).to(device, dtype).eval() for _ in range(2))
    ids = torch.randint(_VOCAB - 1, (1, 12)).to(device)
    return model, {"input_ids": ids, "draft_model": DraftModel(body, None, _VOCAB - 1, 2048, True, True)}


def greedy(device: torch.device, backend: str) -> None:
    """The whole loop at w=0 against transformers' generate()."""
    model, arguments = _pair(device, torch.float32)
    budget = 32 if device.type == "cuda" else 4
    ours = fast_generate(
        model, mixture_weight=0, max_new_tokens=budget, max_lookahead=4, backend=backend, **arguments
    )
    if not torch.equal(ours, model.generate(arguments["input_ids"], max_new_tokens=budget)):
        raise Disagreement("greedy output differs from generate()'s")


def replay(device: torch.device, backend: str) -> None:
    """CUDA graphs against eager runs of the same steps."""
    model, arguments = _pair(device, torch.bfloat16)
    outputs = []
    for mode in (graphs.eager(), contextlib.nullcontext(), contextlib.nullcontext()):
        with mode:
            outputs.append(
                fast_generate(model, do_sample=True, seed=0, max_new_tokens=64, backend=backend, **arguments)
            )
    if not any(engine.graphs for engine in kept_engines(model)):
        raise Disagreement("no graph was captured")
    if not all(torch.equal(outputs[0], out) for out in outputs):
        raise Disagreement("graph replays differ from the eager run")
