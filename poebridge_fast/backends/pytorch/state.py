"""The end of a round in PyTorch: commit, and the move of the winner's path in the cache."""

import torch
from torch import Tensor

from poebridge_kernels.layout import Broken, Field
from poebridge_kernels.outputs import Chunks


def commit(
    token_ids: Tensor, table: Tensor, winners: Tensor, chunks: Chunks, stops: Tensor, lookahead: int
) -> None:
    rows, i = (torch.arange(n, device=table.device) for n in (len(token_ids), chunks.tokens.shape[-1]))
    broken = chunks.broken.amax(1)
    chunk_len = chunks.lengths[rows, winners] * (broken == Broken.NEITHER)
    inside = i < chunk_len[:, None]
    chunk = chunks.tokens[rows, winners] * inside
    b, place = inside.nonzero(as_tuple=True)
    token_ids[b, table[Field.LENGTH, b] + place] = chunk[b, place]

    length = table[Field.LENGTH] + chunk_len
    budget_left = table[Field.MAX_LENGTH] - length
    draft_left, draft_start = table[Field.DRAFT_LEFT], table[Field.DRAFT_START]
    stopped = (stops.gather(1, chunk) & inside).any(1)
    done = (draft_left == 0) | (broken != Broken.NEITHER) | stopped | (budget_left == 0)
    needs_draft = ~done & (chunks.ends_pass[rows, winners] | (draft_left == chunk_len))
    draft_left = torch.where(needs_draft, budget_left.clamp(max=lookahead), draft_left - chunk_len)
    updates = {
        Field.LENGTH: length,
        Field.DRAFT_LEFT: draft_left * ~done,
        Field.DRAFT_START: torch.where(needs_draft, length, draft_start),
        Field.PREVIOUS_DRAFT_START: torch.where(needs_draft, draft_start, table[Field.PREVIOUS_DRAFT_START]),
        Field.PASSES: table[Field.PASSES] + needs_draft,
        Field.CHUNK_LEN: chunk_len,
        Field.WINNER: winners,
        Field.BROKEN: broken,
        Field.ZERO_WEIGHT: chunks.log_weights.isneginf().all(1),
    }
    for field, value in updates.items():
        table[field] = value
    table[Field.CHUNK : Field.CHUNK + len(i)] = chunk.T


def keep_path(cache: Tensor, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None:
    cache_positions = torch.arange(paths.shape[1], device=cache.device)
    b, i = ((cache_positions < lengths[:, None]) & (paths != cache_positions)).nonzero(as_tuple=True)
    to, source = ((prefix_len[b] + rows) % cache.shape[3] for rows in (i, paths[b, i]))
    b = b % cache.shape[2]  # a pool has one slot for all
    cache[:, :, b, to] = cache[:, :, b, source]  # the right side is a copy
