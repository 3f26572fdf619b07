"""A model takes the fast path only as long as our decoder computes what its `forward` does."""

import copy
import functools
import types

import pytest
import torch
import transformers
from torch import nn
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.models.llama import modeling_llama as llama

from poebridge_fast import fast_generate
from poebridge_fast.host.engine_cache import kept_engines
from poebridge_fast.models.fallback import route, trials

from .. import hub
from ..factory import Trusted, assert_same_as_generate, full_drafter, full_target, padded, warns_once

INPUTS = padded([[3, 1, 4, 1, 5]]) | {"max_new_tokens": 12}


def layer(model):
    return model.model.layers[1]


def scaled(function, factor=-3):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * factor)


def custom_attention(model, patch):
    def attend(module, q, *args, **kwargs):
        return transformers.AttentionInterface()["sdpa"](module, q * -30, *args, **kwargs)

    transformers.AttentionInterface.register("reversed", attend)
    AttentionMaskInterface.register("reversed", sdpa_mask)
    model.set_attn_implementation("reversed")


def replaced_sdpa(model, patch):
    true = transformers.AttentionInterface()["sdpa"]
    mapping = transformers.AttentionInterface._global_mapping
    patch.setitem(mapping, "sdpa", lambda module, q, *args, **kwargs: true(module, q * -30, *args, **kwargs))


def parametrised(model, patch):
    nn.utils.parametrize.register_parametrization(layer(model).mlp.up_proj, "weight", nn.Softplus())


def global_hook(model, patch):
    patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda m, _, y: -y if m is model.model.norm else None
    )


def bounded_embedding(model, patch):
    model.model.embed_tokens = nn.Embedding.from_pretrained(model.lm_head.weight.clone(), max_norm=0.01)


def bidirectional(model, patch):
    model.config.is_causal = False


# What the warning says, and the edit.
EDITS = {
    "act_fn is a GELU.*load it afresh": lambda m, p: setattr(layer(m).mlp, "act_fn", nn.GELU()),
    "mlp has a replaced forward": lambda m, p: p.setattr(
        llama.LlamaMLP, "forward", scaled(llama.LlamaMLP.forward)
    ),
    "norm has a replaced forward": lambda m, p: setattr(
        m.model.norm, "forward", scaled(m.model.norm.forward)
    ),
    "attention is 'reversed'; call set_attn_implementation": custom_attention,
    "attention function 'sdpa' is patched; undo": replaced_sdpa,
    "rotate_half is patched": lambda m, p: p.setattr(llama, "rotate_half", scaled(llama.rotate_half, 30)),
    "scaling is -9.0": lambda m, p: setattr(layer(m).self_attn, "scaling", -9.0),
    "variance_epsilon is 50": lambda m, p: setattr(layer(m).post_attention_layernorm, "variance_epsilon", 50),
    "max_norm is 0.01": bounded_embedding,
    "lm_head is a Sequential": lambda m, p: setattr(m, "lm_head", nn.Sequential(m.lm_head, nn.Hardshrink(9))),
    "up_proj is a ParametrizedLinear": parametrised,
    "global forward hook": global_hook,
    "is_causal=False": bidirectional,
}


@pytest.mark.filterwarnings("ignore:each round makes one token", "ignore:.*best path")
@pytest.mark.parametrize("reason", EDITS)
def test_an_edit_between_calls_takes_the_model_to_its_own_forward(monkeypatch, reason):
    target, draft = full_target("llama"), full_drafter()
    with warns_once(None):
        assert_same_as_generate(target, draft, **INPUTS)
    before = target(INPUTS["input_ids"]).logits
    EDITS[reason](target, monkeypatch)
    assert not torch.allclose(target(INPUTS["input_ids"]).logits, before, atol=1e-3)
    with warns_once(reason, "the target runs"):
        for tree_size in (0, 8):
            assert_logits_as_generate(target, draft, tree_size)


def assert_logits_as_generate(target, draft, tree_size=0):
    arguments = INPUTS | {"output_logits": True, "return_dict_in_generate": True}
    found = fast_generate(target, draft_model=draft, mixture_weight=0, tree_size=tree_size, **arguments)
    torch.testing.assert_close(found.logits, target.generate(**arguments).logits, atol=1e-4, rtol=1e-4)


