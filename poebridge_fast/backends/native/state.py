"""The end of a round in numpy, a slot at a time, for the same reason as in `draws`."""

import math

import torch
from torch import Tensor

from poebridge_kernels.layout import Broken, Field
from poebridge_kernels.outputs import Chunks


def commit(
    token_ids: Tensor, table: Tensor, winners: Tensor, chunks: Chunks, stops: Tensor, lookahead: int
) -> None:
    texts, columns, ends = token_ids.numpy(), table.numpy().T, stops.numpy()
    fields = (winners, chunks.tokens, chunks.lengths, chunks.ends_pass, chunks.log_weights, chunks.broken)
    for b, (winner, tokens, lengths, ends_pass, log_weights, faults) in enumerate(
        zip(*(each.tolist() for each in fields), strict=True)
    ):
        own, broken = columns[b].tolist(), max(faults)
        chunk = tokens[winner][: lengths[winner] * (broken == Broken.NEITHER)]
        length, left = own[Field.LENGTH] + len(chunk), own[Field.DRAFT_LEFT]
        texts[b, length - len(chunk) : length] = chunk
        budget = own[Field.MAX_LENGTH] - length
        if left == 0 or broken != Broken.NEITHER or budget == 0 or any(ends.item(b, x) for x in chunk):
            own[Field.DRAFT_LEFT] = 0
        elif ends_pass[winner] or left == len(chunk):
            own[Field.DRAFT_LEFT] = min(budget, lookahead)
            own[Field.PREVIOUS_DRAFT_START], own[Field.DRAFT_START] = own[Field.DRAFT_START], length
            own[Field.PASSES] += 1
        else:
            own[Field.DRAFT_LEFT] -= len(chunk)
        own[Field.LENGTH], own[Field.CHUNK_LEN], own[Field.WINNER] = length, len(chunk), winner
        own[Field.BROKEN], own[Field.ZERO_WEIGHT] = broken, all(x == -math.inf for x in log_weights)
        room = len(tokens[winner])
        own[Field.CHUNK : Field.CHUNK + room] = chunk + [0] * (room - len(chunk))
        columns[b] = own


def keep_path(cache: Tensor, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None:
    entries = cache.view(torch.uint8).numpy()  # numpy has no bfloat16
    count, ring = cache.shape[2:4]
    slots = zip(*(each.tolist() for each in (prefix_len, paths, lengths)), strict=True)
    for b, (start, path, length) in enumerate(slots):
        own = entries[:, :, b % count]  # a pool has one slot for all
        for place, row in enumerate(path[:length]):  # a row never lies before its place
            if row != place:
                own[:, :, (start + place) % ring] = own[:, :, (start + row) % ring]
