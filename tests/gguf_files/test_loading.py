"""GGUF files that llama.cpp's converter and quantiser made of miniatures. See `miniatures`."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from poebridge_fast import backends, fast_generate, load_draft_model, load_target, load_tokenizer, presets
from poebridge_fast.cli.main import main
from poebridge_fast.models import memory
from poebridge_fast.models.checkpoints.checkpoint import Checkpoint
from poebridge_fast.models.checkpoints.gguf import finding
from poebridge_fast.models.checkpoints.gguf.views import FLOAT_KINDS
from poebridge_fast.models.decoder.cache import Room
from poebridge_fast.models.decoder.native_decoder import decoder_for
from poebridge_fast.models.drafters import known
from poebridge_fast.models.fallback import route
from poebridge_fast.models.families import borrowing
from poebridge_fast.models.weights import ggml
from poebridge_kernels.layout import WindowLayout

from .. import drafters, factory
from .miniatures import DATA, FAMILIES, TEXT

gguf = pytest.importorskip("gguf")
LOGITS, LLAMA, K_QUANTS = load_file(DATA / "logits.safetensors"), DATA / "llama.gguf", DATA / "Q4_K_M.gguf"
GREEDY = {"max_new_tokens": 8, "do_sample": False}


@torch.no_grad()
def native_logits(model, ids, backend=backends.native):
    count, zero = len(ids), torch.zeros(1, dtype=torch.int64)
    decoder = decoder_for(borrowing.borrow(model), backend, Room(1, count + 1))
    layout = WindowLayout(count, zero, zero, zero + count, count, count)
    return decoder.logits(decoder.hidden(torch.tensor([ids]), layout, backend.attend))[0].float()


def rewritten(source, file, kind=lambda tensor: None, metadata=None, edit=lambda name, data: data, **options):
    """A copy, by the gguf package. `kind` gives a tensor's new type, and a None in `metadata` drops a key."""
    reader, metadata = gguf.GGUFReader(source), dict(metadata or {})
    architecture = metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(file, architecture, **options)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in metadata:
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name, value in metadata.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, own = np.array(tensor.data), tensor.tensor_type
        if (wanted := kind(tensor)) is not None:
            data = gguf.quantize(gguf.dequantize(data, own), own := gguf.GGMLQuantizationType[wanted])
        if (data := edit(tensor.name, data)) is not None:
            writer.add_tensor(tensor.name, data, raw_dtype=own)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return file


def in_blocks(name):
    return lambda x: name if x.tensor_type.name == "BF16" and x.shape[0] % 32 == 0 else None


