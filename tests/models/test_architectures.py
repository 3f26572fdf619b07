"""Each family on the built-in decoder, against transformers. `test_decoder.py` compares single passes."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from poebridge_fast import backends, fast_generate, load_draft_model, load_target
from poebridge_fast.host.engine_cache import kept_engines
from poebridge_fast.models import families
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.fallback import route

from .. import drafters, factory
from ..checkpoints import saved_with_tokenizer
from ..factory import full_target, random_prompts, warns_once

QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
MODELS = {name: (name, {}) for name in ("smollm3", "mistral", "phi3", "gemma3_text")}
MODELS |= {f"sliding {name}": (name, QWEN_WINDOW) for name in ("qwen2", "qwen3")}
MODELS["sliding smollm3"] = ("smollm3", {"use_sliding_window": True, "sliding_window": 3})
LOGITS = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
needs_native = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")


def assert_as_generate(model, draft, inputs, new=10, **options):
    """On the decoder, with no warning of a slower way. Returns the tokens a round."""
    assert route.read(model).route.own_forward is None
    wanted = model.generate(**inputs, **LOGITS, max_new_tokens=new)
    with warns_once(None, "each round makes one token"):
        found = fast_generate(
            model, draft_model=draft, mixture_weight=0, max_new_tokens=new, **inputs, **LOGITS, **options
        )
    assert found.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)
    return found.stats.tokens_per_round


def test_every_family_has_a_test_model():
    assert {*factory.FAMILIES, *(name.removesuffix("_text") for name in factory.FAMILIES)} == set(
        families.BY_MODEL_TYPE
    )


@pytest.mark.parametrize("name", MODELS)
def test_trees_and_windows_over_texts_longer_than_the_window(name):
    family, settings = MODELS[name]
    model, inputs = full_target(family, **settings), random_prompts(13, 2)
    assert assert_as_generate(model, CausalDraftModel(model, None), inputs, tree_size=12) > 1
    # The right token is always this drafter's second choice, so a kept path's rows are not its positions.
    one = {name: x[:1] for name, x in inputs.items()}
    draft = factory.scripted_drafter(model.generate(**one, max_new_tokens=10)[0].tolist(), factory.FULL_VOCAB)
    draft.model.table.data += draft.model.table.data.roll(1, 1) * 1.001
    for backend in ("auto", "torch"):
        assert assert_as_generate(model, draft, one, backend=backend, tree_size=130) >= 5
    assert_as_generate(model, drafters.tiny_block(model), inputs, 5, tree_size=0)


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_a_tree_through_the_kernels(device, family):
    model, inputs = full_target(family, device), random_prompts(7, device=device)
    text = model.generate(**inputs, max_new_tokens=6)[0].tolist()
    draft = factory.scripted_drafter(text, factory.FULL_VOCAB).to(device)
    assert assert_as_generate(model, draft, inputs, 6, backend="triton", tree_size=8) > 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_long_texts_in_graphs(device, name):
    family, settings = MODELS[name]
    model, inputs = full_target(family, device, **settings), random_prompts(600, 2, device=device)
    assert assert_as_generate(model, CausalDraftModel(model, None), inputs, 40, tree_size=12) > 1


def test_a_prefix_is_reused_past_the_window():
    model, inputs = full_target("gemma3_text"), random_prompts(12)
    draft, longer = CausalDraftModel(model, None), torch.cat([inputs["input_ids"]] * 2, 1)
    assert_as_generate(model, draft, inputs, reuse_prefix=True)
    assert_as_generate(model, draft, factory.padded(longer.tolist()), reuse_prefix=True)
    again = fast_generate(model, longer, draft_model=draft, reuse_prefix=True, max_new_tokens=1, **LOGITS)
    assert again.stats.reused_tokens >= 23


def test_longrope_keeps_the_decoder_and_an_engine_on_each_side_of_its_switch():
    model = full_target("phi3", original_max_position_embeddings=24)
    draft, engines = factory.full_drafter(), []
    tokens = random_prompts(30)["input_ids"].tolist()[0]
    for length in (14, 30, 14, 30):
        assert_as_generate(model, draft, factory.padded([tokens[:length]]), tree_size=4, reuse_prefix=True)
        engines.append(kept_engines(model)[-1])
    assert engines[:2] == engines[2:] and engines[0] is not engines[1]


def with_vision(text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision | {"image_size": 16, "patch_size": 4}
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model


def test_gemma_3_with_vision_takes_the_decoder_for_text():
    model = with_vision(text := full_target("gemma3_text"))
    model.generation_config.cache_implementation = "hybrid"  # as in Google's checkpoints
    assert assert_as_generate(model, CausalDraftModel(text, None), random_prompts(9, 2)) > 1


@needs_native
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_with_vision_is_quantised_as_its_text_model(tmp_path, prefix):
    text, ids = full_target("gemma3_text"), random_prompts(9)["input_ids"]
    whole = saved_with_tokenizer(tmp_path / "whole", with_vision(text), "1GB")
    tensors = {prefix + name: x for name, x in text.model.state_dict().items()}
    save_file(tensors | {"vision_tower.head.weight": torch.ones(4)}, whole / "model.safetensors")
    model = load_target(whole, "cpu", quantize="int8")
    alone = load_target(saved_with_tokenizer(tmp_path / "text", text), "cpu", quantize="int8")
    assert torch.equal(model(ids).logits, alone(ids).logits) and model.name_or_path == str(whole)


@needs_native
def test_a_quantised_gemma_keeps_its_embeddings_scale(tmp_path):
    text, ids = full_target("gemma3_text"), random_prompts(9)["input_ids"]
    draft = load_draft_model(saved_with_tokenizer(tmp_path, text), "cpu", quantize="int8")
    wanted = text.model.embed_tokens(ids)
    assert (draft.model.model.embed_tokens(ids) - wanted).norm() < 0.01 * wanted.norm()
    assert draft.to("meta").model.model.embed_tokens.embed_scale.is_meta


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_logit_softcapping": 0.5},
        {"final_logit_softcapping": 0.5},
        {"use_bidirectional_attention": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_the_decoder_lacks_of_gemma_is_named(setting):
    model = full_target("gemma3_text", **setting)
    with warns_once(f"its config sets {next(iter(setting))}", "the target runs"):
        factory.assert_same_as_generate(model, factory.full_drafter(), **random_prompts(6), max_new_tokens=4)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mistral", lambda m: setattr(m.config, "sliding_window", 2)),
        ("smollm3", lambda m: setattr(m.model.layers[1].self_attn, "use_rope", 1)),
        ("gemma3_text", lambda m: m.model.embed_tokens.embed_scale.mul_(3)),
        ("gemma3_text", lambda m: m.model.norm.weight.data.mul_(3)),
    ],
)
def test_the_decoder_follows_a_change_between_calls(family, change):
    model, draft, inputs = full_target(family), factory.full_drafter(), random_prompts(9)
    assert_as_generate(model, draft, inputs, 2)
    before = model(**inputs).logits
    change(model)
    assert not torch.allclose(model(**inputs).logits, before, atol=1e-3)
    assert_as_generate(model, draft, inputs, 2)


def test_a_window_that_only_the_cache_has_is_refused():
    assert (
        "disagree on layer 0's sliding window"
        in route.read(full_target("llama", sliding_window=9)).route.own_forward
    )


class Int8Tensor(torch.Tensor):
    """torchao's `quantize_` leaves the modules as they are, and gives them weights of such a subclass."""


def test_a_target_that_torchao_quantised_is_told_of_load_target():
    model = full_target()
    linear = model.model.layers[0].mlp.up_proj
    linear.weight = torch.nn.Parameter(linear.weight.data.as_subclass(Int8Tensor), requires_grad=False)
    with warns_once(r"type Int8Tensor.*use load_target\(quantize=\.\.\.\)"):
        fast_generate(model, **random_prompts(3), draft_model=factory.full_drafter(), max_new_tokens=2)
