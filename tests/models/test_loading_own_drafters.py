"""Loading Qwen's multi-token head and Gemma 4's assistant, and the commands' choice of them."""

import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from poebridge_fast import backends, load_draft_model, load_target, presets, release
from poebridge_fast.host.engine_cache import kept_engines
from poebridge_fast.models import memory
from poebridge_fast.models.checkpoints.checkpoint import Checkpoint
from poebridge_fast.models.drafters.mtp_network import head_of
from poebridge_fast.models.weights.formats import PLAIN
from poebridge_fast.models.weights.modules import QuantizedLinear, float_weights, linear_of

from .. import drafters, factory
from ..checkpoints import edit_json, edit_weights
from ..cli import test_target_alone
from . import published, test_hub
from .test_architectures import assert_as_generate
from .test_own_drafters import assert_nodes

run, cached = test_target_alone.run, test_hub.cached
native = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")
REST, HEAD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
PROMPT = factory.padded([[5, 9, 2, 30, 17]])


def with_head(folder, family="qwen3_5_text", apart=False, change=dict, **settings):
    """A target and its head, saved as Qwen publishes them. The head shares a shard with the final norm."""
    model = published.model_of(family, **settings)
    draft, (config, tensors) = drafters.tiny_mtp(model), published.tensors_of(model)
    own = {f"mtp.{name}": x.clone() for name, x in draft.model.state_dict().items()}
    tensors = {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
    tensors |= change(published._apart(own) if apart else own)
    (published.saved(folder, config, tensors) / "model.safetensors").unlink()
    files = {
        name: HEAD if name.startswith(("mtp.", "model.language_model.norm")) else REST for name in tensors
    }
    for file in (REST, HEAD):
        save_file({name: x.clone() for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return model, draft


@pytest.mark.parametrize(
    ("family", "apart"), [("qwen3_5_text", False), ("qwen3_5_moe_text", False), ("qwen3_5_moe_text", True)]
)
def test_a_head_loads_from_its_own_shard_alone(tmp_path, family, apart):
    model, made = with_head(tmp_path, family, apart)
    (tmp_path / REST).unlink()
    draft = load_draft_model(tmp_path, "cpu", quantize="none")
    assert draft.kind == "mtp" and draft.for_target(model) is draft
    torch.testing.assert_close(draft.state_dict(), made.state_dict(), atol=0, rtol=0)
    assert_nodes(model, draft, lambda *x: drafters.mtp_logits(model, made, *x), "auto", rounds=range(1))


@native
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_on_a_cpu_it_is_in_int4_and_its_size_is_known_beforehand(tmp_path, family):
    model, _ = with_head(tmp_path, family)
    draft = load_draft_model(tmp_path, "cpu")
    assert draft.model.layers[0].self_attn.q_proj.format.name == "int4"
    size = memory.measure(str(tmp_path), True, str(tmp_path))
    assert size.weight_bytes("cpu", None, None) == sum(p.nbytes for p in draft.parameters())
    assert memory.CacheBudget(model, draft, memory.Rounds(64, 4, 4)).tokens([1]) > 0
    assert_as_generate(model, draft, PROMPT, 4)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def in_fp8(tensors):
    names = [name for name in tensors if name.endswith("_proj.weight")]
    scales = {f"{name}_scale_inv": torch.full((1, 1), 0.25) for name in names}
    return tensors | scales | {name: (tensors[name] * 4).to(torch.float8_e4m3fn) for name in names}


@native
def test_the_head_of_a_quantised_checkpoint_may_be_in_floats_or_quantised_too(tmp_path):
    for name, change in (("floats", dict), ("fp8", in_fp8)):
        model, made = with_head(tmp_path / name, change=change)
        edit_weights(tmp_path / name, in_fp8, REST)
        edit_weights(tmp_path / name, lambda x: x | {"lm_head.levels.weight": torch.ones(1).char()}, HEAD)
        edit_json(tmp_path / name / "config.json", quantization_config=FP8)
        draft = load_draft_model(tmp_path / name, "cpu")
        query, original = draft.model.layers[0].self_attn.q_proj, made.model.layers[0].self_attn.q_proj.weight
        if name == "floats":
            assert query.format.name == "int4"
        else:
            assert linear_of(query, draft.dtype).format is PLAIN  # a CPU widens FP8
            assert torch.equal(query.weight, (original * 4).to(torch.float8_e4m3fn).float() / 4)
        assert memory.measure(str(tmp_path / name), True).spec.kind == "mtp"
        assert_as_generate(model, draft, PROMPT, 3)


def test_beside_another_target_the_whole_model_is_a_causal_drafter(tmp_path):
    with_head(tmp_path)
    draft, larger = load_draft_model(tmp_path, "cpu"), published.model_of("qwen3_5_text", layers=4)
    assert_as_generate(larger, draft, PROMPT, 4)
    whole = draft.for_target(larger)
    assert whole.kind == "causal" and whole is draft.for_target(larger) and kept_engines(larger)
    assert draft.tokenizer.get_vocab() == whole.tokenizer.get_vocab()
    release(draft)
    assert not kept_engines(larger) and draft.bfloat16().for_target(larger).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "entry", [None, {"mtp_num_hidden_layers": 2}, {"mtp_use_dedicated_embeddings": True}]
)
def test_without_a_head_that_can_run_it_is_a_causal_drafter(tmp_path, entry):
    """transformers saves a model without its head, but keeps the head's entries in the config."""
    with_head(tmp_path, change=dict if entry else lambda _: {}, **entry or {"mtp_num_hidden_layers": 1})
    assert load_draft_model(tmp_path, "cpu", quantize="none").kind == "causal"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x | {"mtp.fc.weight": torch.ones(3, 3)}, "misshapen are fc.weight"),
        (lambda x: x | {"mtp.gate.weight": torch.ones(3)}, "no place for mtp.gate.weight"),
        (lambda x: x | {"mtp.norm.weight": x["mtp.norm.weight"] / 0}, "infinity in mtp.norm.weight"),
    ],
)
def test_a_damaged_head_is_refused_by_name(tmp_path, change, cause):
    with_head(tmp_path, change=change)
    with pytest.raises(ValueError, match=cause):
        load_draft_model(tmp_path, "cpu", quantize="none")


