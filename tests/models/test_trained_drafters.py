"""DSpark, sliding and causal DFlash, DFlash 2 and EAGLE-3, against logits from their makers' code.

Each folder of `tests/data/mini-trained` is a drafter with random weights for `mini-dflash/target`. Its
makers' classes built it and gave `expected.safetensors`, in float32, in a fresh pass for each text of
`rounds.json`:

    dflash-sliding, dflash2   PyPI dflash 0.1.0: `forward`, then `compute_logits` or `propose`
    dflash-capped             the same
    jetspec                   hao-ai-lab/JetSpec at 2c7b3fa: `DFlashDraftModel.forward`
    dspark                    deepseek-ai/DeepSpec at afdfa7c: `_forward_backbone`, `sample_draft_token_step`
    dspark-gemma4             the same, on transformers 5.10.2, which wrote the real one's config
    eagle3-deepspec           the same: `extend_draft_cache`, then `forward` for each token
    dspark-specforge          PyPI specforge 0.2.0: `forward` and `apply_block_logits`, as in its training
    eagle3                    SafeAILab/EAGLE at cb7e084: `cnets.Model.forward` for each token
    speculators-*             PyPI speculators 0.9.0: the passes of its training, which has no decoding loop

Their `save_pretrained` wrote the files, with two exceptions. `eagle3` has the fields of its authors' training
config, and `dflash2` has its codebooks under the names that its makers' loader reads.

`logits` is [rounds, paths, depths, tokens]: the logits after the text and the first tokens of each path. A
drafter that ignores the path has one. `tokens` holds the ids, if they are not all of them.
DFlash 2's are its candidates.
"""

import json
import math
import os
import shutil
import warnings
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from poebridge_fast import backends, fast_generate, load_draft_model
from poebridge_fast.evaluation.decoding import Decoding
from poebridge_fast.models.checkpoints.checkpoint import Checkpoint
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.drafters import block_network, eagle
from poebridge_fast.models.weights.modules import QuantizedLinear
from poebridge_fast.selfcheck.pair import describe

from .. import drafters, factory
from ..checkpoints import edit_json, edit_weights
from ..drafters import MINI_DFLASH, MINI_TRAINED, eagle_logits
from ..engines import Uncaptured, backend_with, engine_for, request_for, steps, watched_engine

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
ROUNDS = json.loads((MINI_TRAINED / "rounds.json").read_text())
KINDS = {
    "dspark": "dspark",
    "dspark-specforge": "dspark",
    "dspark-gemma4": "dspark",
    "dflash-sliding": "block",
    "dflash-capped": "block",
    "jetspec": "block",
    "speculators-dflash": "block",
    "speculators-dspark": "dspark",
    "eagle3": "eagle3",
    "eagle3-deepspec": "eagle3",
    "speculators-eagle3": "eagle3",
    "speculators-eagle3.1": "eagle3",
    "dflash2": "dflash2",
    "speculators-dflash2": "dflash2",
}
ONE_OF_EACH = ["dflash-sliding", "speculators-dspark", "eagle3", "dflash2"]
native = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")
pytestmark = pytest.mark.filterwarnings("ignore:.*own forward", "ignore:.*best path")


@pytest.fixture(scope="module")
def target():
    return load_with_tokenizer(MINI_DFLASH / "target", "cpu", "float32")[0]


def drafter(name, device="cpu", quantize="none", dtype="float32"):
    return load_draft_model(MINI_TRAINED / name, device, dtype, quantize=quantize)


def compared(name, number, rows):
    """Ours and the recorded logits, for a round's rows by their paths."""
    stored, ours, theirs = load_file(MINI_TRAINED / name / "expected.safetensors"), [], []
    for k, logits in enumerate(stored["logits"][number]):
        for depth, expected in enumerate(logits):
            row = rows[tuple(ROUNDS[number]["paths"][k][:depth])].cpu()
            if KINDS[name] == "dflash2":  # it gives a distribution over the candidates alone
                row, expected = (
                    row[stored["tokens"][number, k, depth]].log_softmax(0),
                    expected.log_softmax(0),
                )
            elif "tokens" in stored:
                row = row[stored["tokens"]]
            ours.append(row)
            theirs.append(expected)
    return torch.stack(ours), torch.stack(theirs)


