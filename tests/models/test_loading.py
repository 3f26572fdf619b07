"""Loading drafters and targets: every supported layout, and clear errors for the rest."""

import base64
import json
import shutil
import warnings

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.auto import tokenization_auto

from poebridge_fast import devices, fast_generate, load_draft_model, load_target, toy
from poebridge_fast.cli.main import main
from poebridge_fast.models.checkpoints.checkpoint import find_tokenizer
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.fallback import route
from poebridge_fast.models.families import borrowing

from .. import hub
from ..checkpoints import copied, dllm_hub, edit_json, edit_weights, masked_lm, saved_with_tokenizer, shard
from ..factory import MINI, assert_same_as_generate, padded, shared_mini_pair, tiny_target

LOADERS = {"draft": load_draft_model, "target": load_with_tokenizer}
ROLES = pytest.mark.parametrize("role", LOADERS)


def first_draft(target, draft, prompt, masks):
    rounds = []
    fast_generate(
        target,
        **padded([prompt]),
        draft_model=draft,
        do_sample=False,
        max_new_tokens=masks,
        trace=rounds.append,
    )
    return rounds[0].candidates[0].draft


@pytest.mark.skipif(not psutil.LINUX, reason="reads the mappings as Linux lists them")
@pytest.mark.parametrize("has_room", [True, False])
def test_weights_leave_their_file_if_there_is_room(tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(devices, "host_memory", lambda: devices.HostMemory(2**40, has_room * 2**40))
    folder = shutil.copytree(MINI / "target", tmp_path / "target")
    stock = AutoModelForCausalLM.from_pretrained(MINI / "target").state_dict()
    with torch.inference_mode():
        model = load_target(folder, "cpu")
    model(torch.tensor([[5, 6]])).logits.sum().backward()
    torch.testing.assert_close(model.state_dict(), stock, rtol=0, atol=0)
    mapped = [each.path for each in psutil.Process().memory_maps()]
    assert (str(folder / "model.safetensors") in mapped) != has_room

    model.save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict()
    torch.testing.assert_close(saved, stock, rtol=0, atol=0)


def test_dream():
    target, draft, _ = shared_mini_pair()
    assert (draft.mask_id, draft.context, len(draft.tokenizer)) == (294, 2048, 295)
    assert not draft.training and draft.tokenizer.decode(draft.tokenizer("Hi é 世").input_ids) == "Hi é 世"
    shifted = draft(torch.tensor([[5, 6, 7, 294, 294, 294]]))[0, 2:5, :293]
    assert first_draft(target, draft, [5, 6, 7], 3) == shifted.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (None, torch.bfloat16),
        ("float32", torch.float32),
        ("auto", torch.bfloat16),
        ("float16", torch.float16),
        (torch.bfloat16,) * 2,
    ],
    ids=str,
)
def test_dtypes_on_a_cpu(given, found):
    assert load_draft_model(MINI / "draft", "cpu", given).dtype == found


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_dllm_hub_checkpoints_are_bidirectional_and_unshifted(tmp_path, family):
    model = dllm_hub(family, tmp_path)
    draft = load_draft_model(tmp_path, "cpu")
    ids = torch.tensor([[5, 6, 7, 294, 294, 294]])
    expected = model(ids, attention_mask=torch.zeros(1, 1, 6, 6)).logits
    assert draft.mask_id == 294 and not torch.allclose(expected, model(ids).logits, atol=1e-2)
    torch.testing.assert_close(draft(ids), expected)
    drafted = first_draft(shared_mini_pair()[0], draft, [5, 6, 7], 3)
    assert drafted == expected[0, 3:, :293].argmax(-1).tolist() != expected[0, 2:5, :293].argmax(-1).tolist()


