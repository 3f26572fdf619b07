"""A LoRA that is merged while loading, beside PEFT's own model."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from poebridge_fast import load_target, load_tokenizer
from poebridge_fast.cli.main import main
from poebridge_fast.models.fallback import route

from .. import factory
from ..checkpoints import saved_with_tokenizer
from . import published

peft = pytest.importorskip("peft")
VOCAB, TEXT = 416, torch.tensor([[5, 77, 201, 9, 140, 33]])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def base_at(folder, family="llama"):
    if family in published.FAMILIES:
        own = {"vocab_size_per_layer_input": VOCAB} if family == "gemma4_text" else {}
        model = published.model_of(family, vocab_size=VOCAB, **own)
        return published.saved(folder / "base", *published.tensors_of(model))
    model = (
        factory.tiny_target(VOCAB, family, tie_word_embeddings=True)
        if family == "gpt2"
        else factory.full_target(family, vocab_size=VOCAB)
    )
    return saved_with_tokenizer(folder / "base", model)


def trained(folder, base, edit=lambda model: None, **settings):
    """PEFT's model, with an adapter that changes every logit, and that adapter's folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    edit(model)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | settings)
    )
    for p in model.parameters():
        if p.requires_grad:
            p.data = p.data + 0.1 * torch.randn_like(p)
    model.eval().save_pretrained(folder / "adapter")
    return model, folder / "adapter"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "lora_alpha": 5}),
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"down_proj": 2},
                "alpha_pattern": {"1.self_attn.q_proj": 3},
            },
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"bias": "all"}),
        ("llama", {"lora_bias": True}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head", "v_proj"]}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("phi3", {"target_modules": ["qkv_proj"]}),
        ("qwen3_5_text", {"target_modules": ["in_proj_qkv", "o_proj"]}),
        ("granitemoe", {"target_modules": ["q_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_merged_model_is_pefts(tmp_path, family, settings):
    theirs, adapter = trained(tmp_path, base := base_at(tmp_path, family), **settings)
    wanted = theirs(TEXT).logits
    assert (load_target(base, "cpu")(TEXT).logits - wanted).abs().max() > 0.01
    for model in (load_target(base, "cpu", adapter=adapter), load_target(adapter, "cpu")):
        torch.testing.assert_close(model(TEXT).logits, wanted, atol=1e-4, rtol=0)
        assert (route.read(model).route.own_forward is None) == (family != "gpt2")


@torch.no_grad()
def test_it_is_merged_before_any_rounding_and_saves_whole(tmp_path):
    theirs, adapter = trained(tmp_path, base_at(tmp_path))
    wanted = theirs(TEXT).logits
    merged = saved_with_tokenizer(tmp_path / "merged", theirs.merge_and_unload())
    ours, rounded = (load_target(each, "cpu", quantize="int4") for each in (adapter, merged))
    for a, b in zip(ours.parameters(), rounded.parameters(), strict=True):
        assert (a != b).float().mean() < 0.01  # a sum's last bit can move a level
    again = saved_with_tokenizer(tmp_path / "again", load_target(adapter, "cpu"))
    torch.testing.assert_close(load_target(again, "cpu")(TEXT).logits, wanted, atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_adapter_brings_its_own_tokens(tmp_path):
    def grow(model):
        model.resize_token_embeddings(VOCAB + 4, mean_resizing=False)

    theirs, adapter = trained(
        tmp_path, base := base_at(tmp_path), grow, modules_to_save=["embed_tokens", "lm_head"]
    )
    (tokenizer := load_tokenizer(base)).add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    text = torch.tensor([[5, VOCAB + 2]])
    torch.testing.assert_close(
        load_target(adapter, "cpu")(text).logits, theirs(text).logits, atol=1e-4, rtol=0
    )
    assert len(load_tokenizer(base, adapter=adapter).encode("<new>")) == 1


def edited(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_tensors(adapter, change):
    file = adapter / "adapter_model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(file).items()}), file)


REFUSED = {
    "peft_type is 'IA3'": lambda x: edited(x, peft_type="IA3"),
    "alora_invocation_tokens": lambda x: edited(x, alora_invocation_tokens=[3, 4]),
    "init_lora_weights=pissa": lambda x: edited(x, init_lora_weights="pissa"),
    "layer_replication": lambda x: edited(x, layer_replication=[[0, 1], [0, 2]]),
    "use_newest": lambda x: edited(x, use_newest=True),
    "names no base": lambda x: edited(x, base_model_name_or_path=None),
    "That is the base of the adapter": lambda x: edited(x, base_model_name_or_path="./gone"),
    "do not fit": lambda x: with_tensors(x, lambda t: {k: v[:, :3].contiguous() for k, v in t.items()}),
    "for model.layers.0.mlp.down_proj do not fit": lambda x: with_tensors(
        x, lambda t: {k: v for k, v in t.items() if "0.mlp.down_proj.lora_B" not in k}
    ),
    "has no layers.7": lambda x: with_tensors(
        x, lambda t: {k.replace("s.1", "s.7"): v for k, v in t.items()}
    ),
    "NaN or infinity": lambda x: with_tensors(x, lambda t: {k: v * torch.nan for k, v in t.items()}),
    "only safetensors": lambda x: (x / "adapter_model.safetensors").rename(x / "adapter_model.bin"),
    "missing or truncated": lambda x: (x / "adapter_model.safetensors").write_bytes(b"\0" * 20),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, cause):
    _, adapter = trained(tmp_path, base_at(tmp_path))
    REFUSED[cause](adapter)
    with pytest.raises(ValueError, match=cause):
        load_target(adapter, "cpu")


def test_so_is_a_second_adapter_and_what_is_no_adapter(tmp_path):
    _, adapter = trained(tmp_path, base := base_at(tmp_path))
    with pytest.raises(ValueError, match="is an adapter itself"):
        load_target(adapter, "cpu", adapter=adapter)
    for other, cause in (
        (base, "is no adapter"),
        (base / "config.json", "only a folder that PEFT has saved"),
    ):
        with pytest.raises(ValueError, match=cause):
            load_target(base, "cpu", adapter=other)


def test_a_quantised_base_is_refused(tmp_path):
    _, adapter = trained(tmp_path, base := base_at(tmp_path))
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="is quantised already"):
        load_target(adapter, "cpu")


def test_the_commands_take_it_and_a_resumed_run_keeps_it(tmp_path, capsys):
    _, adapter = trained(tmp_path, base := base_at(tmp_path))
    (prompts := tmp_path / "in.txt").write_text("a\nb\n")

    def answers(name, *flags):
        files = ["--input", prompts, "--output", tmp_path / name, "--device", "cpu", "--max-new-tokens", 9]
        code = main(["generate", *map(str, [*files, *flags])])
        return code or [json.loads(x)["completion"] for x in (tmp_path / name).read_text().splitlines()]

    wanted = answers("a.jsonl", "--target", base, "--adapter", adapter)
    assert answers("b.jsonl", "--target", adapter) == wanted != answers("c.jsonl", "--target", base)
    for name in ("a.jsonl", "c.jsonl"):
        (tmp_path / name).write_text((tmp_path / name).read_text().splitlines(keepends=True)[0])
    assert (
        answers("c.jsonl", "--adapter", adapter, "--target", base) == 1
        and "adapter" in capsys.readouterr().err
    )
    assert answers("a.jsonl") == wanted
    assert main(["doctor", "--target", str(base), "--adapter", str(adapter), "--device", "cpu"]) == 0
