"""`load_target(quantize=...)`, and the drafters' default on a CPU."""

import copy
import importlib.util
import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from poebridge_fast import backends, fast_generate, load_draft_model, load_target, toy
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine.sequence import Workload
from poebridge_fast.host.planning import plan
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.fallback import route
from poebridge_fast.models.families import borrowing
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary
from poebridge_fast.models.weights import modules, packing, quantized
from poebridge_fast.models.weights.formats import QUANTIZED
from poebridge_fast.models.weights.stacked import stack_experts
from poebridge_fast.toy.problems import chat_prompt

from .. import drafters, engines, factory, machines
from ..checkpoints import edit_json, saved_with_tokenizer
from . import published

pytestmark = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")
ERRORS = {"int8": 0.01, "int4": 0.12, "fp8": 0.04}  # a weight's, as a share of its norm


def formats_of(model):
    return {m.format.name for m in model.modules() if isinstance(m, modules.QuantizedModule)}


@pytest.mark.parametrize(  # FP8 does not take that Qwen3's heads of 24
    ("how", "family"),
    [pair for pair in itertools.product(QUANTIZED, factory.FAMILIES) if pair != ("fp8", "qwen3")],
)
def test_loading_in_pieces_equals_rounding_the_loaded_model(monkeypatch, tmp_path, how, family):
    full = published.model_of(family)
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", 600)
    model = load_target(saved_with_tokenizer(tmp_path, full), "cpu", quantize=how)
    monkeypatch.undo()
    stack_experts(full)
    wanted = dict(full.named_parameters(remove_duplicate=False))
    for name, weight in modules.float_weights(model):
        assert (weight - wanted[name]).norm() <= ERRORS[how] * wanted[name].norm(), name
    assert modules.parameter_count(model) == full.num_parameters()
    quantized.quantize(full, QUANTIZED[how], torch.device("cpu"))
    ids = factory.random_prompts(9)["input_ids"]
    assert torch.equal(model(ids).logits, full(ids).logits)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert route.read(model).route.own_forward is None


@pytest.mark.parametrize("how", QUANTIZED)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_its_own_generate_is_the_oracle(how, dtype):
    """Token for token in int8 with float32. The others round activations coarsely, so near ties can part."""
    model, tokenizer = load_with_tokenizer(toy.TARGET, "cpu", dtype, quantize=how)
    assert model.dtype == (torch.float32 if dtype else torch.bfloat16) and how in formats_of(model)
    assert model.generation_config.to_dict() == load_target(toy.TARGET, "cpu").generation_config.to_dict()
    ids = torch.tensor([tokenizer.encode(chat_prompt(toy.EXAMPLE))])
    arguments, draft = {"do_sample": False, "max_new_tokens": 80}, load_draft_model(toy.BLOCK_DRAFT, "cpu")
    wanted = model.generate(ids, **arguments)
    found = fast_generate(
        model, ids, draft_model=draft, output_logits=True, return_dict_in_generate=True, **arguments
    )
    assert torch.equal(found.sequences, wanted) or (how, dtype) != ("int8", "float32")
    own = model(found.sequences[:, :-1]).logits[0, ids.shape[1] - 1 :]
    assert (torch.cat(found.logits) - own).norm() < 0.05 * own.norm()
    unrounded = autoregressive_generate(copy.deepcopy(model), ids, backend="torch", **arguments)
    assert all("\\boxed{8}" in tokenizer.decode(each[0]) for each in (wanted, found.sequences, unrounded))


def test_off_the_cpu_a_drafter_stays_quantised_and_merged():
    moved = load_draft_model(toy.BLOCK_DRAFT, "cpu").to("meta")
    assert formats_of(moved) == {"int4", "int8"}
    assert len(borrowing.borrow_body(moved.model, None).layers[0].mixer.inputs.linears) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["int8", "int4"])
