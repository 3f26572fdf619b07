"""The checks of `poebridge doctor`, on tiny random models. Each raises if this machine computes wrongly."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..baselines import autoregressive_generate
from ..hf.generation import fast_generate
from ..models.drafters.causal import CausalDraftModel
from ..models.weights.formats import AFFINE4_32, AFFINE4_128, E4M3_128, FP8, INT4, INT8
from ..models.weights.ggml import Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from ..reference import Truncation
from . import rounds, tiny
from .rounds import Case
from .tolerance import require
from .tree import check_tree, check_walk
from .windows import check_round

Check = Callable[[torch.device, str], str | None]  # given the backend's name; it may say what it found

ATTENTION = Case("lookup", tree_size=1, prompts=(600, 6))  # so long that a GPU splits the keys
CASES = {
    "lookup": Case("lookup"),
    "masked drafter, on windows": Case("masked", tree_size=0),
    "masked drafter, on a tree": Case("masked"),
    "causal drafter": Case("causal"),
    "block drafter (DFlash)": Case("block"),
    "DSpark drafter": Case("dspark"),
    "DFlash 2 drafter": Case("dflash2"),
    "EAGLE-3 drafter": Case("eagle3"),
    "Qwen's multi-token head": Case("mtp"),
    "Gemma 4's assistant": Case("assistant"),
    "fp8 weights": Case("block", form=FP8, rounds=8),  # a fault needs longer to pass its tolerance
    "int8 weights": Case("block", form=INT8),
    "int4 weights": Case("block", form=INT4),
    "stored 4-bit weights, groups of 32": Case("block", form=AFFINE4_32),
    "stored 4-bit weights, groups of 128": Case("block", form=AFFINE4_128),
    "stored FP8 weights, blocks of 128": Case("block", form=E4M3_128),
    **{
        f"GGUF's {form.name.upper()} weights": Case("block", form=form)
        for form in (Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K)
    },
    "recurrent layers and experts": Case("block", tree_size=24, family="qwen3_5_moe_text"),
    # So few rows take the experts' other kernels.
    "int4 experts": Case("lookup", tree_size=1, form=INT4, prompts=(6,), family="qwen3_5_moe_text"),
    "fp8 experts": Case("lookup", tree_size=4, form=FP8, family="qwen3_5_moe_text"),
    "Gemma 4's layers": Case("block", family="gemma4_text"),
    "constrained round": Case("block", constrained=True),
    "round that skips idle slots": Case("causal", idle_slots=2),
}
_SAMPLING = (
    (torch.bfloat16, Truncation()),
    (torch.bfloat16, Truncation(top_p=0.95)),
    (torch.float32, Truncation(50, 0.9, 0.01)),
)


def checks(device: torch.device, backend: str) -> Iterator[tuple[str, Check]]:
    """Each by its name, from single kernels up to whole rounds."""
    half = str(rounds.half_precision(device, backend)).removeprefix("torch.")
    yield "sampling equals the reference", sampling
    yield "trees equal the reference", trees
    yield "greedy output equals generate()'s", greedy
    for name, case in ({f"{half} attention": ATTENTION} | CASES).items():
        if backend != "native" or not case.idle_slots:  # its rounds hold only real rows anyway
            yield name, partial(rounds.check, case)
    if backend == "native":
        yield "a drafter changes no logit", invariance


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


def _prompt(device: torch.device) -> Tensor:
    return torch.randint(tiny.VOCAB - 1, (1, 12), generator=torch.Generator().manual_seed(0)).to(device)


def greedy(device: torch.device, backend: str) -> None:
    """The whole loop at w=0 against transformers' generate(), in float32, where nothing ties."""
    model, ids = tiny.target(device, torch.float32, None), _prompt(device)
    budget, rows = (32, 16) if device.type == "cuda" else (4, 3)
    wanted = model.generate(ids, max_new_tokens=budget)
    draft = CausalDraftModel(model, None)  # it drafts for itself, so its drafts are kept
    found = fast_generate(
        model,
        ids,
        draft_model=draft,
        tree_size=rows,
        verify_window_size=2,
        max_new_tokens=budget,
        backend=backend,
    )
    require(torch.equal(found, wanted), "greedy output differs from generate()'s")


def invariance(device: torch.device, backend: str) -> None:
    """The native kernels' promise, in each weight format: a tree's logits are a text's, bit for bit."""
    arguments: dict[str, Any] = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    arguments |= {"input_ids": _prompt(device), "backend": backend}
    formats = ((torch.bfloat16, None), (torch.float16, None), (torch.float32, INT8), (torch.float32, INT4))
    for dtype, form in (*formats, (torch.float32, Q4_K), (torch.float32, Q6_K)):
        model = tiny.target(device, dtype, form)
        alone = autoregressive_generate(model, **arguments).logits
        on_tree = fast_generate(model, draft_model=CausalDraftModel(model, None), tree_size=12, **arguments)
        require(
            torch.equal(torch.stack(alone), torch.stack(on_tree.logits)),
            f"a row's logits depend on the rest of its pass, in {form.name if form else dtype}",
        )
