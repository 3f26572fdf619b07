"""Recurrent layers, experts and Gemma 4 through the Triton kernels: their logits, and what a graph needs."""

import pytest
import torch

from poebridge_fast import fast_generate
from poebridge_fast.engine import graphs
from poebridge_fast.engine.plain import PlainMethod
from poebridge_fast.engine.tree import TreeMethod
from poebridge_fast.engine.windows import WindowsMethod
from poebridge_fast.models.decoder import target
from poebridge_fast.models.drafters import base
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.weights import packing
from poebridge_fast.models.weights.formats import QUANTIZED, WeightFormat
from poebridge_fast.models.weights.quantized import quantize

from .. import drafters, factory
from ..factory import full_target, random_prompts
from ..models.test_architectures import LOGITS, assert_as_generate
from ..models.test_hybrids_and_experts import NEW, STATEFUL, second_choice_drafter
from . import test_capture_safety, test_overlap
from .test_busy_slots import Shared, chunks_of, come_and_go
from .test_capture_safety import RecordingGraphs, assert_replayable
from .test_graphs import SAMPLED, assert_graphs_equal_eager, require

events = test_overlap.events
recorded_launches = test_capture_safety.recorded_launches
uncaptured = pytest.mark.skipif(torch.cuda.is_available(), reason="real capture is tested")
# The interpreter's time goes by the number of programs, and so of heads and layers.
FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
SMALL = {"qwen3_5_text": FEW_HEADS, "qwen3_5_moe_text": FEW_HEADS, "gemma4_text": {"enable_moe_block": False}}
WHOLE_PANELS = {"linear_value_head_dim": 16, "intermediate_size": 32}


def small_target(family, device="cpu"):
    return full_target(family, device, **SMALL.get(family, {}))


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(target, "PREFILL_TOKENS", 32)


@pytest.fixture
def shared_rows(monkeypatch):
    monkeypatch.setattr(base, "_is_on_host", lambda *_: False)
    monkeypatch.setattr(base, "LEAST_TREE", 1)
    monkeypatch.setattr(WeightFormat, "free_rows", 6)


@pytest.mark.kernels
@pytest.mark.parametrize("family", NEW)
def test_a_tree_whose_kept_path_is_not_its_first(device, family):
    model, inputs = full_target(family, device), random_prompts(7, device=device)
    draft = second_choice_drafter(model, inputs, 6).to(device)
    assert assert_as_generate(model, draft, inputs, 6, backend="triton", tree_size=18) > 2


