"""Whole native passes, on every instruction set: against PyTorch's, and against each other bit for bit."""

import copy

import numpy as np
import pytest
import torch

from poebridge_fast.backends import native, pytorch
from poebridge_fast.engine.paths import tree_of
from poebridge_fast.engine.pool import Arrangement
from poebridge_fast.models.decoder.cache import Room
from poebridge_fast.models.decoder.eager import HiddenStates
from poebridge_fast.models.decoder.native_decoder import NativeDecoder, decoder_for
from poebridge_fast.models.decoder.stores import PoolSize
from poebridge_fast.models.families import borrowing
from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from .. import factory
from . import models

# An error's share of the logits' norm, against float32 on the same weights. Half precision rounds the cache.
# The integer formats round the matmuls' inputs too. With AVX-512, int8 gives them int4's 8 bits, not 16.
ERRORS = {"float32": 1e-5, "bfloat16": 1e-2, "float16": 1e-3, "int8": 1e-2, "int4": 3e-2}
# That is for four mixers and MLPs. Independent errors add in squares, and these models have more of them.
SUBLAYERS = {"qwen3_5_moe_text": 6, "gemma4_text": 16}


def decoder(model, backend=native, batch=1, pool=None, **attention):
    weights = borrowing.borrow(model)
    if attention:
        weights = weights.with_heads([attention] * len(weights.layers))
    made = decoder_for(weights, backend, Room(batch, 160, round_rows=32, pool=pool))
    assert isinstance(made, NativeDecoder) == (backend is native)
    return made


def extent(ids, prefix, count=None, start=None):
    prefix = torch.tensor(prefix)
    count = torch.full_like(prefix, ids.shape[1]) if count is None else torch.as_tensor(count)
    return ids.shape[1], prefix * 0 if start is None else torch.tensor(start), prefix, count, 159


@torch.no_grad()
def logits(made, ids, layout, **more):
    return made.logits(made.hidden(ids, layout, pytorch.attend, **more))


def text(made, ids, prefix=(0,), count=None):
    return logits(made, ids, WindowLayout(*extent(ids, prefix, count), ids.shape[1]))


def random_tree(size, sequence=0):
    paths = [(sequence,)]
    while len(paths) < size:
        child = (*paths[-int(torch.randint(1, min(len(paths), 5) + 1, ()))], int(torch.randint(48, ())))
        paths += [child] * (child not in paths)
    return paths


def on_tree(made, paths, roots, prefix, **more):
    tree, rows = tree_of(paths, len(roots), torch.device("cpu"))
    ids = torch.where(tree.tokens < 0, torch.tensor(roots)[:, None], tree.tokens)
    found = logits(made, ids, TreeLayout(*extent(ids, prefix, tree.sizes), tree, 2), **more)
    return {path: found[path[0], row] for path, row in rows.items()}


