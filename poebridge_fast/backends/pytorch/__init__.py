"""The `Backend` in PyTorch: the reference of every kernel, shaped for a CPU."""

from .delta_rule import delta_rule
from .experts import choose_experts, experts
from .fp8 import add_rms_norm_fp8, quantize, swiglu_fp8
from .layers import add_rms_norm, attend, rotate_and_store, swiglu
from .lookup import match, recycle
from .matmuls import embed_packed, matmul, matmul_fp8, matmul_packed
from .random import uniforms
from .state import commit, keep_path
from .tree import build_tree, likeliest, lookup_tree, walk
from .windows import draft, select, verify

name = "torch"
capturable = False