@pytest.mark.parametrize(("family", "context"), [("bert", 22), ("roberta", 21)])
def test_a_masked_lm_is_framed_and_reads_up_to_its_last_position(tmp_path, family, context):
    model = masked_lm(family, tmp_path, "abcdefg")
    draft = load_draft_model(tmp_path, "cpu")
    assert (draft.mask_id, draft.context) == (4, context)
    expected = model(torch.tensor([[2, 5, 6, 4, 4, 3]])).logits[:, 1:-1]
    torch.testing.assert_close(draft(torch.tensor([[5, 6, 4, 4]])), expected)
    assert_same_as_generate(tiny_target(), draft, **padded([[5] * 20, [6]]), max_new_tokens=10)


@ROLES
def test_none_of_a_checkpoints_code_runs(tmp_path, role):
    folder, sign = copied(role, tmp_path), tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    for name in ("configuration_dream", "modeling_dream", "tokenization_dream", "custom_generate/generate"):
        (folder / f"{name}.py").write_text(
            f"open({str(sign)!r}, 'w').close()\nraise ImportError('old API')\n"
        )
    remote = {"AutoConfig": "configuration_dream.DreamConfig", "AutoModelForCausalLM": "modeling_dream.Dream"}
    edit_json(folder / "config.json", auto_map=remote)
    edit_json(
        folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_dream.Dream", None]}
    )
    loaded = LOADERS[role](folder, "cpu")
    target, draft, _ = shared_mini_pair()
    assert len(first_draft(*((target, loaded) if role == "draft" else (loaded[0], draft)), [5], 2)) == 2
    edit_json(folder / "config.json", model_type="needs-its-own-code")
    with pytest.raises(ValueError, match="needs-its-own-code"):
        LOADERS[role](folder, "cpu")
    assert not sign.exists()


@ROLES
@pytest.mark.parametrize("named_by", ["nothing", "config", "index"])
def test_pickled_weights_are_never_read(tmp_path, monkeypatch, role, named_by):
    folder = copied(role, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    if named_by == "config":
        edit_json(folder / "config.json", transformers_weights="pytorch_model.bin")
    elif named_by == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "pytorch_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was read"))
    with pytest.raises(ValueError, match="safetensors"):
        LOADERS[role](folder, "cpu")


