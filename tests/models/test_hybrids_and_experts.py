"""Recurrent layers, experts and Gemma 4 in whole engines, against transformers in float32."""

import copy

import pytest
import torch
import transformers

from poebridge_fast import fast_generate
from poebridge_fast.host.engine_cache import kept_engines
from poebridge_fast.models.decoder import native_target, target
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.fallback import route, trials

from .. import drafters, factory
from ..factory import full_target, random_prompts, warns_once
from .test_architectures import LOGITS, assert_as_generate, needs_native

STATEFUL = ("qwen3_5_text", "gemma4_text")
NEW = (*STATEFUL, "qwen3_5_moe_text", "gemma4_unified_text", "granitemoe", "qwen3_moe")
on_both = pytest.mark.parametrize("backend", ["auto", "torch"])


@pytest.fixture
def short_pieces(monkeypatch):
    """So that short prompts take several pieces, and sliding layers soon move their windows."""
    monkeypatch.setattr(target, "PREFILL_TOKENS", 32)
    monkeypatch.setattr(native_target, "PREFILL_TOKENS", 32)


def second_choice_drafter(model, inputs, new):
    """The right token is always its second choice, so a kept path's rows are not its positions."""
    text = model.generate(**inputs, max_new_tokens=new, do_sample=False)[0].tolist()
    draft = factory.scripted_drafter(text, factory.FULL_VOCAB)
    draft.model.table.data += draft.model.table.data.roll(1, 1) * 1.001
    return draft


@on_both
@pytest.mark.parametrize("family", NEW)
def test_trees_and_windows_in_a_padded_batch(family, backend):
    model, inputs = full_target(family), random_prompts(13, 1, 5)
    itself = CausalDraftModel(model, None)
    assert assert_as_generate(model, itself, inputs, 12, backend=backend, tree_size=12) > 1
    assert_as_generate(model, itself, inputs, 12, backend=backend)
    assert_as_generate(model, None, inputs, 6, backend=backend, tree_size=1)
    assert_as_generate(model, drafters.tiny_block(model), inputs, 6, backend=backend, tree_size=0)
    one = {name: x[:1] for name, x in inputs.items()}
    assert (
        assert_as_generate(model, second_choice_drafter(model, one, 10), one, backend=backend, tree_size=130)
        >= 5
    )


@on_both
@pytest.mark.parametrize("family", STATEFUL)
def test_the_winners_window_is_the_one_that_is_kept(family, backend):
    model, inputs, rounds = full_target(family), random_prompts(6), []
    options = {"mixture_weight": 0.5, "n_parallel_samples": 4, "verify_window_size": 5, "seed": 0}
    options |= {"draft_model": factory.full_drafter(), "backend": backend, "trace": rounds.append}
    found = fast_generate(model, **inputs, **options, **LOGITS | {"do_sample": True}, max_new_tokens=40)
    assert len({each.winner for each in rounds}) > 1
    wanted = model(found.sequences[:, :-1]).logits[0, 5:]
    torch.testing.assert_close(torch.cat(found.logits), wanted, atol=1e-4, rtol=1e-4)


@on_both
@pytest.mark.parametrize("family", STATEFUL)
def test_texts_longer_than_a_prefills_piece_and_than_the_sliding_room(family, backend, short_pieces):
    model, inputs = full_target(family), random_prompts(300, 70)
    itself = CausalDraftModel(model, None)
    options = {"tree_size": 6, "verify_window_size": 3, "prompt_lookup_num_tokens": 0, "backend": backend}
    assert assert_as_generate(model, itself, inputs, 90, **options) > 1
    sliding = kept_engines(model)[-1].method.target.model.decoder.cache.sliding
    assert family != "gemma4_text" or (sliding.capacity == 64 and sliding.origins.min() > 70)


