"""Hybrids, experts and Gemma 4 that are stored quantised.

The levels are random. `test_stored.py` checks each scheme against files that its makers wrote.
"""

import math
import re

import pytest
import torch

from poebridge_fast import fast_generate, load_target
from poebridge_fast.models import memory
from poebridge_fast.models.checkpoints import stored_weights
from poebridge_fast.models.fallback import route
from poebridge_fast.models.weights.formats import AFFINE4_32, AFFINE4_128, E4M3_128, FP8
from poebridge_fast.models.weights.modules import QuantizedModule, float_weights

from ..checkpoints import edit_json
from . import published

IDS = torch.tensor([[5, 9, 2, 30, 17, 9, 2, 41, 7]])
LARGE = r"layers.*(_proj|_proj_qkv|_proj_z|put_linear|_input_gate|_projection)(\.weight)?$"


def words(nibbles):
    """Eight to an int32, the lowest first."""
    padded = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (padded << torch.arange(0, 32, 4)).sum(-1).int()


def scales_of(shape, height, group, size):
    """Powers of two: one for each block, and the same for each weight."""
    height, group = height or shape[-2], group or shape[-1]
    grid = size * 2.0 ** torch.randint(-1, 2, (*shape[:-2], -(-shape[-2] // height), -(-shape[-1] // group)))
    return grid, grid.repeat_interleave(height, -2).repeat_interleave(group, -1)[
        ..., : shape[-2], : shape[-1]
    ]


def awq(shape):
    levels, (scales, spread) = torch.randint(16, shape), scales_of(shape, 1, 32, 2**-6)
    zeros, order = torch.randint(6, 10, scales.shape), [0, 2, 4, 6, 1, 3, 5, 7]
    qweight, qzeros = (words(x.T.unflatten(1, (-1, 8))[..., order].flatten(1)) for x in (levels, zeros))
    values = (levels - zeros.repeat_interleave(32, 1)[:, : shape[1]]) * spread
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, values


def w4a16(shape):
    levels, (scales, spread) = torch.randint(16, shape), scales_of(shape, 1, 128, 2**-6)
    tensors = {"weight_packed": words(levels), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors, (levels - 8) * spread


def fp8(height, group, name="weight_scale"):
    def encode(shape):
        levels, (scales, spread) = (
            torch.randn(shape).to(torch.float8_e4m3fn),
            scales_of(shape, height, group, 2**-4),
        )
        return {"weight": levels, name: scales}, levels.float() * spread

    return encode


def compressed(form, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


FLOAT8 = {"type": "float", "num_bits": 8}
SCHEMES = {
    "awq": (awq, {"quant_method": "awq", "group_size": 32}, AFFINE4_32),
    "w4a16": (w4a16, compressed("pack-quantized", num_bits=4, group_size=128), AFFINE4_128),
    "tensor": (fp8(None, None), compressed("float-quantized", FLOAT8, **FLOAT8, strategy="tensor"), FP8),
    "channel": (fp8(1, None), compressed("float-quantized", FLOAT8, **FLOAT8, strategy="channel"), FP8),
    "blocks": (
        fp8(16, 128, "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [16, 128]},
        E4M3_128,
    ),
}


def stored(folder, family, scheme, apart=True, chosen=LARGE, floats="^$", edit=dict, **settings):
    """Returns the float model that the checkpoint stands for."""
    encode, quantization, _ = SCHEMES[scheme]
    config, tensors = published.tensors_of(text := published.model_of(family, **settings), apart)
    ignored = ["lm_head"]
    for name, weight in list(tensors.items()):
        module, is_text = name.removesuffix(".weight"), re.match(r"model\.(language_model|layers)", name)
        is_spare = family == "gemma4_text" and re.search(r"layers.3.self_attn.[kv]_", name)
        if is_text and not is_spare and re.search(chosen, name) and not re.search(floats, name):
            parts, values = encode(tensors.pop(name).shape)
            weight.copy_(values)  # it is a view of the model's own
            tensors |= {f"{module}.{k}" if module != name else name + k[6:]: x for k, x in parts.items()}
        elif weight.ndim > 1:
            ignored.append(module)
    published.saved(folder, config, edit(tensors))
    skipped = {"ignore" if "config_groups" in quantization else "modules_to_not_convert": ignored}
    edit_json(folder / "config.json", quantization_config=quantization | skipped)
    return text


def formats(model):
    return {m.format for m in model.modules() if isinstance(m, QuantizedModule)}


def assert_holds(model, text):
    found = {name.removesuffix(".weight"): x for name, x in float_weights(model)}
    wanted = {name.removesuffix(".weight"): x for name, x in text.named_parameters(remove_duplicate=False)}
    assert found.keys() == wanted.keys() and route.read(model).route.own_forward is None
    for name, weight in found.items():
        assert torch.equal(weight.flatten(), wanted[name].flatten()), name


CASES = [
    ("qwen3_moe", "awq", {}),
    ("qwen3_moe", "tensor", {}),
    ("qwen3_moe", "blocks", {}),
    ("qwen3_moe", "w4a16", {"chosen": rf"{LARGE}|mlp.gate.weight"}),
    ("qwen3_5_text", "w4a16", {"chosen": rf"{LARGE}|in_proj_[ab]"}),
    ("qwen3_5_text", "channel", {"floats": "linear_attn"}),
    ("qwen3_5_moe_text", "awq", {"floats": r"_attn|shared_expert|layers\.0\."}),
    ("qwen3_5_moe_text", "w4a16", {"chosen": rf"{LARGE}|shared_expert_gate"}),
    ("qwen3_5_moe_text", "channel", {"floats": "shared_expert|out_proj"}),
    ("qwen3_5_moe_text", "blocks", {"apart": False}),
    ("granitemoe", "channel", {}),
    ("granitemoe", "w4a16", {"floats": "block_sparse_moe"}),
    ("gemma4_text", "w4a16", {}),
    ("gemma4_text", "channel", {"floats": r"\.mlp\."}),
    ("gemma4_unified_text", "awq", {}),
]


@pytest.mark.parametrize(("family", "scheme", "options"), CASES)
def test_it_keeps_its_levels_on_the_fast_path(tmp_path, monkeypatch, family, scheme, options):
    text, form = stored(tmp_path, family, scheme, **options), SCHEMES[scheme][2]
    assert_holds(model := load_target(tmp_path, "cpu"), text)
    settings = {
        "max_new_tokens": 1,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted = text(IDS).logits[:, -1]
    for found in (fast_generate(model, IDS, **settings), model.generate(IDS, **settings)):
        # The native kernels round a matmul's input to 16 bits.
        torch.testing.assert_close(found.logits[0], wanted, rtol=0, atol=1e-3)
    size = memory.measure(str(tmp_path), False).weight_bytes("cpu", None, None)
    assert size == sum(p.nbytes for p in model.parameters())
    if form in (FP8, E4M3_128):  # a CPU widens those
        assert model.state_dict().keys() == text.state_dict().keys()
        monkeypatch.setattr(stored_weights, "is_widened", lambda form, device: False)
        assert_holds(model := load_target(tmp_path, "cpu"), text)
        found = fast_generate(model, IDS, **settings).logits[0]
        own = model(IDS).logits[:, -1] if form is FP8 else wanted  # FP8 rounds a matmul's input too
        torch.testing.assert_close(found, own, rtol=0, atol=1e-3)
    assert formats(model) == {form}


UP = "model.layers.1.mlp.experts.3.up_proj"
FUSED = "model.layers.1.block_sparse_moe.input_linear"


def without(start):
    return lambda tensors: {name: x for name, x in tensors.items() if not name.startswith(start)}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


def not_finite(x):
    x.view(-1)[-1] = math.nan
    return x


@pytest.mark.parametrize(
    ("family", "scheme", "edit", "error"),
    [
        ("qwen3_moe", "awq", without(UP), f"missing or misshapen are {UP}.qweight, "),
        ("qwen3_moe", "awq", without(f"{UP}.qzeros"), f"missing or misshapen are {UP}.qzeros$"),
        (
            "qwen3_moe",
            "w4a16",
            changed(f"{UP}.weight_packed", lambda x: x[1:]),
            f"misshapen are {UP}.weight_packed$",
        ),
        (
            "qwen3_moe",
            "w4a16",
            changed(f"{UP}.weight_scale", not_finite),
            f"NaN or infinity in {UP}.weight_scale$",
        ),
        ("qwen3_moe", "blocks", changed(f"{UP}.weight", not_finite), f"NaN or infinity in {UP}.weight$"),
        ("qwen3_moe", "tensor", without(f"{UP}.weight_scale"), f"misshapen are {UP}.weight_scale$"),
        (
            "granitemoe",
            "channel",
            changed(f"{FUSED}.weight_scale", lambda x: x[1:]),
            f"are {FUSED}.weight_scale$",
        ),
        ("granitemoe", "channel", changed(f"{FUSED}.weight", not_finite), f"infinity in {FUSED}.weight$"),
    ],
)
def test_damage_is_named(tmp_path, family, scheme, edit, error):
    stored(tmp_path, family, scheme, edit=edit)
    with pytest.raises(ValueError, match=error):
        load_target(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"floats": UP}, f"in only some experts of a layer, and not in {UP}"),
        ({"moe_intermediate_size": 24}, "in experts of 24 outputs"),
    ],
)
def test_experts_that_no_format_holds_are_refused_by_name(tmp_path, options, named):
    stored(tmp_path, "qwen3_moe", "awq", **options)
    with pytest.raises(ValueError, match=f"is quantised {named}.*left to transformers"):
        load_target(tmp_path, "cpu")
