"""The paper's pair, Qwen3-8B with its drafters, and two hybrids, at their true shapes with random weights."""

from typing import Any

import torch
import transformers

from poebridge_fast import compat
from poebridge_fast.models.drafters.base import DraftModel
from poebridge_fast.models.drafters.block import BlockDraftModel
from poebridge_fast.models.drafters.block_network import DFlashModel
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.drafters.dspark import DSparkDraftModel
from poebridge_fast.models.drafters.eagle import EagleDraftModel
from poebridge_fast.models.drafters.eagle_network import EagleModel
from poebridge_fast.models.drafters.masked import MaskedDraftModel
from poebridge_fast.models.weights import packing

SHAPES = {
    "7b": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
    "toy": {
        "hidden_size": 112,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "vocab_size": 1024,
    },
}
QWEN3 = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936}
QWEN3_SHAPES = {
    "8b": QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "0.6b": QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "toy": SHAPES["toy"] | {"head_dim": 16},
}
QWEN3_5 = {"head_dim": 256, "vocab_size": 248320, "full_attention_interval": 4, "linear_num_key_heads": 16}
QWEN3_5 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# Qwen3.8-27B and Qwen3.6-35B-A3B: the family, the shape, and the width of their drafters' MLP.
HYBRIDS = {
    "hybrid": (
        "qwen3_5_text",
        QWEN3_5
        | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
        | {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48},
        17408,
    ),
    "experts": (
        "qwen3_5_moe_text",
        QWEN3_5
        | {"hidden_size": 2048, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32},
        6144,
    ),
}
TOY_HYBRID = QWEN3_SHAPES["toy"] | {"full_attention_interval": 2, "num_experts": 16, "num_experts_per_tok": 4}
TOY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
TOY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
TOY_HYBRID |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
QWEN3_PADDING = 267
DFLASH_LAYERS, DFLASH_BLOCK = 5, 16
DSPARK_BLOCK, DSPARK_RANK = 7, 256
EAGLE_LAYERS, EAGLE_TOKENS = (1, 17, 32), 32000
PADDING = 399  # the target's padding rows: 152,064 - 151,665
LOGIT_SPREAD = 4.0  # peaked enough that a cut keeps tens of tokens, not most of the vocabulary


class NumberTokenizer:
    """Stands in for a tokenizer: token i is str(i)."""

    def __init__(self, size: int, end: int) -> None:
        self._size, self.eos_token_id = size, end

    def __len__(self) -> int:
        return self._size

    def get_vocab(self) -> dict[str, int]:
        return {str(i): i for i in range(self._size)}


def _dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def random_model(shape: dict[str, int], device: torch.device, family: str = "qwen2") -> Any:
    config = transformers.AutoConfig.for_model(
        family, **shape, max_position_embeddings=32768, tie_word_embeddings=False
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=_dtype(device)).eval()
    model.lm_head.weight.data.normal_(std=LOGIT_SPREAD / config.hidden_size**0.5)
    return model


def random_pair(
    size: str, device: torch.device, **overrides: int
) -> tuple[Any, MaskedDraftModel, NumberTokenizer]:
    """Target, drafter and the target's tokenizer. As in Dream, the drafter has two more tokens."""
    shape = SHAPES[size] | overrides
    tokens = shape["vocab_size"] - PADDING
    body = random_model(shape, device)
    packing.pack(body.model)
    draft = MaskedDraftModel(body, NumberTokenizer(tokens + 2, tokens - 22), tokens + 1, 2048, True, True)
    return random_model(shape, device), draft, NumberTokenizer(tokens, tokens - 20)


def random_qwen3_pair(
    size: str, kind: str, device: torch.device, **overrides: int
) -> tuple[Any, DraftModel, NumberTokenizer]:
    """The same for Qwen3-8B, with a trained drafter of this kind, or for "causal" with Qwen3-0.6B."""
    shape = QWEN3_SHAPES[size] | overrides
    model, tokenizer = random_model(shape, device, "qwen3"), qwen3_tokenizer(shape)
    if kind == "causal":
        small = random_model(QWEN3_SHAPES["toy" if size == "toy" else "0.6b"] | overrides, device, "qwen3")
        packing.pack(small.model)
        return model, CausalDraftModel(small, tokenizer), tokenizer
    return model, random_trained(kind, shape, device), tokenizer


def random_hybrid_pair(
    kind: str, toy: bool, device: torch.device, **overrides: int
) -> tuple[Any, DraftModel, NumberTokenizer]:
    """The same for one of `HYBRIDS`. Its DFlash drafter is Qwen3-8B's, at the target's width."""
    family, shape, intermediate = HYBRIDS[kind]
    shape = {name: TOY_HYBRID[name] if toy else size for name, size in shape.items()} | overrides
    own = QWEN3_SHAPES["toy"] if toy else QWEN3_SHAPES["8b"] | {"intermediate_size": intermediate}
    own = own | {name: shape[name] for name in ("hidden_size", "num_hidden_layers", "vocab_size")}
    return random_model(shape, device, family), random_trained("block", own, device), qwen3_tokenizer(shape)


def qwen3_tokenizer(shape: dict[str, int]) -> NumberTokenizer:
    tokens = shape["vocab_size"] - QWEN3_PADDING
    return NumberTokenizer(tokens, tokens - 24)


def random_trained(kind: str, shape: dict[str, int], device: torch.device) -> DraftModel:
    """A drafter for a Qwen3 of this shape."""
    tokens = shape["vocab_size"] - QWEN3_PADDING
    wrapper, network_class, settings = _trained(kind, shape["num_hidden_layers"], tokens)
    config = transformers.AutoConfig.for_model("llama" if kind == "eagle3" else "qwen3", **shape | settings)
    with device:
        network = compat.from_config(network_class, config, _dtype(device)).eval()
    if network.lm_head is not None:
        network.lm_head.weight.data.normal_(std=LOGIT_SPREAD / config.hidden_size**0.5)
    if network.is_reduced:
        network.token_ids = torch.randperm(tokens)[: network.vocab_size].sort().values
    packing.pack(network)
    return wrapper(network, None)


def _trained(kind: str, depth: int, tokens: int) -> tuple[type[DraftModel], Any, dict[str, Any]]:
    """A trained drafter's classes, and where its config differs from its target's."""
    read = [(1 + 8 * i) % depth for i in range(DFLASH_LAYERS)]
    if kind == "eagle3":  # as SpecForge's for Qwen3-8B
        layers = {"eagle_aux_hidden_state_layer_ids": [i % depth for i in EAGLE_LAYERS]}
        sizes = {"num_hidden_layers": 1, "draft_vocab_size": min(EAGLE_TOKENS, tokens // 4)}
        return EagleDraftModel, EagleModel, sizes | {"eagle_config": layers}
    own = {"block_size": DFLASH_BLOCK, "mask_token_id": tokens, "target_layer_ids": read}
    settings = {"num_hidden_layers": min(DFLASH_LAYERS, depth), "dflash_config": own}
    if kind == "block":
        return BlockDraftModel, DFlashModel, settings
    own |= {"block_size": DSPARK_BLOCK, "markov_rank": DSPARK_RANK}  # as deepseek-ai/dspark_qwen3_8b_block7
    settings |= {"architectures": ["DSparkDraftModel"], "own_embedding": True, "own_head": True}
    return DSparkDraftModel, DFlashModel, settings
