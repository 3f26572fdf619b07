"""The first kernel of the gated delta rule: all that does not depend on the state, for every chunk at once.

A sequence's first chunks hold the tokens that wait in its journal, and the others the pass's rows. Token i
adds outer(k_i, u_i) to the state. With D[i, j] the decay from an ancestor j to i, and 0 for any other j:

    u_i = beta_i * (v_i - k_i @ (the decayed state) - sum over j < i of D[i, j] * (k_i . k_j) * u_j)

That is a triangular system. This kernel inverts each chunk's block of it, and `delta_rule` does the rest.
"""

import triton
import triton.language as tl

from .. import recurrence
from .parts import parts_of, product, store_parts, transposed
from .rotary import is_finite

NORM_EPS = tl.constexpr(recurrence.NORM_EPS)
CHUNK = tl.constexpr(16)  # tokens. With 32, both kernels would spill
# A stronger decay leaves nothing either, but would cost the sums that hold it their small terms.
LEAST_LOG_DECAY = tl.constexpr(-24.0)
LIST_BLOCK = tl.constexpr(128)
# A chunk has three vectors of decays: each token's log decay; the sum of those along its path in the chunk;
# and the share of its update that is left once the state has taken in the chunk.
OWN, SINCE, LEFT, DECAYS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


@triton.jit
def extent(
    prefix_len_ptr: tl.tensor, query_len_ptr: tl.tensor, settled_ptr: tl.tensor, room: tl.tensor
) -> tl.tuple:
    """The length of a sequence's prefix, its real rows, and the tokens that wait in its journal."""
    prefix_len, count = tl.load(prefix_len_ptr).to(tl.int32), tl.load(query_len_ptr).to(tl.int32)
    waiting = tl.minimum(tl.maximum(prefix_len - tl.load(settled_ptr).to(tl.int32), 0), room)
    return prefix_len, count, tl.where(count > 0, waiting, 0)


