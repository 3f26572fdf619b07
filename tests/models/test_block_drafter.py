"""Block drafters in DFlash's format: their logits, their cache, and what is refused."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from poebridge_fast import fast_generate, load_draft_model
from poebridge_fast.baselines import diffusion_generate
from poebridge_fast.engine import graphs
from poebridge_fast.evaluation.decoding import dflash_assistant
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.decoder import target as decoder_target
from poebridge_fast.models.fallback import forward_target

from .. import drafters, factory
from ..checkpoints import edit_json, edit_weights
from ..drafters import MINI_DFLASH, block_context, block_logits, tiny_block
from ..engines import backend_with, request_for, steps, watched_engine

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SAMPLED = {"do_sample": True, "temperature": 0.3, "high_temperature": 0.6, "top_k": 0, "seed": 3}
SAMPLED |= {"mixture_weight": 0.9, "n_parallel_samples": 2}
pytestmark = pytest.mark.filterwarnings("ignore:.*own forward", "ignore:.*best path")


def mini(device="cpu"):
    return load_with_tokenizer(MINI_DFLASH / "target", device, "float32")[0], load_draft_model(
        MINI_DFLASH / "draft", device, "float32", quantize="none"
    )


def upstream_blocks():
    stored = load_file(MINI_DFLASH / "expected.safetensors")
    return [
        (stored[f"block{n}_input_ids"].flatten(), stored[f"block{n}_logits"].squeeze(0)) for n in (1, 2, 3)
    ]


def test_the_tests_plain_pass_gives_upstreams_logits():
    for text, expected in upstream_blocks():
        torch.testing.assert_close(block_logits(*mini(), text), expected, **CLOSE)


@graphs.eager()
def test_three_rounds_give_upstreams_logits(backend, device):
    """The chunks are forced, so that the second block follows a partial one and the third a whole one."""
    (target, draft), blocks = mini(device), upstream_blocks()
    text, lengths = blocks[-1][0].to(device), iter([len(text) for text, _ in blocks] + [len(blocks[-1][0])])
    span = [next(lengths)]

    def draft_text(true, *arguments):
        span[:] = span[-1], next(lengths)
        drafted = true(*arguments)
        drafted.tokens[0, 0, : span[1] - span[0]] = text[span[0] : span[1]]
        return drafted

    def keep_text(true, d, a, drafted, *arguments):
        verdict = true(d, a, drafted, *arguments)
        verdict.lengths.fill_(max(1, span[1] - span[0]))
        return verdict._replace(tokens=drafted.tokens, corrected=torch.ones_like(verdict.corrected))

    request = request_for(
        target, text[None, : span[0]], draft, backend=backend, tree_size=0, max_new_tokens=40
    )
    forced = backend_with(backend, device, draft=draft_text, verify=keep_text)
    engine, seen = watched_engine(target, draft, request, forced)
    for (_, expected), _ in zip(blocks, steps(engine, request), strict=False):
        torch.testing.assert_close(seen.d[0, :7].cpu(), expected, **CLOSE)
    assert engine.draft_passes == 3


@pytest.mark.skipif(
    not hasattr(transformers, "MuseGlimmerAssistantModel"), reason="needs transformers' DFlash"
)
@pytest.mark.parametrize(
    "shape",
    [
        {"block_size": 5, "target_layers": [1, 0], "num_key_value_heads": 4, "head_dim": 8},
        {"block_size": 2, "target_layers": [2], "num_hidden_layers": 3, "rope_theta": 50.0},
    ],
    ids=["two layers read", "the last layer read"],
)
def test_logits_equal_those_of_transformers_class(shape):
    target, text = factory.full_target("llama", layers=3), torch.randint(48, (1, 9))
    draft = tiny_block(target, **shape)
    request = request_for(target, text, draft, max_new_tokens=9, tree_size=16)
    engine, seen = watched_engine(target, draft, request)
    next(steps(engine, request))

    states = target(text, output_hidden_states=True).hidden_states
    context = torch.cat([states[i + 1][:, :-1] for i in shape["target_layers"]], -1)
    block = target.model.embed_tokens(torch.tensor([[text[0, -1]] + [0] * (shape["block_size"] - 1)]))
    theirs = dflash_assistant(draft)(noise_embeds=block, context_hidden_states=context)
    torch.testing.assert_close(seen.d, target.lm_head(theirs.last_hidden_state[:, 1:]), **CLOSE)


def assert_every_round_is_fresh(target, draft, lengths, **options):
    request = request_for(
        target, **factory.random_prompts(*lengths, device=draft.device), draft=draft, **options
    )
    (engine, seen), sizes = watched_engine(target, draft, request), set()
    for before, after, *_ in steps(engine, request):
        for b, text in enumerate(engine.method.state.token_ids):
            kept = engine.method.proposer.model.decoder.cache.whole[0].entries[:, :, b, : after.length[b] - 1]
            torch.testing.assert_close(kept, block_context(target, draft, text[: after.length[b]]), **CLOSE)
            if before.active[b]:
                fresh = block_logits(target, draft, text[: before.length[b]])[: before.draft_left[b]]
                torch.testing.assert_close(seen.d[b, : len(fresh)], fresh, **CLOSE)
                sizes.add(int(after.chunk_len[b]))
    assert len(sizes) > 1, "the rounds were all alike"


def with_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, init_lora_weights=False, target_modules=["v_proj", "lm_head", "embed_tokens"]
    )
    return peft.get_peft_model(factory.full_target(), config).eval()


TARGETS = {
    "decoder": factory.full_target,
    "gpt2": lambda: factory.tiny_target(48, "gpt2", num_hidden_layers=2),
    "best path": lambda: factory.tiny_target(48, "starcoder2", sliding_window=5),
    "no cache": lambda: factory.tiny_target(48, "mamba", state_size=4, num_hidden_layers=2),
    "LoRA": with_lora,
}


@pytest.mark.parametrize("options", [{"tree_size": 0}, {"tree_size": 0, "max_lookahead": 2}, {}], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_after_any_rounds_the_cache_and_the_logits_equal_a_fresh_pass(monkeypatch, target, options):
    for module in (decoder_target, forward_target):  # so that the longest prompt takes several chunks
        monkeypatch.setattr(module, "PREFILL_TOKENS", 32)
    target = TARGETS[target]()
    draft = tiny_block(target)
    assert_every_round_is_fresh(target, draft, (70, 1, 6), max_new_tokens=11, **SAMPLED | options)


@pytest.mark.filterwarnings("ignore:each round makes one token", "ignore:.*own forward")
@pytest.mark.parametrize("kind", ["block", "causal", *drafters.CONDITIONED])
def test_a_traced_target_that_takes_its_own_steps_runs_no_drafter(kind):
    target, inputs = factory.full_target(), factory.random_prompts(9, 3) | {"max_new_tokens": 7}
    target.model.layers[0].register_forward_hook(lambda *_: None)
    draft, rounds = drafters.full(kind, target), []
    found = fast_generate(
        target, **inputs, draft_model=draft, trace=rounds.append, return_dict_in_generate=True
    )
    assert torch.equal(found.sequences, target.generate(**inputs))
    assert len(rounds) == 14 and found.stats.draft_passes == 0


@pytest.mark.kernels
@pytest.mark.parametrize("tree_size", [0, 5])
def test_the_same_through_the_kernels_with_the_pytorch_paths_tokens(device, tree_size):
    target = factory.full_target(device=device, layers=1)
    draft = tiny_block(target, block_size=2, num_hidden_layers=1).to(device)
    options = SAMPLED | {
        "tree_size": tree_size,
        "max_new_tokens": 3,
        "temperature": 0.05,
        "mixture_weight": 1,
    }
    assert_every_round_is_fresh(target, draft, (3,), backend="triton", **options)
    options |= factory.random_prompts(2, device=device) | {"draft_model": draft}
    assert torch.equal(*(fast_generate(target, backend=b, **options) for b in ("triton", "torch")))


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str
)
def test_the_two_may_differ_in_dtype(dtypes):
    target, draft = mini()
    text, expected = upstream_blocks()[0]
    request = request_for(
        target.to(dtypes[0]), text[None], draft.to(dtypes[1]), max_new_tokens=9, tree_size=16
    )
    engine, seen = watched_engine(target, draft, request)
    next(steps(engine, request))
    assert (seen.d[0] - expected).norm() < 0.1 * expected.norm()


def test_by_default_it_is_exact_on_a_tree():
    (target, draft), rounds = mini(), []
    assert (draft.kind, draft.tokenizer) == ("block", None)
    arguments = factory.padded([[5, 6, 7]]) | {"max_new_tokens": 20, "do_sample": False}
    found = fast_generate(target, draft_model=draft, trace=rounds.append, **arguments)
    assert torch.equal(found, target.generate(**arguments))
    assert all(r.candidates[0].correction is not None for r in rounds)  # a walk always ends on a draw


def changed(folder, inner=None, **top):
    shutil.copytree(MINI_DFLASH / "draft", folder := folder / "draft", copy_function=shutil.copyfile)
    own = {"mask_token_id": 294, "target_layer_ids": [0, 2, 4]} | (inner or {})
    edit_json(folder / "config.json", **{"dflash_config": own} | top)
    return folder


@pytest.mark.parametrize("level", ["top", "inner"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("projector_type", "domino"),
        ("shift_label", True),
        ("is_causal", "yes"),
        ("use_swa", True),
        ("input_embedding_scale", 8.0),
        ("output_multiplier", 0.2),
        ("attn_logit_softcapping", 30.0),
        ("block_size", "16"),
    ],
)
def test_a_relatives_field_is_refused_by_name(tmp_path, level, name, value):
    with pytest.raises(ValueError, match=name):
        load_draft_model(changed(tmp_path, **{"inner": {name: value}} if level == "inner" else {name: value}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DominoDraftModel"]}, "architecture DominoDraftModel"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ({"inner": {"conv_kernel_size": 2}}, "conv_kernel_size"),
        ({"inner": {"target_layer_ids": None}}, "target_layer_ids"),
        ({"inner": {"target_layer_ids": [0, 2]}}, "misshapen are fc.weight"),
        ({"inner": {"mask_token_id": -1}}, "mask_token_id"),
        ({"dflash_config": None}, "dflash_config"),
        ({"model_type": None, "architectures": ["DFlashSpeculator"]}, "DFlashSpeculator"),
    ],
    ids=str,
)
def test_other_arithmetic_and_damage_are_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        load_draft_model(changed(tmp_path, **changes))


def test_a_relative_without_a_dflash_config_is_no_plain_qwen3(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "architectures": ["DominoDraftModel"]}')
    with pytest.raises(ValueError, match="DominoDraftModel"):
        load_draft_model(tmp_path)


@pytest.mark.parametrize("name", ["embed_tokens.weight", "lm_head.weight", "d2t"])
def test_any_other_tensor_is_refused_by_name(tmp_path, name):
    edit_weights(folder := changed(tmp_path), lambda tensors: tensors | {name: torch.ones(304, 64)})
    with pytest.raises(ValueError, match=name):
        load_draft_model(folder)


def test_notes_from_training_are_ignored(tmp_path):
    notes = {
        "num_target_layers": 6,
        "num_anchors": 512,
        "loss_decay_gamma": 7.0,
        "loss_scale": 2,
        "epochs": 6,
    }
    draft = load_draft_model(changed(tmp_path, notes, **notes), "cpu", "float32", quantize="none")
    text, expected = upstream_blocks()[0]
    torch.testing.assert_close(block_logits(mini()[0], draft, text), expected, **CLOSE)


def test_switches_that_are_off_pass_and_the_inner_block_size_wins(tmp_path):
    folder = changed(tmp_path, {"block_size": 5, "causal": False}, is_causal=False, output_multiplier=1.0)
    assert load_draft_model(folder).options(tree_size=0).verify_window_size == 5


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"hidden_size": 32}, "hidden_size=64, but the target has 32"),
        ({"num_hidden_layers": 5}, "num_hidden_layers=6, but the target has 5"),
        (
            {"family": "opt", "word_embed_proj_dim": 32, "ffn_dim": 8},
            "a head of width 64, but the target's is 32",
        ),
        ({"vocab": 320}, "vocab_size=304, but the target has 320"),
    ],
    ids=str,
)
def test_a_drafter_for_another_target_is_refused_by_name(target, cause):
    target = factory.tiny_target(**{"vocab": 304, "hidden_size": 64, "num_hidden_layers": 6} | target)
    with pytest.raises(ValueError, match=f"made for another target: it expects {cause}"):
        fast_generate(target, torch.tensor([[1]]), draft_model=mini()[1], max_new_tokens=2)


def test_what_has_no_meaning_for_it_is_refused():
    (target, draft), ids = mini(), torch.tensor([[1, 2]])
    with pytest.raises(ValueError, match="kv_window has no meaning for a block drafter"):
        fast_generate(target, ids, draft_model=draft, kv_window=4)
    with pytest.raises(ValueError, match="only a masked drafter can decode alone"):
        diffusion_generate(target, ids, draft_model=draft)
    with pytest.raises(ValueError, match="swapped"):
        load_with_tokenizer(MINI_DFLASH / "draft")
    with pytest.raises(ValueError, match="must be on cpu, not on meta"):
        fast_generate(target, ids, draft_model=draft.to("meta"), max_new_tokens=2)


@pytest.mark.filterwarnings("ignore:each round makes one token")
def test_a_target_that_takes_generates_steps_is_exact_or_refused():
    target = factory.tiny_target(48, "llama", is_causal=False)
    draft, inputs = tiny_block(target), factory.random_prompts(4) | {"max_new_tokens": 5}
    factory.assert_same_as_generate(target, draft, {"trace": lambda _: None}, **inputs)
    with pytest.raises(ValueError, match="no hidden states, so mixture_weight must be 0"):
        fast_generate(target, draft_model=draft, mixture_weight=0.3, **inputs)