@on_both
@pytest.mark.parametrize("family", STATEFUL)
@pytest.mark.parametrize("kind", ["causal", "block"])
def test_prefixes_that_are_extended_cut_and_shared(family, backend, kind, short_pieces):
    model, system = full_target(family), random_prompts(200)["input_ids"][0].tolist()
    draft = CausalDraftModel(copy.deepcopy(model), None) if kind == "causal" else drafters.tiny_block(model)
    options = {"draft_model": draft, "backend": backend, "tree_size": 4, "prompt_lookup_num_tokens": 0}

    def reused(prompt, new=50):
        inputs = factory.padded([prompt])
        found = fast_generate(model, **inputs, **options, **LOGITS, reuse_prefix=True, max_new_tokens=new)
        wanted = model(found.sequences[:, :-1]).logits[0, len(prompt) - 1 :]
        torch.testing.assert_close(torch.cat(found.logits), wanted, atol=1e-4, rtol=1e-4)
        return found.stats.reused_tokens, found.sequences[0].tolist()

    count, text = reused(system + [1] * 140)
    assert count == 0
    count, text = reused(prompt := text + [2] * 70)
    assert count >= 380  # it goes on from the answer
    assert reused(prompt[:-3] + [3] * 90)[0] >= 384  # the answer is dropped, as a thought would be
    assert reused(system + [4] * 140)[0] == 0  # another chat, which leaves a snapshot where it branches off
    assert reused(system + [5] * 140)[0] == 192


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gemma4_unified_text"])
def test_a_model_with_vision_takes_the_decoder_for_text(family):
    text = full_target(family, pad_token_id=0)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    own = {"vision_config": vision} if "qwen" in family else {}
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"), text_config=text.config.to_dict(), **own
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert_as_generate(model, CausalDraftModel(text, None), random_prompts(9, 2))


@pytest.mark.parametrize(
    ("family", "setting", "named"),
    [
        ("qwen3_5_text", {"hidden_act": "gelu"}, "act_fn is a GELUActivation|activation is gelu"),
        ("granitemoe", {"hidden_act": "relu"}, "experts.act_fn is a ReLU"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
    ],
)
def test_what_the_decoder_lacks_is_named(family, setting, named):
    model = full_target(family, **setting)
    with warns_once(named, "the target runs"):
        factory.assert_same_as_generate(model, factory.full_drafter(), **random_prompts(6), max_new_tokens=4)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("granitemoe", lambda m: setattr(m.config, "logits_scaling", 0.5)),
        ("granitemoe", lambda m: setattr(m.model.layers[0], "residual_multiplier", 2.0)),
        ("qwen3_moe", lambda m: setattr(m.model.layers[1].mlp.gate, "top_k", 1)),
        ("qwen3_5_text", lambda m: m.model.layers[0].linear_attn.conv1d.weight.data.mul_(-1)),
        ("gemma4_text", lambda m: setattr(m.model.layers[0], "layer_scalar", torch.tensor([3.0]))),
        ("gemma4_text", lambda m: setattr(m.config, "final_logit_softcapping", 1.0)),
    ],
)
def test_the_decoder_follows_a_change_between_calls(family, change):
    model, inputs = full_target(family), random_prompts(9)
    assert_as_generate(model, None, inputs, 2)
    before = model(**inputs).logits
    change(model)
    assert not torch.allclose(model(**inputs).logits, before, atol=1e-3)
    assert_as_generate(model, None, inputs, 2)
    assert route.read(model).route.own_forward is None


@needs_native
def test_a_model_that_blows_rounding_up_is_not_taken_for_a_patched_one(monkeypatch):
    layers = {"num_hidden_layers": 24, "layer_types": ["sliding_attention", "full_attention"] * 12}
    model = full_target("gemma4_unified_text", dtype=torch.bfloat16, **layers, sliding_window=8)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 90
        layer.post_feedforward_layernorm.weight.data /= 2
        layer.layer_scalar.fill_(1)
    with monkeypatch.context() as patch:
        patch.setattr(trials, "NUDGE", 0)
        assert trials.decoder_differs(model, causal=True)
    assert not trials.decoder_differs(model, causal=True)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, _: (x @ weight.T).abs())
    assert trials.decoder_differs(model, causal=True)