def paths_in(tokens, parents):
    paths = [()]
    for token, parent in zip(tokens[0, 1:].tolist(), parents[0, 1:].tolist(), strict=True):
        paths.append((*paths[parent], token))
    return paths


def forced_rounds(target, draft, backend, tree_size=9):
    """Run `ROUNDS`: each tree is the round's two paths, and each walk its chunk. Yields d by its paths."""
    now, rows = dict(ROUNDS[0]), {}

    def build_tree(true, d, size, children, limits, stops, expanded, _match=None):
        steered = torch.full_like(d, -math.inf)
        if expanded is None:
            rows.update({tuple(path[:i]): d[0, i] for path in now["paths"] for i in range(4)})
            for depth, token in enumerate(now["chunk"][:-1] or now["paths"][0]):
                steered[0, depth, token] = 0
            steered[..., 0] = -9
        else:
            rows.update(zip(nodes := paths_in(*expanded), d[0].clone(), strict=True))
            for row, node in enumerate(nodes):
                steered[0, row, [p[len(node)] for p in now["paths"] if tuple(p[: len(node)]) == node]] = 0
        return true(steered, size, children, limits, stops, expanded)

    def walk(true, d, a, tree, *arguments):
        chunk = tree.depths.new_tensor(now["chunk"] + [0] * 4)
        return true(d, torch.zeros_like(a).scatter_(2, chunk[tree.depths][..., None], 9), tree, *arguments)

    prompt = torch.tensor([now["text"]], device=draft.device)
    request = request_for(
        target, prompt, draft, backend=backend, tree_size=tree_size, verify_window_size=4, max_new_tokens=30
    )
    forced = backend_with(backend, draft.device, build_tree=build_tree, walk=walk)
    engine = engine_for(target, draft, request, backend=forced, graphs=Uncaptured)
    rounds = steps(engine, request)
    for each in ROUNDS:
        now.update(each)
        rows.clear()
        assert next(rounds).after.length[0] == len(each["text"] + each["chunk"])
        yield rows


def assert_recorded(name, target, backend, device="cpu"):
    draft = drafter(name, device)
    assert draft.kind == KINDS[name]
    for number, rows in enumerate(forced_rounds(target, draft, backend)):
        torch.testing.assert_close(*compared(name, number, rows), **CLOSE)


@pytest.mark.parametrize("backend", ["torch", pytest.param("native", marks=native)])
@pytest.mark.parametrize("name", KINDS)
def test_four_rounds_give_the_makers_logits(target, name, backend):
    """The rounds keep two nodes of the second path, all of the first, none, and one."""
    assert_recorded(name, target, backend)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if torch.cuda.is_available() else pytest.mark.slow) for name in KINDS],
)
def test_the_same_through_the_kernels(name, device):
    assert_recorded(name, load_with_tokenizer(MINI_DFLASH / "target", device, "float32")[0], "triton", device)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_tree_that_sizes_itself_gets_them_too_after_rounds_without_the_drafter(target, name):
    draft, rows, now = drafter(name), {}, {}
    last = ROUNDS[-1]["text"]

    def walk(true, d, a, tree, *arguments):
        token = last[min(int(engine.method.state.length), len(last) - 1)]
        return true(d, torch.zeros_like(a).index_fill_(2, torch.tensor([token]), 9), tree, *arguments)

    def grow(*_):
        for depth in range(4 if now else 0):
            paths = list(dict.fromkeys((0, *path[:depth]) for path in now["paths"]))
            d = engine.method.proposer.builder.guess(engine.method.state, paths, 4, len(last) + 9)
            rows.update(zip((path[1:] for path in paths), d, strict=True))
        return []

    request = request_for(target, torch.tensor([last[:1]]), draft, verify_window_size=4, max_new_tokens=30)
    engine = engine_for(target, draft, request, backend=backend_with("auto", "cpu", walk=walk))
    rounds, asked = steps(engine, request), {len(ROUNDS[number]["text"]): number for number in (0, 2, 3)}
    next(rounds)
    engine.method._sizer.grow = grow
    for length in range(2, len(last) + 1):
        now = ROUNDS[asked[length]] if length in asked else {}
        next(rounds)
        if now:
            torch.testing.assert_close(*compared(name, asked[length], rows), **CLOSE)


