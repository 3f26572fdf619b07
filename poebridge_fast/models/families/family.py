"""What the decoder must know of a family of models. The defaults are Llama's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Modules = Mapping[str, tuple[str, ...]]  # each module that `forward` calls, and the classes that it may have
LINEAR, SILU = ("Linear",), ("SiLUActivation", "SiLU")


class Rotary(NamedTuple):
    """A rotary embedding. It turns the first `2 * len(inverse_frequencies)` values of a head."""

    kind: str  # transformers' `rope_type`
    inverse_frequencies: Tensor
    scale: float


class Norms(NamedTuple):
    """The names of a layer's norms."""

    before_attention: str = "input_layernorm"
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None  # of its output, before the residual gains it
    after_mlp: str | None = None


class Family:
    """A subclass says how its family differs from Llama. `layers` borrows the weights by these names, and
    `coverage` refuses a model that departs from them.
    """

    name: str  # as people write it
    model_type: str
    prefix: str  # of its classes in transformers
    body = "model"  # the module that holds the embedding, the layers and the last norm

    # A group of projections is one module each, or one for all, whose outputs follow each other.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation = "act_fn"
    gelu = False  # GELU's tanh form gates the MLP, in place of SiLU
    norms = Norms()
    head_norms = False  # q_norm and k_norm
    zero_centred_norms = False  # every norm scales by 1 + its weight
    eps = "variance_epsilon"  # the norms' attribute
    partial_rotary = False  # its rotary embedding may turn only a part of each head

    # Beyond those that `coverage` knows of all families: the config fields that the decoder implements, and
    # the modules' attributes that their forwards read.
    config_fields: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()

    @property
    def modules(self) -> Modules:
        return {
            "": (f"{self.prefix}ForCausalLM",),
            self.body: (f"{self.prefix}Model",),
            f"{self.body}.embed_tokens": ("Embedding",),
            f"{self.body}.rotary_emb": (f"{self.prefix}RotaryEmbedding",),
            f"{self.body}.norm": (f"{self.prefix}RMSNorm",),
            "lm_head": LINEAR,
        }

    @property
    def layer_modules(self) -> Modules:
        norms = [*filter(None, self.norms), *("self_attn.q_norm", "self_attn.k_norm") * self.head_norms]
        return {
            "": (f"{self.prefix}DecoderLayer",),
            "self_attn": (f"{self.prefix}Attention",),
            **{f"self_attn.{name}": LINEAR for name in (*self.qkv, "o_proj")},
            "mlp": (f"{self.prefix}MLP",),
            **{f"mlp.{name}": LINEAR for name in (*self.gate_up, "down_proj")},
            f"mlp.{self.activation}": ("GELUTanh",) if self.gelu else SILU,
            **dict.fromkeys(norms, (f"{self.prefix}RMSNorm",)),
        }

    def window(self, config: Any, layer: int) -> int | None:
        """The sliding window of the mask that its model gives this layer."""
        return None

    def scale(self, config: Any) -> float | None:
        """Of attention's scores, if it is not 1 / sqrt(head size)."""
        return None

    def rotaries(self, body: Any, length: int = 0) -> tuple[Rotary, ...]:
        """Its rotary embeddings, for a text of this length."""
        module = body.rotary_emb
        if module.rope_type != "longrope":
            return (Rotary(module.rope_type, module.inv_freq, module.attention_scaling),)
        frequencies = module.original_inv_freq  # `inv_freq` follows the length of the model's last pass
        if length > module.config.rope_parameters["original_max_position_embeddings"]:
            frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](module.config, seq_len=length)
            frequencies = frequencies.to(module.inv_freq)
        return (Rotary("longrope", frequencies, module.attention_scaling),)

    def rotary(self, body: Any, layer: int) -> int | None:
        """Which of them this layer uses."""
        return 0

    def make_buffers(self, body: Any, device: torch.device) -> None:
        """For a model that was built on the meta device: those that no checkpoint holds."""
        body.rotary_emb = type(body.rotary_emb)(body.config).to(device)


class WithLayerTypes(Family):
    """Its config's `layer_types` say which layers have the sliding window."""

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
