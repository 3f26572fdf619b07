"""commit: append each winner's chunk to its text, and decide whether the drafter's pass goes on."""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import Broken, Field
from ..outputs import Chunks

LENGTH = tl.constexpr(Field.LENGTH.value)
DRAFT_LEFT = tl.constexpr(Field.DRAFT_LEFT.value)
DRAFT_START = tl.constexpr(Field.DRAFT_START.value)
PREVIOUS_DRAFT_START = tl.constexpr(Field.PREVIOUS_DRAFT_START.value)
PASSES = tl.constexpr(Field.PASSES.value)
MAX_LENGTH = tl.constexpr(Field.MAX_LENGTH.value)
CHUNK_LEN = tl.constexpr(Field.CHUNK_LEN.value)
WINNER = tl.constexpr(Field.WINNER.value)
BROKEN = tl.constexpr(Field.BROKEN.value)
ZERO_WEIGHT = tl.constexpr(Field.ZERO_WEIGHT.value)
CHUNK = tl.constexpr(Field.CHUNK.value)
SOUND = tl.constexpr(Broken.NEITHER.value)


@triton.jit(do_not_specialize=["batch", "candidates", "window", "vocab", "lookahead"])
def commit_kernel(
    token_ids_ptr: tl.tensor,
    table_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    ends_pass_ptr: tl.tensor,
    log_weights_ptr: tl.tensor,
    broken_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    token_ids_stride: tl.tensor,
    batch: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    vocab: tl.tensor,
    lookahead: tl.tensor,
    CANDIDATES: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    state = table_ptr + b  # this sequence's column
    length = tl.load(state + LENGTH * batch)
    draft_left = tl.load(state + DRAFT_LEFT * batch)
    draft_start = tl.load(state + DRAFT_START * batch)
    previous_start = tl.load(state + PREVIOUS_DRAFT_START * batch)
    passes = tl.load(state + PASSES * batch)
    max_length = tl.load(state + MAX_LENGTH * batch)

    k = tl.arange(0, CANDIDATES)
    broken = tl.max(tl.load(broken_ptr + b * candidates + k, mask=k < candidates, other=SOUND))
    best = tl.max(tl.load(log_weights_ptr + b * candidates + k, mask=k < candidates, other=float("-inf")))
    winner = tl.load(winners_ptr + b)
    n = b * candidates + winner
    chunk_len = tl.where(broken == SOUND, tl.load(lengths_ptr + n), 0)
    i = tl.arange(0, WINDOW)
    chunk = tl.load(tokens_ptr + n * window + i, mask=i < chunk_len, other=0)
    stopped = tl.max(tl.load(stops_ptr + b * vocab + chunk, mask=i < chunk_len, other=0).to(tl.int32)) > 0
    tl.store(token_ids_ptr + b * token_ids_stride + length + i, chunk, mask=i < chunk_len)

    length += chunk_len
    done = (draft_left == 0) | (broken != SOUND) | stopped | (length == max_length)
    needs_draft = ~done & ((tl.load(ends_pass_ptr + n) != 0) | (draft_left == chunk_len))
    draft_left = tl.where(needs_draft, tl.minimum(max_length - length, lookahead), draft_left - chunk_len)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(state + LENGTH * batch, length)
    tl.store(state + DRAFT_LEFT * batch, tl.where(done, 0, draft_left))
    tl.store(state + DRAFT_START * batch, tl.where(needs_draft, length, draft_start))
    tl.store(state + PREVIOUS_DRAFT_START * batch, tl.where(needs_draft, draft_start, previous_start))
    tl.store(state + PASSES * batch, passes + needs_draft.to(tl.int64))
    tl.store(state + CHUNK_LEN * batch, chunk_len)
    tl.store(state + WINNER * batch, winner)
    tl.store(state + BROKEN * batch, broken)
    tl.store(state + ZERO_WEIGHT * batch, best == float("-inf"))
    tl.store(state + (CHUNK + i) * batch, chunk, mask=i < window)


def commit(
    token_ids: torch.Tensor,  # [B, capacity]
    table: torch.Tensor,  # see `Field`
    winners: torch.Tensor,  # [B]
    chunks: Chunks,
    stops: torch.Tensor,  # [B, V] bool
    lookahead: int,
) -> None:
    batch, candidates, window = chunks.tokens.shape
    commit_kernel[(batch,)](
        token_ids,
        table,
        winners,
        *chunks,
        stops,
        token_ids.stride(0),
        batch,
        candidates,
        window,
        stops.shape[1],
        lookahead,
        CANDIDATES=max(32, triton.next_power_of_2(candidates)),
        WINDOW=max(32, triton.next_power_of_2(window)),
        num_warps=1,
        **OPTIONS,
    )