@triton.jit
def subtree_ends(
    ends_ptr: tl.tensor, root: tl.tensor, rows: tl.tensor, mask: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """Row j is on the path of row i if j <= i < its end."""
    if ends_ptr is None:
        return tl.where(mask, (rows // window + 1) * window, 0)
    else:
        return tl.load(ends_ptr + root + rows, mask=mask, other=0).to(tl.int32)


@triton.jit
def log_decays_between(sees: tl.tensor, own: tl.tensor) -> tl.tuple:
    """[i, j]: the sum of `own` over the tokens after j that i sees. [i]: the sum over all that it sees."""
    seen = tl.where(sees, own[None, :], 0.0)
    return tl.cumsum(seen, 1, reverse=True) - seen, tl.sum(seen, 1)


@triton.jit
def _list_ancestors(
    list_ptr: tl.tensor, ends_ptr: tl.tensor, root: tl.tensor, row: tl.tensor, window: tl.tensor
) -> None:
    """Store how many a row has, and then those, from the root down."""
    count = 0
    for start in range(0, row, LIST_BLOCK):
        others = start + tl.arange(0, LIST_BLOCK)
        is_above = subtree_ends(ends_ptr, root, others, others < row, window) > row
        tl.store(list_ptr + count + tl.cumsum(is_above.to(tl.int32), 0), others, mask=is_above)
        count += tl.sum(is_above.to(tl.int32))
    tl.store(list_ptr, count)


@triton.jit
def _either(source: tl.tuple, cols: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each token's inputs, from the journal or from this pass; zeros if it is in neither."""
    old_ptr, is_old, new_ptr, is_new = source
    old = tl.load(old_ptr[:, None] + cols, mask=is_old[:, None] & mask, other=0.0)
    return tl.load(new_ptr[:, None] + cols, mask=is_new[:, None] & mask, other=old).to(tl.float32)


@triton.jit
def _convolved(
    sources: tl.tuple, taps_ptr: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """SIZE channels after the convolution and SiLU. `sources` go from the tokens up their paths."""
    TAPS: tl.constexpr = len(sources)
    cols = tl.arange(0, BLOCK)[None, :]
    y = 0.0
    for back in tl.static_range(TAPS):
        tap = tl.load(taps_ptr + (first + cols) * TAPS + (TAPS - 1 - back), mask=cols < SIZE, other=0.0)
        y += _either(sources[back], first + cols, cols < SIZE) * tap.to(tl.float32)
    return y * tl.sigmoid(y)


@triton.jit
def _unit(x: tl.tensor) -> tl.tuple:
    """The rows with length 1, and which are finite. The others become 0."""
    squares = tl.sum(x * x, 1)
    is_sound = is_finite(squares)
    return tl.where(is_sound[:, None], x * tl.rsqrt(squares + NORM_EPS)[:, None], 0.0), is_sound


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Where 1 + e would round most of e away, its logarithm comes from the series."""
    e = tl.exp(-tl.abs(x))
    series = e * (1 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4 - e / 5))))
    return tl.where(x > 0, x, 0.0) + tl.where(e < 1 / 16, series, tl.log(1 + e))


@triton.jit
def _inverse(lower: tl.tensor, size: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """Of 1 + lower, which is 0 past `size` rows. Each step joins pairs of inverted blocks on the diagonal.

    A product of powers of `lower` would take as many steps, but it cancels badly when keys repeat.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    block = 2
    while block < size:
        joins = tl.where((i ^ j >= block) & (i ^ j < 2 * block), lower, 0.0)
        blocks = parts_of(inverse, PART)
        inverse -= product(blocks, parts_of(product(parts_of(joins, PART), blocks), PART))
        block *= 2
    return inverse


@triton.jit(
    do_not_specialize=["tokens", "window", "length", "settles"],
    do_not_specialize_on_alignment=["b_ptr", "a_ptr", "settled_ptr"],
)
def delta_systems_kernel(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    journal_ptr: tl.tensor,
    settled_ptr: tl.tensor,
    prefix_len_ptr: tl.tensor,
    query_len_ptr: tl.tensor,
    slots_ptr: tl.tensor,  # or None
    ends_ptr: tl.tensor,  # a tree's, or None
    keys_ptr: tl.tensor,  # [B, key heads, chunks, (keys, queries), CHUNK, KEY_BLOCK]
    values_ptr: tl.tensor,  # [B, heads, chunks, CHUNK, VALUE_BLOCK]
    squares_ptr: tl.tensor,  # [B, heads, chunks, (inverse * beta, D * (q . k)), CHUNK, CHUNK]
    decays_ptr: tl.tensor,  # [B, heads, chunks, DECAYS, CHUNK]
    ancestors_ptr: tl.tensor,  # [B, chunks, T], of each chunk's first row; None if no chunk needs them
    x_stride: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,  # of the journal
    parents_ptr: tl.tensor,  # a tree's, or None
    taps_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    time_biases_ptr: tl.tensor,
    settles: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TAPS: tl.constexpr,
    PART: tl.constexpr,  # the dtype of the `parts` in which keys and squares are stored and multiplied
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    INPUTS: tl.constexpr = CHANNELS + 2 * HEADS
    head, chunk, b = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot = b if slots_ptr is None else tl.load(slots_ptr + b)
    prefix_len, count, waiting = extent(
        prefix_len_ptr + b, query_len_ptr + b, settled_ptr + slot, length - TAPS
    )
    # Tokens count as rows of this pass, so those that wait are negative.
    own_chunk = chunk - tl.cdiv(length - TAPS, CHUNK)
    waits = own_chunk < 0
    first, end = tl.where(waits, chunk * CHUNK - waiting, own_chunk * CHUNK), tl.where(waits, 0, count)
    if first >= end:
        return
    i, root = tl.arange(0, CHUNK), b * tokens
    rows = first + i
    real, is_new = rows < end, (rows >= 0) & (rows < end)
    if ancestors_ptr is not None:  # noqa: SIM102
        if head == 0 and not waits:
            _list_ancestors(
                ancestors_ptr + (b * tl.num_programs(1) + chunk) * tokens, ends_ptr, root, first, window
            )

    journal_ptr += slot * length * INPUTS
    sources: tl.tuple = ()
    above = rows
    for _ in tl.static_range(TAPS):
        entry_ptr = journal_ptr + (prefix_len + above) % length * INPUTS
        is_old = real & (above < 0) & (prefix_len + above >= 0)
        sources += ((entry_ptr, is_old, x_ptr + (root + above) * x_stride, real & (above >= 0)),)
        if parents_ptr is None:
            parents = tl.where(above % window == 0, -1, above - 1)
        else:
            parents = tl.load(parents_ptr + root + above, mask=real & (above >= 0), other=-1).to(tl.int32)
        above = tl.where(above < 0, above - 1, parents)

    entry_ptr, is_old = (
        journal_ptr + (prefix_len + rows) % length * INPUTS + CHANNELS + head,
        real & (rows < 0),
    )
    beta = tl.load(b_ptr + (root + rows) * b_stride + head, is_new, tl.load(entry_ptr, is_old, 0.0))
    own = tl.load(a_ptr + (root + rows) * a_stride + head, is_new, tl.load(entry_ptr + HEADS, is_old, 0.0))
    beta = tl.sigmoid(beta.to(tl.float32))
    own = _softplus(own.to(tl.float32) + tl.load(time_biases_ptr + head).to(tl.float32))
    own *= -tl.exp(tl.load(log_rates_ptr + head).to(tl.float32))

    place, key_head = (b * HEADS + head) * tl.num_programs(1) + chunk, head // (HEADS // KEY_HEADS)
    v = _convolved(sources, taps_ptr, 2 * KEY_HEADS * KEY + head * VALUE, VALUE, VALUE_BLOCK)
    is_sound = is_finite(tl.sum(v, 1) + beta + own)
    cells = (place * CHUNK + i)[:, None] * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    tl.store(values_ptr + cells, tl.where(is_sound[:, None], v, 0.0))

    keys_ptr += ((b * KEY_HEADS + key_head) * tl.num_programs(1) + chunk) * (2 * CHUNK * KEY_BLOCK)
    k, has_key = _unit(_convolved(sources, taps_ptr, (KEY_HEADS + key_head) * KEY, KEY, KEY_BLOCK))
    k = parts_of(k, PART)
    q, has_query = _unit(_convolved(sources, taps_ptr, key_head * KEY, KEY, KEY_BLOCK))
    q = parts_of(q * KEY**-0.5, PART)
    if head % (HEADS // KEY_HEADS) == 0:
        store_parts(keys_ptr, k)
        store_parts(keys_ptr + CHUNK * KEY_BLOCK, q)
    overlaps, scores = product(k, transposed(k)), product(q, transposed(k))

    # A NaN would spread through the zeros of a masked product. So an unsound token does nothing here, and its
    # NaN goes only into its own score, and into a state that takes it in.
    is_sound &= has_key & has_query
    beta = tl.where(real & is_sound, beta, 0.0)
    own = tl.where(real & is_sound, tl.maximum(own, LEAST_LOG_DECAY), 0.0)
    ends = subtree_ends(ends_ptr, root, rows, is_new, window)  # 0 for a token that waits, which is right
    sees = (i[None, :] <= i[:, None]) & (rows[:, None] < ends[None, :])
    between, since = log_decays_between(sees, own)
    between = tl.where(sees, tl.exp(between), 0.0)
    last_taken = tl.minimum(end - first - tl.where(waits, 0, settles), CHUNK) - 1
    left = tl.sum(tl.where(i[:, None] == last_taken, between, 0.0), 0)
    decays_ptr += place * (DECAYS * CHUNK) + i
    tl.store(decays_ptr + OWN * CHUNK, own)
    tl.store(decays_ptr + SINCE * CHUNK, since)
    tl.store(decays_ptr + LEFT * CHUNK, tl.where(is_sound | (i > last_taken), left, float("nan")))

    squares_ptr += place * (2 * CHUNK * CHUNK)
    scores = tl.where(is_sound[:, None], between * scores, float("nan"))
    store_parts(squares_ptr + CHUNK * CHUNK, parts_of(scores, PART))
    lower = tl.where(i[None, :] < i[:, None], beta[:, None] * between * overlaps, 0.0)
    inverse = _inverse(lower, tl.minimum(end - first, CHUNK), PART)
    store_parts(squares_ptr, parts_of(inverse * beta[None, :], PART))
