"""The decoder's and the loop's kernels, against float64 formulas and against their PyTorch references."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from poebridge_fast import backends, ops
from poebridge_fast.backends import flash
from poebridge_fast.backends.pytorch.random import keys_of
from poebridge_fast.engine.state import DeviceState
from poebridge_fast.selfcheck.tree import nodes_of
from poebridge_kernels.layout import Activation, Layout, TreeLayout, WindowLayout
from poebridge_kernels.outputs import Chunks

# A few units in the last place of each dtype, on values of about 1.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def run(backend, device):
    return backends.choose(backend, device)


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request):
    return request.param


def assert_close(found, wanted):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.double(), wanted.double(), atol=tolerance, rtol=tolerance)


def rms_norm(x, weight):
    return weight.double() * x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize("size", [112, 3584])
def test_add_rms_norm(run, device, dtype, size):
    x, residual = torch.randn(2, 2, 3, size, device=device, dtype=dtype)
    weight = torch.randn(size, device=device, dtype=dtype)
    total = residual.double() + x.double()
    assert_close(run.add_rms_norm(None, x, weight, 1e-6), rms_norm(x, weight))
    assert_close(run.add_rms_norm(x, residual, weight, 1e-6), rms_norm(total, weight))
    assert_close(residual, total)


def test_swiglu(run, device, dtype):
    gate, up = torch.randn(2, 3, 2 * 1100, device=device, dtype=dtype).chunk(2, -1)
    assert_close(run.swiglu(gate, up), gate.double() * gate.double().sigmoid() * up.double())


def test_gemmas_norms_and_gelu(run, device, dtype):
    x, residual = torch.randn(2, 1, 2, 1152, device=device, dtype=dtype)
    weight, x_weight = torch.randn(2, 1152, device=device, dtype=dtype) / 2
    assert_close(run.swiglu(x * 3, residual, True), F.gelu((x * 3).double(), approximate="tanh") * residual)
    total = residual + rms_norm(x, 1 + x_weight.double())
    assert_close(
        run.add_rms_norm(x, residual, weight, 1e-6, True, x_weight), rms_norm(total, 1 + weight.double())
    )
    assert_close(residual, total)


def test_a_sigmoid_gate(run, device, dtype):
    gate, up = torch.randn(1, 3, 2 * 40, device=device, dtype=dtype).chunk(2, -1)
    assert_close(run.swiglu(gate, up, Activation.SIGMOID), gate.double().sigmoid() * up.double())


def test_factors_of_the_update_and_of_the_residual(run, device, dtype):
    x, residual = torch.randn(2, 1, 2, 112, device=device, dtype=dtype)
    weight, scalar = torch.randn(113, device=device, dtype=dtype).split(112)
    total = (residual.double() + 0.22 * x.double()) * scalar.double()
    found = run.add_rms_norm(x, residual, weight, 1e-6, False, None, 0.22, scalar)
    assert_close(found, rms_norm(total, weight))
    assert_close(residual, total)


@pytest.mark.parametrize("has_keys", [True, False])
def test_wide_heads_turn_by_the_texts_positions_in_a_cache_that_has_slid(run, device, has_keys):
    q, k, v = torch.randn(2, 3, 10 * 512, device=device).split([8 * 512, 512, 512], -1)
    table, norms = torch.rand(50, 2, 256, device=device), tuple(torch.rand(2, 512, device=device))
    whole, slid = (q.new_zeros(2, 2, capacity, 1, 512) for capacity in (50, 8))
    layout = WindowLayout(3, *torch.tensor([[0, 0], [44, 2], [3, 3]], device=device), 50, window=3)
    wanted = backends.pytorch.rotate_and_store(q, k, v, norms, 1e-6, table, whole, layout)
    layout = layout.from_origins(torch.tensor([40, 0], device=device), 8)
    own = (k, v) if has_keys else (None, None)
    assert_close(run.rotate_and_store(q, *own, norms, 1e-6, table, slid, layout), wanted)
    assert_close(slid, torch.stack([whole[:, 0, 40:48], whole[:, 1, :8]], 1) * has_keys)


@pytest.mark.parametrize("pairs", [0, 48])
def test_values_past_the_rotary_table_are_not_turned(run, device, dtype, pairs):
    q, k, v = torch.randn(3, 1, 1, 128, device=device, dtype=dtype)
    table = torch.rand(4, 2, pairs, device=device) if pairs else None
    cache, layout = q.new_zeros(2, 1, 4, 1, 128), Layout(1, *torch.tensor([[0], [2], [1]], device=device), 4)
    out = run.rotate_and_store(q, k, v, None, 1e-6, table, cache, layout)
    for found, given in ((out.flatten(), q.flatten()), (cache[0, 0, 2, 0], k.flatten())):
        assert torch.equal(found[2 * pairs :], given[2 * pairs :])
        if pairs:
            turned = torch.complex(*given[:96].double().chunk(2)) * torch.complex(*table[2].double())
            assert_close(found[:96], torch.cat([turned.real, turned.imag]))
    assert torch.equal(cache[1, 0, 2, 0], v.flatten())


def tree_layout(device, rows, prefix_lens, limits, max_kv_len):
    """Random trees, both deep and wide; a limit of 0 gives none."""
    d = torch.randn(len(limits), 8, 20) * 4
    tree = ops.Tree._make(x.to(device) for x in ops.build_tree(d, rows, limits=torch.tensor(limits)))
    prefix_len = torch.tensor(prefix_lens, device=device)
    return TreeLayout(rows, prefix_len * 0, prefix_len, tree.sizes, max_kv_len, tree, rows - 1)


@pytest.mark.parametrize(
    ("head", "normed", "on_tree"), [(128, False, False), (24, True, False), (24, False, True)]
)
def test_rotary_and_cache_write(run, device, dtype, head, normed, on_tree):
    q, k, v = torch.randn(2, 4, 18 * head, device=device, dtype=dtype).split(
        [14 * head, 2 * head, 2 * head], -1
    )
    norms = tuple(torch.rand(2, head, device=device, dtype=dtype)) if normed else None
    angles = torch.randn(12, head // 2, device=device)
    table = torch.stack([angles.cos(), angles.sin()], 1)
    cache = torch.zeros(2, 2, 12, 2, head, device=device, dtype=dtype)
    bases, counts = [5, 0], [4, 1]
    layout = WindowLayout(4, *torch.tensor([[0, 0], bases, counts], device=device), 12, window=2)
    depths = [0, 1, 0, 1]
    if on_tree:
        layout = tree_layout(device, 4, bases, [3, 1], 12)
        depths = [len(node) for node in nodes_of(layout.tree, 0)]
    out = run.rotate_and_store(q, k, v, norms, 1e-6, table, cache, layout)

    def rotated(x, which, position):
        x = x.view(-1, head)
        low, high = (rms_norm(x, norms[which]) if normed else x.double()).chunk(2, -1)
        turned = torch.complex(low, high) * torch.exp(1j * angles[position].double())
        return torch.cat([turned.real, turned.imag], -1)

    wanted = torch.zeros_like(cache, dtype=torch.float64)
    for b, (base, count) in enumerate(zip(bases, counts, strict=True)):
        for i in range(count):
            assert_close(out[b, i], rotated(q[b, i], 0, base + depths[i]))
            wanted[0, b, base + i], wanted[1, b, base + i] = (
                rotated(k[b, i], 1, base + depths[i]),
                v[b, i].view(2, -1),
            )
    assert_close(cache, wanted)


@pytest.mark.parametrize("on_tree", [False, True])
def test_a_pass_on_some_slots_of_a_cache_equals_one_on_a_cache_of_their_own(run, device, on_tree):
    qkv = torch.randn(2, 4, 8 * 16, device=device).split([4 * 16, 2 * 16, 2 * 16], -1)
    table, cache = torch.rand(12, 2, 8, device=device), torch.randn(2, 5, 12, 2, 16, device=device)
    layout = Layout(4, *torch.tensor([[0, 0], [5, 2], [4, 4]], device=device), 12)
    layout, slots = tree_layout(device, 4, [5, 2], [3, 3], 12) if on_tree else layout, [3, 1]
    placed, wanted, own = (
        replace(layout, slots=torch.tensor(slots, device=device)),
        cache.clone(),
        cache[:, slots],
    )
    out, own_out = (
        run.attend(run.rotate_and_store(*qkv, None, 1e-6, table, entries, each.causal), entries, each.causal)
        for entries, each in ((cache, placed), (own, layout))
    )
    wanted[:, slots] = own
    assert torch.equal(out, own_out) and torch.equal(cache, wanted)


@pytest.mark.parametrize("on_tree", [False, True])
def test_a_pass_in_a_pool_touches_only_its_own_runs(run, device, on_tree):
    qkv = torch.randn(2, 4, 8 * 16, device=device).split([4 * 16, 2 * 16, 2 * 16], -1)
    table, own = torch.rand(12, 2, 8, device=device), torch.randn(2, 2, 12, 2, 16, device=device)
    layout = Layout(4, *torch.tensor([[0, 0], [5, 2], [4, 4]], device=device), 12)
    layout = tree_layout(device, 4, [5, 2], [3, 3], 12) if on_tree else layout
    pool = own.new_full((2, 1, 24, 2, 16), math.nan)
    pool[:, 0, 13:18], pool[:, 0, 3:5] = own[:, 0, :5], own[:, 1, :2]
    pooled = replace(layout, pool_starts=torch.tensor([13, 3], device=device))
    out, own_out = (
        run.attend(run.rotate_and_store(*qkv, None, 1e-6, table, entries, each.causal), entries, each.causal)
        for entries, each in ((pool, pooled), (own, layout))
    )
    assert_close(out, own_out)
    assert pool[:, 0, [0, 1, 2, 9, 10, 11, 12, 22]].isnan().all()


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_is_told_of_no_key_past_its_copy_of_a_pool(monkeypatch, causal):
    """The padding rows reach past the end of the pool, and an idle text is longer than the pass allows."""

    def flash_attn_with_kvcache(q, keys, values, *, cache_seqlens, cache_leftpad, **_):
        assert ((cache_leftpad < cache_seqlens) & (cache_seqlens <= keys.shape[1])).all()

    stand_in = SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    *extent, starts = torch.tensor([[0, 35], [0, 40], [3, 0], [0, 5]])
    layout, q = Layout(32, *extent, 32, pool_starts=starts), torch.randn(2, 32, 2, 16).half()
    for capacity in (20, 60):
        flash.attend(q, torch.randn(2, 1, capacity, 2, 16).half(), layout.causal if causal else layout)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_an_isolated_row_spoils_only_its_own_query(run, device, dtype, part, value):
    qkv = list(torch.randn(1, 3, 8 * 24, device=device, dtype=dtype).split([4 * 24, 2 * 24, 2 * 24], -1))
    table, caches = torch.rand(8, 2, 12, device=device), qkv[0].new_zeros(2, 2, 1, 8, 2, 24)
    layout = WindowLayout(3, *torch.tensor([[0], [2], [3]], device=device), 8, window=3)
    sound = run.rotate_and_store(*qkv, None, 1e-6, table, caches[0], layout, True)
    qkv[part][0, 1, -1] = value
    out = run.rotate_and_store(*qkv, None, 1e-6, table, caches[1], layout, True)
    assert out[0, 1].isnan().any() and torch.equal(out[0, ::2], sound[0, ::2]) and sound.isfinite().all()
    assert caches.isfinite().all() and torch.equal(caches[0, :, 0, 2::2], caches[1, :, 0, 2::2])
    run.rotate_and_store(*qkv, None, 1e-6, table, caches[1], layout)
    assert not caches[1].isfinite().all()


# tokens, window, head size, max_kv_len, then each sequence's (first, base, count)
ATTENTION = {
    "candidates": (20, 5, 16, 128, [(0, 70, 20), (0, 0, 20), (0, 3, 0)]),
    "left padding": (6, 3, 24, 200, [(37, 170, 6), (9, 9, 6)]),
    "split prefix": (24, 12, 128, 1024, [(0, 900, 24), (0, 2, 24)]),
    "one token": (1, 1, 64, 2048, [(0, 1300, 1)]),
    "prefill": (75, 75, 16, 100, [(0, 0, 75), (0, 20, 31)]),
    "bidirectional": (70, None, 16, 70, [(0, 0, 70), (0, 0, 5)]),
    "bidirectional with a cache": (9, None, 128, 512, [(130, 400, 7)]),
}


def attention_of(q, entries, scale=None):
    keys, values = entries.double().repeat_interleave(7, 2)
    weights = (torch.einsum("hd,shd->hs", q.double(), keys) * (scale or q.shape[-1] ** -0.5)).softmax(-1)
    return torch.einsum("hs,shd->hd", weights, values)


def check_attention(
    attend, device, dtype, tokens, window, head, max_kv_len, spans, unused=0.0, sliding=None, scale=None
):
    q = torch.randn(len(spans), tokens, 14, head, device=device, dtype=dtype)
    cache = torch.randn(2, len(spans), max_kv_len, 2, head, device=device, dtype=dtype)
    for b, (first, base, count) in enumerate(spans):
        cache[:, b, :first] = cache[:, b, base + count :] = unused
        if sliding:
            cache[:, b, : max(0, base + 1 - sliding)] = unused
    place = (tokens, *torch.tensor(spans, device=device).T.contiguous(), max_kv_len)
    out = attend(q, cache, Layout(*place) if window is None else WindowLayout(*place, window), sliding, scale)
    for b, (first, base, count) in enumerate(spans):
        for i in range(0, count, 1 + count // 80):
            own = range(count) if window is None else range(i - i % window, i + 1)
            seen = [*range(first, base), *(base + j for j in own)]
            if sliding:
                seen = seen[max(0, seen.index(base + i) + 1 - sliding) :]
            assert_close(out[b, i], attention_of(q[b, i], cache[:, b, seen], scale))
    return out


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(run, device, dtype, case):
    if run.name == "triton" and dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16 matrix product")
    unused = math.nan if run.name == "triton" else 1e3  # the kernel must not even read those slots
    assert check_attention(run.attend, device, dtype, *ATTENTION[case], unused).isfinite().all()


@pytest.mark.parametrize(
    ("case", "sliding"),
    [
        ("candidates", 3),
        ("left padding", 40),
        ("one token", 600),
        ("prefill", 9),
        ("bidirectional with a cache", 5),
    ],
)
def test_sliding_attention(run, device, case, sliding):
    unused = math.nan if run.name == "triton" else 1e3
    out = check_attention(run.attend, device, torch.float16, *ATTENTION[case], unused, sliding, 0.1)
    assert out.isfinite().all()


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("head", [pytest.param(256, marks=pytest.mark.slow), 512])
def test_wide_heads_with_split_keys(run, device, dtype, head):
    check_tree_attention(run.attend, device, dtype, 4, head, [515], [9], 544, 1e3)


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["triton", "sdpa"])
@pytest.mark.parametrize(("tokens", "window"), [(672, None), (2048, None), (2048, 2048), (128, 32)])
def test_attention_at_full_size(device, attention, tokens, window):
    attend = backends.choose_attention(attention, backends.choose("triton", device), device).text
    check_attention(
        attend, device, torch.bfloat16, tokens, window, 128, 4096, [(0, 1500, tokens), (0, 0, tokens)]
    )


def check_tree_attention(
    attend, device, dtype, rows, head, prefix_lens, limits, max_kv_len, unused=0.0, sliding=None
):
    layout = tree_layout(device, rows, prefix_lens, limits, max_kv_len)
    q = torch.randn(len(limits), rows, 14, head, device=device, dtype=dtype)
    cache = torch.randn(2, len(limits), max_kv_len, 2, head, device=device, dtype=dtype)
    for b, prefix_len in enumerate(prefix_lens):
        cache[:, b, prefix_len + int(layout.query_len[b]) :] = unused
    out = attend(q, cache, layout, sliding)
    assert out.isfinite().all()
    for b, prefix_len in enumerate(prefix_lens):
        nodes = nodes_of(layout.tree, b)
        for i, node in enumerate(nodes):
            path = [prefix_len + nodes.index(node[:depth]) for depth in range(len(node) + 1)]
            seen = [*range(prefix_len), *path][-(sliding or 0) :]
            assert_close(out[b, i], attention_of(q[b, i], cache[:, b, seen]))


@pytest.mark.parametrize(
    "case",
    [(75, 16, [70, 0, 3, 9], [9, 9, 0, 2], 160), (20, 128, [900], [9], 1024)],
    ids=["ragged", "split prefix"],
)
def test_tree_attention(run, device, dtype, case):
    if run.name == "triton" and dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16 matrix product")
    check_tree_attention(run.attend, device, dtype, *case, math.nan if run.name == "triton" else 1e3)


@pytest.mark.parametrize("sliding", [2, 45])
def test_a_sliding_window_on_a_tree_counts_depths(run, device, sliding):
    check_tree_attention(run.attend, device, torch.float32, 24, 16, [70, 1], [9, 9], 100, 1e3, sliding)


@pytest.mark.gpu
@pytest.mark.parametrize("head", [96, 128, 256, 512])
def test_sliding_attention_at_full_size(device, head):
    attend, dtype = backends.choose("triton", device).attend, torch.bfloat16
    for tokens, window in [(1, 1), (16, None), (2048, 2048), (128, 32)]:
        spans = [(0, 1500, tokens), (0, 0, tokens)]
        check_attention(attend, device, dtype, tokens, window, head, 4096, spans, sliding=1024)
    check_tree_attention(attend, device, dtype, 128, head, [1500, 0], [9, 9], 4096, sliding=1024)


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["triton", "sdpa"])
@pytest.mark.parametrize("rows", [128, 1024])
def test_tree_attention_at_full_size(device, attention, rows):
    attend = backends.choose_attention(attention, backends.choose("triton", device), device).candidates
    check_tree_attention(attend, device, torch.bfloat16, rows, 128, [1500, 0], [9, 9], 4096)


def test_keep_path_in_a_pool(run, device):
    cache = torch.randn(2, 2, 1, 30, 3, 16, device=device)
    wanted = cache.clone()
    wanted[:, :, 0, [3, 4, 21]] = cache[:, :, 0, [4, 7, 25]]
    given = ([2, 11, 20], [[0, 2, 5], [0, 3, 4], [0, 5, 6]], [3, 0, 2])
    run.keep_path(cache, *(torch.tensor(x, device=device) for x in given))
    assert torch.equal(cache, wanted)


@pytest.mark.parametrize("head", [16, 100])
def test_keep_path_where_sources_and_destinations_overlap(run, device, head):
    shifted_by_one = [0, *range(2, 41)]
    scattered = [0, *sorted(torch.randperm(59)[:39].add(1).tolist())]
    paths, prefix_lens, lengths = (
        [shifted_by_one, scattered, scattered, [-1] * 40],
        [3, 0, 5, 2],
        [40, 40, 17, 0],
    )
    cache = torch.randn(2, 2, 4, 70, 3, head, device=device)
    wanted = cache.clone()
    for b, (path, prefix_len, length) in enumerate(zip(paths, prefix_lens, lengths, strict=True)):
        for i in range(length):
            wanted[:, :, b, prefix_len + i] = cache[:, :, b, prefix_len + path[i]]
    run.keep_path(cache, *(torch.tensor(x, device=device) for x in (prefix_lens, paths, lengths)))
    assert torch.equal(cache, wanted)


def test_keep_path_of_a_window(run, device):
    cache = torch.randn(2, 2, 3, 130, 3, 16, device=device)
    wanted = cache.clone()
    wanted[:, :, 0, 4:39], wanted[:, :, 2, 0] = cache[:, :, 0, 84:119], cache[:, :, 2, 40]
    prefix_len, winners, lengths = torch.tensor([[4, 7, 0], [2, 0, 1], [35, 40, 1]], device=device)
    layout = WindowLayout(120, prefix_len * 0, prefix_len, prefix_len * 0 + 120, 130, window=40)
    run.keep_path(cache, prefix_len, layout.paths(winners), lengths)
    assert torch.equal(cache, wanted)


def test_commit(run, device):
    # goes on, corrected, pass used up, stop id, budget used up, already done, broken
    state = DeviceState(7, 12, 2, device)
    text = state.token_ids
    state.length[:], state.draft_start[:], state.previous_draft_start[:] = 3, 2, 1
    state.draft_left[:], state.max_length[:] = torch.tensor(
        [[4, 4, 2, 4, 2, 0, 4], [12, 12, 7, 12, 5, 12, 12]]
    )
    tokens = torch.tensor([[5, 6], [5, -1], [5, 6], [5, 9], [5, 6], [-1, -1], [5, 6]], device=device)
    tokens = torch.stack([torch.full_like(tokens, 1), tokens], 1)
    corrected, broken = torch.zeros(7, 2, dtype=torch.bool, device=device), tokens.new_zeros(7, 2)
    log_weights = torch.zeros(7, 2, device=device)
    corrected[1, 1], broken[6, 0], log_weights[0], log_weights[1, 0] = True, 2, -math.inf, -math.inf
    stops = torch.zeros(7, 10, dtype=torch.bool, device=device)
    stops[3, 9] = stops[1, 6] = True  # the second is another slot's token
    chunks = Chunks(tokens, (tokens >= 0).sum(-1), corrected, log_weights, broken)
    run.commit(text, state.table, tokens.new_ones(7), chunks, stops, 5)
    assert text[:, 3:6].tolist() == [
        [5, 6, 0],
        [5, 0, 0],
        [5, 6, 0],
        [5, 9, 0],
        [5, 6, 0],
        [0, 0, 0],
        [0, 0, 0],
    ]
    assert torch.equal(state.chunk.T, text[:, 3:5])
    assert state.chunk_len.tolist() == [2, 1, 2, 2, 2, 0, 0] == (state.length - 3).tolist()
    assert state.draft_left.tolist() == [2, 5, 2, 0, 0, 0, 0]
    assert state.draft_start.tolist() == [2, 4, 5, 2, 2, 2, 2]
    assert state.passes.tolist() == [0, 1, 1, 0, 0, 0, 0] == (state.previous_draft_start - 1).tolist()
    assert state.broken.tolist() == [0, 0, 0, 0, 0, 0, 2]
    assert state.zero_weight.tolist() == [1, 0, 0, 0, 0, 0, 0]
    assert state.winner.tolist() == [1] * 7


def uniforms(run, device, seed, passes, positions, candidates=3, window=40):
    keys = keys_of([seed % 2**64] * len(passes), range(len(passes)))
    inputs = (torch.tensor(x, device=device) for x in (keys, passes, positions))
    return [u.cpu() for u in run.uniforms(*inputs, candidates, window)]


@pytest.mark.kernels
@pytest.mark.parametrize("seed", [0, 7, -1, 2**62 + 1])
@pytest.mark.parametrize("passes", [[0, 9], [-1, 2]])
def test_both_backends_draw_the_same_uniforms(device, seed, passes):
    ours, theirs = (
        uniforms(backends.choose(b, device), device, seed, passes, [70_000, 3]) for b in ("triton", "torch")
    )
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def test_uniforms_are_uniform_and_never_shared():
    def flat(seed, passes):
        return torch.cat(
            [u.flatten() for u in uniforms(backends.pytorch, "cpu", seed, [passes] * 200, [0] * 200)]
        )

    draws = torch.stack([flat(0, 0), flat(1, 0), flat(0, 1)])
    assert draws.unique().numel() == draws.numel() and 0 < draws.min() < draws.max() < 1
    assert stats.kstest(draws.flatten(), "uniform").pvalue > 1e-3
    assert stats.kstest(draws.flatten() ** 1.03, "uniform").pvalue < 1e-6  # a planted bias
    neighbours = torch.cat([draws, draws[:1].roll(1), draws[:1].roll(40), draws[:1].roll(200 * 3 * 40)])
    assert (neighbours.corrcoef() - torch.eye(6)).abs().max() < 4 / math.sqrt(draws.shape[1])