@pytest.mark.parametrize(
    ("quantize", "error"),
    [pytest.param("int8", 0.05, marks=native), pytest.param("int4", 0.4, marks=native), ("fp8", 0.2)],
)
@pytest.mark.parametrize("name", ["dspark", "dspark-gemma4", "speculators-dflash", "eagle3", "dflash2"])
def test_quantised_logits_are_near_the_checkpoints(target, name, quantize, error):
    """The bounds are a few times each format's rounding, of 0.5%, 9% and 4% of a weight or an input."""
    draft = drafter(name, quantize=quantize)
    assert isinstance(draft.model.layers[0].self_attn.q_proj, QuantizedLinear)
    rounded, whole = (next(forced_rounds(target, each, "auto")) for each in (draft, drafter(name)))
    rounded, whole = (torch.stack([rows[path] for path in whole]) for rows in (rounded, whole))
    assert 0 < (rounded - whole).norm() < error * whole.norm()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_by_default_it_is_exact(target, name):
    draft = load_draft_model(MINI_TRAINED / name, "cpu")
    arguments = factory.padded([[5, 6, 7], [9]]) | {"max_new_tokens": 8, "do_sample": False}
    expected = target.generate(**arguments)
    with warnings.catch_warnings(action="error"):
        for options in ({}, {"tree_size": 6}):
            assert torch.equal(fast_generate(target, draft_model=draft, **arguments, **options), expected)


@pytest.mark.parametrize("name", ["speculators-dflash", "eagle3", "dflash2"])
def test_a_callers_autocast_leaves_the_drafters_logits_alone(target, name):
    draft = drafter(name, dtype="float16")
    plain = next(forced_rounds(target, draft, "auto"))
    with torch.autocast("cpu"):
        torch.testing.assert_close(next(forced_rounds(target, draft, "auto")), plain, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *product(("masked", "block"), [{"tree_size": 0, "mixture_weight": 0.5}]),
        *product(("causal", "dspark"), [{"tree_size": 6, "mixture_weight": 0.5}]),
        *product(("block", "eagle3", "dflash2"), [{"tree_size": "auto"}]),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "cast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_logits_in_one_half_dtype_run_under_autocast_to_the_other(kind, options, dtype, cast):
    target = factory.full_target("qwen2").to(dtype)
    arguments = (
        factory.padded([[5, 6, 7], [4]]) | options | {"do_sample": True, "seed": 1, "max_new_tokens": 6}
    )
    for backend in ("torch", "auto"):
        arguments |= {"draft_model": drafters.full(kind, target), "backend": backend}
        with torch.autocast("cpu", dtype=cast):
            found = fast_generate(target, **arguments)
        assert torch.equal(found, fast_generate(target, **arguments))


BRIDGE = {
    "mixture_weight": 0.9,
    "tree_size": 8,
    "do_sample": False,
    "max_new_tokens": 7,
    "eos_token_id": None,
}


def answers(target, draft, prompts, **options):
    arguments = factory.padded(prompts, device=draft.device) | BRIDGE | options
    return fast_generate(target, draft_model=draft, **arguments)[:, -arguments["max_new_tokens"] :].tolist()


@pytest.mark.parametrize("name", ["dflash-sliding", "dspark", "eagle3-deepspec", "dflash2"])
def test_the_bridges_text_is_the_same_in_a_batch_and_after_a_reused_prefix(monkeypatch, target, name):
    """At w=0.9 the drafter picks most tokens, so a wrong row in its cache changes the text."""
    monkeypatch.setattr(eagle, "PREFILL_ROWS", 4)
    draft, text = drafter(name), ROUNDS[-1]["text"]
    prompts = [text, [*text[:10], 3], text[:1], text[:10] + text[:3]]
    alone = [answers(target, draft, [prompt])[0] for prompt in prompts]
    assert alone[0] != answers(target, draft, [text], mixture_weight=0)[0]
    assert answers(target, draft, prompts) == alone
    assert [answers(target, draft, [prompt], reuse_prefix=True)[0] for prompt in prompts] == alone


@pytest.mark.parametrize("name", [pytest.param("dspark", marks=pytest.mark.slow), "eagle3-deepspec"])
def test_the_same_when_the_buffers_grow_and_on_the_targets_own_forward(monkeypatch, target, name):
    peft = pytest.importorskip("peft")
    prompts, options = [ROUNDS[-1]["text"], [4]], {"max_new_tokens": 24, "max_lookahead": 3}
    expected = answers(target, drafter(name), prompts, **options)
    monkeypatch.setattr("poebridge_fast.engine.method.HEADROOM", 1)
    model = load_with_tokenizer(MINI_DFLASH / "target", "cpu", "float32")[0]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])).eval()  # by zeros
    for each in (target, adapted):
        assert answers(each, drafter(name), prompts, **options) == expected


