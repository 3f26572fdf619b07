"""Writes tests/data/mini-stored: tiny quantised checkpoints from their makers' own code, with their logits.

It needs autoawq, auto-gptq and compressed-tensors 0.16, which still has activation order, on the path:
python -m tests.models.record_stored
The logits are transformers', in float32, from the weights that the maker's code unpacks.
"""

import importlib.util
import re
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from ..checkpoints import edit_json, edit_weights
from ..factory import FAMILIES, FULL_VOCAB, ROOT, randomised, tiny_target

STORED = ROOT / "tests" / "data" / "mini-stored"
IDS = torch.arange(3, 43, 5)[None]
_ROWS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
_STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def tiny(family, dtype=torch.bfloat16, **settings):
    sizes = {"intermediate_size": 32, "max_position_embeddings": 4096}
    return _lively(tiny_target(FULL_VOCAB, family, **sizes | FAMILIES[family] | settings), dtype)


def image_text():
    text = tiny("gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    return _lively(randomised(transformers.Gemma3ForConditionalGeneration(config), 0), torch.bfloat16)


def _lively(model, dtype):
    """No norm or bias can be left out unnoticed, and neighbouring scales differ."""
    for name, p in model.named_parameters():
        if p.ndim == 1:
            p.data += 0.2 * torch.randn_like(p)
        elif name.endswith("_proj.weight"):
            p.data *= torch.linspace(0.5, 1.5, len(p))[:, None] * torch.linspace(1.5, 0.5, p.shape[1])
    return model.to(dtype)


def int4(targets="Linear", **weights):
    return {"targets": [targets], "weights": {"num_bits": 4, "type": "int", **weights}}


def fp8(inputs, **weights):
    weights = {"num_bits": 8, "type": "float", **weights}
    return {"targets": ["Linear"], "weights": weights, "input_activations": inputs}


def shuffled_groups(name, inputs, group):
    """Each input's. GPTQ sorts by the inputs' sizes, so modules with the same input have the same order."""
    seed = zlib.crc32(re.sub(r"[qkv]_proj|(gate|up)_proj", "", name).encode())
    return (torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // group).int()


def in_float32(model):
    model.float().model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def compressed(model, folder, *groups, ignore=("lm_head",)):
    """Rounds to the nearest level, with compressed-tensors. Returns the model that transformers unpacks."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    config = QuantizationConfig(config_groups={f"group_{i}": g for i, g in enumerate(groups)}, ignore=ignore)
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            rows, columns = torch.atleast_2d(module.weight_scale).shape
            weight = module.weight
            if hasattr(module, "weight_g_idx"):
                module.weight_g_idx.data = shuffled_groups(name, weight.shape[1], weight.shape[1] // columns)
                weight = weight[:, module.weight_g_idx.argsort()]
            blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            ends = blocks.amin((1, 3)), blocks.amax((1, 3))
            scales, zeros = calculate_qparams(*ends, module.quantization_scheme.weights)
            module.weight_scale.data = scales.view_as(module.weight_scale).to(module.weight_scale)
            module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    if any(group["weights"].get("actorder") for group in groups):  # transformers would drop the order
        compressor.decompress_model(model := in_float32(model))
        for module in model.modules():
            module.quantization_enabled = False
        return model
    # `dequantize` keeps the inputs from being rounded, but fails on several groups.
    return _unpacked(folder, transformers.CompressedTensorsConfig(dequantize=len(groups) == 1))


def in_blocks(model, folder):
    """Qwen's layout, from compressed-tensors' levels and scales."""
    compressed(model, folder, fp8(None, strategy="block", block_structure=[128, 128]))
    edit_weights(folder, lambda all_: {n.replace("_scale", "_scale_inv"): x for n, x in all_.items()})
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    edit_json(folder / "config.json", quantization_config=config | {"weight_block_size": [128, 128]})
    return _unpacked(folder, transformers.FineGrainedFP8Config(dequantize=True))


def _unpacked(folder, config):
    """From a copy with its scales in float32, since transformers rounds each weight to its scale's dtype."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "copy"))
        edit_weights(copy, lambda all_: {n: x.float() if "_scale" in n else x for n, x in all_.items()})
        loader = transformers.AutoModelForCausalLM
        return loader.from_pretrained(copy, dtype=torch.float32, quantization_config=config)


def awq(model, folder, group, plain=()):
    """transformers needs a GPU package for AWQ, so AutoAWQ both packs and unpacks."""
    # The package's own __init__ needs an older transformers, so it is not run.
    sys.modules.setdefault("awq", importlib.util.module_from_spec(importlib.util.find_spec("awq")))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    for name, module in model.named_modules():
        if name.endswith("_proj") and not name.endswith(plain):
            groups = module.weight.detach().unflatten(1, (-1, group))
            scales = (groups.amax(2) - groups.amin(2)) / 15
            zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
            levels = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
            module.weight.data = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
            made = WQLinear_GEMM.from_linear(module, 4, group, False, scales.T.contiguous(), zeros.T)
            del tensors[f"{name}.weight"]
            tensors |= made.state_dict(prefix=f"{name}.")
            module.weight.data = dequantize_gemm(made.qweight, made.qzeros, made.scales.float(), 4, group).T
    edit_weights(folder, lambda _: tensors)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    edit_json(folder / "config.json", quantization_config=config | {"modules_to_not_convert": plain or None})
    model.float().model.rotary_emb = type(model.model.rotary_emb)(model.config)  # it was rounded too
    return model


def gptq(model, folder, group, is_symmetric, is_ordered):
    """AutoGPTQ both packs and unpacks. It gave every module a bias, until 0.7."""
    sys.modules.setdefault(
        "auto_gptq", importlib.util.module_from_spec(importlib.util.find_spec("auto_gptq"))
    )
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    model.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    for name, module in ((name, m) for name, m in model.named_modules() if name.endswith("_proj")):
        (outputs, inputs), weight = module.weight.shape, module.weight.detach()
        g_idx = shuffled_groups(name, inputs, group) if is_ordered else torch.arange(inputs).int() // group
        low, high = weight[:, g_idx.argsort()].unflatten(1, (-1, group)).aminmax(dim=2)
        scales = (2 * high.maximum(-low) if is_symmetric else high - low) / 15
        zeros = torch.full_like(scales, 8) if is_symmetric else (-low / scales).round().clamp(1, 15)
        levels = ((weight / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, 15)
        module.weight.data = (levels - zeros[:, g_idx]) * scales[:, g_idx]
        (made := QuantLinear(4, group, inputs, outputs, bias=True)).pack(module, scales, zeros, g_idx)
        del tensors[f"{name}.weight"]
        tensors |= made.state_dict(prefix=f"{name}.")
        made.bias = None
        module.weight.data = made.float()(torch.eye(inputs)).T
    edit_weights(folder, lambda _: tensors)
    config = {"quant_method": "gptq", "bits": 4, "group_size": group}
    edit_json(
        folder / "config.json", quantization_config=config | {"sym": is_symmetric, "desc_act": is_ordered}
    )
    return in_float32(model)


ORDERED = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 96}
WIDE = {"intermediate_size": 256}
ASYMMETRIC = {"group_size": 32, "symmetric": False}
RECIPES = {
    "awq": lambda to: awq(tiny("qwen2", torch.float16, head_dim=32, intermediate_size=64), to, 32),
    "awq-64-partly": lambda to: awq(
        tiny("qwen3", torch.float16, intermediate_size=128), to, 64, ALL_BUT_DOWN
    ),
    "gptq": lambda to: gptq(tiny("qwen2", torch.float16, **ORDERED), to, 32, True, False),
    "gptq-ordered": lambda to: gptq(tiny("qwen2", torch.float16, **ORDERED), to, 32, False, True),
    "w4a16-ordered": lambda to: compressed(
        tiny("qwen2", **ORDERED), to, int4(group_size=32, actorder="group")
    ),
    "w4a16": lambda to: compressed(
        tiny("llama", **WIDE), to, int4(group_size=32), int4("re:.*down_proj", group_size=128)
    ),
    "w4a16-asymmetric-phi3": lambda to: compressed(
        tiny("phi3", intermediate_size=64), to, int4(**ASYMMETRIC)
    ),
    "w4a16-channel-partly": lambda to: compressed(
        tiny("mistral", intermediate_size=44),
        to,
        int4(strategy="channel", symmetric=False),
        ignore=["re:.*k_proj"],
    ),
    "w4a16-image-text": lambda to: compressed(
        image_text(), to, int4(**ASYMMETRIC), ignore=["lm_head", "re:.*vision_tower.*"]
    ),
    "fp8-blocks": lambda to: in_blocks(tiny("qwen3", **WIDE), to),
    "fp8-channel": lambda to: compressed(tiny("qwen2"), to, fp8(_ROWS, strategy="channel")),
    "fp8-tensor": lambda to: compressed(tiny("smollm3"), to, fp8(_STATIC, strategy="tensor")),
}
ALL_BUT_DOWN = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj")

if __name__ == "__main__":
    shutil.rmtree(STORED, ignore_errors=True)
    logits = {}
    for name, recipe in RECIPES.items():
        torch.manual_seed(0)
        with torch.no_grad():
            logits[name] = recipe(STORED / name)(IDS).logits[0]
        (STORED / name / "generation_config.json").unlink()
        edit_json(STORED / name / "config.json")  # onto one line
    save_file(logits, STORED / "logits.safetensors")
