"""Checkpoints that are stored quantised. `record_stored.py` made them, and recorded their logits."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from poebridge_fast import fast_generate, load_draft_model, load_target, toy
from poebridge_fast.models import memory
from poebridge_fast.models.checkpoints import stored_weights
from poebridge_fast.models.checkpoints.checkpoint import Checkpoint
from poebridge_fast.models.checkpoints.quantization_config import OtherLayoutError, layout_of
from poebridge_fast.models.fallback import route
from poebridge_fast.models.weights import modules, quantized
from poebridge_fast.models.weights.formats import AFFINE4_32, AFFINE4_128, E4M3_128, FP8
from poebridge_fast.selfcheck.pair import describe

from ..checkpoints import edit_json, edit_weights, saved_with_tokenizer, shard
from ..factory import FULL_VOCAB, tiny_target
from .record_stored import IDS, RECIPES, STORED

LOGITS = load_file(STORED / "logits.safetensors")
TOKENIZER = transformers.AutoTokenizer.from_pretrained(toy.TARGET)
CPU = torch.device("cpu")
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


@pytest.fixture
def stored(tmp_path):
    """A copy to change, with a tokenizer. `changes` go into its quantization_config."""

    def copy(name, weights=None, **changes):
        folder = shutil.copytree(STORED / name, tmp_path / name, copy_function=shutil.copyfile)
        TOKENIZER.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        for group in config.get("config_groups", {}).values():
            group["weights"] |= weights or {}
            group |= {key: value for key, value in changes.items() if key in group}
        edit_json(folder / "config.json", quantization_config=config | changes)
        return folder

    return copy


@pytest.fixture
def keeps_fp8(monkeypatch):
    """As on a GPU that has an FP8 matmul."""
    monkeypatch.setattr(stored_weights, "is_widened", lambda form, device: False)


def formats(model):
    return {m.format for m in model.modules() if isinstance(m, modules.QuantizedModule)}


def assert_holds(model, name):
    """Its weights, in transformers' own modules, give the recorded logits."""
    stock = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    weights = {key.removeprefix("."): x for key, x in modules.float_weights(model)}
    stock.load_state_dict(weights)
    torch.testing.assert_close(stock(IDS).logits[0], LOGITS[name], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", RECIPES)
def test_it_gives_transformers_logits_on_the_fast_path(stored, monkeypatch, name):
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", 600)
    shard(folder := stored(name))
    model = load_target(folder, "cpu", "float32")
    assert_holds(model, name)
    assert route.read(model).route.own_forward is None
    assert bool(formats(model)) != name.startswith("fp8")
    settings = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True}
    found = fast_generate(model, IDS, output_scores=True, **settings)
    # The native kernels round a matmul's input to 16 bits.
    torch.testing.assert_close(found.scores[0][0], LOGITS[name][-1], rtol=0, atol=1e-3)
    assert torch.equal(found.sequences, model.generate(IDS, **settings).sequences)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("awq-64-partly", {AFFINE4_32}),
        ("w4a16", {AFFINE4_32, AFFINE4_128}),
        ("w4a16-channel-partly", {AFFINE4_128}),
    ],
)
def test_a_group_gets_the_smallest_format_that_holds_it_and_the_model_its_own_dtype(stored, name, wanted):
    model = load_target(stored(name), "cpu")
    assert formats(model) == wanted
    assert model.dtype == (torch.float16 if "awq" in name else torch.bfloat16)


def without_scale(module):
    """Leaves this module of an FP8 checkpoint plain."""

    def change(tensors):
        weight = tensors[f"{module}.weight"].float() * tensors.pop(f"{module}.weight_scale").float()
        return tensors | {f"{module}.weight": weight}

    return change


