"""Our decoder against transformers' and Dream's own code, as target and as drafter."""

import sys
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_model

from poebridge_fast import backends, fast_generate, load_draft_model
from poebridge_fast.backends import pytorch
from poebridge_fast.models.decoder.cache import Cache, Room
from poebridge_fast.models.decoder.decoder import Decoder
from poebridge_fast.models.decoder.mlps import Dense
from poebridge_fast.models.fallback import coverage, route
from poebridge_fast.models.families import borrowing
from poebridge_fast.models.weights import packing
from poebridge_kernels.layout import Layout, WindowLayout

from .. import factory, hub


def our_logits(model, ids, backend, causal):
    run, weights = backends.choose(backend, ids.device), borrowing.borrow(model)
    batch, tokens = ids.shape
    decoder = Decoder(weights, run, Cache(weights, Room(batch, tokens + 1, persistent=causal)))
    zeros = ids.new_zeros(batch)
    place = (tokens, zeros, zeros, zeros + tokens, tokens)
    layout = WindowLayout(*place, tokens) if causal else Layout(*place)
    with torch.no_grad():
        return decoder.logits(decoder.hidden(ids, layout, run.attend, fork=True))


@pytest.mark.parametrize("family", factory.FAMILIES)
def test_logits_match_transformers(backend, device, family):
    model, ids = factory.full_target(family, device), factory.random_prompts(9, 9, device=device)["input_ids"]
    assert coverage.unsupported_reason(model) is None
    torch.testing.assert_close(our_logits(model, ids, backend, True), model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", factory.FAMILIES)
def test_packed_weights_give_merged_products_and_the_same_logits(family):
    model, ids = factory.full_target(family), factory.random_prompts(9)["input_ids"]
    wanted = model(ids).logits
    packing.pack(model.model)
    layer = borrowing.borrow(model).layers[-1]
    assert len(layer.mixer.inputs.linears) == 1 or "v_proj" not in str(model.model.layers[-1])
    assert not isinstance(layer.mlp, Dense) or len(layer.mlp.gate_up.linears) == 1
    torch.testing.assert_close(our_logits(model, ids, "torch", True), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", factory.FAMILIES)
def test_half_precision_errs_no_more_than_transformers(device, family, dtype):
    model, ids = (
        factory.full_target(family, device, dtype, **factory.ALL_EXPERTS.get(family, {})),
        factory.random_prompts(200, 200, device=device)["input_ids"],
    )
    ours, theirs = our_logits(model, ids, "triton", True), model(ids).logits
    exact = model.double()(ids).logits
    assert (ours - exact).norm() < 1.2 * (theirs - exact).norm()


def test_dreams_expected_logits(backend, device):
    expected = load_file(factory.MINI / "draft_expected.safetensors", str(device))
    draft = load_draft_model(factory.MINI / "draft", device, torch.float32)
    ids = expected["input_ids"].view(1, -1)
    for found in (our_logits(draft.model, ids, backend, False), draft(ids)):
        torch.testing.assert_close(
            found.view_as(expected["raw_logits"]), expected["raw_logits"], atol=1e-4, rtol=1e-4
        )


@pytest.mark.download
def test_real_llama_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub.require(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.randint(1000, (1, 24))
    torch.testing.assert_close(our_logits(model, ids, "torch", True), model(ids).logits, atol=1e-3, rtol=1e-4)


def test_the_target_is_borrowed_and_left_as_it_was(tmp_path):
    model, draft = factory.full_target(), factory.full_drafter()
    inputs = factory.random_prompts(4)
    before, fingerprint = model.generate(**inputs, max_new_tokens=5), route.read(model)
    fast_generate(model, **inputs, draft_model=draft, max_new_tokens=5)
    assert route.read(model) == fingerprint
    assert (
        borrowing.borrow(model).layers[1].mixer.inputs.linears[1].weight
        is model.model.layers[1].self_attn.k_proj.weight
    )
    save_model(model, tmp_path / "plain.safetensors")
    model.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (model, again):
        assert torch.equal(each.generate(**inputs, max_new_tokens=5), before)


def test_flash_attention_is_called_by_its_contract(monkeypatch):
    """flash-attn needs a GPU and a long build, so a stand-in follows its documented behaviour."""
    calls = []

    def flash_attn_with_kvcache(
        q, keys, values, *, cache_seqlens, cache_batch_idx, cache_leftpad, softmax_scale, causal
    ):
        calls.append(causal)
        if cache_batch_idx is not None:
            assert cache_batch_idx.dtype == torch.int32
            keys, values = keys[cache_batch_idx], values[cache_batch_idx]
        assert (
            cache_seqlens.dtype == cache_leftpad.dtype == torch.int32 and cache_seqlens.max() <= keys.shape[1]
        )
        tokens = q.shape[1]
        place = (
            tokens,
            cache_leftpad,
            cache_seqlens - tokens,
            torch.full_like(cache_seqlens, tokens),
            keys.shape[1],
        )
        layout = WindowLayout(*place, tokens) if causal else Layout(*place)
        return pytorch.attend(q, torch.stack([keys, values]), layout, None, softmax_scale)

    model, draft = factory.full_target(dtype=torch.float16), factory.full_drafter(dtype=torch.float16)
    arguments = {
        **factory.random_prompts(7, 2),
        "draft_model": draft,
        "max_new_tokens": 6,
        "mixture_weight": 0.8,
        "kv_window": 1,
    }
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ValueError, match="no-build-isolation"):
        fast_generate(model, attention="flash", **arguments)
    monkeypatch.setitem(
        sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    )
    assert torch.equal(
        fast_generate(model, attention="flash", **arguments), fast_generate(model, **arguments)
    )
    assert set(calls) == {True, False}
    q, cache, zero = torch.randn(1, 2, 2, 16).half(), torch.randn(2, 3, 8, 2, 16).half(), torch.tensor([0])
    third = WindowLayout(2, zero, zero + 4, zero + 2, 8, 2, slots=zero + 2)
    assert torch.equal(backends.flash.attend(q, cache, third), pytorch.attend(q, cache, third))
    with pytest.raises(ValueError, match="attention='flash' cannot run layers with a sliding window"):
        backends.flash.attend(torch.zeros(1, dtype=torch.float16), None, None, 8)