def test_a_pickled_adapter_is_never_read(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    folder = copied("target", tmp_path)
    adapted = peft.get_peft_model(
        load_with_tokenizer(folder, "cpu")[0], peft.LoraConfig(task_type="CAUSAL_LM")
    )
    adapted.save_pretrained(folder, safe_serialization=False)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was read"))
    with pytest.raises(ValueError, match="safetensors"):
        load_with_tokenizer(folder, "cpu")


def test_a_sharded_checkpoint_loads_and_a_lost_shard_is_an_error(tmp_path):
    target, _, tokenizer = shared_mini_pair()
    target.save_pretrained(tmp_path, max_shard_size="300KB")
    tokenizer.save_pretrained(tmp_path)
    torch.testing.assert_close(load_with_tokenizer(tmp_path, "cpu")[0].state_dict(), target.state_dict())
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(ValueError, match="missing or truncated"):
        load_with_tokenizer(tmp_path, "cpu")


def mistral_folder(folder, **settings):
    return saved_with_tokenizer(folder, tiny_target(416, "mistral", head_dim=16, **settings), "1MB")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_mistral_config_with_layer_types_takes_the_fast_path(tmp_path, quantize):
    folder = mistral_folder(tmp_path, num_hidden_layers=2, sliding_window=3)
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    model = load_target(folder, "cpu", quantize=quantize)
    assert route.read(model).route.own_forward is None
    assert [layer.mixer.heads.window for layer in borrowing.borrow(model).layers] == [None, 3]
    assert_same_as_generate(model, None, **padded([list(range(5, 14))]), max_new_tokens=8)


def test_a_tekken_file_does_not_bring_mistral_commons_tokenizer(tmp_path, monkeypatch):
    """These patches are what installing mistral-common changes in transformers."""
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    (mistral_folder(tmp_path) / "tekken.json").write_text("{}")
    model, tokenizer = load_with_tokenizer(tmp_path, "cpu")
    for each in (tokenizer, find_tokenizer(model), load_draft_model(tmp_path, "cpu").tokenizer):
        assert each.chat_template and "<|im_end|>" in each.get_added_vocab()


def test_a_tekken_file_alone_gives_mistrals_first_and_last_tokens(tmp_path):
    tiny_target(416, "mistral").save_pretrained(tmp_path)
    pieces = [*(bytes([i]) for i in range(256)), b"hi"]
    specials = ["<unk>", "<s>", "</s>", "<pad>"]
    sizes = {"default_vocab_size": 261, "default_num_special_tokens": 4, "num_vocab_tokens": 257}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7", **sizes},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(x).decode()} for i, x in enumerate(pieces)],
        "special_tokens": [{"rank": i, "token_str": x, "is_control": True} for i, x in enumerate(specials)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = load_with_tokenizer(tmp_path, "cpu")[1]
    assert (tokenizer.encode("hi"), tokenizer.eos_token_id) == ([1, 260], 2)


def cut(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def stored(name, tensor):
    return lambda folder: edit_weights(folder, lambda tensors: tensors | {name: tensor})


def sharded(spoil):
    return lambda folder: (shard(folder), spoil(folder))


def add_to_shard(name, file):
    return lambda folder: edit_weights(folder, lambda tensors: tensors | {name: torch.ones(112)}, file)


def lose_last_merge(folder):
    lines = (folder / "merges.txt").read_bytes().splitlines(keepends=True)
    (folder / "merges.txt").write_bytes(b"".join(lines[:-1]))


def break_link(folder):
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "generation_config.json").symlink_to("lost")


INDEX, FIRST, SECOND = "model.safetensors.index.json", *(f"model-0000{i}-of-00002.safetensors" for i in "12")
DAMAGE = {
    "fewer layers than stored": (configured(num_hidden_layers=1, layer_types=None), "model.layers.1.input_"),
    "a bias with no place": (stored("model.layers.0.mlp.up_proj.bias", torch.ones(96)), "up_proj.bias"),
    "another head": (stored("score.weight", torch.ones(2, 112)), "score.weight"),
    "a weight under two names": (stored("norm.weight", torch.ones(112)), "norm.weight twice"),
    "a tied head that differs": (configured(tie_word_embeddings=True), "lm_head.weight to model.embed_"),
    "a NaN": (stored("model.norm.weight", torch.arange(-1.0, 111).sqrt()), "infinity in model.norm.weight"),
    "an infinity": (stored("model.norm.weight", torch.arange(112.0).log()), "infinity in model.norm.weight"),
    "integers": (
        stored("model.norm.weight", torch.ones(112, dtype=torch.int8)),
        "norm.weight as integers or FP8",
    ),
    "a shard lost": (sharded(lambda f: (f / SECOND).unlink()), SECOND),
    "a shard cut short": (sharded(cut(SECOND, -1)), SECOND),
    "an unlisted tensor": (sharded(add_to_shard("extra", FIRST)), "no place for extra"),
    "a tensor in two shards": (
        sharded(add_to_shard("model.norm.weight", FIRST)),
        "holds model.norm.weight too",
    ),
    "index cut short": (sharded(cut(INDEX, 100)), INDEX),
    "an index with no map": (sharded(written(INDEX, '{"metadata": {}}')), INDEX),
    "generation config cut short": (written("generation_config.json", '{"eos_'), "generation_config.json"),
    "an empty generation config": (written("generation_config.json", ""), "generation_config.json"),
    "a generation config that is a list": (written("generation_config.json", "[]"), "generation_config.json"),
    "a broken link": (break_link, "generation_config.json"),
    "tokenizer config cut short": (cut("tokenizer_config.json", 100), "tokenizer_config.json"),
    "added tokens cut short": (cut("added_tokens.json", 10), "added_tokens.json"),
    "special tokens cut short": (written("special_tokens_map.json", "{"), "special_tokens_map.json"),
    "tokenizer.json cut short": (written("tokenizer.json", "{"), "tokenizer.json"),
    "merges cut at a line": (lose_last_merge, "merges.txt"),
    "architectures that are a number": (configured(architectures=5), "config.json"),
    "an unknown activation": (configured(hidden_act="sulu"), "config.json"),
    "weights cut short": (cut("model.safetensors", -1000), "truncated"),
    "empty weights": (cut("model.safetensors", 0), "truncated"),
    "a weight missing": (lambda f: edit_weights(f, lambda x: dict(sorted(x.items())[1:])), "lm_head.weight"),
    "weights of another size": (configured(intermediate_size=64), "misshapen"),
    "config cut short": (cut("config.json", 40), "no checkpoint"),
    "no config": (lambda f: (f / "config.json").unlink(), "no checkpoint"),
    "a config that is a list": (lambda f: (f / "config.json").write_text("[]"), "not a checkpoint"),
    "no model type": (configured(model_type=None), "model_type"),
    "a model type that is a list": (configured(model_type=["qwen2"]), "model_type"),
    "a size that is text": (configured(hidden_size="wide"), "hidden_size"),
    "tokenizer cut short": (cut("vocab.json", 100), "vocab.json"),
    "no tokenizer": (lambda f: [(f / name).unlink() for name in ("vocab.json", "merges.txt")], "tokenizer"),
}


@ROLES
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_with_the_cause(tmp_path, role, damage):
    folder, (spoil, cause) = copied(role, tmp_path), DAMAGE[damage]
    spoil(folder)
    with pytest.raises(ValueError) as caught:
        LOADERS[role](folder, "cpu")
    message = str(caught.value)
    assert str(folder) in message and cause in message.replace(str(folder), "") and "\n" not in message


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("generation_config.json", '{"eos_token_id": "<|im_end|>"}'),
        ("chat_template.jinja", "{% for m in messages %}{{ m['content'] }}"),
        ("chat_template.jinja", ""),
    ],
)
def test_a_targets_unusable_settings_are_refused_by_file(tmp_path, file, text):
    folder = copied("target", tmp_path)
    (folder / file).write_text(text)
    with pytest.raises(ValueError, match=f"{file} of .* is damaged"):
        load_with_tokenizer(folder, "cpu")


