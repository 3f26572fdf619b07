"""Loading hybrids, experts and Gemma 4 from float checkpoints, as they are and rounded."""

import math
import sys

import pytest
import torch
import transformers

from poebridge_fast import backends, fast_generate, load_draft_model, load_target
from poebridge_fast.models import memory
from poebridge_fast.models.fallback import route
from poebridge_fast.models.weights import quantized
from poebridge_fast.models.weights.formats import QUANTIZED
from poebridge_fast.models.weights.modules import float_weights

from ..checkpoints import shard
from . import published

pytestmark = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")
IDS = torch.tensor([[5, 9, 2, 30, 17, 9, 2, 41, 7]])
GREEDY = {"do_sample": False, "max_new_tokens": 3, "min_new_tokens": 3}
LAYOUTS = [(family, family == "qwen3_moe") for family in published.FAMILIES] + [("qwen3_5_moe_text", True)]


def text_tensors(model):
    body = model.get_decoder()
    return dict(body.named_parameters()) | dict(body.named_buffers()) | {"head": model.lm_head.weight}


@pytest.mark.parametrize(("family", "apart"), LAYOUTS)
def test_rounding_on_the_way_equals_rounding_what_transformers_loads(monkeypatch, tmp_path, family, apart):
    text = published.model_of(family, torch.bfloat16)
    shard(folder := published.saved(tmp_path, *published.tensors_of(text, apart)))
    size = memory.measure(str(folder), False)
    for how, form in QUANTIZED.items():
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
        quantized.quantize(stock, form, torch.device("cpu"))
        with monkeypatch.context() as patch:
            patch.setattr(quantized, "PIECE_WEIGHTS", 1600)  # which ends within an expert
            model = load_target(folder, "cpu", quantize=how)
        found, wanted = text_tensors(model), text_tensors(stock)
        assert found.keys() == wanted.keys() and model.dtype == torch.bfloat16
        for name, tensor in found.items():
            assert torch.equal(tensor.to(wanted[name].dtype), wanted[name]), name
        assert route.read(model).route.own_forward is None
        assert model.generate(IDS, **GREEDY)[0, IDS.shape[1]] == model(IDS).logits[0, -1].argmax()
        assert torch.equal(model.get_decoder()(IDS)[0], stock.get_decoder()(IDS)[0])
        assert size.weight_bytes("cpu", None, how) == sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize(("family", "apart"), LAYOUTS)
def test_unrounded_it_takes_the_decoder_and_drafts_for_itself(tmp_path, family, apart):
    folder = published.saved(
        tmp_path, *published.tensors_of(published.model_of(family, torch.bfloat16), apart)
    )
    model, draft = load_target(folder, "cpu"), load_draft_model(folder, "cpu")
    assert route.read(model).route.own_forward is None and draft.reading().route.own_forward is None
    stacks = [p for p in model.parameters() if p.ndim == 3]
    assert sys.platform != "linux" or not any(p.untyped_storage().resizable() for p in stacks)  # huge pages
    assert memory.measure(str(folder), False).weight_bytes("cpu", None, None) == sum(
        p.nbytes for p in model.parameters()
    )
    settings = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    wanted = fast_generate(model, IDS, **settings)
    found = fast_generate(load_target(folder, "cpu", quantize="lossless"), IDS, draft_model=draft, **settings)
    assert torch.equal(torch.cat(found.logits), torch.cat(wanted.logits))


@pytest.mark.parametrize("spelling", [".experts.", ".moe.experts."])
def test_gemmas_experts_may_be_stored_apart_too(tmp_path, spelling):
    config, tensors = published.tensors_of(full := published.model_of("gemma4_text"), apart=True)
    published.saved(tmp_path, config, {name.replace(".experts.", spelling): x for name, x in tensors.items()})
    quantized.quantize(full, QUANTIZED["int8"], torch.device("cpu"))
    found = dict(float_weights(load_target(tmp_path, "cpu", quantize="int8")))
    assert all(torch.equal(found[name], weight) for name, weight in float_weights(full))


def spoilt(x):
    x = x.clone()
    x.view(-1)[-1] = math.nan
    return x


UP = "model.layers.1.mlp.experts.3.up_proj.weight"
FUSED = "model.layers.1.block_sparse_moe.input_linear.weight"
SCALAR = "model.language_model.layers.2.layer_scalar"


@pytest.mark.parametrize(
    ("family", "name", "change", "error"),
    [
        ("qwen3_moe", UP, None, "missing or misshapen are"),
        ("qwen3_moe", UP, lambda x: x[1:], "missing or misshapen are"),
        ("qwen3_moe", UP, spoilt, "NaN or infinity in"),
        ("qwen3_moe", UP.replace(".3.", ".5."), lambda _: torch.ones(16, 32), "no place for"),
        ("granitemoe", FUSED, lambda x: x[1:], "missing or misshapen are"),
        ("granitemoe", FUSED, lambda x: x.flatten(0, 1), "missing or misshapen are"),
        ("granitemoe", FUSED, spoilt, "NaN or infinity in"),
        ("gemma4_text", SCALAR, spoilt, "NaN or infinity in"),
    ],
)
def test_damage_is_named(tmp_path, family, name, change, error):
    config, tensors = published.tensors_of(published.model_of(family), apart=family == "qwen3_moe")
    old = tensors.pop(name, None)
    published.saved(tmp_path, config, tensors | ({name: change(old)} if change else {}))
    with pytest.raises(ValueError, match=f"{error} {name}$"):
        load_target(tmp_path, "cpu", quantize="int8")
    # transformers gives its own names to what it has loaded.
    loaded = (
        name
        if family == "gemma4_text" or (family == "qwen3_moe" and change is not spoilt)
        else "gate_up_proj"
    )
    with pytest.raises(ValueError, match=f"{error} .*{loaded}$"):
        load_target(tmp_path, "cpu")


def test_an_expert_of_zeros_brings_a_warning(tmp_path):
    config, tensors = published.tensors_of(published.model_of("qwen3_moe"), apart=True)
    published.saved(tmp_path, config, tensors | {UP: torch.zeros_like(tensors[UP])})
    with pytest.warns(UserWarning, match=f"only zeros in {UP}:"):
        load_target(tmp_path, "cpu", quantize="int8")
