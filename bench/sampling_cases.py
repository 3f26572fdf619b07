"""Inputs for the sampling benchmarks, and a round on windows in everyday PyTorch to compare against."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from poebridge_fast import ops
from poebridge_fast.config import Options

from .timing import DEVICE

WEIGHT, TEMPERATURE = 0.3, 0.2


@dataclass(frozen=True)
class Case:
    """By default, the paper's settings without a cut."""

    candidates: int = 4
    window: int = 32
    batch: int = 1
    vocab: int = 151_667
    dtype: str = "bfloat16"
    top_k: int = 0
    top_p: float = 1.0
    tree_size: int = 0  # 0: windows
    flat: bool = False  # the worst case for a cut: it keeps a large share of the vocabulary

    @property
    def temperatures(self) -> list[float]:
        return Options(n_parallel_samples=self.candidates).temperatures(TEMPERATURE)

    def sampling(self) -> ops.Sampling:
        return ops.Sampling(
            self.temperatures, mixture_weight=WEIGHT, top_k=self.top_k, top_p=self.top_p, device=DEVICE
        )


class Inputs(NamedTuple):
    d: Tensor
    a: Tensor  # [B, K, W, V], or on a tree [B, N, V]
    u_draft: Tensor
    u_accept: Tensor
    u_correct: Tensor
    u_select: Tensor
    limits: Tensor
    stops: Tensor


def make_inputs(case: Case) -> Inputs:
    """Logits that follow Zipf's law over shuffled tokens, steeply at some positions and gently at others.

    The target is the drafter plus noise. Rows are padded to a multiple of 512, as in the paper's pair.
    """
    batch, window = case.batch, case.window + (case.tree_size > 0)  # a walk draws at the deepest node too
    shape = (batch, case.candidates, window)
    width = case.vocab + -case.vocab % 512
    limits = torch.full((batch,), window, device=DEVICE)
    if case.flat:
        d = torch.randn(batch, window, width, device=DEVICE)
    else:
        ranks = torch.rand(batch, window, width, device=DEVICE).argsort(-1) + 1
        d = 20 - (1.2 + 1.8 * torch.rand(batch, window, 1, device=DEVICE)) * ranks.log()
    if case.tree_size:
        rounded = d.to(getattr(torch, case.dtype))[..., : case.vocab]
        depths = ops.build_tree(rounded, case.tree_size, limits=limits).depths
        a = d.take_along_dim(depths[..., None], 1)
    else:
        a = d[:, None].expand(*shape, width)
    a = a + 0.7 * torch.randn(a.shape, device=DEVICE)
    d, a = (x.to(getattr(torch, case.dtype))[..., : case.vocab] for x in (d, a))
    u = [torch.rand(shape[:rank], device=DEVICE) for rank in (3, 3, 2, 1)]
    stops = torch.zeros(case.vocab, dtype=torch.bool, device=DEVICE)
    return Inputs(d, a, u[0], u[1], u[2], u[3], limits, stops)


def our_round(x: Inputs, sampling: ops.Sampling, backend: str = "auto") -> tuple[Tensor, Tensor, Tensor]:
    if x.a.ndim == 3:
        tree = ops.build_tree(x.d, x.a.shape[1], limits=x.limits, stops=x.stops, backend=backend)
        walk = ops.walk(x.d, x.a, tree, x.u_draft, sampling, stops=x.stops, backend=backend)
        return walk.tokens, walk.lengths, ops.select(walk.log_weights, x.u_select, backend=backend)
    drafted = ops.draft(x.d, x.u_draft, sampling, backend=backend)
    verdict = ops.verify(
        x.d, x.a, drafted, x.u_accept, x.u_correct, sampling, limits=x.limits, stops=x.stops, backend=backend
    )
    return verdict.tokens, verdict.lengths, ops.select(verdict.log_weights, x.u_select, backend=backend)


def _softmax(logits: Tensor, temperature: Tensor | float, top_k: int, top_p: float) -> Tensor:
    scores = logits / temperature
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[..., -1:], -math.inf)
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(-1).cumsum(-1)[..., :-1] < top_p).sum(-1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(-1, last), -math.inf)
    return scores.softmax(-1)


def _draw(weights: Tensor, u: Tensor) -> Tensor:
    ends = weights.cumsum(-1)
    return torch.searchsorted(ends, u[..., None] * ends[..., -1:], right=True).clamp(max=ends.shape[-1] - 1)


def plain_round(x: Inputs, temperatures: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Vectorised and free of host reads, but without the checks for broken or empty rows."""
    d, a, t = x.d.float()[:, None], x.a.float(), temperatures[:, None, None]
    q = _softmax(d, t, top_k, top_p)
    b = _softmax(WEIGHT * d + (1 - WEIGHT) * a, t, top_k, top_p)
    p = _softmax(a, TEMPERATURE, top_k, top_p)
    tokens = _draw(q, x.u_draft)
    kept = (x.u_accept < (b.gather(-1, tokens) / q.gather(-1, tokens))[..., 0]).long().cumprod(-1).sum(-1)
    places = torch.arange(a.shape[2], device=a.device)
    row = kept.clamp(max=len(places) - 1)[..., None, None].expand(-1, -1, 1, a.shape[-1])
    correction = _draw((b.gather(2, row) - q.gather(2, row)).clamp(min=0), x.u_correct[..., None])
    tokens = torch.where((places == kept[..., None])[..., None], correction, tokens)
    inside = places <= kept[..., None]
    log_weights = torch.where(inside, (p.gather(-1, tokens) / b.gather(-1, tokens)).log()[..., 0], 0).sum(-1)
    winners = _draw(log_weights.softmax(-1), x.u_select)[:, 0] * log_weights.isfinite().any(-1)
    return torch.where(inside, tokens[..., 0], -1), inside.sum(-1), winners
