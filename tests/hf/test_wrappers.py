"""Whatever a wrapper's own generate() adds applies: each of PEFT's methods, and a caller's wrapper."""

import pytest
import torch

from poebridge_fast import fast_generate, poe_bridge, warm_up
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.models.fallback import edits

from ..factory import padded, scripted_drafter, tiny_target

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INPUTS = padded([[5, 3, 4, 1, 5, 9], [2, 6, 3, 4]]) | {"max_new_tokens": 6}
WANTED = {"output_logits": True, "return_dict_in_generate": True}
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"num_virtual_tokens": 3}
# What a method needs beyond LAYERS, or in their place.
SETTINGS = {
    "ADALORA": LAYERS | {"total_step": 9},
    "ADAMSS": LAYERS | {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 2},
    "C3A": LAYERS | {"block_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 4]},
    "FOURIERFT": LAYERS | {"n_frequency": 20},
    "IA3": LAYERS | {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": LAYERS | {"r": 4},
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "OFT": LAYERS | {"oft_block_size": 4},
    "POLY": LAYERS | {"n_tasks": 2},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": LAYERS | {"r": 4},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "RANDLORA": LAYERS | {"r": 4},
    "ROAD": LAYERS | {"group_size": 4},
    "SHADOW": {},
    "SHIRA": LAYERS | {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": [3, 5]},
    "VBLORA": LAYERS | {"vector_length": 4, "num_vectors": 8},
    "WAVEFT": LAYERS | {"n_frequency": 20},
}
BY_TASK = ("MULTITASK_PROMPT_TUNING", "POLY")


def base():
    return tiny_target(family="llama", num_hidden_layers=2)


def trained(model):
    """Most adapters begin with no effect."""
    for p in model.parameters():
        if p.requires_grad:
            p.data = p.data + torch.randn_like(p) * 0.3
    return model.eval()


def lora(**settings):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False} | settings)


def assert_as_generate(model, **arguments):
    """At every entry point, and unlike the bare model. Returns the tokens a round."""
    expected = model.generate(**INPUTS | WANTED | arguments)
    assert not torch.allclose(expected.logits[0], base().generate(**INPUTS | WANTED).logits[0], atol=1e-3)
    draft, arguments = scripted_drafter(expected.sequences[0].tolist()), INPUTS | WANTED | arguments
    ours = {"mixture_weight": 0, "tree_size": 6}
    for found in (
        autoregressive_generate(model, **arguments),
        model.generate(**arguments, custom_generate=poe_bridge(draft, **ours)),
        fast_generate(model, **arguments, draft_model=draft, **ours),
    ):
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
        assert torch.equal(found.sequences, expected.sequences)
    return found.stats.tokens_per_round


@pytest.mark.parametrize("kind", [each.value for each in peft.PeftType if each.value != "XLORA"])
def test_each_method(kind):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](task_type="CAUSAL_LM", **SETTINGS.get(kind, LAYERS))
    model = trained(peft.get_peft_model(base(), config))
    arguments = {"task_ids": torch.tensor([1, 0])} if kind in BY_TASK else {}
    assert (assert_as_generate(model, **arguments) > 1) == (kind.lower() in edits.KNOWN_TUNERS)


def test_x_lora(tmp_path):
    for name in "01":
        peft.get_peft_model(base(), lora()).save_pretrained(tmp_path / name)
    (model := base()).config.use_cache = False
    adapters = {name: str(tmp_path / name) for name in "01"}
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, xlora_size=8, adapters=adapters)
    assert_as_generate(trained(peft.get_peft_model(model, config)))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3]},
        {"task_type": None},
    ],
    ids=str,
)
def test_forms_of_lora_that_score_drafts(settings):
    assert assert_as_generate(trained(peft.get_peft_model(base(), lora(**settings)))) > 1


def test_a_mixed_model():
    model = peft.get_peft_model(base(), lora(), mixed=True)
    model.add_adapter("other", peft.LoHaConfig(**LAYERS))
    model.set_adapter(["default", "other"])
    assert assert_as_generate(trained(model)) > 1


@pytest.mark.parametrize("invocation", [[3, 4], [5, 3], [9]], ids=str)
def test_an_activated_lora(invocation):
    assert_as_generate(peft.get_peft_model(base(), lora(alora_invocation_tokens=invocation)).eval())


@pytest.fixture
def several():
    model = peft.get_peft_model(base(), lora())
    model.add_adapter("other", lora())
    model.add_adapter("activated", lora(alora_invocation_tokens=[3, 4]))
    return model.eval()


def test_adapter_names_hold_for_their_call_alone(several):
    for names in (["other", "default"], ["__base__", "other"], ["activated", "default"]):
        warm_up(several, **INPUTS, adapter_names=names)
        assert_as_generate(several, adapter_names=names)
        assert assert_as_generate(several) > 1


def test_a_fault_leaves_no_hook_behind(several):
    expected = several.generate(**INPUTS)
    with pytest.raises(ZeroDivisionError):
        fast_generate(several, **INPUTS, adapter_names=["other"] * 2, trace=lambda _: 1 / 0)
    assert torch.equal(several.generate(**INPUTS), expected)


def test_the_wrappers_own_generation_config_applies(several):
    several.generation_config = type(several.generation_config)(suppress_tokens=list(range(10)))
    assert fast_generate(several, **INPUTS)[:, 6:].min() >= 10


def test_a_model_without_adapters_refuses_their_names():
    with pytest.raises(TypeError, match="adapter_names"):
        fast_generate(base(), **INPUTS, adapter_names=["other"] * 2)


class Steered(torch.nn.Module):
    """It sets a hook for the length of a call, and returns only the new tokens."""

    def __init__(self, model):
        super().__init__()
        self.model, self.config, self.generation_config = model, model.config, model.generation_config

    def generate(self, input_ids, strength=0, **arguments):
        with self.model.model.norm.register_forward_hook(lambda *call: call[2] + strength):
            return self.model.generate(input_ids, **arguments)[:, input_ids.shape[1] :]


def test_a_wrapper_of_the_callers_own():
    model = Steered(base())
    expected = model.generate(**INPUTS, strength=2)
    assert not torch.equal(expected, model.generate(**INPUTS))
    assert torch.equal(fast_generate(model, **INPUTS, strength=2), expected)