def test_a_patch_that_no_table_knows_is_caught_by_the_comparison(monkeypatch):
    true = nn.functional.scaled_dot_product_attention

    def attention(q, *args, **kwargs):  # only transformers passes a scale
        return true(q * (-9 if "scale" in kwargs else 1), *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", attention)
    with warns_once("its logits differ from the decoder's", "the target runs"):
        assert_logits_as_generate(full_target("llama"), full_drafter())


def other_rotary(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 3.0}
    model.model.rotary_emb = llama.LlamaRotaryEmbedding(config)


def other_epsilon(model):
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.5


FOLLOWED = {
    "a new rotary embedding": other_rotary,
    "frequencies changed in place": lambda m: m.model.rotary_emb.inv_freq.mul_(3),
    "rotary scale": lambda m: setattr(m.model.rotary_emb, "attention_scaling", 3.0),
    "epsilon": other_epsilon,
    "fewer layers": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "layers in another order": lambda m: setattr(m.model, "layers", m.model.layers[::-1]),
    "a new bias": lambda m: setattr(m.lm_head, "bias", nn.Parameter(torch.randn(len(m.lm_head.weight)))),
}


@pytest.mark.parametrize("change", FOLLOWED)
def test_the_decoder_follows_a_change_that_it_implements(change):
    target, draft = full_target("llama"), full_drafter()
    assert_logits_as_generate(target, draft)
    before = target(INPUTS["input_ids"]).logits
    FOLLOWED[change](target)
    assert not torch.allclose(target(INPUTS["input_ids"]).logits, before, atol=1e-3)
    with warns_once(None):
        assert_logits_as_generate(target, draft)


def test_a_drafter_that_is_edited_runs_through_its_own_forward():
    target, draft = full_target(), full_drafter()
    fast_generate(target, draft_model=draft, **INPUTS)
    layer(draft.model).mlp.act_fn = nn.GELU()
    with warns_once("the drafter runs.*GELU"):
        fast_generate(target, draft_model=draft, **INPUTS)


def test_what_changes_no_logit_keeps_the_fast_path_and_the_engine():
    target, draft = full_target("llama"), full_drafter()
    fast_generate(target, draft_model=draft, **INPUTS)
    engines = kept_engines(target)
    target.config.update({"unsloth_version": "1", "use_cache": False})
    target.train().requires_grad_(False).set_attn_implementation("eager")
    target(INPUTS["input_ids"], output_hidden_states=True)
    with warns_once(None):
        fast_generate(target, draft_model=draft, **INPUTS)
    assert kept_engines(target) == engines


def test_a_model_is_compared_once_and_no_random_number_is_used(monkeypatch):
    targets, draft, calls = [full_target(), full_target("qwen3")], full_drafter(), []
    targets[1].register_forward_hook(Trusted(lambda *_: None))
    for name in ("decoder_differs", "passes_differ"):
        true = getattr(trials, name)
        monkeypatch.setattr(trials, name, lambda *args, f=true: calls.append(f.__name__) or f(*args))
    state = torch.get_rng_state()
    with warns_once("hook"):
        for target in targets * 3:
            fast_generate(target, draft_model=draft, **INPUTS)
    assert calls == ["decoder_differs", "decoder_differs", "passes_differ"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_device_map_of_one_device_keeps_the_fast_path(tmp_path, device):
    full_target().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=str(device))
    assert route.read(model).route == route.Route()


@pytest.mark.gpu
def test_a_device_map_of_one_gpu_keeps_the_fast_path(tmp_path, device):
    test_a_device_map_of_one_device_keeps_the_fast_path(tmp_path, device)


@pytest.mark.parametrize("factor", [1, -1], ids=["sound", "broken"])
def test_hub_kernels_keep_the_fast_path_if_they_compute_the_same(factor):
    """They need a GPU and the hub, so a stand-in is bound to each module as `kernels` binds them."""
    model = full_target("llama")

    class Kernel:
        def forward(self, x):
            return type(self).forward(self, x) * factor

    marked = [m for m in model.modules() if getattr(m, "kernel_layer_name", "") in ("RMSNorm", "SiLU")]
    if not marked:
        pytest.skip("without the kernels package, transformers marks no layer")
    for module in marked:
        module.forward = types.MethodType(Kernel.forward, module)
    assert "replaced forward" in route.read(model).route.own_forward
    model = copy.deepcopy(model)
    model._use_kernels = True
    reason = route.read(model).route.own_forward
    assert reason is None if factor == 1 else "logits differ" in reason


@pytest.mark.download
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_on_real_weights_is_not_taken_for_a_difference(dtype):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(hub.require("HuggingFaceTB/SmolLM2-135M-Instruct"), dtype=dtype)
    assert route.read(model).route == route.Route() and not trials.passes_differ(model)


def steering(model, calls):
    def steer_last(module, inputs, output):
        calls.append(output.clone())
        if output.shape[1] > 1:  # the prompt's last position alone
            output[:, -1] += 3 * torch.arange(32.0)

    return steer_last


def as_hook(model, steer):
    model.model.layers[0].mlp.register_forward_hook(steer)


def as_forward(model, steer):
    forward = (mlp := model.model.layers[0].mlp).forward
    mlp.forward = functools.wraps(forward)(lambda x: steer(mlp, x, y := forward(x)) or y)


def as_module(model, steer):
    class Steered(nn.Sequential):
        def forward(self, x):
            return steer(self, x, y := super().forward(x)) or y

    model.model.layers[0].mlp = Steered(model.model.layers[0].mlp)


@pytest.mark.filterwarnings("ignore:.*own forward")
@pytest.mark.parametrize("edit", [as_hook, as_forward, as_module])
def test_an_unknown_edit_gets_exactly_the_calls_of_generate(edit):
    target, calls = full_target(), []
    inputs = padded([[3, 1, 4, 1, 5], [9, 2]]) | {"max_new_tokens": 12, "pad_token_id": 0}
    plain = target.generate(**inputs)
    edit(target, steering(target, calls))
    inputs["eos_token_id"] = int(target.generate(**inputs)[1, 7])  # so that a row ends early
    calls.clear()
    wanted, theirs = target.generate(**inputs), calls.copy()
    calls.clear()
    with warns_once("its place in a pass", "each round makes one token"):
        found = fast_generate(
            target, draft_model=full_drafter(), mixture_weight=0, reuse_prefix=True, **inputs
        )
    assert found.tolist() == wanted.tolist() != plain[:, : found.shape[1]].tolist()
    torch.testing.assert_close(calls, theirs, atol=0, rtol=0)


def test_a_comparison_does_not_undo_the_draws_of_other_threads():
    target, draws = full_target(), []
    target.model.norm.register_forward_hook(lambda *_: draws.append(float(torch.rand(()))))
    trials.decoder_differs(target, causal=True)
    assert len(draws) == 1 and float(torch.rand(())) != draws[0]
