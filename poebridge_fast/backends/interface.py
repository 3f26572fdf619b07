"""What a backend provides. The Triton launchers in `poebridge_kernels` document shapes and meanings."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from poebridge_kernels.experts import Routing, Stack
from poebridge_kernels.layout import Activation, CausalLayout, Layout, SamplingParams
from poebridge_kernels.lookup.tables import Match, Successors, TextIndex
from poebridge_kernels.outputs import Chunks, Draft, Expanded, Quantized, Tree, Uniforms, Verdict, Walk
from poebridge_kernels.packed import Format
from poebridge_kernels.recurrence import DeltaWeights, Recurrence

# Queries, one layer's cache, the layout, and the layer's sliding window and scale.
Attend = Callable[[Tensor, Tensor, Layout, int | None, float | None], Tensor]


class Attention(NamedTuple):
    text: Attend  # for prefill and the drafter
    candidates: Attend  # for a round's target pass, whose rows share a prefix


class Backend(Protocol):
    """The modules `triton`, `native` and `pytorch` each are one. Its functions trust their inputs."""

    name: str
    capturable: bool  # its functions read nothing back to the host, so a CUDA graph can hold them

    def uniforms(
        self, keys: Tensor, passes: Tensor, positions: Tensor, candidates: int, window: int
    ) -> Uniforms: ...

    def draft(self, logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Draft: ...

    def verify(
        self,
        draft_logits: Tensor,
        target_logits: Tensor,
        drafted: Draft,
        accept_uniforms: Tensor,
        correct_uniforms: Tensor,
        limits: Tensor,
        stops: Tensor,
        params: SamplingParams,
    ) -> Verdict: ...

    def build_tree(
        self,
        logits: Tensor,
        rows: int,
        children: int,
        limits: Tensor,
        stops: Tensor,
        expanded: Expanded | None = None,
        match: Match | None = None,
    ) -> Tree: ...

    def match(
        self, token_ids: Tensor, lengths: Tensor, limits: Tensor, index: TextIndex, depth: int, short: float
    ) -> Match: ...

    def lookup_tree(
        self, table: Successors, match: Match, rows: int, branches: bool, limits: Tensor
    ) -> Tree: ...

    def recycle(
        self, table: Successors, offers: Tensor, log_p: Tensor, tree: Tree, context: Tensor, paths: Tensor
    ) -> None: ...

    def likeliest(self, logits: Tensor, n: int) -> tuple[Tensor, Tensor]: ...

    def walk(
        self,
        draft_logits: Tensor,
        target_logits: Tensor,
        tree: Tree,
        uniforms: Tensor,
        stops: Tensor,
        params: SamplingParams,
    ) -> Walk: ...

    def select(self, log_weights: Tensor, uniforms: Tensor) -> Tensor: ...

    def commit(
        self, token_ids: Tensor, table: Tensor, winners: Tensor, chunks: Chunks, stops: Tensor, lookahead: int
    ) -> None: ...

    def keep_path(self, cache: Tensor, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None: ...

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def matmul_packed(
        self, x: Tensor, weight: Tensor, form: Format, outputs: int, bias: Tensor | None
    ) -> Tensor: ...

    def matmul_fp8(
        self, x: Quantized, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    def embed_packed(self, ids: Tensor, weight: Tensor, form: Format, inputs: int) -> Tensor: ...

    def add_rms_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        centred: bool = False,
        x_weight: Tensor | None = None,
        x_factor: float = 1,
        scalar: Tensor | None = None,
    ) -> Tensor: ...

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        norms: tuple[Tensor, Tensor] | None,
        eps: float,
        table: Tensor | None,
        cache: Tensor,
        layout: Layout,
        isolates: bool = False,
        centred: bool = False,
    ) -> Tensor: ...

    def attend(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        sliding_window: int | None = None,
        scale: float | None = None,
    ) -> Tensor: ...

    def swiglu(self, gate: Tensor, up: Tensor, activation: Activation = Activation.SILU) -> Tensor: ...

    def delta_rule(
        self,
        x: Tensor,
        b: Tensor,
        a: Tensor,
        weights: DeltaWeights,
        recurrence: Recurrence,
        layout: CausalLayout,
        settles: bool,
    ) -> Tensor: ...

    def choose_experts(
        self,
        logits: Tensor,
        choices: int,
        renormalises: bool,
        scales: Tensor | None = None,
        query_len: Tensor | None = None,
    ) -> Routing: ...

    def experts(
        self, x: Tensor, routing: Routing, gate_up: Stack, down: Stack, activation: Activation
    ) -> Tensor: ...

    def quantize(self, x: Tensor) -> Quantized: ...

    def add_rms_norm_fp8(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        centred: bool = False,
        x_weight: Tensor | None = None,
        x_factor: float = 1,
        scalar: Tensor | None = None,
    ) -> Quantized: ...

    def swiglu_fp8(self, gate: Tensor, up: Tensor, activation: Activation = Activation.SILU) -> Quantized: ...
