"""Tiny models in each weight format."""

import torch

from poebridge_fast.models.weights import packing
from poebridge_fast.models.weights.formats import QUANTIZED
from poebridge_fast.models.weights.quantized import quantize

from .. import factory

DOT_WHOLE_BYTES = ("amx", "avx512_bf16", "avx512")  # the instruction sets whose int8 takes 8-bit inputs
KINDS = ["float32", "bfloat16", "float16", "int8", "int4"]


def target(kind, family="qwen2", layers=2, **settings):
    model = factory.full_target(family, layers=layers, **settings)
    if kind not in QUANTIZED:
        return model.to(getattr(torch, kind))
    quantize(model.bfloat16(), QUANTIZED[kind], torch.device("cpu"))
    packing.pack(model)
    return model
