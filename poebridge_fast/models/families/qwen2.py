"""Qwen2 and Qwen2.5, whose upper layers may have a sliding window. Dream has these layers too."""

from .family import WithLayerTypes


class Qwen2(WithLayerTypes):
    name, model_type, prefix = "Qwen2", "qwen2", "Qwen2"
    config_fields = ("use_sliding_window", "max_window_layers")