def test_a_head_from_the_hubs_cache_pickles_without_its_token(cached, tmp_path):
    with_head(tmp_path / "saved")
    draft = load_draft_model("lab/model", "cpu", **cached(tmp_path / "saved"))
    assert draft.kind == "mtp" and test_hub.TOKEN.encode() not in (data := pickle.dumps(draft))
    assert pickle.loads(data).for_target(published.model_of("qwen3_5_text", layers=4)).kind == "causal"


def test_of_a_single_file_on_the_hub_only_the_header_is_asked_for(monkeypatch, tmp_path):
    asked, header = [], SimpleNamespace(tensors={"mtp.norm.weight": None})
    monkeypatch.setattr(
        "huggingface_hub.parse_safetensors_file_metadata", lambda *x, **y: asked.append((x, y)) or header
    )
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5"}')
    remote = Checkpoint(str(tmp_path))
    vars(remote.files).update(name="lab/model", hub={"revision": "v1"}, has=lambda _: False)
    assert head_of(remote) is not None and asked == [(("lab/model", "model.safetensors"), {"revision": "v1"})]


def saved_assistant(folder, family="gemma4_text"):
    model = published.model_of(family)
    (made := drafters.tiny_assistant(model, family == "gemma4_text")).model.save_pretrained(folder)
    return model, made


@pytest.mark.parametrize("quantize", ["none", pytest.param(None, marks=native)])
@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_an_assistant_loads_as_it_is_or_in_int4(tmp_path, family, quantize):
    model, made = saved_assistant(tmp_path, family)
    draft = load_draft_model(tmp_path, "cpu", quantize=quantize)
    is_rounded = isinstance(draft.model.model.layers[0].mlp.up_proj, QuantizedLinear)
    assert draft.kind == "assistant" and is_rounded == (quantize is None)
    size = memory.measure(str(tmp_path), True).weight_bytes("cpu", None, quantize)
    assert size == sum(p.nbytes for p in draft.parameters())
    if is_rounded:  # natively its inputs are rounded too, so only PyTorch gives these weights' logits
        made.model.load_state_dict(dict(float_weights(draft.model)), strict=False)
        assert_as_generate(model, draft, PROMPT, 4)
    backend = "torch" if is_rounded else "auto"
    assert_nodes(
        model, draft, lambda *x: drafters.assistant_logits(model, made, *x), backend, rounds=range(1)
    )


def test_a_damaged_or_swapped_assistant_is_refused(tmp_path):
    saved_assistant(tmp_path / "a")
    with pytest.raises(ValueError, match="swapped"):
        load_target(tmp_path / "a")
    edit_json(shutil.copytree(tmp_path / "a", tmp_path / "b") / "config.json", centroid_intermediate_top_k=7)
    edit_weights(tmp_path / "a", lambda x: x | {(name := "masked_embedding.token_ordering"): x[name] // 2})
    for folder, cause in (("a", "each token once"), ("b", "centroid_intermediate_top_k=7")):
        with pytest.raises(ValueError, match=cause):
            load_draft_model(tmp_path / folder, "cpu")


def test_a_target_alone_gets_its_own_head_unless_a_known_drafter_can_be_had(run, monkeypatch, tmp_path):
    with_head(target := tmp_path / "target", vocab_size=512)
    asked = ("generate", "Hi", "--target", target, "--no-chat-template", "--max-new-tokens", 3)
    code, text, notes = run(*asked)
    assert code == 0 and "using the target's own multi-token head" in notes
    assert run(*asked, "--draft", "none")[:2] == (0, text)
    assert "--target alone takes its own multi-token head" in run("doctor", "--target", target)[1]
    assert "mtp, " in run("doctor", "--target", target, "--draft", target)[1]

    with_head(small := tmp_path / "small", vocab_size=512, layers=1, layer_types=["full_attention"])
    assert "causal, " in run("doctor", "--target", target, "--draft", small)[1]
    for known, note in ((small, f"using the drafter {small}"), (tmp_path / "gone", "own multi-token head")):
        monkeypatch.setitem(presets.KNOWN_DRAFTERS, str(target), str(known))
        code, again, notes = run(*asked)
        assert (code, again) == (0, text) and note in notes


def test_the_commands_run_an_assistant(run, tmp_path):
    model = published.model_of("gemma4_unified_text", vocab_size=512)
    drafters.tiny_assistant(model, ordered=False).model.save_pretrained(tmp_path / "draft")
    pair = ("--target", published.saved(tmp_path / "target", *published.tensors_of(model)))
    assert "assistant, " in run("doctor", *pair, "--draft", tmp_path / "draft")[1]
    asked = ("generate", "Hi", *pair, "--no-chat-template", "--max-new-tokens", 3, "--draft")
    assert run(*asked, tmp_path / "draft")[:2] == (0, run(*asked, "none")[1])
    draft = load_draft_model(tmp_path / "draft", "cpu")
    assert memory.token_bytes(draft.model, draft.spec) == 0
    assert memory.CacheBudget(model, draft, memory.Rounds(64, 4, 4)).tokens([1]) > 0