@pytest.mark.parametrize(("load", "name"), [(load_target, toy.TARGET), (load_draft_model, toy.BLOCK_DRAFT)])
def test_a_gpu_gets_the_same_bytes_as_the_cpu(device, load, name, how):
    here, there = (load(name, each, quantize=how).parameters() for each in ("cpu", device))
    assert all(b.is_cuda and torch.equal(a, b.cpu()) for a, b in zip(here, there, strict=True))


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("how", ["int8", "int4"])
@torch.no_grad()
def test_a_round_on_the_triton_kernels_gives_the_logits_of_the_rounded_weights(device, how):
    target = factory.full_target(device=device, layers=1)
    draft, prompt = drafters.tiny_block(target).to(device), factory.random_prompts(7, device=device)
    plain_target, plain_draft = copy.deepcopy(target), copy.deepcopy(draft)
    for model, plain in ((target, plain_target), (draft.model, plain_draft.model)):
        quantized.quantize(model, QUANTIZED[how], device)
        packing.pack(model)
        for name, weight in modules.float_weights(model):
            plain.get_parameter(name).copy_(weight)
    options = {"backend": "triton", "tree_size": 2, "max_new_tokens": 2, "verify_window_size": 1}
    request = engines.request_for(target, draft=draft, **prompt, **options)
    engine, seen = engines.watched_engine(target, draft, request)
    next(engines.steps(engine, request))
    ids, close = prompt["input_ids"], {"atol": 1e-4, "rtol": 1e-4}
    found = fast_generate(
        target, **prompt, backend="triton", max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(found.logits[0], plain_target(ids).logits[:, -1], **close)
    torch.testing.assert_close(
        seen.d[0, 0], drafters.block_logits(plain_target, plain_draft, ids[0])[0], **close
    )


@pytest.mark.parametrize(("how", "rows"), [(None, 64), ("fp8", 64), ("int8", 64), ("int4", 32)])
def test_the_default_tree_on_a_gpu_follows_the_targets_format(how, rows):
    target, gpu = factory.full_target(), torch.device("cuda")
    draft = drafters.tiny_block(target)
    if how:
        quantized.quantize(target, QUANTIZED[how], target.device)
    pair = Pair(target, draft, Vocabulary.of(target, None), frozenset())
    pair.device = gpu
    alone, four = (
        plan(pair, draft, Workload(draft.options(gpu), slots, 1, 1, 1)).workload.options for slots in (1, 4)
    )
    assert (alone.tree_size, four.tree_size) == (rows, {"int8": 16, "int4": 8}.get(how, 32))


def test_only_a_causal_or_block_drafter_is_quantised_unasked(tmp_path, monkeypatch):
    assert not formats_of(load_target(toy.TARGET, "cpu")) and not formats_of(
        load_draft_model(toy.DRAFT, "cpu")
    )
    for name in (toy.BLOCK_DRAFT, toy.TARGET):
        assert formats_of(draft := load_draft_model(name, "cpu")) == {"int4", "int8"}
        assert len(borrowing.borrow_body(draft.model.base_model, None).layers[0].mixer.inputs.linears) == 1
        assert not formats_of(load_draft_model(name, "cpu", quantize="none"))
    assert not formats_of(
        load_draft_model(saved_with_tokenizer(tmp_path, factory.tiny_target(200, "gpt2")), "cpu")
    )
    monkeypatch.setattr(backends, "has_native", lambda: False)
    assert not formats_of(load_draft_model(toy.BLOCK_DRAFT, "cpu"))


def test_refusals_name_their_cause(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"quantize='int4' does not take .* is a gpt2. It takes a Llama"):
        load_target(
            saved_with_tokenizer(tmp_path / "gpt2", factory.tiny_target(200, "gpt2")), "cpu", quantize="int4"
        )
    with pytest.raises(TypeError, match="a hub name or a folder, not a Qwen2ForCausalLM"):
        load_target(factory.tiny_target(), quantize="int8")
    with pytest.raises(ValueError, match="cannot be saved"):
        load_draft_model(toy.DRAFT, "cpu", quantize="int8").model.save_pretrained(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.safetensors"))
    monkeypatch.setattr(backends, "has_native", lambda: False)
    with pytest.raises(ValueError, match="needs the native CPU kernels; install this package again"):
        load_target("no/such-model", "cpu", quantize="int8")
    machines.with_gpus(monkeypatch, [12])
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="quantize='int4' needs the triton package on a GPU"):
        load_target("no/such-model", quantize="int4")


UP, NORM, EMBEDDING = "model.layers.0.mlp.up_proj.weight", "model.norm.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: t.pop(UP), "missing or misshapen are model.layers.0.mlp.up_proj"),
        (lambda t: t.update({NORM: t[NORM][:-1]}), "missing or misshapen are model.norm"),
        (lambda t: t.update(extra=t[NORM].clone()), "no place for extra"),
        (lambda t: t.update({"norm.weight": t[NORM].clone()}), "stores norm.weight twice"),
        (lambda t: t.update({"lm_head.weight": t[EMBEDDING] + 1}), "ties lm_head.weight to model.embed"),
        (lambda t: t[UP][-1].fill_(torch.nan), "NaN or infinity in model.layers.0.mlp.up_proj"),
        (lambda t: t[NORM].fill_(torch.inf), "NaN or infinity in model.norm"),
    ],
)
def test_a_damaged_checkpoint_is_refused_as_it_is_unquantised(tmp_path, damage, cause):
    shutil.copytree(toy.TARGET, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings="ties" in cause)
    damage(tensors := {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()})
    save_file(tensors, tmp_path / "model.safetensors")
    for how in (None, "int4"):
        with pytest.raises(ValueError, match=cause):
            load_target(tmp_path, "cpu", quantize=how)


def test_a_checkpoint_without_its_prefix_or_its_dtype_loads(tmp_path):
    shutil.copytree(toy.TARGET, tmp_path, dirs_exist_ok=True)
    tensors = {
        name.removeprefix("model."): t.half() for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "dtype" not in k}))
    assert (
        load_target(tmp_path, "cpu", quantize="int8").dtype
        == load_target(tmp_path, "cpu").dtype
        == torch.float16
    )
