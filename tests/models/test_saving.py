"""`save_pretrained` on a quantised model, and reading that back."""

import copy
import gc
import json
import pickle
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file

from poebridge_fast import backends, fast_generate, load_draft_model, load_target, toy
from poebridge_fast.models import memory
from poebridge_fast.models.checkpoints import stored_weights
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.fallback import route
from poebridge_fast.models.weights import quantized
from poebridge_fast.models.weights.formats import Packed
from poebridge_fast.models.weights.modules import QuantizedModule, float_weights
from poebridge_kernels.packed import Format

from .. import factory
from ..checkpoints import edit_weights, saved_with_tokenizer
from . import gptq, published, test_stored_experts
from .record_stored import RECIPES
from .test_hub import cached  # noqa: F401
from .test_stored import stored  # noqa: F401
from .test_stored_experts import IDS

pytestmark = [
    pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels"),
    pytest.mark.filterwarnings("ignore:.*no multiple of its groups"),
]
WHOLE_GROUPS = {"intermediate_size": 64, "head_dim": 32, "hidden_size": 64}


def formats(model):
    return {name: m.format for name, m in model.named_modules() if isinstance(m, QuantizedModule)}


def assert_same(found, wanted):
    assert formats(found) == formats(wanted) and found.dtype == wanted.dtype
    for listed in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = dict(listed(found)), dict(listed(wanted))  # one name for a tensor that is tied
        assert ours.keys() == theirs.keys()
        assert not [name for name, x in ours.items() if not torch.equal(x, theirs[name])]
    assert route.read(found).route.own_forward is None
    assert torch.equal(found(IDS).logits, wanted(IDS).logits)


def saved_and_loaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    assert_same(again := load_target(folder, "cpu"), model)
    return again


def source_of(folder, family, dtype=torch.bfloat16, **settings):
    text = published.model_of(family, dtype, **settings)
    return published.saved(folder, *published.tensors_of(text))


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("how", "family"),
    [
        *(("int4", family) for family in factory.FAMILIES),
        *(
            (how, family)
            for how in ("int8", "fp8")
            for family in ("llama", "qwen3_5_moe_text", "gemma4_text")
        ),
    ],
)
@pytest.mark.filterwarnings("error:the multi-token head")
def test_every_family_comes_back_with_the_same_bits(tmp_path, monkeypatch, how, family):
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", 600)
    model = load_target(source_of(tmp_path / "source", family), "cpu", quantize=how)
    again = saved_and_loaded(model, tmp_path / "out", max_shard_size="20KB")
    assert how in {form.name for form in formats(again).values()}
    if how != "fp8":
        size = memory.measure(str(tmp_path / "out"), False).weight_bytes("cpu", None, None)
        assert size == sum(p.nbytes for p in again.parameters())


def test_the_folder_is_complete_and_serves_as_a_target_and_a_drafter(tmp_path):
    model, tokenizer = load_with_tokenizer(toy.TARGET, "cpu", quantize="int4")
    model.generation_config.update(do_sample=False, temperature=0.7)  # which transformers would not save
    model.save_pretrained(tmp_path, max_shard_size=200_000, safe_serialization=True)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 1
    assert all(files[name] == file for file in set(files.values()) for name in load_file(tmp_path / file))
    again, own = load_with_tokenizer(tmp_path, "cpu")
    assert own.chat_template == tokenizer.chat_template and own.get_vocab() == tokenizer.get_vocab()
    assert again.generation_config.to_dict() == model.generation_config.to_dict()
    assert "base_model_name_or_path" not in settings_in(tmp_path)
    assert_same((draft := load_draft_model(tmp_path, "cpu")).model, model)
    settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    found = fast_generate(again, IDS, draft_model=draft, tree_size=4, **settings)
    assert torch.equal(torch.cat(found.logits), torch.cat(fast_generate(model, IDS, **settings).logits))


