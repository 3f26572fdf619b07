"""SmolLM3: Llama, with no rotary embedding in every fourth layer."""

from typing import Any

from .family import WithLayerTypes


class SmolLM3(WithLayerTypes):
    name, model_type, prefix = "SmolLM3", "smollm3", "SmolLM3"
    config_fields = ("no_rope_layers", "no_rope_layer_interval", "use_sliding_window")
    settings = ("use_rope",)

    def rotary(self, body: Any, layer: int) -> int | None:
        return 0 if body.layers[layer].self_attn.use_rope else None
