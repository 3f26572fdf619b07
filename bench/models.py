"""The paper's pair at its true shapes, with random weights made on the device."""

from typing import Any

import torch
import transformers

from poebridge_fast.models import layers
from poebridge_fast.models.drafters.checkpoint import MaskedDraftModel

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


def _random_model(shape: dict[str, int], device: torch.device, dtype: torch.dtype) -> Any:
    config = transformers.Qwen2Config(**shape, max_position_embeddings=32768, tie_word_embeddings=False)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.lm_head.weight.data.normal_(std=LOGIT_SPREAD / config.hidden_size**0.5)
    return model


def random_pair(
    size: str, device: torch.device, **overrides: int
) -> tuple[Any, MaskedDraftModel, NumberTokenizer]:
    """Target, drafter and the target's tokenizer. As in Dream, the drafter has two more tokens."""
    shape = SHAPES[size] | overrides
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    tokens = shape["vocab_size"] - PADDING
    body = _random_model(shape, device, dtype)
    layers.pack(body.model)
    draft = MaskedDraftModel(body, NumberTokenizer(tokens + 2, tokens - 22), tokens + 1, 2048, True, True)
    return _random_model(shape, device, dtype), draft, NumberTokenizer(tokens, tokens - 20)