class InputsInBytes(torch.overrides.TorchFunctionMode):
    """Rounds each matmul's input to 8 bits, with a scale for every 32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[0].shape[-1] % 32 == 0:
            groups = args[0].unflatten(-1, (-1, 32))
            scales = groups.abs().amax(-1, keepdim=True) / 127
            args = (((groups / scales).nan_to_num().round() * scales).flatten(-2), *args[1:])
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def assert_matches_dequantized(file):
    """Beside transformers' own forward on the gguf package's dequantised weights.

    PyTorch's path rounds nothing more, unless a type is widened. The native path rounds the inputs, and may
    stray twice as far as that alone makes transformers stray, or as it does with those same weights in int8.
    """
    model, floats = load_target(file, "cpu", "float32"), file.with_name("floats.gguf")
    exact = load_target(rewritten(file, floats, lambda _: "F32"), "cpu")
    assert route.read(model).route.own_forward is None and exact.dtype == torch.float32
    wanted, ids = exact(TEXT).logits[0], TEXT[0].tolist()
    if {x.tensor_type.name for x in gguf.GGUFReader(file).tensors} <= {*ggml.FORMATS, *FLOAT_KINDS}:
        assert (native_logits(model, ids, backends.pytorch) - wanted).norm() < 1e-4 * wanted.norm()
    in_int8 = native_logits(load_target(floats, "cpu", quantize="int8"), ids)
    floats.unlink()
    with InputsInBytes():  # with AVX2, int8 keeps 16-bit inputs
        allowed = 2 * max((exact(TEXT).logits[0] - wanted).norm(), (in_int8 - wanted).norm())
    for found in (native_logits(model, ids), model(TEXT).logits[0]):
        assert (found - wanted).norm() < allowed < 0.4 * wanted.norm()
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_its_originals_logits_on_the_fast_path(family):
    model = load_target(DATA / f"{family}.gguf", "cpu", "float32")
    assert route.read(model).route.own_forward is None
    torch.testing.assert_close(native_logits(model, TEXT[0].tolist())[-1], LOGITS[family], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*zip(FAMILIES, ["Q8_0", "Q4_0", "Q5_0", "Q4_1"] * 4, strict=False), ("qwen3_5_text", "Q5_1")],
)
def test_quantised_files_run_as_their_dequantised_weights_do(tmp_path, family, kind):
    file = rewritten(DATA / f"{family}.gguf", tmp_path / "x.gguf", in_blocks(kind))
    model = assert_matches_dequantized(file)
    assert memory.measure(str(file), False).weight_bytes("cpu", "float32", None) == sum(
        p.nbytes for p in model.parameters()
    )


def test_k_quants_keep_their_weights_and_nearly_their_size(tmp_path):
    model = assert_matches_dequantized(shutil.copy(K_QUANTS, tmp_path / "x.gguf") and tmp_path / "x.gguf")
    stored = {each.name: each for each in gguf.GGUFReader(K_QUANTS).tensors}
    for name, module in (("token_embd.weight", model.model.embed_tokens), ("output.weight", model.lm_head)):
        rows = module.format.rows(
            torch.arange(304), borrowing.Lender(model.model).linear(module), backends.native
        )
        assert np.array_equal(rows, gguf.dequantize(stored[name].data, stored[name].tensor_type))
    assert {stored[x].tensor_type.name for x in ("token_embd.weight", "output.weight")} == {"Q4_K", "Q6_K"}
    assert sum(p.nbytes for p in load_target(K_QUANTS, "cpu").parameters()) < 1.1 * K_QUANTS.stat().st_size
    found = native_logits(model, TEXT[0].tolist())[-1]
    assert (found - LOGITS["Q4_K_M"]).norm() < 0.4 * found.norm()


def test_its_tokenizer_template_and_ends_are_the_originals():
    ours, theirs = load_tokenizer(LLAMA), transformers.AutoTokenizer.from_pretrained(factory.MINI / "target")
    chat = [{"role": "user", "content": "Ann's 12  e\u0301ggs, 語\n"}]
    assert ours.apply_chat_template(chat).input_ids == theirs.apply_chat_template(chat).input_ids
    assert theirs.eos_token_id in load_target(LLAMA, "cpu").generation_config.eos_token_id


def test_added_tokens_keep_their_spelling_and_their_ids(tmp_path):
    tokens = gguf.GGUFReader(LLAMA).fields["tokenizer.ggml.tokens"].contents()
    ids = [tokens.index(each) for each in ("<|endoftext|>", "<|im_start|>")]
    tokens[ids[0]], tokens[ids[1]] = names = "<\uff5cend\u2581here\uff5c>", "<\uff5cUser\uff5c>"
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.chat_template.tool_use": "with tools"}
    tokenizer = load_tokenizer(rewritten(LLAMA, tmp_path / "x.gguf", metadata=metadata))
    assert tokenizer.encode("".join(names)) == ids and tokenizer.decode(ids) == "".join(names)
    assert len(tokenizer) == len(tokens)
    chat = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(chat, tools=[{"name": "f"}], tokenize=False) == "with tools"


def test_a_linear_scaling_is_read_by_its_old_name(tmp_path):
    file = rewritten(DATA / "mistral.gguf", tmp_path / "x.gguf", metadata={"llama.rope.scale_linear": 4.0})
    assert {"rope_type": "linear", "factor": 4}.items() <= Checkpoint(str(file)).settings[
        "rope_parameters"
    ].items()


def test_it_drafts_and_its_own_head_does():
    target = load_target(K_QUANTS, "cpu")
    for draft in (load_draft_model(K_QUANTS, "cpu"), load_draft_model(LLAMA, "cpu")):
        assert torch.equal(
            fast_generate(target, TEXT, draft_model=draft, **GREEDY), fast_generate(target, TEXT, **GREEDY)
        )
    file = DATA / "qwen3_5_text.gguf"
    target, head = (
        load_target(file, "cpu", "float32"),
        load_draft_model(file, "cpu", "float32", quantize="none"),
    )
    with torch.no_grad():
        torch.testing.assert_close(
            drafters.mtp_logits(target, head, TEXT[0].tolist(), []), LOGITS["mtp"], atol=1e-4, rtol=0
        )
    assert list(known.offered_for(str(file))) == [str(file)]


def test_only_a_file_of_floats_can_be_rounded():
    assert load_target(LLAMA, "cpu", quantize="int8").model.layers[0].mlp.up_proj.format.name == "int8"
    with pytest.raises(ValueError, match="quantised already"):
        load_target(K_QUANTS, "cpu", quantize="int4")


def test_a_split_file_loads_by_any_part_and_names_one_that_is_missing(tmp_path):
    rewritten(LLAMA, tmp_path / "x.gguf", split_max_tensors=12)
    parts, wanted = sorted(tmp_path.iterdir()), load_target(LLAMA, "cpu").state_dict()
    assert len(parts) == 3
    for part in parts[:2]:
        torch.testing.assert_close(load_target(part, "cpu").state_dict(), wanted, atol=0, rtol=0)
    (tmp_path / "link").symlink_to(parts[0])
    torch.testing.assert_close(load_target(tmp_path / "link", "cpu").state_dict(), wanted, atol=0, rtol=0)
    with pytest.raises(ValueError, match="is one of 3 parts"):
        load_target(shutil.copy(parts[0], tmp_path / "renamed.gguf"), "cpu")
    parts[2].unlink()
    with pytest.raises(ValueError, match=r"its part x-00003-of-00003\.gguf is missing"):
        load_target(parts[0], "cpu")


def test_a_repository_gives_only_the_quantisation_that_is_asked_for(monkeypatch, tmp_path):
    files = [
        "README.md",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-Q4_K_S.gguf",
        "mmproj-F16.gguf",
        "m-BF16.gguf",
        "m.F16.gguf",
    ]
    files += [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    files += [f"m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    asked = []
    monkeypatch.setattr(finding, "_found", {})
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: asked.append(file) or LLAMA)
    assert load_target("hf.co/owner/m-GGUF:q4_k_m", "cpu").name_or_path == str(LLAMA)
    for wanted in ("UD-Q4_K_M", "F16", "m-Q4_K_S.gguf", "Q8_0"):
        finding.paths_of(f"owner/m-GGUF:{wanted}", {})
    assert asked == [files[i] for i in (1, 2, 6, 3, 7, 8)]
    with pytest.raises(ValueError, match=r"has no GGUF for Q2_K\. It has .*m-BF16\.gguf"):
        load_target("owner/m-GGUF:Q2_K", "cpu")

    cache = tmp_path / "models--owner--m-GGUF"
    (cache / "refs").mkdir(parents=True), (cache / "refs/main").write_text("a" * 40)
    (
        (folder := cache / "snapshots" / ("a" * 40)).mkdir(parents=True),
        shutil.copy(LLAMA, folder / "m-BF16.gguf"),
    )
    monkeypatch.undo()
    assert (
        load_target("owner/m-GGUF:BF16", "cpu", cache_dir=tmp_path, local_files_only=True).config.hidden_size
        == 32
    )


def cut(size):
    return lambda file: file.write_bytes(LLAMA.read_bytes()[:size])


def with_nan(name, data):
    if name == "blk.1.ffn_up.weight":
        data[3, :2] = 255
    return data


DAMAGES = {
    "is no GGUF file": lambda file: file.write_bytes(b"<html>Not found"),
    "it begins with b''": cut(0),
    "truncated or damaged in its header": cut(3000),
    "is truncated: it has": cut(-5),
    "of version 9": lambda file: file.write_bytes(b"GGUF\x09" + LLAMA.read_bytes()[5:]),
    "the architecture 'mamba'": lambda file: rewritten(
        LLAMA, file, metadata={"general.architecture": "mamba"}
    ),
    "of the type 'adapter'": lambda file: rewritten(LLAMA, file, metadata={"general.type": "adapter"}),
    "it lacks llama.block_count": lambda file: rewritten(LLAMA, file, metadata={"llama.block_count": None}),
    "Hadamard": lambda file: rewritten(LLAMA, file, metadata={"prism.hadamard.version": 1}),
    "Ollama's own converter": lambda file: rewritten(
        DATA / "gemma3_text.gguf", file, metadata={"gemma3.rope.global.freq_base": 1e6}
    ),
    "such as Mixtral": lambda file: rewritten(LLAMA, file, metadata={"llama.expert_count": 8}),
    "'unheard', is not known": lambda file: rewritten(
        LLAMA, file, metadata={"tokenizer.ggml.pre": "unheard"}
    ),
    "model.layers.0.mlp.up_proj": lambda file: rewritten(
        LLAMA, file, edit=lambda n, x: None if n == "blk.0.ffn_up.weight" else x
    ),
    "has no place for mtp.layers.0": lambda file: rewritten(LLAMA, file, metadata={"llama.block_count": 1}),
    "NaN or infinity in model.layers.1.mlp.up_proj": lambda file: rewritten(
        LLAMA, file, in_blocks("Q8_0"), edit=with_nan
    ),
    "there is no such file": lambda file: None,
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, capsys, cause):
    DAMAGES[cause](file := tmp_path / "x.gguf")
    assert main(["generate", "Hi", "--target", str(file), "--draft", "none", "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and str(file) in line


def test_a_split_files_name_is_known_too():
    files = SimpleNamespace(origins=["Qwen3-8B-BF16-00001-of-00002.gguf"])
    assert known.original_of(SimpleNamespace(is_stock=False, files=files)) == "Qwen/Qwen3-8B"


def test_a_folder_of_ggufs_says_to_name_one():
    with pytest.raises(ValueError, match=r"name its file: Q4_K_M\.gguf"):
        load_target(DATA, "cpu")


def test_the_commands_take_a_file_without_an_extension(tmp_path, capsys):
    flags = ["--target", str(shutil.copy(K_QUANTS, tmp_path / "sha256-0")), "--device", "cpu"]
    assert main(["doctor", *flags]) == 0 and "the built-in decoder" in capsys.readouterr().out
    (prompts := tmp_path / "in.txt").write_text("a\nb\n")
    files = ["--input", str(prompts), "--output", str(output := tmp_path / "out.jsonl")]
    assert main(["generate", *files, *flags, "--max-new-tokens", "4"]) == 0
    wanted = output.read_text().splitlines()
    output.write_text(f"{wanted[0]}\n")
    assert main(["generate", *files]) == 0
    assert list(map(json.loads, output.read_text().splitlines())) == list(map(json.loads, wanted))


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("Qwen_Qwen3-8B-Q4_K_M.gguf", "Qwen/Qwen3-8B"),
        ("Qwen3.5-27B-UD-IQ2_XXS.gguf", "Qwen/Qwen3.5-27B"),
        ("Meta-Llama-3.1-8B-Instruct.Q8_0.gguf", "meta-llama/Llama-3.1-8B-Instruct"),
        ("smollm2-1.7b-instruct-q4_k_m.gguf", presets.SMOL[1]),
        ("Qwen3-4B-Instruct-2507-Q4_0.gguf", None),
        ("Qwen3-8B-Base.gguf", None),
        ("Qwen3-8B-VL-Q4_0.gguf", None),
    ],
)
def test_a_file_is_known_by_its_originals_name(tmp_path, name, original):
    assert known.original_of(Checkpoint(str(shutil.copy(LLAMA, tmp_path / name)))) == original


@pytest.mark.parametrize(
    "name", ["Qwen3-8B-AWQ", "Qwen3-8B-GPTQ-Int4", "Qwen3-8B-quantized.w4a16", "Qwen3-8B-FP8-dynamic"]
)
def test_a_quantised_folder_gets_its_originals_drafter_if_that_can_be_had(monkeypatch, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3", "quantization_config": {"bits": 4}})
    )
    for drafter, offered in ((str(factory.MINI / "draft"), True), (str(tmp_path / "gone"), False)):
        monkeypatch.setitem(presets.KNOWN_DRAFTERS, "Qwen/Qwen3-8B", drafter)
        assert list(known.offered_for(str(folder))) == [drafter] * offered