@pytest.mark.parametrize("name", ["speculators-dflash", "speculators-dspark", "eagle3"])
def test_the_bridge_leaves_tokens_outside_a_reduced_vocabulary_to_the_target(target, name):
    draft, prompt = drafter(name), torch.tensor([ROUNDS[0]["text"]])
    known = load_file(MINI_TRAINED / name / "expected.safetensors")["tokens"].tolist()
    wanted, other = sorted(set(range(1, 304)) - set(known))[:2]
    only = {
        "suppress_tokens": sorted(set(range(304)) - {wanted, known[0]}),
        "sequence_bias": {(wanted,): 20.0},
    }
    assert answers(target, draft, prompt.tolist(), mixture_weight=1.0, **only) == [[wanted] * 7]

    request = request_for(target, prompt, draft, **BRIDGE)
    engine, seen = watched_engine(target, draft, request)
    next(steps(engine, request))
    assert torch.equal(seen.d[..., other], seen.d[..., known].amin(-1))


def test_dflash_2_keeps_the_probabilities_of_tokens_that_are_no_candidates(target):
    draft = drafter("dflash2")
    rows = next(forced_rounds(target, draft, "torch"))
    first, second = (rows[(path[0],)].softmax(0) for path in ROUNDS[0]["paths"])
    assert ((first - second).abs() > 1e-6).sum() == 6 and first.min() > 0


def changed(folder, name, own=None, **top):
    shutil.copytree(MINI_TRAINED / name, folder := folder / name, copy_function=shutil.copyfile)
    settings = json.loads((folder / "config.json").read_text())
    part = next(
        (key for key in ("dflash_config", "transformer_layer_config") if key in settings), "eagle_config"
    )
    edit_json(folder / "config.json", **top | ({part: settings.get(part, {}) | own} if own else {}))
    return folder


def test_speculators_drafters_read_gemmas_embedding_without_its_scale(tmp_path):
    gemma = factory.tiny_target(304, "gemma3_text", hidden_size=64, num_hidden_layers=6)
    stored = {"embed_tokens.weight": gemma.get_input_embeddings().weight.detach()}
    edit_weights(folder := changed(tmp_path, "speculators-dflash"), lambda tensors: tensors | stored)
    drafts = drafter("speculators-dflash"), load_draft_model(folder, "cpu", "float32", quantize="none")
    assert [each.model.embed_tokens is None for each in drafts] == [True, False]
    torch.testing.assert_close(*(next(forced_rounds(gemma, each, "torch")) for each in drafts), **CLOSE)


def test_z_labs_drafters_read_gemmas_embedding_with_its_scale():
    gemma = factory.full_target("gemma4_unified_text")
    draft, text = drafters.tiny_block(gemma), [5, 6, 7, 8, 9, 10]
    request = request_for(gemma, torch.tensor([text]), draft, tree_size=4, max_new_tokens=9)
    engine, seen = watched_engine(gemma, draft, request)
    next(steps(engine, request))
    torch.testing.assert_close(seen.d[0, :3], drafters.block_logits(gemma, draft, text), **CLOSE)


