"""A target on its own forward gives what its generate() gives, whatever that does between steps."""

import pytest
import torch
import transformers

from poebridge_fast import fast_generate, poe_bridge, warm_up

from ..factory import (
    Trusted,
    assert_same_as_generate,
    padded,
    randomised,
    scripted_drafter,
    tiny_drafter,
    tiny_target,
    warns_once,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*own forward", "ignore:.*best path")
BOTH = pytest.mark.parametrize("tree_size", [0, 12], ids=["windows", "tree"])
ONE_TOKEN = "each round makes one token"
LONGROPE = {
    "max_position_embeddings": 96,
    "original_max_position_embeddings": 24,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10.0,
        "short_factor": [1.0] * 8,
        "long_factor": [7.0] * 8,
        "original_max_position_embeddings": 24,
    },
}
DYNAMIC = {
    "max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 10.0, "factor": 4.0},
}


def assert_logits_as_generate(target, tree_size, **arguments):
    """With a drafter that is right about the first sequence. Returns the tokens a round."""
    arguments |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = target.generate(**arguments)
    draft = scripted_drafter(expected.sequences[0].tolist(), target.config.get_text_config().vocab_size)
    found = fast_generate(target, draft_model=draft, mixture_weight=0, tree_size=tree_size, **arguments)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert found.sequences.tolist() == expected.sequences.tolist()
    return found.stats.tokens_per_round


@BOTH
@pytest.mark.parametrize(
    ("family", "settings", "lengths", "new", "drafts"),
    [
        ("phi3", LONGROPE, [12], 30, False),
        ("phi3", LONGROPE, [12], 12, True),
        ("phi3", LONGROPE, [12], 14, False),
        ("phi3", LONGROPE, [24], 9, False),
        ("phi3", LONGROPE, [25], 9, True),
        ("phi3", LONGROPE, [30, 4], 9, False),
        ("llama", LONGROPE, [12], 30, False),
        ("llama", DYNAMIC, [12], 30, False),
        ("llama", DYNAMIC, [30, 28], 9, False),
        ("llama", DYNAMIC, [12, 3], 12, True),
    ],
    ids=lambda x: "" if isinstance(x, dict) else str(x),
)
def test_rotary_scaling_that_changes_with_the_length(family, settings, lengths, new, drafts, tree_size):
    target = tiny_target(family=family, num_hidden_layers=2, **settings)
    inputs = padded([torch.randint(12, (n,)).tolist() for n in lengths])
    with warns_once(None if drafts else "rotary scaling changes past 24 tokens", ONE_TOKEN):
        assert (assert_logits_as_generate(target, tree_size, **inputs, max_new_tokens=new) > 1) == drafts


def test_one_token_a_round_still_draws_from_the_bridge_in_every_entry_point():
    target, text = tiny_target(family="phi3", **LONGROPE), [1] * 20 + [4, 9, 2, 6, 5, 3, 5, 8]
    draft, inputs, rounds = scripted_drafter(text), padded([text[:20]]) | {"max_new_tokens": 8}, []
    with warns_once("rotary", ONE_TOKEN):
        warm_up(target, draft_model=draft, **inputs)
        assert fast_generate(target, draft_model=draft, mixture_weight=0.9, **inputs).tolist() == [text]
        method = poe_bridge(draft, mixture_weight=0, trace=rounds.append)
        assert torch.equal(target.generate(**inputs, custom_generate=method), target.generate(**inputs))
    assert [r.delivered for r in rounds] == [1] * 8


@BOTH
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_adapter_in_train_mode_with_gradient_checkpointing(tree_size):
    peft, base = pytest.importorskip("peft"), tiny_target(num_hidden_layers=2)
    base.gradient_checkpointing_enable()
    target = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    inputs = padded([[3, 1, 4, 1, 5], [9, 2]]) | {"max_new_tokens": 9, "use_cache": False}
    assert assert_logits_as_generate(target.eval(), tree_size, **inputs) > 1
    assert_logits_as_generate(target.train(), tree_size, **inputs)


def test_xglm_has_a_decoder_start_token_that_nothing_uses():
    target = tiny_target(family="xglm", ffn_dim=32, pad_token_id=1)
    assert target.generation_config.decoder_start_token_id is not None
    assert_same_as_generate(target, tiny_drafter(), **padded([[3, 2, 4]]), max_new_tokens=6)


def image_text_model(family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 12, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    vision = sizes | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        text |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
        text |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
        vision = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 32,
        }
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return randomised(transformers.AutoModelForImageTextToText.from_config(config), 0)


@pytest.mark.parametrize("family", ["qwen3_5", "mamba", "lfm2"])
def test_a_target_whose_cache_cannot_be_rolled_back_reads_no_more_than_in_generate(family):
    settings = {"mamba": {"state_size": 4}, "lfm2": {"layer_types": ["conv", "full_attention"]}}.get(family)
    target = (
        tiny_target(family=family, num_hidden_layers=2, **settings) if settings else image_text_model(family)
    )
    read, inputs = [], padded([[3, 1, 4, 1, 5], [9, 2]]) | {"max_new_tokens": 6}
    target.get_input_embeddings().register_forward_hook(
        Trusted(lambda _, ids, out: read.append(ids[0].shape))
    )
    draft, drafted = tiny_drafter(), []
    draft.model.register_forward_hook(Trusted(lambda *_: drafted.append(1)))
    draft.reading()  # the first reading may run the model
    drafted.clear()
    with warns_once("no cache that can be rolled back", ONE_TOKEN):
        assert_same_as_generate(target, draft, **inputs)
    assert read == 2 * [(2, 5), *[(2, 1)] * 5] and not drafted


@BOTH
@pytest.mark.filterwarnings(f"ignore:{ONE_TOKEN}")
@pytest.mark.parametrize(
    ("family", "marks"), [("gemma3", "token_type_ids"), ("mistral3", None), ("qwen3_5", "mm_token_type_ids")]
)
def test_image_text_classes_work_on_text_and_refuse_images(family, marks, tree_size):
    target, inputs = image_text_model(family), padded([[3, 1, 4, 1, 5], [9, 2]]) | {"max_new_tokens": 8}
    assert assert_logits_as_generate(target, tree_size, **inputs) > 1
    if marks:  # as their processors add
        assert_logits_as_generate(target, tree_size, **inputs, **{marks: inputs["input_ids"] * 0})
        with pytest.raises(ValueError, match=f"{marks} is not supported"):
            fast_generate(target, draft_model=tiny_drafter(), **inputs, **{marks: inputs["attention_mask"]})
    with pytest.raises(ValueError, match=r"pixel_values is not supported.*text as input_ids alone"):
        fast_generate(target, draft_model=tiny_drafter(), **inputs, pixel_values=torch.ones(1, 3, 16, 16))
