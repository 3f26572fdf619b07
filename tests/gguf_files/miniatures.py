"""Miniatures of each family, through llama.cpp's converter and quantiser.

`python -m tests.gguf_files.miniatures` writes those in tests/data/gguf, with their originals' logits.
"""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from bench.cpu.llama_cpp import FOLDER, LlamaCpp

from .. import drafters, factory
from ..models import published

DATA = factory.ROOT / "tests" / "data" / "gguf"
TOKENS, VOCAB, TEXT = 293, 304, torch.tensor([[5, 77, 201, 9, 140, 33, 288, 61, 12, 250, 98, 7]])
# Ministral's files are Mistral's, and neither has a window.
FAMILIES = [each for each in factory.FAMILIES if each != "ministral"]
QUANTIZED = "qwen3_5_moe_text"  # it is kept in Q4_K_M too
_FUSED = {x: ["--fuse-qkv"] for x in ("qwen2", "qwen3_moe", "smollm3", "gemma4_unified_text")}
_FUSED["qwen3_5_moe_text"] = ["--fuse-qkv", "--fuse-gate-up-exps"]
# What a GGUF cannot say, or llama.cpp takes for granted.
_USUAL = {
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "gemma3_text": {"query_pre_attn_scalar": None, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [], "moe_intermediate_size": 32},
    "qwen3_5_text": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "qwen3_5_moe_text": {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "moe_intermediate_size": 32},
    "gemma4_text": {"vocab_size_per_layer_input": VOCAB, "moe_intermediate_size": 32},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
}
# The converter knows tokenizers by a list, which the miniature's is not on.
_CONVERT = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
import conversion.base as base
base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
base.TextModel.prepare_metadata = lambda self, vocab_only, true=base.TextModel.prepare_metadata: (
    setattr(self, "set_vocab", self._set_vocab_gpt2), true(self, vocab_only))
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def original(family, is_wide=False):
    """In float32, with weights that bfloat16 holds. K-quants need it to be wide."""
    torch.manual_seed(0)
    settings = {"vocab_size": VOCAB, "intermediate_size": 32, "bos_token_id": 290, "eos_token_id": 292}
    settings |= copy.deepcopy(_USUAL.get(family, {}))
    if is_wide:
        wide = ("hidden_size", "intermediate_size", *{"moe_intermediate_size"} & settings.keys())
        settings |= dict.fromkeys(wide, 256) | {"num_attention_heads": 16, "head_dim": 16}
        settings |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if "qwen3_5" in family else {}
        settings |= (
            {"num_experts": 2, "num_experts_per_tok": 2}
            if family == QUANTIZED
            else factory.ALL_EXPERTS.get(family, {})
        )
    if family == "gemma3_text":
        settings["query_pre_attn_scalar"] = 16
    if "gemma" in family:  # the converter drops the rows that have no token
        settings |= dict.fromkeys({"vocab_size", "vocab_size_per_layer_input"} & settings.keys(), TOKENS)
    if "qwen3_5" in family:
        rotary = factory.FAMILIES[family]["rope_parameters"]
        settings["rope_parameters"] = rotary | {"mrope_section": [2, 1, 1]}
    model = factory.full_target(family, **settings)
    for p in model.parameters():
        if is_wide and p.ndim > 1 and p.shape[-1] >= 256:  # or else any rounding would change every logit
            p.data *= 0.25
    return in_bfloat16(model)


def in_bfloat16(model):
    for x in model.state_dict().values():
        x.copy_(x.bfloat16())
    return model


def head_of(model):
    return in_bfloat16(drafters.tiny_mtp(model).model)


def converted(peer, model, file, kind="BF16", head=None):
    with tempfile.TemporaryDirectory() as folder:
        config, tensors = published.tensors_of(model)
        tensors = {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
        tensors |= {f"mtp.{name}": x for name, x in (head.state_dict() if head else {}).items()}
        published.saved(Path(folder), config, tensors)
        transformers.AutoTokenizer.from_pretrained(factory.MINI / "target").save_pretrained(folder)
        whole = file if kind == "BF16" else Path(folder, "whole.gguf")
        own = ["--no-mtp"] * ("qwen3_5" in model.config.model_type and head is None)
        flags = [folder, "--outtype", "bf16", "--outfile", whole, "--model-name", "miniature", *own]
        flags += _FUSED.get(model.config.model_type, []) if kind == "BF16" else []
        done = subprocess.run(
            [sys.executable, "-c", _CONVERT, peer.source, *flags], capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[-3000:]
        if kind != "BF16":
            peer.quantize(whole, file, kind)
    return file


@torch.no_grad()
def main():
    peer, logits = LlamaCpp(FOLDER, 2, only_avx2=False), {}
    DATA.mkdir(exist_ok=True)
    for family in FAMILIES:
        model = original(family)
        head = head_of(model) if family == "qwen3_5_text" else None
        converted(peer, model, DATA / f"{family}.gguf", head=head)
        logits[family] = model(TEXT).logits[0, -1].clone()
        if head is not None:
            logits["mtp"] = drafters.mtp_logits(
                model, drafters.MtpDraftModel(head, None), TEXT[0].tolist(), []
            ).clone()
    converted(peer, model := original(QUANTIZED, is_wide=True), DATA / "Q4_K_M.gguf", "Q4_K_M")
    logits["Q4_K_M"] = model(TEXT).logits[0, -1].clone()
    save_file(logits, DATA / "logits.safetensors")


if __name__ == "__main__":
    main()