def test_a_multimodal_rotary_embedding_is_the_ordinary_one_on_text(tmp_path, target):
    name = "speculators-dflash"
    rope = json.loads((MINI_TRAINED / name / "config.json").read_text())["transformer_layer_config"]
    own = {
        "rope_parameters": rope["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    }
    draft = load_draft_model(changed(tmp_path, name, own), "cpu", "float32", quantize="none")
    torch.testing.assert_close(*compared(name, 0, next(forced_rounds(target, draft, "torch"))), **CLOSE)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("speculators-dflash", (8, False, None, 0, None)),
        ("speculators-dspark", (8, False, None, 256, None)),
        ("speculators-dflash2", (8, False, False, 0, (2, 16, 256, 16))),
    ],
)
def test_entries_that_speculators_config_leaves_out_get_its_defaults(tmp_path, name, wanted):
    path = changed(tmp_path, name, {"sliding_window": 64}) / "config.json"
    optional = ("block_size", "sample_from_anchor", "sliding_window_non_causal", "markov", "conv", "selector")
    kept = {key: x for key, x in json.loads(path.read_text()).items() if not key.startswith(optional)}
    path.write_text(json.dumps(kept))
    shape = block_network.shape_of(Checkpoint(str(path.parent)))
    assert (shape.block_size, shape.from_anchor, shape.causal, shape.markov_rank, shape.selector) == wanted


@pytest.mark.parametrize("window", [None, 1, 3, 7])
def test_eagle_with_a_sliding_window(tmp_path, target, backend, window):
    """With no window, these are the recorded logits too, which checks `eagle_logits`."""
    sliding = {"layer_types": ["sliding_attention"], "sliding_window": window}
    draft = load_draft_model(
        changed(tmp_path, "speculators-eagle3", sliding), "cpu", "float32", quantize="none"
    )
    for each, rows in zip(ROUNDS, forced_rounds(target, draft, backend), strict=True):
        for path, row in rows.items():
            expected = eagle_logits(target, draft, each["text"], path, window)
            torch.testing.assert_close(row[draft.model.token_ids], expected, **CLOSE)


