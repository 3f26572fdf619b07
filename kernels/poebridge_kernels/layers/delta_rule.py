"""The gated delta rule in two launches. `poebridge_kernels.recurrence` has the arithmetic.

After `delta_systems`, one program takes a strip of a head's state, which it reads once and keeps in
registers. It goes through the chunks in order. A chunk that the state takes in is then done with. The rows of
a tree leave the state alone, so each chunk of those also reads the updates of its ancestors in earlier ones.
Rows are in depth-first order, so all of those are ancestors of the chunk's first row.

The state, the values and the updates are held with one row for each value. They are then left operands, the
only ones that an H100 takes from registers, and no warp needs another's rows.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS, Gpu, gpu_of, register_limit
from ..layout import CausalLayout, TreeLayout, WindowLayout
from ..recurrence import DeltaWeights, Recurrence
from .delta_systems import (
    CHUNK,
    DECAYS,
    LEFT,
    OWN,
    SINCE,
    delta_systems_kernel,
    extent,
    log_decays_between,
    subtree_ends,
)
from .parts import load_parts, parts_of, product, transposed

# The values of a state that one program takes. With more, operands that pass through registers would spill.
HOPPER_STRIP, STRIP, FLOAT32_STRIP = 64, 32, 16
SYSTEM_WARPS, SCAN_WARPS, STAGES = 4, 4, 2


@triton.jit
def _strip(ptr: tl.tensor, STRIP: tl.constexpr, rows: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """[STRIP, rows]: the transpose of these rows of a matrix that has one column for each value."""
    return ptr + (tl.arange(0, STRIP)[:, None] + rows[None, :] * STRIDE)


@triton.jit
def _take_in(
    state: tl.tensor, k: tl.tuple, u: tl.tensor, decays_ptr: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """The state after a chunk's tokens, or after its first `count`."""
    log_kept = tl.load(decays_ptr + SINCE * CHUNK + tl.minimum(count, CHUNK) - 1, mask=count > 0, other=0.0)
    u *= tl.load(decays_ptr + LEFT * CHUNK + tl.arange(0, CHUNK))[None, :]
    # Tensor cores round their sums towards zero, which would wear the state down. So it is added outside.
    return tl.fma(state, tl.exp(log_kept), product(parts_of(u, k[0].dtype), k))


