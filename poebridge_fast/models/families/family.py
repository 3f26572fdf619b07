"""What the decoder must know of a family of models. The defaults are Llama's."""

from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from poebridge_kernels.layout import Activation

from ..decoder.layers import EmbeddingAndHead, Layer, Rotary, Weights
from ..decoder.mixers import Attention, Mixer
from ..decoder.mlps import Dense, Mlp
from ..decoder.steps import Heads
from .lender import Lender

Modules = dict[str, tuple[str, ...]]  # each module that `forward` calls, and the classes that it may have
LINEAR = ("Linear",)
_ACTIVATIONS = {Activation.SILU: ("SiLUActivation", "SiLU"), Activation.GELU: ("GELUTanh",)}


class Norms(NamedTuple):
    """The names of a layer's norms."""

    before_attention: str = "input_layernorm"
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None  # of its output, before the residual gains it
    after_mlp: str | None = None


class Family:
    """A subclass says how its family differs from Llama. `coverage` refuses a model that departs from its
    `modules`, and `weights` borrows from those.
    """

    name: str  # as people write it
    model_type: str
    prefix: str  # of its classes in transformers
    body_prefix = ""  # of the body's, if that is another
    layer_prefix = ""  # and of the layers' and their parts'
    body = "model"  # the module that holds the embedding, the layers and the last norm

    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # one module each, or one for both
    activation, activation_name = Activation.SILU, "act_fn"
    norms = Norms()
    head_norms = False  # q_norm and k_norm
    zero_centred_norms = False  # every norm scales by 1 + its weight
    partial_rotary = False  # its rotary embedding may turn only a part of each head
    gated_attention = False  # as in `Attention`
    keeps_only_windows = False  # as a target, its sliding layers cache no more than they see

    # Beyond those that `coverage` knows of all families: the config fields that the decoder implements, and
    # the modules' attributes that their forwards read.
    config_fields: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()

    # Parts of its modules' names, each with another spelling that checkpoints have.
    stored_as: tuple[tuple[str, str], ...] = ()

    # Its modules.

    @property
    def outer_modules(self) -> Modules:
        return {"": (f"{self.prefix}ForCausalLM",)}

    @property
    def norm_class(self) -> tuple[str, ...]:
        return (f"{self.prefix}RMSNorm",)

    def modules(self, config: Any) -> Modules:
        """Those outside the layers. `config` is the body's."""
        return self.outer_modules | {
            self.body: (f"{self.body_prefix or self.prefix}Model",),
            f"{self.body}.embed_tokens": ("Embedding",),
            f"{self.body}.rotary_emb": tuple(
                f"{x}RotaryEmbedding" for x in (self.body_prefix, self.prefix) if x
            ),
            f"{self.body}.norm": self.norm_class,
            "lm_head": LINEAR,
        }

    def layer_modules(self, config: Any, index: int) -> Modules:
        own = {"": self._layer_class("DecoderLayer")} | dict.fromkeys(
            filter(None, self.norms), self.norm_class
        )
        return own | self.mixer_modules(config, index) | self.mlp_modules(config, index)

    def mixer_modules(self, config: Any, index: int) -> Modules:
        qkv = self.qkv(config, index)
        norms = ("q_norm", "k_norm")[: len(qkv)] * self.head_norms
        return {
            "self_attn": self._layer_class("Attention"),
            **{f"self_attn.{name}": LINEAR for name in (*qkv, "o_proj")},
            **{f"self_attn.{name}": self.norm_class for name in norms},
        }

    def mlp_modules(self, config: Any, index: int) -> Modules:
        return self.dense_modules("mlp")

    def dense_modules(self, path: str) -> Modules:
        return {
            path: self._layer_class("MLP"),
            **{f"{path}.{name}": LINEAR for name in (*self.gate_up, "down_proj")},
            f"{path}.{self.activation_name}": _ACTIVATIONS[self.activation],
        }

    def expert_modules(self, path: str) -> Modules:
        return {path: self._layer_class("Experts"), f"{path}.act_fn": _ACTIVATIONS[self.activation]}

    def _layer_class(self, kind: str) -> tuple[str, ...]:
        return (f"{self.layer_prefix or self.prefix}{kind}",)

    # Its tensors.

    def weights(self, lend: Lender, tokens: EmbeddingAndHead, length: int) -> Weights:
        depth = min(lend.config.num_hidden_layers, len(lend.body.layers))
        layers = tuple(self.layer(lend, index) for index in range(depth))
        return Weights(tokens, layers, lend.norm(lend.body.norm), self.rotaries(lend.body, length))

    def layer(self, lend: Lender, index: int) -> Layer:
        layer = lend.body.layers[index]
        norms: Any = [name and lend.norm(getattr(layer, name)) for name in self.norms]
        return Layer(norms[0], self.mixer(lend, index), norms[1], self.mlp(lend, index), *norms[2:])

    def mixer(self, lend: Lender, index: int) -> Mixer:
        return self.attention(lend, index)

    def attention(self, lend: Lender, index: int) -> Attention:
        module, config = lend.body.layers[index].self_attn, lend.config
        inputs = [getattr(module, name) for name in self.qkv(config, index)]
        norms = [
            lend.norm(getattr(module, name)) for name in ("q_norm", "k_norm")[: len(inputs)] * self.head_norms
        ]
        (key_heads, size), (query_norm, key_norm) = (
            self.head_shape(lend.body, index),
            [*norms, None, None][:2],
        )
        seen = self.rotary(lend.body, index), self.scale(config), self.window(config, index)
        heads = Heads(self.source(config, index), key_heads, size, query_norm, key_norm, *seen)
        projections = lend.projections(*inputs, sizes=self.qkv_sizes(lend, index))
        return Attention(projections, lend.projections(module.o_proj), heads, is_gated=self.gated_attention)

    def mlp(self, lend: Lender, index: int) -> Mlp:
        return self.dense(lend, lend.body.layers[index].mlp)

    def dense(self, lend: Lender, module: Any) -> Dense:
        sizes = (lend.linear(module.down_proj).inputs,) * 2
        gate_up = lend.projections(*(getattr(module, name) for name in self.gate_up), sizes=sizes)
        return Dense(gate_up, lend.projections(module.down_proj), self.activation)

    # Its attention.

    def is_recurrent(self, config: Any, index: int) -> bool:
        """Whether this layer has none."""
        return False

    def qkv(self, config: Any, index: int) -> tuple[str, ...]:
        """The modules of `Attention.inputs`, or one for all three."""
        return ("q_proj", "k_proj", "v_proj")

    def qkv_sizes(self, lend: Lender, index: int) -> tuple[int, ...]:
        (key_heads, size), names = self.head_shape(lend.body, index), self.qkv(lend.config, index)
        queries = lend.linear(lend.body.layers[index].self_attn.o_proj).inputs * (1 + self.gated_attention)
        return (queries, key_heads * size, key_heads * size)[: 3 if "qkv_proj" in names else len(names)]

    def head_shape(self, body: Any, index: int) -> tuple[int, int]:
        """The number of key heads, and their size."""
        first = next(layer.self_attn for layer in body.layers if hasattr(layer, "self_attn"))
        return body.config.num_key_value_heads, first.head_dim

    def source(self, config: Any, index: int) -> int:
        """The layer whose keys and values this one reads."""
        return index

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


class WithVision(Family):
    """The model of a checkpoint that also reads images, given text. It comes before the text's family."""

    body = "model.language_model"

    @property
    def outer_modules(self) -> Modules:
        return {"": (f"{self.prefix}ForConditionalGeneration",), "model": (f"{self.prefix}Model",)}


class WithLayerTypes(Family):
    """Its config's `layer_types` say which layers have the sliding window."""

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