@pytest.mark.parametrize("family", factory.FAMILIES)
@pytest.mark.parametrize("kind", models.KINDS)
def test_logits_are_pytorchs(instruction_set, kind, family):
    settings = {} if kind == "float32" else factory.ALL_EXPERTS.get(family, {})
    model, ids = models.target(kind, family, **settings), torch.randint(48, (2, 75))
    ours, theirs = decoder(model, batch=2), decoder(copy.deepcopy(model).float(), pytorch, 2)
    found, wanted = (text(each, ids, (0, 0), (75, 40)) for each in (ours, theirs))
    wanted[1, 40:] = found[1, 40:]  # padding
    like = "int4" if kind == "int8" and instruction_set in models.DOT_WHOLE_BYTES else kind
    assert (found - wanted).norm() < ERRORS[like] * (SUBLAYERS.get(family, 4) / 4) ** 0.5 * wanted.norm()


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "attention"),
    [
        (14, 1, 64, {}),
        (6, 2, 128, {}),
        (3, 3, 80, {}),
        (2, 2, 2, {}),
        (2, 2, 16, {"window": 3}),
        (2, 1, 256, {"window": 21, "causal": True, "scale": 0.1}),
        (2, 1, 16, {"causal": True}),
        (8, 1, 512, {}),
        (2, 2, 600, {"window": 9}),
    ],
)
def test_every_layout_equals_pytorchs(instruction_set, heads, key_heads, size, attention):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": size}
    model, ids = factory.tiny_target(48, "qwen3", num_hidden_layers=2, **sizes), torch.randint(48, (2, 45))
    paths, results = random_tree(20) + random_tree(3, 1), []
    for made in (decoder(model, each, 2, **attention) for each in (native, pytorch)):
        text(made, ids, (0, 0))
        exported, few = HiddenStates((1, 0), torch.zeros(2, 12, 2, 32)), ids[:, :12]
        windows = logits(made, few, WindowLayout(*extent(few, (45, 9)), 4), exported=exported)
        tree = torch.stack(list(on_tree(made, paths, [3, 4], (45, 9)).values()))
        both_ways = Layout(*extent(few, (30, 9), (12, 7), start=(11, 0)))
        kept = logits(made, few, both_ways, keep=torch.tensor([[11, 2], [0, 6]]))
        results.append((windows, exported.states, tree, kept))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_pool_gives_the_same_bits_as_slots(instruction_set):
    """The second run is moved between two passes, and then ends where the pool does."""
    model, ids = models.target("float32"), torch.randint(48, (2, 45))
    slots, pooled = (decoder(model, batch=2, pool=pool) for pool in (None, PoolSize(75, 0)))
    results = []
    for made in (slots, pooled):
        if made is pooled:
            made.cache.rearrange(Arrangement(np.array([0, 20]), np.array([0, 0])))
        first = text(made, ids[:, :20], (0, 0))
        if made is pooled:
            made.cache.rearrange(Arrangement(np.array([0, 30]), np.array([20, 20])))
        results.append(torch.cat([first, text(made, ids[:, 20:], (20, 20), (10, 25))], 1))
    assert torch.equal(*results)


def test_a_causal_layer_makes_a_bidirectional_pass_causal():
    model, ids = models.target("float32"), torch.randint(48, (1, 9))
    found = logits(decoder(model, causal=True), ids, Layout(*extent(ids, (0,))))
    assert torch.equal(found, text(decoder(model), ids))


@pytest.mark.parametrize(
    ("kind", "window"), [*((kind, None) for kind in models.KINDS), ("float32", 3), ("bfloat16", 37)]
)
def test_a_rows_logits_are_the_same_bits_in_any_pass(instruction_set, kind, window):
    model, ids = models.target(kind, "llama"), torch.randint(48, (1, 70))
    whole, made = text(decoder(model, window=window), ids), decoder(model, window=window)
    for first, end in [(0, 1), (1, 3), (3, 40), (40, 47), (47, 48), (48, 70)]:
        assert torch.equal(text(made, ids[:, first:end], (first,)), whole[:, first:end])

    torch.set_num_threads(3)
    beside = decoder(model, batch=3, window=window)
    batch = torch.cat([ids.flip(1), ids, ids.roll(3)])
    assert torch.equal(text(beside, batch, (0, 0, 0), (9, 70, 33))[1], whole[0])
    paths = random_tree(4) + random_tree(24, 1) + random_tree(1, 2)
    nodes = on_tree(beside, paths, [1, int(ids[0, 61]), 2], (9, 61, 33))
    for path in paths[4:-1]:
        assert torch.equal(text(made, torch.tensor([[ids[0, 61], *path[1:]]]), (61,))[0, -1], nodes[path])

    windows = torch.cat([ids[:, :5], ids[:, 50:55], ids[:, 5:10]], 1)
    found = logits(made, windows, WindowLayout(*extent(windows, (50,)), 5))
    assert torch.equal(found[:, 5:10], whole[:, 50:55])


def test_a_broken_node_spoils_only_those_below_it(instruction_set):
    model = models.target("float32")
    model.model.embed_tokens.weight.data[7] = torch.nan
    paths = [(0,), (0, 7), (0, 5), (0, 7, 5), (0, 5, 6)]
    nodes = on_tree(decoder(model), paths, [1], (0,))
    assert [bool(nodes[path].isfinite().all()) for path in paths] == [7 not in path for path in paths]