def test_a_weight_that_overflows_the_dtype_is_refused(tmp_path):
    folder = copied("target", tmp_path)
    stored("model.norm.weight", torch.full((112,), 1e5))(folder)
    assert load_with_tokenizer(folder, "cpu")[0].model.norm.weight[0] == 1e5
    with pytest.raises(ValueError, match=r"float16, has NaN or infinity in model\.norm\.weight"):
        load_with_tokenizer(folder, "cpu", "float16")


def test_a_matrix_of_zeros_is_named(tmp_path):
    folder, name = copied("target", tmp_path), "model.layers.1.self_attn.o_proj.weight"
    stored(name, torch.zeros(112, 112))(folder)
    with pytest.warns(UserWarning, match=f"only zeros in {name}"):
        load_with_tokenizer(folder, "cpu")


def test_a_second_copy_of_the_weights_is_not_skipped_in_silence(tmp_path):
    folder = copied("target", tmp_path)
    shard(folder)
    (folder / "model.safetensors").write_bytes((MINI / "target/model.safetensors").read_bytes())
    with pytest.warns(UserWarning, match=f"reading model.safetensors, not {FIRST}"):
        load_with_tokenizer(folder, "cpu")


def test_tensors_that_no_logit_depends_on_may_be_stored(tmp_path):
    folder = copied("target", tmp_path)
    stored("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8))(folder)
    torch.testing.assert_close(
        load_with_tokenizer(folder, "cpu", "float32")[0].state_dict(), shared_mini_pair()[0].state_dict()
    )
    bert = masked_lm("bert", tmp_path / "bert", "ab")
    for name in ("bert.pooler.dense.bias", "cls.seq_relationship.bias", "bert.embeddings.position_ids"):
        stored(name, torch.ones(2))(tmp_path / "bert")
    torch.testing.assert_close(
        load_draft_model(tmp_path / "bert", "cpu").model.state_dict(), bert.state_dict()
    )


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("FacebookAI/roberta-base", 50264),
        ("openai-community/gpt2", 50256),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
    ],
)
def test_sound_public_checkpoints_load_as_they_are(name, expected):
    with warnings.catch_warnings(action="error", category=UserWarning):
        if "roberta" in name:
            assert load_draft_model(hub.require(name), "cpu").mask_id == expected
        else:
            assert load_with_tokenizer(hub.require(name), "cpu")[0].generation_config.eos_token_id == expected


