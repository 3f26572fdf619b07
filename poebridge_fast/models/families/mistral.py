"""Mistral: Llama, with one sliding window in all layers, or none. Ministral has it in some layers."""

from typing import Any

from .family import Family, WithLayerTypes


class Mistral(Family):
    name, model_type, prefix = "Mistral", "mistral", "Mistral"

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window


class Ministral(WithLayerTypes):
    """transformers also takes a "mistral" config that has `layer_types` for this."""

    name, model_type, prefix = "Mistral", "ministral", "Ministral"
