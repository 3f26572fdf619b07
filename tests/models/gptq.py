"""GPTQ checkpoints with random levels. `test_stored.py` checks the layout against AutoGPTQ's files."""

import re

import torch

from ..checkpoints import edit_json
from . import published
from .record_stored import shuffled_groups

SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 160}


def _words(fields, bits):
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def stored(folder, family="qwen2", chosen=r"_proj\.weight", groups_of=shuffled_groups, edit=dict, **config):
    """Returns the float model that it stands for. `config` goes into its quantization_config."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False} | config
    settings = SIZES if family == "qwen2" else {"hidden_size": 64}
    whole, tensors = published.tensors_of(text := published.model_of(family, **settings), apart=True)
    for name in [name for name in tensors if re.search(chosen, name) and not re.search("mtp|visual", name)]:
        weight, module = tensors.pop(name), name.removesuffix(".weight")
        changes = [x for key, x in config.get("dynamic", {}).items() if re.match(key[2:], module)]
        own, (outputs, inputs) = config | next(iter(changes), {}), weight.shape
        bits, group = own["bits"], own["group_size"] if own["group_size"] > 0 else inputs
        g_idx = groups_of(module, inputs, group) if own["desc_act"] else torch.arange(inputs).int() // group
        levels, grid = torch.randint(2**bits, weight.shape), (outputs, -(-inputs // group))
        zeros = torch.full(grid, 2 ** (bits - 1)) if own["sym"] else torch.randint(16, grid)
        scales = torch.randint(64, 192, grid) * 2.0 ** (-9 - bits)
        weight.copy_((levels - zeros[:, g_idx]) * scales[:, g_idx])  # it is a view of the model's own
        zeros = (zeros - int(own.get("checkpoint_format") != "gptq_v2")) % 2**bits
        parts = {
            "qweight": _words(levels, bits).T,
            "qzeros": _words(zeros.T, bits),
            "scales": scales.T.half(),
        }
        tensors |= {f"{module}.{key}": x for key, x in (parts | {"g_idx": g_idx}).items()}
    published.saved(folder, whole, edit(tensors))
    edit_json(folder / "config.json", quantization_config=config)
    return text
