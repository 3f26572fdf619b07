"""With `reuse_prefix`, a later turn reads only its new tokens, and gives those of a cold call."""

import copy

import pytest
import torch

from poebridge_fast import fast_generate, poe_bridge, release
from poebridge_fast.models.decoder.native_decoder import NativeDecoder

from .. import drafters
from ..factory import FULL_VOCAB, full_drafter, full_target, padded, tiny_target, warns_once

pytestmark = pytest.mark.filterwarnings("ignore:.*own forward", "ignore:.*best path")
SAMPLED = {"do_sample": True, "seed": 5, "verify_window_size": 4, "max_lookahead": 6}


def words(count):
    return torch.randint(1, FULL_VOCAB - 1, (count,)).tolist()


def turn(pair, prompts, **options):
    """The texts, and how many tokens were reused. The tokens and logits are checked against a cold call's."""
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True} | options
    inputs = padded(prompts, device=pair[0].device)
    cold = fast_generate(pair[0], **inputs, draft_model=pair[1], **options)
    warm = fast_generate(pair[0], **inputs, draft_model=pair[1], **options, reuse_prefix=True)
    assert warm.sequences.tolist() == cold.sequences.tolist() and cold.stats.reused_tokens == 0
    torch.testing.assert_close(warm.logits, cold.logits, atol=1e-4, rtol=1e-4)
    answers = warm.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    return [p + a for p, a in zip(prompts, answers, strict=True)], warm.stats.reused_tokens