@triton.jit(
    do_not_specialize=["tokens", "window", "length"],
    do_not_specialize_on_alignment=["b_ptr", "a_ptr", "settled_ptr"],
)
def delta_scan_kernel(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    journal_ptr: tl.tensor,
    settled_ptr: tl.tensor,
    prefix_len_ptr: tl.tensor,
    query_len_ptr: tl.tensor,
    slots_ptr: tl.tensor,  # or None
    ends_ptr: tl.tensor,  # a tree's, or None
    keys_ptr: tl.tensor,  # from `delta_systems_kernel`, like the next four
    values_ptr: tl.tensor,  # the updates u replace them
    squares_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,  # or None
    x_stride: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    states_ptr: tl.tensor,
    reads_ptr: tl.tensor,  # [B, heads, chunks, (keys, queries), CHUNK, VALUE_BLOCK], beside the ancestors
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TAPS: tl.constexpr,
    PART: tl.constexpr,
    STRIP: tl.constexpr,
    COPIED: tl.constexpr,  # the channels that one program writes to the journal
    SETTLES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    KEYS: tl.constexpr = 2 * CHUNK * KEY_BLOCK  # a chunk's room, like the next two
    VALUES: tl.constexpr = CHUNK * VALUE_BLOCK
    SQUARE: tl.constexpr = CHUNK * CHUNK
    strip, head, b = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot = b if slots_ptr is None else tl.load(slots_ptr + b)
    prefix_len, count, waiting = extent(
        prefix_len_ptr + b, query_len_ptr + b, settled_ptr + slot, length - TAPS
    )
    i, root = tl.arange(0, CHUNK), b * tokens

    states_ptr += (slot * HEADS + head) * (KEY * VALUE) + strip * STRIP
    is_value = (strip * STRIP + tl.arange(0, STRIP) < VALUE)[:, None]
    inside = is_value & (tl.arange(0, KEY_BLOCK)[None, :] < tl.where(count > 0, KEY, 0))
    state = tl.load(_strip(states_ptr, STRIP, tl.arange(0, KEY_BLOCK), VALUE), mask=inside, other=0.0)

    journal_chunks = tl.cdiv(length - TAPS, CHUNK)
    chunks = journal_chunks + tl.cdiv(tokens, CHUNK)
    keys_ptr += (b * KEY_HEADS + head // (HEADS // KEY_HEADS)) * chunks * KEYS
    values_ptr += (b * HEADS + head) * chunks * VALUES + strip * STRIP
    squares_ptr += (b * HEADS + head) * chunks * (2 * SQUARE)
    decays_ptr += (b * HEADS + head) * chunks * (DECAYS * CHUNK)
    for chunk in tl.range(tl.cdiv(waiting, CHUNK), num_stages=1):
        k = load_parts(keys_ptr + chunk * KEYS, i, KEY_BLOCK, PART)
        v = tl.load(_strip(values_ptr + chunk * VALUES, STRIP, i, VALUE_BLOCK))
        inverse = load_parts(squares_ptr + chunk * 2 * SQUARE, i, CHUNK, PART)
        kept = tl.exp(tl.load(decays_ptr + (chunk * DECAYS + SINCE) * CHUNK + i))
        v -= kept[None, :] * product(parts_of(state, PART), transposed(k))
        u = product(parts_of(v, PART), transposed(inverse))
        state = _take_in(state, k, u, decays_ptr + chunk * DECAYS * CHUNK, waiting - chunk * CHUNK)
    if not SETTLES and waiting > 0:
        tl.store(_strip(states_ptr, STRIP, tl.arange(0, KEY_BLOCK), VALUE), state, mask=inside)

    both = tl.arange(0, 2 * CHUNK)  # a chunk's keys and queries read the past alike, so they go together
    if ancestors_ptr is not None:  # all chunks read the state first, whose registers the ancestors need
        reads_ptr += (b * HEADS + head) * chunks * (2 * VALUES) + strip * STRIP
        for half in tl.range(
            2 * journal_chunks, 2 * (journal_chunks + tl.cdiv(count, CHUNK)), num_stages=STAGES
        ):
            some = load_parts(keys_ptr + half * (KEYS // 2), i, KEY_BLOCK, PART)
            found = product(parts_of(state, PART), transposed(some))
            tl.store(_strip(reads_ptr + half * VALUES, STRIP, i, VALUE_BLOCK), found)

    out_ptr += (root * HEADS + head) * VALUE + strip * STRIP
    for first in tl.range(0, count, CHUNK, num_stages=STAGES if SETTLES else 1):
        chunk = journal_chunks + first // CHUNK
        readers = load_parts(keys_ptr + chunk * KEYS, both, KEY_BLOCK, PART)
        since = tl.load(decays_ptr + (chunk * DECAYS + SINCE) * CHUNK + both % CHUNK)
        if ancestors_ptr is None:
            read = tl.exp(since)[None, :] * product(parts_of(state, PART), transposed(readers))
        else:
            tl.debug_barrier()  # other threads wrote the reads, and the earlier chunks' updates
            of_state = tl.load(_strip(reads_ptr + chunk * 2 * VALUES, STRIP, both, VALUE_BLOCK))
            read = tl.zeros([STRIP, 2 * CHUNK], tl.float32)
            list_ptr = ancestors_ptr + (b * chunks + chunk) * tokens
            for last in tl.range(tl.load(list_ptr), 0, -CHUNK, num_stages=1):  # from the nearest up
                places = last - (CHUNK - 1) + i
                above = tl.load(list_ptr + places, mask=places > 0, other=0)
                sees = (first + both % CHUNK)[:, None] < subtree_ends(
                    ends_ptr, root, above, places > 0, window
                )
                earlier, within = journal_chunks + above // CHUNK, above % CHUNK
                own = tl.load(decays_ptr + (earlier * DECAYS + OWN) * CHUNK + within)
                between, whole = log_decays_between(sees, own)
                between, since = tl.where(sees, tl.exp(between + since[:, None]), 0.0), since + whole
                keys = load_parts(keys_ptr, earlier * (2 * CHUNK) + within, KEY_BLOCK, PART)
                shares = parts_of(between * product(readers, transposed(keys)), PART)
                updates = tl.load(_strip(values_ptr, STRIP, earlier * CHUNK + within, VALUE_BLOCK))
                read += product(parts_of(updates, PART), transposed(shares))
            read += tl.exp(since)[None, :] * of_state
        by_keys, by_queries = read.reshape(STRIP, 2, CHUNK).permute(0, 2, 1).split()

        values = _strip(values_ptr + chunk * VALUES, STRIP, i, VALUE_BLOCK)
        inverse = load_parts(squares_ptr + chunk * 2 * SQUARE, i, CHUNK, PART)
        scores = load_parts(squares_ptr + (chunk * 2 + 1) * SQUARE, i, CHUNK, PART)
        u = product(parts_of(tl.load(values) - by_keys, PART), transposed(inverse))
        out = by_queries + product(parts_of(u, PART), transposed(scores))
        cells = _strip(out_ptr + first * (HEADS * VALUE), STRIP, i, HEADS * VALUE)
        tl.store(cells, out, mask=is_value & (first + i < count)[None, :])
        if SETTLES:
            k = load_parts(keys_ptr + chunk * KEYS, i, KEY_BLOCK, PART)
            state = _take_in(state, k, u, decays_ptr + chunk * DECAYS * CHUNK, count - 1 - first)
        if ancestors_ptr is not None:
            tl.debug_barrier()  # other threads read the values
            tl.store(values, u)
    if SETTLES:
        tl.store(_strip(states_ptr, STRIP, tl.arange(0, KEY_BLOCK), VALUE), state, mask=inside)
    for first in range(count, tokens, CHUNK):
        cells = _strip(out_ptr + first * (HEADS * VALUE), STRIP, i, HEADS * VALUE)
        tl.store(cells, 0.0, mask=is_value & (first + i < tokens)[None, :])

    # Only the first kernel reads the journal, so this one may overwrite any of it.
    channels = (head * tl.num_programs(0) + strip) * COPIED + tl.arange(0, COPIED)[None, :]
    for first in tl.range(tl.maximum(count - length, 0), count, CHUNK, num_stages=1):
        new = first + i
        entry_ptr = journal_ptr + (slot * length + (prefix_len + new) % length) * (CHANNELS + 2 * HEADS)
        copies = (new < count)[:, None] & (channels < CHANNELS)
        x = tl.load(x_ptr + (root + new)[:, None] * x_stride + channels, mask=copies)
        tl.store(entry_ptr[:, None] + channels, x, mask=copies)
        leads, entry_ptr = new < tl.where(strip == 0, count, 0), entry_ptr + CHANNELS + head
        tl.store(entry_ptr, tl.load(b_ptr + (root + new) * b_stride + head, mask=leads), mask=leads)
        tl.store(entry_ptr + HEADS, tl.load(a_ptr + (root + new) * a_stride + head, mask=leads), mask=leads)


def _multiplies_in_float32(dtype: torch.dtype, gpu: Gpu) -> bool:
    """Triton gives a T4 no tensor cores, and its interpreter, which does run float16, has no bfloat16."""
    return dtype == torch.float32 or gpu.arch == 75 or (dtype == torch.float16 and gpu.backend == "cpu")


def delta_rule(
    x: torch.Tensor,  # [B, T, channels], rows evenly spaced; b and a [B, T, value heads] likewise
    b: torch.Tensor,
    a: torch.Tensor,
    weights: DeltaWeights,  # contiguous, like the next, whose journal has x's dtype
    recurrence: Recurrence,
    layout: CausalLayout,
    settles: bool,
) -> torch.Tensor:
    """Return [B, T, value heads * value size], with zeros for padding. The real rows enter the journal.

    The state of each sequence that has rows first takes in the journal, up to the layout's prefix. If the
    pass `settles`, its rows are one path, and the state takes in all but the last of those too.
    """
    (batch, tokens, heads), (channels, taps) = b.shape, weights.convolution.shape
    gpu = gpu_of(x.device)
    in_float32 = _multiplies_in_float32(x.dtype, gpu)
    length, chunk = recurrence.journal.shape[1], CHUNK.value
    chunks = triton.cdiv(length - taps, chunk) + triton.cdiv(tokens, chunk)
    looks_back = not settles and tokens > chunk
    key_block = max(16, triton.next_power_of_2(weights.key_size))
    value_block = max(16, triton.next_power_of_2(weights.value_size))
    strip = min(FLOAT32_STRIP if in_float32 else HOPPER_STRIP if gpu.arch == 90 else STRIP, value_block)
    strips = triton.cdiv(weights.value_size, strip)

    def scratch(heads: int, *shape: int) -> torch.Tensor:
        return x.new_empty(batch, heads, chunks, *shape, dtype=torch.float32)

    tree = layout.tree if isinstance(layout, TreeLayout) else None
    rows = [each.view(batch * tokens, -1) for each in (x, b, a)]
    shared = (
        *rows,
        recurrence.journal,
        recurrence.settled,
        layout.prefix_len,
        layout.query_len,
        layout.slots,
        None if tree is None else tree.ends,
        scratch(weights.key_heads, 2, chunk, key_block),
        scratch(heads, chunk, value_block),
        scratch(heads, 2, chunk, chunk),
        scratch(heads, DECAYS.value, chunk),
        x.new_empty(batch, chunks, tokens, dtype=torch.int32) if looks_back else None,
        *(each.stride(0) for each in rows),
        tokens,
        layout.window if isinstance(layout, WindowLayout) else tokens,
        length,
    )
    options = {
        "HEADS": heads,
        "KEY_HEADS": weights.key_heads,
        "KEY": weights.key_size,
        "VALUE": weights.value_size,
        "KEY_BLOCK": key_block,
        "VALUE_BLOCK": value_block,
        "TAPS": taps,
        "PART": tl.float32 if in_float32 else tl.bfloat16,
        **register_limit(x.device, 255),
        **OPTIONS,
    }
    delta_systems_kernel[(heads, chunks, batch)](
        *shared,
        None if tree is None else tree.parents,
        weights.convolution,
        weights.log_rates,
        weights.time_biases,
        int(settles),
        num_warps=SYSTEM_WARPS,
        **options,
    )
    out = x.new_empty(batch, tokens, heads * weights.value_size)
    delta_scan_kernel[(strips, heads, batch)](
        *shared,
        recurrence.states,
        scratch(heads, 2, chunk, value_block) if looks_back else None,
        out,
        STRIP=strip,
        COPIED=triton.next_power_of_2(triton.cdiv(channels, heads * strips)),
        SETTLES=settles,
        STAGES=STAGES,
        num_warps=SCAN_WARPS,
        **options,
    )
    return out
