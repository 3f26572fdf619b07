"""Compiles what the benchmarks' pairs launch, with no GPU: `python -m tests.offline_compile 90`.

The argument is a compute capability, or an AMD architecture such as gfx942. With `--brief`, only the launches
at batch 1 are compiled, and with `--packed`, only the kernels of packed weights.

The real engines run on meta tensors of the true shapes, where any read of a value would fail. Triton
specialises each launch as it would on a GPU, and compiles it in place of running it. One JSON line
describes each compiled kernel.
"""

import argparse
import contextlib
import itertools
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from bench.models import NumberTokenizer, random_hybrid_pair, random_pair, random_qwen3_pair
from poebridge_fast.backends import triton as triton_backend
from poebridge_fast.backends.params import Sampling
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.method import Runtime
from poebridge_fast.engine.plain import PlainMethod
from poebridge_fast.engine.prefixes import Prefix
from poebridge_fast.engine.sequence import Sequence, Workload
from poebridge_fast.engine.tree import TreeMethod
from poebridge_fast.engine.windows import WindowsMethod
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.drafters.lookup import LOOKUP
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary, end_ids
from poebridge_fast.models.weights import packing
from poebridge_fast.models.weights.formats import FP8, INT4
from poebridge_fast.models.weights.quantized import quantize
from poebridge_kernels import packed
from poebridge_kernels.experts import Stack
from poebridge_kernels.layout import Activation
from poebridge_kernels.packed import PACKINGS, Format