@pytest.mark.parametrize("options", [{}, {"tree_size": 9}, {"kv_window": 2}], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mistral"])
def test_a_chat(family, options):
    settings = {"sliding_window": 5} if family == "mistral" else {}
    target = full_target() if family == "qwen2" else tiny_target(FULL_VOCAB, family, **settings)
    pair, text = (target, full_drafter()), []
    for size in (9, 1, 70, 3):  # the third needs a larger engine
        (longer,), reused = turn(pair, [text + words(size)], **SAMPLED | options)
        assert reused == max(0, len(text) - 1)
        text = longer
    assert turn(pair, [text[:20]], **SAMPLED | options)[1] == 19  # an answer made again
    assert turn(pair, [[*text[:6], 0, *text[7:20]]], **SAMPLED | options)[1] == 6  # a turn edited


@pytest.mark.parametrize("options", [{"tree_size": 7}, {"tree_size": 7, "mixture_weight": 0.9}], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("kind", ["block", "causal"])
def test_a_chat_with_a_small_drafter(monkeypatch, kind, family, options):
    target = full_target() if family == "qwen2" else tiny_target(FULL_VOCAB, family, num_hidden_layers=2)
    pair, text, options = (target, drafters.full(kind, target)), [], SAMPLED | options | {"temperature": 0.3}
    for size in (9, 1, 70, 3):
        (longer, _), reused = turn(pair, [text + words(size), [0]], **options)
        assert reused == max(0, len(text) - 1)
        text = longer
    assert turn(pair, [[*text[:60], 0, *text[61:]]], **options)[1] == 60
    read, hidden = [], NativeDecoder.read
    monkeypatch.setattr(NativeDecoder, "read", lambda *a, **k: read.append(len(a[1])) or hidden(*a, **k))
    fast_generate(
        target, **padded([text[:64]]), draft_model=pair[1], reuse_prefix=True, max_new_tokens=2, **options
    )
    assert max(read) <= 7


def test_a_block_drafter_after_a_turn_that_left_it_out_has_the_target_read_again():
    target = full_target()
    pair = target, drafters.full("block", target)
    (text,), _ = turn(pair, [words(9)], tree_size=1)
    assert turn(pair, [text + words(2)], mixture_weight=0.9)[1] == 0


@pytest.mark.slow
def test_each_row_of_a_batch_takes_its_own_longest_prefix(backend, device):
    pair = full_target(device=device, layers=1), full_drafter(device=device, layers=1)
    options = {"backend": backend, "max_new_tokens": 2, "tree_size": 3}
    (a, b), _ = turn(pair, [words(9), words(3)], **options)
    assert turn(pair, [b + words(35), [0, 0], a + words(1)], **options)[1] == 4 + 0 + 10


@pytest.mark.parametrize("tree_size", [0, 9])
def test_a_turn_that_a_criterion_cut_short(tree_size):
    pair, options = (full_target(), full_drafter()), SAMPLED | {"tree_size": tree_size, "mixture_weight": 1}
    (text,), _ = turn(pair, [words(5)], stopping_criteria=[lambda ids, _: ids.shape[1] == 7], **options)
    assert turn(pair, [[*text, 0, 3]], **options)[1] >= 6


@pytest.mark.parametrize("options", [{}, {"tree_size": 9, "do_sample": True, "seed": 1}], ids=str)
def test_neither_model_reads_the_old_turns(monkeypatch, options):
    pair, read, hidden = (full_target(), full_drafter()), [], NativeDecoder.read
    options |= {"mixture_weight": 0, "kv_window": 2, "max_lookahead": 4, "max_new_tokens": 7}
    (text,), _ = turn(pair, [words(100)], **options)
    (text,), _ = turn(pair, [text + words(5)], **options)
    monkeypatch.setattr(NativeDecoder, "read", lambda *a, **k: read.append(len(a[1])) or hidden(*a, **k))
    fast_generate(pair[0], **padded([text + words(5)]), draft_model=pair[1], reuse_prefix=True, **options)
    assert read[0] == 1 + 5 and max(read) <= 5 + 5 + 2 + 4  # the turn, the last chunk, kv_window, the masks


def edited(target, _):
    with torch.no_grad():
        target.model.layers[0].self_attn.v_proj.weight.mul_(2)


def trained(target, _):
    target(torch.tensor([words(5)])).logits.sum().backward()
    torch.optim.AdamW(target.parameters(), lr=0.1, fused=True).step()  # it leaves the version counters alone


@pytest.mark.parametrize(
    "change",
    [
        edited,
        trained,
        lambda target, _: target.model.embed_tokens.weight.data[20:23].neg_(),
        lambda target, _: target.load_state_dict(full_target().state_dict()),
        lambda target, _: target.model.layers[0].register_forward_hook(lambda m, x, y: -y),
        lambda target, _: target.model.rotary_emb.inv_freq.mul_(3),
        lambda target, draft: release(draft),
    ],
    ids=["in place", "trained", "a few rows", "loaded", "hook", "rotary", "released"],
)
def test_a_change_of_the_target_drops_the_prefix(change):
    pair = full_target(), full_drafter()
    (text,), _ = turn(pair, [words(9)])
    change(*pair)
    assert turn(pair, [text + words(2)])[1] == 0


def test_a_setting_that_only_the_targets_own_forward_reads_drops_the_prefix():
    pair = tiny_target(FULL_VOCAB, "granite", num_hidden_layers=2), full_drafter()
    (text,), _ = turn(pair, [words(9)])
    pair[0].model.embedding_multiplier = 0.3
    assert turn(pair, [text + words(2)])[1] == 0


def test_a_switch_of_adapter_drops_the_prefix():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    pair = peft.get_peft_model(full_target(), config).eval(), full_drafter()
    pair[0].add_adapter("other", copy.deepcopy(config))
    (text,), _ = turn(pair, [words(9)])
    (text,), reused = turn(pair, [text + words(2)])
    assert reused == 15
    pair[0].set_adapter("other")
    assert turn(pair, [text + words(2)])[1] == 0
    with pair[0].disable_adapter():
        assert turn(pair, [text + words(2)])[1] == 0


def test_a_switch_between_trainable_tokens_drops_the_prefix():
    peft = pytest.importorskip("peft")
    config = peft.TrainableTokensConfig(task_type="CAUSAL_LM", token_indices=[3], init_weights=False)
    pair = peft.get_peft_model(full_target(), config).eval(), full_drafter()
    pair[0].add_adapter("other", copy.deepcopy(config))
    (text,), _ = turn(pair, [[3, *words(8)]])
    pair[0].set_adapter("other")
    assert turn(pair, [text + words(2)])[1] == 0


def test_the_hooks_that_our_own_first_call_leaves_are_no_change():
    target = tiny_target(FULL_VOCAB, "gpt2", num_hidden_layers=2)
    arguments = {"draft_model": drafters.full("block", target), "max_new_tokens": 3, "reuse_prefix": True}
    text = fast_generate(target, **padded([words(9)]), **arguments)
    assert fast_generate(target, text, **arguments, return_dict_in_generate=True).stats.reused_tokens == 11


def test_a_failed_turn_leaves_the_last_one_usable():
    pair = full_target(), full_drafter()
    (text,), _ = turn(pair, [words(9)])
    with pytest.raises(ZeroDivisionError):
        method = poe_bridge(pair[1], reuse_prefix=True, trace=lambda _: 1 / 0)
        pair[0].generate(**padded([text + words(4)]), max_new_tokens=5, custom_generate=method)
    assert turn(pair, [text + words(2)])[1] == 15


def test_a_target_with_no_cache_to_keep_says_so():
    pair = tiny_target(FULL_VOCAB, "mamba", state_size=4), full_drafter()
    with warns_once("no cache", "each round makes one token"):
        (text,), _ = turn(pair, [words(4)])
        assert turn(pair, [text + words(2)])[1] == 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_of_the_callers_is_refused_with_a_pointer():
    target, inputs = full_target(), padded([[1, 2]])
    target.generation_config.max_new_tokens = 2
    cache = target(**inputs).past_key_values
    with pytest.raises(ValueError, match=r"past_key_values.*reuse_prefix=True"):
        fast_generate(target, **inputs, draft_model=full_drafter(), past_key_values=cache)
    with pytest.raises(ValueError, match=r"past_key_values.*reuse_prefix=True"):
        target.generate(
            **padded([[1, 2, 3]]), past_key_values=cache, custom_generate=poe_bridge(full_drafter())
        )
