"""Dtypes, devices, and models that run through their own forward: right results, and one warning."""

import warnings

import pytest
import torch

from poebridge_fast import fast_generate, poe_bridge
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate
from poebridge_fast.models.fallback import abilities, route

from ..factory import (
    Trusted,
    assert_same_as_generate,
    padded,
    scripted_drafter,
    tiny_drafter,
    tiny_target,
    warns_once,
)

INPUTS = padded([[3, 1, 4, 1, 5], [9]]) | {"max_new_tokens": 12}


def check(target, reason, inputs=INPUTS):
    """Greedy with chunks both kept and corrected; then sampled, where the winner's cache must be kept."""
    text = target.generate(**inputs)[0].tolist()
    text[9] = (text[9] + 1) % 12
    draft, rounds = scripted_drafter(text), []
    draft.model.table.data /= 12
    with warns_once(reason):
        assert_same_as_generate(target, draft, **inputs)
        out = fast_generate(
            target, inputs["input_ids"][:1], draft_model=draft, verify_window_size=3, max_new_tokens=12,
            do_sample=True, top_k=0, mixture_weight=1, trace=rounds.append,
        )  # fmt: skip
    assert any(r.winner > 0 for r in rounds)
    assert_weights_add_up(target, draft, out, rounds)


def assert_weights_add_up(target, draft, out, rounds):
    """At w=1 the bridge is the drafter, so the winners' weights add up to log p - log q of the whole text."""
    with torch.no_grad():
        p, q = target(input_ids=out).logits[0, -13:-1], draft.model.table[out.shape[1] - 12 :][:12, :12]
        expected = (p.log_softmax(-1) - q.log_softmax(-1))[range(12), out[0, -12:]].sum()
    assert sum(r.candidates[r.winner].log_weight for r in rounds) == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {}, None),
        ("qwen3", {}, None),
        ("gpt2", {}, None),  # on a CPU it is no slower, so there is nothing to warn of
        ("gpt_neox", {}, None),
        ("bloom", {}, None),
        ("mistral", {"sliding_window": 3}, None),
        ("gemma2", {"sliding_window": 3, "num_hidden_layers": 2}, None),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0},
            None,
        ),
        ("llama", {"hidden_act": "gelu"}, "GELUActivation"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_architectures(family, settings, reason):
    check(tiny_target(family=family, **settings), reason)


def check_tree(target, reason):
    """Exact sampling, along paths off the best one. `reason` is why only that one can be scored, or None."""
    arguments = INPUTS | {"do_sample": True, "seed": 3, "temperature": 0.3}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wanted = autoregressive_generate(target, **arguments)
        # The right token is the drafter's second choice at every third position, and else its first.
        draft, rounds = scripted_drafter(wanted[0].tolist()), []
        draft.model.table.data[2::3] += draft.model.table.data[2::3].roll(1, 1) * 1.01
        for _ in range(2):
            rounds.clear()
            out = fast_generate(
                target, draft_model=draft, mixture_weight=0, tree_size=50, trace=rounds.append, **arguments
            )
            assert out.tolist() == wanted.tolist()
    found = [str(w.message) for w in caught if "best path" in str(w.message)]
    assert len(found) == (reason is not None) and all(reason in message for message in found), found
    assert (max(r.delivered for r in rounds if r.row == 0) > 3) == (reason is None)

    rounds.clear()  # weights show even a small error in a node's logits
    arguments = {
        "mixture_weight": 1,
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": 12,
        "trace": rounds.append,
    }
    with warnings.catch_warnings(action="ignore"):
        out = fast_generate(target, INPUTS["input_ids"][:1], draft_model=draft, tree_size=50, **arguments)
    assert_weights_add_up(target, draft, out, rounds)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", abilities.TREE_FAMILIES)
def test_each_listed_family_scores_a_tree_through_its_own_forward(family, attention):
    target = tiny_target(family=family, num_hidden_layers=2, sliding_window=None)
    target.set_attn_implementation(attention)
    target.register_forward_hook(Trusted(lambda *_: None))  # keeps even a Llama off our decoder
    check_tree(target, None)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "BloomForCausalLM is not known"),
        ("starcoder2", {"sliding_window": 3}, "sliding-window"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_targets_score_the_best_path_alone(family, settings, reason):
    check_tree(tiny_target(family=family, **settings), reason)


def test_a_tree_needs_attention_that_is_known_to_read_its_mask():
    target = tiny_target(family="gpt2")
    layer = target.transformer.h[0].attn
    layer.__class__ = type("CustomAttention", (type(layer),), {"__module__": "optimum.attention"})
    check_tree(target, "CustomAttention")


def test_a_tree_is_scored_up_to_the_targets_last_position():
    target = tiny_target(family="gpt2", max_position_embeddings=17)
    target.set_attn_implementation("eager")
    check_tree(target, None)


def test_a_tree_takes_one_pass_and_no_copy_of_the_cache():
    target, calls = tiny_target(family="gpt2"), []
    target.transformer.wte.register_forward_hook(Trusted(lambda _, ids, out: calls.append(ids[0].shape)))
    route.read(target)  # the first reading runs the model
    calls.clear()
    out = fast_generate(
        target,
        **padded([[3, 1]]),
        draft_model=tiny_drafter(),
        tree_size=10,
        n_parallel_samples=16,
        do_sample=True,
        max_new_tokens=9,
        return_dict_in_generate=True,
    )
    assert len(calls) == 1 + out.stats.rounds and set(calls) <= {(1, 1), (1, 10)} and (1, 10) in calls


def adapted(method):
    peft = pytest.importorskip("peft")
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[method]
    return peft.get_peft_model(tiny_target(), config).eval()


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", ["lora", "prompt", "prefix"])
def test_peft(method):
    target, inputs = adapted(method), padded([[3, 1, 4, 1, 5]]) | {"max_new_tokens": 12}
    expected = target.generate(**inputs).tolist()
    assert expected != tiny_target().generate(**inputs).tolist()
    if method == "lora":
        check(target, "PEFT", inputs)
        check_tree(target, None)
    else:
        with warns_once(f"{method}_tuning kind", "each round makes one token"):
            assert_same_as_generate(target, tiny_drafter(), **inputs)
    with warns_once("PEFT"):
        method = poe_bridge(tiny_drafter(), mixture_weight=0)
        assert target.generate(**inputs, custom_generate=method).tolist() == expected


@pytest.mark.filterwarnings("ignore:.*own forward")
def test_an_adapter_that_is_switched_off_and_then_merged():
    target, draft = adapted("lora"), tiny_drafter()
    with_it = assert_same_as_generate(target, draft, **INPUTS)
    with target.disable_adapter():
        assert not torch.equal(assert_same_as_generate(target, draft, **INPUTS), with_it)
    with warns_once(None):
        assert torch.equal(assert_same_as_generate(target.merge_and_unload(), draft, **INPUTS), with_it)


class Int4Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = float(linear.weight.detach().abs().max()) / 7
        self.weight = torch.nn.Parameter(
            (linear.weight / self.scale).round().to(torch.int8), requires_grad=False
        )

    def forward(self, x):
        return x @ (self.weight.T * self.scale)


def test_a_quantised_layer():
    target = tiny_target()
    mlp = target.model.layers[0].mlp
    mlp.down_proj = Int4Linear(mlp.down_proj)
    check(target, r"down_proj is a Int4Linear.*load_target\(quantize")


def test_a_hook_that_comes_and_goes():
    target, draft = tiny_target(), tiny_drafter()
    plain = assert_same_as_generate(target, draft, **INPUTS)
    with target.model.norm.register_forward_hook(lambda module, x, out: -out), warns_once("hook"):
        assert not torch.equal(assert_same_as_generate(target, draft, **INPUTS), plain)
    with warns_once(None):
        assert torch.equal(assert_same_as_generate(target, draft, **INPUTS), plain)


@pytest.mark.parametrize("offloaded", ["model.layers", "model.embed_tokens"])
def test_a_device_map_that_offloads_to_disk(tmp_path, offloaded):
    pytest.importorskip("accelerate")
    original = tiny_target()
    original.save_pretrained(tmp_path)
    parts = ("model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head")
    target = type(original).from_pretrained(
        tmp_path,
        device_map=dict.fromkeys(parts, "cpu") | {offloaded: "disk"},
        offload_folder=tmp_path / "disk",
    )
    check(target, "device_map")
    check_tree(target, None)


def test_weights_that_are_offloaded_between_uses():
    check(pytest.importorskip("accelerate").cpu_offload(tiny_target(), torch.device("cpu")), "device_map")


def test_a_compiled_target_is_unwrapped():
    target = tiny_target()
    with warns_once(None):
        out = fast_generate(torch.compile(target), **INPUTS, draft_model=tiny_drafter(), mixture_weight=0)
    assert torch.equal(out, target.generate(**INPUTS))


def test_a_drafter_through_its_own_forward_drafts_the_same():
    target, draft = tiny_target(), tiny_drafter(context=9)
    arguments = INPUTS | {"do_sample": True, "seed": 1, "max_lookahead": 4, "verify_window_size": 2}
    expected = fast_generate(target, draft_model=draft, **arguments)
    draft.model.register_forward_hook(Trusted(lambda *_: None))
    with warns_once("the drafter runs"):
        assert torch.equal(fast_generate(target, draft_model=draft, **arguments), expected)
    with pytest.raises(ValueError, match="kv_window needs"):
        fast_generate(target, draft_model=draft, **arguments, kv_window=2)


def test_baselines_warn_only_of_the_model_that_they_run():
    target = tiny_target(hidden_act="gelu")
    with warns_once(None):
        diffusion_generate(target, **INPUTS, draft_model=tiny_drafter())
    with warns_once("GELUActivation"):
        assert torch.equal(autoregressive_generate(target, **INPUTS), target.generate(**INPUTS))


@pytest.mark.parametrize("draft_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_drafters_dtype_does_not_change_the_text_at_weight_zero(draft_dtype):
    with warns_once(None):
        assert_same_as_generate(tiny_target(), tiny_drafter().to(draft_dtype), **INPUTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.filterwarnings("ignore:.*own forward")
def test_a_target_in_another_dtype_picks_its_best_token_up_to_rounding(dtype):
    target = tiny_target().to(dtype)
    out = fast_generate(
        target, **padded([[3]]), draft_model=tiny_drafter(), mixture_weight=0, max_new_tokens=12
    )
    logits = target(out).logits[0, :-1].detach()
    assert (logits.amax(1) - logits[range(12), out[0, 1:]]).max() <= 1e-5 + 8 * torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize(("there", "drafters"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda:0", "cuda:1")])
def test_two_devices(there, drafters):
    if drafters == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    target, draft = tiny_target(), tiny_drafter()
    arguments = {"draft_model": draft, "mixture_weight": 0.5, "verify_window_size": 2, **INPUTS}
    expected = fast_generate(target, **arguments)
    draft.to(drafters)
    assert torch.equal(fast_generate(target.to(there), **arguments), expected)


@pytest.mark.gpu
def test_another_architecture_and_processors_on_a_gpu(device):
    inputs = padded([[3, 1, 4, 1, 5], [9]], device=device) | {"max_new_tokens": 12, "no_repeat_ngram_size": 2}
    draft = tiny_drafter().to(device)
    with warns_once("not a Llama"):
        assert_same_as_generate(tiny_target(family="gpt2").to(device), draft, **inputs)
    assert_same_as_generate(tiny_target().to(device), draft, **inputs)