# The engine, the batch size, the prompts' lengths, and the options that differ from the paper's.
LAUNCHES = [
    (WindowsMethod, 1, (400, 2000), {}),
    (WindowsMethod, 1, (16, 400), {"kv_window": 16, "max_lookahead": 128}),
    (WindowsMethod, 8, (400, 2000), {}),
    (TreeMethod, 1, (400, 2000), {"tree_size": 128}),
    (TreeMethod, 1, (400,), {"tree_size": 8, "mixture_weight": 0}),
    (TreeMethod, 8, (400,), {"tree_size": 256}),
    (TreeMethod, 8, (400,), {"tree_size": 1024, "verify_window_size": 1024, "max_lookahead": 1024}),
    (PlainMethod, 1, (400, 3000), {"mixture_weight": 0}),
]
BRIEF = [LAUNCHES[0], (PlainMethod, 1, (400,), {"mixture_weight": 0})]
WITH_LACKING_TOKENS = [(WindowsMethod, 1, (400,), {}), (TreeMethod, 1, (400,), {"tree_size": 128})]
WITH_LOOKUP = [(TreeMethod, 1, (400,), {"tree_size": size}) for size in (32, 1024)]
# A round in every bucket. In a pool, a prefill finds its slots through an index too.
SHARING = (TreeMethod, 8, (400, 2000), {"tree_size": 64, "shared_rows": 128, "pool": 20000})
WITH_QWEN3 = {
    "block": [
        (TreeMethod, 1, (400, 2000), {"tree_size": 64}),
        (WindowsMethod, 1, (400,), {"tree_size": 0, "mixture_weight": 0.3}),
        SHARING,
    ],
    "causal": [
        (TreeMethod, 1, (400,), {"tree_size": 64, "verify_window_size": 6}),
        (TreeMethod, 1, (400,), {"tree_size": 1024, "verify_window_size": 3}),
        SHARING,
    ],
}
# Two layers each of SmolLM3-3B, Mistral-7B, Phi-3-mini, Phi-4-mini, and Gemma 3's 1B, 4B and 27B.
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
GEMMA = {"sliding_window": 1024, "sliding_window_pattern": 2}
FAMILIES = [
    ("gemma3_text", (2560, 10240, 8, 4, 256), GEMMA),
    ("gemma3_text", (1152, 6912, 4, 1, 256), GEMMA | {"sliding_window": 512}),
    ("gemma3_text", (5376, 21504, 32, 16, 128), GEMMA),
    ("smollm3", (2048, 11008, 16, 4, 128), {"no_rope_layer_interval": 2}),
    ("mistral", (4096, 14336, 32, 8, 128), {"sliding_window": 4096}),
    ("phi3", (3072, 8192, 32, 32, 96), {"sliding_window": 2047}),
    ("phi3", (3072, 8192, 24, 8, 128), {"sliding_window": 262144, "partial_rotary_factor": 0.75}),
]
WITH_FAMILIES = [(TreeMethod, 1, (2000,), {"tree_size": 64, "verify_window_size": 2})]
WITH_FAMILIES_SHARING = [(TreeMethod, 2, (2000,), SHARING[3] | {"verify_window_size": 2})]
# Two or four layers each of Gemma 4's E2B, 26B-A4B and 31B, and of Qwen3-30B-A3B.
GEMMA_4 = {"global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 |= {"final_logit_softcapping": 30.0}
SMALL_GEMMA_4 = GEMMA_4 | {"num_hidden_layers": 4, "layer_types": GEMMA_4["layer_types"] * 2}
SMALL_GEMMA_4 |= {"sliding_window": 512, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
LARGE_GEMMA_4 = GEMMA_4 | {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
QWEN_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
WITH_LOOKUP_ALONE = [
    ("gemma4_text", (1536, 6144, 8, 1, 256), SMALL_GEMMA_4),
    (
        "gemma4_text",
        (2816, 2112, 16, 8, 256),
        LARGE_GEMMA_4 | GEMMA_EXPERTS | {"num_global_key_value_heads": 2},
    ),
    ("gemma4_text", (5376, 21504, 32, 16, 256), LARGE_GEMMA_4 | {"num_global_key_value_heads": 4}),
    ("qwen3_moe", (2048, 6144, 32, 4, 128), QWEN_EXPERTS),
]
ONE_TREE = (TreeMethod, 1, (2000,), {"tree_size": 64})
WITH_HYBRIDS = {
    "experts": [ONE_TREE, (PlainMethod, 1, (2000,), {"mixture_weight": 0})],
    "hybrid": [(TreeMethod, 2, (2000,), {"tree_size": 32, "shared_rows": 32})],
}
# GGUF's formats meet the dtype only in their last rounding, so the two costliest stand for all.
IN_EVERY_DTYPE = [x for x in PACKINGS if x not in (Format.Q8_0, Format.Q4_0, Format.Q5_0, Format.Q4_K)]


def drafting_for_itself(family, sizes, settings):
    """Its vocabulary is Qwen3's, so the sampling kernels are those that are compiled already."""
    shape = dict(zip(SIZES, sizes, strict=True)) | {"num_hidden_layers": 2, "vocab_size": 151936}
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokenizer = NumberTokenizer(151669, 151645)
    return model, CausalDraftModel(model, tokenizer), tokenizer


def launch(models, launches, lacking=()):
    model, draft, tokenizer = models
    pair = Pair(model, draft, Vocabulary.of(model, tokenizer), end_ids(model, tokenizer))
    # It takes weights on the meta device for offloaded ones.
    pair.device, pair.lacking = model.device, lacking
    for kind, batch, lengths, settings in launches:
        for length, top_p in itertools.product(lengths, (1.0, 0.95)):
            given = dict(settings)
            shared = {name: given.pop(name, None) for name in ("shared_rows", "pool")}
            options = draft.options(**given)
            sampling = Sampling(options.temperatures(0.2), options.mixture_weight, 0.2, 0, top_p, 0)
            sequences = [Sequence([0] * length, 256, sampling) for _ in range(batch)]
            workload = replace(Workload.of(sequences, options), **shared)
            engine = Engine(kind(pair, workload, Runtime(triton_backend)))
            for sequence in sequences:
                engine.admit(sequence)
            engine.prefill()
            if batch > 1:  # a slot that is filled again is read alone
                engine.abort(sequences[1])
                engine.admit(sequences[1], 1, Prefix(np.zeros(0, int)))
                engine.prefill()
            engine.launch()
            for bucket in engine.method.buckets[-2::-1]:
                for sequence in sequences[bucket.slots :]:
                    engine.abort(sequence)
                engine.launch()


def launch_packed(forms, dtypes, rows, expert_rows=()):
    """Each format in every tile. No other size makes a variant, as long as it is a multiple of 16."""
    with torch.device("meta"):
        for form in forms:
            weight = torch.empty(packed.shape(4096, 4096, form), dtype=torch.uint8)
            triton_backend.embed_packed(torch.empty(1, 16, dtype=torch.int64), weight, form, 4096)
            for dtype, n in itertools.product(dtypes, rows):
                triton_backend.matmul_packed(torch.empty(n, 4096, dtype=dtype), weight, form, 4096, None)
            gate_up, down = (
                Stack(torch.empty(packed.shape(32 * n, k, form), dtype=torch.uint8), 32, n, form)
                for n, k in ((1024, 2048), (2048, 512))
            )
            for n in expert_rows:
                x = torch.empty(1, n, 2048, dtype=dtypes[0])
                routing = triton_backend.choose_experts(x[..., :32], 8, True)
                triton_backend.experts(x, routing, gate_up, down, Activation.SILU)


def quantized_block_pair(form):
    models = random_qwen3_pair("8b", "block", torch.device("meta"), num_hidden_layers=2)
    for model in (models[0], models[1].model):
        quantize(model, form, torch.device("meta"))
        packing.pack(model)
    return models


def launch_hybrids_and_experts(target, brief):
    meta, layers = torch.device("meta"), {"num_hidden_layers": 2, "full_attention_interval": 2}
    if brief:  # as in `drafting_for_itself`
        layers["vocab_size"] = 151936
    for family in WITH_LOOKUP_ALONE[: 1 if brief else None]:
        model, _, tokenizer = drafting_for_itself(*family)
        launch((model, LOOKUP, tokenizer), [ONE_TREE])
    for kind, launches in list(WITH_HYBRIDS.items())[: 1 if brief else None]:
        model, _, tokenizer = random_hybrid_pair(kind, False, meta, **layers)
        launch((model, LOOKUP, tokenizer), launches[: 1 if brief else None])
    if target.backend == "cuda" and target.arch >= 89:
        model, _, tokenizer = random_hybrid_pair("experts", False, meta, **layers)
        quantize(model, FP8, meta)
        launch((model, LOOKUP, tokenizer), [ONE_TREE])


def launch_everything(target, brief):
    meta = torch.device("meta")
    papers = random_pair("7b", meta, num_hidden_layers=2)
    block, causal = (random_qwen3_pair("8b", kind, meta, num_hidden_layers=2) for kind in WITH_QWEN3)
    launch(block, WITH_QWEN3["block"][: 1 if brief else None])
    launch((block[0], LOOKUP, block[2]), WITH_LOOKUP[: 1 if brief else None])
    launch(papers, BRIEF if brief else LAUNCHES)
    if not brief:
        launch(causal, WITH_QWEN3["causal"])
        launch(papers, WITH_LACKING_TOKENS, lacking=(5, 6))
    for family in FAMILIES[: 1 if brief else None]:
        launch(drafting_for_itself(*family), WITH_FAMILIES + WITH_FAMILIES_SHARING * (not brief))
    launch(quantized_block_pair(INT4), [(TreeMethod, 1, (400,), {"tree_size": 64})])
    if target.arch == 75:  # a T4 has no bfloat16 of its own, so many load their models otherwise
        for dtype in (torch.float16, torch.float32):
            launch((block[0].to(dtype), block[1].to(dtype), block[2]), WITH_QWEN3["block"][:1])
    if target.backend == "cuda" and target.arch >= 89:
        for models, launches in ((papers, LAUNCHES), (block, WITH_QWEN3["block"])):
            quantize(models[1].model, FP8, meta)
            packing.pack(models[1].model)
            launch(models, launches[:1])
        launch(quantized_block_pair(FP8), WITH_QWEN3["block"][:1])
        gemma = drafting_for_itself(*FAMILIES[0])
        quantize(gemma[0], FP8, meta)
        launch(gemma, WITH_FAMILIES)


def describe_amd(kernel):
    fields = r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)"
    found = {name: int(value) for name, value in re.findall(fields, kernel.asm["amdgcn"])}
    return {
        "name": kernel.name,
        "registers": found["vgpr_count"],
        "spilled_bytes": found["private_segment_fixed_size"],
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mfma" if "v_mfma" in kernel.asm["amdgcn"] else None,
    }


def shared_stores_in_loop(ttgir):
    """Tiles that a loop computes, and then sends through shared memory."""
    loops = "".join(re.findall(r"scf\.for.*?scf\.yield", ttgir, re.DOTALL))
    return len(re.findall(r"local_alloc %|local_store", loops))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    loads = re.findall(r"ld\.global[.\w:]*", kernel.asm["ptx"])
    return {
        "name": kernel.name,
        "registers": found["REG"],
        "spilled_bytes": found["STACK"] + found["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "wide_loads": sum(load.endswith((".v4.b32", ".v2.b64")) for load in loads)
        + kernel.asm["ptx"].count("cp.async.cg"),
        "shared_stores_in_loop": shared_stores_in_loop(kernel.asm["ttgir"]),
        "two_byte_loads": sum(load.endswith("b16") for load in loads),
        "tensor_cores": next(
            (name for name in ("tcgen05", "wgmma", "mma.sync") if name in kernel.asm["ptx"]), None
        ),
    }


def main(arch, brief, packed):
    target = GPUTarget("cuda", int(arch), 32) if arch.isdigit() else GPUTarget("hip", arch, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel, kwargs.get("SIZE")

    with (
        torch.no_grad(),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
    ):
        if packed:
            launch_packed(PACKINGS, [torch.bfloat16], (16, 32, 64, 128), (16, 128))
            launch_packed(IN_EVERY_DTYPE, [torch.float16, torch.float32], (16, 128))
        else:
            launch_everything(target, brief)
            launch_hybrids_and_experts(target, brief)
    for kernel, size in compiled.values():
        found = describe(kernel) if target.backend == "cuda" else describe_amd(kernel)
        print(json.dumps(found | {"row_size": size}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch")
    parser.add_argument("--brief", action="store_true")
    parser.add_argument("--packed", action="store_true")
    main(**vars(parser.parse_args()))