def pickled(folder, change=dict, name="eagle3"):
    weights = changed(folder, name) / "model.safetensors"
    torch.save(change(load_file(weights)), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    return weights.parent


@pytest.mark.parametrize("quantize", ["none", pytest.param("int4", marks=native)])
@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_one_with_only_a_pickle_loads(tmp_path, name, quantize):
    drafts = (
        drafter(name, quantize=quantize),
        load_draft_model(pickled(tmp_path, name=name), "cpu", "float32", quantize=quantize),
    )
    tensors = ({**dict(each.named_parameters()), **dict(each.named_buffers())} for each in drafts)
    torch.testing.assert_close(*tensors, atol=0, rtol=0)


@pytest.mark.parametrize("fault", ["code", "nested", "truncated"])
def test_a_pickle_must_hold_only_tensors_and_none_of_it_runs(tmp_path, fault):
    class Sign:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    extra = {"code": {"x": Sign()}, "nested": {"optimiser": {}}, "truncated": {}}[fault]
    file = pickled(tmp_path, lambda tensors: tensors | extra) / "pytorch_model.bin"
    if fault == "truncated":
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin of .* is damaged"):
        load_draft_model(file.parent, "cpu")
    assert not (tmp_path / "ran").exists()


def test_eagles_layers_are_counted_as_each_layout_counts_them(tmp_path):
    name = "eagle_aux_hidden_state_layer_ids"
    assert drafter("eagle3").model.target_layers(36) == (1, 17, 32)  # hidden_states 2, 18 and 33
    specforges = changed(
        tmp_path / "a", "eagle3", {name: [1, 2, 4]}, architectures=["LlamaForCausalLMEagle3"]
    )
    vllms = changed(tmp_path / "b", "eagle3", **{name: [2, 3, 5]})
    assert [load_draft_model(each).model.target_layers(6) for each in (specforges, vllms)] == [(1, 2, 4)] * 2


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("dspark", {"markov_rank": 4}, "misshapen are markov_head"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "model_type='qwen3'"),
        ("dspark-gemma4", {"enable_moe_block": True}, "enable_moe_block=True"),
        ("dspark-gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers=1"),
        ("dspark-gemma4", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types="),
        ("dflash-capped", {"final_logit_softcapping": "30"}, "final_logit_softcapping must be"),
        ("speculators-dflash", {"own": {"final_logit_softcapping": 30}}, "final_logit_softcapping=30"),
        ("eagle3-deepspec", {"architectures": ["Gemma4Eagle3Model"]}, "Gemma4Eagle3Model"),
        ("dspark-specforge", {"own": {"projector_type": "domino"}}, "projector_type='domino'"),
        ("dflash-sliding", {"sliding_window": 3}, "sliding_window must be an integer of at least 5"),
        ("dflash2", {"own": {"attention_mode": "mla"}}, "attention_mode='mla'"),
        ("dflash2", {"own": {"conv_group_size": 7}}, "conv_group_size must divide"),
        ("dflash2", {"own": {"selector_rank": None}}, "selector_rank must be"),
        ("speculators-dflash", {"speculators_model_type": "peagle"}, "speculators_model_type is 'peagle'"),
        ("speculators-dflash", {"transformer_layer_config": None}, "transformer_layer_config"),
        ("speculators-dflash", {"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids"),
        ("speculators-dflash", {"target_hidden_size": 128}, "target_hidden_size=128"),
        ("speculators-dflash", {"gated_attention": True}, "gated_attention=True"),
        ("speculators-eagle3", {"own": {"num_hidden_layers": 2}}, "num_hidden_layers=2"),
        ("speculators-eagle3", {"own": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("speculators-eagle3", {"own": {"layer_types": ["linear_attention"]}}, "linear_attention"),
        ("eagle3", {"use_sliding_window": True, "sliding_window": 0}, "sliding_window must be"),
        ("speculators-eagle3", {"norm_before_fc": False}, "no place for input_norm.weight"),
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, "architecture PEagleDraftModel"),
        ("eagle3", {"norm_output": True}, "norm_output=True"),
        ("eagle3", {"own": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ("eagle3", {"rope_scaling": {"type": "mrope"}}, "rope_type='mrope'"),
        ("eagle3", {"draft_vocab_size": "many"}, "draft_vocab_size"),
    ],
    ids=str,
)
def test_other_arithmetic_and_damage_are_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(ValueError, match=cause):
        load_draft_model(changed(tmp_path, name, **changes))


@pytest.mark.parametrize("quantize", ["none", "fp8"])
@pytest.mark.parametrize(
    ("tensor", "edit", "cause"),
    [
        ("d2t", None, "needs a d2t of 96 integers"),
        ("d2t", lambda x: x + 300, "96 different tokens below 304"),
        ("d2t", torch.zeros_like, "other tokens than t2d marks"),
        ("lm_head.weight", None, "missing or misshapen are lm_head.weight"),
        ("fc.weight", lambda x: x / 0, "NaN or infinity in fc.weight"),
    ],
)
def test_damaged_tensors_are_refused_by_name(tmp_path, tensor, edit, cause, quantize):
    def damage(tensors):
        old = tensors.pop(tensor)
        return tensors | ({tensor: edit(old)} if edit else {})

    edit_weights(folder := changed(tmp_path, "eagle3"), damage)
    with pytest.raises(ValueError, match=cause):
        load_draft_model(folder, "cpu", quantize=quantize)


def test_what_has_no_meaning_for_them_is_refused(tmp_path, target):
    for name in ("dspark", "dflash2", "eagle3"):
        with pytest.raises(ValueError, match="drafts no windows"):
            drafter(name).options(tree_size=0)
    for name in ("dspark", "eagle3", "speculators-dflash"):
        with pytest.raises(ValueError, match="swapped"):
            load_with_tokenizer(MINI_TRAINED / name)
    last = changed(tmp_path, "speculators-dflash", aux_hidden_state_layer_ids=[2, 6])
    with pytest.raises(ValueError, match="reads layer 5 before any norm"):
        load_draft_model(last, "cpu").check(target)


def test_transformers_gets_none_of_them_and_the_doctor_names_each(target):
    for name in KINDS:
        assert not any(
            "assisted" in each.label for each in Decoding(target, None, drafter(name)).methods([BRIDGE])
        )
    for name, kind, lacking in [("speculators-dspark", "dspark", 197), ("eagle3-deepspec", "eagle3", 0)]:
        lines = dict(
            describe(str(MINI_TRAINED / name), str(MINI_DFLASH / "target"), target.device, None, False)[0]
        )
        assert lines["drafter"].startswith(kind) and f"lacks {lacking} of" in lines["tokens"]
