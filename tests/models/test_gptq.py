"""GPTQ's variants, and activation order."""

import pytest
import torch

from poebridge_fast import backends, fast_generate, load_draft_model, load_target
from poebridge_fast.models.families import borrowing
from poebridge_fast.models.weights import quantized
from poebridge_fast.models.weights.formats import AFFINE4_32, AFFINE4_128
from poebridge_fast.models.weights.ggml import Q8_0

from . import gptq
from .test_stored_experts import IDS, assert_holds, changed, formats, without

ONE_TOKEN = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
Q = "model.layers.0.self_attn.q_proj"


def own_groups(_, inputs, group):
    return (torch.randperm(inputs) // group).int()


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, {AFFINE4_32}),
        ({"checkpoint_format": "gptq_v2", "desc_act": False}, {AFFINE4_32}),
        ({"group_size": 64, "sym": True, "groups_of": own_groups}, {AFFINE4_32}),
        ({"group_size": 128}, {AFFINE4_128}),
        ({"group_size": -1}, {AFFINE4_128}),
        ({"chosen": r"(_proj|lm_head)\.weight", "lm_head": True}, {AFFINE4_32}),
        ({"dynamic": {"+:.*down_proj": {"group_size": 128}}}, {AFFINE4_32, AFFINE4_128}),
        ({"chosen": r"mlp.*_proj\.weight", "dynamic": {"-:.*attn": {}}}, {AFFINE4_32}),
        ({"family": "qwen3_moe", "desc_act": False}, {AFFINE4_32}),
        ({"family": "qwen3_moe", "chosen": r"(attn\.._proj|mlp\.gate)\.weight"}, {AFFINE4_32}),
        ({"family": "qwen3_5_text", "chosen": r"_proj(_\w+)?\.weight"}, {AFFINE4_32}),
    ],
)
def test_it_keeps_its_levels_on_every_path(tmp_path, monkeypatch, options, wanted):
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", 2048)
    text = gptq.stored(tmp_path, **options)
    assert_holds(model := load_target(tmp_path, "cpu"), text)
    assert formats(model) == wanted
    found = [fast_generate(model, IDS, backend=each, **ONE_TOKEN).logits[0] for each in ("auto", "torch")]
    for logits in (*found, model(IDS).logits[:, -1]):  # the native kernels round a matmul's input to 16 bits
        torch.testing.assert_close(logits, text(IDS).logits[:, -1], rtol=0, atol=1e-3)


@pytest.mark.kernels
def test_the_triton_kernels_take_the_order(tmp_path, device):
    text = gptq.stored(tmp_path)
    model = load_target(tmp_path, device)
    found = fast_generate(model, IDS.to(device), backend="triton", **ONE_TOKEN).logits[0]
    torch.testing.assert_close(found.cpu(), text(IDS).logits[:, -1], rtol=0, atol=1e-3)


def test_8_bits_are_held_too(tmp_path):
    text = gptq.stored(tmp_path, bits=8, sym=True)
    assert_holds(model := load_target(tmp_path, "cpu"), text)
    assert formats(model) == {Q8_0}
    found = fast_generate(model, IDS, backend="torch", **ONE_TOKEN).logits[0]
    torch.testing.assert_close(found, text(IDS).logits[:, -1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("options", "matmuls"), [({}, (1, 1)), ({"groups_of": own_groups}, (3, 2))])
def test_projections_that_share_an_order_are_one_matmul(tmp_path, options, matmuls):
    gptq.stored(tmp_path, **options)
    layer = borrowing.borrow(load_target(tmp_path, "cpu")).layers[0]
    assert (len(layer.mixer.inputs.linears), len(layer.mlp.gate_up.linears)) == matmuls


@pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")
def test_a_drafter_changes_no_bit(tmp_path):
    gptq.stored(tmp_path, chosen=r"(_proj|lm_head)\.weight", lm_head=True)
    model, settings = load_target(tmp_path, "cpu"), ONE_TOKEN | {"max_new_tokens": 8}
    alone = fast_generate(model, IDS, prompt_lookup_num_tokens=0, **settings)
    drafted = fast_generate(
        model, IDS, draft_model=load_draft_model(tmp_path, "cpu"), tree_size=5, **settings
    )
    assert torch.equal(torch.cat(alone.logits), torch.cat(drafted.logits))


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (without(f"{Q}.g_idx"), f"incomplete: its activation order needs {Q}.g_idx"),
        (changed(f"{Q}.g_idx", lambda x: x[1:]), rf"damaged: {Q}.g_idx is I32 \[63\], not 64 integers"),
        (changed(f"{Q}.g_idx", torch.Tensor.float), rf"damaged: {Q}.g_idx is F32 \[64\]"),
        (changed(f"{Q}.g_idx", lambda x: x * 2), f"damaged: {Q}.g_idx does not put 32 inputs in each group"),
        (changed(f"{Q}.g_idx", torch.zeros_like), "does not put 32 inputs in each group"),
        (changed(f"{Q}.g_idx", lambda x: x * 0 - 1), "does not put 32 inputs in each group"),
        (without(f"{Q}.qzeros"), f"missing or misshapen are {Q}.qzeros$"),
        (lambda x: x | {"model.layers.0.mlp.up_proj.bias": torch.ones(160)}, "no place for .*up_proj.bias"),
    ],
)
def test_damage_is_named(tmp_path, edit, error):
    gptq.stored(tmp_path, edit=edit)
    with pytest.raises(ValueError, match=error):
        load_target(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"family": "qwen3_moe"}, "in activation order even in model.layers.1.mlp.experts.0.gate_proj"),
        (
            {"bits": 8, "sym": True, "edit": changed(f"{Q}.scales", lambda x: x.float() * (1 + 2**-14))},
            f"to 8 bits with scales that torch.float16 cannot hold, such as {Q}.scales",
        ),
        (
            {"bits": 8, "sym": True, "edit": changed(f"{Q}.qzeros", lambda x: x - 1)},
            "to 8 bits with zero points",
        ),
    ],
)
def test_what_no_format_holds_is_left_to_transformers(tmp_path, options, named):
    gptq.stored(tmp_path, **options)
    with pytest.raises(ValueError, match=f"is quantised {named}.*left to transformers"):
        load_target(tmp_path, "cpu")
