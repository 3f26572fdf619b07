"""Llama 2 and 3, and the many models in their format, such as SmolLM2."""

from .family import Family


class Llama(Family):
    name, model_type, prefix = "Llama", "llama", "Llama"
