"""Checks that this machine computes the right thing, on tiny random models. Each raises if it does not."""

import contextlib
from typing import Any

import torch
import transformers
from torch import Tensor

from ..baselines import autoregressive_generate
from ..engine import graphs
from ..hf.engine_cache import kept_engines
from ..hf.generation import fast_generate
from ..models import route
from ..models.drafters.causal import CausalDraftModel
from ..models.drafters.masked import MaskedDraftModel
from ..models.formats import INT4, INT8
from ..models.quantized import quantize
from ..reference import Truncation
from .tolerance import Disagreement
from .tree import check_tree, check_walk
from .windows import check_round

_VOCAB = 512
_SAMPLING = (
    (torch.bfloat16, Truncation()),
    (torch.bfloat16, Truncation(top_p=0.95)),
    (torch.float32, Truncation(50, 0.9, 0.01)),
)


def _logits(device: torch.device, copies: int) -> tuple[Tensor, Tensor, int]:
    """Padded rows of a drafter [1, 4, width] and of a target that mostly agrees [1, copies, 4, width]; V."""
    vocab, width = (151_667, 152_064) if device.type == "cuda" else (1100, 1120)
    generator = torch.Generator().manual_seed(0)
    d = 3 * torch.randn(1, 4, width, generator=generator)
    return d, d[:, None] + torch.randn(1, copies, 4, width, generator=generator), vocab


def sampling(device: torch.device, backend: str) -> None:
    """draft, verify and select against the float64 reference."""
    drafter, target, vocab = _logits(device, 2)
    for dtype, truncation in _SAMPLING:
        d, a = (x.to(device, dtype)[..., :vocab] for x in (drafter, target))
        check_round(d, a, [0.2, 0.7], w=0.3, truncation=truncation, backend=backend)


def trees(device: torch.device, backend: str) -> None:
    """build_tree and walk against the float64 reference."""
    size = 32 if device.type == "cuda" else 6
    drafter, target, vocab = _logits(device, size)
    for dtype, truncation in _SAMPLING:
        d = (2 * drafter).to(device, dtype)[..., :vocab]  # sure enough of itself for a tree of some depth
        tree = check_tree(d, size, limits=[4], backend=backend)
        a = (2 * target[:, range(size), tree.depths[0].cpu()]).to(device, dtype)[..., :vocab]
        check_walk(d, a, tree, [0.2, 0.7], w=0.3, truncation=truncation, backend=backend)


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
    return model, {
        "input_ids": ids,
        "draft_model": MaskedDraftModel(body, None, _VOCAB - 1, 2048, True, True),
    }


def greedy(device: torch.device, backend: str) -> None:
    """The whole loop at w=0 against transformers' generate()."""
    model, arguments = _pair(device, torch.float32)
    budget, rows = (32, 64) if device.type == "cuda" else (4, 3)
    if (reason := route.read(model).route.own_forward) is not None:
        raise Disagreement(f"a stock model does not get the built-in decoder: {reason}")
    wanted = model.generate(arguments["input_ids"], max_new_tokens=budget)
    arguments |= {"mixture_weight": 0, "max_new_tokens": budget, "max_lookahead": 4, "backend": backend}
    for tree_size in (0, rows):
        if not torch.equal(fast_generate(model, tree_size=tree_size, **arguments), wanted):
            raise Disagreement(f"greedy output differs from generate()'s, with tree_size={tree_size}")


def native(device: torch.device, backend: str) -> None:
    """In each weight format: logits against PyTorch's, and a tree's against a text's, bit for bit."""
    arguments: dict[str, Any] = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    for dtype, form in (
        (torch.bfloat16, None),
        (torch.float16, None),
        *((torch.float32, f) for f in (INT8, INT4)),
    ):
        model, given = _pair(device, dtype)
        if form is not None:
            quantize(model, form, device)
        ids, draft, name = given["input_ids"], CausalDraftModel(model, None), form.name if form else dtype
        ours, theirs = (
            autoregressive_generate(model, ids, backend=b, **arguments).logits for b in (backend, "torch")
        )
        if not (ours[0] - theirs[0]).norm() < 0.1 * theirs[0].norm():
            raise Disagreement(f"logits differ from PyTorch's, in {name}")
        on_tree = fast_generate(
            model, ids, draft_model=draft, tree_size=12, backend=backend, **arguments
        ).logits
        if not torch.equal(torch.stack(ours), torch.stack(on_tree)):
            raise Disagreement(f"a row's logits depend on the rest of its pass, in {name}")


def replay(device: torch.device, backend: str) -> None:
    """CUDA graphs against eager runs of the same steps."""
    model, arguments = _pair(device, torch.bfloat16)
    arguments |= {"do_sample": True, "seed": 0, "max_new_tokens": 64, "backend": backend}
    for tree_size in (0, 64):
        outputs = []
        for mode in (graphs.eager(), contextlib.nullcontext(), contextlib.nullcontext()):
            with mode:
                outputs.append(fast_generate(model, tree_size=tree_size, **arguments))
        if not kept_engines(model)[-1].method.graphs:
            raise Disagreement(f"no graph was captured, with tree_size={tree_size}")
        if not all(torch.equal(outputs[0], out) for out in outputs):
            raise Disagreement(f"graph replays differ from the eager run, with tree_size={tree_size}")
