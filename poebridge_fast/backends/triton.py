"""The `Backend` of Triton kernels."""

from poebridge_kernels.layers.attention import attend
from poebridge_kernels.layers.delta_rule import delta_rule
from poebridge_kernels.layers.experts import experts
from poebridge_kernels.layers.matmul_packed import matmul_packed
from poebridge_kernels.layers.quantize import quantize
from poebridge_kernels.layers.rms_norm import add_rms_norm, add_rms_norm_fp8
from poebridge_kernels.layers.rotary import rotate_and_store
from poebridge_kernels.layers.routing import choose_experts
from poebridge_kernels.layers.swiglu import swiglu, swiglu_fp8
from poebridge_kernels.layers.unpack import embed_packed
from poebridge_kernels.lookup.match import match
from poebridge_kernels.lookup.recycle import recycle
from poebridge_kernels.sampling.build_tree import build_tree, lookup_tree
from poebridge_kernels.sampling.draft import draft
from poebridge_kernels.sampling.select import select
from poebridge_kernels.sampling.top_tokens import likeliest
from poebridge_kernels.sampling.uniforms import uniforms
from poebridge_kernels.sampling.verify import verify
from poebridge_kernels.sampling.walk import walk
from poebridge_kernels.state.commit import commit
from poebridge_kernels.state.keep_path import keep_path

from .pytorch import matmul, matmul_fp8

name = "triton"
capturable = True
