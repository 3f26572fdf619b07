"""Mistral: Llama, with one sliding window in all layers, or none."""

from typing import Any

from .family import Family


class Mistral(Family):
    name, model_type, prefix = "Mistral", "mistral", "Mistral"

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window