@pytest.mark.parametrize(
    ("generation", "tokenizer", "expected"),
    [
        (290, {}, [290, 292]),
        (290, {"eos_token": "<|endoftext|>"}, [290, 292]),  # only the template closes a turn with 292
        (291, {"chat_template": "{{ raise_exception('no system message') }}"}, [291, 292]),
        (290, {"chat_template": None}, 290),
        (None, {"chat_template": None}, [292]),  # config.json's
        ([292, 290], {}, [292, 290]),
    ],
)
def test_a_target_gains_the_end_ids_that_it_lacks(tmp_path, generation, tokenizer, expected):
    folder = copied("target", tmp_path)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    edit_json(folder / "tokenizer_config.json", **tokenizer)
    assert load_with_tokenizer(folder, "cpu")[0].generation_config.eos_token_id == expected


def test_the_command_stops_at_the_turns_end(tmp_path, capsys):
    folder = shutil.copytree(toy.TARGET, tmp_path / "target")
    edit_json(folder / "generation_config.json", eos_token_id=398)
    answers = []
    for target in (toy.TARGET, folder):
        flags = "--draft toy --device cpu --temperature 0 --max-new-tokens 90"
        assert main(["generate", toy.EXAMPLE, "--target", str(target), *flags.split()]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] and answers[0].count("boxed") == 1


@pytest.mark.parametrize("told_by", ["folder", "config"])
def test_a_block_causal_checkpoint_is_refused(tmp_path, told_by):
    folder = tmp_path / ("Qwen3-diffusion-bd3lm-v0.1" if told_by == "folder" else "drafter")
    dllm_hub("qwen3", folder)
    if told_by == "config":
        edit_json(folder / "config.json", _name_or_path="runs/BD3LM/final")
    with pytest.raises(ValueError, match="block-causal"):
        load_draft_model(folder, "cpu")


def test_a_folder_above_it_does_not_make_a_checkpoint_block_causal(tmp_path):
    dllm_hub("qwen3", folder := tmp_path / "bd3lm-and-others" / "Qwen3-diffusion-mdlm")
    assert load_draft_model(folder, "cpu").kind == "masked"


def test_a_drafter_needs_a_mask_token(tmp_path):
    folder = copied("draft", tmp_path)
    edit_json(folder / "tokenizer_config.json", mask_token=None)
    assert load_draft_model(folder, "cpu").mask_id == 294  # from its config
    edit_json(folder / "config.json", mask_token_id=None)
    with pytest.raises(ValueError, match="no mask token"):
        load_draft_model(folder, "cpu")


def test_swapped_checkpoints(tmp_path):
    masked_lm("bert", tmp_path, "ab")
    for load, folder in (
        (load_with_tokenizer, MINI / "draft"),
        (load_with_tokenizer, tmp_path),
    ):
        with pytest.raises(ValueError, match="swapped"):
            load(folder)


@ROLES
def test_bad_arguments(tmp_path, role):
    with pytest.raises(ValueError, match="no checkpoint folder"):
        LOADERS[role](tmp_path / "absent")
    for name, value in (("device", "gpu"), ("device", "cuda:99"), ("device", "meta"), ("dtype", "int8")):
        with pytest.raises(ValueError, match=name):
            LOADERS[role](MINI / role, **{name: value})