@pytest.mark.parametrize("name", [name for name in RECIPES if "ordered" not in name])
def test_a_checkpoint_that_was_stored_quantised_keeps_its_levels(stored, tmp_path, monkeypatch, name):  # noqa: F811
    monkeypatch.setattr(stored_weights, "is_widened", lambda form, device: False)
    saved_and_loaded(load_target(stored(name), "cpu"), tmp_path / "out")


@pytest.mark.parametrize(
    "make",
    [
        lambda to: gptq.stored(to, desc_act=False, group_size=128, chosen=r"(_proj|lm_head)\.weight"),
        lambda to: test_stored_experts.stored(to, "qwen3_moe", "awq", floats=r"experts.*down_proj|layers\.0"),
        lambda to: test_stored_experts.stored(to, "qwen3_5_moe_text", "blocks"),  # a CPU widens it
    ],
)
def test_so_do_gptq_and_experts_beside_floats(tmp_path, make):
    make(tmp_path / "source")
    saved_and_loaded(load_target(tmp_path / "source", "cpu"), tmp_path / "out")


def test_the_folder_of_the_first_release_opens(tmp_path):
    """`mini-saved` is the layout's record: it must never be written again."""
    folder = shutil.copytree(factory.ROOT / "tests" / "data" / "mini-saved", tmp_path / "saved")
    model, wanted = load_target(folder, "cpu", "float32"), load_file(folder / "expected.safetensors")
    found = {name: form.name for name, form in formats(model).items()}
    in_int8 = {"model.embed_tokens", "model.layers.1.mlp.down_proj", "lm_head"}
    assert len(found) == 16 and found == {name: "int8" if name in in_int8 else "int4" for name in found}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    weights = dict(float_weights(model))
    assert all(torch.equal(weights[name], x) for name, x in wanted.items() if name != "logits")
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    logits = fast_generate(model, IDS, backend="torch", do_sample=False, **settings).logits[0]
    torch.testing.assert_close(logits, wanted["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("how", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "qwen3_moe", "qwen3_5_text"])
@torch.no_grad()
def test_transformers_reads_it_with_compressed_tensors(tmp_path, family, how):
    """It rounds each weight to its scale's bfloat16, and our embedding is stored so."""
    pytest.importorskip("compressed_tensors")
    sizes = WHOLE_GROUPS | ({"moe_intermediate_size": 32} if "moe" in family else {})
    model = load_target(source_of(tmp_path / "source", family, **sizes), "cpu", quantize=how)
    model.save_pretrained(tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    theirs(IDS)  # which unpacks it
    found = dict(theirs.named_parameters(remove_duplicate=False))
    for name, wanted in float_weights(model):
        own = found.get(name, found.get(name.removesuffix(".weight")))  # experts
        torch.testing.assert_close(own.flatten().bfloat16(), wanted.flatten().bfloat16(), msg=name)


def test_without_its_scales_an_embedding_loads_as_it_is_stored(tmp_path):
    (model := load_target(toy.TARGET, "cpu", quantize="int4")).save_pretrained(tmp_path)
    (tmp_path / "embeddings.scales").unlink()
    wanted = dict(float_weights(model))["model.embed_tokens.weight"].bfloat16()
    assert torch.equal(load_target(tmp_path, "cpu").model.embed_tokens.weight.bfloat16(), wanted)


def test_a_hub_name_is_recorded_and_handed_on(tmp_path, cached):  # noqa: F811
    model = load_target("lab/model", "cpu", quantize="int8", **(hub := cached(toy.TARGET)))
    assert hub["token"].encode() not in pickle.dumps(model)
    saved_and_loaded(model, tmp_path / "first").save_pretrained(tmp_path / "second")
    assert {settings_in(tmp_path / x)["base_model_name_or_path"] for x in ("first", "second")} == {
        "lab/model"
    }
    weights = [(tmp_path / x / "model.safetensors").read_bytes() for x in ("first", "second")]
    assert weights[0] == weights[1]


def test_a_multi_token_head_is_copied_or_its_loss_is_named(tmp_path):
    source = source_of(tmp_path / "source", "qwen3_5_text")
    edit_weights(source, lambda x: x | {"mtp.fc.weight": torch.randn(32, 64)})
    (model := load_target(source, "cpu", quantize="int4")).save_pretrained(tmp_path / "out")
    before, after = (load_file(x / "model.safetensors") for x in (source, tmp_path / "out"))
    head = [name for name in before if name.startswith("mtp.")]
    assert len(head) == 2 and all(torch.equal(before[name], after[name]) for name in head)
    edit_weights(source, lambda x: x | {"mtp.fc.weight": torch.ones(32, 64).to(torch.float8_e4m3fn)})
    with pytest.warns(UserWarning, match="head .* is not saved, since it is stored quantised"):
        model.save_pretrained(tmp_path / "quantised")
    (source / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="head .* is not saved, since its file can no longer be read"):
        model.save_pretrained(tmp_path / "lost")


def test_a_copy_saves_itself_and_no_cycle_keeps_the_weights(tmp_path):
    model = load_target(toy.TARGET, "cpu", quantize="int4")
    for name, other in (("copy", copy.deepcopy(model)), ("pickle", pickle.loads(pickle.dumps(model)))):
        other.model.norm.weight.data += 1
        other.generation_config = transformers.GenerationConfig(max_new_tokens=7)
        other.save_pretrained(tmp_path / name)
        again = load_target(tmp_path / name, "cpu")
        assert torch.equal(again.model.norm.weight, other.model.norm.weight)
        assert again.generation_config.max_new_tokens == 7
    load_target(toy.TARGET, "cpu", quantize="int4").save_pretrained(tmp_path / "unnamed")
    assert_same(again := load_target(tmp_path / "unnamed", "cpu"), model)
    del again
    model = load_target(tmp_path / "unnamed", "cpu")
    gc.disable()
    try:
        alive = weakref.ref(model), weakref.ref(model.model)
        del model
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_refusals_name_their_cause_and_write_nothing(tmp_path):
    source = saved_with_tokenizer(tmp_path / "source", factory.full_target())
    model, tokenizer = load_with_tokenizer(source, "cpu", quantize="int8")
    with pytest.raises(ValueError, match="holds the checkpoint that the model is read from"):
        model.save_pretrained(source, overwrite=True)
    with pytest.raises(ValueError, match="max_shard_size must be"):
        model.save_pretrained(tmp_path / "out", max_shard_size=0)
    shutil.rmtree(source)
    with pytest.raises(ValueError, match="is not found: pass it as tokenizer="):
        model.save_pretrained(tmp_path / "out")
    model.lm_head.format = Packed("q4_k", Format.AFFINE4_32)
    with pytest.raises(ValueError, match="lm_head is in q4_k, which is not written as"):
        model.save_pretrained(tmp_path / "out", tokenizer=tokenizer)
    assert not list(tmp_path.iterdir())


def test_activation_order_is_refused(tmp_path):
    gptq.stored(tmp_path / "source")
    with pytest.raises(ValueError, match="q_proj is in activation order, which is not written as"):
        load_target(tmp_path / "source", "cpu").save_pretrained(tmp_path / "out")


def test_groups_that_end_unevenly_bring_a_warning(tmp_path):
    model = load_target(source_of(tmp_path / "source", "qwen2"), "cpu", quantize="int4")
    with pytest.warns(UserWarning, match="down_proj has 48 inputs, .* other runtimes refuse or misread it"):
        model.save_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("model.embed_tokens.weight", lambda x: x[1:], "misshapen are model.embed_tokens.weight"),
        ("model.embed_tokens.weight", lambda x: x + 0.01, "embed_tokens.weight has changed since its scales"),
        (
            "model.layers.0.mlp.up_proj.weight_scale",
            lambda x: x / 0,
            "NaN or infinity in .*up_proj.weight_scale",
        ),
    ],
)
def test_damage_to_the_folder_is_named(tmp_path, name, change, error):
    load_target(toy.TARGET, "cpu", quantize="int4").save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(ValueError, match=error):
        load_target(tmp_path, "cpu")
