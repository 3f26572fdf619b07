"""Qwen3's dense models: Qwen2 with a norm on each query and key head. DFlash has these layers too."""

from .qwen2 import Qwen2


class Qwen3(Qwen2):
    name, model_type, prefix = "Qwen3", "qwen3", "Qwen3"
    head_norms = True
