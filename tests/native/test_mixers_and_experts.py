"""The native delta rule, experts and wide heads, on each instruction set: right, and alike in any pass."""

import pytest
import torch

from poebridge_fast import fast_generate
from poebridge_fast.backends import native, pytorch
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_kernels.layout import WindowLayout

from .. import drafters, factory
from . import models
from .test_passes import decoder, extent, logits, on_tree, random_tree, text
from .test_same_text import SHOWN, same

NEW = ("qwen3_5_moe_text", "gemma4_text", "granitemoe")


@pytest.mark.parametrize(
    ("key_heads", "heads", "keys", "values", "taps"),
    [(1, 3, 128, 128, 4), (2, 2, 33, 70, 2), (3, 3, 2, 1, 1)],
)
def test_a_delta_rule_of_any_size_equals_transformers(instruction_set, key_heads, heads, keys, values, taps):
    sizes = {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_conv_kernel_dim": taps,
    }
    model = factory.full_target(
        "qwen3_5_text", linear_key_head_dim=keys, linear_value_head_dim=values, **sizes
    )
    ids, paths = torch.randint(48, (2, 90)), random_tree(30) + random_tree(3, 1)
    for made in (decoder(model, each, 2) for each in (native, pytorch)):
        found = text(made, ids, (0, 0), (90, 2))[0]
        torch.testing.assert_close(found, model(ids[:1]).logits[0], atol=2e-4, rtol=1e-4)
        nodes = on_tree(made, paths, [3, 4], (90, 2))
        for b, *tokens in paths[::4]:
            whole = torch.tensor([[*ids[b, : (90, 2)[b]], 3 + b, *tokens]])
            torch.testing.assert_close(nodes[b, *tokens], model(whole).logits[0, -1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", models.KINDS)
@pytest.mark.parametrize("family", NEW)
def test_a_rows_logits_are_the_same_bits_in_any_pass(instruction_set, family, kind):
    model, ids = models.target(kind, family), torch.randint(48, (1, 70))
    whole, made = text(decoder(model), ids), decoder(model)
    for first, end in [(0, 1), (1, 3), (3, 40), (40, 47), (47, 48), (48, 50)]:
        assert torch.equal(text(made, ids[:, first:end], (first,)), whole[:, first:end])
    windows = torch.cat([ids[:, :5], ids[:, 50:55], ids[:, 5:10]], 1)
    assert torch.equal(
        logits(made, windows, WindowLayout(*extent(windows, (50,)), 5))[:, 5:10], whole[:, 50:55]
    )
    made.cache.commit(native, torch.tensor([50]), torch.arange(5, 10)[None], torch.tensor([3]))
    assert torch.equal(text(made, ids[:, 53:], (53,)), whole[:, 53:])

    torch.set_num_threads(3)
    beside, batch = decoder(model, batch=3), torch.cat([ids.flip(1), ids, ids.roll(3)])
    assert torch.equal(text(beside, batch, (0, 0, 0), (9, 61, 33))[1, :61], whole[0, :61])
    paths = random_tree(4) + random_tree(24, 1) + random_tree(1, 2)
    nodes = on_tree(beside, paths, [1, int(ids[0, 61]), 2], (9, 61, 33))
    for path in paths[4:-1:8]:
        alone = text(decoder(model), torch.tensor([[*ids[0, :62], *path[1:]]]))
        assert torch.equal(alone[0, -1], nodes[path])


@pytest.mark.parametrize("backend", [native, pytorch], ids=["native", "torch"])
@pytest.mark.parametrize("family", NEW)
def test_a_broken_node_spoils_no_other_path(instruction_set, family, backend):
    model = factory.full_target(family, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[7] = torch.nan
    made, paths = decoder(model, backend), [(0,), (0, 7), (0, 5), (0, 7, 5), (0, 5, 6)]
    nodes = on_tree(made, paths, [1], (0,), drafts=True)
    assert [bool(nodes[path].isfinite().all()) for path in paths[:3] + paths[4:]] == [True, False, True, True]
    made.cache.commit(backend, torch.tensor([0]), torch.tensor([[0, 3]]), torch.tensor([2]))
    wanted = model(torch.tensor([[1, 5, 9]])).logits[:, -1:]
    torch.testing.assert_close(text(made, torch.tensor([[9]]), (2,)), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
@pytest.mark.parametrize("family", NEW)
def test_no_drafter_tree_batch_or_snapshot_changes_a_bit(family, kind):
    target, prompt = models.target(kind, family), torch.randint(1, 47, (150,)).tolist()
    arguments = SHOWN | {"max_new_tokens": 24}
    wanted = autoregressive_generate(target, torch.tensor([prompt]), **arguments)
    twin, block = CausalDraftModel(target, None), drafters.tiny_block(target)
    for draft, size in [(twin, "auto"), (twin, 33), (block, 5), (block, 0), (None, "auto"), (None, 9)]:
        own = {"draft_model": draft, "mixture_weight": 0, "tree_size": size, "reuse_prefix": True}
        found = fast_generate(target, **factory.padded([prompt[:3], prompt]), **own, **arguments)
        assert same(found, wanted, 1), (draft and draft.kind, size)
    assert found.stats.reused_tokens >= 128