@pytest.mark.parametrize(
    ("name", "changes", "plain", "wanted"),
    [
        ("fp8-blocks", {}, None, E4M3_128),
        ("fp8-tensor", {}, None, FP8),
        ("fp8-channel", {}, None, FP8),
        ("fp8-channel", {"quant_method": "fbgemm_fp8"}, None, FP8),
        ("fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}, None, FP8),
        ("fp8-channel", {"input_activations": None}, None, E4M3_128),
        ("fp8-channel", {"ignore": [Q, "lm_head"]}, Q, FP8),
    ],
)
def test_fp8_is_held_as_it_is_stored(stored, keeps_fp8, monkeypatch, name, changes, plain, wanted):
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", 600)
    folder = stored(name, **changes)
    if plain:
        edit_weights(folder, without_scale(plain))
    model = load_target(folder, "cpu", "float32")
    assert formats(model) == {wanted} and route.read(model).route.own_forward is None
    assert_holds(model, name)
    if wanted is E4M3_128:  # it rounds no input
        torch.testing.assert_close(model(IDS).logits[0], LOGITS[name], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["awq", "w4a16-channel-partly"])
def test_it_can_be_a_drafter_and_be_converted(stored, name):
    folder = stored(name)
    target, draft = load_target(folder, "cpu", "float32"), load_draft_model(folder, "cpu").float()
    assert formats(draft) == formats(target) and draft.reading().route.own_forward is None
    settings = {"max_new_tokens": 6, "do_sample": False}
    found = fast_generate(target, IDS, draft_model=draft, tree_size=4, **settings)
    assert torch.equal(found, target.generate(IDS, **settings))


@pytest.mark.parametrize("load", [load_target, load_draft_model])
def test_it_is_not_rounded_again(stored, load):
    with pytest.raises(ValueError, match="is quantised already"):
        load(stored("awq"), "cpu", quantize="fp8")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"version": "GEMV"}, "'gemv' version"),
        ("awq", {"version": "marlin"}, "'marlin' version"),
        ("awq", {"version": None, "format": "exllama"}, "'exllama' version"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq' version"),
        ("awq", {"bits": 3}, "3 bits"),
        ("awq", {"zero_point": False}, "without zero points"),
        ("awq", {"group_size": 16}, "groups of 16"),
        ("awq", {"group_size": "32"}, "groups of '32'"),
        ("awq", {"quant_method": "hqq"}, "'hqq'"),
        ("gptq", {"bits": 3}, "GPTQ to 3 bits"),
        ("gptq", {"bits": 8, "sym": False}, "8 bits with zero points"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' format"),
        ("gptq", {"is_marlin_format": True}, "'marlin' format"),
        ("gptq", {"pack_dtype": "int16"}, "words of 'int16'"),
        ("gptq", {"group_size": 16}, "groups of 16"),
        ("gptq", {"dynamic": {"+:.*q_proj": {"bits": 2}}}, "GPTQ to 2 bits"),
        ("awq", {"modules_to_not_convert": 3}, "malformed"),
        ("fp8-channel", {"weights": {"actorder": "group"}}, "activation order"),
        ("w4a16", {"weights": {"num_bits": 8, "symmetric": False}}, "int8"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("w4a16", {"input_activations": {"num_bits": 8, "type": "int"}}, "int4 with int8 inputs"),
        ("w4a16", {"output_activations": {"num_bits": 8}}, "output_activations"),
        ("w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "KV cache"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("w4a16", {"ignore": ["re:("]}, "malformed"),
        (
            "fp8-channel",
            {"weights": {"strategy": "group", "group_size": 32}},
            "float8 by the strategy 'group'",
        ),
        ("fp8-blocks", {"weight_block_size": [1, 32]}, "groups of 32"),
        ("fp8-blocks", {"scale_fmt": "ue8m0"}, "ue8m0"),
    ],
)
def test_other_layouts_are_named(stored, name, changes, named):
    with pytest.raises(OtherLayoutError, match=named):
        layout_of(Checkpoint(str(stored(name, **changes))))


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


def dropped(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


def with_first(value):
    def change(x):
        x.view(-1)[0] = value
        return x

    return change


@pytest.mark.parametrize(
    ("edit", "changes", "named"),
    [
        (dict, {"version": "gemv"}, "in AWQ's 'gemv' version"),
        (changed(f"{Q}.g_idx", lambda _: torch.arange(32)), {}, r"in activation order \(model.*g_idx\)"),
        (changed(f"{Q}.scales", lambda x: x.float() * (1 + 2**-22)), {}, "to 4 bits with float32 scales"),
    ],
)
def test_another_layout_is_left_to_transformers_and_refused_by_name_if_that_fails(
    stored, monkeypatch, edit, changes, named
):
    def lacks_library(*_, **__):
        raise ImportError("pip install its-library")

    edit_weights(folder := stored("awq", **changes), edit)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lacks_library)
    with pytest.raises(ValueError, match=f"is quantised {named}.*pip install its-library"):
        load_target(folder, "cpu")


def test_another_family_still_loads_through_transformers(tmp_path):
    pytest.importorskip("accelerate")
    model = tiny_target(FULL_VOCAB, "granite")
    folder = saved_with_tokenizer(tmp_path, model, "1MB")
    levels = model.get_submodule(Q).weight.data.mul_(8).to(torch.float8_e4m3fn)
    model.get_submodule(Q).weight.data = levels.float() / 8
    edit_weights(
        folder, lambda x: x | {f"{Q}.weight": levels, f"{Q}.weight_scale_inv": torch.full((1, 1), 1 / 8)}
    )
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "dequantize": True})
    torch.testing.assert_close(load_target(folder, "cpu")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("rows", "scales", "config", "error"),
    [
        (32, False, {"quant_method": "fp8"}, "missing are the scales of .*q_proj.weight"),
        (32, False, None, "q_proj.weight as integers or FP8"),
        (192, True, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "end unevenly"),
    ],
)
def test_fp8_that_transformers_would_misread_is_refused(tmp_path, rows, scales, config, error):
    folder = saved_with_tokenizer(tmp_path, tiny_target(FULL_VOCAB, "granite"), "1MB")
    tensors = {f"{Q}.weight": torch.ones(rows, 32).to(torch.float8_e4m3fn)}
    edit_weights(
        folder, lambda x: x | tensors | ({f"{Q}.weight_scale_inv": torch.ones(2, 1)} if scales else {})
    )
    edit_json(folder / "config.json", **({"quantization_config": config} if config else {}))
    with pytest.raises(ValueError, match=error):
        load_target(folder, "cpu")


def added(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("awq", added(f"{DOWN}.g_idx", torch.arange(64, dtype=torch.int32) // 32)),
        ("w4a16", added(f"{Q}.weight_g_idx", torch.full((32,), -1, dtype=torch.int32))),
        ("w4a16", added(f"{Q}.weight_zero_point", torch.zeros(32, 1, dtype=torch.int8))),
        ("w4a16", added(f"{Q}.weight_zero_point", torch.full((4, 1), 0x88888888).int())),
        ("fp8-channel", added(f"{Q}.weight_zero_point", torch.zeros(32, 1).to(torch.float8_e4m3fn))),
        ("fp8-tensor", added(f"{Q}.input_zero_point", torch.zeros(1))),
        ("fp8-tensor", added("model.layers.0.self_attn.k_scale", torch.ones(1))),
        ("fp8-channel", added("lm_head.weight_scale", torch.ones(48, 1))),
        ("w4a16", added("lm_head.weight_scale", torch.ones(48, 1))),
    ],
)
def test_a_redundant_tensor_leaves_it_on_the_fast_path(stored, name, edit):
    edit_weights(folder := stored(name), edit)
    model = load_target(folder, "cpu", "float32")
    assert route.read(model).route.own_forward is None
    assert_holds(model, name)


def test_a_quantised_copy_of_a_tied_embedding_is_the_head(stored):
    edit_json((folder := stored("fp8-channel", ignore=[])) / "config.json", tie_word_embeddings=True)
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].float()
    levels = (8 * embedding).to(torch.float8_e4m3fn)
    head = {"lm_head.weight": levels, "lm_head.weight_scale": torch.full((len(levels), 1), 1 / 8)}
    edit_weights(folder, lambda tensors: tensors | head)
    model = load_target(folder, "cpu", "float32")
    assert route.read(model).route.own_forward is None
    assert torch.equal(model.lm_head.weight, levels.float() / 8)
    assert torch.equal(model.model.embed_tokens.weight, embedding)


def test_a_rows_scales_may_be_stored_flat(stored):
    edit_weights(folder := stored("fp8-channel"), changed(f"{Q}.weight_scale", torch.flatten))
    assert_holds(load_target(folder, "cpu", "float32"), "fp8-channel")


def test_float32_scales_that_lose_nothing_are_kept(stored):
    edit_weights(folder := stored("awq"), changed(f"{Q}.scales", torch.Tensor.float))
    assert_holds(load_target(folder, "cpu", "float32"), "awq")


@pytest.mark.parametrize(
    ("name", "edit", "error"),
    [
        ("awq", dropped(f"{Q}.qzeros"), "missing or misshapen are .*q_proj.qzeros$"),
        ("awq", dropped(f"{Q}.qweight"), "missing or misshapen are .*q_proj.qweight$"),
        ("awq", dropped(f"{Q}.bias"), "missing or misshapen are .*q_proj.bias$"),
        ("awq", changed(f"{DOWN}.scales", lambda x: x[:1]), "misshapen are .*down_proj.scales$"),
        ("awq", changed(f"{Q}.qweight", torch.Tensor.float), "misshapen are .*q_proj.qweight$"),
        ("awq", changed(f"{Q}.scales", with_first(math.nan)), "NaN or infinity in .*q_proj.scales$"),
        ("awq", changed(f"{Q}.weight", lambda _: torch.ones(64, 32)), "no place for .*q_proj.weight$"),
        ("awq", changed("lm_head.weight", torch.Tensor.char), "misshapen are lm_head.weight$"),
        ("w4a16", changed(f"{Q}.weight_zero_point", lambda _: torch.ones(4, 1).int()), "no place for"),
        ("w4a16-channel-partly", dropped(f"{Q}.weight_zero_point"), "missing .*weight_zero_point$"),
        ("fp8-blocks", dropped(f"{Q}.weight_scale_inv"), "missing .*q_proj.weight_scale_inv$"),
        ("fp8-blocks", changed(f"{Q}.weight", with_first(math.nan)), "NaN or infinity in .*q_proj.weight$"),
        ("fp8-channel", changed(f"{Q}.weight_scale", with_first(math.inf)), "infinity in .*weight_scale$"),
        ("fp8-channel", changed(f"{Q}.weight_scale", with_first(1e4)), "float16, has NaN or infinity in"),
    ],
)
def test_damage_is_named(stored, name, edit, error):
    edit_weights(folder := stored(name), edit)
    with pytest.raises(ValueError, match=error):
        load_target(folder, "cpu", "float16")


@pytest.mark.parametrize("tensor", ["qweight", "scales", "qzeros"])
def test_a_tensor_of_zeros_brings_a_warning(stored, tensor):
    edit_weights(folder := stored("awq"), changed(f"{Q}.{tensor}", torch.zeros_like))
    with pytest.warns(UserWarning, match=f"only zeros in {Q}.{tensor}"):
        load_target(folder, "cpu")


@pytest.mark.parametrize(
    "name",
    ["awq-64-partly", "gptq-ordered", "w4a16", "w4a16-channel-partly", "w4a16-image-text", "fp8-blocks"],
)
def test_its_size_and_route_are_known_from_its_config(stored, name):
    model = load_target(folder := stored(name), "cpu")
    (folder / "model.safetensors").unlink()
    for is_drafter in (False, True):
        size = memory.measure(str(folder), is_drafter)
        assert size.weight_bytes("cpu", None, None) == sum(p.nbytes for p in model.parameters())
    lines, fits = describe(None, str(folder), CPU, "auto", False)
    assert fits and lines[1] == ("", "the built-in decoder")
    assert f"{modules.parameter_count(model):,} parameters" in lines[0][1]
    assert all(form.name in lines[-1][1] for form in formats(model))