@pytest.mark.kernels
def test_the_winners_window_is_the_one_that_a_state_takes_in(device):
    model, inputs, rounds = small_target("qwen3_5_text", device), random_prompts(6, device=device), []
    options = {"mixture_weight": 0.5, "n_parallel_samples": 4, "verify_window_size": 4, "max_lookahead": 4}
    options |= {"draft_model": factory.tiny_drafter(factory.FULL_VOCAB).to(device), "trace": rounds.append}
    found = fast_generate(
        model,
        **inputs,
        **options,
        **LOGITS | {"do_sample": True},
        backend="triton",
        seed=0,
        max_new_tokens=10,
    )
    assert any(each.winner for each in rounds[:-1])
    wanted = model(found.sequences[:, :-1]).logits[0, 5:]
    torch.testing.assert_close(torch.cat(found.logits), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_unified_text"])
@torch.no_grad()
def test_rounds_that_run_ahead_while_a_window_slides_and_a_journal_wraps(
    device, family, short_pieces, events
):
    bench = Shared("causal", small_target(family, device), "triton", tree_size=5, verify_window_size=2)
    sequence, engine = bench.sequence(44, 31, 0.5, seed=1), bench.engine(1, 80)
    chunks = chunks_of(engine, sequence, 0)
    assert "LL" in "".join(events) and max(map(len, chunks)) > 1
    assert [token for chunk in chunks for token in chunk] == bench.plain(sequence)
    sliding = engine.method.target.model.decoder.cache.sliding
    # A window that moved before the first round would begin within the prompt's first 40 tokens.
    assert sliding is None or sliding.origins.min() >= 40


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_unified_text"])
def test_a_prefix_is_taken_from_the_last_answer_and_from_a_snapshot(device, family, short_pieces):
    model = small_target(family, device)

    def reused(prompt):
        inputs = factory.padded([prompt], device=device)
        found = fast_generate(
            model, **inputs, **LOGITS, tree_size=2, backend="triton", reuse_prefix=True, max_new_tokens=3
        )
        wanted = model(found.sequences[:, :-1]).logits[0, len(prompt) - 1 :]
        torch.testing.assert_close(torch.cat(found.logits), wanted, atol=1e-4, rtol=1e-4)
        return found.stats.reused_tokens, found.sequences[0].tolist()

    _, text = reused(prompt := random_prompts(140)["input_ids"][0].tolist())
    assert reused([*text, 1, 2])[0] >= 140
    assert 64 <= reused([*prompt[:-3], 0, 0])[0] <= 137


@pytest.mark.kernels
@uncaptured
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_unified_text"])
@torch.no_grad()
def test_a_buckets_graph_can_be_replayed_for_any_slots(family, shared_rows):
    recorded, bench = (
        RecordingGraphs(),
        Shared("lookup", small_target(family), "triton", verify_window_size=2),
    )
    engine = bench.engine(3, graphs=lambda *_: recorded)
    for n, slot in enumerate((2, 0, 1)):
        sequence = bench.sequence(2 + n, 3, 0.9, seed=n)
        assert [token for chunk in chunks_of(engine, sequence, slot) for token in chunk] == bench.plain(
            sequence
        )
    first, others = bench.sequence([3, 4, 3, 4], 6), [bench.sequence(5, 2), bench.sequence(1, 4)]
    assert come_and_go(engine, first, others, 1) == [bench.plain(each) for each in (first, *others)]
    assert {key.draft.bucket.slots for key in recorded.runs} >= {1, 3}
    for runs in recorded.runs.values():
        assert all(each == runs[0] for each in runs)


@pytest.mark.kernels
@uncaptured
@pytest.mark.parametrize(
    ("family", "kind", "wanted"),
    [
        ("qwen3_5_moe_text", TreeMethod, {"delta_scan_kernel", "expert_matmul_kernel", "keep_path_kernel"}),
        ("qwen3_5_text", WindowsMethod, {"delta_scan_kernel", "keep_path_kernel"}),
        ("gemma4_text", TreeMethod, {"expert_matmul_kernel", "attention_kernel"}),
    ],
)
def test_a_round_is_one_graph(family, kind, wanted):
    model = small_target(family) if "qwen" in family else full_target(family)
    draft, is_tree = drafters.tiny_block(model, block_size=2, num_hidden_layers=1), kind is TreeMethod
    options = {"tree_size": 3 * is_tree, "top_k": 0, "n_parallel_samples": 2, "mixture_weight": (0.3, 0.9)}
    keys = ["TreeKey" if is_tree else "WindowsKey"]
    assert wanted <= assert_replayable(kind, draft, keys, model=model, **options)


def quantised_experts(how, device="cpu", dtype=torch.float32):
    model = full_target("qwen3_5_moe_text", device, dtype, **FEW_HEADS, **WHOLE_PANELS)
    require(QUANTIZED[how], model.device)
    quantize(model, QUANTIZED[how], model.device)
    packing.pack(model)
    return model


@pytest.mark.kernels
@uncaptured
@pytest.mark.parametrize("how", ["int4", "fp8"])
def test_a_plain_step_of_quantised_experts_is_one_graph(how):
    kernels = assert_replayable(
        PlainMethod, None, ["PlainKey"], model=quantised_experts(how), mixture_weight=0
    )
    assert {"delta_scan_kernel", "expert_matmul_kernel"} <= kernels


@pytest.mark.gpu
@pytest.mark.parametrize("family", NEW)
def test_long_texts_in_graphs(device, family):
    model, inputs = full_target(family, device), random_prompts(2300, 2, device=device)
    assert assert_as_generate(model, CausalDraftModel(model, None), inputs, 40, tree_size=24) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("tree_size", [0, 1, 48], ids=["windows", "plain", "tree"])
@pytest.mark.parametrize("family", NEW)
def test_graphs_equal_eager(device, family, tree_size, short_pieces):
    model = full_target(family, device, torch.bfloat16)
    arguments = random_prompts(450, 1, 30, device=device) | SAMPLED | {"tree_size": tree_size}
    if tree_size != 1:
        arguments |= {"draft_model": drafters.full("block", model), "mixture_weight": 0.8}
    assert_graphs_equal_eager(fast_generate, model, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("how", QUANTIZED)
def test_graphs_of_quantised_experts_equal_eager(device, how):
    arguments = random_prompts(450, 1, device=device) | SAMPLED | {"tree_size": 16}
    assert_graphs_equal_eager(fast_generate, quantised_experts(how, device, torch.bfloat16), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("family", STATEFUL)
@torch.no_grad()
def test_the_graphs_of_every_bucket_equal_eager(device, family, monkeypatch):
    monkeypatch.setattr(WeightFormat, "free_rows", 32)
    bench = Shared("block", full_target(family, device, torch.bfloat16), "triton")
    first, others = bench.sequence(4, 70, 0.3, seed=3), bench.mixture()
    with graphs.eager():
        wanted = come_and_go(bench.engine(), first, others)
    assert come_and_go(bench.engine(), first, others) == wanted
