"""Move the keys and values of the winner's rows to the end of the prefix, in every layer.

The i-th row of a path goes to cache position prefix_len + i. Rows ascend along a path, so none moves to the
right, but one may land where an earlier one still lies. So a program owns its columns of all the cache
positions. It takes the path in order, a block at a time, and has read a whole block before it writes any of
it. Positions wrap around, since a delta rule's journal is a ring.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS

STEPS, COLUMNS = 16, 256  # of a block


@triton.jit(do_not_specialize=["batch", "slots", "paths_stride", "capacity"])
def keep_path_kernel(
    cache_ptr: tl.tensor,
    prefix_len_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    capacity: tl.tensor,
    paths_stride: tl.tensor,
    batch: tl.tensor,
    slots: tl.tensor,
    ENTRY: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # (layer, key or value, sequence)
    b = row % batch
    length = tl.load(lengths_ptr + b).to(tl.int32)
    cols = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cache_ptr += (row // batch * slots + b % slots) * capacity * ENTRY
    prefix_len = tl.load(prefix_len_ptr + b).to(tl.int32)
    for start in range(0, length, STEPS):
        steps = start + tl.arange(0, STEPS)
        sources = tl.load(paths_ptr + b * paths_stride + steps, mask=steps < length, other=0)
        moves = ((steps < length) & (sources != steps))[:, None] & (cols < ENTRY)
        sources = ((prefix_len + sources.to(tl.int32)) % capacity).to(tl.int64)
        entries = tl.load(cache_ptr + sources[:, None] * ENTRY + cols, mask=moves)
        tl.debug_barrier()
        places = ((prefix_len + steps) % capacity).to(tl.int64)
        tl.store(cache_ptr + places[:, None] * ENTRY + cols, entries, mask=moves)


def keep_path(
    cache: torch.Tensor,  # [layers, planes, B or a pool's 1, capacity, key heads, head size], contiguous
    prefix_len: torch.Tensor,  # [B]
    paths: torch.Tensor,  # [B, n]: rows of the last pass, ascending
    lengths: torch.Tensor,  # [B]: how many of them to keep
) -> None:
    batch, (layers, planes, slots, capacity, heads, head_size) = len(paths), cache.shape
    entry = heads * head_size
    columns = min(COLUMNS, triton.next_power_of_2(entry))
    keep_path_kernel[(layers * planes * batch, triton.cdiv(entry, columns))](
        cache,
        prefix_len,
        paths,
        lengths,
        capacity,
        paths.stride(0),
        batch,
        slots,
        ENTRY=entry,
        STEPS=STEPS,
        COLUMNS=columns,
        **OPTIONS,
    )
