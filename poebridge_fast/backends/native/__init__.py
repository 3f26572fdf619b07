"""The `Backend` for a CPU: native matmuls, light sampling for a few sequences, and PyTorch for the rest.

A whole pass runs natively in `models.decoder.native_decoder`, which needs no functions from here.
"""

from functools import partial

from poebridge_kernels.cpu import ops
from poebridge_kernels.cpu.ops import embed_packed, likeliest, matmul, matmul_packed

from .. import pytorch
from ..pytorch import (
    add_rms_norm,
    add_rms_norm_fp8,
    attend,
    build_tree,
    choose_experts,
    delta_rule,
    lookup_tree,
    match,
    matmul_fp8,
    quantize,
    recycle,
    rotate_and_store,
    swiglu,
    swiglu_fp8,
    verify,
)
from .draws import draft, select, uniforms, walk
from .state import commit, keep_path

name = "native"
capturable = False
experts = partial(pytorch.experts, kernels=ops)
